"""Reads streams for a process's async readers and open responses, on one thread and one connection.

A web server may have thousands of readers, each waiting for a stream to change. If each made its
own queries, each would need a thread and a connection. Here they only wait for a future.
"""

import asyncio
import concurrent.futures
import math
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

from django.db import connections

from ... import forks
from ...arguments import When
from ...background import start_thread
from ...db.notifications import notifier
from ...db.transactions import Transaction
from ...engine import waiting
from ...engine.shared_poller import poll_seconds
from .cursor import Cursor
from .pages import Page, read_pages

#: How long it stays connected with no reader. See the listener's limit in ``db/notifications.py``.
_IDLE_SECONDS = 2
_REQUESTS_PER_QUERY = 200

_Answer = asyncio.Future[Page] | concurrent.futures.Future[Page]


class _Waiter:
    """One reader's wait for its next page."""

    def __init__(
        self, cursor: Cursor, due: float, answer: _Answer, wake_thread: threading.Event
    ) -> None:
        self.cursor, self.request, self.due, self.answer = cursor, cursor.request(), due, answer
        #: When to read the stream next, on the monotonic clock.
        self.read_at = 0.0
        self._wake_thread = wake_thread

    def set(self) -> None:
        """The notifier calls this when the stream's workflow has changed."""
        self.read_at = 0.0
        if not self._wake_thread.is_set():
            self._wake_thread.set()

    def answer_from(self, page: Page) -> Page | Exception | None:
        """Returns the reader's answer, or None if it must go on waiting."""
        if self.cursor.has_news(page):
            return page
        if end := self.cursor.end(page):
            return end
        self.cursor.has_waited = True
        return waiting.timeout_error(self.cursor.cause) if time.monotonic() >= self.due else None


class SharedReader:
    """A process's reader. One query reads every changed stream, and each page only once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: set[_Waiter] = set()
        self._woken = threading.Event()
        self._has_thread = False

    async def next_page(self, cursor: Cursor, timeout: When | None, *, is_async: bool) -> Page:
        """Waits for a page that has news for the cursor. At the stream's end, it raises why.

        Without ``is_async`` it blocks the thread, and never yields to an event loop.
        """
        answer: _Answer = asyncio.Future() if is_async else concurrent.futures.Future()
        due = time.monotonic() + waiting.seconds_of(timeout)
        waiter = _Waiter(cursor, due, answer, self._woken)
        # Subscribe before the first read, so that a change just after the read is not missed.
        with notifier.watch([cursor.id], waiter):
            with self._lock:
                self._waiters.add(waiter)
                if not self._has_thread:
                    start_thread("stream-reader", self._serve)
                    self._has_thread = True
            waiter.set()
            try:
                return await answer if isinstance(answer, asyncio.Future) else answer.result()
            finally:
                with self._lock:
                    self._waiters.discard(waiter)

    def _serve(self) -> None:
        while True:
            self._woken.clear()
            with self._lock:
                waiters = list(self._waiters)
            if not waiters:
                if not self._woken.wait(_IDLE_SECONDS) and self._retire():
                    return
                continue
            now = time.monotonic()
            if ready := [waiter for waiter in waiters if waiter.read_at <= now]:
                for start in range(0, len(ready), _REQUESTS_PER_QUERY):
                    self._read(ready[start : start + _REQUESTS_PER_QUERY])
            else:
                notifier.listen()
                self._woken.wait(min(waiter.read_at for waiter in waiters) - now)

    def _retire(self) -> bool:
        with suppress(Exception):
            connections.close_all()
        with self._lock:
            self._has_thread = bool(self._waiters)
            return not self._has_thread

    def _read(self, waiters: list[_Waiter]) -> None:
        # A notification can be lost, so each stream is also polled. The time is rounded, so that
        # the polls of many readers come together. It is set before the read, so that a
        # notification during the read brings another.
        period = poll_seconds()
        poll_at = math.ceil(time.monotonic() / period + 0.1) * period
        for waiter in waiters:
            waiter.read_at = min(poll_at, waiter.due)
        requests = list({waiter.request for waiter in waiters})
        try:
            work = partial(read_pages, requests=requests)
            pages = dict(
                zip(requests, Transaction(work, single=True, repeatable=True).commit(), strict=True)
            )
            answers = [(waiter, waiter.answer_from(pages[waiter.request])) for waiter in waiters]
        except Exception as error:
            answers = [(waiter, error) for waiter in waiters]
        by_loop = defaultdict(list)
        with self._lock:
            for waiter, answer in answers:
                if answer is not None:
                    self._waiters.discard(waiter)
                    future = waiter.answer
                    loop = future.get_loop() if isinstance(future, asyncio.Future) else None
                    by_loop[loop].append((future, answer))
        for loop, its_answers in by_loop.items():
            if loop is None:
                _deliver(its_answers)
                continue
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(_deliver, its_answers)


def _deliver(answers: list[tuple[_Answer, Page | Exception]]) -> None:
    for future, answer in answers:
        if future.done():
            continue
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)


shared_reader = SharedReader()
forks.on_fork(lambda: SharedReader.__init__(shared_reader))
