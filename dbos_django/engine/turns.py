"""Remembers what led to each turn of an async body, so that a retry knows what to do again.

A retry removes the failed calls from the history. What the body's other tasks did meanwhile is
kept, unless they did it because of the failure.
"""

import asyncio
from typing import Any, NamedTuple

from .failure_log import is_timeout
from .journal import Entry
from .pending_calls import PendingCall
from .run import WorkflowRun
from .run_results import Failed


class _Turn(NamedTuple):
    """One stretch of an async body's code, from an arrival until every task waits again."""

    #: The journal's key for the arrival that began the turn.
    arrival: str
    #: The turn in which that call was awaited, or that timer was set.
    parent: int
    #: The step id of the first call that the turn may have made.
    position: int


class _SeenFailure(NamedTuple):
    """A call's failure, with the turn and the task in which the body received it."""

    error: BaseException | None
    turn: int
    task: asyncio.Task[Any]

    @property
    def has_ended_its_task(self) -> bool:
        task = self.task
        return task.done() and not task.cancelled() and task.exception() is self.error


class Turns:
    """The turns of one run. Turn 0 is the start of the body."""

    def __init__(self) -> None:
        self.number = 0
        self._turns = [_Turn("", 0, 1)]
        self._readings: dict[int, str] = {}
        self._failures: list[_SeenFailure] = []

    def begin(self, arrival: str, parent: int, position: int) -> None:
        self.number += 1
        self._turns.append(_Turn(arrival, parent, position))

    def note(self, reading: str) -> None:
        """Notes the journal's key for this turn's reading of the clock."""
        self._readings[self.number] = reading

    def note_failure(self, call: PendingCall, task: asyncio.Task[Any]) -> None:
        self._failures.append(_SeenFailure(call.error, self.number, task))

    def is_after_failure(self, call: PendingCall) -> bool:
        """Returns whether a call was made in this turn, and a failure began the turn."""
        return bool(self._failures) and call.turn == self._failures[-1].turn == self.number

    def for_retry(
        self, run: WorkflowRun, failed: Failed, dropped: list[PendingCall]
    ) -> list[Entry]:
        """Adds to a failure's trace what only the scheduler knows, and returns journal entries.

        ``dropped`` are the calls whose results the body never got.
        """
        log, trace = run.failures, failed.trace
        roots = [f.turn for f in self._failures if log.position_of(f.error) in trace["steps"]]
        if trace["steps"]:
            roots = roots or [0]  # The call failed before the body had a scheduler.
        elif is_timeout(failed.error):
            roots = self._last_timer()
        if roots:
            since = self._turns[min(roots)].position
            # Other calls may have failed beside the one that ended the workflow, as in a gather.
            beside = [
                seen
                for seen in self._failures
                if seen.has_ended_its_task and self._turns[seen.turn].position >= since
            ]
            roots += [seen.turn for seen in beside]
            errors = [*(seen.error for seen in beside), *(call.error for call in dropped)]
            log.extend(trace, errors, cancelled_since=since)
        affected, keys = set(roots), [self._turns[root].arrival for root in roots]
        for number, turn in enumerate(self._turns):
            if number and turn.parent in affected:
                affected.add(number)
                keys += [turn.arrival] * turn.arrival.startswith("timer")
        keys += [key for number, key in self._readings.items() if number in affected]
        exact = self._followed_failure(run, failed, dropped)
        self._failures.clear()
        return [*exact, Entry(run.next_id, "failure", trace["steps"], keys)]

    def _followed_failure(
        self, run: WorkflowRun, failed: Failed, dropped: list[PendingCall]
    ) -> list[Entry]:
        """Returns an entry if calls that a retry keeps were made because of the failure.

        A task that fails frees its semaphore, for example, and so another begins. After a retry the
        tasks may make their calls in another order, and none must get the result of another.
        """
        trace = failed.trace
        gone = {*trace["reactions"], *(call.id for call in dropped if not call.is_started)}
        starts = [*(turn.position for turn in self._turns), run.next_id]
        for seen in self._failures:
            made = range(starts[seen.turn], starts[seen.turn + 1])
            if run.failures.position_of(seen.error) in trace["steps"] and set(made) - gone:
                return [Entry(made.start, "exact", run.next_id)]
        return []

    def _last_timer(self) -> list[int]:
        """Returns the nearest turn that a timer began, among those that led to this one."""
        number = self.number
        while number and not self._turns[number].arrival.startswith("timer"):
            number = self._turns[number].parent
        return [number] if number else []
