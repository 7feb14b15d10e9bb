"""Decides when an async body's tasks run, so that a replay runs them in the same order.

The scheduler hands the body one *arrival* at a time: a call's result, or a timer. It then lets all
of the body's tasks run until they wait again. What the body does therefore depends only on the
order of the arrivals, and wherever there was a choice, that order is in the ``journal``.
"""

import asyncio
import math
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

from .. import causes
from ..errors import LimitExceeded, UsageError
from . import async_generators, error_results, forced_unwind, suspending
from .arrivals import Arrival, Arrivals, open_journal
from .body_loop import BodyLoop, Timer
from .body_tasks import BodyFuture
from .call_runner import CallRunner
from .pending_calls import AsyncBody, PendingCall, current_body
from .run import MAX_STEPS, WorkflowRun
from .run_results import (
    Interrupt,
    Released,
    RunResult,
    Succeeded,
    Suspended,
    WaitCondition,
    failure_of,
)
from .turns import Turns

#: How often the tasks of a run that has ended are cancelled, before they are forced to end.
_POLITE_CANCELS = 20
_MAX_CANCELS = 1000

_NOT_DURABLE = (
    "something that is not a durable call, a timer or one of its own tasks, such as a thread, a "
    "connection, or a lock or queue that it shares with a step or another workflow. A replay could "
    "not repeat that. Move it into a @dbos.step function."
)


class BodyScheduler(BodyLoop):
    """The scheduler of one run. Its methods run on the real event loop, except for ``wake``."""

    def __init__(self, body: AsyncBody) -> None:
        super().__init__(asyncio.get_running_loop())
        run: WorkflowRun = body.run
        self._run = run
        self._body: AsyncBody = body
        self._journal = journal = open_journal(run)
        self._runner = runner = CallRunner(run, journal, self._advance_soon)
        self.start_beside, self.hold = runner.start_beside, runner.hold
        self.release = runner.release
        self._arrivals = Arrivals(run, self, journal, runner)
        self._calls = self._arrivals.calls
        #: The calls whose results the body will never get.
        self._dropped: list[PendingCall] = []
        self._turns = Turns()
        #: What the clock says in this turn, once it has been read.
        self._reading: int | None = None
        #: Timers and readings are named by the body's position, and numbered within it.
        self._named_at, self._named, self._timers_set = 0, 0, 0
        #: The timer that resumes a body that is polling, and how often in a row that has happened.
        self._poll_timer: Timer | None = None
        self._polls = 0
        self._lingers_until = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._cancels = 0
        self._is_closing = self._is_closed = self._is_advance_due = self._has_raised = False
        #: Is created when the body's function has ended, and completed when the rest has.
        self._finished: asyncio.Future[None] | None = None
        self._engine_context = Context()
        self._advance_soon()

    # What the body asks

    async def submit(self, call: PendingCall) -> Any:
        """Returns a call's result once it is the call's turn."""
        if self._run.result is not None:
            call.work.close()
            raise Interrupt
        task: Any = asyncio.current_task()
        if task.get_coro() is call.awaitable:
            call.gathering = task.gathering
        call.awaitable = None
        call.future, call.context = self.create_future(), copy_context()
        call.context.run(current_body.set, None)
        call.turn, self._polls = self._turns.number, 0
        self._calls[call.id] = call
        self._runner.add(call)
        try:
            await call.future
        except asyncio.CancelledError:
            self._cancel(call)
            raise
        if (error := call.error) is None:
            value, call.value = call.value, None
            return value
        self._turns.note_failure(call, task)
        try:
            raise error
        finally:
            error = call.error = None

    def _cancel(self, call: PendingCall) -> None:
        self._calls.pop(call.id, None)
        self._dropped.append(call)
        if self._run.result is None and not call.is_barrier:
            # When the body has ended, the steps that it has begun may still save their checkpoints.
            # But a failure may have let a task go on, by freeing a semaphore. A retry would give
            # that task's new step id to another call, so nothing must be saved under it.
            follows_failure = self._has_raised and self._turns.is_after_failure(call)
            call.stop(abort=not self._is_closing or follows_failure)
            self._run.waiting.pop(call.paused_at, None)

    def time(self) -> float:
        """Returns the database's time. It stands still during a turn, and a replay repeats it."""
        if self._reading is None:
            run, name = self._run, self._next_name()
            self._reading = self._journal.read_clock(run.next_id, name, run.now())
            self._turns.note(f"clock {name}")
        return self._reading / 1000

    def name_timer(self, timer: Timer) -> None:
        self._timers_set += 1
        if self._timers_set > MAX_STEPS:
            raise LimitExceeded(
                f"{self._run.claim.name} has reached the limit of {MAX_STEPS:,} timers in one run. "
                "Call dbos.continue_as_new() now and then."
            )
        # A timer that was running when the workflow was retried or forked starts again from then.
        seconds = timer.seconds + max(self._journal.restarted_at / 1000 - self.time(), 0)
        timer.name, timer.turn = self._next_name(), self._turns.number
        timer.due = math.ceil(max(seconds, 0) * 1000) if seconds < 1e12 else math.inf

    def _next_name(self) -> str:
        if self._named_at != self._run.next_id:
            self._named_at, self._named = self._run.next_id, 0
        self._named += 1
        return f"{self._named_at}.{self._named}"

    def create_future(self) -> BodyFuture:
        if self._cancels > _POLITE_CANCELS:
            self._run.refuse_call_after_end()
        return super().create_future()

    def woken_from_outside(self) -> None:
        if not self._has_returned:
            self._refuse(f"was woken by {_NOT_DURABLE}")

    def _refuse(self, what: str) -> None:
        run, error = self._run, UsageError(f"The body of {self._run.claim.name} {what}")
        run.halt(run.check_unread_history(raised=error) or error_results.for_exception(run, error))

    def callback_failed(self, error: BaseException) -> None:
        if not isinstance(error, Interrupt):
            message = f"Exception in a callback of the workflow {self._run.id!r}"
            self.loop.call_exception_handler({"message": message, "exception": error})

    # What the engine asks

    @property
    def is_replaying(self) -> bool:
        return self._journal.goes_past(self._run.next_id)

    @property
    def active_calls(self) -> int:
        return len(self._runner.active)

    def paused(self, call: PendingCall, lingers_until: float) -> None:
        """Notes that a call has begun to wait."""
        self._runner.catching_up.discard(call)
        self._lingers_until = max(self._lingers_until, lingers_until)
        self._advance_soon()

    def wake(self) -> None:
        """Tells the scheduler that the run has ended. Any thread can call it."""
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._advance_soon, context=Context())

    async def finish(self, *, has_raised: bool) -> None:
        """Cancels the tasks that the body's function has left, and waits for them and all calls."""
        self._has_raised = has_raised
        finished = self._finished = asyncio.Future(loop=self.loop)
        while not finished.done():
            with suppress(asyncio.CancelledError):  # It was meant for the body.
                await asyncio.shield(finished)

    async def save_journal(self, result: RunResult) -> None:
        """Saves the end of the journal, if the workflow has ended and its history will be kept."""
        run, journal = self._run, self._journal
        if failed := failure_of(result):
            ending = self._turns.for_retry(run, failed, self._dropped)
            if journal.entries or len(ending) > 1:
                journal.end_with(ending)
        has_ended = failed is not None or isinstance(result, Succeeded)
        if has_ended and journal.saved < journal.changes and not run.host.dry:
            await self._runner.save()
        for call in self._dropped:
            call.error = None

    # Turns

    def _advance_soon(self) -> None:
        if not self._is_advance_due:
            self._is_advance_due = True
            self.loop.call_soon(self._advance, context=self._engine_context)

    def _advance(self) -> None:
        """Hands over every arrival that is ready, and then decides what to wait for."""
        run = self._run
        try:
            if self.is_turning:
                self._turn()
            while run.result is None and not self._has_returned:
                # Replaying a call can end the run.
                if (arrival := self._arrivals.take()) is None or run.result is not None:
                    break
                self._hand_over(arrival)
                self._turn()
        except Interrupt:
            pass
        except Exception as error:  # Otherwise the run would never end.
            self.callback_failed(error)
            run.halt(Released(causes.EngineError(), seconds=30))
        finally:
            self._is_advance_due = False
        if self._is_closed:
            return
        if self._alarm is not None:
            self._alarm.cancel()
        run.host.done_lingering(run.claim)
        if run.result is None and not self._has_returned:
            self._rest()
        if run.result is not None:
            self._unwind()
        if run.result is not None or self._has_returned:
            self._close_if_quiet()

    @property
    def _has_returned(self) -> bool:
        return self._finished is not None and not self.tasks and not self._body.generators

    def run_callbacks(self) -> bool:
        """Also closes the generators that the body has left, once its last task has ended."""
        is_quiet = super().run_callbacks()
        while self._is_closing and not self.tasks and self._body.generators:
            for generator, context in async_generators.take_unfinished(self._body):
                context.run(self.create_task, generator.aclose(), None, None)
            is_quiet = super().run_callbacks()
        return is_quiet

    def _turn(self) -> None:
        self.is_turning = True
        if self._poll_timer is not None:
            self._poll_timer.cancel()
        is_quiet = self.run_callbacks()
        if self._finished is not None and not self._is_closing:
            self._is_closing = True
            for task in sorted(self.tasks, key=hash):
                task.cancel()
            is_quiet = self.run_callbacks()
        if not is_quiet and self._run.result is None:
            # It is polling, as anyio does until a cancelled task ends. It goes on with the next
            # arrival, or after a pause that grows, in case it needs none.
            self._polls += 1
            pause = min(2 ** min(self._polls / 8, 30) / 1000, 3600) if self._calls else 0.001
            self._poll_timer = self.call_at(self.time() + pause, int, (), None)
        self.is_turning = False

    def _hand_over(self, arrival: Arrival) -> None:
        self.is_turning, self._reading = True, None
        self._lingers_until = 0
        if isinstance(arrival, Timer):
            self._turns.begin(f"timer {arrival.name}", arrival.turn, self._run.next_id)
            self.fire(arrival)
        else:
            self._turns.begin(f"call {arrival.id}", arrival.turn, self._run.next_id)
            del self._calls[arrival.id]
            if not arrival.future.done():
                arrival.future.set_result(None)

    # Waiting and ending

    def _rest(self) -> None:
        """Waits for the next arrival in memory, or suspends the workflow."""
        run, runner, timer = self._run, self._runner, self.next_timer()
        runner.grant_hold()
        if self.timers:
            runner.is_saved(self._journal.changes)  # Or a crash would restart the timers.
        seconds = math.inf if timer is None or run.host.dry else (timer.due - run.now()) / 1000
        if len(run.waiting) >= len(runner.active) and not runner.is_saving:
            if not self._calls and not self.timers:
                self._refuse(f"waits for {_NOT_DURABLE}")
                return
            conditions = [condition for condition, _ in run.waiting.values()]
            if self.timers:
                wake_at = None if timer is None else int(timer.due)
                conditions.append(WaitCondition(cause=causes.Timer(), wake_at=wake_at))
            self._lingers_until = self._lingers_until or suspending.linger_until(run)
            linger = suspending.seconds_to_linger(run, conditions, self._lingers_until)
            if linger is not None:
                seconds = min(seconds, linger)
            elif runner.is_saved(self._journal.changes):
                run.halt(Suspended(conditions))
                return
        # While calls hold an overdue timer back, it is they that report the next change. A
        # transaction that holds it back may have to start again, and reports nothing then.
        is_held_back = runner.catching_up or runner.holder or self._journal.ahead
        if seconds < math.inf and (seconds > 0 or not is_held_back or not runner.active):
            self._alarm = self.loop.call_later(max(seconds, 0.001), self._advance_soon)

    def _unwind(self) -> None:
        """Ends the body's tasks, because the run has ended."""
        self._runner.release_all()
        self.is_turning = True
        while self._calls:
            _, call = self._calls.popitem()
            self._dropped.append(call)
            if not call.future.done():
                call.future.set_exception(Interrupt())
                call.future.exception()
        self.run_callbacks()
        while not self._has_returned and self._cancels < _MAX_CANCELS:
            self._cancels += 1
            self._is_closing = self._finished is not None
            for task in [*self.tasks, *[self._body.main] * (self._finished is None)]:
                task.cancel()
            self.run_callbacks()
        self.is_turning = False
        forced_unwind.stop()

    def _close_if_quiet(self) -> None:
        run, runner = self._run, self._runner
        if run.result is None:
            runner.start_recorded()
            runner.start_new()
            runner.grant_hold()
        is_working = runner.active or runner.is_saving
        if self._finished is None or is_working or (runner.has_unstarted and run.result is None):
            return
        self._is_closed = True
        for call in self._dropped:
            call.work.close()
        self._finished.set_result(None)
