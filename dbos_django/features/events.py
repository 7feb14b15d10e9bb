"""Events: values that a workflow publishes under a key, for others to read or wait for.

``set_event`` replaces the key's current value. It also keeps the value with its step id in a
history table, so that a fork or a rewind can restore the values as of its restart point.
"""

from typing import Any

from .. import arguments, causes, serialization
from ..arguments import Id, When
from ..db.functions import Function
from ..db.statements import Database, Statement
from ..engine import operations
from ..engine.durable_call import DurableCall, async_form, sync_form
from ..engine.operations import NO_DEFAULT, or_default
from ..engine.outcomes import Outcome, Outcomes
from ..engine.run_results import WaitCondition
from ..engine.waiting import Wait
from ..errors import WaitTimeout
from ..serialization import Payload
from ..status import LIVE, Status, StepName
from . import results
from .publishing import Publisher, publisher_of, statements_for

# Setting an event


async def _set_event(call: DurableCall, key: str, value: Any) -> None:
    """Publishes a value under a key, replacing any earlier value."""
    by = publisher_of(call)
    key, (stored, _) = arguments.name(key, "event key"), serialization.round_trip(value)
    await operations.write(
        call,
        StepName.SET_EVENT,
        lambda db: _save_event(db, by, key, stored),
        repeatable=True,
    )


_SET_EVENT = statements_for(
    "set_event",
    """
    current AS (
        INSERT INTO dbos_workflow_events (workflow_uuid, key, value, serialization)
        SELECT id, %(key)s::text, %(text)s::text, %(format)s::text FROM writer
        ON CONFLICT (workflow_uuid, key)
        DO UPDATE SET value = excluded.value, serialization = excluded.serialization
    ),
    past AS (
        INSERT INTO dbos_workflow_events_history (
            workflow_uuid, function_id, key, value, serialization
        )
        SELECT id, %(step)s::int, %(key)s::text, %(text)s::text, %(format)s::text FROM writer
        ON CONFLICT (workflow_uuid, function_id, key)
        DO UPDATE SET value = excluded.value, serialization = excluded.serialization
    )
    SELECT watched FROM writer
    """,
)


def _save_event(db: Database, by: Publisher, key: str, value: Payload) -> None:
    id, step, locks_row = by
    rows = db.run(_SET_EVENT[locks_row], id=id, step=step, key=key, **value._asdict())
    db.effects.changed.append(id)
    db.effects.new_work |= any(watched for (watched,) in rows)


# Reading events


async def _get_event(
    call: DurableCall, id: Id, key: str, timeout: When | None = None, default: Any = NO_DEFAULT
) -> Any:
    """Waits until a workflow has set an event, and returns the value.

    If the timeout passes, or the workflow succeeds without setting the event, this returns
    ``default`` or, without one, raises ``WaitTimeout``. If the workflow fails first, this raises
    what ``result()`` would.
    """
    event = _EventWait(arguments.workflow_id(id), arguments.name(key, "event key"))
    return or_default(call, event.name, (await operations.wait(call, event, timeout))[0], default)


class _EventWait(Wait):
    """This wait ends when the event is set, or when its workflow ends without setting it."""

    name = StepName.GET_EVENT

    def __init__(self, id: str, key: str) -> None:
        self.ids, self._key = [id], key

    def probe(self, db: Database) -> Outcomes:
        (id,) = self.ids
        status, value = _read_event(db, id, self._key)
        if value is not None:
            return {0: value.unless_redacted(f"The event {self._key!r} of {id!r}")}
        if status == Status.SUCCESS:
            error = WaitTimeout(f"The workflow {id!r} ended without setting {self._key!r}.")
            return {0: Outcome.raising(error)}
        if status not in LIVE:
            (result,) = results.read_results(db, self.ids)
            if (outcome := result.outcome()).error is not None and not result.live:
                return {0: outcome}
        return {}

    def condition(self) -> WaitCondition:
        return WaitCondition(
            cause=causes.Event(self.ids[0], self._key),
            waits=[{"kind": "event", "target": self.ids[0], "key": self._key}],
        )


_GET_EVENT = Function(
    "get_event",
    "TABLE (status text, value text, format text)",
    """
    BEGIN
        RETURN QUERY
        SELECT w.status, e.value, e.serialization FROM dbos_workflow_status w
        LEFT JOIN dbos_workflow_events e
            ON e.workflow_uuid = %(id)s::text AND e.key = %(key)s::text
        WHERE w.workflow_uuid = %(id)s::text;
    END
    """,
)


def _read_event(db: Database, id: str, key: str) -> tuple[str | None, Outcome | None]:
    """Returns the workflow's status, and the event's value if it is set.

    One statement reads both, so an event that was set just before the workflow ended is not missed.
    """
    status, text, format = next(iter(_GET_EVENT.run(db, id=id, key=key)), (None, None, None))
    return status, None if text is None else Outcome(text, None, format)


_ALL_EVENTS = Statement(
    "all_events",
    "SELECT key, value, serialization FROM dbos_workflow_events WHERE workflow_uuid = %(id)s::text",
)


def all_events(db: Database, id: str) -> dict[str, Outcome]:
    """Returns the current value of each of a workflow's events, by key."""
    return {key: Outcome(text, None, format) for key, text, format in db.run(_ALL_EVENTS, id=id)}


set_event, aset_event = sync_form(_set_event), async_form(_set_event)
get_event, aget_event = sync_form(_get_event), async_form(_get_event)
