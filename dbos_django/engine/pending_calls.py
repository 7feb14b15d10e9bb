"""Keeps track of the durable calls that an async body has made and not yet had an answer to."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, ContextVar
from typing import Any, Protocol, TypeVar

from ..db.wake_events import WakeEvent
from .run_results import RunResult

T = TypeVar("T")

#: The async body that the calling code belongs to. It is None in the engine's work for that body's
#: calls, and so also in steps.
current_body: ContextVar["AsyncBody | None"] = ContextVar("dbos_body", default=None)


class PendingCall:
    """One durable call, from when the body makes it until the body gets its result or cancels it.

    Its *work* is the engine's coroutine that replays or performs it, on the real event loop.
    """

    #: The coroutine that the body was given.
    awaitable: Any = None
    #: Nobody wants its result any more, so it must not wait. If it is cancelled too, it must not
    #: start anything.
    is_abandoned = is_cancelled = False
    is_step = is_started = is_done = False
    #: What ends its latest pause, the step id of that pause, and for a step its attempt.
    wake_event: WakeEvent | None = None
    paused_at = 0
    attempt: Any = None
    #: The same for all calls that are direct arguments of one ``asyncio.gather``.
    gathering: int | None = None
    #: When its result was ready, if that was before this run. Results are handed over by this time.
    ready_at: int | None = None
    #: True if it has taken a message, which would be lost if the call were cancelled.
    has_message = False
    value: Any = None
    error: BaseException | None = None
    #: The following are set when the body awaits it under a scheduler.
    future: asyncio.Future[None]
    context: Context
    turn = 0
    is_recorded = False
    #: How many of the journal's changes must be saved before it starts.
    needs_saved = 0

    def __init__(
        self, id: int, what: str, work: Coroutine[Any, Any, Any], is_barrier: bool
    ) -> None:
        self.id, self.what, self.work = id, what, work
        #: No later call may start until this one is saved, because their step ids depend on it.
        self.is_barrier = is_barrier

    def stop(self, *, abort: bool) -> None:
        """Ends its wait and, with ``abort``, its step. A write that is under way is completed."""
        self.is_abandoned = True
        self.is_cancelled |= abort
        if self.wake_event is not None:
            self.wake_event.set()
        if abort and self.attempt is not None:
            self.attempt.abort()


class Scheduler(Protocol):
    """What the engine's work needs from ``body_scheduler.BodyScheduler``."""

    @property
    def is_replaying(self) -> bool: ...
    @property
    def active_calls(self) -> int: ...
    def submit(self, call: PendingCall) -> Awaitable[Any]: ...
    def start_beside(self, call: PendingCall, on_done: Callable[[], None]) -> None: ...
    def paused(self, call: PendingCall, lingers_until: float) -> None: ...
    async def hold(self, call: PendingCall) -> None: ...
    def release(self, call: PendingCall) -> None: ...
    def wake(self) -> None: ...
    async def finish(self, *, has_raised: bool) -> None: ...
    async def save_journal(self, result: RunResult) -> None: ...


class AsyncBody:
    """The calls of one run of an async workflow.

    For as long as the body only awaits one call after another, it does their work itself, in its
    own task. It gets a scheduler when it first asks the event loop for anything.
    """

    scheduler: Scheduler | None = None

    def __init__(self, run: Any, make_scheduler: Callable[["AsyncBody"], Scheduler]) -> None:
        self.run, self._make_scheduler = run, make_scheduler
        main: Any = asyncio.current_task()
        main.number = 0
        self.main: asyncio.Task[Any] = main
        #: The calls that have a step id and have not been awaited yet.
        self.unawaited: dict[int, PendingCall] = {}
        #: See ``async_generators``.
        self.generators: dict[int, tuple[Callable[[], Any], Context]] = {}

    def scheduled(self) -> Any:
        """Returns the scheduler, and creates it if there is none."""
        if self.scheduler is None:
            self.scheduler = self._make_scheduler(self)
        return self.scheduler

    def track(self, call: PendingCall) -> Coroutine[Any, Any, Any]:
        """Returns the coroutine through which the body awaits a call."""
        self.unawaited[call.id] = call
        awaitable = call.awaitable = self._await(call.id)
        return awaitable

    async def _await(self, id: int) -> Any:
        call = self.unawaited.pop(id)
        if self.scheduler is not None:
            return await self.scheduler.submit(call)
        token = current_body.set(None)
        try:
            return await call.work
        finally:
            call.awaitable = call.attempt = None
            current_body.reset(token)

    def find(self, awaitable: object) -> PendingCall | None:
        """Returns the call that has this coroutine, if the body has not awaited it."""
        if not inspect.iscoroutine(awaitable):
            return None
        calls = reversed(self.unawaited.values())
        return next((call for call in calls if call.awaitable is awaitable), None)

    def drop_unawaited(self) -> PendingCall | None:
        """Discards the calls that never began, and returns one that the body forgot, if any."""
        forgotten = None
        for call in reversed(self.unawaited.values()):
            # Otherwise its task was cancelled before it began, or ``select`` has taken it over.
            if inspect.getcoroutinestate(call.awaitable) == inspect.CORO_CREATED:
                forgotten = call
            call.awaitable.close()
            call.work.close()
        self.unawaited.clear()
        return forgotten
