"""Keeps a record of abandoned attempts: those that run on although their timeout has passed.

The workflow goes on without such an attempt, and may fail. Its compensations must still wait until
the attempt has returned or its process is dead, since a refund that overtook its charge would undo
nothing. Any worker may run the compensations, so the record is in the database.
"""

from ..db.ownership import NotWritten, Write
from ..db.statements import IS_CALL_CHILD, LIVE, STATUS_NO_INDEX, Database, Statement, among

# The attempt also holds back the compensations of its workflow's ancestors.
_RECORD = Statement(
    "record_abandoned",
    """
    WITH RECURSIVE line(attempt, id, worker, process) AS (
        SELECT attempt, id COLLATE "C", worker, process
        FROM json_to_recordset(%(rows)s::json)
            AS r(attempt text, id text, worker text, process text)
        UNION
        SELECT attempt,
            (SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = line.id),
            worker, process
        FROM line WHERE id IS NOT NULL
    )
    INSERT INTO dbos_abandoned_attempts (attempt, workflow_uuid, worker_id, process)
    SELECT * FROM line WHERE id IS NOT NULL
    """,
)


def record(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """It has no ownership check, because a cancelled workflow's attempt must be recorded too."""
    db.run(_RECORD, rows=rows)
    return {}


_FORGET = Statement(
    "forget_abandoned", f"DELETE FROM dbos_abandoned_attempts WHERE attempt = {among('attempts')}"
)


def forget(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """For attempts that have returned at last."""
    db.run(_FORGET, attempts=[row["attempt"] for row in rows])
    return {}


_FORGET_DEAD = Statement(
    "forget_dead_attempts",
    f"""
    DELETE FROM dbos_abandoned_attempts
    WHERE (worker_id = %(worker)s::text AND NOT process = {among("alive")})
        OR NOT EXISTS (SELECT FROM dbos_workers WHERE id = worker_id)
    """,
)


def forget_dead(db: Database, worker: str, alive: list[str]) -> None:
    """For the attempts of dead workers, and of this worker's processes that are not ``alive``."""
    db.run(_FORGET_DEAD, worker=worker, alive=alive)


# A queued step or an item of a map holds its parent's compensations back too, while it is live. If
# it was cancelled in the middle of a step, it does so until its delay_until_epoch_ms, which its
# worker moves as it does that of an undo workflow (see ``compensation.delay_undo``).
def may_still_act(id: str) -> str:
    """Returns an SQL condition: work of the ended workflow ``id`` may still be in progress."""
    return f"""(
        EXISTS (
            WITH RECURSIVE tree(id, works) AS (
                SELECT {id}, false
                UNION
                SELECT child.* FROM tree, LATERAL (
                    SELECT workflow_uuid,
                        {STATUS_NO_INDEX} IN {LIVE} OR delay_until_epoch_ms > dbos_now()
                    FROM dbos_workflow_status w
                    WHERE parent_workflow_id = tree.id AND {IS_CALL_CHILD}
                        AND {STATUS_NO_INDEX} <> 'SUCCESS'
                    OFFSET 0
                ) child
            )
            SELECT FROM tree WHERE works
        )
        OR {has_attempts(id)}
    )"""


def has_attempts(id: str) -> str:
    """Returns an SQL condition: an abandoned attempt of ``id`` or of a descendant is running."""
    return f"""EXISTS (
        SELECT FROM dbos_abandoned_attempts
        WHERE workflow_uuid = {id} AND EXISTS (SELECT FROM dbos_workers WHERE id = worker_id)
    )"""


_HOLDS_BACK = Statement(
    "undo_must_wait",
    f"""
    SELECT true FROM dbos_workflow_status undo
    WHERE workflow_uuid = %(id)s::text AND {may_still_act("undo.parent_workflow_id")}
    """,
)


def holds_back(db: Database, undo_id: str) -> bool:
    """Whether an attempt that this undo workflow may have to undo is still running."""
    return bool(db.run(_HOLDS_BACK, id=undo_id))
