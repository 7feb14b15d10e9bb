"""Provides the event loop on which async workflows run."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from ..errors import UsageError
from .concurrent_calls import BodyTask, timing_error
from .run import WorkflowRun
from .scope import RunningStep, current

T = TypeVar("T")

#: The names of the timer callbacks that ``asyncio.timeout()`` and ``asyncio.wait_for()`` schedule.
_TIMEOUT_CALLBACKS = ("Timeout._on_timeout", "_release_waiter")


class WorkflowLoop(asyncio.SelectorEventLoop):
    """An event loop that tracks a body's tasks, and refuses asyncio's timeouts in a body.

    Whether such a timeout fires is not recorded, so a replay could take a different path.
    """

    def create_task(self, coro: Any, **options: Any) -> Any:
        if isinstance(run := current.get(), WorkflowRun) and run.concurrent is not None:
            return BodyTask(run.concurrent, coro, loop=self, **options)
        task = super().create_task(coro, **options)
        if isinstance(run, RunningStep) and run.tasks is not None:
            run.tasks.add(task)
        return task

    def call_at(self, when: float, callback: Any, *args: Any, **kw: Any) -> Any:  # type: ignore[override]
        if (
            isinstance(current.get(), WorkflowRun)
            and getattr(callback, "__qualname__", "") in _TIMEOUT_CALLBACKS
        ):
            raise UsageError(timing_error("asyncio.wait_for() or asyncio.timeout()"))
        return super().call_at(when, callback, *args, **kw)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Records the threads that an async step uses, since cancelling it does not stop them."""
        step = current.get()
        if not isinstance(step, RunningStep) or isinstance(executor, ProcessPoolExecutor):
            return super().run_in_executor(executor, func, *args)
        awaited: list[asyncio.Future[Any]] = []
        thread = super().run_in_executor(
            executor, lambda: None if awaited and awaited[0].cancelled() else func(*args)
        )
        threads = step.threads = step.threads or set()
        threads.add(thread)
        thread.add_done_callback(threads.discard)
        thread.add_done_callback(lambda _: thread.cancelled() or thread.exception())
        awaited.append(asyncio.shield(thread))
        return awaited[0]

    @classmethod
    def run(cls, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on a new loop, on the calling thread."""
        with asyncio.Runner(loop_factory=cls) as runner:
            return runner.run(coroutine)
