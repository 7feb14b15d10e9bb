"""Polls the database for all of a process's waits outside a body, in case no notification comes."""

import threading
import time

from .. import forks
from ..db.notifications import notifier
from ..db.statements import Database
from ..db.wake_events import WakeEvent
from . import wakeups
from .durable_call import DurableCall
from .releases import WaitTarget
from .run_transactions import commit_unrecorded

#: The time between polls while notifications are arriving, and while they are not.
_POLL_SECONDS = 0.9
POLL_SECONDS_WITHOUT_LISTENER = 0.25


def poll_seconds() -> float:
    return _POLL_SECONDS if notifier.listening else POLL_SECONDS_WITHOUT_LISTENER


class SharedPoller:
    """A registry of waits, which checks all of them with one query.

    It has no thread or connection of its own. Whichever waiter finds that a poll is due runs it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waits: dict[WakeEvent, list[WaitTarget]] = {}
        self._polled_at = 0.0

    async def wait(
        self, call: DurableCall, wake_event: WakeEvent, waits: list[WaitTarget], until: float
    ) -> None:
        """Returns when one of the waits may be over, or at ``until`` on the monotonic clock."""
        with self._lock:
            if not self._waits:
                # The caller has just checked its own wait, so no poll is due yet.
                self._polled_at = time.monotonic()
            self._waits[wake_event] = waits
        try:
            while (now := time.monotonic()) < until:
                if await wake_event.wait(min(until, self._due) - now):
                    return
                if self._take_turn():
                    await commit_unrecorded(
                        call, self._poll, writes=False, single=True, repeatable=True
                    )
        finally:
            with self._lock:
                del self._waits[wake_event]

    @property
    def _due(self) -> float:
        return self._polled_at + self.interval()

    def interval(self) -> float:
        return poll_seconds()

    def which_are_over(self, db: Database, waits: list[WaitTarget]) -> list[int]:
        return wakeups.which_are_over(db, waits)

    def _take_turn(self) -> bool:
        """Returns whether the caller should poll now. It is true for only one of the waiters."""
        with self._lock:
            if is_due := time.monotonic() >= self._due:
                self._polled_at = time.monotonic()
            return is_due

    def _poll(self, db: Database) -> None:
        with self._lock:
            waiting = [
                (wake_event, wait) for wake_event, waits in self._waits.items() for wait in waits
            ]
        for index in self.which_are_over(db, [wait for _, wait in waiting]):
            waiting[index][0].set()


poller = SharedPoller()
forks.on_fork(lambda: SharedPoller.__init__(poller))
