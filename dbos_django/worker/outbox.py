"""What leaves a worker after a run: its last write, notifications, log lines and signals."""

import time
from collections import deque
from collections.abc import Callable

from ..execution import manners, report
from ..execution.hub import hub
from ..store import notices
from ..store.db import News
from .service import Service, logger
from .writer import Writer

#: No thread waits for these writes, so under load they are worth a pause that fills the batches.
_GATHER_SECONDS = 0.008


class Outbox(Writer):
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        super().__init__("outcome writer")
        self._is_busy = is_busy
        self._news: deque[News] = deque()

    def announce(self, news: News) -> None:
        if news.changed or news.work or news.aborted:
            self._news.append(news)
            self.wake()

    @property
    def is_empty(self) -> bool:
        return super().is_empty and not self._news

    def turn(self) -> float:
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
        if self._is_busy():
            time.sleep(_GATHER_SECONDS)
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
