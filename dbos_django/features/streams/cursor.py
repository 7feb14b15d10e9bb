"""Keeps one reader's place in a stream, and decides what each page means for that reader."""

from dataclasses import dataclass
from typing import Any

from ... import arguments, causes, errors
from ...arguments import Id
from ...errors import StreamAborted, StreamClosed
from ...status import LIVE, Status
from ..remote.addresses import id_of
from .pages import PAGE, Page, PageRequest


@dataclass(frozen=True, kw_only=True)
class StreamUpdate:
    """What has changed in a stream, as ``follow_stream`` yields it."""

    #: The offsets of values to forget, because the step that wrote them is running again.
    discarded: list[int]
    #: The new values by offset, in order.
    values: dict[int, Any]
    #: The offset from which to continue.
    offset: int


class Cursor:
    """A cursor knows how far its reader has got, and which discarded values it has been told of."""

    #: True once a page has had nothing for the reader.
    has_waited = False

    def __init__(self, id: Id, key: str, offset: int, *, skips: bool, follows: bool) -> None:
        self.id, self.key = id_of(id), arguments.name(key, "stream key")
        self.offset = arguments.integer(offset, "offset")
        #: Whether it leaves out discarded values, and whether it reports those that it has read.
        self.skips, self.follows = skips, follows
        #: The discarded offsets that the reader has been told of, or has never been given.
        self._known: set[int] = set()

    def request(self, limit: int = PAGE) -> PageRequest:
        return PageRequest(self.id, self.key, self.offset, limit, self.skips)

    @property
    def cause(self) -> causes.StreamValue:
        return causes.StreamValue(self.id, self.key, self.offset)

    def has_news(self, page: Page) -> bool:
        return bool(page.values or self.newly_discarded(page))

    def newly_discarded(self, page: Page) -> list[int]:
        return [at for at in page.discarded if at not in self._known] if self.follows else []

    def end(self, page: Page) -> Exception | None:
        """For a page with no news: returns why none will ever come, or None if some may."""
        id, key = self.id, self.key
        if page.closed or page.status == Status.SUCCESS:
            return StreamClosed(f"The stream {key!r} of {id!r} ends before offset {self.offset}.")
        if page.status in LIVE:
            return None
        if page.status is None and self.offset == 0 and not self.has_waited:
            return errors.not_found(id)
        how = f"ended as {page.status}" if page.status else "was deleted"
        return StreamAborted(f"The workflow {id!r} {how} before it closed the stream {key!r}.")

    def update_from(self, page: Page) -> StreamUpdate:
        return StreamUpdate(
            discarded=self.newly_discarded(page),
            values={at: outcome.unwrap() for at, outcome in page.values.items()},
            offset=max(page.values, default=self.offset - 1) + 1,
        )

    def advance(self, update: StreamUpdate) -> None:
        if self.follows:
            skipped = (at for at in range(self.offset, update.offset) if at not in update.values)
            self._known.update(update.discarded, skipped)
        self.offset = update.offset
