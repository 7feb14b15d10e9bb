"""Ends circles of workflows that wait for each other's ``exclusive`` locks.

Two transfers in opposite directions are such a circle: each holds its own account's lock, and calls
a workflow that needs the other's. Every circle includes a workflow that is waiting for a lock, and
so is not running. The newest of those fails with ``Deadlock``, and its caller sees that error.

Workers look for circles while any workflow waits for a lock. A check by each waiter would not do,
since two that begin to wait at the same moment could not see each other.
"""

from collections import defaultdict
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from ..db.statements import CALL_STATE, Database, Statement
from ..engine import reporting
from ..engine.endings import ENDED_COLUMNS
from ..engine.outcomes import Outcome
from ..errors import Deadlock
from ..status import EXCLUSIVE_QUEUE
from .exclusive import LOAN, holds_lock
from .lifecycle.undoing import ENQUEUE_UNDO
from .queues import usage

#: Each search reads the whole graph, so the circles beyond this many wait for the next look.
_MOST_VICTIMS = 50

_KEY = "coalesce(queue_partition_key, '')"
_NEXT_KEY = f"""(
    SELECT {_KEY} FROM dbos_workflow_status
    WHERE status = 'ENQUEUED' AND queue_name = '{EXCLUSIVE_QUEUE}' AND {_KEY} > wanted.key
    ORDER BY 1 LIMIT 1
)"""
_WANTS_LOCK = f"""(
    w.status = 'ENQUEUED' AND w.queue_name = '{EXCLUSIVE_QUEUE}' AND w.started_at_epoch_ms IS NULL
)"""

# A workflow that a timer, a message or any one of several results could wake is not stuck.
_ONLY_WORKFLOWS_CAN_WAKE = f"""
    w.status = 'SUSPENDED' AND w.delay_until_epoch_ms IS NULL AND NOT EXISTS (
        SELECT FROM dbos_waiters WHERE workflow_uuid = w.workflow_uuid
            AND (
                kind IN ('map', 'answer')
                OR kind = 'result' AND (batch IS NOT NULL OR key = '{LOAN}')
            ) IS NOT TRUE
    )
"""

# This starts from the holders of the locks that are wanted, and follows what each is waiting for.
# It is one statement, so the waits that it returns all existed at the same moment.
_WAITS = Statement(
    "waits_of_lock_holders",
    f"""
    WITH RECURSIVE wanted(key) AS (
        SELECT '' COLLATE "C"
        UNION ALL
        SELECT {_NEXT_KEY} FROM wanted WHERE key IS NOT NULL
    ),
    waits(waiter, target, key, position) AS (
        SELECT NULL COLLATE "C", holder.id, NULL COLLATE "C", NULL::bigint FROM wanted, LATERAL (
            SELECT workflow_uuid AS id FROM dbos_workflow_status
            WHERE {holds_lock("wanted.key")} OFFSET 0
        ) holder
        UNION
        SELECT w.workflow_uuid, next.*
        FROM waits, LATERAL (
            SELECT * FROM dbos_workflow_status WHERE workflow_uuid = waits.target LIMIT 1
        ) w, LATERAL (
            SELECT workflow_uuid, w.queue_partition_key, w.position FROM dbos_workflow_status
            WHERE {_WANTS_LOCK} AND {holds_lock("w.queue_partition_key")}
            UNION ALL
            SELECT coalesce(item.id, target_uuid), NULL, NULL
            FROM dbos_waiters wait LEFT JOIN LATERAL (
                SELECT workflow_uuid AS id FROM dbos_workflow_status
                WHERE call_id = wait.key AND wait.kind = 'map'
                    AND {CALL_STATE} IN ('ENQUEUED', 'SUSPENDED')
                OFFSET 0
            ) item ON true
            WHERE wait.workflow_uuid = w.workflow_uuid AND {_ONLY_WORKFLOWS_CAN_WAKE}
        ) next
    )
    SELECT * FROM waits WHERE waiter <> target
    """,
)

_FAIL = Statement(
    "fail_deadlocked",
    f"""
    WITH failed AS (
        UPDATE dbos_workflow_status SET {ENDED_COLUMNS},
            status = 'ERROR', reason = NULL, error_type = 'Deadlock'
        WHERE workflow_uuid = (
            SELECT workflow_uuid FROM (
                SELECT * FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text
                FOR NO KEY UPDATE SKIP LOCKED OFFSET 0
            ) w
            WHERE {_WANTS_LOCK}
        )
        RETURNING workflow_uuid, name
    ),
    saved AS (
        INSERT INTO dbos_workflow_output (workflow_uuid, error, serialization, retention_timestamp)
        SELECT workflow_uuid, %(error)s::text, %(format)s::text, dbos_now() FROM failed
        ON CONFLICT (workflow_uuid) DO UPDATE SET
            output = NULL, error = excluded.error, serialization = excluded.serialization
    ),
    woken AS (INSERT INTO dbos_wakeups (workflow_uuid) SELECT workflow_uuid FROM failed)
    SELECT name FROM failed
    """,
)


class _Claimant(NamedTuple):
    """A claimant is a workflow that waits for a lock. They sort from the oldest to the newest."""

    position: int
    id: str
    key: str
    holder: str


def break_circles(db: Database) -> bool:
    """Fails one workflow of each circle. Returns whether it failed any."""
    if not _victims(db):
        return False
    with db.transaction():
        # With the queue's lock, no other worker can claim a victim or choose a second one.
        usage.lock(db, EXCLUSIVE_QUEUE)
        return sum(_fail(db, victim) for victim in _victims(db)) > 0


def _victims(db: Database) -> list[_Claimant]:
    graph, claimants = defaultdict(list), {}
    for waiter, target, key, position in db.run(_WAITS):
        graph[waiter].append(target)
        if key is not None:
            claimants[waiter] = _Claimant(position, waiter, key, target)
    victims: list[_Claimant] = []
    while len(victims) < _MOST_VICTIMS and (circle := _find_circle(graph)):
        victims += sorted(claimants[id] for id in circle if id in claimants)[-1:]
        # The failure may wake any of them, so other circles through them wait for the next look.
        for id in circle:
            graph.pop(id, None)
    return victims


def _find_circle(graph: dict[str, list[str]]) -> list[str]:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def _fail(db: Database, victim: _Claimant) -> bool:
    error = Deadlock(
        f"The workflow {victim.id!r} needs the lock on {victim.key}, and {victim.holder!r} holds "
        "that lock and is waiting for it, directly or through others. It has not run, so it can be "
        "retried. To avoid this, start it and do not wait, or always lock in the same order."
    )
    stored = Outcome.raising(error)
    if rows := db.run(_FAIL, id=victim.id, error=stored.error, format=stored.format):
        # One that was resumed or retried may have registered compensations in an earlier run.
        db.run(ENQUEUE_UNDO, ids=[victim.id], running=[], lease=0)
        db.effects.reports.append(partial(reporting.failed_unclaimed, victim.id, rows[0][0], error))
        db.effects.changed.append(victim.id)
        db.effects.new_work = True
    return bool(rows)
