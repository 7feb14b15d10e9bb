"""A database transaction that is retried until it is known to have committed or failed."""

import logging
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import psycopg
from django.db import OperationalError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import failures
from ..errors import OutcomeUnknown, TransactionConflict
from .django_connection import DjangoConnection, engine_connection, in_transaction
from .notifications import notifier
from .statements import Database

logger = logging.getLogger("dbos_django")

T = TypeVar("T")
Hook = Callable[[], object]

MAX_CONFLICTS = 10
MAX_OUTAGES = 3


class Transaction(Generic[T]):
    """Runs ``work`` on Django's connection: in the caller's open transaction, or in a new one.

    This class serves callers outside a workflow. The engine's subclasses add ownership checks and
    checkpoints, and keep outages from reaching a workflow.
    """

    #: Whether ``was_committed`` can find out about a commit whose answer was lost.
    can_check_commit = False

    def __init__(
        self,
        work: Callable[[Database], T],
        *,
        single: bool = False,
        repeatable: bool = False,
        isolation: str = "READ COMMITTED",
    ) -> None:
        self.work, self.isolation = work, isolation
        #: Each statement of the work stands alone, so it needs neither BEGIN nor a savepoint.
        self.single = single
        #: The work recognises its own effects, so running it twice is harmless.
        self.repeatable = repeatable
        # About the current try: psycopg's connection, and whether the work may have committed.
        self._raw: Any = None
        self._committing = False
        #: The result of the last try that reached its commit, and what is to follow that commit.
        self._sent: tuple[T, list[Hook]] | None = None

    def commit(self) -> T:
        connection = engine_connection()
        return self.join(connection) if in_transaction(connection) else self.run_own(connection)

    def join(self, connection: BaseDatabaseWrapper) -> T:
        """In the caller's transaction nothing can be retried, and a refusal must not break it."""
        db = DjangoConnection(connection)
        if self.single:
            result = self.work(db)
        else:
            self.before(db)
            with transaction.atomic(connection.alias):
                result = self.run_joined(db)
        if db.effects and connection.in_atomic_block:
            connection.on_commit(partial(notifier.publish, db.effects))
        self.after_commit()
        return result

    def run_own(self, connection: BaseDatabaseWrapper) -> T:
        conflicts = outages = 0
        uncertain = False
        while True:
            self._raw, self._committing = None, False
            try:
                if not (uncertain and self.was_committed(self._connect(connection))):
                    uncertain = False
                    self._try(self._connect(connection))
                break
            except Exception as error:
                unreachable = self._raw is None and isinstance(error, OperationalError)
                lost = self._raw is not None and self._raw.closed
                uncertain |= lost and self._committing and not self.repeatable
                if unreachable or lost or (self.is_outage(error) and not is_conflict(error)):
                    outages += 1
                    self.disconnect(connection, error)
                    if (uncertain and not self.can_check_commit) or self.has_tried_enough(outages):
                        raise self.give_up(error) from error
                elif is_conflict(error):
                    conflicts += 1
                    self.on_conflict(error, exhausted=conflicts > MAX_CONFLICTS)
                elif uncertain:
                    raise self.give_up(error) from error
                else:
                    if any(map(failures.is_bad_session, failures.engine_database_errors(error))):
                        self.disconnect(connection, error)  # Or a script would stay on a standby.
                    raise
            self.pause(conflicts + outages)
        assert self._sent is not None
        result, hooks = self._sent
        self.after_commit()
        run_hooks(hooks)
        return result

    def _connect(self, connection: BaseDatabaseWrapper) -> DjangoConnection:
        connection.close_if_health_check_failed()
        connection.ensure_connection()
        self._raw = connection.connection
        return self.session(connection)

    def _try(self, db: DjangoConnection) -> None:
        hooks: list[Hook] = [lambda: notifier.publish(db.effects)]
        if self.single:
            self._committing = True
            self._sent = self.work(db), hooks
            return
        self.before(db)
        with db.own_transaction(self.isolation):
            result = self.run_work(db)
            # Left to Django, a hook that raised would look like a commit that failed.
            self._sent = result, hooks + take_hooks(db.connection, 0)
            self._committing = True
            self.finish(db, result)

    # The stages of one try, for subclasses to extend.

    def session(self, connection: BaseDatabaseWrapper) -> DjangoConnection:
        return DjangoConnection(connection)

    def before(self, db: DjangoConnection) -> None:
        """Called ahead of the transaction or the savepoint."""

    def run_work(self, db: DjangoConnection) -> T:
        return self.work(db)

    def finish(self, db: DjangoConnection, result: T) -> None:
        """Called as the last thing before the commit."""

    def run_joined(self, db: DjangoConnection) -> T:
        result = self.run_work(db)
        self.finish(db, result)
        return result

    def was_committed(self, db: DjangoConnection) -> bool:
        raise NotImplementedError

    def after_commit(self) -> None:
        """Called once the work is known to have committed, or has joined the caller's."""

    # What to do about errors, for subclasses to change.

    def is_outage(self, error: Exception) -> bool:
        """Which errors, besides a broken connection, are worth another try on a new one."""
        return False

    def disconnect(self, connection: BaseDatabaseWrapper, error: Exception) -> None:
        if self._raw is not None:
            self._raw.close()  # Django's pool would otherwise hand the session out again.
        connection.close()

    def has_tried_enough(self, outages: int) -> bool:
        return outages >= MAX_OUTAGES

    def on_conflict(self, error: Exception, *, exhausted: bool) -> None:
        """Returns if the transaction is to be tried again."""
        if exhausted and self.repeatable and self._sent is not None:
            raise self.give_up(error) from error
        if exhausted:
            raise TransactionConflict(
                f"The transaction was tried {MAX_CONFLICTS + 1} times, and each time it lost to "
                f"another. The last error: {error}"
            ) from error

    def give_up(self, error: Exception) -> BaseException:
        """The exception for the caller, when the database cannot be reached."""
        if self._sent is not None or (self._committing and not self.repeatable):
            return OutcomeUnknown(
                "The connection broke during the commit, so the outcome is unknown. "
                "Check the workflow's status before you repeat the call."
            )
        return OperationalError(*error.args)

    def pause(self, tries: int) -> None:
        time.sleep(random.uniform(0.5, 1) * min(0.005 * 2 ** min(tries, 10), 0.5))


def in_one_transaction(fn: Callable[[], T]) -> T:
    """Commits the calls and the ORM writes that ``fn`` makes together, with the usual retries."""
    return Transaction(lambda db: fn()).commit()


def run_hooks(hooks: list[Hook]) -> None:
    for hook in hooks:
        try:
            hook()
        except Exception:
            logger.exception("An on_commit hook failed. What it followed stays committed.")


def take_hooks(connection: BaseDatabaseWrapper, first: int) -> list[Hook]:
    """Removes the ``on_commit`` callbacks from this index on, for the engine to run itself."""
    hooks = [entry[1] for entry in connection.run_on_commit[first:]]
    del connection.run_on_commit[first:]
    return hooks


def is_broken(connection: BaseDatabaseWrapper) -> bool:
    """Whether the open transaction can only roll back."""
    status = connection.connection.pgconn.transaction_status
    return connection.needs_rollback or status == psycopg.pq.TransactionStatus.INERROR


def is_lock_timeout(error: Exception) -> bool:
    # 55P03 is also NOWAIT's error, which is the answer that its user asked for.
    cause = error.__cause__
    if not isinstance(cause, psycopg.Error):
        return False
    return (cause.sqlstate, cause.diag.source_function) == ("55P03", "ProcessInterrupts")


def is_lost_race(error: Exception) -> bool:
    """A serialization failure or a deadlock, or else a prepared statement that was dropped."""
    cause = error.__cause__
    return isinstance(cause, psycopg.Error) and cause.sqlstate in ("40001", "40P01", "26000")


def is_conflict(error: Exception) -> bool:
    return is_lost_race(error) or is_lock_timeout(error)
