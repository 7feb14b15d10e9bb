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
from ..engine.batched_calls import BatchedCall, BatchedForm
from ..engine.durable_call import DurableCall, async_form, sync_form
from ..engine.operations import NO_DEFAULT, or_default
from ..engine.outcomes import Outcome, Outcomes
from ..engine.releases import WaitTarget
from ..engine.run_results import WaitCondition
from ..engine.waiting import Wait
from ..errors import WaitTimeout
from ..serialization import Payload
from ..status import LIVE, Status, StepName
from . import results
from .publishing import Publisher, publisher_of, statements_for
from .remote.addresses import RemoteId, id_of
from .remote.tables import Question
from .remote.watching import RemoteWatch

# Setting an event


async def _set_event(call: DurableCall, key: str, value: Any) -> None:
    """Publishes a value under a key, replacing any earlier value."""
    by = publisher_of(call)
    key, (stored, _) = arguments.name(key, "event key"), serialization.round_trip(value)
    values = {"target": by.id, "key": key, "value": stored.text, "value_format": stored.format}
    await operations.write(
        call,
        StepName.SET_EVENT,
        lambda db: _save_event(db, by, key, stored),
        repeatable=True,
        batched=BatchedCall(_SET_IN_BATCH, values),
    )


_SAVE_EVENTS = """
    current AS (
        INSERT INTO dbos_workflow_events (workflow_uuid, key, value, serialization)
        SELECT id, key, value, value_format FROM calls
        ON CONFLICT (workflow_uuid, key)
        DO UPDATE SET value = excluded.value, serialization = excluded.serialization
    ),
    past AS (
        INSERT INTO dbos_workflow_events_history (
            workflow_uuid, function_id, key, value, serialization
        )
        SELECT id, step, key, value, value_format FROM calls
        ON CONFLICT (workflow_uuid, function_id, key)
        DO UPDATE SET value = excluded.value, serialization = excluded.serialization
    )
"""

_SET_EVENT = statements_for(
    "set_event",
    f"""
    calls AS NOT MATERIALIZED (
        SELECT id, %(step)s::int AS step, %(key)s::text AS key, %(text)s::text AS value,
            %(format)s::text AS value_format
        FROM writer
    ),
    {_SAVE_EVENTS}
    SELECT watched FROM writer
    """,
)

_SET_IN_BATCH = BatchedForm(
    "set_event_in_batch",
    "target text, key text, value text, value_format text",
    checks="SELECT *, true AS is_plain, watched AS wakes FROM owned",
    writes=_SAVE_EVENTS,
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
    id, key = id_of(id), arguments.name(key, "event key")
    event = _RemoteEventWait(call, id, key) if isinstance(id, RemoteId) else _EventWait(id, key)
    return or_default(call, event.name, (await operations.wait(call, event, timeout))[0], default)


class _EventWait(Wait):
    """This wait ends when the event is set, or when its workflow ends without setting it."""

    name = StepName.GET_EVENT

    def __init__(self, id: str, key: str) -> None:
        self.ids, self._key = [id], key

    def probe(self, db: Database) -> Outcomes:
        (id,) = self.ids
        status, value = self._read(db)
        if value is not None:
            return {0: value.unless_redacted(f"The event {self._key!r} of {id!r}")}
        if status == Status.SUCCESS:
            error = WaitTimeout(f"The workflow {id!r} ended without setting {self._key!r}.")
            return {0: Outcome.raising(error)}
        if status not in LIVE:
            result = self._read_result(db)
            if (outcome := result.outcome()).error is not None and not result.live:
                return {0: outcome}
        return {}

    def condition(self) -> WaitCondition:
        return WaitCondition(cause=causes.Event(self.ids[0], self._key), waits=[self._target()])

    def _read(self, db: Database) -> tuple[str | None, Outcome | None]:
        return _read_event(db, self.ids[0], self._key)

    def _read_result(self, db: Database) -> results.WorkflowResult:
        return results.read_results(db, self.ids)[0]

    def _target(self) -> WaitTarget:
        return {"kind": "event", "target": self.ids[0], "key": self._key}


class _RemoteEventWait(_EventWait):
    """This is the same wait, for a workflow of a DBOS application."""

    def __init__(self, call: DurableCall, id: RemoteId, key: str) -> None:
        super().__init__(id, key)
        self._question = Question(id, "event", key)
        self.outside = self._watch = RemoteWatch(call, lambda: [self._question])

    def _read(self, db: Database) -> tuple[str | None, Outcome | None]:
        answer = self._watch.answers[self._question]
        what = f"the event {self._key!r} of {self.ids[0]!r}"
        values = [item.as_value(what) for item in answer.items if item.key is not None]
        return answer.status, values[0] if values else None

    def _read_result(self, db: Database) -> results.WorkflowResult:
        return results.remote_result(self._question.id, self._watch.answers[self._question])

    def _target(self) -> WaitTarget:
        return self._watch.target(self._question)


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
