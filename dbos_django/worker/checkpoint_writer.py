"""Saves checkpoints: the writes that a running workflow has to wait for."""

import asyncio
import math
import threading
import time

from ..db.ownership import BatchWriter, Write
from .batch_writer import BatchingWriter

_CHAINS = 2
#: A batch this small takes about one round trip and one fsync, whatever it holds.
_SMALL_BATCH = 64
_SLOW_SECONDS = 0.0015


class CheckpointWriter(BatchingWriter):
    """It blocks each caller until the caller's write has committed."""

    def __init__(self) -> None:
        super().__init__("checkpoint writer")
        self._quickest = math.inf

    def turn(self) -> float:
        """Writes a batch, and may then wait a moment for more.

        Left alone, threads split into two groups, and each waits out the other's commit too.
        With a near database that keeps both sides busy. With a far or a slow one it halves the
        rate, so then the group that has just been released is given a moment to rejoin.
        """
        began, size = time.monotonic(), len(self._queue)
        pause = super().turn()
        if 1 < size <= _SMALL_BATCH:
            ended = time.monotonic()
            self._quickest = min(ended - began, self._quickest * 1.01)
            if self._quickest > _SLOW_SECONDS:
                everybody, until = len(self._queue) + size, ended + self._quickest / 3
                while len(self._queue) < everybody and time.monotonic() < until:
                    time.sleep(0.0001)
                return 0 if self._queue else pause
        return pause

    def save(self, writer: BatchWriter, row: Write, *, alone: bool) -> bool:
        ticket = _Ticket()
        self.submit((writer, _release), row, ticket, now=alone)
        ticket.lock.acquire()
        if ticket.next is not None:
            ticket.next.lock.release()
        return ticket.written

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


def _release(answers: list[tuple[_Ticket, bool]]) -> None:
    """Each thread wakes the next. Woken all at once, they would only sleep again, for the GIL."""
    for index, (ticket, written) in enumerate(answers):
        ticket.written = written
        if index >= _CHAINS:
            answers[index - _CHAINS][0].next = ticket
    for ticket, _ in answers[:_CHAINS]:
        ticket.lock.release()


def _resolve(answers: list[tuple[asyncio.Future[bool], bool]]) -> None:
    def on_loop() -> None:
        for future, written in answers:
            if not future.done():
                future.set_result(written)

    if answers:
        answers[0][0].get_loop().call_soon_threadsafe(on_loop)
