"""Looks after the database connections of the threads that a step starts, and of its pools."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain

from django.db.backends.base.base import BaseDatabaseWrapper

from ..background import start_thread
from ..db import thread_connections
from ..db.borrowing import Borrower, this_thread
from .scope import RunningStep


class StepThreads:
    """The connections that one attempt has on threads other than its own.

    One ``iterator()`` or ``atomic()`` may span several jobs of a pool, as it does under
    ``sync_to_async``. But the pool's thread may serve another step in between, which must not end
    up in that transaction. So between jobs such connections are set aside here.
    """

    def __init__(self, step: RunningStep) -> None:
        self._step = step
        self._running: dict[threading.Thread, list[BaseDatabaseWrapper]] = {}
        self._set_aside: dict[threading.Thread, list[Borrower]] = {}
        self._left_open: str | None = None
        #: By process, because a fork leaves the thread behind.
        self._sync_threads: dict[int, ThreadPoolExecutor] = {}

    @classmethod
    def of(cls, step: RunningStep) -> "StepThreads":
        with step.run.lock:
            threads: StepThreads = step.own_threads or cls(step)
            step.own_threads = threads
            return threads

    def sync_thread(self) -> ThreadPoolExecutor:
        """Returns the thread for ``sync_to_async`` on an event loop that the step runs itself.

        asgiref would use one thread for the whole process. One step could then hold up all the
        others, and none could keep a lock or a setting from one call to the next.
        """
        with self._step.run.lock:
            if (pid := os.getpid()) not in self._sync_threads:
                self._sync_threads[pid] = ThreadPoolExecutor(1, "dbos-step-sync")
            return self._sync_threads[pid]

    def connections(self) -> list[BaseDatabaseWrapper]:
        """Returns the connections of all the attempt's threads, including its own."""
        found = list(self._step.connections or [])
        found += chain(*self._running.copy().values())
        found += chain(*self._set_aside.copy().values())
        return found

    @property
    def are_waiting(self) -> bool:
        """Whether every one of them that is running is waiting for a session."""
        running = self._running.copy().values()
        return bool(running) and all(map(thread_connections.is_waiting, running))

    @contextmanager
    def serving(self, pool: ThreadPoolExecutor | None) -> Iterator[None]:
        """Surrounds a thread's whole life, or one job of ``pool``."""
        step, thread = self._step, threading.current_thread()
        this_thread.is_managed, this_thread.steps_connections = True, self.connections
        with step.run.lock:
            earlier = self._set_aside.pop(thread, [])
            self._running[thread] = this_thread.connections
        thread_connections.take_back(earlier)
        try:
            yield
        finally:
            this_thread.steps_connections = None
            with step.run.lock:
                del self._running[thread]
                # Any thread of another pool may get the next job, so no step relies on its state.
                keeps_state = pool in self._sync_threads.values()
                may_go_on = pool is not None and not step.over
                if may_go_on and (in_use := thread_connections.set_aside(if_dirty=keeps_state)):
                    self._set_aside[thread] = in_use
            self._left_open = thread_connections.end_job() or self._left_open

    def end(self) -> str | None:
        """Gives back what was set aside. Returns the alias of a transaction that was left open."""
        with self._step.run.lock:
            set_aside, self._set_aside = self._set_aside, {}
            self._sync_threads = {}  # A pool's thread ends once nothing refers to the pool.

        def give_back() -> None:
            for wrappers in set_aside.values():
                self._left_open = thread_connections.end_set_aside(wrappers) or self._left_open

        if set_aside:
            start_thread("give-back", give_back).join()  # Django refuses to on an event loop.
        return self._left_open
