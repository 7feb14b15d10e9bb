"""What leaves a worker after a run: its last write, notifications, log lines and signals."""

import threading
import time
from collections import deque
from collections.abc import Callable

from ..execution import manners, report
from ..execution.hub import hub
from ..store import notices
from ..store.db import News
from .service import Pace, Service, logger
from .writer import Writer


class Outbox(Writer):
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        super().__init__("outcome writer")
        self._is_busy = is_busy
        self._pace = Pace()
        self._hurried = threading.Event()
        self._news: deque[News] = deque()

    def hurry(self) -> None:
        """Somebody is waiting for what has been submitted."""
        if not self._hurried.is_set():
            self._hurried.set()

    def announce(self, news: News) -> None:
        if news.changed or news.work or news.aborted:
            self._news.append(news)
            self.wake()

    @property
    def is_empty(self) -> bool:
        return super().is_empty and not self._news

    def turn(self) -> float:
        # No thread waits for these writes, so under load they are worth a pause that fills batches.
        if self._is_busy() and (pause := self._pace.next_at - time.monotonic()) > 0:
            self._hurried.wait(pause)
        self._hurried.clear()
        self._pace.spend()
        pause = super().turn()
        if batch := [self._news.popleft() for _ in range(len(self._news))]:
            with self._using_link:
                notices.send(
                    self.link,
                    hub.name,
                    work=any(news.work for news in batch),
                    aborted=any(news.aborted for news in batch),
                    changed={id for news in batch for id in news.changed},
                )
        return pause


class Reporter(Service):
    """Log handlers and signal receivers may send mail or use the ORM, so they get a thread."""

    vital = False

    def __init__(self) -> None:
        super().__init__("reporter")
        self._reports: deque[Callable[[], None]] = deque()

    @property
    def backlog(self) -> int:
        return len(self._reports)

    def add(self, pending: Callable[[], None]) -> None:
        self._reports.append(pending)
        self.wake()

    def turn(self) -> float:
        if not self._reports:
            report.routine.flush()
            return 1
        manners.before_work()
        for _ in range(len(self._reports)):
            try:
                self._reports[0]()
            except BaseException:
                logger.exception("A log handler or a signal receiver failed")
            self._reports.popleft()
        manners.after_work()
        time.sleep(0.01)  # One wake for many reports.
        return 0 if self._reports else 1

    def close(self) -> None:
        report.routine.flush()
        manners.close_all()
