"""The SQL with which a worker finds waiting workflows and claims them.

``claiming.py`` decides how many to claim. No statement here may cost more as a queue gets longer,
so each one reads a few entries from the front of one of two indexes:

- ``dbos_ready`` holds each partition's waiting workflows in the order in which they are claimed.
- ``dbos_ready_by_name`` holds them in that order for each workflow name. A worker uses it when the
  queue has workflows whose code the worker lacks, so that it never has to read past those.

Here, the workflows of a queue that have no partition key count as one partition, with the key "".
A workflow is *fresh* until it is first claimed, and that first claim is a *start*.
"""

import os
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple, TypedDict

from ...conf import config
from ...db.statements import LIVE, Database, Statement, among, each, keyed
from ...engine.claim import SMALL_BYTES, Claim, Claimant
from ...status import EXCLUSIVE_QUEUE, Reason

# Postgres uses an index only if a query spells these exactly as the index does (see the models).
_INDEXED_NAME_LENGTH = 100
_INDEXED_NAME = f'(left(name, {_INDEXED_NAME_LENGTH}) COLLATE "C")'
_PARTITION = "coalesce(queue_partition_key, '')"
_FRESH = "(started_at_epoch_ms IS NULL)"
_WAITING = "status = 'ENQUEUED'"
_WAITING_BY_NAME = "lower(status) = 'enqueued'"


def _smallest(column: str, condition: str) -> str:
    """SQL for a column's smallest value. min() reads a whole index that is thought to be empty."""
    return f"""
        SELECT {column} FROM dbos_workflow_status WHERE {condition} AND {column} IS NOT NULL
        ORDER BY {column} LIMIT 1
    """


# Finding the queues that have work


class Backlog(NamedTuple):
    """A backlog describes one queue that has workflows waiting and is not paused."""

    queue: str
    has_partitions: bool
    limits: dict[str, Any]
    #: The distinct names of the waiting workflows, shortened as in the index.
    names: Sequence[str] = ()


class QueueSnapshot(NamedTuple):
    """A snapshot lists everything that a worker could act on, as of the database's time ``now``."""

    now: int
    #: Whether any wake-ups are waiting to be delivered.
    wakeups: bool
    next_timer: int | None
    next_deadline: int | None
    backlogs: list[Backlog]


_IN_BUSY_QUEUE = f"{_WAITING} AND queue_name = busy.queue"
_IN_BUSY_QUEUE_BY_NAME = f"{_WAITING_BY_NAME} AND queue_name = busy.queue"
_NEXT_NAME = _smallest(_INDEXED_NAME, f"{_IN_BUSY_QUEUE_BY_NAME} AND {_INDEXED_NAME} > names.found")

# This is the only query that an idle worker repeats. It jumps through the indexes from one queue,
# and one name, to the next, so neither long queues nor empty ones add to its cost.
_SNAPSHOT = Statement(
    "queue_snapshot",
    f"""
    WITH RECURSIVE busy(queue) AS (
        SELECT ({_smallest("queue_name", _WAITING)})
        UNION ALL
        SELECT ({_smallest("queue_name", f"{_WAITING} AND queue_name > busy.queue")})
        FROM busy WHERE queue IS NOT NULL
    )
    SELECT dbos_now(),
        (SELECT id FROM dbos_wakeups ORDER BY id DESC LIMIT 1) IS NOT NULL,
        ({_smallest("delay_until_epoch_ms", "status IN ('DELAYED', 'SUSPENDED')")}),
        ({_smallest("workflow_deadline_epoch_ms", f"status IN {LIVE}")}),
        (
            SELECT coalesce(json_agg(json_build_array(
                busy.queue,
                ({_smallest(_PARTITION, f"{_IN_BUSY_QUEUE} AND {_PARTITION} > ''")}) IS NOT NULL,
                coalesce(q.declared, '{{}}') || coalesce(q.overrides, '{{}}'),
                ARRAY(
                    WITH RECURSIVE names(found) AS (
                        SELECT ({_smallest(_INDEXED_NAME, _IN_BUSY_QUEUE_BY_NAME)})
                        UNION ALL
                        -- The limit only lowers the estimated cost, which would otherwise come
                        -- close to the level at which Postgres JIT-compiles a query.
                        (SELECT ({_NEXT_NAME}) FROM names WHERE found IS NOT NULL LIMIT 1)
                    )
                    SELECT found FROM names WHERE found IS NOT NULL
                )
            )), '[]')
            FROM busy LEFT JOIN dbos_queues q ON q.name = busy.queue
            WHERE busy.queue IS NOT NULL AND q.paused IS NOT TRUE
        )
    """,
)


def snapshot(db: Database) -> QueueSnapshot:
    now, wakeups, timer, deadline, backlogs = db.run(_SNAPSHOT)[0]
    return QueueSnapshot(now, wakeups, timer, deadline, [Backlog(*backlog) for backlog in backlogs])


# Counting against a queue's limits


class Usage(NamedTuple):
    """A usage says how much of a queue's limits all the workers together have used."""

    running: int
    #: How many of those are on this worker, in any of its processes.
    running_here: int
    #: How many starts still count against the rate limit.
    starts: int
    #: When the oldest of those starts stops counting.
    next_start: int | None


def _rate_use(partition: str) -> str:
    return f"""
        SELECT coalesce(sum(starts), 0), min(expires_at) FROM dbos_rate_uses
        WHERE queue_name = %(queue)s::text AND partition_key = {partition}
            AND expires_at > (SELECT dbos_now())
    """


_LOCK = Statement(
    "lock_queue", "SELECT pg_advisory_xact_lock(1684172659, hashtext(%(queue)s::text))"
)

_USAGE = Statement(
    "queue_usage",
    f"""
    SELECT * FROM (
        SELECT count(*), count(*) FILTER (WHERE executor_id = %(worker)s::text)
        FROM dbos_workflow_status WHERE status = 'PENDING' AND queue_name = %(queue)s::text
    ) running, ({_rate_use("''")}) rate
    """,
)


def lock(db: Database, queue: str) -> None:
    """Keeps other workers from claiming under the queue's limits until the transaction ends."""
    db.run(_LOCK, queue=queue)


def lock_and_count(db: Database, queue: str, worker: str) -> Usage:
    """Locks the queue until the transaction ends, and returns its usage.

    The count must be a separate statement. A statement sees only what had committed when it began,
    so a combined one would miss the claims of the worker whose lock it had waited for.
    """
    lock(db, queue)
    return Usage(*db.run(_USAGE, queue=queue, worker=worker)[0])


_RECORD_RATE_USES = Statement(
    "record_rate_uses",
    """
    INSERT INTO dbos_rate_uses (queue_name, partition_key, starts, expires_at)
    SELECT %(queue)s::text, key, starts, dbos_now() + period
    FROM json_to_recordset(%(uses)s::json) AS r(key text, starts int, period bigint)
    """,
)


def record_rate_uses(db: Database, queue: str, uses: list[dict[str, object]]) -> None:
    """Counts starts against partitions' rate limits. The key "" is for the queue's own limit."""
    db.run(_RECORD_RATE_USES, queue=queue, uses=uses)


_DELETE_EXPIRED_RATE_USES = Statement(
    "delete_expired_rate_uses",
    """
    DELETE FROM dbos_rate_uses WHERE id = ANY(ARRAY(
        SELECT id FROM dbos_rate_uses WHERE expires_at <= dbos_now() FOR UPDATE SKIP LOCKED
    ))
    """,
)


def delete_expired_rate_uses(db: Database) -> None:
    db.run(_DELETE_EXPIRED_RATE_USES)


# Reading the front of a queue

_CAN_RUN = f"""
    name = {among("names")}
    AND coalesce(application_version = %(version)s::text, true)
    AND coalesce(application_name = %(app)s::text, true)
    AND (reason = '{Reason.BLOCKED}' AND blocked_by ? %(code)s::text) IS NOT TRUE
    AND coalesce((coalesce(recovery_attempts, 0) > 0) = %(crashed)s::bool, true)
"""


#: A claim sends up to this many names, whether or not a workflow is waiting under each.
_FEW_NAMES = 100


class Search(NamedTuple):
    """A search says which of a queue's workflows one worker is looking for."""

    worker: Claimant
    backlog: Backlog
    #: The names of the workflows that the worker can run now.
    names: list[str]

    def run(
        self, db: Database, forms: dict[tuple[bool, bool], Statement], **parameters: object
    ) -> list[tuple[Any, ...]]:
        """Runs a statement, in its by-name form if the queue has names that the worker lacks."""
        settings = config()
        known = {name[:_INDEXED_NAME_LENGTH] for name in self.names}
        wanted = [name for name in self.backlog.names if name in known]
        by_name, names = len(wanted) < len(self.backlog.names), self.names
        if len(names) > _FEW_NAMES:
            # Every step is a name too. A workflow of another name that has arrived since the
            # snapshot is found by the next one.
            waiting = set(wanted)
            names = [name for name in names if name[:_INDEXED_NAME_LENGTH] in waiting]
        if by_name:
            parameters["wanted"] = wanted
        return db.run(
            forms[by_name, self.backlog.queue == EXCLUSIVE_QUEUE],
            queue=self.backlog.queue,
            names=names,
            code=self.worker.code,
            crashed=self.worker.crashed,
            version=settings.app_version,
            app=settings.app_name,
            **parameters,
        )


def _front(by_name: bool, columns: str, where: str, order: str, limit: str, lock: str = "") -> str:
    """SQL for the first few waiting workflows of the queue that meet a condition.

    The by-name form reads that many for each name, and keeps the first of them all.
    """
    rest = f"queue_name = %(queue)s::text AND {where} ORDER BY {order} LIMIT {limit} {lock}"
    if not by_name:
        return f"SELECT {columns} FROM dbos_workflow_status WHERE {_WAITING} AND {rest}"
    return f"""
        SELECT of_name.* FROM unnest(ARRAY(SELECT {each("wanted")})) wanted, LATERAL (
            SELECT {columns} FROM dbos_workflow_status
            WHERE {_WAITING_BY_NAME} AND {_INDEXED_NAME} = wanted AND {rest}
        ) of_name
        ORDER BY {order} LIMIT {limit}
    """


def _first_in_line(columns: str, key: str) -> str:
    """SQL for the next workflow to begin in a partition, whether or not this worker can run it.

    Exclusive workflows begin strictly in order. Elsewhere, one that is locked for a moment, or that
    this worker has no thread or no code for, is overtaken.
    """
    where = f"{_PARTITION} = {key} AND {_FRESH} = (SELECT true)"
    return _front(False, columns, where, "priority, position", "1")


def _forms(build: Callable[[bool, bool], Statement]) -> dict[tuple[bool, bool], Statement]:
    """Builds a statement's forms: by name or not, and strictly in order or not."""
    return {form: build(*form) for form in product((False, True), (False, True))}


def _form_name(name: str, by_name: bool, in_order: bool) -> str:
    return name + "_by_name" * by_name + "_in_order" * in_order


class Partition(NamedTuple):
    """A partition holds the counts that decide how many workflows of one key can be claimed."""

    key: str
    #: How many claimable workflows have run before, and how many have not. Counting stops at the
    #: number that the worker has room for.
    resuming: int
    fresh: int
    #: How many have started and not ended. Counting stops at ``partition_concurrency``.
    in_progress: int
    #: How many starts still count against the partition's rate limit, and when the oldest stops.
    starts: int
    next_start: int | None


def _partitions_statement(by_name: bool, in_order: bool) -> Statement:
    def first_key(comparison: str) -> str:
        return _front(by_name, f"{_PARTITION} AS key", f"{_PARTITION} {comparison}", "key", "1")

    def count(fresh: str) -> str:
        if in_order and fresh == "true":
            return f"SELECT count(*) FROM ({_first_in_line('*', 'page.key')}) head WHERE {_CAN_RUN}"
        # Postgres would simplify a plain "= false" to IS NOT NULL, which is not in the index, and
        # then read the whole partition. It cannot simplify a comparison with a subquery.
        where = f"{_PARTITION} = page.key AND {_FRESH} = (SELECT {fresh}) AND {_CAN_RUN}"
        order = "priority, position"
        return f"SELECT count(*) FROM ({_front(by_name, order, where, order, '%(room)s::int')}) few"

    return Statement(
        _form_name("partitions", by_name, in_order),
        f"""
        WITH RECURSIVE page(key, n) AS (
            SELECT ({first_key(">= %(first)s::text")}), 1
            UNION ALL
            SELECT ({first_key("> page.key")}), n + 1
            FROM page WHERE key IS NOT NULL AND n < %(count)s::int
        )
        SELECT key, ({count("false")}), ({count("true")}), (
            SELECT count(*) FROM (
                SELECT FROM dbos_workflow_status
                WHERE queue_name = %(queue)s::text AND queue_partition_key = page.key
                    AND started_at_epoch_ms IS NOT NULL AND status IN {LIVE}
                LIMIT %(concurrency)s::int
            ) in_progress
        ), rate.*
        FROM page, LATERAL ({_rate_use("nullif(page.key, '')")}) rate
        WHERE key IS NOT NULL
        """,
    )


_PARTITIONS = _forms(_partitions_statement)


def partitions(db: Database, search: Search, first: str, count: int, room: int) -> list[Partition]:
    """Returns up to ``count`` partitions that have work, in key order from the key ``first``."""
    concurrency = search.backlog.limits.get("partition_concurrency") or 0
    rows = search.run(db, _PARTITIONS, first=first, count=count, room=room, concurrency=concurrency)
    return [Partition(*row) for row in rows]


# Claiming


class Quota(TypedDict):
    """A quota says how many workflows to claim from one partition."""

    key: str
    take: int
    #: How many of them may be fresh.
    starts: int


def _claim_statement(by_name: bool, in_order: bool) -> Statement:
    front = _front(
        by_name,
        columns=f"workflow_uuid AS id, {_FRESH} AS fresh, priority, position",
        where=f"{_PARTITION} = quota.key AND {_CAN_RUN}",
        order="fresh, priority, position",
        limit="quota.take",
        lock="FOR NO KEY UPDATE SKIP LOCKED",
    )
    is_next = f"WHERE NOT fresh OR id = ({_first_in_line('workflow_uuid', 'quota.key')})"
    return Statement(
        _form_name("claim", by_name, in_order),
        f"""
        WITH picked AS MATERIALIZED (
            SELECT front.*, quota.starts, row_number() OVER (
                PARTITION BY quota.key, fresh ORDER BY priority, position
            ) AS place
            FROM json_to_recordset(%(quotas)s::json) AS quota(key text, take int, starts int),
            LATERAL ({front}) front {is_next if in_order else ""}
        ),
        claimed AS (
            UPDATE dbos_workflow_status w SET
                status = 'PENDING', owner_xid = %(owner)s::text, executor_id = %(worker)s::text,
                reason = NULL, detail = NULL, claims = claims + 1, updated_at = (SELECT dbos_now()),
                started_at_epoch_ms = coalesce(started_at_epoch_ms, (SELECT dbos_now())),
                workflow_deadline_epoch_ms =
                    least(workflow_deadline_epoch_ms, (SELECT dbos_now()) + workflow_timeout_ms),
                application_version = coalesce(application_version, %(version)s::text),
                application_name = coalesce(application_name, %(app)s::text)
            FROM picked
            WHERE w.workflow_uuid = {keyed("picked.id")}
                AND (NOT picked.fresh OR picked.place <= picked.starts)
            RETURNING w.*, picked.fresh
        )
        SELECT workflow_uuid, name, CASE WHEN size <= {SMALL_BYTES} THEN inputs END,
            serialization, run_key::text, owner_xid, queue_name, queue_partition_key, updated_at,
            workflow_deadline_epoch_ms, fresh, claims, forked_from IS NOT NULL,
            coalesce(recovery_attempts, 0), on_trial, context, subjects::text, created_at,
            priority, attributes::text, parent_workflow_id IS NOT NULL, coalesce(outages, 0),
            CASE WHEN size > {SMALL_BYTES} THEN size ELSE 0 END, call_id
        FROM claimed w LEFT JOIN LATERAL (
            -- Postgres knows the length of a long text without reading it.
            SELECT inputs, octet_length(inputs) AS size FROM dbos_workflow_input i
            WHERE i.workflow_uuid = w.workflow_uuid LIMIT 1
        ) input ON true
        ORDER BY fresh, priority, position
        """,
    )


_CLAIM = _forms(_claim_statement)


def claim(db: Database, search: Search, quotas: list[Quota]) -> list[Claim]:
    """Makes the worker the owner of each quota's workflows. Those that have run before go first."""
    owner = f"{search.worker.process}.{os.urandom(8).hex()}"
    rows = search.run(db, _CLAIM, worker=search.worker.id, owner=owner, quotas=quotas)
    return [Claim(*row) for row in rows]
