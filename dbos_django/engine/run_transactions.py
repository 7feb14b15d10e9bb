"""The transactions that the engine makes on behalf of a running workflow.

They differ from a plain ``Transaction`` in two ways. They commit only while the run still owns its
workflow. And an outage never reaches the workflow's code: the run ends, and another one replays.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from django.db.backends.base.base import BaseDatabaseWrapper

from .. import causes, context, failures
from ..conf import config
from ..db import ownership, thread_connections, transactions
from ..db.django_connection import DjangoConnection
from ..db.prepared import PreparedConnection
from ..db.statements import Database
from ..db.transactions import Transaction, is_lock_timeout
from ..errors import UsageError
from . import checkpoints, error_results, suspending
from .durable_call import DurableCall, Work
from .outcomes import Outcome, Outcomes
from .run import WorkflowRun
from .run_results import Released
from .scope import RunningStep, current

T = TypeVar("T")

#: A body's call as one statement that holds its own ownership check and checkpoint. It returns the
#: outcome that it has recorded, or None if it has done nothing.
Shortcut = Callable[[Database, checkpoints.CallCheckpoint], Outcome | None]


def lock_own_row(db: Database, run: WorkflowRun, latest: list[int] | None = None) -> None:
    """Locks the workflow's row until the transaction ends, or ends the run if it has lost that row.

    This is the ownership check for a write that saves no checkpoint. ``latest`` has the checkpoints
    that must exist, which by default are the run's latest.
    """
    latest = run.latest_checkpoints.copy() if latest is None else latest
    if not ownership.lock_if_owned(db, run.id, run.claim.owner, latest):
        raise run.lose()


class RunTransaction(Transaction[T]):
    """The base class, which keeps outages from the workflow."""

    checks_ownership = False

    def __init__(
        self,
        run: WorkflowRun,
        work: Callable[[Database], T],
        *,
        single: bool = False,
        repeatable: bool = False,
        isolation: str = "READ COMMITTED",
    ) -> None:
        super().__init__(work, single=single, repeatable=repeatable, isolation=isolation)
        self.run = run

    def join(self, connection: BaseDatabaseWrapper) -> T:
        hooks_before = len(connection.run_on_commit)
        try:
            result = super().join(connection)
        except Exception as error:
            # A deadlock is for the owner of the transaction to retry.
            if self.is_outage(error) and not transactions.is_lost_race(error):
                raise self.give_up(error) from error
            raise
        if self.run.host.in_test_transaction and self.checks_ownership:
            # Under a worker it would have committed by now. A TestCase never commits.
            transactions.run_hooks(transactions.take_hooks(connection, hooks_before))
        return result

    def is_outage(self, error: Exception) -> bool:
        return failures.is_outage(error, engine_sql=self.is_engines_error(error))

    def is_engines_error(self, error: Exception) -> bool:
        """Whether the error came from the engine's own SQL, through no fault of the step."""
        return True

    def disconnect(self, connection: BaseDatabaseWrapper, error: Exception) -> None:
        thread_connections.after_outage(error)
        super().disconnect(connection, error)

    def on_conflict(self, error: Exception, *, exhausted: bool) -> None:
        if exhausted:
            raise self.give_up(error) from error

    def give_up(self, error: Exception) -> BaseException:
        return self.run.halt(error_results.for_outage(self.run, error))

    def pause(self, tries: int) -> None:
        super().pause(tries)
        if self.run.lost:
            raise self.run.lose()


class StepCallTransaction(RunTransaction[T]):
    """The transaction of a step's own call, such as ``set_event``. It records no checkpoint."""

    def __init__(
        self,
        step: RunningStep,
        work: Callable[[Database], T],
        *,
        writes: bool,
        single: bool,
        repeatable: bool,
    ) -> None:
        # A @transaction step checks its ownership last, so that a long one holds up no cancel.
        self.checks_ownership = writes and step.transactional != threading.get_ident()
        super().__init__(
            step.run, work, single=single and not self.checks_ownership, repeatable=repeatable
        )
        self._step, self._began = step, time.monotonic()

    def run_work(self, db: DjangoConnection) -> T:
        if self.checks_ownership and (limits := self.run.host.transaction_settings(in_step=True)):
            db.set_local(limits)  # It will hold the row, so a takeover must be able to end it.
        return self.work(db)

    def finish(self, db: DjangoConnection, result: T) -> None:
        if self.checks_ownership:
            lock_own_row(db, self.run, self._step.latest_checkpoints)

    def is_engines_error(self, error: Exception) -> bool:
        return not self._step.is_aborted  # An abort cancels whichever query is running.

    def has_tried_enough(self, outages: int) -> bool:
        """Giving up would repeat the step's effects, so it waits for as long as a lease."""
        return self.run.host.stopping or time.monotonic() > self._began + config().lease_seconds


class BodyTransaction(RunTransaction[T]):
    """The transaction of a call that a body makes. On a worker it uses prepared statements."""

    in_step = False

    def session(self, connection: BaseDatabaseWrapper) -> DjangoConnection:
        limits = self.run.host.transaction_settings(in_step=self.in_step)
        if limits is None:
            return DjangoConnection(connection)
        return PreparedConnection(connection, limits, begin_at_once=self.in_step)


class CheckpointTransaction(BodyTransaction[Outcomes]):
    """Commits some work together with the checkpoints of its call, and so exactly once."""

    checks_ownership = can_check_commit = True

    def __init__(
        self,
        call: DurableCall,
        name: str,
        work: Callable[[Database], Outcomes],
        started: int,
        isolation: str = "READ COMMITTED",
    ) -> None:
        super().__init__(call.body, work, isolation=isolation)
        self._call, self._name, self._started = call, name, started
        self._position: int | None = None
        self._latest: list[int] = []
        self._server: str | None = None

    def before(self, db: DjangoConnection) -> None:
        run = self.run
        # Taken now, since the transaction's snapshot may not show a later checkpoint.
        self._latest = run.latest_checkpoints.copy()
        if self.isolation == "SERIALIZABLE" and self._latest:
            self._server = checkpoints.check_latest(db, run.id, run.claim.owner, self._latest)
            if self._server is None:
                raise run.lose()

    def finish(self, db: DjangoConnection, result: Outcomes) -> None:
        run, call, now = self.run, self._call, self.run.now()
        rows = [
            checkpoints.checkpoint(
                call.id + at, self._name, outcome, self._started, now, call.fingerprint(at)
            )
            for at, outcome in result.items()
        ]
        self._position = rows[0]["step"] if rows else None
        after = self._latest if self._server is None else []
        if rows and not checkpoints.commit_with_checkpoints(
            db, run.id, run.claim.owner, after, rows, self._server
        ):
            raise run.lose()

    def was_committed(self, db: DjangoConnection) -> bool:
        with db.own_transaction("READ COMMITTED"):
            # The commit may still be under way. It holds the row, so wait for that and then look.
            lock_own_row(db, self.run, self._latest)
            return self._position is not None and checkpoints.has_step(
                db, self.run.id, self._position
            )

    def after_commit(self) -> None:
        if self._position is not None:
            self.run.latest_checkpoints.replace(self._latest, self._position)

    def on_conflict(self, error: Exception, *, exhausted: bool) -> None:
        if is_lock_timeout(error):  # Waiting any longer would hold a thread.
            raise self.run.halt(Released(causes.RowLocked())) from error
        super().on_conflict(error, exhausted=exhausted)


class StepTransaction(CheckpointTransaction):
    """The transaction of one attempt of a ``@transaction`` step. It runs the user's function."""

    in_step = True
    is_brief = False

    def __init__(
        self,
        call: DurableCall,
        step: RunningStep,
        work: Callable[[Database], Outcomes],
        isolation: str,
    ) -> None:
        super().__init__(call, step.name, work, step.started, isolation)
        self._step = step
        self._in_users_code = False

    def before(self, db: DjangoConnection) -> None:
        self._in_users_code = False
        super().before(db)

    def run_work(self, db: DjangoConnection) -> Outcomes:
        step = self._step
        self._in_users_code, step.transactional = True, threading.get_ident()
        try:
            result = self.work(db)
        finally:
            step.transactional = 0
        if transactions.is_broken(db.connection):
            # Django would roll back in silence, and the step would pass for done.
            raise UsageError(
                f"The @transaction step {step.name} caught a database error, or asked for a "
                "rollback, and then returned, so none of its writes can commit. Put the statement "
                "that may fail in its own `with transaction.atomic():`."
            ) from db.connection.rollback_exc
        self._undo_settings(db)
        self._in_users_code = False
        return result

    def _undo_settings(self, db: DjangoConnection) -> None:
        """Makes sure that the checkpoint can be written, whatever the step has ``SET``."""
        if not (changed := thread_connections.changed_settings(db.connection)):
            return
        if "read_only" in changed:
            raise UsageError(
                f"The @transaction step {self._step.name} made its transaction read-only, so its "
                "checkpoint cannot be saved. Use a @step with `with transaction.atomic():`."
            )
        # Deferred triggers would otherwise run at the commit, under the engine's settings.
        db.execute("SET CONSTRAINTS ALL IMMEDIATE")
        thread_connections.use_engine_settings(db.connection)

    def run_joined(self, db: DjangoConnection) -> Outcomes:
        result = super().run_joined(db)
        db.connection.check_constraints()  # A TestCase has no commit to check the deferred ones.
        return result

    def is_engines_error(self, error: Exception) -> bool:
        is_users = self._in_users_code or failures.is_from_users_trigger(error)
        return not (is_users or self._step.is_aborted)

    def on_conflict(self, error: Exception, *, exhausted: bool) -> None:
        """The step's own conflicts become its error. A wait for the workflow's row does not."""
        if is_lock_timeout(error) and not self._in_users_code:
            RunTransaction.on_conflict(self, error, exhausted=exhausted)
        else:
            Transaction.on_conflict(self, error, exhausted=exhausted)


async def commit_unrecorded(
    call: DurableCall,
    work: Callable[[Database], T],
    *,
    writes: bool,
    single: bool,
    repeatable: bool,
) -> T:
    """For a call from a step or from outside a workflow."""
    transaction: Transaction[T]
    if call.scope is None:
        transaction = Transaction(work, single=single, repeatable=repeatable)
    else:
        if call.scope.drafts is not None:
            await call.scope.drafts.flush_before_call(is_async=call.is_async)
        transaction = StepCallTransaction(
            call.scope, work, writes=writes, single=single, repeatable=repeatable
        )
    return await call.offload(transaction.commit)


async def commit_with_checkpoints(
    call: DurableCall, name: str, work: Callable[[Database], Outcomes], started: int | None = None
) -> Outcomes:
    """For a call from a body. If the work raises, its error becomes the checkpoint."""
    run = call.body
    if not run.may_work():
        await suspending.until_allowed(call)
    started = started or run.now()
    try:
        return await outside_body(call, CheckpointTransaction(call, name, work, started).commit)
    except Exception as error:
        outcome = Outcome.raising(error)
    await call.checkpoint(name, outcome, started)
    return {0: outcome}


async def try_shortcut(call: DurableCall, name: str, shortcut: Shortcut) -> Outcome | None:
    """After None, the call must be made in full, which also records any refusal.

    If the statement's answer is lost, the run ends and its replay finds out what happened.
    """
    run = call.body
    if call.id <= run.furthest_recorded or not run.may_work():
        return None

    def commit() -> Outcome | None:
        call_checkpoint = checkpoints.CallCheckpoint(
            caller=run.id,
            owner=run.claim.owner,
            after=run.latest_checkpoints.copy(),
            step=call.id,
            step_name=name,
            fingerprint=call.fingerprint(),
            now=run.now(),
        )
        outcome = BodyTransaction(
            run, lambda db: shortcut(db, call_checkpoint), single=True
        ).commit()
        if outcome is not None:
            run.latest_checkpoints.replace(call_checkpoint["after"], call.id)
        return outcome

    try:
        return await outside_body(call, commit)
    except Exception:
        return None


def look_up(call: DurableCall, query: Callable[[Database], T]) -> Work[T]:
    """Runs a query for a body's call, and saves no checkpoint. So a replay runs it again."""
    lookup = BodyTransaction(call.body, query, single=True, repeatable=True)
    return outside_body(call, lookup.commit)


async def outside_body(call: DurableCall, fn: Callable[[], T]) -> T:
    """Runs blocking database work, which the guard against a body's own queries must let pass."""

    def unguarded() -> T:
        token = current.set(None)
        try:
            return fn()
        finally:
            current.reset(token)

    if call.is_async and config().context:
        with context.captured_here():
            return await call.offload(unguarded)
    return await call.offload(unguarded)
