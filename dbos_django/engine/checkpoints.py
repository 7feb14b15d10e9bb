"""Writes checkpoints and failed attempts to the database. ``histories`` reads them back.

A checkpoint is the saved result of one durable call. It is stored under the call's step id, which
is the call's position in the body, counted from 1.
"""

from typing import TypedDict

from django.db import DatabaseError

from ..db.ownership import NotWritten, Write, may_write, not_written, owned_batch
from ..db.statements import (
    MAY_HAVE_WAITERS,
    Database,
    Statement,
    keyed,
)
from .outcomes import Outcome


def checkpoint(
    step: int, name: str, outcome: Outcome, started: int, completed: int, fingerprint: int | None
) -> Write:
    """Returns the values with which one checkpoint is written."""
    output, error, format, child = outcome
    return {
        "step": step,
        "name": name,
        "output": output,
        "error": error,
        "format": format,
        "child": child,
        "started": started,
        "completed": completed,
        "fingerprint": fingerprint,
    }


#: The SQL types of what ``checkpoint`` returns.
COLUMNS = """
    step int, name text, output text, error text, format text, child text,
    started bigint, completed bigint, fingerprint bigint
"""
_INTO = """
    INSERT INTO dbos_operation_outputs (
        workflow_uuid, function_id, function_name, output, error, serialization,
        child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, retention_timestamp,
        fingerprint
    )
"""
#: An INSERT that lacks its FROM, which must have an ``id`` and the columns of ``COLUMNS``.
INSERT_CHECKPOINTS = f"""
    {_INTO} SELECT id, step, name, output, error, format, child, started, completed, completed,
        fingerprint
"""

# Only the owner can write, so a conflict means that this same write was sent twice, after its
# answer was lost.
_WRITE_STEPS = owned_batch(
    "write_steps", COLUMNS, f"saved AS ({INSERT_CHECKPOINTS} FROM owned ON CONFLICT DO NOTHING)"
)


def write_steps(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Saves a batch of checkpoints, which may belong to many runs."""
    checked = [row["after"].copy() for row in rows]
    missed = not_written(db.run(_WRITE_STEPS, rows=rows))
    # A run's checkpoints in one batch commit together, so later writes need check only one of them.
    written = {id(row["after"]): index for index, row in enumerate(rows) if index not in missed}
    for index in written.values():
        rows[index]["after"].replace(checked[index], rows[index]["step"])
    return missed


#: The time at which the server started. It changes with a restart or a failover.
_SERVER = "extract(epoch FROM pg_postmaster_start_time())::text"
_CHECK_LATEST = Statement(
    "check_latest",
    f"""
    SELECT {_SERVER} FROM dbos_workflow_status w WHERE {may_write("%(id)s::text")}
    """,
)


def check_latest(db: Database, id: str, owner: str, after: list[int]) -> str | None:
    """Makes the ownership check before a SERIALIZABLE transaction begins.

    It returns a value that identifies the server, or None if the check fails.

    Looking up checkpoints inside such a transaction would read the index that every checkpoint is
    added to, and any two of these transactions would conflict. So they are looked up beforehand,
    and the commit only verifies that there has been no failover since.
    """
    return next((row[0] for row in db.run(_CHECK_LATEST, id=id, owner=owner, after=after)), None)


_COMMIT_WITH_CHECKPOINTS = Statement(
    "commit_with_checkpoints",
    f"""
    WITH owned AS MATERIALIZED (
        SELECT w.workflow_uuid AS id FROM dbos_workflow_status w
        WHERE {may_write("%(id)s::text")} AND coalesce(%(server)s::text = {_SERVER}, true)
        FOR NO KEY UPDATE
    ),
    saved AS (
        {INSERT_CHECKPOINTS} FROM owned, json_to_recordset(%(rows)s::json) AS r({COLUMNS})
    )
    -- dbos_fenced() raises an error, which stops a COMMIT that was sent with this statement.
    SELECT coalesce((SELECT true FROM owned), dbos_fenced(%(id)s::text))
    """,
)


def commit_with_checkpoints(
    db: Database,
    id: str,
    owner: str,
    after: list[int],
    checkpoints: list[Write],
    server: str | None = None,
) -> bool:
    """Saves checkpoints as the last statement of the open transaction.

    It waits for the lock on the workflow's row. It returns False if the run has lost the workflow,
    and the transaction can then only roll back.
    """
    try:
        db.run_last(
            _COMMIT_WITH_CHECKPOINTS,
            id=id,
            owner=owner,
            after=after,
            server=server,
            rows=checkpoints,
        )
    except DatabaseError as error:
        if getattr(error.__cause__, "sqlstate", None) != "55D01":  # Raised by dbos_fenced().
            raise
        return False
    return True


class CallCheckpoint(TypedDict):
    """The SQL parameters that ``OWNED`` and ``checkpoint_of`` need.

    With those two fragments, one statement can check ownership, do a call's work and save its
    checkpoint.
    """

    caller: str
    owner: str
    after: list[int]
    step: int
    step_name: str
    fingerprint: int | None
    now: int


#: A CTE with the calling workflow's row. It is empty if the run has lost the workflow, or if
#: another transaction has locked the row.
OWNED = f"""
    owned AS MATERIALIZED (
        SELECT workflow_uuid AS id, {MAY_HAVE_WAITERS} AS watched FROM dbos_workflow_status w
        WHERE {may_write("%(caller)s::text")} FOR NO KEY UPDATE SKIP LOCKED
    )
"""


def checkpoint_of(effect: str, *, child: str = "NULL") -> str:
    """Returns a CTE that saves the call's checkpoint if the CTE named ``effect`` has a row."""
    return f"""
    checkpointed AS (
        {_INTO} SELECT %(caller)s::text, %(step)s::int, %(step_name)s::text, NULL, NULL, NULL,
            {child}, at, at, at, %(fingerprint)s::bigint
        FROM {effect}, (SELECT %(now)s::bigint AS at) clock
    )
    """


_HAS_STEP = Statement(
    "has_step",
    """
    SELECT true FROM dbos_operation_outputs
    WHERE workflow_uuid = %(id)s::text AND function_id = %(step)s::int
    """,
)


def has_step(db: Database, id: str, step: int) -> bool:
    """Returns whether the workflow has a checkpoint with this step id."""
    return bool(db.run(_HAS_STEP, id=id, step=step))


REPLACE_ATTEMPT = """
    ON CONFLICT (workflow_uuid, function_id, attempt) DO UPDATE SET
        function_name = excluded.function_name, error = excluded.error,
        serialization = excluded.serialization, due_at_epoch_ms = excluded.due_at_epoch_ms,
        started_at_epoch_ms = excluded.started_at_epoch_ms,
        completed_at_epoch_ms = excluded.completed_at_epoch_ms,
        call_id = CASE WHEN dbos_step_attempts.function_name = excluded.function_name
            THEN dbos_step_attempts.call_id END
"""

_WRITE_ATTEMPTS = owned_batch(
    "write_attempts",
    """step int, attempt int, name text, error text, format text,
    started bigint, completed bigint, due bigint""",
    f"""
    saved AS (
        INSERT INTO dbos_step_attempts (
            workflow_uuid, function_id, attempt, function_name, error, serialization,
            started_at_epoch_ms, completed_at_epoch_ms, due_at_epoch_ms
        )
        SELECT id, step, attempt, name, error, format, started, completed, due FROM owned
        {REPLACE_ATTEMPT}
    ),
    -- Delete the attempts of a different step that had this step id before a deploy.
    replaced AS (
        DELETE FROM dbos_step_attempts a USING owned
        WHERE a.workflow_uuid = {keyed("owned.id")} AND a.function_id = owned.step
            AND a.function_name <> owned.name AND a.attempt <> owned.attempt
    )
    """,
)


def write_attempts(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Saves a batch of failed attempts, each with the time at which the next one is due."""
    return not_written(db.run(_WRITE_ATTEMPTS, rows=rows))
