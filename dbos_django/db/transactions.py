"""Runs a database transaction, and retries it after a conflict or a broken connection."""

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
from . import thread_connections
from .django_connection import DjangoConnection, engine_connection, in_transaction
from .notifications import notifier
from .statements import Database

logger = logging.getLogger("dbos_django")

T = TypeVar("T")
Hook = Callable[[], object]

MAX_CONFLICTS = 10
MAX_OUTAGES = 3


class Transaction(Generic[T]):
    """A function, ``work``, that is to be committed on Django's connection.

    Call ``commit()`` to run it. If the caller has a transaction open, the work joins that one.
    Otherwise it gets its own, which is retried after a deadlock or a broken connection.

    This class serves callers outside a workflow. The subclasses in ``engine.run_transactions`` add
    the ownership check and checkpoints, and keep outages from reaching a workflow's code.
    """

    #: True if ``was_committed`` can tell what happened when the connection broke during COMMIT.
    can_check_commit = False
    #: The work is the engine's own, so on a worker it need not wait behind steps for a session.
    is_brief = True

    def __init__(
        self,
        work: Callable[[Database], T],
        *,
        single: bool = False,
        repeatable: bool = False,
        isolation: str = "READ COMMITTED",
    ) -> None:
        self.work, self.isolation = work, isolation
        #: True if each statement of the work is valid alone, so it needs no BEGIN or savepoint.
        self.single = single
        #: True if the work recognises its own earlier effects, so running it twice is harmless.
        self.repeatable = repeatable
        # The state of the current try: psycopg's connection, and whether the work may have
        # committed.
        self._raw: Any = None
        self._committing = False
        #: The result and the on-commit hooks of the last try that got as far as its commit.
        self._sent: tuple[T, list[Hook]] | None = None

    def commit(self) -> T:
        """Runs the work and returns its result."""
        connection = engine_connection()
        with thread_connections.engine_settings(connection):
            if in_transaction(connection):
                return self.join(connection)
            return self.run_own(connection)

    def join(self, connection: BaseDatabaseWrapper) -> T:
        """Runs the work inside the caller's open transaction, where it cannot be retried.

        A savepoint keeps an error in the work from breaking the caller's transaction.
        """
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
        """Runs the work in a transaction of its own, with retries."""
        with thread_connections.same_session(connection, urgent=self.is_brief):
            self._try_until_known(connection)
        assert self._sent is not None
        result, hooks = self._sent
        self.after_commit()
        run_hooks(hooks)
        return result

    def _try_until_known(self, connection: BaseDatabaseWrapper) -> None:
        conflicts = outages = 0
        # True while an earlier try may have committed without our hearing of it.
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
                    if failures.has_bad_session(error):
                        # Otherwise a long-running script would stay connected to a server that has
                        # become a standby.
                        self.disconnect(connection, error)
                    raise
            self.pause(conflicts + outages)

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
            # We run the on_commit hooks ourselves. If Django ran them, an exception from a hook
            # would look like a failed commit.
            self._sent = result, hooks + take_hooks(db.connection, 0)
            self._committing = True
            self.finish(db, result)

    # Subclasses extend the following methods, which are the stages of one try.

    def session(self, connection: BaseDatabaseWrapper) -> DjangoConnection:
        """Returns the ``Database`` that the work is given."""
        return DjangoConnection(connection)

    def before(self, db: DjangoConnection) -> None:
        """Runs before the transaction or the savepoint is opened."""

    def run_work(self, db: DjangoConnection) -> T:
        return self.work(db)

    def finish(self, db: DjangoConnection, result: T) -> None:
        """Runs after the work, as the last thing before the commit."""

    def run_joined(self, db: DjangoConnection) -> T:
        result = self.run_work(db)
        self.finish(db, result)
        return result

    def was_committed(self, db: DjangoConnection) -> bool:
        """Returns whether the try whose connection broke has committed after all."""
        raise NotImplementedError

    def after_commit(self) -> None:
        """Runs once the work has committed, or has become part of the caller's transaction."""

    # Subclasses override the following methods, which decide how errors are handled.

    def is_outage(self, error: Exception) -> bool:
        """Returns whether to reconnect and retry. A broken connection is retried in any case."""
        return False

    def disconnect(self, connection: BaseDatabaseWrapper, error: Exception) -> None:
        if self._raw is not None:
            self._raw.close()  # Django's pool would otherwise hand the session out again.
        connection.close()

    def has_tried_enough(self, outages: int) -> bool:
        return outages >= MAX_OUTAGES

    def on_conflict(self, error: Exception, *, exhausted: bool) -> None:
        """Handles a deadlock or the like. It returns to have the work retried, or else raises."""
        if exhausted and self.repeatable and self._sent is not None:
            raise self.give_up(error) from error
        if exhausted:
            raise TransactionConflict(
                f"The transaction was tried {MAX_CONFLICTS + 1} times, and each time it "
                f"conflicted with another transaction. The last error: {error}"
            ) from error

    def give_up(self, error: Exception) -> BaseException:
        """Returns the exception to raise when there will be no more tries."""
        if self._sent is not None or (self._committing and not self.repeatable):
            return OutcomeUnknown(
                "The connection broke during the commit, so the outcome is unknown. "
                "Check the workflow's status before you repeat the call."
            )
        return OperationalError(*error.args)

    def pause(self, tries: int) -> None:
        """Sleeps between tries, with exponential backoff and jitter."""
        time.sleep(random.uniform(0.5, 1) * min(0.005 * 2 ** min(tries, 10), 0.5))


def run_hooks(hooks: list[Hook]) -> None:
    for hook in hooks:
        try:
            hook()
        except Exception:
            logger.exception("An on_commit hook failed. Its transaction is still committed.")


def take_hooks(connection: BaseDatabaseWrapper, first: int) -> list[Hook]:
    """Removes and returns the ``on_commit`` hooks from index ``first`` on, for us to run."""
    hooks = [entry[1] for entry in connection.run_on_commit[first:]]
    del connection.run_on_commit[first:]
    return hooks


def is_broken(connection: BaseDatabaseWrapper) -> bool:
    """Returns whether the open transaction can only roll back."""
    status = connection.connection.pgconn.transaction_status
    return connection.needs_rollback or status == psycopg.pq.TransactionStatus.INERROR


def is_lock_timeout(error: Exception) -> bool:
    # A query with NOWAIT fails with 55P03 too. Its author wants to see that error, so it must not
    # be retried. The two differ in the function of the server that reports them.
    cause = error.__cause__
    if not isinstance(cause, psycopg.Error):
        return False
    return (cause.sqlstate, cause.diag.source_function) == ("55P03", "ProcessInterrupts")


def is_lost_race(error: Exception) -> bool:
    """Returns whether it is a serialization failure, a deadlock or a dropped prepared statement."""
    cause = error.__cause__
    return isinstance(cause, psycopg.Error) and cause.sqlstate in ("40001", "40P01", "26000")


def is_conflict(error: Exception) -> bool:
    """Returns whether the transaction may succeed if it is run again on the same connection."""
    return is_lost_race(error) or is_lock_timeout(error)
