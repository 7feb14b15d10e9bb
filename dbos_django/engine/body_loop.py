"""Runs the callbacks and keeps the tasks and timers of one async body.

The process has one real event loop. It passes everything that a body asks of it to that run's
``BodyLoop`` (see ``event_loop``). A body's code therefore runs only when its scheduler says so, and
sees nothing of other workflows or of real time.
"""

import asyncio
import heapq
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import Context, copy_context
from types import FrameType
from typing import Any

from . import body_tasks
from .body_tasks import BodyFuture, BodyTask, StartOrder

#: A body that is still busy after this many passes over its callbacks is polling for something.
_MAX_PASSES = 1000


class Callback:
    """A scheduled callback. It stands in for ``asyncio.Handle``."""

    __slots__ = ("_args", "_context", "_fn")

    def __init__(self, fn: Callable[..., object], args: tuple[Any, ...], context: Context | None):
        self._fn: Callable[..., object] | None = fn
        self._args, self._context = args, copy_context() if context is None else context

    def cancel(self) -> None:
        self._fn, self._args = None, ()

    def cancelled(self) -> bool:
        return self._fn is None

    def get_context(self) -> Context:
        return self._context

    def run(self) -> None:
        if self._fn is not None:
            self._context.run(self._fn, *self._args)


class Timer(Callback):
    """A callback that waits for a time. It stands in for ``asyncio.TimerHandle``."""

    __slots__ = ("due", "name", "on_cancel", "seconds", "turn")

    #: The name under which the journal knows it, and the turn in which it was set.
    name: str
    turn: int
    #: When it fires: as the body gave it, and in milliseconds on the database's clock.
    seconds: float
    due: float
    on_cancel: Callable[[str], object]

    def when(self) -> float:
        return self.seconds

    def cancel(self) -> None:
        super().cancel()
        self.on_cancel(self.name)


class BodyLoop(ABC):
    """The part of an event loop that belongs to one body. ``BodyScheduler`` decides when it runs.

    A *turn* runs the body's callbacks until all of its tasks are waiting again.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        #: The tasks that the body has created and that have not ended, as an ordered set.
        self.tasks: dict[BodyTask, None] = {}
        self.timers: dict[str, Timer] = {}
        #: Whether the body's code may be running. It is at first, since that is what created this.
        self.is_turning = True
        self._ready: deque[Callback] = deque()
        self._by_due: list[tuple[float, int, Timer]] = []
        self._created = 0
        #: The ``gather`` or ``as_completed`` that has created tasks in the running callback.
        self._creator: FrameType | None = None
        self._first_of_creator = 0
        self._start_order: StartOrder | None = None
        self._unordered: list[tuple[int, Callback]] = []

    @abstractmethod
    def time(self) -> float: ...

    @abstractmethod
    def name_timer(self, timer: Timer) -> None:
        """Sets a new timer's ``name``, ``turn`` and ``due``."""

    @abstractmethod
    def woken_from_outside(self) -> None:
        """Is called, from any thread, if something other than the body schedules its callback."""

    def call_soon(
        self, fn: Callable[..., object], args: tuple[Any, ...], context: Context | None
    ) -> Callback:
        self._ready.append(callback := Callback(fn, args, context))
        if not self.is_turning:
            self.woken_from_outside()
        return callback

    def call_at(
        self, when: float, fn: Callable[..., object], args: tuple[Any, ...], context: Context | None
    ) -> Timer:
        timer = Timer(fn, args, context)
        timer.seconds, timer.on_cancel = when, self._forget_timer
        self.name_timer(timer)
        self.timers[timer.name] = timer
        heapq.heappush(self._by_due, (timer.due, self._next_number(), timer))
        return timer

    def create_future(self) -> BodyFuture:
        future = BodyFuture(loop=self.loop)
        future.number = self._next_number()
        return future

    def create_task(self, coroutine: Any, name: str | None, context: Context | None) -> BodyTask:
        number, creator = self._next_number(), body_tasks.creating_function()
        if creator is not None and creator is not self._creator:
            self._creator, self._first_of_creator = creator, number
            self._start_order = None if body_tasks.is_gather(creator) else StartOrder(creator)
        order = None if creator is None else self._start_order
        if order is not None:
            number = self._first_of_creator + order.rank(coroutine)
        with nullcontext() if order is None else self.ranked(number):
            task = BodyTask(coroutine, loop=self.loop, name=name, context=context)
        task.number = number
        if creator is not None and order is None:
            task.gathering = self._first_of_creator
        self.tasks[task] = None
        task.add_done_callback(self._forget_task)
        return task

    @contextmanager
    def ranked(self, rank: int) -> Iterator[None]:
        """Holds back what the block schedules, to be sorted when the running callback has ended."""
        ready, self._ready = self._ready, deque()
        try:
            yield
        finally:
            self._unordered += [(rank, callback) for callback in self._ready]
            self._ready = ready

    def _next_number(self) -> int:
        self._created += 1
        return self._created

    def _forget_task(self, task: Any) -> None:
        del self.tasks[task]
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs each Interrupt as never retrieved.

    def _forget_timer(self, name: str) -> None:
        self.timers.pop(name, None)

    def _release_unordered(self) -> None:
        self._unordered.sort(key=lambda pair: pair[0])
        self._ready.extend(callback for _, callback in self._unordered)
        self._unordered.clear()
        self._creator = self._start_order = None

    def next_timer(self) -> Timer | None:
        """Returns the timer that is due first, unless none can ever fire."""
        heap = self._by_due
        while heap and heap[0][2].name not in self.timers:
            heapq.heappop(heap)
        return heap[0][2] if heap and heap[0][0] < math.inf else None

    def fire(self, timer: Timer) -> None:
        del self.timers[timer.name]
        self._ready.append(timer)

    def run_callbacks(self) -> bool:
        """Runs callbacks until there are none. Returns False if it gives up before that."""
        ready = self._ready
        if self._unordered or self._creator is not None:
            self._release_unordered()
        for _ in range(_MAX_PASSES):
            if not ready:
                return True
            for _ in range(len(ready)):
                try:
                    ready.popleft().run()
                except (SystemExit, KeyboardInterrupt):
                    pass  # A task lets these out, but also keeps them as its own exception.
                except BaseException as error:
                    self.callback_failed(error)
                if self._unordered or self._creator is not None:
                    self._release_unordered()
        return not ready

    @abstractmethod
    def callback_failed(self, error: BaseException) -> None: ...
