"""Records where the calling code is: in a workflow's body, in a step, or outside both."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from .. import context
from ..background import start_thread
from ..db import thread_connections
from ..serialization.references import Row
from .run import WorkflowRun

logger = logging.getLogger("dbos_django")

current: ContextVar["WorkflowRun | RunningStep | None"] = ContextVar("dbos_scope", default=None)


class RunningStep:
    """A running step is one attempt, as the step's own code and its threads see it.

    To *abort* it is to ask it to stop, because its timeout has passed or its workflow has been
    cancelled. ``attempts.Attempt`` adds the code that calls the step's function.
    """

    is_aborted = False
    #: It was aborted because its timeout passed.
    timed_out = False
    #: Set once the abort has cancelled its query. It exists only after an abort.
    cancel_sent: threading.Event
    #: The workflow has gone on without it. See ``attempts.Attempt``.
    is_abandoned = False
    #: Its function has returned or raised.
    over = False
    #: Its ``@transaction`` is being committed, so it is too late for the timeout to undo it.
    is_committing = False
    #: Its isolated process is waiting for a database session.
    is_waiting_for_session = False
    #: The thread on which a ``@transaction`` step has its transaction open, or zero.
    transactional = 0
    #: The thread that runs an async step's ORM calls, once it has made one.
    orm_thread: Any = None
    #: The connections of the thread that runs the step's code, or its ORM calls.
    connections: list[BaseDatabaseWrapper] | None = None
    #: Its ``StepThreads``, once it has started a thread or given a job to a pool.
    own_threads: Any = None
    #: The calls that an async step has running on threads.
    threads: "set[asyncio.Future[Any]] | None" = None
    #: The tasks that an async step has started.
    tasks: "WeakSet[asyncio.Task[Any]] | None" = None
    #: Its ``KeySource``, once something has asked for an idempotency key.
    keys: Any = None
    #: The model instances that have been loaded for it, by row.
    instances: dict[Row, Model] | None = None
    #: Its ``Drafts``, once it has written to a stream.
    drafts: Any = None
    _event: threading.Event | None = None
    _callbacks: tuple[Callable[[], object], ...] = ()

    def __init__(self, run: WorkflowRun, step_id: int, name: str, attempt: int) -> None:
        self.run = run
        self.step_id = step_id
        self.name = name
        self.attempt = attempt
        self.started = run.now()
        #: The step's own writes check these: the checkpoints that were committed when it began.
        self.latest_checkpoints = run.latest_checkpoints.copy()

    def context_hooks(self) -> AbstractContextManager[object]:
        """Puts the error tracker and the workflow's ``CONTEXT`` in force on the calling thread."""
        with ExitStack() as stack:
            if (tracker := self.run.host.tracker) is not None:
                stack.enter_context(tracker.watching(self.run, self.name))
            if (captured := self.run.claim.context) is not None:
                stack.enter_context(context.restored(captured))
            return stack.pop_all()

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
            if self.is_aborted or self.over or (timed_out and self.is_committing):
                return
            self.cancel_sent = threading.Event()
            self.is_aborted, self.timed_out = True, timed_out
            if self._event is not None:
                self._event.set()
            # This may block: callbacks are users' code, and a cancel needs a new connection.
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
        # While the lock is held the attempt cannot end, so the queries are still its own.
        with self.run.lock:
            thread_connections.cancel_queries(self.connections or [])
