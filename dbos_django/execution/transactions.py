"""One database transaction, retried until it is known to have committed or failed."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import psycopg
from django.db import OperationalError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import failures
from ..conf import config
from ..errors import OutcomeUnknown, TransactionConflict, UsageError
from ..store.db import Db
from ..store.prepared import session
from ..store.session import Session, engine_connection, in_transaction
from . import manners, stops, threads
from .hub import hub
from .run import Run
from .scope import StepScope

logger = logging.getLogger("dbos_django")

T = TypeVar("T")

MAX_CONFLICTS = 10
#: How often a transaction is tried through an outage, before its caller or its workflow takes over.
_MAX_OUTAGES = 3


@dataclass(kw_only=True)
class Transaction(Generic[T]):
    work: Callable[[Db], T]
    #: The run on whose behalf it writes.
    run: Run | None = None
    #: Called ahead of each try.
    before: Callable[[Db], None] = lambda db: None
    #: Checks ownership after the work, and records the result.
    seal: Callable[[Db, T], None] | None = None
    #: After a commit whose answer was lost, says whether it happened.
    committed: Callable[[Db], bool] | None = None
    #: Called once it is known to have committed.
    on_commit: Callable[[], None] = lambda: None
    #: The work recognises its own effects, so running it twice is harmless.
    repeatable: bool = False
    #: Each statement of the work stands alone, so it needs neither BEGIN nor a savepoint.
    single: bool = False
    #: Set if the work is a user's ``@transaction`` function.
    step: StepScope | None = None
    isolation: str = "READ COMMITTED"

    _committing: bool = False
    #: The last error came out of the user's function, and not out of the engine's own SQL.
    _in_users_code: bool = False
    _raw: Any = None
    #: The result of the last try that reached its commit, and what is to follow that commit.
    _sent: tuple[T, list[Callable[[], object]]] | None = field(default=None, repr=False)

    @property
    def _from_body(self) -> bool:
        """It is an engine operation with a checkpoint, so the workflow can park in front of it."""
        return self.committed is not None and self.step is None

    def commit(self) -> T:
        connection = engine_connection()
        if in_transaction(connection):
            try:
                result = self._join(connection)
            except Exception as error:
                # A deadlock is for the transaction's owner to retry.
                if self.run is not None and self._is_outage(error) and not _is_lost_race(error):
                    raise self._give_up(error) from error
                raise
            self.on_commit()
            return result
        if self.run is not None:
            manners.before_work()
        try:
            result, hooks = self._retry(connection)
            self.on_commit()
            run_hooks(hooks)
        finally:
            if self.run is not None:
                manners.after_work()
        return result

    def _join(self, connection: BaseDatabaseWrapper) -> T:
        """In the caller's transaction nothing can be retried, and a refusal must not break it."""
        db = session(connection)
        enclosed = self.run is not None and self.run.host.enclosed and self.seal is not None
        self.before(db)
        hooks_before = len(connection.run_on_commit)
        if self.single and self.seal is None:
            result = self.work(db)
        else:
            with transaction.atomic(connection.alias):
                if (
                    self.run
                    and self.seal
                    and (bounds := self.run.host.transaction_settings(in_step=True))
                ):
                    # A step's own transaction is about to hold the row, so a takeover must find it.
                    db.execute(bounds)
                result = self._work(db)
                self._seal(db, result)
                if enclosed and self.step is not None:
                    connection.check_constraints()
        if db.news and connection.in_atomic_block:
            connection.on_commit(partial(hub.publish, db.news))
        if enclosed:
            run_hooks(take_hooks(connection, hooks_before))
        return result

    def _retry(self, connection: BaseDatabaseWrapper) -> tuple[T, list[Callable[[], object]]]:
        conflicts = outages = 0
        uncertain = False
        began = time.monotonic()
        while True:
            self._committing, self._in_users_code, self._raw = False, False, None
            try:
                if uncertain and self._was_committed(connection):
                    break
                uncertain = False
                self._try(connection)
                break
            except Exception as error:
                unreachable = self._raw is None and isinstance(error, OperationalError)
                lost = self._raw is not None and self._raw.closed
                if lost and self._committing and not self.repeatable:
                    uncertain = True
                if unreachable or lost or (self._is_outage(error) and not _is_conflict(error)):
                    outages += 1
                    self._reconnect(connection, error)
                    if (uncertain and self.committed is None) or self._is_enough(outages, began):
                        unknown = uncertain or self._sent is not None
                        raise self._give_up(error, unknown=unknown) from error
                elif self.run and self._from_body and _is_lock_timeout(error):
                    stop = stops.passed_on("needs a row that a transaction holds", self.run.now())
                    raise self.run.halt(stop) from error
                elif _is_conflict(error) and conflicts < MAX_CONFLICTS:
                    conflicts += 1
                elif uncertain or (_is_conflict(error) and self._is_engines_conflict(error)):
                    raise self._give_up(error, unknown=True) from error
                elif _is_conflict(error):
                    raise TransactionConflict(
                        f"The transaction was tried {conflicts + 1} times, and each time it lost "
                        f"to another. The last error: {error}"
                    ) from error
                else:
                    self._reconnect_if_read_only(connection, error)
                    raise
            time.sleep(random.uniform(0.5, 1) * min(0.005 * 2 ** min(conflicts + outages, 10), 0.5))
            if self.run is not None and self.run.lost:
                raise self.run.lose()
        assert self._sent is not None
        return self._sent

    def _is_outage(self, error: Exception) -> bool:
        """Whether a workflow must be kept from this error. Other callers get theirs as they are."""
        if self.run is None:
            return False
        # The abort of a step cancels whichever query is running, which is no fault of the server.
        scope = threads.where()
        aborted = isinstance(scope, StepScope) and scope.is_aborted
        users = self._in_users_code or (
            self.step is not None and failures.is_from_users_trigger(error)
        )
        return failures.is_outage(error, engine_sql=not (users or aborted))

    def _is_engines_conflict(self, error: Exception) -> bool:
        """Only the conflicts of a ``@transaction`` step's own queries are a workflow's errors."""
        if self.run is None:
            return self.repeatable and self._sent is not None
        return self.step is None or (_is_lock_timeout(error) and not self._in_users_code)

    def _reconnect(self, connection: BaseDatabaseWrapper, error: Exception) -> None:
        if self.run is not None:
            manners.after_outage(error)
        if self._raw is not None:
            self._raw.close()  # Django's pool would otherwise hand the session out again.
        connection.close()

    def _reconnect_if_read_only(self, connection: BaseDatabaseWrapper, error: Exception) -> None:
        """A script's or a service's connection to a standby would be kept for good."""
        if any(map(failures.is_bad_session, failures.engine_database_errors(error))):
            self._reconnect(connection, error)

    def _is_enough(self, outages: int, began: float) -> bool:
        if self.run is None or self.committed is not None:
            return outages >= _MAX_OUTAGES
        # This call is part of a step, and giving up would repeat the step's effects.
        return self.run.host.stopping or time.monotonic() > began + config().lease_seconds

    def _give_up(self, error: Exception, *, unknown: bool = False) -> BaseException:
        """A workflow's code never hears of it: the execution stops, and another replays."""
        if self.run is not None:
            return self.run.halt(stops.after_outage(self.run, error))
        if unknown:
            return OutcomeUnknown(
                "The connection broke during the commit, so the outcome is unknown. "
                "Check the workflow's status before you repeat the call."
            )
        return OperationalError(*error.args)

    def _session(self, connection: BaseDatabaseWrapper) -> Session:
        connection.close_if_health_check_failed()
        connection.ensure_connection()
        self._raw = connection.connection
        if self.run is None:
            return session(connection)
        return session(connection, self.run.host.transaction_settings(in_step=not self._from_body))

    def _was_committed(self, connection: BaseDatabaseWrapper) -> bool:
        assert self.committed is not None
        db = self._session(connection)
        with db.own_transaction("READ COMMITTED"):
            return self.committed(db)

    def _try(self, connection: BaseDatabaseWrapper) -> None:
        db = self._session(connection)
        hooks: list[Callable[[], object]] = [lambda: hub.publish(db.news)]
        if self.single and self.seal is None:
            self._committing = True
            self._sent = self.work(db), hooks
            return
        self.before(db)
        with db.own_transaction(self.isolation, eager=self.step is not None):
            result = self._work(db)
            # Left to Django, a hook that raised would look like a commit that failed.
            self._sent = result, hooks + take_hooks(connection, 0)
            self._committing = True
            self._seal(db, result)

    def _work(self, db: Session) -> T:
        if self.step is None:
            result = self.work(db)
        else:
            self._in_users_code = True
            self.step.transactional = threading.get_ident()
            try:
                result = self.work(db)
            finally:
                self.step.transactional = 0
            _check_unbroken(db.connection, self.step.name)
            self._in_users_code = False
        return result

    def _seal(self, db: Session, result: T) -> None:
        if self.seal is not None:
            self.seal(db, result)


def run_hooks(hooks: list[Callable[[], object]]) -> None:
    for hook in hooks:
        try:
            hook()
        except Exception:
            logger.exception("An on_commit hook failed. What it followed stays committed.")


def take_hooks(connection: BaseDatabaseWrapper, first: int) -> list[Callable[[], object]]:
    hooks = [entry[1] for entry in connection.run_on_commit[first:]]
    del connection.run_on_commit[first:]
    return hooks


def is_broken(connection: BaseDatabaseWrapper) -> bool:
    status = connection.connection.pgconn.transaction_status
    return connection.needs_rollback or status == psycopg.pq.TransactionStatus.INERROR


def _check_unbroken(connection: BaseDatabaseWrapper, step: str) -> None:
    """Django would roll back in silence, and the step would pass for done."""
    if is_broken(connection):
        raise UsageError(
            f"The @transaction step {step} caught a database error, or asked for a rollback, and "
            "then returned, so none of its writes can commit. Put the statement that may fail in "
            "its own `with transaction.atomic():`."
        ) from connection.rollback_exc


def _is_lock_timeout(error: Exception) -> bool:
    # 55P03 is also NOWAIT's error, which is the answer that its user asked for.
    cause = error.__cause__
    if not isinstance(cause, psycopg.Error):
        return False
    return (cause.sqlstate, cause.diag.source_function) == ("55P03", "ProcessInterrupts")


def _is_lost_race(error: Exception) -> bool:
    cause = error.__cause__
    # 26000: a prepared statement of ours was dropped.
    return isinstance(cause, psycopg.Error) and cause.sqlstate in ("40001", "40P01", "26000")


def _is_conflict(error: Exception) -> bool:
    return _is_lost_race(error) or _is_lock_timeout(error)
