"""Changes a workflow's start time (``set_delay``) or its attributes (``set_attributes``)."""

from collections.abc import Mapping
from typing import Any

from ... import arguments, errors
from ...arguments import Id, When
from ...db.statements import STATUS_NO_INDEX, Database, Statement
from ...engine import operations
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...errors import InvalidArgument
from ...serialization.plain import stored_attributes
from ...status import StepName

_SET_DELAY = Statement(
    "set_delay",
    f"""
    UPDATE dbos_workflow_status w SET updated_at = dbos_now(),
        delay_until_epoch_ms = coalesce(%(until)s::bigint, dbos_now() + %(delay)s::bigint)
    WHERE workflow_uuid = %(id)s::text AND {STATUS_NO_INDEX} = 'DELAYED'
        AND reason IS NULL -- With a reason, it is waiting for a step or for its turn.
    RETURNING true
    """,
)


async def _set_delay(call: DurableCall, id: Id, delay: When) -> bool:
    """Changes when a ``DELAYED`` workflow starts. Returns False for any other workflow."""
    target = arguments.workflow_id(id)
    if delay is None:
        raise InvalidArgument("set_delay() needs a duration or a datetime. Zero starts it now.")
    span, moment = arguments.span_or_moment(delay, "delay")

    def work(db: Database) -> bool:
        db.effects.new_work = True
        return bool(db.run(_SET_DELAY, id=target, delay=span, until=moment))

    return await operations.write(call, StepName.SET_DELAY, work, single=True)


_SET_ATTRIBUTES = Statement(
    "set_attributes",
    """
    UPDATE dbos_workflow_status SET updated_at = dbos_now(), attributes = CASE
        WHEN %(merge)s::bool THEN coalesce(attributes, '{}') || %(attributes)s::jsonb
        ELSE %(attributes)s::jsonb
    END
    WHERE workflow_uuid = %(id)s::text RETURNING attributes::text
    """,
)


async def _set_attributes(
    call: DurableCall, id: Id, attributes: Mapping[str, Any] | None, merge: bool = False
) -> None:
    """Replaces a workflow's attributes. None removes them all.

    With ``merge``, only the given top-level keys are replaced.
    """
    target, stored = arguments.workflow_id(id), stored_attributes(attributes)

    def work(db: Database) -> None:
        if not (rows := db.run(_SET_ATTRIBUTES, id=target, attributes=stored, merge=merge)):
            raise errors.not_found(target)
        if call.caller is not None and call.caller.id == target:
            call.caller.claim.attributes = rows[0][0]  # Its later children inherit these.

    await operations.write(call, StepName.SET_ATTRIBUTES, work, single=True, repeatable=True)


set_delay, aset_delay = sync_form(_set_delay), async_form(_set_delay)
set_attributes, aset_attributes = sync_form(_set_attributes), async_form(_set_attributes)
