"""The logger of a worker's own loops, which must go on even if a log handler hangs.

A handler is the project's code. Django's own mails the admins, by default with no timeout.
"""

import logging
import threading
from collections import deque

from .. import forks
from ..background import start_thread

_MAX_WAITING = 1000


class BackgroundLogger(logging.Logger):
    """A logger that makes each record at once, and hands it to the real one on another thread."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._target = logging.getLogger(name)
        self._records: deque[logging.LogRecord] = deque(maxlen=_MAX_WAITING)
        self._changed = threading.Condition()
        self._is_writing = False

    def isEnabledFor(self, level: int) -> bool:  # noqa: N802
        return self._target.isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        with self._changed:
            self._records.append(record)
            if not self._is_writing:
                try:
                    start_thread("log", self._write)
                except RuntimeError:  # No thread can be had now. The next record tries again.
                    return
                self._is_writing = True

    def flush(self) -> bool:
        """Waits a moment for the records to be written. False means that a handler hangs."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._is_writing, 2)

    def _write(self) -> None:
        while True:
            with self._changed:
                if not self._records:
                    self._is_writing = False
                    self._changed.notify_all()
                    return
                record = self._records.popleft()
            try:
                self._target.handle(record)
            except Exception:
                logging.Handler().handleError(record)


logger = BackgroundLogger("dbos_django")
forks.on_fork(lambda: BackgroundLogger.__init__(logger, logger.name))
