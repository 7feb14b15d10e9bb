"""The calls that read a stream, in a body, in a step or outside a workflow."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from asgiref.sync import sync_to_async

from ...arguments import Id, When
from ...db.django_connection import engine_connection, in_transaction
from ...db.statements import Database
from ...engine import operations, references, thread_origins
from ...engine.durable_call import Arguments, DurableCall, async_form, drive, sync_form
from ...engine.outcomes import Outcome, Outcomes
from ...engine.run_results import WaitCondition
from ...engine.waiting import Wait
from ...errors import StreamClosed
from ...status import StepName
from ..remote.addresses import RemoteId
from ..remote.tables import Question
from ..remote.watching import RemoteWatch
from .cursor import Cursor, StreamUpdate
from .pages import NO_PAGE, PAGE, REMOTE_PAGE, read_page, remote_page
from .shared_reader import shared_reader


def read_stream(
    id: Id, key: str, offset: int | None = None, timeout: When | None = None
) -> Iterator[Any]:
    """Yields a stream's values as they arrive, until it is closed or its workflow succeeds.

    If the workflow ends in any other way, this raises ``StreamAborted`` after the last value. The
    timeout applies to the wait for each value.

    It leaves out the values that have been discarded. With an ``offset`` it does not, so that the
    caller can keep its place by counting. To learn of discards as they happen, use
    ``follow_stream``.
    """
    cursor = Cursor(id, key, 0 if offset is None else offset, skips=offset is None, follows=False)
    for update in updates("read_stream", id, cursor, timeout):
        yield from update.values.values()


async def aread_stream(
    id: Id, key: str, offset: int | None = None, timeout: When | None = None
) -> AsyncIterator[Any]:
    """The async form of ``read_stream``."""
    cursor = Cursor(id, key, 0 if offset is None else offset, skips=offset is None, follows=False)
    async for update in aupdates("aread_stream", id, cursor, timeout):
        for value in update.values.values():
            yield value


def follow_stream(
    id: Id, key: str, offset: int = 0, timeout: When | None = None
) -> Iterator[StreamUpdate]:
    """Yields each change to a stream: its new values, and the earlier ones to discard.

    It ends as ``read_stream`` does.
    """
    return updates("follow_stream", id, Cursor(id, key, offset, skips=True, follows=True), timeout)


def afollow_stream(
    id: Id, key: str, offset: int = 0, timeout: When | None = None
) -> AsyncIterator[StreamUpdate]:
    """The async form of ``follow_stream``."""
    cursor = Cursor(id, key, offset, skips=True, follows=True)
    return aupdates("afollow_stream", id, cursor, timeout)


async def _read_stream_value(
    call: DurableCall, id: Id, key: str, offset: int, timeout: When | None = None
) -> Any:
    """Waits for the value at one offset, and returns it even if it has been discarded.

    Raises ``StreamClosed`` if the stream ends before that offset.
    """
    cursor = Cursor(id, key, offset, skips=False, follows=False)
    return (await _next_update(call, cursor, timeout, limit=1)).values[offset]


def updates(
    what: str, id: Id, cursor: Cursor, timeout: When | None, *, is_shared: bool = False
) -> Iterator[StreamUpdate]:
    while True:
        call = DurableCall(what, is_async=False, arguments=_arguments(id, cursor))
        if is_shared:
            work = _next_shared_update(cursor, timeout, is_async=False)
        else:
            work = _next_update(call, cursor, timeout)
        try:
            update = drive(call.result(work))
        except StreamClosed:
            return
        yield update


async def aupdates(
    what: str, id: Id, cursor: Cursor, timeout: When | None, *, is_shared: bool | None = None
) -> AsyncIterator[StreamUpdate]:
    if is_shared is None:
        is_shared = await acan_share(cursor)
    while True:
        try:
            if is_shared:
                update = await references.with_instances(
                    _next_shared_update(cursor, timeout, is_async=True),
                    lambda load: sync_to_async(load)(),
                )
            else:
                call = DurableCall(what, is_async=True, arguments=_arguments(id, cursor))
                update = await call.result(_next_update(call, cursor, timeout))
        except StreamClosed:
            return
        yield update


def can_share(cursor: Cursor) -> bool:
    """Whether the caller can leave its reading to the shared reader.

    It cannot in a workflow, nor in a transaction, whose rows only its own connection sees. Nor can
    it for a DBOS application's stream.
    """
    is_remote = isinstance(cursor.id, RemoteId)
    return not (is_remote or _is_in_engine() or in_transaction(engine_connection()))


async def acan_share(cursor: Cursor) -> bool:
    return not _is_in_engine() and await sync_to_async(can_share)(cursor)


def _is_in_engine() -> bool:
    return thread_origins.in_worker or thread_origins.where() is not None


async def _next_shared_update(
    cursor: Cursor, timeout: When | None, *, is_async: bool
) -> StreamUpdate:
    update = cursor.update_from(await shared_reader.next_page(cursor, timeout, is_async=is_async))
    cursor.advance(update)
    return update


def _arguments(id: Id, cursor: Cursor) -> Arguments:
    return (id, cursor.key, cursor.offset), {}


async def _next_update(
    call: DurableCall, cursor: Cursor, timeout: When | None, limit: int = PAGE
) -> StreamUpdate:
    """Waits for a change, and moves the cursor past it. Raises ``StreamClosed`` at the end."""
    wait = (
        _StreamWait(call, cursor, limit) if call.run is None else _BodysStreamWait(call, cursor, 1)
    )
    found = call.deliver(wait.name, (await operations.wait(call, wait, timeout))[0], wait.ids)
    if call.run is None:
        update = cursor.update_from(wait.page)
    elif isinstance(found, _Recorded):
        update = StreamUpdate(discarded=found.discarded, values=found.values, offset=found.offset)
    else:
        update = StreamUpdate(discarded=[], values={cursor.offset: found}, offset=cursor.offset + 1)
    cursor.advance(update)
    return update


class _StreamWait(Wait):
    """This wait ends when the stream has news for a cursor, or can never have any."""

    name = StepName.READ_STREAM

    def __init__(self, call: DurableCall, cursor: Cursor, limit: int) -> None:
        self.ids, self.cursor, self._limit = [cursor.id], cursor, limit
        #: What the latest probe has read.
        self.page = NO_PAGE
        self._remote: tuple[RemoteWatch, Question] | None = None
        if isinstance(cursor.id, RemoteId):
            asked = Question(
                cursor.id, "stream", cursor.key, cursor.offset, min(limit, REMOTE_PAGE)
            )
            self.outside = watch = RemoteWatch(call, lambda: [asked])
            self._remote = watch, asked

    def probe(self, db: Database) -> Outcomes:
        cursor = self.cursor
        cursor.has_waited = self.has_waited
        if self._remote is None:
            self.page = read_page(db, cursor.request(self._limit))
        else:
            watch, asked = self._remote
            self.page = remote_page(asked, watch.answers[asked])
        if cursor.has_news(self.page):
            return {0: self.outcome()}
        return {0: Outcome.raising(end)} if (end := cursor.end(self.page)) else {}

    def outcome(self) -> Outcome:
        return Outcome()  # Nothing is recorded, so the caller reads ``page`` itself.

    def condition(self) -> WaitCondition:
        cursor = self.cursor
        if self._remote is not None:
            watch, asked = self._remote
            return WaitCondition(cause=cursor.cause, waits=[watch.target(asked)])
        # Any values between the cursor and the end of the stream have been discarded.
        offset = max(cursor.offset, self.page.length)
        return WaitCondition(
            cause=cursor.cause,
            waits=[
                {"kind": "stream", "target": cursor.id, "key": cursor.key, "stream_offset": offset}
            ],
        )


class _Recorded(StreamUpdate):
    """A checkpoint's update. It has a class of its own, since a stream's value may be an update."""


class _BodysStreamWait(_StreamWait):
    """A body saves a checkpoint for each value. As a rule, that is just the value."""

    def outcome(self) -> Outcome:
        cursor, page = self.cursor, self.page
        if cursor.offset in page.values and not cursor.newly_discarded(page):
            what = f"The stream {cursor.key!r} of {cursor.id!r}"
            return page.values[cursor.offset].unless_redacted(what)
        return Outcome.of(_Recorded(**vars(cursor.update_from(page))))


read_stream_value, aread_stream_value = (
    sync_form(_read_stream_value),
    async_form(_read_stream_value),
)
