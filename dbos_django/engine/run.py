"""Holds the state of a run, which is one pass of a worker over a workflow, from claim to result."""

import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from .. import causes
from ..db.ownership import LatestCheckpoints, Write
from ..db.wake_events import WakeEvent
from ..status import StepName
from . import definitions, forced_unwind
from .claim import Claim
from .definitions import WorkflowDefinition
from .failure_log import FailureLog
from .fingerprints import SwapDetector
from .histories import History
from .host import RunHost
from .outcomes import Outcome, Outcomes
from .pending_calls import AsyncBody, Scheduler
from .run_results import Blocked, Interrupt, Released, RunResult, Stopped, WaitCondition

#: The limit on the length of a history. All of it is replayed each time that the workflow is woken.
MAX_STEPS = 250_000


class Abortable(Protocol):
    """A running step, which can be asked to stop."""

    def abort(self) -> None: ...


class Caller(NamedTuple):
    """This is the workflow that has called a step on a queue, and the step id of that call."""

    id: str
    name: str
    step_id: int


class WorkflowRun:
    """The state of one run: how far the body has got, what it waits for, and how it has ended.

    ``runner.execute`` runs it. A method that ends the run returns an ``Interrupt``, which the
    caller raises to unwind the body.
    """

    #: The step id that the next durable call will get.
    next_id = 1
    #: The highest step id that an earlier run reached.
    furthest_recorded = 0
    _journal_reaches = 0
    #: If the history is large, this completes the outcomes that a call has taken from it.
    fill_outcomes: Callable[[Any, Outcomes], Awaitable[None]] | None = None
    #: Once this is set, the run has ended, whatever the body does afterwards.
    result: RunResult | None = None
    #: How many durable calls the body has tried to make since the run ended.
    calls_after_end = 0
    #: True if this run no longer owns the workflow.
    lost = False
    #: True while the body is running, and false while context hooks are set up and torn down.
    in_body = False
    #: True once the result is being saved.
    is_saving_result = False
    #: True if this is the workflow's last allowed recovery, which runs apart from other crashed
    #: ones.
    on_trial = False
    #: True if the body has registered a compensation during this run.
    compensates = False
    #: True once it has read a reference to a model instance. Until then, the arguments of its steps
    #: are not searched for any.
    has_references = False
    #: The reference that is the workflow's first argument, which is ``self`` in a method.
    instance: Any = None
    #: Set if this is the job of a queued step. The step's code sees its caller, not the job.
    acts_for: Caller | None = None
    #: The id of the thread that runs the body.
    thread = 0
    #: The calls in progress, if the workflow is async.
    concurrent: AsyncBody | None = None
    _failures: FailureLog | None = None
    _swaps: SwapDetector | None = None
    #: The step ids at which changed arguments mean another call. See ``turns``.
    exact_steps: Sequence[range] = ()
    #: A function to call once the result has been saved.
    after_saving: Callable[[], None] | None = None
    #: What the error tracker knows of this run. It is kept here, and not in a weak dictionary,
    #: because it may hold an exception whose frames hold the run.
    tracker_scope: Any = None
    #: A ``UsageError`` that could not be raised in the body itself. It fails the workflow when the
    #: body returns.
    deferred_error: Exception | None = None

    def __init__(
        self,
        host: RunHost,
        claim: Claim,
        definition: WorkflowDefinition,
        history: History | None = None,
    ) -> None:
        self.host = host
        self.claim = claim
        self.id = claim.id
        self.definition = definition
        self.use_history(history or History())
        #: Protects ``attempts``, and is held while one of them is aborted.
        self.lock = threading.RLock()
        self.attempts: set[Abortable] = set()
        #: The calls that are waiting, by step id.
        self.waiting: dict[int, tuple[WaitCondition, WakeEvent]] = {}
        #: For each topic, the step ids of the calls that are receiving from it, as an ordered set.
        self.receivers: dict[str, dict[int, None]] = {}
        self.latest_checkpoints = LatestCheckpoints()
        #: The step ids of the errors that this run has replayed from the history.
        self.replayed_failures: set[int] = set()
        self._skew = claim.now - time.monotonic() * 1000

    def use_history(self, history: History) -> None:
        if history.superseded:
            history.superseded = dict(sorted(history.superseded.items()))
        if self.claim.has_history:
            self.furthest_recorded = max([0, *history.steps, *history.unfinished])
            if rows := history.journal_rows:
                self._journal_reaches = rows[max(rows)][-1][0]
        self.history = history

    def now(self) -> int:
        """Returns the database's time, estimated from the time of the claim. It is never ahead."""
        return int(time.monotonic() * 1000 + self._skew)

    @property
    def replaying(self) -> bool:
        """Whether an earlier run has already got past the code that is running now."""
        if self.next_id <= self.furthest_recorded:
            return True
        if (scheduler := self.scheduler) is not None:
            return scheduler.is_replaying
        return self.next_id <= self._journal_reaches

    @property
    def scheduler(self) -> Scheduler | None:
        """The scheduler of an async body that has used tasks or timers."""
        return None if (body := self.concurrent) is None else body.scheduler

    @property
    def failures(self) -> FailureLog:
        if self._failures is None:
            self._failures = FailureLog()
        return self._failures

    def forget_failures(self) -> None:
        """Drops the exceptions, whose tracebacks would keep this run and its frames in memory."""
        self._failures = None

    @property
    def has_compensations(self) -> bool:
        """Whether any compensation is registered, even one that this replay has not reached."""
        history = self.history
        names = [*(name for name, _ in history.steps.values()), *history.superseded.values()]
        return self.compensates or StepName.COMPENSATE in names

    @property
    def outages_without_progress(self) -> int:
        """How many runs in a row an outage has ended since the workflow's last checkpoint."""
        return self.claim.outages if self.latest_checkpoints.first is None else 0

    def with_owner(self, row: Write) -> Write:
        """Adds the values that the ownership check needs to a write, and returns it."""
        row["id"], row["owner"] = self.id, self.claim.owner
        row.setdefault("after", self.latest_checkpoints)
        return row

    def halt(self, result: RunResult) -> Interrupt:
        """Ends the run, unless it has already ended. The caller raises what this returns."""
        if self.result is None:
            self.result = result
            self.wake_waits()
        return Interrupt()

    def lose(self) -> Interrupt:
        """Ends the run and aborts its steps, after a cancel, a deletion or a takeover.

        Any thread can call it.
        """
        with self.lock:
            self.lost = True
            for attempt in self.attempts:
                attempt.abort()
        return self.halt(Released())

    def wake_waits(self) -> None:
        for _, wake_event in list(self.waiting.values()):
            wake_event.set()
        if (scheduler := self.scheduler) is not None:
            scheduler.wake()

    def refuse_call_after_end(self) -> NoReturn:
        """Raises ``Interrupt`` in a body that goes on although its run has ended."""
        self.calls_after_end += 1
        if self.calls_after_end > forced_unwind.MAX_CALLS_AFTER_END:
            forced_unwind.start(self.calls_after_end)
        raise Interrupt

    def may_work(self) -> bool:
        """Returns whether new work may start now, and raises ``Interrupt`` if it never will.

        It returns False in a dry run, and while the worker's lease is overdue for renewal.
        """
        host, deadline = self.host, self.claim.deadline
        if self.result is not None:
            raise Interrupt
        if host.stopping:
            raise self.halt(Released())
        if deadline is not None and self.now() >= deadline:
            raise self.halt(Stopped("deadline"))
        return time.monotonic() < host.lease_until and not host.dry

    def recorded(self, position: int, name: str, fingerprint: int | None) -> Outcome | None:
        """Takes the checkpoint at a step id out of the history, and returns its outcome.

        It returns None if there is none, and ends the run if a different call recorded it.
        """
        found = self.history.steps.pop(position, None)
        if found is None:
            # A call that has started children or assigned a form gets the result of that, so it is
            # compared too.
            begun = self.history.unfinished.get(position)
            before = begun.fingerprint if begun and begun.name == name else None
            if fingerprint not in (None, before) and (self._swaps or before is not None):
                self._check_for_swap(position, name, before, fingerprint or 0)
            return None
        if found[0] != name:
            # The names may differ if both are names of one child workflow, which has an alias.
            renamed = definitions.workflows.get(name)
            if renamed is None or definitions.workflows.get(found[0]) is not renamed:
                raise self.halt(self.divergence(position, found[0], name))
        before = self.history.fingerprints.get(position)
        if before != fingerprint and before is not None and fingerprint is not None:
            if any(position in steps for steps in self.exact_steps):
                raise self.halt(self.divergence(position, name, f"{name} with other arguments"))
            self._check_for_swap(position, name, before, fingerprint)
        if found[1].error is not None:
            self.replayed_failures.add(position)
        return found[1]

    def _check_for_swap(self, position: int, name: str, before: int | None, now: int) -> None:
        self._swaps = self._swaps or SwapDetector()
        if swap := self._swaps.note(position, name, before, now):
            raise self.halt(Blocked(causes.CallMoved(min(swap), name, *swap)))

    def divergence(self, position: int, recorded: str, now: str) -> Blocked | Released:
        """Returns the result for code that does something other than what the history records."""
        cause = causes.Diverged(position, recorded, now)
        # A patch marker that this code does not expect was written by newer code. Release the
        # workflow, so that a worker with that code can continue it.
        return Released(cause) if recorded.startswith(StepName.PATCH) else Blocked(cause)

    def check_unread_history(
        self, position: int = 0, raised: BaseException | None = None
    ) -> RunResult | None:
        """Returns a divergence if the body has ended at a point that an earlier run got past."""
        position = position or self.next_id
        if position > self.furthest_recorded:
            return None
        names = {at: name for at, (name, _) in self.history.steps.items() if at >= position}
        if raised is None:
            now = "the workflow returns"
        else:
            # A deploy may remove an unfinished wait or step, so returning before one is allowed.
            # Raising before one points to a bug, so here they count too.
            names = {
                at: a.name for at, a in self.history.unfinished.items() if at >= position
            } | names
            now = f"the workflow raises {type(raised).__name__}"
        return self.divergence(min(names), names[min(names)], now) if names else None
