"""What must hold once everything has ended. Each query lists the workflows for which it fails."""

import time

from django.db import OperationalError, connections

from . import unruly
from .calls import ITEMS
from .workflows import LETTERS, RATE

LIVE = "('ENQUEUED', 'DELAYED', 'PENDING', 'SUSPENDED')"

# An order's id has eight characters, and begins the ids of its children, forks and undos.
_VIEWS = """
    ANALYZE;
    SET work_mem = '256MB';
    CREATE TEMP TABLE checkpoints AS
        SELECT workflow_uuid AS workflow, function_id AS step, function_name AS name,
            trim('"' FROM output) AS token,
            tstzrange(
                to_timestamp(started_at_epoch_ms / 1000.0 - 0.1),
                to_timestamp(completed_at_epoch_ms / 1000.0 + 0.1)
            ) AS span
        FROM (TABLE dbos_operation_outputs UNION ALL TABLE deleted_steps) steps
        WHERE function_name ~ '^(attempt|book)' AND output IS NOT NULL;
    ANALYZE checkpoints;
    CREATE TEMP VIEW workflows AS
        SELECT w.*, workflow_uuid AS id, o.output, substring(o.error FOR 300) AS error,
            left(workflow_uuid, 8) IN (SELECT family FROM faults_touch) AS touched,
            left(workflow_uuid, 8) IN (
                SELECT family FROM faults_touch WHERE action IN ('cancel', 'delete')
            ) AS aborted,
            left(workflow_uuid, 8) IN (
                SELECT family FROM faults_touch WHERE action IN ('fork', 'rewind')
            ) AS rerun
        FROM dbos_workflow_status w LEFT JOIN dbos_workflow_output o USING (workflow_uuid);
    CREATE TEMP VIEW booked AS
        SELECT workflow, string_agg(label, ',' ORDER BY label) AS labels
        FROM faults_entry WHERE exactly_once GROUP BY workflow;
    CREATE TEMP VIEW removals AS
        SELECT workflow AS worker, number AS at FROM faults_sighting WHERE what = 'worker removed'
"""

# The attempts of plain steps that were made again, although the operator had done nothing and no
# fault but an unruly step was at work. A fault can still be felt some seconds after its end. A
# machine that is overloaded can cost a worker its lease, which counts as a fault too.
_REPEATS = """
    SELECT workflow, step, split_part(token, '.', 1) = ANY(%(doomed)s::text[]) AS by_crash
    FROM (
        SELECT *, lead(at) OVER (PARTITION BY workflow, run_key, step ORDER BY at) AS again_at
        FROM faults_entry WHERE NOT exactly_once
    ) attempts
    WHERE again_at IS NOT NULL AND left(workflow, 8) NOT IN (SELECT family FROM faults_touch)
        AND NOT EXISTS (
            SELECT FROM (
                SELECT unnest(%(disturbed_at)s::float[]) UNION ALL SELECT at FROM removals
            ) faults(moment)
            WHERE moment BETWEEN extract(epoch FROM at) - 6 AND extract(epoch FROM again_at) + 1
        )
"""

_ORPHANS = " UNION ALL ".join(
    f"""SELECT workflow_uuid, '{table}' FROM {table} t
    WHERE NOT EXISTS (SELECT FROM dbos_workflow_status WHERE workflow_uuid = t.workflow_uuid)"""
    for table in (
        "dbos_operation_outputs",
        "dbos_step_attempts",
        "dbos_journal",
        "dbos_maps",
        "dbos_workflow_input",
        "dbos_workflow_output",
    )
)

INVARIANTS = {
    "a start that was acknowledged is gone": """
        SELECT id FROM unnest(%(acknowledged)s::text[]) id
        EXCEPT SELECT id FROM faults_order
    """,
    "a committed order has no workflow": """
        SELECT id FROM faults_order EXCEPT SELECT workflow_uuid FROM dbos_workflow_status
        EXCEPT SELECT family FROM faults_touch WHERE action = 'delete'
    """,
    "a start outlived its rollback": """
        SELECT workflow_uuid FROM dbos_workflow_status WHERE workflow_uuid ~ '^w[0-9]{7}$'
        EXCEPT SELECT id FROM faults_order
    """,
    "a workflow or its fork ended wrongly": """
        SELECT w.id, w.name, w.status, w.output, w.error
        FROM workflows w JOIN faults_order o ON o.id = split_part(w.id, '~', 1)
        WHERE w.parent_workflow_id IS NULL AND (
            (w.status <> o.status AND NOT aborted)
            OR (w.status = 'SUCCESS' AND w.output <> o.result)
        )
    """,
    "a child or an undo did not succeed": """
        SELECT id, name, status, error FROM workflows
        WHERE status <> 'SUCCESS' AND parent_workflow_id IS NOT NULL
            AND (NOT aborted OR name = 'dbos.undo')
    """,
    "a transaction took effect twice": """
        SELECT workflow, label FROM faults_entry WHERE exactly_once
        GROUP BY workflow, run_key, label HAVING count(*) > 1
    """,
    "a transaction took effect with no checkpoint": """
        SELECT workflow, step, token FROM faults_entry WHERE exactly_once
        EXCEPT SELECT workflow, step, token FROM checkpoints
    """,
    "a checkpoint has no effect": """
        SELECT workflow, step FROM checkpoints c
        WHERE NOT EXISTS (SELECT FROM faults_entry WHERE token = c.token)
            -- A plain step's write commits apart from its checkpoint, so a failover can lose it.
            AND NOT (name ~ '^attempt' AND EXISTS (SELECT FROM lags WHERE lag && span))
    """,
    "a workflow booked other than it should": """
        SELECT o.id, w.name, o.labels, b.labels
        FROM faults_order o JOIN workflows w USING (id) LEFT JOIN booked b ON b.workflow = o.id
        WHERE NOT aborted AND NOT rerun AND o.labels <> coalesce(b.labels, '')
    """,
    "the accounts do not match the ledger": """
        SELECT sum(balance) FROM faults_account
        HAVING sum(balance) <> (SELECT 2 * count(*) FROM faults_entry WHERE label = 'transfer')
    """,
    "a workflow went on with a value that was never checkpointed": """
        SELECT workflow, saw FROM faults_entry WHERE saw IS NOT NULL
        EXCEPT SELECT workflow, token FROM checkpoints
    """,
    "a checkpointed step ran again": """
        SELECT again.workflow, again.step FROM checkpoints c JOIN faults_entry e USING (token)
        JOIN faults_entry again
            ON (again.workflow, again.run_key, again.step) = (e.workflow, e.run_key, e.step)
        WHERE again.claim > e.claim
    """,
    "a healthy step was repeated for no reason": f"""
        SELECT workflow, step FROM ({_REPEATS}) repeats WHERE NOT by_crash
    """,
    "a healthy step was repeated more than twice for its neighbours' crashes": f"""
        SELECT workflow, step, count(*) FROM ({_REPEATS}) repeats
        GROUP BY workflow, step HAVING count(*) > 2
    """,
    # Nothing can wait for a worker that was declared dead, or for a record that a failover lost.
    "an undo overtook an attempt that was still running": """
        SELECT workflow, worker FROM faults_overtaking o
        WHERE NOT EXISTS (
                SELECT FROM removals r WHERE r.worker = o.worker
                    AND r.at BETWEEN o.began - 1 AND extract(epoch FROM o.at) + 1
            )
            AND NOT EXISTS (SELECT FROM lags WHERE lag && tstzrange(to_timestamp(began), at))
    """,
    "compensations did not each run once": """
        SELECT w.id, w.status, w.undo_id, planned.n, b.labels FROM workflows w
        JOIN (
            SELECT workflow_uuid, count(*) AS n FROM dbos_operation_outputs
            WHERE function_name = 'DBOS.compensate' GROUP BY 1
        ) planned USING (workflow_uuid)
        LEFT JOIN booked b ON b.workflow = w.undo_id
        WHERE NOT rerun
            AND b.labels IS DISTINCT FROM CASE WHEN w.status <> 'SUCCESS'
                THEN (ARRAY['refunded', 'refunded,released'])[planned.n] END
    """,
    "messages did not each arrive once": f"""
        SELECT id, name, count(message_uuid), count(*) FILTER (WHERE consumed)
        FROM workflows LEFT JOIN dbos_notifications ON destination_uuid = id
        WHERE name ~ '(mailbox|conversation|echo|racer)$' AND NOT aborted AND NOT rerun
        GROUP BY id, name HAVING NOT bool_and(consumed)
            OR count(message_uuid) <> CASE WHEN name ~ 'racer' THEN 1 ELSE {LETTERS} END
    """,
    "two workflows were inside one partition": """
        SELECT workflow, next FROM (
            SELECT workflow, label,
                lead(workflow) OVER (PARTITION BY queue_partition_key ORDER BY at) AS next
            FROM faults_entry JOIN workflows ON id = workflow
            WHERE queue_name = 'locked' AND NOT touched
        ) turns WHERE label = 'enter' AND next <> workflow
    """,
    # One that an operator has stopped gives up its lock, so its reading may be old.
    "a meter changed while an exclusive workflow had its lock": """
        SELECT id, number FROM (SELECT workflow AS id, what, number FROM faults_sighting) s
        JOIN workflows USING (id) WHERE what = 'metered' AND number <> 0 AND NOT touched
    """,
    "the meters have lost a turn": """
        SELECT sum(value) FROM faults_meter
        HAVING sum(value) <> (SELECT count(*) FROM faults_sighting WHERE what = 'metered')
    """,
    "a turn, a queued step or an item did not take effect once": f"""
        SELECT id, name, n FROM workflows LEFT JOIN (
            SELECT left(workflow, 8) AS id, count(*) AS n FROM faults_sighting
            WHERE what IN ('metered', 'toll', 'item') GROUP BY 1
        ) effects USING (id)
        WHERE name ~ '(metered|tolled|mapped)$' AND NOT aborted AND NOT rerun
            AND coalesce(n, 0) <> CASE WHEN name ~ 'mapped' THEN {ITEMS} ELSE 1 END
    """,
    "the rate limit was exceeded": f"""
        SELECT * FROM (
            SELECT workflow, number - lag(number, {RATE[0]}) OVER (ORDER BY number) AS ms
            FROM faults_sighting WHERE what = 'rated start'
        ) starts WHERE ms < {RATE[1] * 1000}
    """,
    "a schedule missed a tick or repeated one": """
        SELECT * FROM (
            SELECT workflow, label::bigint - lag(label::bigint) OVER (ORDER BY label) AS gap
            FROM faults_entry WHERE workflow LIKE 'sched-%%'
        ) ticks WHERE gap <> 1
    """,
    "rows were left behind": f"{_ORPHANS} UNION ALL SELECT workflow_uuid, kind FROM dbos_waiters",
}


def query(sql, parameters=None):
    with connections["direct"].cursor() as cursor:
        cursor.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else None


def ask(sql, parameters=None):
    """A query that is repeated until it is answered, since another fault may cut it off."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return query(sql, parameters)
        except OperationalError:
            connections["direct"].close()
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def sighted():
    rows = query("SELECT what, workflow, number FROM faults_sighting WHERE violation LIMIT 5")
    return [f"{what}: {rest}" for what, *rest in rows]


def _listed(rows):
    return f" ({len(rows)}):" + "".join(f"\n    {row}" for row in rows[:5])


def stuck():
    columns = "workflow_uuid, name, status, reason, detail, executor_id"
    live = f"SELECT {columns} FROM dbos_workflow_status WHERE status IN {LIVE}"
    return _listed(query(f"{live} ORDER BY created_at"))


def prepare():
    query(_VIEWS)


def violations(acknowledged, disturbed_at):
    found = sighted()
    doomed = [process for (process,) in unruly.notes("doomed")]
    parameters = {"acknowledged": acknowledged, "disturbed_at": disturbed_at, "doomed": doomed}
    for what, sql in INVARIANTS.items():
        if rows := query(sql, parameters):
            found.append(what + _listed(rows))
    return found


def totals():
    counts = {
        "workflows": f"""
            SELECT (SELECT count(*) FROM dbos_workflow_status WHERE status NOT IN {LIVE})
                + (SELECT count(*) FROM faults_sighting WHERE what = 'deleted')
        """,
        "checkpoints": "SELECT count(*) FROM dbos_operation_outputs",
        "transactions": "SELECT count(*) FROM faults_entry WHERE exactly_once",
        "messages": "SELECT count(*) FROM dbos_notifications",
        "exclusive turns": "SELECT count(*) FROM faults_sighting WHERE what = 'metered'",
        "queued steps": "SELECT count(*) FROM faults_sighting WHERE what = 'toll'",
        "items": "SELECT count(*) FROM faults_sighting WHERE what = 'item'",
        "answers": "SELECT 2 * count(*) FROM faults_entry WHERE label = 'answered'",
        "ticks": "SELECT count(*) FROM faults_entry WHERE workflow LIKE 'sched-%'",
        "recoveries": "SELECT count(*) FROM faults_sighting WHERE what = 'recovered'",
        "retried failures": "SELECT count(*) FROM dbos_operation_outputs WHERE superseded",
        "hand-backs": "SELECT count(*) FROM faults_sighting WHERE what = 'handed back'",
        "blocks": "SELECT count(*) FROM faults_sighting WHERE what = 'blocked'",
        "abandoned attempts": "SELECT count(*) FROM faults_sighting WHERE what = 'abandoned'",
        "interrupted steps": """
            SELECT count(*) FROM faults_entry e
            WHERE NOT EXISTS (SELECT FROM checkpoints WHERE token = e.token)
        """,
    }
    found = {what: query(sql)[0][0] for what, sql in counts.items()}
    return found | {"crashing steps": len(unruly.notes("doomed"))}
