"""The base class of a worker's background loops."""

import threading
import time
from abc import ABC, abstractmethod

import psycopg
from django.db import OperationalError

from .. import failures
from ..background import start_thread
from ..errors import OutcomeUnknown
from .background_log import logger as logger


def _is_outage(error: BaseException) -> bool:
    """A service's own connection is always to the engine's database."""
    cause = failures.driver_error(error)
    return isinstance(error, OperationalError | OutcomeUnknown) or (
        cause is not None
        and (isinstance(cause, psycopg.OperationalError) or failures.is_bad_session(cause))
    )


class Throttle:
    """A limiter that lets a short burst through, for latency, and spaces out the rest, to batch."""

    _SECONDS, _BURST = 0.008, 8

    def __init__(self) -> None:
        self._paid_until = 0.0

    def spend(self) -> None:
        now = time.monotonic()
        self._paid_until = min(max(self._paid_until, now), now + self._BURST * self._SECONDS)
        self._paid_until += self._SECONDS

    @property
    def next_at(self) -> float:
        return self._paid_until - self._BURST * self._SECONDS


class Service(ABC):
    """A service calls ``turn`` again and again on a thread of its own, and survives errors."""

    #: Its process cannot do without it, and exits if it hangs.
    vital = True

    def __init__(self, name: str) -> None:
        self.name = name
        #: Grows at least once a second while the loop is healthy.
        self.turns = 0
        self._woken = threading.Event()
        self._finished = False
        self.thread: threading.Thread | None = None
        self._complained_at = -60.0

    @abstractmethod
    def turn(self) -> float:
        """Does what is due. Returns how many seconds may pass before the next turn."""

    def close(self) -> None:  # noqa: B027
        """Runs on the service's thread, after its last turn."""

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def keep_running(self) -> None:
        """Starts the thread, or starts it again if it has died."""
        if not self._finished and (self.thread is None or not self.thread.is_alive()):
            self.thread = start_thread(self.name, self._loop)

    def finish(self, seconds: float = 2) -> None:
        self._finished = True
        self.wake()
        if self.thread is not None:
            self.thread.join(seconds)

    def complain(self, error: BaseException) -> None:
        if time.monotonic() < self._complained_at + 10:
            return
        self._complained_at = time.monotonic()
        if _is_outage(error):
            cause = failures.first_line(error)
            logger.warning("The %s has a database error and will try again: %s", self.name, cause)
        else:
            logger.error("The %s failed and will try again", self.name, exc_info=error)

    def _loop(self) -> None:
        streak = 0
        while not self._finished:
            self.turns += 1
            # Cleared before the turn, so that a wake during it brings another.
            self._woken.clear()
            try:
                pause, streak = self.turn(), 0
            except Exception as error:
                # A connection that was dropped while idle is replaced without a word.
                if streak or not _is_outage(error):
                    self.complain(error)
                time.sleep(min(0.01 * 2**streak, 0.5))
                streak = min(streak + 1, 10)
            else:
                if pause > 0 and not self._finished:
                    self._woken.wait(min(pause, 1))
        self.close()
