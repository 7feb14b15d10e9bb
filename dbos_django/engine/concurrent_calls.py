"""The durable calls that an async workflow has in flight together."""

import asyncio
import heapq
from collections.abc import Callable, Coroutine, Sized
from contextlib import suppress
from typing import Any, TypeVar

from ..errors import UsageError

T = TypeVar("T")

_SETTLING_TURNS = 12


def timing_error(what: str) -> str:
    return (
        f"{what} in a workflow's body depends on timing, so a replay could go another way. Race "
        "with dbos.select() or dbos.aselect(), await single durable calls together with "
        "asyncio.gather(), and run longer branches as child workflows."
    )


def is_gathered(future: asyncio.Future[Any], callback: Callable[..., object]) -> bool:
    """Whether a callback that a future has got is a gather's. Refuses the rest of asyncio's."""
    if not (getattr(callback, "__module__", None) or "").startswith("asyncio."):
        return False
    if not callback.__qualname__.startswith("gather."):
        future.cancel()
        raise UsageError(timing_error("asyncio.wait(), as_completed(), shield() or TaskGroup"))
    return True


class TrackedCall:
    """What ``ConcurrentCalls`` knows of a durable call."""

    what: str
    id = 0
    #: Its coroutines, until they are started.
    coroutines: tuple[Coroutine[Any, Any, Any], ...] = ()
    #: The ``asyncio.gather`` that awaits it.
    gathering: object = None
    #: Shared by calls that are awaited together, whose failures a retry takes back together.
    group: object = None
    is_step = False


class BodyTask(asyncio.Task[Any]):
    """A task that a workflow's body made. How it is awaited shows in the callbacks that it gets."""

    #: Stands for the ``asyncio.gather`` that it is part of.
    gathering: object = None
    #: Shared by gathers that were written together, as nested ones are.
    round = 0
    has_begun_call = False

    def __init__(self, concurrent: "ConcurrentCalls", coro: Any, **options: Any) -> None:
        super().__init__(coro, **options)
        self._concurrent = concurrent
        concurrent.tasks.add(self)
        super().add_done_callback(concurrent.forget)

    def add_done_callback(self, fn: Callable[..., object], /, **options: Any) -> None:
        # Even if it is refused: a TaskGroup that never hears of its task's end waits for ever.
        super().add_done_callback(fn, **options)
        if is_gathered(self, fn):
            if self.has_begun_call:
                raise UsageError(timing_error("Gathering a task that is already running"))
            self.gathering, self.round = fn, self._concurrent.calls_begun


class ConcurrentCalls:
    def __init__(self, on_change: Callable[[], None]) -> None:
        """``on_change`` is called when a call stops running, since the rest may all be waiting."""
        self._on_change = on_change
        self.main: Any = asyncio.current_task()
        self.tasks: set[asyncio.Task[Any]] = set()
        #: Calls that have their ids and have not been awaited yet.
        self.unstarted: dict[int, TrackedCall] = {}
        self.active: dict[int, TrackedCall] = {}
        #: The body has returned, so what still waits is dropped.
        self.closing = False
        self.calls_begun = 0
        self._main_is_calling = False
        #: For each round of gathers, a heap of its calls' ids.
        self._gathered: dict[int, list[int]] = {}
        self._held: dict[int, asyncio.Future[None]] = {}

    def forget(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs each Interrupt as never retrieved.

    def track(self, call: TrackedCall, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        self.unstarted[call.id] = call
        tracked = self._tracked(call, work)
        call.coroutines = (tracked, work)
        return tracked

    def drop(self, call: TrackedCall) -> None:
        """Gives up a call that has not started."""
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
        """gather() raises whichever failure comes first, so failures come in the order written."""
        await asyncio.sleep(0)  # Its siblings start.
        turn = self._held[call.id] = asyncio.get_running_loop().create_future()
        self._release_first(round)
        self._on_change()
        try:
            await turn
        finally:
            del self._held[call.id]

    def _release_first(self, round: int) -> None:
        ids = self._gathered[round]
        while ids and ids[0] not in self.active:
            heapq.heappop(ids)
        if not ids:
            del self._gathered[round]
        elif (turn := self._held.get(ids[0])) and not turn.done():
            turn.set_result(None)

    def all_wait(self, waits: int) -> bool:
        return waits + len(self._held) >= len(self.active)

    async def is_stuck(self, waits: Sized) -> bool:
        """Whether the body can go on only when one of these waits ends.

        A result takes a turn of the loop to pass through each gather on its way to the body, and
        meanwhile the body looks stuck. So it has to look so for several turns.
        """
        begun = self.calls_begun
        for _ in range(_SETTLING_TURNS):
            await asyncio.sleep(0)
            awaited = self.main._fut_waiter
            joins_tasks = isinstance(awaited, BodyTask) or hasattr(awaited, "_children")
            in_calls = self._main_is_calling or (joins_tasks and not awaited.done())
            if not (in_calls and self.all_wait(len(waits)) and self.calls_begun == begun):
                return False
        return True

    async def wind_down(self, wake_waits: Callable[[], None]) -> TrackedCall | None:
        """Lets running steps reach their checkpoints. Returns a call that was never awaited."""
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
