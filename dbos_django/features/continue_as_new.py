"""``continue_as_new``: starts a workflow over under the same id, with an empty history.

A workflow that loops for ever uses it to keep its history short. The call ends the run, and the
worker then saves that result with ``write_continuations``. Unread messages, events and streams are
kept, and so are the answers to requests for as long as their callers may read them.
"""

from typing import Any, NoReturn

from django.db.models import Model

from .. import serialization
from ..db.ownership import ANY_OWNED, EACH_OWNED, NotWritten, Write, not_written, owned_batch
from ..db.statements import Database
from ..engine.durable_call import DurableCall, Work
from ..engine.run import WorkflowRun
from ..engine.run_results import ContinuedAsNew
from ..engine.scope import current
from ..errors import BadSignature
from .request_rows import KEEP_UNREAD_MS


def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """Starts the workflow over under the same id, with these arguments and an empty history."""
    where = current.get()
    call = DurableCall("continue_as_new", is_async=getattr(where, "concurrent", None) is not None)
    run = call.body
    if run.definition.is_method and not _starts_with_self(run, args, kwargs):
        args = (run.instance, *args)
    run.definition.check_arguments(args, kwargs)
    inputs = serialization.dump_arguments(args, kwargs)
    raise run.halt(run.check_unread_history(call.id) or ContinuedAsNew(inputs))


def _starts_with_self(run: WorkflowRun, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether a method has passed ``self`` itself, which it need not do."""
    try:
        run.definition.check_arguments(args, kwargs)
    except BadSignature:
        return False
    return bool(args) and isinstance(args[0], Model) and args[0] == run.instance


def acontinue_as_new(*args: Any, **kwargs: Any) -> Work[NoReturn]:
    """The async form. Neither form returns, so an async workflow can use either."""
    continue_as_new(*args, **kwargs)


# See ``request_rows`` for when a request expires. One that a rewind has made unread is kept.
_EXPIRED_REQUEST = f"""coalesce(CASE
    WHEN consumed THEN expires_at
    WHEN request_state = 'open' THEN expires_at + {KEEP_UNREAD_MS}
END <= (SELECT dbos_now()), false)"""
# Of a message that was read, only its idempotency key is still needed.
_IS_UNNEEDED = f"""CASE
    WHEN request_state IS NULL
    THEN consumed_by_function_id IS NOT NULL AND strpos(message_uuid, '::') = 0
    ELSE {_EXPIRED_REQUEST}
        AND (strpos(message_uuid, '::') = 0 OR request_state IN ('open', 'withdrawn'))
END"""

_WRITE_CONTINUATIONS = owned_batch(
    "write_continuations",
    "inputs text, format text",
    f"""
    restarted AS (
        UPDATE dbos_workflow_status w SET
            status = 'ENQUEUED', owner_xid = NULL, serialization = owned.format, claims = 0,
            run_key = gen_random_uuid(), recovery_attempts = 0, on_trial = false,
            -- With no history to match, any version of the code can run it, as after a start.
            application_version = NULL, blocked_by = NULL, outages = NULL,
            updated_at = (SELECT dbos_now()), position = nextval('dbos_position'),
            -- It queues like a new workflow, unless it would lose its place in a partition.
            started_at_epoch_ms =
                CASE WHEN w.queue_partition_key IS NOT NULL THEN w.started_at_epoch_ms END
        {EACH_OWNED}
    ),
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs) SELECT id, inputs FROM owned
        ON CONFLICT (workflow_uuid) DO UPDATE SET inputs = excluded.inputs
    ),
    steps AS (DELETE FROM dbos_operation_outputs WHERE workflow_uuid = {ANY_OWNED}),
    attempts AS (DELETE FROM dbos_step_attempts WHERE workflow_uuid = {ANY_OWNED}),
    -- The discarded drafts stay, since a reader may have yet to be told of them.
    drafts AS (
        DELETE FROM dbos_stream_drafts WHERE workflow_uuid = {ANY_OWNED} AND discarded_at IS NULL
    ),
    journal AS (DELETE FROM dbos_journal WHERE workflow_uuid = {ANY_OWNED}),
    unneeded AS (
        DELETE FROM dbos_notifications WHERE destination_uuid = {ANY_OWNED} AND {_IS_UNNEEDED}
    ),
    emptied AS (
        UPDATE dbos_notifications SET
            consumed_by_function_id = NULL, message = 'null', serialization = 'portable_json',
            request_state = CASE WHEN {_EXPIRED_REQUEST} THEN 'forgotten' ELSE request_state END,
            answer = CASE WHEN NOT {_EXPIRED_REQUEST} THEN answer END,
            expires_at = CASE WHEN NOT {_EXPIRED_REQUEST} THEN expires_at END
        WHERE destination_uuid = {ANY_OWNED} AND NOT {_IS_UNNEEDED}
            AND (consumed_by_function_id IS NOT NULL OR {_EXPIRED_REQUEST})
    ),
    -- Events and stream values move to step 0, so that no later fork or rewind removes them.
    old_values AS (
        DELETE FROM dbos_workflow_events_history
        WHERE workflow_uuid = {ANY_OWNED} AND function_id > 0
    ),
    current_values AS (
        INSERT INTO dbos_workflow_events_history (
            workflow_uuid, function_id, key, value, serialization
        )
        SELECT workflow_uuid, 0, key, value, serialization FROM dbos_workflow_events
        WHERE workflow_uuid = {ANY_OWNED}
        ON CONFLICT (workflow_uuid, function_id, key)
        DO UPDATE SET value = excluded.value, serialization = excluded.serialization
    ),
    streams AS (
        UPDATE dbos_streams SET function_id = 0
        WHERE workflow_uuid = {ANY_OWNED} AND function_id > 0
    )
    """,
)


def write_continuations(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Clears each workflow's history and puts it back on its queue with the new arguments."""
    db.effects.new_work = True
    return not_written(db.run(_WRITE_CONTINUATIONS, rows=rows))
