"""One database transaction, retried until it is known to have committed or failed."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import psycopg
from django.db import DatabaseError, OperationalError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from ..conf import config
from ..errors import OutcomeUnknown, TransactionConflict, UsageError
from ..store.db import Db
from ..store.prepared import session
from ..store.session import Session, engine_connection, in_transaction
from . import manners, stops
from .hub import hub
from .run import Run
from .scope import StepScope

logger = logging.getLogger("dbos_django")

T = TypeVar("T")

MAX_CONFLICTS = 10
#: How often a caller with no workflow to fall back on tries to reach the database.
_MAX_RECONNECTS = 3


@dataclass(kw_only=True)
class Transaction(Generic[T]):
    work: Callable[[Db], T]
    #: The run on whose behalf it writes.
    run: Run | None = None
    #: Checks ownership after the work, and records the result.
    seal: Callable[[Db, T], None] | None = None
    #: After a commit whose answer was lost, says whether it happened.
    committed: Callable[[Db], bool] | None = None
    #: The work recognises its own effects, so running it twice is harmless.
    repeatable: bool = False
    #: Each statement of the work stands alone, so it needs neither BEGIN nor a savepoint.
    single: bool = False
    #: Set if the work is a user's ``@transaction`` function.
    step: StepScope | None = None
    isolation: str = "READ COMMITTED"

    _committing: bool = False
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
            return self._join(connection)
        if self.run is not None:
            manners.before_work()
        try:
            result, hooks = self._retry(connection)
            run_hooks(hooks)
        finally:
            if self.run is not None:
                manners.after_work()
        return result

    def _join(self, connection: BaseDatabaseWrapper) -> T:
        """In the caller's transaction nothing can be retried, and a refusal must not break it."""
        db = session(connection)
        enclosed = self.run is not None and self.run.host.enclosed and self.seal is not None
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
            self._committing, self._raw = False, None
            try:
                if uncertain and self._was_committed(connection):
                    break
                uncertain = False
                self._try(connection)
                break
            except Exception as error:
                unreachable = self._raw is None and isinstance(error, OperationalError)
                lost = self._raw is not None and self._raw.closed
                if unreachable or lost:
                    connection.close()
                elif self.run and self._from_body and _is_lock_timeout(error):
                    stop = stops.passed_on("needs a row that a transaction holds", self.run.now())
                    raise self.run.halt(stop) from error
                elif not _is_conflict(error):
                    if uncertain:
                        raise self._give_up(error) from error
                    raise
                if lost and self._committing and not self.repeatable:
                    if self.committed is None:
                        raise self._give_up(error, unknown=True) from error
                    uncertain = True
                # Work that keeps breaking its own connection has to end too, so that counts.
                conflicts += not unreachable
                outages += unreachable
                if unreachable and self._has_waited_enough(outages, began):
                    raise self._give_up(error, unknown=self._sent is not None) from error
                if conflicts > MAX_CONFLICTS:
                    if uncertain or (self._sent is not None and self.repeatable):
                        raise self._give_up(error, unknown=True) from error
                    raise TransactionConflict(
                        f"The transaction was tried {conflicts} times, and each time it lost to "
                        f"another or lost its connection. The last error: {error}"
                    ) from error
            time.sleep(random.uniform(0.5, 1) * min(0.005 * 2 ** min(conflicts + outages, 10), 0.5))
            if self.run is not None and self.run.lost:
                raise self.run.lose()
        assert self._sent is not None
        return self._sent

    def _has_waited_enough(self, outages: int, began: float) -> bool:
        if self.run is None:
            return outages >= _MAX_RECONNECTS
        return self.run.host.stopping or time.monotonic() > began + config().lease_seconds

    def _give_up(self, error: Exception, *, unknown: bool = False) -> BaseException:
        """A workflow's code never hears of it: the execution stops, and another replays."""
        if self.run is not None:
            logger.warning("Handing %r back after a database error: %s", self.run.id, error)
            return self.run.halt(stops.released())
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
            self.step.transactional = True
            try:
                result = self.work(db)
            finally:
                self.step.transactional = False
            _check_unbroken(db.connection, self.step.name)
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


def _server_error(error: Exception) -> psycopg.Error | None:
    cause = error.__cause__
    return cause if isinstance(error, DatabaseError) and isinstance(cause, psycopg.Error) else None


def _is_lock_timeout(error: Exception) -> bool:
    # 55P03 is also NOWAIT's error, which is the answer that its user asked for.
    cause = _server_error(error)
    return bool(
        cause and (cause.sqlstate, cause.diag.source_function) == ("55P03", "ProcessInterrupts")
    )


def _is_conflict(error: Exception) -> bool:
    cause = _server_error(error)
    # 26000: a prepared statement of ours was dropped.
    return bool(cause and cause.sqlstate in ("40001", "40P01", "26000")) or _is_lock_timeout(error)
