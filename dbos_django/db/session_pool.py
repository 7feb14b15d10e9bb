"""A pool of database sessions whose size can change at any moment.

A worker has one for the engine's own statements, and one for each alias that its steps use. A
thread that finds every session taken waits for one, however long that takes.
"""

import math
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any, Generic, TypeVar

_IDLE_SECONDS = 20


class Session:
    """A session is one open connection of the database driver."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.opened_at = self.idle_since = time.monotonic()

    def is_usable(self) -> bool:
        return True

    def close(self) -> None:
        with suppress(Exception):
            self.raw.close()


S = TypeVar("S", bound=Session)


class _Waiter(Generic[S]):
    """A thread that is waiting for a place in the pool."""

    def __init__(self, holder: object) -> None:
        self.holder = holder
        self.session: S | None = None
        self.served = threading.Lock()
        self.served.acquire()


class SessionPool(Generic[S]):
    """A pool that counts places. Whoever takes an empty place opens the session for it.

    A *holder* is a taker whose step already has a session, such as a thread that a step waits for
    inside ``atomic()``. If such steps had every place, none could ever finish. So there is one
    extra place, beyond the limit, for holders only.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        #: How many sessions are idle, in use or being opened.
        self.size = 0
        self._lock = threading.Lock()
        self._idle: list[S] = []
        self._waiters: deque[_Waiter[S]] = deque()
        self._stale_before = -math.inf
        self._served_at = 0.0
        self._extra_taker: object = None

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    @property
    def demand(self) -> int:
        """How many threads have a session or are waiting for one."""
        return self.size - len(self._idle) + len(self._waiters)

    @property
    def _places(self) -> float:
        return self.limit + (self._extra_taker is not None)

    @property
    def standstill_seconds(self) -> float:
        """How long threads have been waiting without any of them being served."""
        return time.monotonic() - self._served_at if self._waiters else 0

    def take(self, *, urgent: bool = False, holder: object = None) -> S | None:
        """Returns a session, or None for an empty place. Either way, ``give_back`` must follow."""
        session = self._take(urgent, holder)
        if session is None or (session.opened_at > self._stale_before and session.is_usable()):
            return session
        session.close()
        return None

    def _take(self, urgent: bool, holder: object) -> S | None:
        with self._lock:
            # The most recently used one goes first, so that the others can grow old and be closed.
            if self._idle:
                return self._idle.pop()
            if self.size < self._places:
                self.size += 1
                return None
            if holder is not None and self._extra_taker is None:
                self.size, self._extra_taker = self.size + 1, holder
                return None
            if not self._waiters:
                self._served_at = time.monotonic()
            waiter = _Waiter[S](holder)
            (self._waiters.appendleft if urgent or holder else self._waiters.append)(waiter)
        waiter.served.acquire()
        return waiter.session

    def give_back(self, session: S | None, *, taker: object = None) -> None:
        """Frees a place. Pass None if its session has been closed or was never opened."""
        with self._lock:
            if taker is not None and taker is self._extra_taker:
                heir = next((waiter for waiter in self._waiters if waiter.holder), None)
                self._extra_taker = heir and heir.holder
                if heir is not None:
                    self._waiters.remove(heir)
                    self._waiters.appendleft(heir)
                    self._serve(session)
                    return
            if self.size <= self._places:
                if self._waiters:
                    self._serve(session)
                    return
                if session is not None:
                    session.idle_since = time.monotonic()
                    self._idle.append(session)
                    return
            self.size -= 1
        if session is not None:
            session.close()

    def resize(self, limit: float) -> None:
        """Sets the limit, and closes the idle sessions that are over it or have long been idle."""
        surplus = []
        with self._lock:
            self.limit, old = limit, time.monotonic() - _IDLE_SECONDS
            while self._idle and (self.size > self._places or self._idle[0].idle_since < old):
                surplus.append(self._idle.pop(0))
                self.size -= 1
            while self._waiters and self.size < self._places:
                self.size += 1
                self._serve(None)
        for session in surplus:
            session.close()

    def overdraw(self) -> None:
        """Lets the first waiter open a session beyond the limit."""
        with self._lock:
            if self._waiters:
                self.size += 1
                self._serve(None)

    def distrust(self) -> None:
        """Has every session that is open now replaced before its next use."""
        self._stale_before = time.monotonic()

    def _serve(self, session: S | None) -> None:
        waiter, self._served_at = self._waiters.popleft(), time.monotonic()
        waiter.session = session
        waiter.served.release()
