"""The durable calls that an async workflow has in flight together."""

import asyncio
import heapq
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import UsageError

if TYPE_CHECKING:
    from .call import Call

T = TypeVar("T")


def timing_error(what: str) -> str:
    return (
        f"{what} in a workflow's body depends on timing, so a replay could go another way. Race "
        "with dbos.select() or dbos.aselect(), await single durable calls together with "
        "asyncio.gather(), and run longer branches as child workflows."
    )


class BodyTask(asyncio.Task[Any]):
    """A task that a workflow's body made. How it is awaited shows in the callbacks that it gets."""

    #: Stands for the ``asyncio.gather`` that it is part of.
    gathering: object = None

    def __init__(self, overlap: "Overlap", coro: Any, **options: Any) -> None:
        super().__init__(coro, **options)
        overlap.tasks.add(self)
        super().add_done_callback(overlap.forget)

    def add_done_callback(self, fn: Callable[..., object], /, **options: Any) -> None:
        if (getattr(fn, "__module__", None) or "").startswith("asyncio."):
            caller = fn.__qualname__.partition(".")[0]
            if caller == "gather":
                self.gathering = fn
            elif caller != "shield":
                self.cancel()
                raise UsageError(timing_error("asyncio.wait(), as_completed() or TaskGroup"))
        super().add_done_callback(fn, **options)


class Overlap:
    def __init__(self) -> None:
        self.main: Any = asyncio.current_task()
        self.tasks: set[asyncio.Task[Any]] = set()
        #: Calls that have their ids and have not been awaited yet.
        self.unstarted: dict[int, Call] = {}
        self.active: dict[int, Call] = {}
        #: The body has returned, so what still waits is dropped.
        self.closing = False
        self._main_is_calling = False
        self._gathered: list[int] = []
        self._held: dict[int, asyncio.Future[None]] = {}

    def forget(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs each Interrupt as never retrieved.

    def track(self, call: "Call", work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        self.unstarted[call.id] = call
        tracked = self._tracked(call, work)
        call.coroutines = (tracked, work)
        return tracked

    def drop(self, call: "Call") -> None:
        """Gives up a call that has not started."""
        del self.unstarted[call.id]
        for coroutine in call.coroutines:
            coroutine.close()

    async def _tracked(self, call: "Call", work: Coroutine[Any, Any, T]) -> T:
        self.active[call.id] = self.unstarted.pop(call.id)
        call.coroutines = ()
        task: Any = asyncio.current_task()
        if direct := task is self.main:
            was_calling, self._main_is_calling = self._main_is_calling, True
        elif gathering := getattr(task, "gathering", None):
            call.gathering = gathering
            heapq.heappush(self._gathered, call.id)
        try:
            return await work
        except Exception:
            if call.gathering is not None:
                await self._wait_for_earlier_calls(call)
            raise
        finally:
            del self.active[call.id]
            if direct:
                self._main_is_calling = was_calling
            if self.active or self._gathered:
                self._pass_on()

    async def _wait_for_earlier_calls(self, call: "Call") -> None:
        """gather() raises whichever failure comes first, so failures come in the order written."""
        await asyncio.sleep(0)  # Its siblings start.
        turn = self._held[call.id] = asyncio.get_running_loop().create_future()
        self._pass_on()
        try:
            await turn
        finally:
            del self._held[call.id]

    def _pass_on(self) -> None:
        while self._gathered and self._gathered[0] not in self.active:
            heapq.heappop(self._gathered)
        if self._gathered and (turn := self._held.get(self._gathered[0])) and not turn.done():
            turn.set_result(None)
        if self.active:
            next(iter(self.active.values())).body.reconsider_parking()

    def all_wait(self, waits: int) -> bool:
        return waits + len(self._held) >= len(self.active)

    def body_is_stuck(self) -> bool:
        """Whether the body can go on only when a durable call returns."""
        awaited = self.main._fut_waiter
        joins_tasks = isinstance(awaited, BodyTask) or hasattr(awaited, "_children")
        return self._main_is_calling or (joins_tasks and not awaited.done())

    async def wind_down(self, wake_waits: Callable[[], None]) -> "Call | None":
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
