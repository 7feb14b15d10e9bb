"""How an execution lets go of a workflow that has not ended."""

from typing import Literal, TypedDict

from ..db.ownership import ANY_OWNED, EACH_OWNED, NotWritten, Write, not_written, owned_batch
from ..db.statements import Database
from ..status import Reason
from .checkpoints import REPLACE_ATTEMPT


class WaitTarget(TypedDict, total=False):
    """A row of the waiters table."""

    #: Only a waiter in memory waits for a "start".
    kind: Literal["message", "result", "event", "stream", "start"]
    target: str
    key: str
    stream_offset: int
    batch: int
    fail_fast: bool


class UnfinishedWait(TypedDict):
    """When a wait began and when it times out, so that a replay keeps both."""

    step: int
    name: str
    started: int
    due: int | None


# Whoever changes a flagged target writes a wake-up, and so does this statement. Each is handled
# after its own commit, so the later one sees both the wait and the change.
_WRITE_SUSPENSIONS = owned_batch(
    "write_suspensions",
    """wake_at bigint, reason text, detail text, topic text, waits json, unfinished json,
    outages int, cause jsonb""",
    f"""
    waits AS MATERIALIZED (
        SELECT owned.id, wait.* FROM owned, json_to_recordset(owned.waits) AS wait(
            kind text, target text, key text, stream_offset int, batch int, fail_fast bool
        )
    ),
    unflagged AS MATERIALIZED (
        SELECT waits.id, waits.target, (
            SELECT true FROM dbos_workflow_status WHERE workflow_uuid = waits.target
            FOR NO KEY UPDATE SKIP LOCKED
        ) AS locked
        FROM waits WHERE kind <> 'message' AND NOT coalesce((
            SELECT awaited OR parent_workflow_id = waits.id FROM dbos_workflow_status
            WHERE workflow_uuid = waits.target
        ), false)
    ),
    flagged AS (
        UPDATE dbos_workflow_status SET awaited = true
        WHERE workflow_uuid = ANY(ARRAY(
            SELECT target FROM unflagged WHERE locked EXCEPT SELECT id FROM owned
        ))
    ),
    parked AS (
        UPDATE dbos_workflow_status w SET
            status = 'SUSPENDED', owner_xid = NULL, updated_at = (SELECT dbos_now()),
            reason = owned.reason, detail = owned.detail, cause = owned.cause,
            suspend_key = owned.topic,
            -- One statement cannot update a row twice, so targets that park too are flagged here.
            awaited = w.awaited OR owned.id IN (SELECT target FROM unflagged),
            -- A target that is held, or does not exist yet, cannot be flagged. Look again soon.
            delay_until_epoch_ms = least(owned.wake_at, CASE
                WHEN owned.id IN (SELECT id FROM unflagged WHERE locked IS NULL)
                THEN (SELECT dbos_now()) + 500
            END),
            -- To reach a wait is to have got past whatever crashed.
            recovery_attempts =
                CASE WHEN owned.reason = '{Reason.WAITING}' THEN 0 ELSE w.recovery_attempts END,
            on_trial = false, outages = owned.outages
        {EACH_OWNED}
    ),
    forgotten AS (DELETE FROM dbos_waiters WHERE workflow_uuid = {ANY_OWNED}),
    registered AS (
        INSERT INTO dbos_waiters (
            workflow_uuid, kind, target_uuid, key, stream_offset, batch, fail_fast
        )
        SELECT id, kind, target, key, stream_offset, batch, coalesce(fail_fast, false) FROM waits
    ),
    look_again AS (
        INSERT INTO dbos_wakeups (workflow_uuid, own) SELECT DISTINCT id, true FROM waits
    ),
    begun AS (
        INSERT INTO dbos_step_attempts (
            workflow_uuid, function_id, attempt, function_name, started_at_epoch_ms, due_at_epoch_ms
        )
        SELECT owned.id, step, 0, name, started, due FROM owned, json_to_recordset(owned.unfinished)
            AS u(step int, name text, started bigint, due bigint)
        {REPLACE_ATTEMPT}
    )
    """,
)


def write_suspensions(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    return not_written(db.run(_WRITE_SUSPENSIONS, rows=rows))


_WRITE_RELEASES = owned_batch(
    "write_releases",
    "unclaim bool",
    f"""
    released AS (
        UPDATE dbos_workflow_status w SET
            status = 'ENQUEUED', owner_xid = NULL, on_trial = false,
            -- A first claim that never ran leaves the workflow as fresh as it found it.
            started_at_epoch_ms = CASE WHEN unclaim THEN NULL ELSE w.started_at_epoch_ms END,
            claims = w.claims - CASE WHEN unclaim THEN 1 ELSE 0 END,
            workflow_deadline_epoch_ms = CASE
                WHEN unclaim AND w.workflow_deadline_epoch_ms - w.workflow_timeout_ms
                    = w.started_at_epoch_ms THEN NULL
                ELSE w.workflow_deadline_epoch_ms
            END
        {EACH_OWNED}
    )
    """,
)


def release_row(*, unclaim: bool = False) -> Write:
    """It names no witnesses, since it is also how a run with a lost checkpoint gives way."""
    return {"unclaim": unclaim, "after": []}


def write_releases(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Hands workflows back to their queues. It does not count as a crash."""
    db.effects.work = True
    return not_written(db.run(_WRITE_RELEASES, rows=rows))


_WRITE_TRIALS = owned_batch(
    "write_trials",
    "trial bool",
    f"""
    marked AS (
        UPDATE dbos_workflow_status w SET on_trial = trial
        {EACH_OWNED}
    )
    """,
)


def write_trials(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    return not_written(db.run(_WRITE_TRIALS, rows=rows))
