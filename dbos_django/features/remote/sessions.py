"""Runs work on a DBOS application whose tables are in another database than the engine's.

A worker has a few connections of its own to that database, so that its outage holds up few threads,
and those only briefly. All other code uses Django's connection, and joins its open transaction.
"""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeVar

import psycopg
from django.db import OperationalError, connections

from ... import failures, forks
from ...background import start_thread
from ...db import worker_connection
from ...db.django_connection import in_transaction
from ...db.session_pool import Session, SessionPool
from ...db.statements import Database, Row, Statement, as_json
from ...db.transactions import Transaction
from ...engine import thread_origins
from ...errors import SetupError
from .addresses import System
from .tables import Application, Tables, stand_ins

T = TypeVar("T")

_CONNECTIONS = 4
#: A connection is cut when the server has been silent for between one and two times this long.
_SILENCE_SECONDS = 10
_LEAST_REST_SECONDS = 0.25


class Unreachable(OperationalError):
    """The application's database is down, or cannot do its work. Trying again may help."""

    def __init__(self, database: str, error: BaseException) -> None:
        cause = failures.driver_error(error) or error
        super().__init__(f"The database {database!r} cannot be used: {failures.first_line(cause)}")
        self.error_type = type(cause).__name__


def run(system: System, work: Callable[[Application], T], *, writes: bool) -> T:
    """Runs work that is safe to repeat, and returns its result."""
    if (stand_in := stand_ins.get(system)) is not None:
        return work(stand_in)
    alias = system.database
    if alias not in connections or connections[alias].vendor != "postgresql":
        raise SetupError(
            f"remote() names the database {alias!r}, and DATABASES has no PostgreSQL database of "
            "that name. Add the DBOS application's system database to it."
        )
    transaction = Transaction(
        lambda db: work(Tables(db, system)), single=not writes, repeatable=True
    )
    if is_in_transaction(system):
        return transaction.join(connections[alias])
    if thread_origins.in_worker:
        remote = _pools.get(alias) or _pools.setdefault(alias, RemotePool(alias))
        return remote.run(transaction.work)
    try:
        return transaction.run_own(connections[alias])
    except OperationalError as error:
        raise Unreachable(alias, error) from error


def is_in_transaction(system: System) -> bool:
    """Returns whether this thread has a transaction open on the application's database."""
    return system not in stand_ins and in_transaction(connections[system.database])


class RemoteSession(Session, Database):
    """One of a worker's connections to an application's database."""

    def __init__(self, alias: str) -> None:
        super().__init__(worker_connection.connect(alias, "remote"))
        self._statements = 0

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        values = {k: as_json(v) if isinstance(v, list | dict) else v for k, v in parameters.items()}
        cursor = self.raw.execute(statement.text, values)
        self._statements += 1
        return cursor.fetchall() if cursor.description else []

    def transaction(self) -> AbstractContextManager[object]:
        return self.raw.transaction()  # type: ignore[no-any-return]

    def commit(self, work: Callable[[Database], T]) -> T:
        with self._cut_if_silent(), self.transaction():
            self.raw.execute(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '2s';"
                # If this process freezes, the server lets go of what it has locked.
                "SET LOCAL idle_in_transaction_session_timeout = '10s'"
            )
            return work(self)

    @contextmanager
    def _cut_if_silent(self) -> Iterator[None]:
        """Ends a query to a frozen server, which TCP's own timeouts would wait for for ever."""
        done = threading.Event()
        # A copy of the descriptor stays ours even if the driver closes its own.
        copy = socket.socket(fileno=os.dup(self.raw.fileno()))

        def watch() -> None:
            with copy, suppress(OSError):
                seen = self._statements
                while not done.wait(_SILENCE_SECONDS):
                    if seen == self._statements:
                        copy.shutdown(socket.SHUT_RDWR)
                    seen = self._statements

        start_thread("remote-watch", watch)
        try:
            yield
        finally:
            done.set()


class RemotePool:
    """A worker process's connections to one database, with a circuit breaker.

    After a failure, callers are refused at once for a while. Then one of them tries again.
    """

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self.pool = SessionPool[RemoteSession](_CONNECTIONS)
        self._lock = threading.Lock()
        self._failure: psycopg.Error | None = None
        self._rests_until = 0.0

    def run(self, work: Callable[[Database], T]) -> T:
        session = self.pool.take()
        try:
            with self._breaker():
                if session is not None:
                    began = time.monotonic()
                    try:
                        return session.commit(work)
                    except psycopg.Error:
                        # A connection that was dropped while it was idle is no outage.
                        if not session.raw.closed or time.monotonic() > began + 1:
                            raise
                session = RemoteSession(self._alias)
                return session.commit(work)
        finally:
            self.pool.give_back(None if session is None or session.raw.closed else session)

    @contextmanager
    def _breaker(self) -> Iterator[None]:
        """Turns the database's trouble into ``Unreachable``, and remembers it."""
        began, failure = time.monotonic(), None
        with self._lock:
            if self._failure is not None:
                if began < self._rests_until:
                    raise Unreachable(self._alias, self._failure)
                self._rests_until = math.inf  # The others are refused while this caller tries.
        try:
            yield
        except psycopg.Error as error:
            if failures.is_bad_session(error):
                self.pool.distrust()
            elif not failures.is_outage(error, engine_sql=True):
                raise
            # A missing privilege fails at once, and says nothing about other calls.
            failure = None if (error.sqlstate or "").startswith("42") else error
            raise Unreachable(self._alias, error) from error
        finally:
            with self._lock:
                now, self._failure = time.monotonic(), failure
                self._rests_until = now + max(_LEAST_REST_SECONDS, now - began)


_pools: dict[str, RemotePool] = {}
forks.on_fork(_pools.clear)


def close_idle() -> None:
    """Closes the connections that have not been used for a while."""
    for remote in list(_pools.values()):
        remote.pool.resize(_CONNECTIONS)
