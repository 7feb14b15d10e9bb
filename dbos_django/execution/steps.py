"""Running a step: replay, attempts, retries and the checkpoint."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from .. import context, serialization, signals
from ..errors import SerializationError, StepTimeout, TransactionConflict, UsageError
from ..store import history
from ..store.outcomes import Outcome
from . import helper, manners, report, waits
from .call import Call, drive
from .registry import StepDefinition
from .scope import StepScope, alarms, current
from .stops import Interrupt


async def run_step(
    call: Call, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    run, name = call.body, step.name
    number, due = 1, None
    if call.id <= run.frontier:
        if (recorded := run.recorded(call.id, name)) is not None:
            return call.deliver(name, recorded)
        earlier = run.history.unfinished.get(call.id)
        if earlier is not None and earlier.name == name:
            number, due = earlier.number + 1, earlier.due
    while True:
        if due is not None:
            await waits.until(call, due, f"attempt {number} of the step {name}")
        if not run.may_work():
            await waits.until_allowed(call)
        attempt = Attempt(call, step, args, kwargs, number)
        await (attempt.make() if step.is_async == call.is_async else attempt.make_elsewhere())
        error = attempt.error
        if error is None:
            if step.isolation is None:
                await call.checkpoint(name, attempt.outcome, attempt.started)
            return attempt.value
        if run.lost or isinstance(error, Interrupt):
            raise run.lose() if run.stop is None else Interrupt
        if attempt.timed_out:
            error = _timeout(step, error)
        error, delay = _next_delay(step, number, error)
        # Under a custom serializer too, the engine's own errors keep their types.
        outcome = Outcome.raising(error, builtin=isinstance(error, TransactionConflict))
        if delay is None:
            await call.checkpoint(name, outcome, attempt.started)
            return call.deliver(name, outcome)
        now = run.now()
        due = now + round(delay * 1000)
        row = history.checkpoint(call.id, name, outcome, attempt.started, now)
        await call.save(history.write_attempts, row | {"attempt": number, "due": due})
        run.host.report(partial(report.retrying, run.claim, name, number, error, delay))
        number += 1


def _timeout(step: StepDefinition, cause: BaseException) -> StepTimeout:
    error = StepTimeout(f"The step {step.name} ran past its timeout of {step.timeout:g} s.")
    error.__cause__ = cause
    return error


def _next_delay(
    step: StepDefinition, attempt: int, error: BaseException
) -> tuple[BaseException, float | None]:
    """The error to record, and how long until the next attempt, if there is to be one."""
    # Another attempt would repeat the step's effects only to be refused in the same way.
    hopeless = not isinstance(error, Exception) or isinstance(
        error, SerializationError | UsageError
    )
    if hopeless or attempt > step.retries:
        return error, None
    assert isinstance(error, Exception)
    rule = step.retry_on
    try:
        if not (isinstance(error, rule) if isinstance(rule, type | tuple) else rule(error)):
            return error, None
    except Exception as broken_rule:
        return broken_rule, None
    try:
        return error, min(
            step.retry_delay * float(step.backoff) ** (attempt - 1), step.max_retry_delay
        )
    except OverflowError:
        return error, step.max_retry_delay if step.retry_delay else 0


class Attempt(StepScope):
    """One call of a step's function. It raises nothing of the function's, but keeps it."""

    value: Any = None
    outcome: Outcome
    error: BaseException | None = None
    _cancelled_task = False

    def __init__(
        self,
        call: Call,
        step: StepDefinition,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        number: int,
    ) -> None:
        super().__init__(call.body, call.id, step.name, number)
        self._call, self._step, self._args, self._kwargs = call, step, args, kwargs
        self.started = self.run.now()

    async def make_elsewhere(self) -> None:
        """For an async step of a sync workflow, and the other way round."""
        host = self.run.host
        if self._step.is_async:
            host.on_loop(self.make())
            return
        with self.run.lock:
            self.run.attempts.add(self)
        thread = asyncio.wrap_future(host.in_thread(lambda: drive(self.make())))
        try:
            await asyncio.shield(thread)
        except asyncio.CancelledError:
            # It has lost a race. A thread cannot be killed, and the workflow must not end,
            # or be undone, while the step still runs.
            self.abort()
            await thread
            raise

    async def make(self) -> None:
        run, step = self.run, self._step
        token = current.set(self)
        began = time.perf_counter()
        with run.lock:
            run.attempts.add(self)
        if step.timeout is not None:
            alarms.set(self, step.timeout)
        if step.is_async:
            task = asyncio.current_task()
            assert task is not None
            self._callbacks = (partial(task.get_loop().call_soon_threadsafe, self._cancel, task),)
        else:
            self.connections = connections = manners.used.connections
            if connections:
                manners.before_work()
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
        with run.lock:
            self.over = True
            if not step.is_async:
                self.connections = None
            run.attempts.discard(self)
        current.reset(token)
        if step.timeout is not None:
            alarms.clear(self)
        if signals.step_attempted.receivers:
            run.host.report(self._report(time.perf_counter() - began))
        if not step.is_async:
            if connections:
                manners.after_work()
        elif task is not None:
            cancels = task.uncancel() if self._cancelled_task else task.cancelling()
            if cancels and isinstance(self.error, asyncio.CancelledError):
                # Not the step's doing, nor an abort's: it has lost a race.
                self.abort(late=True)
                raise self.error

    async def _invoke(self) -> None:
        step = self._step
        if step.isolation is not None:
            call = self._call
            helper.sealed(call, self.name, self._work, self.started, self, step.isolation).commit()
            return
        try:
            result = step.fn(*self._args, **self._kwargs)
        except StopIteration as error:  # It could not pass through this coroutine unchanged.
            self.error = error
            return
        self._keep(await result if step.is_async else result)

    def _work(self, db: object) -> helper.Outcomes:
        self._keep(self._step.fn(*self._args, **self._kwargs))
        return {0: self.outcome}

    def _keep(self, result: object) -> None:
        """The caller gets the value as a replay would decode it."""
        (text, format), self.value = serialization.round_trip(result)
        self.outcome = Outcome(text, None, format)

    def _surroundings(self) -> ExitStack:
        with ExitStack() as stack:
            if (around := self.run.host.around_step) is not None:
                stack.enter_context(around(self))
            if (captured := self.run.claim.context) is not None:
                stack.enter_context(context.restored(captured))
            return stack.pop_all()

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        if not self.over:
            self._cancelled_task = task.cancel()

    def _report(self, seconds: float) -> Callable[[], None]:
        return partial(
            report.send,
            signals.step_attempted,
            self.run.id,
            self.run.claim.name,
            step=self.name,
            step_id=self.step_id,
            attempt=self.attempt,
            seconds=seconds,
            exception=self.error,
        )
