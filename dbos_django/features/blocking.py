"""Blocking a workflow that this code cannot run, and offering it to other code."""

from ..conf import config
from ..db.ownership import EACH_OWNED, NotWritten, Write, not_written, owned_batch
from ..db.statements import Database, Statement, among
from ..engine import definitions
from ..status import DEFAULT_QUEUE, INTERNAL_QUEUE, Reason
from .retry import reopening
from .retry.retrying import retry_awaited

_BATCH = 2000

# How far the workflow has got: the checkpoints that stay once its failure is taken back. A retry's
# pause or a handler's calls add nothing to it, so two broken releases cannot take turns for ever.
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
            -- Code that failed further back may do better from here.
            blocked_by = (
                SELECT kept || jsonb_build_object(CASE
                    -- Other code may have recorded that failure, so this code gets one more try.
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
    -- The traceback goes where a failed workflow's does, until the workflow is tried again.
    saved AS (
        INSERT INTO dbos_workflow_output (workflow_uuid, error, serialization)
        SELECT id, error, format FROM owned WHERE error IS NOT NULL
        ON CONFLICT (workflow_uuid) DO UPDATE
        SET error = excluded.error, serialization = excluded.serialization
    )
    """,
)


def write_blocks(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """The failed step loses its checkpoint at once, so it runs again after any wake-up."""
    with db.transaction():
        missed = not_written(db.run(_WRITE_BLOCKS, rows=rows))
        reopening.reopen(db, [row["id"] for index, row in enumerate(rows) if index not in missed])
    return missed


_BLOCKED_HERE = f"""
    reason = '{Reason.BLOCKED}' AND name = {among("names")}
    AND coalesce(application_name = %(app)s::text, true)
    AND (%(queues)s::json IS NULL OR queue_name = {among("queues")})
"""

# The status and the missing end time are how the index dbos_troubled finds these rows.
_LOCK_UNTRIED = Statement(
    "lock_untried",
    f"""
    SELECT workflow_uuid, failure -> 'awaited' <> '[]' FROM dbos_workflow_status
    WHERE status = 'SUSPENDED' AND completed_at IS NULL AND {_BLOCKED_HERE}
        AND (blocked_by ? %(code)s::text) IS NOT TRUE
    LIMIT {_BATCH} FOR NO KEY UPDATE SKIP LOCKED
    """,
)


def _served(names: list[str], queues: list[str] | None) -> dict[str, object]:
    if queues is not None and DEFAULT_QUEUE in queues:
        queues = [*queues, INTERNAL_QUEUE]
    return {"names": names, "queues": queues, "app": config().app_name}


def lock_untried(
    db: Database, code: str, names: list[str], queues: list[str] | None
) -> dict[str, bool]:
    """Blocked workflows that this code has not tried, each with whether it awaited others."""
    return dict(db.run(_LOCK_UNTRIED, code=code, **_served(names, queues)))


# It keeps its reason until it is claimed, and so is claimed by no code that has failed on it.
_OFFER = Statement(
    "offer_blocked",
    f"""
    WITH offered AS (
        UPDATE dbos_workflow_status SET
            status = 'ENQUEUED', updated_at = (SELECT dbos_now()),
            error_type = NULL, failed_step = NULL, failure = NULL,
            -- The version that it is bound to cannot run it, and a fix is a new version.
            application_version = CASE WHEN %(version)s::text IS NULL THEN application_version END
        WHERE workflow_uuid = {among("ids")}
    )
    DELETE FROM dbos_workflow_output WHERE workflow_uuid = {among("ids")}
    """,
)


def offer(db: Database, ids: list[str]) -> None:
    """Puts locked, blocked workflows back on their queues."""
    db.run(_OFFER, ids=ids, version=config().app_version)
    db.effects.work = True


_FORGET_TRIES = Statement(
    "forget_tries",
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
    """Lets this code try again where that is only a replay, and so repeats no step's effects."""
    db.run(_FORGET_TRIES, code=code, **_served(names, queues))


def requeue_blocked(db: Database, code: str, queues: list[str] | None) -> int:
    """Puts a batch of them back on their queues. Returns how many."""
    names = list(definitions.workflows)
    # Usually there is none, and one statement finds that out.
    if not lock_untried(db, code, names, queues):
        return 0
    with db.transaction():
        untried = lock_untried(db, code, names, queues)
        # A child may have failed on a bug before its parent had anything to compensate.
        retry_awaited(db, [id for id, awaited_others in untried.items() if awaited_others])
        offer(db, list(untried))
    return len(untried)
