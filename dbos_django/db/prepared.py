"""Speeds up the transactions that a worker opens for a workflow's durable calls and checkpoints.

It sends prepared statements through the libpq connection that lies under Django's, bypassing
Django's cursor. Calls made outside a workflow's body never use it, so that a project's monitoring
sees all of their queries.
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

# A session discards its cached query plans each time that our statements have taken this long. A
# plan that was made while a table was empty becomes slow as the table grows, and then soon goes. We
# cannot prevent such plans by changing the planner's settings, because these sessions also run the
# project's own queries.
_PLAN_SECONDS = 0.5

_sessions: WeakKeyDictionary[psycopg.Connection[Any], LibpqConnection] = WeakKeyDictionary()


class PreparedConnection(DjangoConnection):
    """A ``Database`` that saves round trips on Django's connection.

    It runs prepared statements. It sends BEGIN together with a transaction's first statement, and
    COMMIT together with its last.
    """

    def __init__(
        self, connection: BaseDatabaseWrapper, settings: dict[str, str], *, begin_at_once: bool
    ) -> None:
        """``settings`` are Postgres settings to apply to each transaction.

        Pass ``begin_at_once`` if the project's own code will run in the transaction. BEGIN is then
        sent straight away, instead of with the first statement.
        """
        super().__init__(connection)
        if (session := _sessions.get(raw := connection.connection)) is None:
            with connection.wrap_database_errors:
                session = _sessions[raw] = LibpqConnection(raw)
        self._session, self._settings = session, settings
        self._begin_at_once = begin_at_once
        #: SQL that has been held back, to be sent in front of the next statement.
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
        # This can be combined with ``atomic()``, because psycopg sends its own BEGIN or COMMIT only
        # if the state of the connection still calls for one.
        settings = [f"SET LOCAL {name} = '{value}'" for name, value in self._settings.items()]
        self._unsent = f"BEGIN ISOLATION LEVEL {isolation}; {';'.join(settings)}"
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
        """Sends the SQL that was held back before a query that goes through Django's cursor."""
        self._flush()
        return execute(*query)

    def _send(self, statement: Statement, parameters: dict[str, object], after: str) -> list[Row]:
        before, self._unsent = self._unsent, ""
        session, began = self._session, time.monotonic()
        if session.seconds_on_plans > _PLAN_SECONDS:
            session.seconds_on_plans = 0
            before += "; DISCARD PLANS"
        try:
            with self.connection.wrap_database_errors:
                return session.run(statement, parameters, before, after)
        except ProgrammingError as error:
            self._explain(error)
            raise
        finally:
            session.seconds_on_plans += time.monotonic() - began
