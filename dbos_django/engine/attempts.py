"""One call of a step's function, with its timeout, its context and its abort."""

import asyncio
import time
import types
from collections.abc import Awaitable, Generator
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from datetime import datetime
from functools import partial
from typing import Any

from .. import context, serialization, signals
from ..db import thread_connections
from . import reporting
from .definitions import StepDefinition
from .durable_call import DurableCall, drive
from .outcomes import Outcome, Outcomes
from .run_results import Interrupt
from .run_transactions import StepTransaction
from .scope import RunningStep, alarms, current


class Attempt(RunningStep):
    """It raises nothing of the function's, but keeps it in ``error``."""

    value: Any = None
    outcome: Outcome
    error: BaseException | None = None
    _cancelled_task = False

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

    async def make_elsewhere(self) -> None:
        """For an async step of a sync workflow, and the other way round.

        If it is not ``over`` afterwards, it was never begun.
        """
        run = self.run
        if self._step.is_async:
            run.host.on_loop(self.make())
            return
        with run.lock:
            run.attempts.add(self)
        # It may wait long for a thread, and by then the worker may be stopping or cut off.
        thread = asyncio.wrap_future(
            run.host.in_thread(lambda: run.may_work() and drive(self.make()))
        )
        try:
            await asyncio.shield(thread)
        except asyncio.CancelledError:
            self.abort()  # It has lost a race.
            await _outlast({thread})
            raise
        finally:
            with run.lock:
                run.attempts.discard(self)

    async def make(self) -> None:
        run, step = self.run, self._step
        token = current.set(self)
        began = time.perf_counter()
        lost_race = False
        if step.is_async:
            task: Any = asyncio.current_task()
            self._callbacks = (partial(task.get_loop().call_soon_threadsafe, self._cancel, task),)
        else:
            self.connections = connections = thread_connections.used.connections
            if connections:
                thread_connections.before_work()
        with run.lock:
            run.attempts.add(self)
        if isinstance(timeout := step.timeout, datetime):
            timeout = timeout.timestamp() - run.now() / 1000
        if timeout is not None:
            alarms.set(self, timeout)
        try:
            if run.lost or self.is_aborted:
                raise Interrupt
            if run.claim.context is None and run.host.around_step is None:
                await self._invoke()
            else:
                with self._surroundings():
                    await self._invoke()
        except BaseException as error:
            self.error = error
        if step.is_async and (self.error is not None or self.is_aborted):
            lost_race = await self._wind_down(task)
        with run.lock:
            self.over, self.connections = True, None
            run.attempts.discard(self)
        current.reset(token)
        if step.timeout is not None:
            alarms.clear(self)
        if signals.step_attempted.receivers:
            self._report(time.perf_counter() - began)
        if lost_race:
            raise asyncio.CancelledError
        if not step.is_async and connections:
            thread_connections.after_work()

    async def _invoke(self) -> None:
        """In a copy of the context: a language that one step activates is not there on replay."""
        step = self._step
        if step.isolation is not None:
            StepTransaction(self._call, self, self._work, step.isolation).commit()
            return
        isolated = copy_context()
        try:
            result = isolated.run(step.fn, *self._args, **self._kwargs)
        except StopIteration as error:  # It could not pass through this coroutine unchanged.
            self.error = error
            return
        self._keep(await _within(isolated, result) if step.is_async else result)

    def _work(self, db: object) -> Outcomes:
        self.keys = None  # After a rollback, its nested steps get the same keys again.
        self._keep(copy_context().run(self._step.fn, *self._args, **self._kwargs))
        if self.is_aborted and not self.timed_out:
            raise Interrupt
        return {0: self.outcome}

    def _keep(self, result: object) -> None:
        """The caller gets the value as a replay would decode it."""
        (text, format), self.value = serialization.round_trip(result)
        self.outcome = Outcome(text, None, format)

    def _surroundings(self) -> ExitStack:
        with ExitStack() as stack:
            if (around := self.run.host.around_step) is not None:
                stack.enter_context(around())
            if (captured := self.run.claim.context) is not None:
                stack.enter_context(context.restored(captured))
            return stack.pop_all()

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        if not self.over and self.error is None:
            self._cancelled_task = task.cancel()

    async def _wind_down(self, task: asyncio.Task[Any]) -> bool:
        """Waits for the threads that an async step has left. True if it has lost a race."""
        others_cancel = task.uncancel() if self._cancelled_task else task.cancelling()
        if lost_race := bool(others_cancel) and isinstance(self.error, asyncio.CancelledError):
            self.abort()
        if self.threads and self.error is not None:
            lost_race |= await _outlast(self.threads)
        return lost_race

    def _report(self, seconds: float) -> None:
        run = self.run
        send = partial(
            reporting.send, signals.step_attempted, run.id, run.claim.name, step=self.name
        )
        run.host.report(
            partial(
                send,
                step_id=self.step_id,
                attempt=self.attempt,
                seconds=seconds,
                exception=self.error,
            )
        )


async def _outlast(threads: set[asyncio.Future[Any]]) -> bool:
    """No retry, ending or undo may overtake a thread. True if a cancel came meanwhile."""
    cancelled = False
    for thread in list(threads):
        while not thread.done():
            with suppress(Exception, Interrupt):
                try:
                    await asyncio.shield(thread)
                except asyncio.CancelledError:
                    cancelled = True
    return cancelled


@types.coroutine
def _within(isolated: Context, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Awaits in another context, for a tenth of what a task of its own would cost."""
    steps = awaitable.__await__()
    resume: Any = steps.send
    sent = None
    while True:
        try:
            waited = isolated.run(resume, sent)
        except StopIteration as done:
            return done.value
        try:
            resume, sent = steps.send, (yield waited)
        except BaseException as error:
            resume, sent = steps.throw, error
