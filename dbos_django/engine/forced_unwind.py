"""Stops a body that keeps catching ``Interrupt`` in a loop after its run has ended.

``while True: try: recv() / except: pass`` would otherwise spin for ever, and in an async workflow
it would also block the event loop.
"""

import sys
from types import FrameType
from typing import Any

from .run_results import Interrupt

#: ``finally`` blocks may make a few durable calls after the run has ended. More than this many mean
#: that the body is in a loop.
MAX_CALLS_AFTER_END = 200

_CALLERS_OF_BODIES = (f"{__package__}.runner", f"{__package__}.body_loop")


def start(calls_after_end: int) -> None:
    """Uses a trace function to raise ``Interrupt`` from an upcoming line of the body's own code.

    That line may be inside the ``try`` too. Python removes a trace function once it has raised, so
    each call picks a later line, until one is outside the ``try``.
    """
    lines_left = calls_after_end % 20
    previous = sys.gettrace()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal lines_left
        if event == "line" and (lines_left := lines_left - 1) < 0:
            raise Interrupt
        return trace

    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in _CALLERS_OF_BODIES:
        if not frame.f_globals.get("__name__", "").startswith(("dbos_django.", "asyncio.")):
            frame.f_trace = trace
        frame = frame.f_back
    sys.settrace(previous or _no_trace)


def stop() -> None:
    """Turns tracing off again, if ``start`` turned it on."""
    if sys.gettrace() is _no_trace:
        sys.settrace(None)


def _no_trace(frame: FrameType, event: str, argument: Any) -> None:
    """Does nothing. Python calls a frame's trace function only while the thread has one too."""
