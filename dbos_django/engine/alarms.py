"""Enforces the timeouts of steps, from one thread that exists only while a timeout is running."""

import math
import threading
import time
from collections.abc import Callable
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


class Alarms:
    """The running timeouts. An attempt is aborted at its timeout, and abandoned if it runs on.

    An attempt's clock stands still while the worker keeps it from running. Otherwise one step that
    blocks the event loop or keeps the GIL would make the steps around it time out.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._timeouts: dict[TimedAttempt, float] = {}
        self._graces: dict[TimedAttempt, float] = {}
        #: How much of an attempt's time has been given back to it because the process was frozen.
        self._frozen: dict[TimedAttempt, float] = {}
        self._wakes_at: float | None = None
        self._earliest = math.inf
        #: Called with the earliest timeout. The supervisor watches it, in case the GIL is held.
        self.publish: Callable[[float], None] = lambda moment: None

    def set(self, attempt: TimedAttempt, seconds: float) -> None:
        with self._changed:
            due = self._timeouts[attempt] = time.monotonic() + seconds
            self._set_earliest(min(due, self._earliest))
            if self._wakes_at is None:
                self._wakes_at = time.monotonic()
                start_thread("alarms", self._watch)
            elif due < self._wakes_at:
                self._changed.notify()

    def clear(self, attempt: TimedAttempt) -> None:
        with self._changed:
            self._timeouts.pop(attempt, None)
            self._graces.pop(attempt, None)
            self._frozen.pop(attempt, None)
            if not (self._timeouts or self._graces):
                self._set_earliest(math.inf)

    def has_passed(self, attempt: TimedAttempt) -> bool:
        """Whether the attempt's time is up, if a freeze of the process counts against it."""
        with self._changed:
            due = self._timeouts.get(attempt, math.inf) - self._frozen.get(attempt, 0)
        return time.monotonic() > due

    def _set_earliest(self, moment: float) -> None:
        self._earliest = moment
        self.publish(moment)

    def _watch(self) -> None:
        while True:
            with self._changed:
                began = time.monotonic()
                self._set_earliest(
                    min([math.inf, *self._timeouts.values(), *self._graces.values()])
                )
                pause = min(max(self._earliest - began, 0.002), _TICK_SECONDS)
                self._wakes_at = began + pause
                self._changed.wait(pause)
                if not (self._timeouts or self._graces):
                    self._wakes_at = None
                    return
                now = time.monotonic()
                lost = max(now - self._wakes_at - _FREEZE_SECONDS, 0)
                for attempt in self._timeouts:
                    self._timeouts[attempt] += now - began if attempt.is_held_up else lost
                    self._frozen[attempt] = self._frozen.get(attempt, 0) + lost
                overdue = [attempt for attempt, due in self._timeouts.items() if due <= now]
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
