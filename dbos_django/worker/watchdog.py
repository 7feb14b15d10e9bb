"""Restarting a loop that has died, and noticing one that hangs."""

import sys
import time
import traceback
from collections.abc import Sequence

from ..conf import config
from .pools import LoopThread
from .service import Service, logger

_TICK_SECONDS = 0.05


class Watchdog:
    """It counts its own ticks and not the clock, so that a process that was frozen is no hang."""

    def __init__(self, loops: Sequence[Service | LoopThread]) -> None:
        self._seen = dict.fromkeys(loops, (-1, 0.0))

    @property
    def stalled_ms(self) -> int:
        """How long the slowest vital loop has gone without a turn."""
        return round(1000 * max(stalled for _, stalled in self._seen.values()))

    def tick(self) -> bool:
        """False if a loop hangs."""
        for loop, (turns, before) in self._seen.items():
            loop.keep_running()
            stalled = before + _TICK_SECONDS if loop.turns == turns and loop.vital else 0
            self._seen[loop] = loop.turns, stalled
            if stalled > max(2 * config().lease_seconds, 10):
                frame = sys._current_frames().get((loop.thread and loop.thread.ident) or 0)
                stack = "".join(traceback.format_stack(frame, limit=12)) if frame else ""
                logger.critical(
                    "The %s has hung for %d s, so the worker exits\n%s", loop.name, stalled, stack
                )
                return False
        time.sleep(_TICK_SECONDS)
        return True
