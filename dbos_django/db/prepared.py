"""The fast path for the transactions that a worker opens for a body's calls and checkpoints.

It borrows the libpq connection under Django's. Calls from users' code never come this way, so that
their monitoring sees every query.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from django.db import ProgrammingError
from django.db.backends.base.base import BaseDatabaseWrapper

from .django_connection import DjangoConnection
from .libpq import LibpqConnection
from .statements import Row, Statement

# These sessions also run users' queries, so the planner's settings are not ours to change.
# Instead plans are dropped now and then, before one made for an empty table can do harm.
_PLAN_SECONDS = 2

_sessions: WeakKeyDictionary[psycopg.Connection[Any], LibpqConnection] = WeakKeyDictionary()


class PreparedConnection(DjangoConnection):
    """Runs prepared statements. BEGIN travels with the first one, and COMMIT with the last."""

    def __init__(
        self, connection: BaseDatabaseWrapper, settings: dict[str, str], *, begin_at_once: bool
    ) -> None:
        """``settings`` follow each BEGIN. Users' code needs ``begin_at_once``."""
        super().__init__(connection)
        raw = connection.connection
        with connection.wrap_database_errors:
            self._session = _sessions.get(raw) or _sessions.setdefault(raw, LibpqConnection(raw))
        self._settings = ";".join(f"SET LOCAL {name} = '{v}'" for name, v in settings.items())
        self._begin_at_once = begin_at_once
        #: SQL that is to go ahead of whatever is sent next.
        self._unsent = ""
        self._in_transaction = False

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        return self._send(statement, parameters, "")

    def run_deferred(self, statement: Statement, /, **parameters: object) -> None:
        if not (self._in_transaction and self._session.prepares):
            self.run(statement, **parameters)
            return
        with self.connection.wrap_database_errors:
            self._unsent += "; " + self._session.as_text(statement, parameters)

    def run_last(self, statement: Statement, /, **parameters: object) -> None:
        self._send(statement, parameters, "COMMIT" if self._in_transaction else "")

    @contextmanager
    def own_transaction(self, isolation: str) -> Iterator[None]:
        # psycopg sends a BEGIN or a COMMIT of its own only if the connection still needs one.
        self._unsent = f"BEGIN ISOLATION LEVEL {isolation}; {self._settings}"
        self._in_transaction = True
        with self.transaction():
            if self._begin_at_once:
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
                self._session.script(unsent + after)

    def _flush_first(self, execute: Callable[..., Any], *query: Any) -> Any:
        self._flush()
        return execute(*query)

    def _send(self, statement: Statement, parameters: dict[str, object], after: str) -> list[Row]:
        before, self._unsent = self._unsent, ""
        if (now := time.monotonic()) > self._session.planned_at + _PLAN_SECONDS:
            self._session.planned_at = now
            before += "; DISCARD PLANS"
        try:
            with self.connection.wrap_database_errors:
                return self._session.run(statement, parameters, before, after)
        except ProgrammingError as error:
            self._explain(error)
            raise
