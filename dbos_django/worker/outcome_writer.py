"""What leaves a worker after a run: its last write, notifications, log lines and signals."""

import threading
import time
from collections import deque
from collections.abc import Callable

from ..db import notifications, thread_connections
from ..db.notifications import notifier
from ..db.statements import PostCommitEffects
from ..engine import reporting
from .batch_writer import BatchingWriter
from .service import Service, Throttle, logger


class OutcomeWriter(BatchingWriter):
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        super().__init__("outcome writer")
        self._is_busy = is_busy
        self._pace = Throttle()
        self._hurried = threading.Event()
        self._news: deque[PostCommitEffects] = deque()

    def hurry(self) -> None:
        """Somebody is waiting for what has been submitted."""
        if not self._hurried.is_set():
            self._hurried.set()

    def announce(self, effects: PostCommitEffects) -> None:
        if effects.changed or effects.work or effects.aborted:
            self._news.append(effects)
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
                notifications.send_notice(
                    self.link,
                    notifier.name,
                    work=any(effects.work for effects in batch),
                    aborted=any(effects.aborted for effects in batch),
                    changed={id for effects in batch for id in effects.changed},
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
            reporting.routine.flush()
            return 1
        thread_connections.before_work()
        for _ in range(len(self._reports)):
            try:
                self._reports[0]()
            except BaseException:
                logger.exception("A log handler or a signal receiver failed")
            self._reports.popleft()
        thread_connections.after_work()
        time.sleep(0.01)  # One wake for many reports.
        return 0 if self._reports else 1

    def close(self) -> None:
        reporting.routine.flush()
        thread_connections.close_all()
