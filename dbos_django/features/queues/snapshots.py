"""Finds the queues that have work, and the next timer and deadline, in one query."""

from typing import NamedTuple

from ...db.statements import LIVE, Database, Statement
from .waiting_work import INDEXED_NAME, PARTITION, WAITING, WAITING_BY_NAME, Backlog


def _smallest(column: str, condition: str, direction: str = "ASC") -> str:
    """SQL for a column's smallest value. min() reads a whole index that is thought to be empty."""
    return f"""
        SELECT {column} FROM dbos_workflow_status WHERE {condition} AND {column} IS NOT NULL
        ORDER BY {column} {direction} LIMIT 1
    """


def _largest(column: str, condition: str) -> str:
    return _smallest(column, condition, "DESC")


class QueueSnapshot(NamedTuple):
    """A snapshot lists everything that a worker could act on, as of the database's time ``now``."""

    now: int
    #: Whether any wake-ups are waiting to be delivered.
    wakeups: bool
    next_timer: int | None
    next_deadline: int | None
    backlogs: list[Backlog]


_IN_BUSY_QUEUE = f"{WAITING} AND queue_name = busy.queue"
_IN_BUSY_QUEUE_BY_NAME = f"{WAITING_BY_NAME} AND queue_name = busy.queue"
_NEXT_NAME = _largest(INDEXED_NAME, f"{_IN_BUSY_QUEUE_BY_NAME} AND {INDEXED_NAME} < names.found")

# This is the only query that an idle worker repeats. It jumps through the indexes from one queue,
# and one name, to the next, so neither long queues nor empty ones add to its cost. It goes
# backwards, because the entries that claimed workflows leave behind are at the front of a queue.
_SNAPSHOT = Statement(
    "queue_snapshot",
    f"""
    WITH RECURSIVE busy(queue) AS (
        SELECT ({_largest("queue_name", WAITING)})
        UNION ALL
        SELECT ({_largest("queue_name", f"{WAITING} AND queue_name < busy.queue")})
        FROM busy WHERE queue IS NOT NULL
    )
    SELECT dbos_now(),
        (SELECT id FROM dbos_wakeups ORDER BY id DESC LIMIT 1) IS NOT NULL,
        ({_smallest("delay_until_epoch_ms", "status IN ('DELAYED', 'SUSPENDED')")}),
        ({_smallest("workflow_deadline_epoch_ms", f"status IN {LIVE}")}),
        (
            SELECT coalesce(json_agg(json_build_array(
                busy.queue,
                ({_largest(PARTITION, f"{_IN_BUSY_QUEUE} AND {PARTITION} > ''")}) IS NOT NULL,
                coalesce(q.declared, '{{}}') || coalesce(q.overrides, '{{}}'),
                ARRAY(
                    WITH RECURSIVE names(found) AS (
                        SELECT ({_largest(INDEXED_NAME, _IN_BUSY_QUEUE_BY_NAME)})
                        UNION ALL
                        -- The limit only lowers the estimated cost, which would otherwise come
                        -- close to the level at which Postgres JIT-compiles a query.
                        (SELECT ({_NEXT_NAME}) FROM names WHERE found IS NOT NULL LIMIT 1)
                    )
                    SELECT found FROM names WHERE found IS NOT NULL
                )
            ) ORDER BY busy.queue), '[]')
            FROM busy LEFT JOIN dbos_queues q ON q.name = busy.queue
            WHERE busy.queue IS NOT NULL AND q.paused IS NOT TRUE
        )
    """,
)


def snapshot(db: Database) -> QueueSnapshot:
    now, wakeups, timer, deadline, backlogs = db.run(_SNAPSHOT)[0]
    return QueueSnapshot(now, wakeups, timer, deadline, [Backlog(*backlog) for backlog in backlogs])
