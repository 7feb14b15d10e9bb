"""The threads and the event loop that users' code runs on."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextvars import Context, copy_context
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext

from ..background import start_thread
from ..db import thread_connections
from ..engine.durable_call import drive
from ..engine.event_loop import WorkflowLoop
from ..engine.scope import RunningStep, current

logger = logging.getLogger("dbos_django")

T = TypeVar("T")

_IDLE_SECONDS = 60
#: How many ORM calls of async steps overlap. One more lane is the engine's alone.
LANES = 5


class Pool:
    """Threads that start when needed and, unlike the standard pool's, never delay an exit."""

    def __init__(self, name: str, size: int) -> None:
        self.size = size
        #: Jobs that are running or waiting for a thread.
        self.load = 0
        self._name = name
        self._threads = 0
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def put(self, job: Callable[[], object]) -> None:
        with self._lock:
            self.load += 1
            if grow := self._threads < min(self.load, self.size):
                self._threads += 1
        self._jobs.put(job)
        if grow:
            start_thread(f"{self._name}-{self._threads}", self._serve)

    def submit(self, fn: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn())
                except BaseException as error:
                    future.set_exception(error)

        self.put(job)
        return future

    def after_job(self) -> None:
        """On the job's thread, once it no longer counts in ``load``."""

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                thread_connections.close_all()
                continue
            try:
                # An empty context, so that no language or time zone leaks into the next job.
                Context().run(job)
            except BaseException:
                logger.exception("A job failed on the thread %s", self._name)
            del job
            with self._lock:
                self.load -= 1
            self.after_job()


class Lanes(Executor):
    """Where asgiref sends async code's ORM calls, in place of its one thread for everybody."""

    def __init__(self) -> None:
        self._lanes = [Pool(f"orm{number}", 1) for number in range(LANES + 1)]

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        scope = current.get()
        step = scope if isinstance(scope, RunningStep) else None
        if step is None:
            lane = next((lane for lane in self._lanes if not lane.load), self._lanes[0])
        else:
            # A step keeps to one thread, since a cursor that it iterates belongs to one.
            lane = step.lane = step.lane or min(self._lanes[1:], key=lambda lane: lane.load)

        def call() -> T:
            thread_connections.before_work()
            if step is not None:
                step.connections = thread_connections.used.connections
            try:
                return fn(*args, **kwargs)
            finally:
                if step is not None:
                    with step.run.lock:
                        step.connections = None
                thread_connections.after_work()

        return lane.submit(call)


class LoopThread:
    """The one event loop of all async workflows. It starts with the first of them."""

    name = "event loop"
    vital = True

    def __init__(self) -> None:
        #: For the watchdog, as a service's.
        self.turns = 0
        self.thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._loop: WorkflowLoop | None = None
        self._context = Context()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def loop(self) -> WorkflowLoop:
        with self._lock:
            if self._loop is None:
                self._loop = WorkflowLoop()
                self._loop.call_soon(self._enter_lanes, context=Context())
                self._loop.call_soon(self._tick, context=Context())
                self.thread = start_thread("loop", self._serve)
            return self._loop

    def keep_running(self) -> None:
        self.turns += self._loop is None

    def _tick(self) -> None:
        self.turns += 1
        asyncio.get_running_loop().call_later(0.5, self._tick)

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
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _enter_lanes(self) -> None:
        # Entered once and for good. Each task then starts from a copy of this context.
        drive(ThreadSensitiveContext(executor=Lanes()).__aenter__())  # type: ignore[no-untyped-call]
        self._context = copy_context()

    def _serve(self) -> None:
        assert self._loop is not None
        asyncio.set_event_loop(self._loop)
        while True:
            try:
                self._loop.run_forever()
            except BaseException:  # asyncio lets a task's SystemExit out of the loop.
                logger.exception("A task stopped the event loop, which goes on")
