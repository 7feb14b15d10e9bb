"""Restarts a background loop that has died, and notices one that hangs."""

import sys
import time
import traceback
from collections.abc import Sequence

from ..conf import config
from .loop_thread import LoopThread
from .service import Service, logger


class Stopwatch:
    """A clock that counts the time in which this process was running, and leaves out a freeze."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()

    def lap(self) -> float:
        """The seconds since the last lap, which should be a small fraction of one."""
        before, self._read_at = self._read_at, time.monotonic()
        return min(self._read_at - before, 0.2)


class Watchdog:
    """Checks that each loop's count of turns keeps rising."""

    def __init__(self, loops: Sequence[Service | LoopThread]) -> None:
        self._seen = dict.fromkeys(loops, (-1, 0.0))
        self._stopwatch = Stopwatch()

    @property
    def stalled_ms(self) -> int:
        """How long the slowest vital loop has gone without a turn."""
        return round(1000 * max(stalled for _, stalled in self._seen.values()))

    def check(self) -> bool:
        """Returns False if a loop hangs, and the process should exit."""
        elapsed = self._stopwatch.lap()
        for loop, (turns, before) in self._seen.items():
            loop.keep_running()
            stalled = before + elapsed if loop.turns == turns and loop.vital else 0
            self._seen[loop] = loop.turns, stalled
            if stalled > max(2 * config().lease_seconds, 10):
                frame = sys._current_frames().get((loop.thread and loop.thread.ident) or 0)
                stack = "".join(traceback.format_stack(frame, limit=12)) if frame else ""
                logger.critical(
                    "The %s has hung for %d s, so its process exits\n%s", loop.name, stalled, stack
                )
                return False
        return True
