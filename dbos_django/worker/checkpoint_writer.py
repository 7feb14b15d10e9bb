"""Saves checkpoints: the writes that a running workflow has to wait for."""

import asyncio
import math
import threading
import time

from ..db.ownership import BatchWriter, Write
from .batch_writer import BatchingWriter

#: A batch is left to grow for at most this long.
_FILL_SECONDS = 0.01
#: A batch this small takes about one round trip and one fsync, whatever it holds.
_SMALL_BATCH = 64
_SLOW_SECONDS = 0.0015


class CheckpointWriter(BatchingWriter):
    """A writer that blocks each caller until the caller's write has committed."""

    def __init__(self) -> None:
        super().__init__("checkpoint writer")
        #: Even its quickest small batch has lately taken long, as with a far database.
        self.is_slow = False
        self._quickest = math.inf
        #: The threads whose writes have committed, and which have not had the GIL since.
        self._resuming: set[_Ticket] = set()
        self._written_at = 0.0
        self._in_flight = 0

    @property
    def waiting(self) -> int:
        """About how many callers are waiting for it."""
        return len(self._queue) + self._in_flight + len(self._resuming)

    def wake(self) -> None:
        if len(self._queue) >= len(self._resuming):
            super().wake()

    def turn(self) -> float:
        """Writes a batch, once it is large enough that waiting would leave the process idle.

        A statement and its commit cost as much as dozens of rows. So while more threads are about
        to run than are waiting, the batch is left to grow. The threads then form two groups, and
        one runs while the other's writes commit.
        """
        began, size = time.monotonic(), len(self._queue)
        if size < len(self._resuming) and (left := self._written_at + _FILL_SECONDS - began) > 0:
            return left
        self._in_flight = size
        pause = super().turn()
        self._in_flight = 0
        self._written_at = ended = time.monotonic()
        if 1 < size <= _SMALL_BATCH:
            self._quickest = min(ended - began, self._quickest * 1.01)
            self.is_slow = self._quickest > _SLOW_SECONDS
            if self.is_slow:
                # With a far or a slow database, two groups would halve the rate. So the group that
                # has just been released is given a moment to rejoin the other.
                everybody, until = len(self._queue) + size, ended + self._quickest / 3
                while len(self._queue) < everybody and time.monotonic() < until:
                    time.sleep(0.0001)
        if self._queue:
            return 0
        # ``wake`` holds back while threads are resuming, so a write may be queued without one.
        return min(pause, _FILL_SECONDS) if self._resuming else pause

    def save(self, writer: BatchWriter, row: Write, *, alone: bool) -> bool:
        ticket = _Ticket()
        self.submit((writer, self._release), row, ticket, now=alone)
        ticket.lock.acquire()
        self._resuming.remove(ticket)
        if ticket.next is not None:
            ticket.next.lock.release()
        elif self._queue:
            self.wake()
        return ticket.written

    def _release(self, answers: list[tuple["_Ticket", bool]]) -> None:
        """Each thread wakes the next. Woken all at once, they would only wait for the GIL."""
        first = None
        for ticket, written in reversed(answers):
            ticket.written, ticket.next, first = written, first, ticket
            self._resuming.add(ticket)
        if first is not None:
            first.lock.release()

    def asave(self, writer: BatchWriter, row: Write) -> asyncio.Future[bool]:
        future = asyncio.get_running_loop().create_future()
        self.submit((writer, _resolve), row, future)
        return future


class _Ticket:
    """A thread waits on a ticket for the answer to its write."""

    __slots__ = ("lock", "next", "written")

    def __init__(self) -> None:
        self.written = False
        self.next: _Ticket | None = None
        self.lock = threading.Lock()
        self.lock.acquire()


def _resolve(answers: list[tuple[asyncio.Future[bool], bool]]) -> None:
    def on_loop() -> None:
        for future, written in answers:
            if not future.done():
                future.set_result(written)

    if answers:
        answers[0][0].get_loop().call_soon_threadsafe(on_loop)
