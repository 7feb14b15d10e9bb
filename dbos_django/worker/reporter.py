"""Calls log handlers and signal receivers, away from the threads that run workflows."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context

from ..background import start_thread
from ..db import thread_connections
from ..db.borrowing import this_thread
from ..engine import reporting
from .service import Service, logger

_HANG_SECONDS = 1
_MAX_THREADS = 256


class Reporter(Service):
    """A service that reports in order on one thread, and adds threads only if a receiver hangs."""

    vital = False

    def __init__(self) -> None:
        super().__init__("reporter")
        self._reports: deque[Callable[[], None]] = deque()
        self._busy: set[int] = set()
        self._moved_at = 0.0

    @property
    def backlog(self) -> int:
        return len(self._reports) + len(self._busy)

    @property
    def is_exhausted(self) -> bool:
        """So many receivers hang that only a new process would help."""
        return len(self._busy) >= _MAX_THREADS

    @property
    def is_stuck(self) -> bool:
        """Nothing is left but receivers that hang, and reports that no thread can make."""
        has_hung = bool(self._busy) and time.monotonic() > self._moved_at + 3 * _HANG_SECONDS
        return has_hung and (not self._reports or self.is_exhausted)

    def add(self, report: Callable[[], None]) -> None:
        self._reports.append(report)
        self.wake()

    def turn(self) -> float:
        if not self._reports:
            reporting.routine.flush()
            return 1
        self._drain()
        time.sleep(0.01)  # So that one wake-up serves many reports.
        return 0 if self._reports else 1

    def keep_running(self) -> None:
        super().keep_running()
        is_hung = self._busy and time.monotonic() > self._moved_at + _HANG_SECONDS
        if self._reports and is_hung and not self.is_exhausted:
            self._moved_at = time.monotonic()
            for _ in range(min(len(self._busy), len(self._reports))):
                start_thread("reporter", self._drain)
            self._warn()

    def _warn(self) -> None:
        if time.monotonic() > self._complained_at + 60:
            self._complained_at = time.monotonic()
            logger.warning("A signal receiver or a log handler hangs. The others go on without it.")

    def _drain(self) -> None:
        me, this_thread.is_managed = threading.get_ident(), True
        self._moved_at = time.monotonic()
        self._busy.add(me)
        while self._reports:
            try:
                report = self._reports.popleft()
            except IndexError:  # Another thread was quicker.
                break
            try:
                Context().run(report)
            except BaseException:
                logger.exception("A log handler or a signal receiver failed")
            del report
            thread_connections.end_job()
            self._moved_at = time.monotonic()
        self._busy.discard(me)

    def close(self) -> None:
        reporting.routine.flush()
