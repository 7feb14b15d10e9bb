"""``InlineHost``, which runs workflows for the test helpers in place of a worker."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from asgiref.current_thread_executor import CurrentThreadExecutor
from asgiref.sync import ThreadSensitiveContext
from django.db import transaction

from ..background import start_thread
from ..db.django_connection import DjangoConnection, atomic_like_test_case, in_transaction
from ..db.ownership import BatchWriter, NotWritten, Write
from ..db.transactions import is_broken, run_hooks, take_hooks
from ..engine import definitions, guards, histories
from ..engine.claim import Claim
from ..engine.code_digest import code_digest
from ..engine.durable_call import drive
from ..engine.event_loop import WorkflowLoop
from ..engine.host import RunHost
from ..engine.run import WorkflowRun
from ..engine.run_results import Blocked, Failed, RunResult
from ..engine.runner import BodilessDefinition, execute
from ..engine.scope import current
from ..features import compensation
from ..worker import saving
from ..worker.crash_limit import check_recovery_limit

T = TypeVar("T")


class InlineHost(RunHost):
    """An inline host runs workflows on the test's own database connection.

    They therefore see the test's uncommitted rows, and what they write is rolled back with the
    test.
    """

    def __init__(self) -> None:
        self.db, self.code = DjangoConnection(), code_digest()
        self.in_test_transaction = in_transaction(self.db.connection)
        if self.in_test_transaction:
            self.around_step = self._as_if_in_autocommit
        self._thread = threading.get_ident()
        #: The programming errors that have failed or blocked workflows, with those workflows' ids.
        self.bugs: list[tuple[str, Failed]] = []
        self._reports: list[Callable[[], None]] = []
        self._test_thread: CurrentThreadExecutor | None = None
        guards.install_in_caller()

    def run(self, claim: Claim) -> None:
        """Runs a claimed workflow and saves the run's result."""
        history = histories.read_small(self.db, [claim.id])[claim.id] if claim.has_history else None
        run = WorkflowRun(self, claim, definitions.workflows[claim.name], history)
        if claim.crashes:
            run.result = check_recovery_limit(run, is_alone=True)
        if run.definition.is_async:
            result = self.on_loop(execute(run))
        else:
            result = Context().run(drive, execute(run))
        self.conclude(run, result)
        self.flush()

    def conclude(self, run: WorkflowRun, result: RunResult) -> None:
        if InlineHost.save(self, *saving.as_write(run, result)):
            self.report(partial(saving.announce, run, result))
            if bug := _programming_error(run, result):
                self.bugs.append((run.id, bug))
        else:
            compensation.delay_undo(self.db, self.id, [run.id], 0)

    def flush(self) -> None:
        """Emits the log lines and signals that have been collected."""
        reports, self._reports = self._reports + self.db.take_effects().reports, []
        for report in reports:
            report()

    def save(self, writer: BatchWriter, row: Write) -> bool:
        token = current.set(None)  # So that this does not count as a query by the body.
        try:
            while (refusal := writer(self.db, [row]).get(0)) is NotWritten.BUSY:
                time.sleep(0.01)
        finally:
            current.reset(token)
        return refusal is None

    async def asave(self, writer: BatchWriter, row: Write) -> bool:
        return await asyncio.wrap_future(self.in_thread(partial(self.save, writer, row)))

    def in_thread(self, fn: Callable[[], T]) -> Future[T]:
        assert self._test_thread is not None
        return self._test_thread.submit(Context().run, fn)

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on an event loop in another thread.

        Meanwhile this thread, which has the test's connection, runs the coroutine's queries.
        """
        test_thread = self._test_thread = CurrentThreadExecutor(None)
        done: Future[T] = Future()

        async def with_test_thread() -> T:
            async with ThreadSensitiveContext(executor=test_thread):
                return await coroutine

        def serve() -> None:
            try:
                done.set_result(WorkflowLoop.run(with_test_thread()))
            except BaseException as error:
                done.set_exception(error)

        start_thread("test-loop", serve)
        test_thread.run_until_future(done)
        return done.result()

    def report(self, report: Callable[[], None]) -> None:
        self._reports.append(report)

    @contextmanager
    def _as_if_in_autocommit(self) -> Iterator[None]:
        """Makes a step inside the test's transaction behave as it would under a worker.

        There, its writes stay even if it raises an error, and its ``on_commit`` hooks run.
        """
        if threading.get_ident() != self._thread:
            yield
            return
        connection = self.db.connection
        hooks_before = len(connection.run_on_commit)
        failure = None
        with atomic_like_test_case(connection):
            try:
                yield
            except BaseException as error:
                failure = error
            if is_broken(connection):
                transaction.set_rollback(True, connection.alias)
        run_hooks(take_hooks(connection, hooks_before))
        if failure is not None:
            raise failure


def _programming_error(run: WorkflowRun, result: RunResult) -> Failed | None:
    """Returns the bug that has blocked a workflow, or that its body has raised itself.

    A workflow that fails with the error of a step or a child has an ordinary result to look at.
    """
    if isinstance(result, Blocked):
        return result.bug
    if isinstance(result, Failed) and result.is_bug and result.step is None:
        return None if isinstance(run.definition, BodilessDefinition) else result
    return None
