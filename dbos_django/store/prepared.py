"""Django's connection with prepared statements, where those are safe and pay."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from django.db import ProgrammingError
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg.pq import TransactionStatus

from .db import Row, Statement
from .session import Session
from .wire import WaitingWire, Wire

# These sessions also run users' queries, so the planner's settings are not ours to change.
# Instead plans are dropped now and then, before one made for an empty table can do harm.
_PLAN_SECONDS = 2

#: A connection that has made this many calls is a script's or a busy server's, and will make more.
CALLS_BEFORE_PREPARING = 20


@dataclass
class _State:
    """What is known about one of psycopg's connections."""

    wire: Wire | None = None
    planned_at: float = 0
    calls: int = 0


_states: WeakKeyDictionary[psycopg.Connection[Any], _State] = WeakKeyDictionary()


def session(connection: BaseDatabaseWrapper, settings: str | None = None) -> Session:
    """For one call. ``settings`` is the SQL with which a worker bounds a transaction of its own."""
    connection.ensure_connection()
    raw = connection.connection
    state = _states.get(raw) or _states.setdefault(raw, _State())
    state.calls += 1
    if not (settings or (state.calls > CALLS_BEFORE_PREPARING and _is_plain(connection))):
        return Session(connection)
    if state.wire is None:
        with connection.wrap_database_errors:
            state.wire = Wire(raw) if settings else WaitingWire(raw)
    if settings or state.wire.prepares:
        return PreparedSession(connection, state, settings or "")
    return Session(connection)


def _is_plain(connection: BaseDatabaseWrapper) -> bool:
    """Nobody watches the queries, and neither Django nor psycopg would add to one or refuse it."""
    raw = connection.connection
    return (
        not (connection.execute_wrappers or connection.queries_logged or connection.needs_rollback)
        # Tenant backends set the search path there.
        and type(connection)._cursor is BaseDatabaseWrapper._cursor  # type: ignore[attr-defined]
        and (raw.isolation_level, raw.read_only, raw.deferrable) == (None, None, None)
        and raw.pgconn.transaction_status in (TransactionStatus.IDLE, TransactionStatus.INTRANS)
        and not raw.pgconn.pipeline_status
    )


class PreparedSession(Session):
    """BEGIN travels with a transaction's first statement, and COMMIT with its last."""

    def __init__(self, connection: BaseDatabaseWrapper, state: _State, settings: str) -> None:
        super().__init__(connection)
        assert state.wire is not None
        self._state, self._wire, self._settings = state, state.wire, settings
        #: SQL that is to go ahead of whatever is sent next.
        self._unsent = ""
        #: The transaction is the engine's, which can retry it.
        self._is_own = False

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        return self._send(statement, parameters, "")

    def post(self, statement: Statement, /, **parameters: object) -> None:
        if not (self._is_own and self._wire.prepares):
            self.run(statement, **parameters)
            return
        with self.connection.wrap_database_errors:
            self._unsent += "; " + self._wire.as_text(statement, parameters)

    def run_last(self, statement: Statement, /, **parameters: object) -> None:
        self._send(statement, parameters, "COMMIT" * self._is_own)

    @contextmanager
    def own_transaction(self, isolation: str, *, eager: bool = False) -> Iterator[None]:
        # psycopg sends a BEGIN or a COMMIT of its own only if the connection still needs one.
        self._unsent = f"BEGIN ISOLATION LEVEL {isolation}; {self._settings}"
        self._is_own = True
        with self.transaction():
            if eager:
                self._flush()
                yield
            else:
                with self.connection.execute_wrapper(self._flush_first):
                    yield
            if not self.connection.needs_rollback:
                self._flush("; COMMIT")

    def _flush(self, after: str = "") -> None:
        if unsent := self._unsent:
            self._unsent = ""
            with self.connection.wrap_database_errors:
                self._wire.script(unsent + after)

    def _flush_first(self, execute: Callable[..., Any], *query: Any) -> Any:
        self._flush()
        return execute(*query)

    def _send(self, statement: Statement, parameters: dict[str, object], after: str) -> list[Row]:
        before, self._unsent = self._unsent, ""
        if (now := time.monotonic()) > self._state.planned_at + _PLAN_SECONDS:
            self._state.planned_at = now
            before += "; DISCARD PLANS"
        raw = self.connection.connection
        try:
            with self.connection.wrap_database_errors:
                if self._is_own or raw.autocommit:
                    return self._wire.run(statement, parameters, before, after)
                # psycopg leaves the caller's BEGIN for the first query, which this may be.
                begin = "BEGIN" * (raw.pgconn.transaction_status == TransactionStatus.IDLE)
                return self._wire.run_enclosed(statement, parameters, begin + before)
        except ProgrammingError as error:
            self._explain(error)
            raise
