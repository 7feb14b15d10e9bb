"""Getting a stack unwound when the code on it swallows every exception in a loop."""

import sys
from types import FrameType
from typing import Any

from .run_results import Interrupt

#: More durable calls than this after the execution is over are no mere ``finally`` blocks.
MAX_CALLS_AFTER_END = 200


def start(calls_after_end: int) -> None:
    """Raises ``Interrupt`` from a line of the caller's own, where its ``except:`` cannot catch it.

    ``while True: try: recv() / except: pass`` would otherwise spin for ever, and in an async
    workflow take the event loop with it. A trace function fires once, so each call aims at a later
    line, until one is outside the ``try``.
    """
    lines_left = calls_after_end % 20
    previous = sys.gettrace()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal lines_left
        if event == "line" and (lines_left := lines_left - 1) < 0:
            raise Interrupt
        return trace

    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != f"{__package__}.runner":
        if not frame.f_globals.get("__name__", "").startswith("dbos_django."):
            frame.f_trace = trace
        frame = frame.f_back
    sys.settrace(previous or _no_trace)


def stop() -> None:
    if sys.gettrace() is _no_trace:
        sys.settrace(None)


def _no_trace(frame: FrameType, event: str, argument: Any) -> None:
    """Frames' own trace functions run only while the thread has one."""
