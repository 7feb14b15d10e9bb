"""Enforces the timeouts of steps, from one thread that exists only while a timeout is running."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from .. import forks
from ..background import start_thread

#: After its timeout, an attempt has this long to stop before it is abandoned.
GRACE_SECONDS = 0.7
_TICK_SECONDS = 0.1
#: If the alarm thread wakes this much too late, no other thread of the process could run either.
_FREEZE_SECONDS = 0.5


class TimedAttempt(Protocol):
    """What the alarms need from an attempt that has a timeout."""

    is_aborted: bool

    @property
    def is_held_up(self) -> bool: ...

    def abort(self, *, timed_out: bool) -> None: ...

    def abandon(self) -> None: ...


@dataclass(slots=True)
class _Timeout:
    began: float
    due: float
    #: How much time has been given back to the attempt because the process was frozen.
    frozen: float = 0

    def give_back(self, now: float, *, held_up: float, frozen: float) -> None:
        """Postpones the timeout, but never by time that passed before the attempt began."""
        age = now - self.began
        self.due += min(max(held_up, frozen), age)
        self.frozen += min(frozen, age)


class Alarms:
    """The running timeouts. An attempt is aborted at its timeout, and abandoned if it runs on.

    An attempt's clock stands still while the worker keeps it from running. Otherwise one step that
    blocks the event loop or keeps the GIL would make the steps around it time out.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._timeouts: dict[TimedAttempt, _Timeout] = {}
        self._graces: dict[TimedAttempt, float] = {}
        self._wakes_at: float | None = None
        self._earliest = math.inf
        #: Called with the earliest timeout. The supervisor watches it, in case the GIL is held.
        self.publish: Callable[[float], None] = lambda moment: None

    def set(self, attempt: TimedAttempt, seconds: float) -> None:
        with self._changed:
            now = time.monotonic()
            due = now + seconds
            self._timeouts[attempt] = _Timeout(now, due)
            self._set_earliest(min(due, self._earliest))
            if self._wakes_at is None:
                self._wakes_at = now
                start_thread("alarms", partial(self._watch, now))
            elif due < self._wakes_at:
                self._changed.notify()

    def clear(self, attempt: TimedAttempt) -> None:
        with self._changed:
            self._timeouts.pop(attempt, None)
            self._graces.pop(attempt, None)
            if not (self._timeouts or self._graces):
                self._set_earliest(math.inf)

    def has_passed(self, attempt: TimedAttempt) -> bool:
        """Whether the attempt's time is up, if a freeze of the process counts against it."""
        with self._changed:
            timeout = self._timeouts.get(attempt)
            return timeout is not None and time.monotonic() > timeout.due - timeout.frozen

    def _set_earliest(self, moment: float) -> None:
        self._earliest = moment
        self.publish(moment)

    def _watch(self, checked_at: float) -> None:
        while True:
            with self._changed:
                began = time.monotonic()
                dues = [timeout.due for timeout in self._timeouts.values()]
                self._set_earliest(min([math.inf, *dues, *self._graces.values()]))
                pause = min(max(self._earliest - began, 0.002), _TICK_SECONDS)
                self._wakes_at = began + pause
                self._changed.wait(pause)
                if not (self._timeouts or self._graces):
                    self._wakes_at = None
                    return
                now = time.monotonic()
                # A freeze can begin at any point in this loop, and not only during its wait.
                elapsed, checked_at = now - checked_at, now
                frozen = max(elapsed - pause - _FREEZE_SECONDS, 0)
                for attempt, timeout in self._timeouts.items():
                    held_up = elapsed if attempt.is_held_up else 0
                    timeout.give_back(now, held_up=held_up, frozen=frozen)
                overdue = [attempt for attempt, each in self._timeouts.items() if each.due <= now]
                stuck = [attempt for attempt, due in self._graces.items() if due <= now]
                for attempt in stuck:
                    del self._graces[attempt]
            for attempt in overdue:
                self._time_out(attempt)
            for attempt in stuck:
                start_thread("abandon", attempt.abandon)

    def _time_out(self, attempt: TimedAttempt) -> None:
        attempt.abort(timed_out=True)
        with self._changed:
            # An attempt that is committing refuses the abort, and is asked again.
            if attempt.is_aborted and self._timeouts.pop(attempt, None) is not None:
                self._graces[attempt] = time.monotonic() + GRACE_SECONDS


alarms = Alarms()
forks.on_fork(lambda: Alarms.__init__(alarms))
