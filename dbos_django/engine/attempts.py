"""Makes one attempt of a step: one call of its function, with its timeout and its context."""

import asyncio
import os
import sys
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from datetime import datetime
from functools import partial
from typing import Any
from weakref import WeakSet

from asgiref.sync import async_to_sync

from .. import failures, forks, serialization, signals
from ..db import thread_connections
from ..db.borrowing import this_thread
from ..errors import StepTimeout, UsageError
from . import abandoned, frames, isolation, reporting
from .alarms import alarms
from .definitions import StepDefinition
from .durable_call import DurableCall, drive
from .outcomes import Outcome, Outcomes
from .run_results import Interrupt
from .run_transactions import StepTransaction
from .scope import RunningStep, current


class Attempt(RunningStep):
    """An attempt calls the step's function and keeps its ``value`` or its ``error``.

    If the function goes on after its timeout, the attempt is *abandoned*: the workflow continues
    without it, and whatever it returns is discarded.
    """

    value: Any = None
    outcome: Outcome
    error: BaseException | None = None
    #: The thread that is running a sync function.
    thread = 0
    #: Called when the attempt is abandoned and the body cannot be reached, to save the timeout.
    save_timeout: Callable[["Attempt"], None] | None = None
    _is_outage = False
    _task: asyncio.Task[Any] | None = None
    _cancelled_task = False
    #: Lets an async body stop waiting for the attempt.
    _free_body: Callable[[], object] | None = None
    #: Set once ``abandon`` has done its work.
    _abandonment: threading.Event

    def __init__(
        self,
        call: DurableCall,
        step: StepDefinition,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        number: int,
    ) -> None:
        super().__init__(call.body, call.id, step.name, number)
        self._call, self._step, self._args, self._kwargs = call, step, args, kwargs
        self.is_isolated = step.may_isolate and self.run.host.isolates(step)
        self._on_loop = step.is_async and not self.is_isolated

    @property
    def is_outage(self) -> bool:
        return self._is_outage or (self.error is not None and failures.is_outage(self.error))

    # Where the function runs

    def make(self) -> Awaitable[None]:
        """If the attempt is neither ``over`` nor abandoned afterwards, it was never begun."""
        if not self._call.is_async:
            return self._make_on_loop() if self._on_loop else self._make_here()
        if self._on_loop and self._step.timeout is None:
            return self._make_here()
        return self._make_beside_body()

    async def _make_on_loop(self) -> None:
        """Runs a sync body's async step."""
        self.run.host.on_loop(self._make_here())

    async def _make_beside_body(self) -> None:
        """Runs an async body's step on a thread or in a task, which the body can leave behind."""
        run, loop = self.run, asyncio.get_running_loop()
        ended: asyncio.Future[None] = loop.create_future()

        def end(work: object = None) -> None:
            if not ended.done():
                ended.set_result(None)

        self._free_body = partial(loop.call_soon_threadsafe, end)
        with run.lock:
            run.attempts.add(self)
        work: asyncio.Future[Any]
        if self._on_loop:
            work = loop.create_task(self._make_here())
        else:
            work = asyncio.wrap_future(run.host.in_thread(self._make_if_allowed))
        work.add_done_callback(end)
        try:
            await ended
        finally:
            with run.lock:
                run.attempts.discard(self)
        if not self.is_abandoned:
            work.result()

    def _make_if_allowed(self) -> None:
        # It may have waited long for a thread, and by now the worker may be stopping or cut off.
        with suppress(Interrupt):
            if self.run.may_work():
                drive(self._make_here())

    async def _make_here(self) -> None:
        run, step = self.run, self._step
        token = current.set(self)
        self._begin()
        try:
            if run.lost or self.is_aborted:
                raise Interrupt
            host = run.host
            if run.claim.context is None and host.around_step is None and host.tracker is None:
                await self._invoke()
            else:
                with self._surroundings():
                    await self._invoke()
        except BaseException as error:
            self.error = error
        if forks.is_child_of_executor:
            forks.exit_child(self.error)
        if step.timeout is not None:
            self._check_time()
        if not self._on_loop:
            self._check_closed(thread_connections.end_step() if self.connections else None)
        elif self.error is not None or self.is_aborted or self.orm_thread is not None:
            await self._wind_down()
        with run.lock:
            self.over, self.connections = True, None
            run.attempts.discard(self)
        if self.own_threads is not None:
            self._check_closed(self.own_threads.end())
        current.reset(token)
        if step.timeout is not None:
            alarms.clear(self)
        if self.is_abandoned:
            self._return_late()
        elif signals.step_attempted.receivers:
            self._report()

    def _begin(self) -> None:
        run, self._began = self.run, time.perf_counter()
        if self._on_loop:
            task: Any = asyncio.current_task()
            self._task = task
            self._callbacks = (partial(task.get_loop().call_soon_threadsafe, self._cancel, task),)
        else:
            self.thread, self.connections = threading.get_ident(), this_thread.connections
        with run.lock:
            run.attempts.add(self)
        if isinstance(timeout := self._step.timeout, datetime):
            timeout = timeout.timestamp() - run.now() / 1000
        if timeout is not None:
            self.tasks = WeakSet() if self._on_loop else None
            self._seconds, self._processor_began = timeout, time.thread_time()
            self._solitude = None if self._call.is_async else run.host.solitude
            alarms.set(self, timeout)

    # Calling the function

    async def _invoke(self) -> None:
        step = self._step
        if step.isolation is not None:
            StepTransaction(self._call, self, self._work, step.isolation).commit()
            return
        if self.is_isolated:
            self._invoke_isolated()
            return
        # A language that one step activates would not be active on replay, so it gets a copy.
        own_context = copy_context()
        try:
            result = own_context.run(step.fn, *self._args, **self._kwargs)
        except StopIteration as error:  # It could not pass through this coroutine unchanged.
            self.error = error
            return
        self._keep(await _within(own_context, result) if step.is_async else result)

    def _work(self, db: object) -> Outcomes:
        """Is the inside of a ``@transaction``, which runs again after a conflict."""
        self.is_committing = False
        self.keys = None  # After a rollback, its nested steps get the same keys again.
        self._keep(copy_context().run(self._step.fn, *self._args, **self._kwargs))
        if forks.is_child_of_executor:
            forks.exit_child(None)
        if self._step.timeout is not None:
            self._check_time()
        with self.run.lock:
            if self.is_aborted:
                raise StepTimeout("It returned too late.") if self.timed_out else Interrupt
            self.is_committing = True
        return {0: self.outcome}

    def _invoke_isolated(self) -> None:
        reply = isolation.run(self, self._call_in_child, self._step.max_memory)
        if reply is None or reply.outcome is None:
            raise StepTimeout("Its process was killed.") if self.timed_out else Interrupt
        self.outcome, self._is_outage = reply.outcome, reply.is_outage
        self.value = self.outcome.unwrap()

    def _call_in_child(self) -> Outcome:
        # An async step's ORM calls come back to this thread, where the CONTEXT is in force.
        fn = async_to_sync(self._step.fn) if self._step.is_async else self._step.fn
        self._keep(fn(*self._args, **self._kwargs))
        self._check_closed(thread_connections.end_step())
        if self.orm_thread is not None:
            self._check_closed(self.orm_thread.finish().result())
        if self.own_threads is not None:
            self._check_closed(self.own_threads.end())
        if self.error is not None:
            raise self.error
        return self.outcome

    def _keep(self, result: object) -> None:
        """The caller gets the value as a replay would decode it."""
        (text, format), self.value = serialization.round_trip(result)
        self.outcome = Outcome(text, None, format)

    def _surroundings(self) -> ExitStack:
        with ExitStack() as stack:
            if (around := self.run.host.around_step) is not None:
                stack.enter_context(around())
            stack.enter_context(self.context_hooks())
            return stack.pop_all()

    def _check_closed(self, left_open: str | None) -> None:
        # A @transaction that has committed cannot fail any more, and the alias is then another.
        if left_open is not None and self.error is None and not self.is_committing:
            self.error = UsageError(
                f"The step {self.name} returned with a transaction open on the database "
                f"{left_open!r}, so its writes were rolled back. Use `with transaction.atomic():`."
            )

    # Stopping

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        if not self.over and self.error is None:
            self._cancelled_task = task.cancel()

    async def _wind_down(self) -> None:
        """Waits for the threads that an async step has left."""
        if self._cancelled_task and self._task is not None:
            self._task.uncancel()
        if self.threads and self.error is not None:
            await _outlast(self.threads)
        if self.orm_thread is not None:
            finished = asyncio.wrap_future(self.orm_thread.finish())
            await _outlast({finished})
            self._check_closed(finished.result())

    @property
    def is_held_up(self) -> bool:
        """Whether the worker is keeping the attempt from running, so its clock stands still."""
        if self.is_waiting_for_session or thread_connections.is_waiting(self.connections or []):
            return True
        if self.own_threads is not None and self.own_threads.are_waiting:
            return True
        return self._task is not None and self.run.host.loop_is_blocked and not self.blocks_loop

    @property
    def blocks_loop(self) -> bool:
        if (task := self._task) is None or not self.run.host.loop_is_blocked:
            return False
        running = asyncio.current_task(task.get_loop())
        return running is task or running in (self.tasks or ())

    @property
    def is_on_thread(self) -> bool:
        return bool(self.thread) and not (self.over or self.is_abandoned)

    def _check_time(self) -> None:
        """Times out a step that kept the GIL, since the alarm could not go off meanwhile.

        The alarm cannot tell who kept it. But a step is late in any case if it has computed for
        longer than its timeout, or if the time has passed and no other workflow was there.
        """
        computed = 0 if self._on_loop else time.thread_time() - self._processor_began
        was_alone = self._solitude is not None and self._solitude == self.run.host.solitude
        if computed > self._seconds or (was_alone and alarms.has_passed(self)):
            self.abort(timed_out=True)

    def abandon(self) -> None:
        """Lets the workflow go on without this attempt. It runs on a thread of its own."""
        run, host = self.run, self.run.host
        with run.lock:
            if self.over or self.is_committing or not host.abandons_attempts:
                return
            self.is_abandoned, self._abandonment = True, threading.Event()
            thread_connections.break_transactions(self.connections or [])
        try:
            self._record = {"attempt": os.urandom(8).hex(), "id": run.id}
            host.save(abandoned.record, self._record | {"worker": host.id, "process": host.process})
            host.write_off(self)
            if signals.step_attempted.receivers:
                self._report()
            if self._free_body is not None and not host.loop_is_blocked:
                self._free_body()
                return
            # The body is beneath the attempt on its stack, so only a replay can get the timeout.
            if self.save_timeout is not None and self.timed_out:
                self.save_timeout(self)
            host.release_stuck(run)
        finally:
            self._abandonment.set()

    def _return_late(self) -> None:
        # Otherwise the body could release the workflow before its timeout has been saved.
        self._abandonment.wait()
        self.run.host.attempt_returned(self, self._record)

    def _report(self) -> None:
        run = self.run
        send = partial(
            reporting.send, signals.step_attempted, run.id, run.claim.name, step=self.name
        )
        run.host.report(
            partial(
                send,
                step_id=self.step_id,
                attempt=self.attempt,
                seconds=time.perf_counter() - self._began,
                exception=self.error or (self.timeout_error() if self.timed_out else None),
            )
        )

    def let_go(self) -> None:
        """Frees the function's local variables, once receivers and log handlers have seen them."""
        if (error := self.error) is not None:
            self.error = None
            # The body may have called the step while it handles an exception of its own.
            self.run.host.report(partial(frames.let_go, error, keep=sys.exception()))

    def timeout_error(self) -> StepTimeout:
        timeout = self._step.timeout
        limit = timeout if isinstance(timeout, datetime) else f"{timeout:g} s"
        error = StepTimeout(f"The step {self.name} ran past its timeout of {limit}.")
        error.__cause__ = None if self.is_abandoned else self.error
        return error


async def _outlast(threads: set[asyncio.Future[Any]]) -> None:
    """Waits for threads, which no retry or undo may overtake, even if the step is aborted."""
    for thread in list(threads):
        while not thread.done():
            with suppress(Exception, Interrupt, asyncio.CancelledError):
                await asyncio.shield(thread)


@types.coroutine
def _within(own_context: Context, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Awaits in another context, for a tenth of what a task of its own would cost."""
    steps = awaitable.__await__()
    resume: Any = steps.send
    sent = None
    while True:
        try:
            waited = own_context.run(resume, sent)
        except StopIteration as done:
            return done.value
        try:
            resume, sent = steps.send, (yield waited)
        except BaseException as error:
            resume, sent = steps.throw, error
