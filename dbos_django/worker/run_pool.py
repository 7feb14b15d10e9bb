"""Runs the workflows that an executor has claimed, each on a thread or on the event loop."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from .. import causes
from ..conf import config
from ..db.ownership import BatchWriter, Write
from ..engine import abandoned, definitions, releases
from ..engine.attempts import Attempt
from ..engine.claim import Claim, Claimant
from ..engine.definitions import StepDefinition, WorkflowDefinition
from ..engine.durable_call import drive
from ..engine.histories import History
from ..engine.host import RunHost
from ..engine.run import WorkflowRun
from ..engine.run_results import Released, RunResult, Suspended
from ..engine.runner import execute
from ..inspection.workers import serves_queue
from . import leases, saving
from .board import Board, ExecutorState
from .byte_budget import ByteBudget
from .capacity import Capacity, Places
from .checkpoint_writer import CheckpointWriter
from .child_places import ChildPlaces, Place
from .crash_limit import check_other_solos, check_recovery_limit
from .governor import Governor
from .loop_thread import LoopThread
from .options import WorkerOptions
from .outcome_writer import OutcomeWriter
from .reporter import Reporter
from .service import logger
from .stream_writer import StreamWriter
from .thread_pool import ThreadPool

T = TypeVar("T")

#: A claimed workflow that has not started by then is released, for an executor that has room.
_UNSTARTED_SECONDS = 0.2
#: Nothing more is claimed while this many results and reports are waiting to go out.
_MAX_UNWRITTEN = 5000
#: A body's call that waits longer than this for a row gives up its thread, and comes back later.
_BODY_LOCK_MS = 250
#: For this long after releasing a workflow for a solo executor, it leaves crashed ones alone.
_SOLO_HEAD_START_SECONDS = 2


class RunPool(RunHost):
    """The host of an executor's runs."""

    abandons_attempts = batches_writes = True
    _was_signalled = False

    def __init__(
        self, claimant: Claimant, options: WorkerOptions, board: Board, state: ExecutorState
    ) -> None:
        self.id, self.code, self.process = claimant.id, claimant.code, claimant.process
        self.lease_until, self.tracker = 0, options.tracker
        #: By workflow id and owner token, because a resumed workflow may be here twice.
        self.runs: dict[tuple[str, str], WorkflowRun] = {}
        #: The attempts that were abandoned and still run, and since when.
        self.abandoned: dict[Attempt, float] = {}
        self.checkpoints = CheckpointWriter()
        self.streams = StreamWriter()
        self.outcomes = OutcomeWriter(lambda: self.is_busy)
        self.reporter = Reporter()
        self.loop = LoopThread()
        self.budget = ByteBudget()
        self.children = ChildPlaces(self)
        self.threads = ThreadPool("workflow", 0)
        self.threads.after_job = self._thread_freed
        self.governor = Governor(self.threads, self.checkpoints, options.max_memory)
        #: The poller sets these. One says that there is room, the other that there may be work.
        self.on_room: Callable[[], None] = lambda: None
        self.on_change: Callable[[bool], None] = lambda urgent: None
        #: Until then, workflows that have crashed are left to a solo executor.
        self.avoids_crashed_until = 0.0
        self._options, self._board, self._state = options, board, state
        self._places = Places(self.threads)
        self._unstarted: dict[WorkflowRun, float] = {}
        self._lingering: set[Claim] = set()
        #: The threads of sync bodies that are in an async step.
        self._waiting_for_loop: set[int] = set()
        self._limited: set[WorkflowRun] = set()
        self._stopped: deque[str] = deque()
        self._accepted = 0

    @property
    def stopping(self) -> bool:
        """It reads the board itself, so that no claim or step can start once a stop is reported."""
        return self._was_signalled or self._state.must_retire or self._board.is_stopping

    @stopping.setter
    def stopping(self, value: bool) -> None:
        self._was_signalled = value

    # What the poller asks

    @property
    def claimant(self) -> Claimant:
        avoids = time.monotonic() < self.avoids_crashed_until
        crashed = True if self._state.is_solo else False if avoids else None
        return Claimant(self.id, self.code, self.process, crashed)

    def capacity(self, async_streak: int) -> Capacity | None:
        places = self._places
        running = self.threads.load + len(places.async_runs)
        if self.stopping or len(self.runs) + self.reporter.backlog > _MAX_UNWRITTEN + running:
            return None
        capacity = places.capacity(loop_is_blocked=self.loop_is_blocked, async_streak=async_streak)
        if capacity is not None and self._state.is_solo:
            return None if self.runs or self.abandoned else capacity._replace(room=1)
        return capacity

    def share_async_cap(self) -> None:
        """Only the poller calls this, so that the share cannot shrink during a claim."""
        if (cap := self._options.async_concurrency) is not None:
            in_use = len(self._places.async_runs)
            limit = self._board.reserve(self._state, "async_places", cap=cap, in_use=in_use)
            self._places.async_limit = limit

    @property
    def is_busy(self) -> bool:
        """Some workflow is running, and not just lingering in a wait."""
        running = self.threads.load + len(self._places.async_runs)
        # A parent that has been handed its child's result is about to go on.
        return running + len(self.children.unsaved) > len(self._lingering)

    def running_on(self, queue: str) -> int:
        return sum(run.claim.queue == queue for run in self.runs.copy().values())

    def accept(
        self, claims: list[Claim], histories: Mapping[str, History], *, limited: bool
    ) -> None:
        """Starts claimed workflows. ``limited`` says that their queue has limits."""
        ready = []
        self._accepted += len(claims)
        now = time.monotonic()
        self._state.running = len(self.runs) + len(claims)  # Before one of them can hold the GIL.
        for claim in claims:
            run = WorkflowRun(
                self, claim, definitions.workflows[claim.name], histories.get(claim.id)
            )
            if claim.crashes:
                run.result = check_recovery_limit(run, is_alone=self._state.is_solo)
                if run.result is None and self._state.is_solo:
                    run.result = check_other_solos(run, self._state, self._board.slots)
            self.runs[claim.id, claim.owner] = run
            if limited:
                self._limited.add(run)
            if run.result is not None:
                if isinstance(run.result, Released) and not self._state.is_solo:
                    self.avoids_crashed_until = now + _SOLO_HEAD_START_SECONDS
                    self._state.suspects += 1
                self._conclude(run, run.result)
                continue
            if run.definition.is_async:
                self._places.async_runs.add(run)
            if self.budget.applies_to(run):
                self.budget.add(run)
            else:
                ready.append(run)
        self._start(ready + self.budget.take_ready())

    def start_large(self) -> None:
        """Starts the runs with large values for which there is memory now."""
        for run in self.budget.take_ended(is_stopping=self.stopping):
            self._places.async_runs.discard(run)
            self._conclude(run, Released(unclaim=run.claim.fresh))
        self._start(self.budget.take_ready())

    def _start(self, runs: list[WorkflowRun]) -> None:
        coroutines, now = [], time.monotonic()
        for run in runs:
            if run.definition.is_async:
                coroutines.append(self._run_on_loop(run))
            else:
                self._unstarted[run] = now
                self.threads.put(partial(self._run_on_thread, run))
        if coroutines:
            self.loop.spawn(coroutines)

    @property
    def has_unstarted(self) -> bool:
        return bool(self._unstarted) or self.budget.has_waiting

    def release_unstarted(self) -> None:
        stale = time.monotonic() - (0 if self.stopping else _UNSTARTED_SECONDS)
        for run, accepted_at in self._unstarted.copy().items():
            if accepted_at > stale:
                break
            # A thread of the pool may want the run too. Whichever pops it has it.
            if self._unstarted.pop(run, None) is not None:
                self._conclude(run, Released(unclaim=run.claim.fresh))

    def release_orphan(self, id: str, owner: str) -> None:
        row = releases.release_row() | {"id": id, "owner": owner}
        self.outcomes.submit((releases.write_releases, _ignore), row, None)

    def take_stopped(self) -> list[str]:
        """Returns the workflows that were lost, and whose runs have ended since the last call."""
        return [self._stopped.popleft() for _ in range(len(self._stopped))]

    def give_up(self, *, release: bool) -> None:
        """Aborts every run. With ``release``, it does not wait for their steps to return."""
        for run in self.runs.copy().values():
            if not run.is_saving_result:
                run.lose()
                if release:
                    self.release_orphan(run.id, run.claim.owner)

    # A run's life

    def _run_on_thread(self, run: WorkflowRun) -> int:
        if self._unstarted.pop(run, None) is not None:
            drive(self._run(run))
            self._places.finishes.append(time.monotonic())
        return run.next_id - 1

    async def _run_on_loop(self, run: WorkflowRun) -> None:
        await self._run(run)
        self._places.async_runs.discard(run)
        self.on_room()
        if not self.is_busy:
            self.outcomes.hurry()

    async def _run(self, run: WorkflowRun) -> None:
        try:
            if self.tracker is None:
                result = await execute(run)
            else:
                with self.tracker.watching(run):
                    result = await execute(run)
        except BaseException:
            logger.exception("The engine failed while it ran %r, and will try again", run.id)
            result = Released(causes.EngineError(), seconds=30)
        self._conclude(run, result)

    def _thread_freed(self, step_seconds: float) -> None:
        self.governor.job_finished(step_seconds)
        if self._places.thread_room():
            self.on_room()
        if not self.is_busy:
            self.outcomes.hurry()

    def _conclude(self, run: WorkflowRun, result: RunResult) -> None:
        with run.lock:
            if run.is_saving_result:  # It was stuck, and has been released already.
                return
            run.is_saving_result = True
        if not self.children.hand_over(run, result):
            self.save_result(run, result)

    def save_result(self, run: WorkflowRun, result: RunResult) -> None:
        writer, row = saving.as_write(run, result)
        self.outcomes.submit((writer, self._concluded), row, (run, result))
        if run in self._limited and not self._unstarted:
            self.outcomes.hurry()  # Its place under the limit is free only once this is written.

    def _concluded(self, answers: list[tuple[tuple[WorkflowRun, RunResult], bool]]) -> None:
        changed = freed = False
        for (run, result), written in answers:
            self.reporter.add(partial(saving.announce_and_let_go, run, result, was_saved=written))
            if not written:
                self._stopped.append(run.id)
            del self.runs[run.id, run.claim.owner]
            # A suspension or a release may have set a timer.
            changed |= not written or isinstance(result, Suspended | Released)
            freed |= run in self._limited or self._state.is_solo
            self._limited.discard(run)
        if changed or freed:
            self.on_change(freed)

    # What a run asks

    def save(self, writer: BatchWriter, row: Write) -> bool:
        self.governor.progressed_at = time.monotonic()
        # Alone, it has nobody to share a commit with, and is spared the change of thread.
        return self.checkpoints.save(writer, row, alone=self.threads.load <= 2)

    def asave(self, writer: BatchWriter, row: Write) -> asyncio.Future[bool]:
        return self.checkpoints.asave(writer, row)

    def save_soon(self, writer: BatchWriter, row: Write, then: Callable[[], None]) -> None:
        self.streams.save_soon(writer, row, then)

    def in_thread(self, fn: Callable[[], T]) -> Future[T]:
        future = self.threads.submit(fn)
        self._places.steps_on_threads.add(future)
        future.add_done_callback(self._places.steps_on_threads.discard)
        return future

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        thread = threading.get_ident()
        self._waiting_for_loop.add(thread)
        try:
            return self.loop.run(coroutine)
        finally:
            self._waiting_for_loop.discard(thread)

    def report(self, report: Callable[[], None]) -> None:
        self.reporter.add(report)

    def may_linger(self, claim: Claim) -> bool:
        """Most places stay free for work, so that waits can never fill the pool."""
        is_async = definitions.workflows[claim.name].is_async
        places = self._places.async_limit if is_async else self.governor.working_limit
        crowded = len(self._lingering) >= places // 4 or self._unstarted
        if self.stopping or (crowded and claim not in self._lingering):
            return False
        self._lingering.add(claim)
        if not is_async:
            self.governor.waiting.add(claim)
            self.governor.apply()
        if not self.is_busy:
            # The pauses that fill batches would now only delay what it waits for.
            self.on_room()
            self.outcomes.hurry()
        return True

    def done_lingering(self, claim: Claim) -> None:
        self._lingering.discard(claim)
        self.governor.waiting.discard(claim)

    @contextmanager
    def step_waits(self) -> Iterator[None]:
        thread = threading.get_ident()
        self.governor.waiting.add(thread)
        try:
            yield
        finally:
            self.governor.waiting.discard(thread)

    def transaction_settings(self, *, in_step: bool) -> dict[str, str]:
        # A takeover finds a frozen worker's transactions by the tag, and ends them. That lets a
        # step think between its queries for far longer than a lease.
        lease = max(config().lease_ms, 5000)
        return {
            "application_name": leases.transaction_tag(self.id),
            "lock_timeout": str(lease if in_step else _BODY_LOCK_MS),
            "idle_in_transaction_session_timeout": str(lease * (10 if in_step else 1)),
        }

    # Local children

    def place_for_child(
        self, parent: WorkflowRun, definition: WorkflowDefinition, queue: str
    ) -> Place | None:
        if self._state.is_solo or not serves_queue(self._options.queues, queue):
            return None
        claiming = len(self.children.claiming)
        if definition.is_async:
            # Under a cap, only the poller may add runs. See ``share_async_cap``.
            room = self._places.async_limit - len(self._places.async_runs) - claiming
            has_room = room > 0 and self._options.async_concurrency is None
        else:
            # A sync parent is about to wait, and then no longer counts against the pool's size.
            room = self.threads.size - self.threads.load - claiming
            has_room = room >= parent.definition.is_async and not self.governor.is_at_ceiling
        return Place(self.children, definition) if has_room and not self.loop_is_blocked else None

    def start_child(self, claim: Claim, definition: WorkflowDefinition) -> None:
        run = self.runs[claim.id, claim.owner] = WorkflowRun(self, claim, definition)
        self._accepted += 1
        if definition.is_async:
            self._places.async_runs.add(run)
            self.loop.spawn([self._run_on_loop(run)])
        else:
            self.threads.put(partial(self._run_child_on_thread, run))

    def _run_child_on_thread(self, run: WorkflowRun) -> int:
        drive(self._run(run))
        return run.next_id - 1

    def forget_saved(self, run: WorkflowRun, result: RunResult) -> None:
        self._concluded([((run, result), True)])

    # Steps that do not stop

    @property
    def loop_is_blocked(self) -> bool:
        return self.loop.blocked_seconds > 0.3

    @property
    def solitude(self) -> int | None:
        return self._accepted if len(self.runs) == 1 and not self.abandoned else None

    def isolates(self, step: StepDefinition) -> bool:
        # A workflow may be here because its step kept the GIL past its timeout.
        return step.isolate or self._state.is_solo

    def write_off(self, attempt: Attempt) -> None:
        self.abandoned[attempt] = time.monotonic()
        self.threads.write_off(attempt.thread)
        text = "The step %s of %r has not stopped at its timeout. The workflow goes on without it."
        self.reporter.add(partial(logger.warning, text, attempt.name, attempt.run.id))

    def release_stuck(self, run: WorkflowRun) -> None:
        run.lose()
        if run.definition.is_async:
            self._places.async_runs.discard(run)
        else:
            self.threads.write_off(run.thread)
        self._conclude(run, Released())
        self.outcomes.hurry()

    def release_runs_on_loop(self) -> None:
        """Releases the workflows that need an event loop which is blocked for good."""
        for run in self.runs.copy().values():
            with run.lock:
                # A step on a thread must not go on beside its own repetition.
                is_working = any(isinstance(a, Attempt) and a.is_on_thread for a in run.attempts)
            needs_loop = run.definition.is_async or run.thread in self._waiting_for_loop
            if needs_loop and not is_working and not run.is_saving_result:
                self.release_stuck(run)

    def attempt_returned(self, attempt: Attempt, record: Write) -> None:
        self.outcomes.submit((abandoned.forget, _ignore), record, None)
        del self.abandoned[attempt]


def _ignore(answers: object) -> None:
    pass
