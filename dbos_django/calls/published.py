"""Events and streams: what a workflow publishes, and how others read it."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from .. import arguments, causes, serialization
from ..arguments import Id, When
from ..errors import StreamAborted, StreamClosed, UsageError, WaitTimeout
from ..execution import helper
from ..execution.call import Call, awaitable, blocking, drive
from ..execution.results import Need
from ..execution.watching import Watch
from ..serialization import Payload
from ..status import LIVE, Status, StepName
from ..store import endings, published
from ..store.db import Db
from ..store.history import Seal
from ..store.outcomes import Outcome, Outcomes
from .messages import NO_DEFAULT, or_default


def _publisher(call: Call) -> published.Publisher:
    if (run := call.caller) is None:
        raise UsageError(f"dbos.{call.what}() belongs in a workflow or in one of its steps.")
    if (step := call.scope) is not None:
        return published.Publisher(run.id, step.step_id, brief=not step.transactional)
    return published.Publisher(run.id, call.id)


async def _set_event(call: Call, key: str, value: Any) -> None:
    """Publishes a value under a key, in place of any earlier one."""
    by = _publisher(call)
    key, (stored, _) = arguments.name(key, "event key"), serialization.round_trip(value)
    await helper.write(
        call,
        StepName.SET_EVENT,
        lambda db: published.set_event(db, by, key, stored),
        repeatable=True,
    )


class _Event(Watch):
    name = StepName.GET_EVENT

    def __init__(self, id: str, key: str) -> None:
        self.ids, self._key = [id], key

    def probe(self, db: Db) -> Outcomes:
        (id,) = self.ids
        status, value = published.get_event(db, id, self._key)
        if value is not None:
            return {0: value}
        if status == Status.SUCCESS:
            error = WaitTimeout(f"The workflow {id!r} ended without setting {self._key!r}.")
            return {0: Outcome.raising(error)}
        if status not in LIVE:
            (standing,) = endings.standings(db, self.ids)
            if (outcome := standing.outcome()).error is not None and not standing.live:
                return {0: outcome}
        return {}

    def need(self) -> Need:
        return Need(
            cause=causes.Event(self.ids[0], self._key),
            waits=[{"kind": "event", "target": self.ids[0], "key": self._key}],
        )


async def _get_event(
    call: Call, id: Id, key: str, timeout: When | None = None, default: Any = NO_DEFAULT
) -> Any:
    """Waits for an event. If its workflow fails first, this raises what ``result()`` would.

    At the timeout, or once the workflow has succeeded without it: ``default`` if given, else
    ``WaitTimeout``.
    """
    event = _Event(arguments.workflow_id(id), arguments.name(key, "event key"))
    return or_default(call, event.name, (await helper.wait(call, event, timeout))[0], default)


async def _append(call: Call, name: str, key: str, value: Payload) -> None:
    by = _publisher(call)
    key = arguments.name(key, "stream key")

    def work(db: Db) -> None:
        if not published.append(db, by, key, value) and name == StepName.WRITE_STREAM:
            raise StreamClosed(f"The stream {key!r} is closed, and takes no more values.")

    # Streams are written in tight loops, a token at a time say.
    def shortcut(db: Db, seal: Seal) -> Outcome | None:
        return Outcome() if published.append_and_seal(db, seal, key, value) else None

    await helper.write(call, name, work, shortcut=shortcut)


async def _write_stream(call: Call, key: str, value: Any) -> None:
    """Appends a value. From a step, each attempt appends its own."""
    await _append(call, StepName.WRITE_STREAM, key, serialization.round_trip(value)[0])


async def _close_stream(call: Call, key: str) -> None:
    """Tells readers that the stream is complete."""
    await _append(call, StepName.CLOSE_STREAM, key, published.STREAM_CLOSED)


class _Stream(Watch):
    """Ends with the first values from an offset on."""

    name = StepName.READ_STREAM

    def __init__(self, id: Id, key: str, offset: int, limit: int = 1) -> None:
        self.ids, self._limit = [arguments.workflow_id(id)], limit
        self._key = arguments.name(key, "stream key")
        self._offset = arguments.integer(offset, "offset")

    def probe(self, db: Db) -> Outcomes:
        (id,), key = self.ids, self._key
        page = published.read_stream(db, id, key, self._offset, self._limit)
        if page.values:
            return dict(enumerate(page.values))
        end: Exception
        if page.closed or page.status == Status.SUCCESS:
            end = StreamClosed(f"The stream {key!r} of {id!r} ends before offset {self._offset}.")
        elif page.status in LIVE:
            return {}
        elif page.status is None and self._offset == 0 and not self.has_waited:
            end = endings.not_found(id)
        else:
            how = f"ended as {page.status}" if page.status else "was deleted"
            end = StreamAborted(f"The workflow {id!r} {how} before it closed the stream {key!r}.")
        return {0: Outcome.raising(end)}

    def need(self) -> Need:
        (id,), key = self.ids, self._key
        return Need(
            cause=causes.StreamValue(id, key, self._offset),
            waits=[{"kind": "stream", "target": id, "key": key, "stream_offset": self._offset}],
        )


async def _read_stream_value(
    call: Call, id: Id, key: str, offset: int, timeout: When | None = None
) -> Any:
    """Waits for the value at one offset. ``StreamClosed`` if the stream ends before it."""
    stream = _Stream(id, key, offset)
    return call.deliver(stream.name, (await helper.wait(call, stream, timeout))[0], stream.ids)


async def _next_values(
    call: Call, id: Id, key: str, offset: int, timeout: When | None
) -> list[Any]:
    """Empty at the end. A body records each value as a step, so it takes one at a time."""
    try:
        if call.run is not None:
            return [await _read_stream_value(call, id, key, offset, timeout)]
        page = await helper.wait(call, _Stream(id, key, offset, published.PAGE), timeout)
        return [outcome.unwrap() for outcome in page.values()]
    except StreamClosed:
        return []


def read_stream(id: Id, key: str, offset: int = 0, timeout: When | None = None) -> Iterator[Any]:
    """Yields values as they come, until the stream is closed or its workflow succeeds.

    If the workflow ends in any other way, ``StreamAborted`` follows the last value. The timeout
    bounds the wait for each value.
    """
    while values := drive(
        _next_values(
            Call("read_stream", is_async=False, arguments=((id, key, offset), {})),
            id,
            key,
            offset,
            timeout,
        )
    ):
        offset += len(values)
        yield from values


async def aread_stream(
    id: Id, key: str, offset: int = 0, timeout: When | None = None
) -> AsyncIterator[Any]:
    while True:
        call = Call("aread_stream", is_async=True, arguments=((id, key, offset), {}))
        if not (values := await call.result(_next_values(call, id, key, offset, timeout))):
            return
        offset += len(values)
        for value in values:
            yield value


set_event, aset_event = blocking(_set_event), awaitable(_set_event)
get_event, aget_event = blocking(_get_event), awaitable(_get_event)
write_stream, awrite_stream = blocking(_write_stream), awaitable(_write_stream)
close_stream, aclose_stream = blocking(_close_stream), awaitable(_close_stream)
read_stream_value, aread_stream_value = blocking(_read_stream_value), awaitable(_read_stream_value)
