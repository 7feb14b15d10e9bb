"""Provides events that wake a waiting thread or asyncio task, and that any thread can set."""

import asyncio
import threading
from contextlib import suppress
from typing import Protocol


class Wakeable(Protocol):
    """Anything that can be told, from any thread, that it should look again."""

    def set(self) -> None: ...


class WakeEvent(Wakeable, Protocol):
    """An event with one waiter. It clears itself when it has woken the waiter."""

    async def wait(self, seconds: float) -> bool:
        """Waits for up to ``seconds``, and returns whether the event was set."""


class ThreadWakeEvent:
    """The event for sync code. Its ``wait`` blocks the thread and never yields to an event loop."""

    def __init__(self) -> None:
        self._event = threading.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float) -> bool:
        if was_set := self._event.wait(max(seconds, 0)):
            self._event.clear()
        return was_set


class LoopWakeEvent:
    """The event for async code. Unlike ``asyncio.Event``, it can be set from another thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                self._loop.call_soon_threadsafe(self._release)

    def _release(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, seconds: float) -> bool:
        if not self._is_set:
            self._waiter = self._loop.create_future()
            timer = self._loop.call_later(max(seconds, 0), self._release)
            try:
                await self._waiter
            finally:
                timer.cancel()
        if was_set := self._is_set:
            self._is_set = False
        return was_set
