"""Where the calling code is: in a workflow's body, in a step, or outside."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import psycopg
from django.db.backends.base.base import BaseDatabaseWrapper

from ..background import start_thread
from .run import WorkflowRun

logger = logging.getLogger("dbos_django")

current: ContextVar["WorkflowRun | RunningStep | None"] = ContextVar("dbos_scope", default=None)


class RunningStep:
    """One attempt of a step."""

    #: Its timeout has passed.
    timed_out = False
    is_aborted = False
    #: Exists once it is aborted.
    cancel_sent: threading.Event
    over = False
    #: The thread on which a ``@transaction`` step has its transaction open, or zero.
    transactional = 0
    #: The thread that an async step's ORM calls keep to.
    lane: Any = None
    #: The connections of the thread that is running the step's code right now.
    connections: list[BaseDatabaseWrapper] | None = None
    #: The calls that an async step has running on threads.
    threads: "set[asyncio.Future[Any]] | None" = None
    #: Its ``KeySource``, once something has asked for an idempotency key.
    keys: Any = None
    _event: threading.Event | None = None
    _callbacks: tuple[Callable[[], object], ...] = ()

    def __init__(self, run: WorkflowRun, step_id: int, name: str, attempt: int) -> None:
        self.run = run
        self.step_id = step_id
        self.name = name
        self.attempt = attempt
        self.started = run.now()
        #: Those that the step's own writes check: what was committed when it began.
        self.latest_checkpoints = run.latest_checkpoints.copy()

    @property
    def aborted(self) -> threading.Event:
        with self.run.lock:
            if self._event is None:
                self._event = threading.Event()
                if self.is_aborted:
                    self._event.set()
            return self._event

    def on_abort(self, callback: Callable[[], object]) -> None:
        with self.run.lock:
            if not self.is_aborted:
                self._callbacks += (callback,)
                return
        callback()

    def forget(self, callback: Callable[[], object]) -> None:
        with self.run.lock:
            self._callbacks = tuple(other for other in self._callbacks if other != callback)

    def abort(self, *, timed_out: bool = False) -> None:
        """Asks the step to stop. It returns at once, and any thread can call it."""
        with self.run.lock:
            if self.is_aborted or self.over:
                return
            self.cancel_sent = threading.Event()
            self.is_aborted, self.timed_out = True, timed_out
            if self._event is not None:
                self._event.set()
            # Callbacks are users' code, and a query is cancelled over a new connection.
            start_thread("abort", self._interrupt)

    def _interrupt(self) -> None:
        try:
            self._cancel_queries()
        finally:
            self.cancel_sent.set()
        for callback in self._callbacks:
            try:
                callback()
            except Exception:
                logger.exception("An on_abort callback of the step %s failed", self.name)
        # A transaction that goes on to another long query would go on holding its locks.
        while self.transactional:
            time.sleep(1)
            if self.transactional:
                self._cancel_queries()

    def _cancel_queries(self) -> None:
        # Under the lock the thread cannot move on, so the cancel cannot hit another's query.
        with self.run.lock:
            for wrapper in list(self.connections or ()):
                raw = wrapper.connection
                if isinstance(raw, psycopg.Connection):
                    with suppress(psycopg.Error):
                        if raw.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                            raw.cancel_safe(timeout=2)


class Alarms:
    """Aborts attempts at their timeouts, from one thread that exists only while one is set."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[RunningStep, float] = {}
        self._next: float | None = None

    def set(self, scope: RunningStep, seconds: float) -> None:
        with self._changed:
            due = self._due[scope] = time.monotonic() + seconds
            if self._next is None:
                self._next = due
                start_thread("alarms", self._ring)
            elif due < self._next:
                self._changed.notify()

    def clear(self, scope: RunningStep) -> None:
        with self._changed:
            self._due.pop(scope, None)

    def _ring(self) -> None:
        while True:
            with self._changed:
                self._next = min([time.monotonic() + 5, *self._due.values()])
                self._changed.wait(self._next - time.monotonic())
                if not self._due:
                    self._next = None
                    return
                now = time.monotonic()
                overdue = [scope for scope, due in self._due.items() if due <= now]
                for scope in overdue:
                    del self._due[scope]
            for scope in overdue:
                scope.abort(timed_out=True)


alarms = Alarms()
os.register_at_fork(after_in_child=lambda: Alarms.__init__(alarms))
