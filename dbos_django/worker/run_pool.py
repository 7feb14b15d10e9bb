"""The workflows that a worker is running, and its room for more."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .. import causes
from ..conf import config
from ..db.ownership import BatchWriter, Write
from ..engine import definitions, releases
from ..engine.checkpoints import History
from ..engine.claim import Claim
from ..engine.code_digest import code_digest
from ..engine.durable_call import drive
from ..engine.host import RunHost
from ..engine.run import WorkflowRun
from ..engine.run_results import Released, RunResult, Suspended
from ..engine.runner import execute
from . import leases, saving
from .checkpoint_writer import CheckpointWriter
from .crash_limit import check_recovery_limit
from .outcome_writer import OutcomeWriter, Reporter
from .pools import LoopThread, Pool
from .service import logger

T = TypeVar("T")

#: A worker claims ahead only as much as it will start within this time, at its recent pace.
_AHEAD_SECONDS = 0.03
_MAX_AHEAD = 256
#: What has still not started by then goes back, for a worker that has room.
_UNSTARTED_SECONDS = 0.2
_MAX_UNWRITTEN = 5000
#: A body's call that waits longer than this for a row gives up its thread, and comes back later.
_BODY_LOCK_MS = 250


class Capacity(NamedTuple):
    """How many workflows the worker can take, and of which names."""

    room: int
    names: list[str]
    #: For each kind that the names cover, whether it is async.
    kinds: tuple[bool, ...]
    #: The names are all that the worker knows.
    is_whole: bool


class RunPool(RunHost):
    def __init__(self, id: str, concurrency: int, async_concurrency: int) -> None:
        self.id, self.code = id, code_digest()
        self.lease_until = 0
        #: By workflow id and token: a resumed workflow may be here twice.
        self.runs: dict[tuple[str, str], WorkflowRun] = {}
        self.checkpoints = CheckpointWriter()
        self.outbox = OutcomeWriter(lambda: self.is_busy)
        self.reporter = Reporter()
        #: The dispatcher's: there is room for more; something else may be claimable, urgently.
        self.on_room: Callable[[], None] = lambda: None
        self.on_change: Callable[[bool], None] = lambda urgent: None
        #: Until then, a workflow that crashed may come back for its turn.
        self.passed_on_until = 0.0
        self._pool = Pool("workflow", concurrency)
        self._pool.after_job = self._thread_freed  # type: ignore[method-assign]
        self.loop = LoopThread()
        self._async_concurrency = async_concurrency
        self._async_runs: set[WorkflowRun] = set()
        self._borrowed: set[Future[Any]] = set()
        self._unstarted: dict[WorkflowRun, float] = {}
        self._lingering: set[Claim] = set()
        self._limited: set[WorkflowRun] = set()
        self._stopped: deque[str] = deque()
        self._finishes: deque[float] = deque(maxlen=_MAX_AHEAD)
        self._ahead = 0
        self._offered_whole_at = 0.0
        self._names: dict[tuple[bool, ...], list[str]] = {}
        self._names_known = 0

    # What the dispatcher asks.

    def offer(self) -> Capacity | None:
        now = time.monotonic()
        if (
            self.stopping
            or len(self.runs) + self.reporter.backlog > _MAX_UNWRITTEN + self._capacity
        ):
            return None
        self._ahead = sum(at > now - _AHEAD_SECONDS for at in self._finishes.copy())
        rooms = {False: self._thread_room(), True: self._loop_room()}
        kinds = tuple(kind for kind in rooms if self._names_of((kind,)))
        open_kinds = tuple(kind for kind in kinds if rooms[kind])
        if is_whole := open_kinds == kinds:
            self._offered_whole_at = now
        elif not open_kinds or now < self._offered_whole_at + 0.05:
            # A claim for one kind alone has to read past the other's whole backlog.
            return None
        room = min(rooms[kind] for kind in open_kinds)
        return Capacity(room, self._names_of(open_kinds), open_kinds, is_whole)

    @property
    def is_busy(self) -> bool:
        """Some workflow is running, and not just lingering in a wait."""
        return self._pool.load + len(self._async_runs) > len(self._lingering)

    @property
    def _capacity(self) -> int:
        return self._pool.size + self._async_concurrency

    def _thread_room(self) -> int:
        """Nothing until a batch that is worth a claim fits."""
        room = self._pool.size + self._ahead - self._pool.load
        return room if room > self._ahead // 2 else 0

    def _loop_room(self) -> int:
        """None while async workflows' sync steps crowd the threads, or they would have them all."""
        pool = self._pool
        if pool.load >= pool.size and len(self._borrowed) * 2 >= pool.size:
            return 0
        return max(self._async_concurrency - len(self._async_runs), 0)

    def _names_of(self, kinds: tuple[bool, ...]) -> list[str]:
        if self._names_known != len(definitions.workflows):
            self._names, self._names_known = {}, len(definitions.workflows)
        if kinds not in self._names:
            known = definitions.workflows.copy().items()
            self._names[kinds] = [name for name, known in known if known.is_async in kinds]
        return self._names[kinds]

    def running_on(self, queue: str) -> int:
        return sum(run.claim.queue == queue for run in self.runs.copy().values())

    def accept(
        self, claims: list[Claim], histories: Mapping[str, History], *, limited: bool
    ) -> None:
        coroutines = []
        now = time.monotonic()
        for claim in claims:
            run = WorkflowRun(
                self, claim, definitions.workflows[claim.name], histories.get(claim.id)
            )
            if claim.crashes:
                run.result = check_recovery_limit(run, self.runs.copy().values())
            self.runs[claim.id, claim.owner] = run
            if limited:
                self._limited.add(run)
            if run.result is not None:
                self.passed_on_until = now + 0.5
                self._conclude(run, run.result)
            elif run.definition.is_async:
                self._async_runs.add(run)
                coroutines.append(self._run_on_loop(run))
            else:
                self._unstarted[run] = now
                self._pool.put(partial(self._run_on_thread, run))
        if coroutines:
            self.loop.spawn(coroutines)

    @property
    def has_unstarted(self) -> bool:
        return bool(self._unstarted)

    def hand_back_unstarted(self) -> None:
        stale = time.monotonic() - (0 if self.stopping else _UNSTARTED_SECONDS)
        for run, accepted_at in self._unstarted.copy().items():
            if accepted_at > stale:
                break
            # Whoever pops a run, this or a pool thread, has it.
            if self._unstarted.pop(run, None) is not None:
                self._conclude(run, Released(unclaim=run.claim.fresh))

    def release_orphan(self, id: str, owner: str) -> None:
        row = releases.release_row() | {"id": id, "owner": owner}
        self.outbox.submit((releases.write_releases, _ignore), row, None)

    def take_stopped(self) -> list[str]:
        """The workflows whose executions have wound down since they lost them."""
        return [self._stopped.popleft() for _ in range(len(self._stopped))]

    def give_up(self, *, hand_back: bool) -> None:
        """Aborts every run. With ``hand_back``, it does not wait for their steps to return."""
        for run in self.runs.copy().values():
            if not run.is_saving_result:
                run.lose()
                if hand_back:
                    self.release_orphan(run.id, run.claim.owner)

    # A run's life.

    def _run_on_thread(self, run: WorkflowRun) -> None:
        if self._unstarted.pop(run, None) is not None:
            drive(self._run(run))
            self._finishes.append(time.monotonic())

    async def _run_on_loop(self, run: WorkflowRun) -> None:
        await self._run(run)
        self._async_runs.discard(run)
        self.on_room()
        if not self.is_busy:
            self.outbox.hurry()

    async def _run(self, run: WorkflowRun) -> None:
        try:
            result = await execute(run)
        except BaseException:
            logger.exception("The engine failed while it ran %r, and will try again", run.id)
            result = Released(causes.EngineError(), seconds=30)
        self._conclude(run, result)

    def _thread_freed(self) -> None:
        if self._thread_room():
            self.on_room()
        if not self.is_busy:
            self.outbox.hurry()

    def _conclude(self, run: WorkflowRun, result: RunResult) -> None:
        run.is_saving_result = True
        writer, row = saving.as_write(run, result)
        self.outbox.submit((writer, self._concluded), row, (run, result))
        if run in self._limited and not self._unstarted:
            self.outbox.hurry()  # Its place under the limit is free only once this is written.

    def _concluded(self, settled: list[tuple[tuple[WorkflowRun, RunResult], bool]]) -> None:
        changed = freed = False
        for (run, result), written in settled:
            claim = run.claim
            del self.runs[claim.id, claim.owner]
            if not written:
                self._stopped.append(run.id)
            else:
                self.reporter.add(partial(saving.announce, run, result))
            changed |= not written or isinstance(
                result, Suspended | Released
            )  # It may set a timer.
            freed |= run in self._limited
            self._limited.discard(run)
        if changed or freed:
            self.on_change(freed)

    # What a run asks.

    def save(self, writer: BatchWriter, row: Write) -> bool:
        # Alone, it has nobody to share a commit with, and spares itself the change of thread.
        return self.checkpoints.save(writer, row, alone=self._pool.load <= 2)

    def asave(self, writer: BatchWriter, row: Write) -> asyncio.Future[bool]:
        return self.checkpoints.asave(writer, row)

    def in_thread(self, fn: Callable[[], T]) -> Future[T]:
        future = self._pool.submit(fn)
        self._borrowed.add(future)
        future.add_done_callback(self._borrowed.discard)
        return future

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.loop.run(coroutine)

    def report(self, report: Callable[[], None]) -> None:
        self.reporter.add(report)

    def may_linger(self, claim: Claim) -> bool:
        """Most places stay free for work, so waits can never fill the pool."""
        is_async = definitions.workflows[claim.name].is_async
        places = self._async_concurrency if is_async else self._pool.size
        crowded = len(self._lingering) >= places // 4 or self._unstarted
        if self.stopping or (crowded and claim not in self._lingering):
            return False
        self._lingering.add(claim)
        if not self.is_busy:
            # The pauses that fill batches would now only delay what it waits for.
            self.on_room()
            self.outbox.hurry()
        return True

    def done_lingering(self, claim: Claim) -> None:
        self._lingering.discard(claim)

    def transaction_settings(self, *, in_step: bool) -> dict[str, str]:
        # A takeover finds a frozen worker's transactions by the tag, and ends them. That lets a
        # step think between its queries for far longer than a lease.
        lease = max(config().lease_ms, 5000)
        return {
            "application_name": leases.transaction_tag(self.id),
            "lock_timeout": str(lease if in_step else _BODY_LOCK_MS),
            "idle_in_transaction_session_timeout": str(lease * (10 if in_step else 1)),
        }


def _ignore(settled: object) -> None:
    pass
