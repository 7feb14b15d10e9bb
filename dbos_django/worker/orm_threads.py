"""The threads on which async code's ORM calls run.

Django's async ORM is ``sync_to_async`` around the sync one, and asgiref would send every such call
of the process to one thread. Here each async step gets a thread of its own, which then has the
step's connection, cursors and ``CONTEXT``, just as a sync step's thread has.
"""

import queue
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, TypeVar

from .. import forks
from ..db import thread_connections
from ..db.borrowing import this_thread
from ..engine.scope import RunningStep, current
from .governor import MAX_THREADS
from .thread_pool import ThreadPool, run_for

T = TypeVar("T")

#: How many of the engine's calls for async bodies overlap. Steps can never use these threads up.
_ENGINE_THREADS = 8


class StepThread:
    """A thread that runs one async step's ORM calls, in order, until the step ends."""

    def __init__(self, step: RunningStep, pool: ThreadPool) -> None:
        self.is_finished = False
        self._step = step
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._ended = pool.submit(self._serve)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def finish(self) -> Future[str | None]:
        """The future gives the alias of a transaction that the step left open, if it did."""
        self.is_finished = True
        self._calls.put(None)
        return self._ended

    def _serve(self) -> str | None:
        step, hook_error = self._step, None
        step.connections = this_thread.connections
        with ExitStack() as stack:
            try:
                stack.enter_context(step.context_hooks())
            except Exception as error:
                hook_error = error
            for future, call in iter(self._calls.get, None):
                run_for(future, call if hook_error is None else partial(_raise, hook_error))
        with step.run.lock:
            step.connections = None
        return thread_connections.end_step()


def _raise(error: Exception) -> NoReturn:
    raise error


class OrmThreads(Executor):
    """This is the executor to which asgiref sends the calls."""

    def __init__(self) -> None:
        self._start_afresh()
        # An isolated step's process inherits the pools, but not their threads.
        forks.on_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        self._for_engine = ThreadPool("engine-orm", _ENGINE_THREADS)
        self._for_steps = ThreadPool("step-orm", MAX_THREADS)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        step, call = current.get(), partial(fn, *args, **kwargs)
        if not isinstance(step, RunningStep):
            return self._for_engine.submit(call)
        if step.orm_thread is None and not step.over:
            step.orm_thread = StepThread(step, self._for_steps)
        if step.orm_thread is not None and not step.orm_thread.is_finished:
            return step.orm_thread.submit(call)  # type: ignore[no-any-return]
        # The call comes from a task that has outlived its step.
        once = StepThread(step, self._for_steps)
        future = once.submit(call)
        once.finish()
        return future
