"""Tells which workflow or step a thread is working for.

A new thread does not inherit its starter's scope. Left at that, a step's thread would get a random
idempotency key, and a step that a body's thread calls would silently lose its checkpoint. So a
process that runs workflows wraps ``Thread.start`` and ``ThreadPoolExecutor.submit``.

Libraries start background threads on first use, which may be inside a body or a step. Such a
thread has to come to no harm, so a thread's tie to its starter does not last.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import partial, wraps
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync

from ..errors import UsageError
from . import idempotency
from .run import WorkflowRun
from .scope import RunningStep, current
from .step_threads import StepThreads

T = TypeVar("T")

#: A body that stands still for this long is waiting for the thread that it has started.
_STANDSTILL_SECONDS = 0.5

#: This process is a worker, so a thread of unknown origin may be doing a step's work.
in_worker = False


def refusal(what: str) -> UsageError:
    """Returns the error for something that a body does on a thread of its own."""
    return UsageError(
        f"Calling {what} from another thread in a workflow's body depends on timing, so a replay "
        "could go another way. Race with dbos.select(), run branches as child workflows, or write "
        "the workflow as async def and use asyncio's tasks."
    )


class _BodyThread:
    """A thread, or a pool's job, that a body has started.

    It is the body's own if the body waits for it. Otherwise it is a library's, and its calls are
    like any from outside a workflow.
    """

    def __init__(self, run: WorkflowRun) -> None:
        self._run, self._position = run, run.next_id
        self._is_awaited = False
        self._mistake: UsageError | None = None

    def check(self, what: str) -> None:
        run = self._run
        self._mistake = refusal(what)
        deadline = time.monotonic() + _STANDSTILL_SECONDS
        while run.in_body:
            if self._is_awaited or time.monotonic() > deadline:
                run.deferred_error = self._mistake
                raise self._mistake
            if run.next_id != self._position or run.attempts:
                return
            time.sleep(0.002)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        token = _starter.set(self)
        try:
            return fn(*args, **kwargs)
        finally:
            _starter.reset(token)

    def run_thread(self, target: Callable[[], None]) -> None:
        try:
            self.run(target)
        except UsageError as error:
            if error is not self._run.deferred_error:  # That one fails the workflow.
                raise

    def wait(self, wait: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Stands in for ``Thread.join`` and ``Future.result``."""
        self._is_awaited |= current.get() is self._run
        try:
            return wait(*args, **kwargs)
        finally:
            if self._is_awaited and self._mistake is not None:
                self._run.deferred_error = self._mistake


_starter: ContextVar[_BodyThread | RunningStep | None] = ContextVar("dbos_starter", default=None)


def where() -> WorkflowRun | RunningStep | None:
    """The body or the step that the caller is in. A step's threads are in it until it returns."""
    if (scope := current.get()) is not None:
        return scope
    starter = _starter.get()
    return starter if isinstance(starter, RunningStep) and not starter.over else None


def step_or_refuse(what: str) -> RunningStep | None:
    """The step that started the calling thread, if any. Refuses a body's own thread.

    For code that is about to do what a body would have to record.
    """
    starter = _starter.get()
    if isinstance(starter, _BodyThread):
        starter.check(what)
        return None
    return None if starter is None or starter.over else starter


def _for_step(step: RunningStep, pool: ThreadPoolExecutor | None) -> Callable[..., Any]:
    """Returns what runs a step's thread or job. One that outlives the step is then outside it."""
    source, threads = idempotency.source(step), StepThreads.of(step)

    def run(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        token = _starter.set(source.attempt)
        try:
            with threads.serving(pool), source.attempt.context_hooks():
                return source.call(fn, *args, **kwargs)
        finally:
            _starter.reset(token)

    return run


def _outside_workflows() -> Context:
    """Returns a copy of the caller's context that is in no workflow, to start a thread from.

    With ``-X thread_inherit_context``, the default of free-threaded Python, a thread keeps a copy
    of the context that started it for life. The project's own variables are still passed on.
    """
    context = Context()
    for variable, value in copy_context().items():
        if not variable.name.startswith("dbos_"):
            context.run(variable.set, value)
    return context


def install() -> None:
    start = threading.Thread.start
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_for_caller(self: Any) -> None:
        if isinstance(scope := where(), WorkflowRun):
            started = _BodyThread(scope)
            self.run = partial(started.run_thread, self.run)
            self.join = partial(started.wait, self.join)
        elif scope is not None:
            self.run = partial(_for_step(scope, None), self.run)
        _outside_workflows().run(start, self)

    @wraps(submit)
    def submit_for_caller(
        self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        if (scope := where()) is None:
            return submit(self, fn, *args, **kwargs)
        # The job is tied to the caller, and not the pool's thread, which may serve others later.
        submit_untied = partial(Context().run, submit)
        if isinstance(scope, RunningStep):
            is_asgirefs = self is SyncToAsync.single_thread_executor
            pool = StepThreads.of(scope).sync_thread() if is_asgirefs else self
            return submit_untied(pool, _for_step(scope, pool), fn, *args, **kwargs)
        started = _BodyThread(scope)
        future: Any = submit_untied(self, started.run, fn, *args, **kwargs)
        future.result = partial(started.wait, future.result)
        return future  # type: ignore[no-any-return]

    threading.Thread.start = start_for_caller  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_for_caller  # type: ignore[method-assign]
