"""Saves the end of a run whose workflow has not ended: it is suspended, or goes back to its queue.

``wakeups`` explains how a suspended workflow is woken.
"""

from typing import Literal, TypedDict

from ..db.ownership import ANY_OWNED, EACH_OWNED, NotWritten, Write, not_written, owned_batch
from ..db.statements import Database
from ..status import EXCLUSIVE_QUEUE, Reason
from .checkpoints import REPLACE_ATTEMPT


class WaitTarget(TypedDict, total=False):
    """One change that a wait is watching for. It becomes a row of the waiters table."""

    #: The kind "start" is used only outside a body, so it is never stored.
    kind: Literal["message", "answer", "result", "event", "stream", "map", "remote", "start"]
    #: The id of the workflow that is watched. ``models.Waiter`` describes the other keys.
    target: str
    key: str
    stream_offset: int
    batch: int
    fail_fast: bool


class UnfinishedWait(TypedDict):
    """The start and the timeout of a wait, which are saved so that a replay does not restart it."""

    step: int
    name: str
    started: int
    due: int | None


# A workflow that is waited for (a target) gets the flag `awaited`, and whoever changes a flagged
# workflow inserts a wake-up. This statement inserts one too. Each wake-up is handled after its own
# commit, so if a change races with the suspension, the later wake-up sees both of them.
_WRITE_SUSPENSIONS = owned_batch(
    "write_suspensions",
    """wake_at bigint, reason text, detail text, topic text, waits json, unfinished json,
    outages int, cause jsonb, leaves_queue bool""",
    f"""
    waits AS MATERIALIZED (
        SELECT owned.id, wait.* FROM owned, json_to_recordset(owned.waits) AS wait(
            kind text, target text, key text, stream_offset int, batch int, fail_fast bool
        )
    ),
    -- A wait for a message needs no flag, because a send does not look at it.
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
    suspended AS (
        UPDATE dbos_workflow_status w SET
            status = 'SUSPENDED', owner_xid = NULL, updated_at = (SELECT dbos_now()),
            reason = owned.reason, detail = owned.detail, cause = owned.cause,
            suspend_key = owned.topic,
            -- Without a start time it holds no place, and its next claim counts as a start.
            started_at_epoch_ms =
                CASE WHEN owned.leaves_queue THEN NULL ELSE w.started_at_epoch_ms END,
            -- One statement cannot update a row twice, so a target that is being suspended in this
            -- same batch is flagged here.
            awaited = w.awaited OR owned.id IN (SELECT target FROM unflagged),
            -- A target that is locked, or does not exist yet, cannot be flagged. The waiter then
            -- wakes in half a second to try again.
            delay_until_epoch_ms = least(owned.wake_at, CASE
                WHEN owned.id IN (SELECT id FROM unflagged WHERE locked IS NULL)
                THEN (SELECT dbos_now()) + 500
            END),
            -- Reset the crash count: the workflow has made progress.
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
    """Suspends a batch of workflows, and records what each is waiting for."""
    return not_written(db.run(_WRITE_SUSPENSIONS, rows=rows))


_WRITE_RELEASES = owned_batch(
    "write_releases",
    "unclaim bool, lock text",
    f"""
    released AS (
        UPDATE dbos_workflow_status w SET
            status = 'ENQUEUED', owner_xid = NULL, on_trial = false,
            -- Undo a first claim that never ran, as if the workflow had not been started.
            started_at_epoch_ms = CASE WHEN unclaim THEN NULL ELSE w.started_at_epoch_ms END,
            claims = w.claims - CASE WHEN unclaim THEN 1 ELSE 0 END,
            workflow_deadline_epoch_ms = CASE
                WHEN unclaim AND w.workflow_deadline_epoch_ms - w.workflow_timeout_ms
                    = w.started_at_epoch_ms THEN NULL
                ELSE w.workflow_deadline_epoch_ms
            END,
            -- A workflow that needs a lock moves to its line, without its old queue's dedup key.
            queue_name = CASE WHEN lock IS NULL THEN w.queue_name ELSE '{EXCLUSIVE_QUEUE}' END,
            queue_partition_key = coalesce(lock, w.queue_partition_key),
            deduplication_id = CASE WHEN lock IS NULL THEN w.deduplication_id END
        {EACH_OWNED}
    )
    """,
)


def release_row(*, unclaim: bool = False, lock: str | None = None) -> Write:
    """Returns the values for one release.

    It asks for no checkpoint to be checked, because a run must be able to release its workflow
    after the database has lost one.
    """
    return {"unclaim": unclaim, "lock": lock, "after": []}


def write_releases(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Puts a batch of workflows back on their queues. This does not count as a crash."""
    db.effects.new_work = True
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
    """Sets ``on_trial``, which marks a workflow as running its last allowed recovery."""
    return not_written(db.run(_WRITE_TRIALS, rows=rows))
