"""``set_delay`` and ``set_attributes``: small changes to a workflow's row."""

from collections.abc import Mapping
from typing import Any

from ... import arguments, errors
from ...arguments import Id, When
from ...db.statements import STATE, Database, Statement
from ...engine import operations
from ...engine.durable_call import DurableCall, awaitable, blocking
from ...errors import InvalidArgument
from ...serialization.plain import stored_attributes
from ...status import StepName
from .targets import MAY_MOVE

_SET_DELAY = Statement(
    "set_delay",
    f"""
    UPDATE dbos_workflow_status w SET updated_at = dbos_now(),
        delay_until_epoch_ms = coalesce(%(until)s::bigint, dbos_now() + %(delay)s::bigint)
    WHERE workflow_uuid = %(id)s::text AND {STATE} = 'DELAYED' AND {MAY_MOVE} RETURNING true
    """,
)


def _update_delay(db: Database, id: str, delay_ms: int | None, until: int | None) -> bool:
    db.effects.work = True
    return bool(db.run(_SET_DELAY, id=id, delay=delay_ms, until=until))


_SET_ATTRIBUTES = Statement(
    "set_attributes",
    """
    UPDATE dbos_workflow_status SET updated_at = dbos_now(), attributes = CASE
        WHEN %(merge)s::bool THEN coalesce(attributes, '{}') || %(attributes)s::jsonb
        ELSE %(attributes)s::jsonb
    END
    WHERE workflow_uuid = %(id)s::text RETURNING true
    """,
)


def _update_attributes(db: Database, id: str, attributes: str | None, merge: bool) -> bool:
    return bool(db.run(_SET_ATTRIBUTES, id=id, attributes=attributes, merge=merge))


async def _set_delay(call: DurableCall, id: Id, delay: When) -> bool:
    """Changes when a ``DELAYED`` workflow starts. False for any other."""
    id = arguments.workflow_id(id)
    if delay is None:
        raise InvalidArgument("set_delay() needs a duration or a datetime. Zero starts it now.")
    span, moment = arguments.span_or_moment(delay, "delay")
    return await operations.write(
        call, StepName.SET_DELAY, lambda db: _update_delay(db, id, span, moment), single=True
    )


async def _set_attributes(
    call: DurableCall, id: Id, attributes: Mapping[str, Any] | None, merge: bool = False
) -> None:
    """Replaces a workflow's attributes, or with ``merge`` their top-level keys. None clears."""
    target, stored = arguments.workflow_id(id), stored_attributes(attributes)

    def work(db: Database) -> None:
        if not _update_attributes(db, target, stored, merge):
            raise errors.not_found(target)

    await operations.write(call, StepName.SET_ATTRIBUTES, work, single=True, repeatable=True)


set_delay, aset_delay = blocking(_set_delay), awaitable(_set_delay)
set_attributes, aset_attributes = blocking(_set_attributes), awaitable(_set_attributes)
