"""Keeps track of the durable calls that an async workflow has in progress at the same time.

This serves two purposes. The workflow may be suspended only when all of its calls are waiting. And
a replay must take the same path as the first run, however long each call took, so failures are
raised in a fixed order, and the parts of asyncio that depend on timing are refused.
"""

import asyncio
import heapq
from collections.abc import Callable, Coroutine, Sized
from contextlib import suppress
from typing import Any, TypeVar

from ..errors import UsageError

T = TypeVar("T")

#: For how many turns of the event loop a body must look stuck. See ``is_stuck``.
_TURNS_UNTIL_STUCK = 12


def timing_error(what: str) -> str:
    """Returns the message that refuses something because its result depends on timing."""
    return (
        f"{what} in a workflow's body depends on timing, so a replay could go another way. Race "
        "with dbos.select() or dbos.aselect(), await single durable calls together with "
        "asyncio.gather(), and run longer branches as child workflows."
    )


def is_gathered(future: asyncio.Future[Any], callback: Callable[..., object]) -> bool:
    """Returns whether a callback that was added to a future comes from ``asyncio.gather``.

    If it comes from another part of asyncio, this cancels the future and raises ``UsageError``.
    """
    if not (getattr(callback, "__module__", None) or "").startswith("asyncio."):
        return False
    if not callback.__qualname__.startswith("gather."):
        future.cancel()
        raise UsageError(timing_error("asyncio.wait(), as_completed(), shield() or TaskGroup"))
    return True


class TrackedCall:
    """The part of a ``DurableCall`` that ``ConcurrentCalls`` uses."""

    #: The name of the call, for messages.
    what: str
    id = 0
    #: Its coroutines, kept until they start so that they can be closed if they never do.
    coroutines: tuple[Coroutine[Any, Any, Any], ...] = ()
    #: An object that identifies the ``asyncio.gather`` that awaits the call, if any does.
    gathering: object = None
    #: Calls that are awaited together have the same group. A retry reruns all failures in a group.
    group: object = None
    is_step = False


class BodyTask(asyncio.Task[Any]):
    """An asyncio task that was created in a workflow's body, usually by ``asyncio.gather``.

    It finds out how it is being awaited by looking at the callbacks that are added to it.
    """

    #: An object that identifies the ``asyncio.gather`` that the task is part of.
    gathering: object = None
    #: Gathers with no call starting between them, such as nested ones, have the same round.
    round = 0
    has_begun_call = False

    def __init__(self, concurrent: "ConcurrentCalls", coro: Any, **options: Any) -> None:
        super().__init__(coro, **options)
        self._concurrent = concurrent
        concurrent.tasks.add(self)
        super().add_done_callback(concurrent.forget)

    def add_done_callback(self, fn: Callable[..., object], /, **options: Any) -> None:
        # Add the callback even if we then refuse it. A TaskGroup that is never told of its task's
        # end would wait for ever.
        super().add_done_callback(fn, **options)
        if is_gathered(self, fn):
            if self.has_begun_call:
                raise UsageError(timing_error("Gathering a task that is already running"))
            self.gathering, self.round = fn, self._concurrent.calls_begun


class ConcurrentCalls:
    """The tasks and the unfinished durable calls of one run of an async workflow."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """``on_change`` is called when a call stops running, since all others may be waiting."""
        self._on_change = on_change
        #: The task that runs the body itself.
        self.main: Any = asyncio.current_task()
        self.tasks: set[asyncio.Task[Any]] = set()
        #: The calls that have a step id and have not been awaited yet, and then those that are
        #: running.
        self.unstarted: dict[int, TrackedCall] = {}
        self.active: dict[int, TrackedCall] = {}
        #: True once the body has returned. Calls that are still waiting are then cancelled.
        self.closing = False
        self.calls_begun = 0
        self._main_is_calling = False
        #: For each round of gathers, a heap of the step ids of its calls.
        self._gathered: dict[int, list[int]] = {}
        #: The failed calls that are waiting for earlier calls before they raise, by step id.
        self._held: dict[int, asyncio.Future[None]] = {}

    def forget(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs each Interrupt as never retrieved.

    def track(self, call: TrackedCall, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Returns a coroutine that runs ``work``, and records when the call starts and ends."""
        self.unstarted[call.id] = call
        tracked = self._tracked(call, work)
        call.coroutines = (tracked, work)
        return tracked

    def drop(self, call: TrackedCall) -> None:
        """Discards a call that has not started."""
        del self.unstarted[call.id]
        for coroutine in call.coroutines:
            coroutine.close()

    async def _tracked(self, call: TrackedCall, work: Coroutine[Any, Any, T]) -> T:
        self.active[call.id] = self.unstarted.pop(call.id)
        call.coroutines = ()
        self.calls_begun += 1
        task: Any = asyncio.current_task()
        if direct := task is self.main:
            was_calling, self._main_is_calling = self._main_is_calling, True
        elif isinstance(task, BodyTask):
            task.has_begun_call, call.gathering = True, task.gathering
            if call.gathering is not None:
                call.group = ("gather", task.round)
                heapq.heappush(self._gathered.setdefault(task.round, []), call.id)
        try:
            return await work
        except Exception:
            if call.gathering is not None:
                await self._wait_for_earlier_calls(call, task.round)
            raise
        finally:
            del self.active[call.id]
            if direct:
                self._main_is_calling = was_calling
            elif call.gathering is not None:
                self._release_first(task.round)
            if self.active:
                self._on_change()

    async def _wait_for_earlier_calls(self, call: TrackedCall, round: int) -> None:
        """Holds back a failure until the calls that were written before it have finished.

        ``gather()`` raises whichever failure reaches it first. This makes that the same one on
        every replay.
        """
        # Let the other calls of the gather start.
        await asyncio.sleep(0)
        turn = self._held[call.id] = asyncio.get_running_loop().create_future()
        self._release_first(round)
        self._on_change()
        try:
            await turn
        finally:
            del self._held[call.id]

    def _release_first(self, round: int) -> None:
        """Lets the round's earliest unfinished call raise its failure, if it is holding one."""
        ids = self._gathered[round]
        while ids and ids[0] not in self.active:
            heapq.heappop(ids)
        if not ids:
            del self._gathered[round]
        elif (turn := self._held.get(ids[0])) and not turn.done():
            turn.set_result(None)

    def all_wait(self, waits: int) -> bool:
        """Returns whether no call is doing any work, given how many are in a wait."""
        return waits + len(self._held) >= len(self.active)

    async def is_stuck(self, waits: Sized) -> bool:
        """Returns whether the body can continue only when one of these waits ends.

        A result needs one turn of the event loop to pass through each gather on its way to the
        body, and in the meantime the body looks stuck. So it must look stuck for several turns in a
        row.
        """
        begun = self.calls_begun
        for _ in range(_TURNS_UNTIL_STUCK):
            await asyncio.sleep(0)
            awaited = self.main._fut_waiter
            joins_tasks = isinstance(awaited, BodyTask) or hasattr(awaited, "_children")
            in_calls = self._main_is_calling or (joins_tasks and not awaited.done())
            if not (in_calls and self.all_wait(len(waits)) and self.calls_begun == begun):
                return False
        return True

    async def wind_down(self, wake_waits: Callable[[], None]) -> TrackedCall | None:
        """Cleans up after the body has ended, and returns a call that it never awaited, if any.

        Running steps are allowed to reach their checkpoints. Waits and other tasks are cancelled.
        """
        if self.tasks:
            await asyncio.sleep(0)
            self.closing = True
            wake_waits()
            for task in list(self.tasks):
                if getattr(task.get_coro(), "cr_code", None) is not self._tracked.__code__:
                    task.cancel()
            for task in list(self.tasks):
                with suppress(BaseException):
                    await task
        forgotten = list(self.unstarted.values())
        for call in forgotten:
            self.drop(call)
        return forgotten[0] if forgotten else None
