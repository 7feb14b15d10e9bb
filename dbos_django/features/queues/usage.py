"""Counts how much of a queue's limits is in use, and records starts against its rate limits."""

from typing import NamedTuple

from ...db.advisory_locks import LockSpace, lock_name
from ...db.statements import Database, Statement


class Usage(NamedTuple):
    """A usage says how much of a queue's limits all the workers together have used."""

    running: int
    #: How many of those are on this worker, in any of its processes.
    running_here: int
    #: How many starts still count against the rate limit.
    starts: int
    #: When the oldest of those starts stops counting.
    next_start: int | None


def rate_use(partition: str) -> str:
    """Returns SQL for how many starts count against a rate limit, and when the oldest stops."""
    return f"""
        SELECT coalesce(sum(starts), 0), min(expires_at) FROM dbos_rate_uses
        WHERE queue_name = %(queue)s::text AND partition_key = {partition}
            AND expires_at > (SELECT dbos_now())
    """


_USAGE = Statement(
    "queue_usage",
    f"""
    SELECT * FROM (
        SELECT count(*), count(*) FILTER (WHERE executor_id = %(worker)s::text)
        FROM dbos_workflow_status WHERE status = 'PENDING' AND queue_name = %(queue)s::text
    ) running, ({rate_use("''")}) rate
    """,
)


def lock(db: Database, queue: str) -> None:
    """Keeps other workers from claiming under the queue's limits until the transaction ends."""
    lock_name(db, LockSpace.QUEUE, queue)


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
