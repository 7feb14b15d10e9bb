"""Does the work of an async body's calls on the real event loop, and saves its journal."""

import asyncio
import heapq
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from . import journal as journals
from .journal import Journal
from .pending_calls import PendingCall
from .run import WorkflowRun


class CallRunner:
    """Starts an async body's calls when the journal allows that, and collects their results.

    ``on_change`` is called whenever the scheduler may have something new to do.
    """

    def __init__(self, run: WorkflowRun, journal: Journal, on_change: Callable[[], None]) -> None:
        self._run, self._journal, self._on_change = run, journal, on_change
        self._loop = asyncio.get_running_loop()
        #: The calls whose work has started and not ended, with the task that does it.
        self.active: dict[PendingCall, asyncio.Task[None] | None] = {}
        #: The calls that are finding out what happened while the workflow was not running.
        self.catching_up: set[PendingCall] = set()
        #: The call that has the run to itself. Until it lets go, the body gets no other result.
        self.holder: PendingCall | None = None
        self.is_saving = False
        self._recorded: deque[PendingCall] = deque()
        self._new: deque[PendingCall] = deque()
        self._finished: list[tuple[int, int, PendingCall]] = []
        self._wanting_hold: deque[tuple[PendingCall, asyncio.Future[None]]] = deque()
        self._last_row = max(run.history.journal_rows, default=0)
        self._saving: asyncio.Task[None] | None = None

    def add(self, call: PendingCall) -> None:
        """Queues a call that the body has awaited."""
        call.needs_saved = self._journal.changes
        call.is_recorded = call.id in self._run.history.steps
        queue = self._recorded if call.is_recorded else self._new
        place = len(queue)
        if call.is_barrier:  # The body may have awaited a later call first.
            place = next((at for at, other in enumerate(queue) if other.id > call.id), place)
        queue.insert(place, call)

    @property
    def has_unstarted(self) -> bool:
        return bool(self._new)

    @property
    def is_committing(self) -> bool:
        """Whether a ``@transaction`` step has got too far to be aborted."""
        return any(call.attempt and call.attempt.is_committing for call in self.active)

    def start_recorded(self) -> None:
        while self._recorded:
            self.start(self._recorded.popleft())

    def start_new(self) -> None:
        while self._new and self.start(self._new[0]):
            self._new.popleft()

    def start(self, call: PendingCall) -> bool:
        """Starts a call's work, unless that has been done. Returns False if it has to wait."""
        history = self._run.history
        if call.is_started or call.is_cancelled:
            return True
        is_recorded = call.is_recorded
        if not is_recorded:
            if self.holder is not None and (self.holder.is_barrier or call.is_barrier):
                return False
            if not self.is_saved(call.needs_saved):
                return False
            if call.is_barrier:
                self.holder = call
        call.is_started, self.active[call] = True, None
        earlier = history.unfinished.get(call.id)
        if is_recorded or (earlier is not None and earlier.number == 0):
            self.catching_up.add(call)
        work = self._perform(call)
        if is_recorded:
            # A replayed call nearly always ends without waiting, and then needs no task.
            try:
                work = _continued(work, call.context.run(work.send, None))
            except StopIteration:
                return True
        self.active[call] = asyncio.Task(work, loop=self._loop, context=call.context)
        return True

    def start_beside(self, call: PendingCall, on_done: Callable[[], None]) -> None:
        """Starts a step for another call, which will take its result."""
        call.is_started = True
        self.active[call] = asyncio.Task(self._perform(call, on_done), loop=self._loop)

    async def _perform(self, call: PendingCall, on_done: Callable[[], None] | None = None) -> None:
        try:
            call.value = await call.work
        except BaseException as error:
            call.error = error
        call.is_done, call.attempt = True, None
        del self.active[call]
        if call.has_message:
            call.ready_at = -1
        elif call.ready_at is None:
            call.ready_at = 0 if call in self.catching_up else self._run.now()
        self.catching_up.discard(call)
        if self.holder is call:
            self.holder = None
        heapq.heappush(self._finished, (call.ready_at, call.id, call))
        if on_done is not None:
            on_done()
        self._on_change()

    def forget_finished(self) -> None:
        self._finished.clear()

    def first_finished(self, wanted: dict[int, PendingCall]) -> PendingCall | None:
        """Returns the call, of those that are wanted, whose result was ready first."""
        heap = self._finished
        while heap and heap[0][1] not in wanted:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    # Taking a message

    async def hold(self, call: PendingCall) -> None:
        """Waits until the call has the run to itself, and the journal is saved.

        A call that takes a message then cannot be cancelled before the body has that message. After
        a crash, the replay reaches the same point and hands the message over first.
        """
        if self._run.host.dry or self._run.result is not None:
            return
        granted = self._loop.create_future()
        self._wanting_hold.append((call, granted))
        self._on_change()
        await granted

    def grant_hold(self) -> None:
        if self._wanting_hold and self.holder in (None, self._wanting_hold[0][0]):
            self.holder = self._wanting_hold[0][0]
            if self.is_saved(self._journal.changes):
                self._wanting_hold.popleft()[1].set_result(None)

    def release(self, call: PendingCall) -> None:
        if self.holder is call:
            self.holder = None
            self._on_change()

    def release_all(self) -> None:
        """Lets the calls that wait for a hold find out that the run has ended."""
        while self._wanting_hold:
            self._wanting_hold.popleft()[1].set_result(None)

    # The journal

    def is_saved(self, changes: int) -> bool:
        """Returns whether this many changes are committed, and if not, begins to save them."""
        if self._journal.saved >= changes or self._run.host.dry:
            return True
        if not self.is_saving:
            self.is_saving = True
            self._saving = asyncio.Task(self._save_and_report(), loop=self._loop)
        return False

    async def _save_and_report(self) -> None:
        try:
            await self.save()
        finally:
            self.is_saving = False
            self._on_change()

    async def save(self) -> None:
        run, journal = self._run, self._journal
        changes = journal.changes
        row = journals.as_write(journal.take_unsaved(), self._last_row)
        if await run.host.asave(journals.write_journals, run.with_owner(row)):
            journal.saved, self._last_row = changes, row["last"]
        else:
            run.lose()


async def _continued(work: Coroutine[Any, Any, None], waited: Any) -> None:
    """Finishes a coroutine that has already yielded ``waited``."""
    await _resume(work, waited)


@types.coroutine
def _resume(work: Coroutine[Any, Any, None], waited: Any) -> Generator[Any, Any, None]:
    while True:
        try:
            try:
                yield waited
            except BaseException as error:
                waited = work.throw(error)
            else:
                waited = work.send(None)
        except StopIteration:
            return
