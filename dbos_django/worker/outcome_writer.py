"""Saves the last write of each run, and sends the executor's notifications."""

import threading
import time
from collections import deque
from collections.abc import Callable

from ..db import notifications
from ..db.notifications import notifier
from ..db.statements import PostCommitEffects
from .batch_writer import BatchingWriter
from .service import Throttle

#: After a batch of this many rows, the next is left to grow for this long. Such a rate means a
#: backlog, and a statement costs Postgres as much as twenty of its rows.
_FLOOD_ROWS, _FLOOD_SECONDS = 16, 0.03


class OutcomeWriter(BatchingWriter):
    """A writer that no thread waits for, so under load it pauses to let batches fill."""

    def __init__(self, is_busy: Callable[[], bool]) -> None:
        super().__init__("outcome writer")
        self._is_busy = is_busy
        self._throttle = Throttle()
        self._flood_until = 0.0
        self._hurried = threading.Event()
        self._unsent: deque[PostCommitEffects] = deque()

    def hurry(self) -> None:
        """Ends the pause, because somebody is waiting for what has been submitted."""
        if not self._hurried.is_set():
            self._hurried.set()

    def announce(self, effects: PostCommitEffects) -> None:
        """Has other processes notified of a commit."""
        if effects.changed or effects.new_work or effects.aborted:
            self._unsent.append(effects)
            self.wake()

    @property
    def is_empty(self) -> bool:
        return super().is_empty and not self._unsent

    def turn(self) -> float:
        due = max(self._throttle.next_at, self._flood_until)
        if self._is_busy() and (pause := due - time.monotonic()) > 0:
            self._hurried.wait(pause)
        self._hurried.clear()
        self._throttle.spend()
        if len(self._queue) >= _FLOOD_ROWS:
            self._flood_until = time.monotonic() + _FLOOD_SECONDS
        pause = super().turn()
        if batch := [self._unsent.popleft() for _ in range(len(self._unsent))]:
            with self._writing:
                notifications.send_notice(
                    self.db,
                    notifier.name,
                    new_work=any(effects.new_work for effects in batch),
                    aborted=any(effects.aborted for effects in batch),
                    changed={id for effects in batch for id in effects.changed},
                )
        return pause
