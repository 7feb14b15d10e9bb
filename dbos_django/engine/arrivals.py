"""Chooses what an async body gets next: the result of one of its calls, or one of its timers.

While the journal has entries left, they decide. After that, whatever has been ready for longest
comes next, and gets an entry.
"""

from typing import TypeAlias

from . import suspending
from .body_loop import BodyLoop, Timer
from .call_runner import CallRunner
from .journal import Entry, Journal
from .pending_calls import PendingCall
from .run import WorkflowRun

Arrival: TypeAlias = PendingCall | Timer


def open_journal(run: WorkflowRun) -> Journal:
    """Returns a run's journal, adjusted if the workflow has been started again by hand."""
    recorded = run.history.journal
    run.exact_steps = [range(e.position, e.subject) for e in recorded if e.kind == "exact"]
    if run.host.dry or not recorded:
        return Journal(recorded)
    errors = {id for id, (_, outcome) in run.history.steps.items() if outcome.error is not None}
    journal = Journal.after_retry(recorded, errors | run.replayed_failures)
    if journal.is_retried or run.claim.fresh:
        journal.restart(run.now())
    return journal


class Arrivals:
    """The things that one body is waiting for. It starts each call's work when that is needed."""

    def __init__(self, run: WorkflowRun, loop: BodyLoop, journal: Journal, runner: CallRunner):
        self._run, self._loop, self._journal, self._runner = run, loop, journal, runner
        #: The calls that the body is awaiting, by step id.
        self.calls: dict[int, PendingCall] = {}

    def take(self) -> Arrival | None:
        """Returns the next arrival, or None if there is none yet. The body must then get it."""
        if len(self.calls) == 1 and not self._loop.timers:
            return self._take_only_call()
        if (recorded := self._next_recorded()) is None:
            return self._take_new()
        if isinstance(recorded, PendingCall) and not recorded.is_done:
            return None
        self._journal.follow()
        return recorded

    def _take_only_call(self) -> PendingCall | None:
        """There is no choice, so this needs no entry."""
        journal, runner = self._journal, self._runner
        (call,) = self.calls.values()
        runner.start_recorded()
        runner.start_new()
        if not call.is_done or runner.holder is not None:
            return None
        runner.forget_finished()
        if journal.ahead and journal.ahead[0].subject == call.id:
            journal.follow()
        return call

    def _next_recorded(self) -> Arrival | None:
        """Returns the arrival that the journal has next, if the body has reached that point."""
        run, journal, timers = self._run, self._journal, self._loop.timers
        while journal.ahead:
            position, kind, subject, _ = journal.ahead[0]
            # The calls that a retry has superseded had been made by then.
            while run.next_id < position and run.next_id in run.history.superseded:
                run.next_id += 1
            is_reached = position <= run.next_id
            if is_reached and kind == "timer" and subject in timers:
                return timers[subject]
            if is_reached and kind == "call" and (call := self.calls.get(subject)) is not None:
                self._runner.start(call)
                # If its checkpoint is gone, it may have to wait for what the other calls will do.
                if call.is_done or not suspending.is_in_long_wait(run, call):
                    return call
            elif (call := self._once_alone()) is not None:
                journal.insert(Entry(run.next_id, "call", call.id))
                return call
            elif not is_reached:
                break
            journal.skip()
        return None

    def _once_alone(self) -> PendingCall | None:
        """Returns a recorded call that has no entry, because nothing else was pending back then.

        Something is now, after a retry or a deploy.
        """
        runner = self._runner
        for call in self.calls.values():
            if call.is_recorded and not self._journal.expects(call.id):
                runner.start(call)
                if call.is_done or call in runner.catching_up:
                    return call
        return None

    def _take_new(self) -> Arrival | None:
        run, journal, runner = self._run, self._journal, self._runner
        runner.start_recorded()
        call = runner.first_finished(self.calls)
        timer = self._timer_before(call)
        # What is left of the journal may yet cancel the new calls, so they start only if need be.
        if not (journal.ahead and (timer or call)):
            runner.start_new()
        has_message = call is not None and call.has_message
        if (runner.catching_up or runner.holder is not None) and not has_message:
            return None
        if timer is not None:
            run.may_work()  # A body that has only timers must also notice a shutdown.
            journal.add(Entry(run.next_id, "timer", timer.name))
        elif call is not None:
            journal.add(Entry(run.next_id, "call", call.id))
        return timer or call

    def _timer_before(self, call: PendingCall | None) -> Timer | None:
        """Returns the timer that must fire now, ahead of this finished call."""
        run, runner, timer = self._run, self._runner, self._loop.next_timer()
        if timer is None:
            return None
        # A history that goes on has got past the timer, if nothing else could have continued it.
        goes_on = run.next_id <= run.furthest_recorded
        if run.host.dry or (goes_on and not self.calls):
            return timer if goes_on and call is None else None
        if timer.due > run.now():
            return None
        # A timeout should not cancel a step that has taken effect.
        if call is not None and (call.is_step or (call.ready_at or 0) <= timer.due):
            return None
        return None if runner.is_committing else timer
