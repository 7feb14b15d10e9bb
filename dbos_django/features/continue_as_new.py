"""``continue_as_new``: starts a workflow over under the same id, with an empty history."""

from typing import Any, NoReturn

from .. import serialization
from ..db.ownership import ANY_OWNED, EACH_OWNED, NotWritten, Write, not_written, owned_batch
from ..db.statements import Database
from ..engine.durable_call import DurableCall, Work
from ..engine.run_results import ContinuedAsNew
from ..engine.scope import current

_WRITE_RESTARTS = owned_batch(
    "write_continuations",
    "inputs text, format text",
    f"""
    restarted AS (
        UPDATE dbos_workflow_status w SET
            status = 'ENQUEUED', owner_xid = NULL, serialization = owned.format, claims = 0,
            run_key = gen_random_uuid(), recovery_attempts = 0, on_trial = false,
            -- With no history to fit, the new run can go to any code, as a new start does.
            application_version = NULL, blocked_by = NULL, outages = NULL,
            updated_at = (SELECT dbos_now()), position = nextval('dbos_position'),
            -- It goes to the back of the queue, unless that would let go of a partition.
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
    -- Of a message that was read, only its idempotency key is still needed.
    keyless AS (
        DELETE FROM dbos_notifications
        WHERE destination_uuid = {ANY_OWNED} AND consumed_by_function_id IS NOT NULL
            AND strpos(message_uuid, '::') = 0
    ),
    keyed AS (
        UPDATE dbos_notifications
        SET consumed_by_function_id = NULL, message = 'null', serialization = 'portable_json'
        WHERE destination_uuid = {ANY_OWNED} AND consumed_by_function_id IS NOT NULL
            AND strpos(message_uuid, '::') > 0
    ),
    -- What was published so far now comes before step 1, where no fork or rewind can cut it.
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
    """``continue_as_new``."""
    db.effects.work = True
    return not_written(db.run(_WRITE_RESTARTS, rows=rows))


def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """Starts the workflow over under the same id, with these arguments and an empty history."""
    where = current.get()
    call = DurableCall("continue_as_new", is_async=getattr(where, "concurrent", None) is not None)
    run = call.body
    run.definition.check_arguments(args, kwargs)
    inputs = serialization.dump_arguments(args, kwargs)
    raise run.halt(run.check_unread_history(call.id) or ContinuedAsNew(inputs))


def acontinue_as_new(*args: Any, **kwargs: Any) -> Work[NoReturn]:
    """The same. Neither form returns, so an async workflow can use either."""
    continue_as_new(*args, **kwargs)
