"""One execution of one workflow: from a claim to the write that lets go of it."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from .. import causes
from ..db.ownership import LatestCheckpoints, Write
from ..db.wake_events import WakeEvent
from ..status import StepName
from . import definitions
from .checkpoints import History
from .claim import Claim
from .concurrent_calls import ConcurrentCalls
from .definitions import WorkflowDefinition
from .failure_log import FailureLog
from .fingerprints import SwapDetector
from .host import RunHost
from .outcomes import Outcome
from .run_results import Blocked, Interrupt, Released, RunResult, Stopped, WaitCondition

#: A longer history makes every wake-up slow.
MAX_STEPS = 250_000


class Abortable(Protocol):
    """A step that is running."""

    def abort(self) -> None: ...


class WorkflowRun:
    #: The id that the next durable call gets.
    next_id = 1
    #: Once this is set the execution is over, whatever the body goes on to do.
    result: RunResult | None = None
    #: How many durable calls the body has made since.
    calls_after_end = 0
    #: The workflow is somebody else's now, or nobody's.
    lost = False
    #: The body's own code is running, as opposed to the engine's or a context hook's.
    in_body = False
    #: The last write is on its way.
    is_saving_result = False
    #: This is the last recovery that the workflow is allowed.
    on_trial = False
    #: The body has registered a compensation.
    compensates = False
    #: The thread of the body.
    thread = 0
    #: Set for an async workflow.
    concurrent: ConcurrentCalls | None = None
    _failures: FailureLog | None = None
    _swaps: SwapDetector | None = None
    #: Called once the result has been saved.
    after_saving: Callable[[], None] | None = None
    #: A refusal that the body could not have seen.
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
        self.history = history = history or History()
        #: The furthest position that an earlier execution reached.
        self.furthest_recorded = (
            max([0, *history.steps, *history.unfinished]) if claim.has_history else 0
        )
        #: Guards the attempts that are running, and their aborts.
        self.lock = threading.RLock()
        self.attempts: set[Abortable] = set()
        #: The calls that are waiting, by id.
        self.waiting: dict[int, tuple[WaitCondition, WakeEvent]] = {}
        #: For each topic, the calls that are receiving on it.
        self.receivers: dict[str, dict[int, None]] = {}
        self.latest_checkpoints = LatestCheckpoints()
        #: The positions of the errors that it has read from the history.
        self.replayed_failures: set[int] = set()
        self._skew = claim.now - time.monotonic() * 1000

    def now(self) -> int:
        """The database's clock, as carried forward from the claim. It never runs ahead."""
        return int(time.monotonic() * 1000 + self._skew)

    @property
    def replaying(self) -> bool:
        """An earlier execution got past the code that is running."""
        return self.next_id <= self.furthest_recorded

    @property
    def failures(self) -> FailureLog:
        if self._failures is None:
            self._failures = FailureLog()
        return self._failures

    def forget_failures(self) -> None:
        """Their tracebacks refer to this run, and would keep it and their frames in memory."""
        self._failures = None

    @property
    def has_compensations(self) -> bool:
        """Also those that the body has not got to on this replay."""
        history = self.history
        names = [*(name for name, _ in history.steps.values()), *history.superseded.values()]
        return self.compensates or StepName.COMPENSATE in names

    @property
    def outages_without_progress(self) -> int:
        """How many runs in a row an outage has ended since the workflow's last checkpoint."""
        return self.claim.outages if self.latest_checkpoints.first is None else 0

    def with_owner(self, row: Write) -> Write:
        row["id"], row["owner"] = self.id, self.claim.owner
        row.setdefault("after", self.latest_checkpoints)
        return row

    def halt(self, result: RunResult) -> Interrupt:
        """Ends the execution, unless it has ended. The caller raises what this returns."""
        if self.result is None:
            self.result = result
            self.wake_waits()
        return Interrupt()

    def lose(self) -> Interrupt:
        """The workflow was cancelled, deleted or taken over. Callable from any thread."""
        with self.lock:
            self.lost = True
            for attempt in self.attempts:
                attempt.abort()
        return self.halt(Released())

    def wake_waits(self) -> None:
        for _, wake_event in list(self.waiting.values()):
            wake_event.set()

    def may_work(self) -> bool:
        """Whether something new may start now. Raises if nothing ever will."""
        host, deadline = self.host, self.claim.deadline
        if self.result is not None:
            raise Interrupt
        if host.stopping:
            raise self.halt(Released())
        if deadline is not None and self.now() >= deadline:
            raise self.halt(Stopped("deadline"))
        return time.monotonic() < host.lease_until and not host.dry

    def reconsider_suspending(self) -> None:
        """A call has finished. If only waits are left, one of them must notice."""
        if self.waiting and self.concurrent and self.concurrent.all_wait(len(self.waiting)):
            next(iter(self.waiting.values()))[1].set()

    def recorded(self, position: int, name: str, fingerprint: int | None) -> Outcome | None:
        """The checkpoint at a position, which must be of the call that the code has there now."""
        found = self.history.steps.pop(position, None)
        if found is None:
            if self._swaps is not None and fingerprint is not None:
                self._check_for_swap(position, name, None, fingerprint)
            return None
        if found[0] != name:
            renamed = definitions.workflows.get(name)
            if renamed is None or definitions.workflows.get(found[0]) is not renamed:
                raise self.halt(self.divergence(position, found[0], name))
        before = self.history.fingerprints.get(position)
        if before != fingerprint and before is not None and fingerprint is not None:
            self._check_for_swap(position, name, before, fingerprint)
        if found[1].error is not None:
            self.replayed_failures.add(position)
        return found[1]

    def _check_for_swap(self, position: int, name: str, before: int | None, now: int) -> None:
        self._swaps = self._swaps or SwapDetector()
        if swap := self._swaps.note(position, name, before, now):
            raise self.halt(Blocked(causes.CallMoved(min(swap), name, *swap)))

    def divergence(self, position: int, recorded: str, now: str) -> Blocked | Released:
        cause = causes.Diverged(position, recorded, now)
        # Newer code wrote a patch's marker, and a worker that has that code can go on with it.
        return Released(cause) if recorded.startswith(StepName.PATCH) else Blocked(cause)

    def check_unread_history(
        self, position: int = 0, raised: BaseException | None = None
    ) -> RunResult | None:
        """Code that ends where an earlier execution went on does not fit the history either."""
        position = position or self.next_id
        if position > self.furthest_recorded:
            return None
        names = {at: name for at, (name, _) in self.history.steps.items() if at >= position}
        if raised is None:
            now = "the workflow returns"
        else:
            # A deploy may drop a wait or a failing step. A bug on the way to one is no such choice.
            names = {
                at: a.name for at, a in self.history.unfinished.items() if at >= position
            } | names
            now = f"the workflow raises {type(raised).__name__}"
        return self.divergence(min(names), names[min(names)], now) if names else None
