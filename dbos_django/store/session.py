"""The store's view of Django's connection."""

import time
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from django.db import ProgrammingError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from ..conf import config
from ..errors import SetupError
from .db import Db, News, Row, Statement, as_json
from .wire import Wire

# These sessions also run users' queries, so the planner's settings are not ours to change.
# Instead plans are dropped now and then, before one made for an empty table can do harm.
_PLAN_SECONDS = 2

_wires: WeakKeyDictionary[psycopg.Connection[Any], Wire] = WeakKeyDictionary()
_planned_at: WeakKeyDictionary[Wire, float] = WeakKeyDictionary()


def engine_connection() -> BaseDatabaseWrapper:
    connection = connections[config().database]
    if connection.vendor != "postgresql":
        raise SetupError(
            f"Workflows need PostgreSQL, and the database {connection.alias!r} is "
            f"{connection.display_name}. Change its ENGINE, or set DBOS['DATABASE']."
        )
    return connection


def migrate_command() -> str:
    alias = config().database
    return "manage.py migrate" + ("" if alias == "default" else f" --database={alias}")


def in_transaction(connection: BaseDatabaseWrapper) -> bool:
    manual = connection.connection is not None and not connection.autocommit
    return connection.in_atomic_block or manual


class Session(Db):
    """Runs statements as any query of the project's, seen by its wrappers and its query log."""

    def __init__(self, connection: BaseDatabaseWrapper | None = None) -> None:
        self.connection = connection or engine_connection()
        self.news = News()

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        for name, value in parameters.items():
            if isinstance(value, list | dict):
                parameters[name] = as_json(value)
        return self.execute(statement.text, parameters)

    def begin(self, isolation: str) -> None:
        """Gives the outermost ``atomic()``, just entered, its isolation level."""
        self.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}")

    def transaction(self) -> AbstractContextManager[object]:
        return transaction.atomic(self.connection.alias)

    def execute(self, text: str, parameters: dict[str, Any] | None = None) -> list[Row]:
        try:
            with self.connection.cursor() as cursor:
                cursor.execute(text, parameters)
                return cursor.fetchall() if cursor.pgresult.nfields else []
        except ProgrammingError as error:
            missing = psycopg.errors.UndefinedTable | psycopg.errors.UndefinedFunction
            if isinstance(error.__cause__, missing):
                raise SetupError(
                    f"The workflow tables are missing from the database {self.connection.alias!r}. "
                    f"Run `{migrate_command()}`."
                ) from error
            raise


class PreparedSession(Session):
    """For a worker's threads, in transactions that the engine opens and so can retry."""

    def __init__(self, connection: BaseDatabaseWrapper, settings: str) -> None:
        super().__init__(connection)
        self._settings = settings
        connection.ensure_connection()
        raw = connection.connection
        if raw not in _wires:
            with connection.wrap_database_errors:
                _wires[raw] = Wire(raw)
        self._wire = _wires[raw]

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        with self.connection.wrap_database_errors:
            return self._wire.run(statement, parameters)

    def begin(self, isolation: str) -> None:
        # psycopg sends its own BEGIN only if the connection is still idle at the first query.
        script = f"BEGIN ISOLATION LEVEL {isolation}; {self._settings}"
        if (now := time.monotonic()) > _planned_at.get(self._wire, 0) + _PLAN_SECONDS:
            _planned_at[self._wire] = now
            script += "; DISCARD PLANS"
        with self.connection.wrap_database_errors:
            self._wire.script(script)
