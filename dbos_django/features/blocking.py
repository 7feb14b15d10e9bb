"""Blocks the workflows that the code cannot run, and retries them after a deploy.

A workflow is blocked when its run hits a bug, or when the code does not match its history. It is
suspended, not failed, so nothing is compensated. Its ``blocked_by`` column records the digest of
each version of the code that has failed on it. Every worker regularly looks for blocked workflows
that its own code has not tried, and puts them back on their queues.
"""

from ..conf import config
from ..db.ownership import EACH_OWNED, NotWritten, Write, not_written, owned_batch
from ..db.statements import Database, Statement, among
from ..engine import definitions
from ..status import DEFAULT_QUEUE, SERVED_WITH_DEFAULT, Reason
from .retry import reopening
from .retry.retrying import retry_awaited

_BATCH = 2000


# Blocking


# A workflow's progress is the number of checkpoints that remain once its failure is removed. The
# failed step and the calls of an exception handler do not count. If they did, two broken releases
# could each seem to make progress, and pass the workflow back and forth for ever.
_PROGRESS = """
    SELECT count(*) AS reached FROM dbos_operation_outputs
    WHERE workflow_uuid = owned.id AND superseded IS NOT TRUE AND (
        ((owned.failure -> 'steps') || (owned.failure -> 'reactions')) @> to_jsonb(function_id)
    ) IS NOT TRUE
"""

_WRITE_BLOCKS = owned_batch(
    "write_blocks",
    """detail text, code text, replayed bool, error text, format text, error_type text,
    failed_step text, failure jsonb, cause jsonb""",
    f"""
    blocked AS (
        UPDATE dbos_workflow_status w SET
            status = 'SUSPENDED', reason = '{Reason.BLOCKED}', detail = owned.detail,
            cause = owned.cause, owner_xid = NULL, updated_at = (SELECT dbos_now()),
            on_trial = false, outages = NULL,
            error_type = owned.error_type, failed_step = owned.failed_step, failure = owned.failure,
            -- Add this code's digest with the progress so far. Drop the digests that failed at an
            -- earlier point, because that code may succeed from here.
            blocked_by = (
                SELECT kept || jsonb_build_object(CASE
                    -- This run only replayed a failure that other code may have saved, so this code
                    -- gets one more try.
                    WHEN owned.replayed AND NOT kept ? (owned.code || ' replayed')
                    THEN owned.code || ' replayed' ELSE owned.code
                END, reached)
                FROM ({_PROGRESS}) progress, LATERAL (
                    SELECT coalesce(jsonb_object_agg(key, value), '{{}}') AS kept
                    FROM jsonb_each(w.blocked_by) WHERE value::bigint >= reached
                ) earlier
            )
        {EACH_OWNED}
    ),
    -- The error is stored like a failed workflow's, until the workflow is tried again.
    saved AS (
        INSERT INTO dbos_workflow_output (workflow_uuid, error, serialization)
        SELECT id, error, format FROM owned WHERE error IS NOT NULL
        ON CONFLICT (workflow_uuid) DO UPDATE
        SET error = excluded.error, serialization = excluded.serialization
    )
    """,
)


def write_blocks(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Saves a batch of runs that ended as ``Blocked``.

    The failed step's checkpoint is removed now, so that the step runs again however the workflow is
    later woken.
    """
    with db.transaction():
        missed = not_written(db.run(_WRITE_BLOCKS, rows=rows))
        reopening.reopen(db, [row["id"] for index, row in enumerate(rows) if index not in missed])
    return missed


# Trying again with other code


def requeue_blocked(db: Database, code: str, queues: list[str] | None) -> int:
    """Puts a batch of the blocked workflows that this code has not tried back on their queues.

    Returns how many there were. ``queues`` is None for all queues.
    """
    names = list(definitions.workflows)
    # Usually there are none, so check with a single statement before opening a transaction.
    if not _lock_untried(db, code, names, queues):
        return 0
    with db.transaction():
        untried = _lock_untried(db, code, names, queues)
        # A child with nothing to compensate fails on a bug instead of being blocked. Retry such
        # children too, or the parent would only get the same error again.
        retry_awaited(db, [id for id, awaited_others in untried.items() if awaited_others])
        _requeue(db, list(untried))
    return len(untried)


_BLOCKED_HERE = f"""
    reason = '{Reason.BLOCKED}' AND name = {among("names")}
    AND coalesce(application_name = %(app)s::text, true)
    AND (%(queues)s::json IS NULL OR queue_name = {among("queues")})
"""


def _served(names: list[str], queues: list[str] | None) -> dict[str, object]:
    """Returns the parameters of ``_BLOCKED_HERE``: the workflows and queues of one worker."""
    if queues is not None and DEFAULT_QUEUE in queues:
        queues = [*queues, *SERVED_WITH_DEFAULT]
    return {"names": names, "queues": queues, "app": config().app_name}


# The conditions on status and completed_at are there so that the index dbos_troubled is used.
_LOCK_UNTRIED = Statement(
    "lock_untried",
    f"""
    SELECT workflow_uuid, failure -> 'awaited' <> '[]' FROM dbos_workflow_status
    WHERE status = 'SUSPENDED' AND completed_at IS NULL AND {_BLOCKED_HERE}
        AND (blocked_by ? %(code)s::text) IS NOT TRUE
    LIMIT {_BATCH} FOR NO KEY UPDATE SKIP LOCKED
    """,
)


def _lock_untried(
    db: Database, code: str, names: list[str], queues: list[str] | None
) -> dict[str, bool]:
    """Locks blocked workflows that this code has not tried.

    Returns, by id, whether each was blocked by an error from a workflow that it had awaited.
    """
    return dict(db.run(_LOCK_UNTRIED, code=code, **_served(names, queues)))


# The workflow keeps the reason "blocked" until it is claimed. That is what stops code that has
# already failed on it from claiming it.
_REQUEUE = Statement(
    "requeue_blocked",
    f"""
    WITH requeued AS (
        UPDATE dbos_workflow_status SET
            status = 'ENQUEUED', updated_at = (SELECT dbos_now()),
            error_type = NULL, failed_step = NULL, failure = NULL,
            -- Untie it from its version, which cannot run it. A fix will have a new version.
            application_version = CASE WHEN %(version)s::text IS NULL THEN application_version END
        WHERE workflow_uuid = {among("ids")}
    )
    DELETE FROM dbos_workflow_output WHERE workflow_uuid = {among("ids")}
    """,
)


def _requeue(db: Database, ids: list[str]) -> None:
    """Puts blocked workflows back on their queues. The caller must have locked them."""
    db.run(_REQUEUE, ids=ids, version=config().app_version)
    db.effects.new_work = True


_FORGET_FAILED_REPLAYS = Statement(
    "forget_failed_replays",
    f"""
    UPDATE dbos_workflow_status SET blocked_by = blocked_by - %(code)s::text
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status
        WHERE status IN ('SUSPENDED', 'ENQUEUED') AND completed_at IS NULL AND {_BLOCKED_HERE}
            AND failed_step IS NULL AND blocked_by ? %(code)s::text
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    """,
)


def forget_failed_replays(
    db: Database, code: str, names: list[str], queues: list[str] | None
) -> None:
    """Lets this code try again the workflows that it blocked on without any step having failed.

    A worker calls this when it starts. Trying those again is only a replay, so it cannot repeat a
    step's side effects.
    """
    db.run(_FORGET_FAILED_REPLAYS, code=code, **_served(names, queues))
