"""The event loop for async workflows. It refuses races that a replay could not repeat."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..errors import UsageError
from .overlap import BodyTask, timing_error
from .run import Run
from .scope import current

T = TypeVar("T")

_TIMEOUTS = ("Timeout._on_timeout", "_release_waiter")


class WorkflowLoop(asyncio.SelectorEventLoop):
    def create_task(self, coro: Any, **options: Any) -> Any:
        if isinstance(run := current.get(), Run) and run.overlap is not None:
            return BodyTask(run.overlap, coro, loop=self, **options)
        return super().create_task(coro, **options)

    def call_at(self, when: float, callback: Any, *args: Any, **kw: Any) -> Any:  # type: ignore[override]
        if isinstance(current.get(), Run) and getattr(callback, "__qualname__", "") in _TIMEOUTS:
            raise UsageError(timing_error("asyncio.wait_for() or asyncio.timeout()"))
        return super().call_at(when, callback, *args, **kw)

    @classmethod
    def run(cls, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on a new loop, on the calling thread."""
        with asyncio.Runner(loop_factory=cls) as runner:
            return runner.run(coroutine)
