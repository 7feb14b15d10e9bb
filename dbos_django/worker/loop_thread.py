"""The event loop on which an executor runs async workflows and async steps."""

import asyncio
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext

from ..background import start_thread
from ..engine.durable_call import drive
from ..engine.event_loop import WorkflowLoop
from .background_log import logger
from .governor import MAX_THREADS
from .orm_threads import OrmThreads

T = TypeVar("T")

_TICK_SECONDS = 0.1


class LoopThread:
    """The thread of an executor's one event loop, which starts with the first async work."""

    name = "event loop"
    vital = True

    def __init__(self) -> None:
        #: The watchdog reads this, as it does a service's.
        self.turns = 0
        self.thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._loop: WorkflowLoop | None = None
        self._ticked_at = 0.0
        self._context = Context()
        #: By their ids, because a task's hash changes when it begins to run a body.
        self._tasks: dict[int, asyncio.Task[Any]] = {}

    @property
    def loop(self) -> WorkflowLoop:
        with self._lock:
            if self._loop is None:
                self._ticked_at = time.monotonic()
                self._loop = WorkflowLoop()
                # The default has so few threads that a few hung to_thread() calls would use all.
                self._loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS, "dbos-to-thread"))
                self._loop.call_soon(self._route_orm_calls, context=Context())
                self._loop.call_soon(self._tick, context=Context())
                self.thread = start_thread("loop", self._serve)
            return self._loop

    @property
    def blocked_seconds(self) -> float:
        """For how long the loop has not come round."""
        return 0 if self._loop is None else time.monotonic() - self._ticked_at - _TICK_SECONDS

    def keep_running(self) -> None:
        self.turns += self._loop is None

    def _tick(self) -> None:
        self.turns, self._ticked_at = self.turns + 1, time.monotonic()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def spawn(self, coroutines: list[Coroutine[Any, Any, Any]]) -> None:
        self.loop.call_soon_threadsafe(self._spawn, coroutines, context=Context())

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Blocks the calling thread until the coroutine has run on the loop."""
        future: Future[T] = Future()

        async def relay() -> None:
            try:
                future.set_result(await coroutine)
            except BaseException as error:
                future.set_exception(error)

        self.spawn([relay()])
        return future.result()

    def _spawn(self, coroutines: list[Coroutine[Any, Any, Any]]) -> None:
        loop = asyncio.get_running_loop()
        for coroutine in coroutines:
            task = loop.create_task(coroutine, context=self._context.copy())
            self._tasks[id(task)] = task
            task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[id(task)]

    def _route_orm_calls(self) -> None:
        # This is entered once and never left. Each task then starts from a copy of the context.
        drive(ThreadSensitiveContext(executor=OrmThreads()).__aenter__())  # type: ignore[no-untyped-call]
        self._context = copy_context()

    def _serve(self) -> None:
        assert self._loop is not None
        asyncio.set_event_loop(self._loop)
        while True:
            try:
                self._loop.run_forever()
            except BaseException:  # asyncio lets a task's SystemExit out of the loop.
                logger.exception("A task stopped the event loop, which goes on")
