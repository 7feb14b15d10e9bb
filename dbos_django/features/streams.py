"""Streams: sequences of values that a workflow appends under a key, and others read in order.

Each value is a row in ``dbos_streams``. Its offset is its position, which counts from 0 with no
gaps. Closing a stream appends a special last value, ``STREAM_CLOSED``.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from .. import arguments, causes, errors, serialization
from ..arguments import Id, When
from ..db.statements import Database, Statement
from ..engine import operations, outcomes
from ..engine.checkpoints import OWNED, CallCheckpoint, checkpoint_of
from ..engine.durable_call import DurableCall, async_form, drive, sync_form
from ..engine.outcomes import STREAM_CLOSED, Outcome, Outcomes
from ..engine.run_results import WaitCondition
from ..engine.waiting import Wait
from ..errors import StreamAborted, StreamClosed
from ..serialization import Payload
from ..status import LIVE, Status, StepName
from .publishing import WAKE_WAITERS, Publisher, publisher_of, statements_for

#: The most values of a stream that one read takes.
PAGE = 1000


_LAST = f"""
    SELECT "offset", value = '{STREAM_CLOSED.text}' AS closed FROM dbos_streams
    WHERE workflow_uuid = %(id)s::text AND key = %(key)s::text ORDER BY "offset" DESC LIMIT 1
"""


# Writing


async def _write_stream(call: DurableCall, key: str, value: Any) -> None:
    """Appends a value to a stream. In a step, every attempt appends its own values."""
    await _append(call, StepName.WRITE_STREAM, key, serialization.round_trip(value)[0])


async def _close_stream(call: DurableCall, key: str) -> None:
    """Closes a stream, which tells its readers that no more values will come."""
    await _append(call, StepName.CLOSE_STREAM, key, outcomes.STREAM_CLOSED)


async def _append(call: DurableCall, name: str, key: str, value: Payload) -> None:
    by = publisher_of(call)
    key = arguments.name(key, "stream key")

    def work(db: Database) -> None:
        if not _insert_value(db, by, key, value) and name == StepName.WRITE_STREAM:
            raise StreamClosed(f"The stream {key!r} is closed, so it accepts no more values.")

    # Streams are often written in tight loops, such as one token at a time, so round trips matter.
    def shortcut(db: Database, call_checkpoint: CallCheckpoint) -> Outcome | None:
        return Outcome() if _insert_with_checkpoint(db, call_checkpoint, key, value) else None

    await operations.write(call, name, work, shortcut=shortcut)


_APPENDED = f"""
    last AS MATERIALIZED ({_LAST}),
    appended AS (
        INSERT INTO dbos_streams (workflow_uuid, key, "offset", function_id, value, serialization)
        SELECT id, %(key)s::text, coalesce((SELECT "offset" + 1 FROM last), 0), %(step)s::int,
            %(text)s::text, %(format)s::text
        FROM writer WHERE (SELECT closed FROM last) IS NOT TRUE
        ON CONFLICT DO NOTHING RETURNING true
    )
"""

_APPEND = statements_for(
    "append_to_stream",
    f"""{_APPENDED}
    SELECT watched, (SELECT closed FROM last), EXISTS (SELECT FROM appended) FROM writer
    """,
)


def _insert_value(db: Database, by: Publisher, key: str, value: Payload) -> bool:
    """Appends a value. Returns False if the stream is closed."""
    id, step, locks_row = by
    db.effects.changed.append(id)
    # If the statement had to wait for another writer's lock, it has read a stale last offset and
    # inserts nothing. It is then run again.
    while rows := db.run(_APPEND[locks_row], id=id, step=step, key=key, **value._asdict()):
        watched, closed, appended = rows[0]
        db.effects.new_work |= watched
        if closed or appended:
            return bool(appended)
    return True


_APPEND_WITH_CHECKPOINT = Statement(
    "append_with_checkpoint",
    f"""
    WITH {OWNED}, writer AS (SELECT * FROM owned), {WAKE_WAITERS}, {_APPENDED},
    {checkpoint_of("appended")}
    SELECT watched FROM writer, appended
    """,
)


def _insert_with_checkpoint(
    db: Database, call_checkpoint: CallCheckpoint, key: str, value: Payload
) -> bool:
    """Checks ownership, appends the value and saves the checkpoint, all in one statement.

    Returns False if it wrote nothing. The caller then takes the ordinary path, which finds out why.
    """
    rows = db.run(
        _APPEND_WITH_CHECKPOINT,
        id=call_checkpoint["caller"],
        key=key,
        **call_checkpoint,
        **value._asdict(),
    )
    db.effects.changed.append(call_checkpoint["caller"])
    db.effects.new_work |= any(watched for (watched,) in rows)
    return bool(rows)


# Reading


def read_stream(id: Id, key: str, offset: int = 0, timeout: When | None = None) -> Iterator[Any]:
    """Yields a stream's values as they arrive, until it is closed or its workflow succeeds.

    If the workflow ends in any other way, this raises ``StreamAborted`` after the last value. The
    timeout applies to the wait for each value.
    """
    while True:
        call = DurableCall("read_stream", is_async=False, arguments=((id, key, offset), {}))
        if not (values := drive(call.result(_next_values(call, id, key, offset, timeout)))):
            return
        offset += len(values)
        yield from values


async def aread_stream(
    id: Id, key: str, offset: int = 0, timeout: When | None = None
) -> AsyncIterator[Any]:
    """The async form of ``read_stream``."""
    while True:
        call = DurableCall("aread_stream", is_async=True, arguments=((id, key, offset), {}))
        if not (values := await call.result(_next_values(call, id, key, offset, timeout))):
            return
        offset += len(values)
        for value in values:
            yield value


async def _read_stream_value(
    call: DurableCall, id: Id, key: str, offset: int, timeout: When | None = None
) -> Any:
    """Waits for the value at one offset, and returns it.

    Raises ``StreamClosed`` if the stream ends before that offset.
    """
    stream = _StreamWait(id, key, offset)
    return call.deliver(stream.name, (await operations.wait(call, stream, timeout))[0], stream.ids)


async def _next_values(
    call: DurableCall, id: Id, key: str, offset: int, timeout: When | None
) -> list[Any]:
    """Waits for the next values, and returns an empty list at the end of the stream.

    A body saves a checkpoint for each value, so it reads one at a time. Other code reads a page.
    """
    try:
        if call.run is not None:
            return [await _read_stream_value(call, id, key, offset, timeout)]
        page = await operations.wait(call, _StreamWait(id, key, offset, PAGE), timeout)
        return [outcome.unwrap() for outcome in page.values()]
    except StreamClosed:
        return []


class _StreamWait(Wait):
    """This wait ends when the stream has a value at an offset, or can never have one."""

    name = StepName.READ_STREAM

    def __init__(self, id: Id, key: str, offset: int, limit: int = 1) -> None:
        self.ids, self._limit = [arguments.workflow_id(id)], limit
        self._key = arguments.name(key, "stream key")
        self._offset = arguments.integer(offset, "offset")

    def probe(self, db: Database) -> Outcomes:
        (id,), key = self.ids, self._key
        page = read_page(db, id, key, self._offset, self._limit)
        if page.values:
            return dict(enumerate(page.values))
        end: Exception
        if page.closed or page.status == Status.SUCCESS:
            end = StreamClosed(f"The stream {key!r} of {id!r} ends before offset {self._offset}.")
        elif page.status in LIVE:
            return {}
        elif page.status is None and self._offset == 0 and not self.has_waited:
            end = errors.not_found(id)
        else:
            how = f"ended as {page.status}" if page.status else "was deleted"
            end = StreamAborted(f"The workflow {id!r} {how} before it closed the stream {key!r}.")
        return {0: Outcome.raising(end)}

    def condition(self) -> WaitCondition:
        (id,), key = self.ids, self._key
        return WaitCondition(
            cause=causes.StreamValue(id, key, self._offset),
            waits=[{"kind": "stream", "target": id, "key": key, "stream_offset": self._offset}],
        )


class Page(NamedTuple):
    """A page holds consecutive values of a stream, and the stream's state when they were read."""

    #: The status of the stream's workflow, or None if there is no such workflow.
    status: str | None
    #: The first value is the one at the offset that was asked for.
    values: list[Outcome]
    closed: bool


_READ_STREAM = Statement(
    "read_stream",
    f"""
    SELECT w.status, (SELECT closed FROM ({_LAST}) last), page.value, page.serialization
    FROM dbos_workflow_status w LEFT JOIN (
        SELECT *, sum(octet_length(value)) OVER (ORDER BY "offset") - octet_length(value) AS before
        FROM dbos_streams
        WHERE workflow_uuid = %(id)s::text AND key = %(key)s::text AND "offset" >= %(offset)s::int
        ORDER BY "offset" LIMIT %(limit)s::int
    ) page ON page.before < 8000000 AND page.value <> '{STREAM_CLOSED.text}'
    WHERE w.workflow_uuid = %(id)s::text ORDER BY page."offset"
    """,
)


def read_page(db: Database, id: str, key: str, offset: int, limit: int) -> Page:
    """Returns the values from ``offset`` on, stopping at ``limit`` values or about 8 MB."""
    rows = db.run(_READ_STREAM, id=id, key=key, offset=offset, limit=limit)
    if not rows:
        return Page(None, [], False)
    values = [Outcome(text, None, format) for _, _, text, format in rows if text is not None]
    status, closed, *_ = rows[0]  # Every row repeats these two.
    return Page(status, values, bool(closed))


write_stream, awrite_stream = sync_form(_write_stream), async_form(_write_stream)
close_stream, aclose_stream = sync_form(_close_stream), async_form(_close_stream)
read_stream_value, aread_stream_value = (
    sync_form(_read_stream_value),
    async_form(_read_stream_value),
)
