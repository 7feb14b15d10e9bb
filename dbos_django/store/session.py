"""The store's view of Django's connection."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from django.db import DatabaseError, ProgrammingError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from ..conf import config
from ..errors import SetupError
from .db import Db, News, Row, Statement, as_json
from .wire import Wire

# These sessions also run users' queries, so the planner's settings are not ours to change.
# Instead plans are dropped now and then, before one made for an empty table can do harm.
_PLAN_SECONDS = 2

#: A session that has run a statement this often is a script's or a busy server's, and will again.
_USES_BEFORE_PREPARING = 20


@dataclass
class _State:
    """What is known about one of psycopg's connections."""

    wire: Wire | None = None
    planned_at: float = 0
    uses: int = 0


_states: WeakKeyDictionary[psycopg.Connection[Any], _State] = WeakKeyDictionary()


def _state_of(connection: BaseDatabaseWrapper) -> _State:
    connection.ensure_connection()
    return _states.get(connection.connection) or _states.setdefault(connection.connection, _State())


def _wire_of(connection: BaseDatabaseWrapper) -> Wire:
    state = _state_of(connection)
    if state.wire is None:
        with connection.wrap_database_errors:
            state.wire = Wire(connection.connection)
    return state.wire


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
        if statement.one_plan and self._may_prepare():
            return self._run_prepared(statement, parameters)
        return self.execute(statement.text, parameters)

    @contextmanager
    def own_transaction(self, isolation: str, *, eager: bool = False) -> Iterator[None]:
        """An outermost ``atomic()`` at this level. ``eager`` begins it at once, for users' code."""
        with self.transaction():
            self.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
            yield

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

    def _may_prepare(self) -> bool:
        """Only where nobody watches the queries, no pooler is in the way, and a retry is safe."""
        connection = self.connection
        if in_transaction(connection) or connection.execute_wrappers or connection.queries_logged:
            return False
        state = _state_of(connection)
        state.uses += 1
        return state.uses > _USES_BEFORE_PREPARING and _wire_of(connection).direct

    def _run_prepared(self, statement: Statement, parameters: dict[str, object]) -> list[Row]:
        raw = self.connection.connection
        threshold, raw.prepare_threshold = raw.prepare_threshold, 0
        values = [parameters[name] for name in statement.parameters]
        try:
            with self.connection.wrap_database_errors:
                return psycopg.RawCursor(raw).execute(statement.numbered, values).fetchall()
        except DatabaseError:
            _states[raw].uses = -sys.maxsize  # Somebody may have deallocated it.
            raise
        finally:
            raw.prepare_threshold = threshold


class PreparedSession(Session):
    """For a worker's threads, in transactions that the engine opens and so can retry.

    BEGIN travels with the first statement and COMMIT with the last.
    """

    def __init__(self, connection: BaseDatabaseWrapper, settings: str) -> None:
        super().__init__(connection)
        self._settings = settings
        self._state = _state_of(connection)
        self._wire = _wire_of(connection)
        self._opening = ""

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        return self._send(statement, parameters, "")

    def run_last(self, statement: Statement, /, **parameters: object) -> None:
        self._send(statement, parameters, "COMMIT")

    @contextmanager
    def own_transaction(self, isolation: str, *, eager: bool = False) -> Iterator[None]:
        # psycopg sends a BEGIN or a COMMIT of its own only if the connection still needs one.
        self._opening = f"BEGIN ISOLATION LEVEL {isolation}; {self._settings}"
        with self.transaction():
            if eager:
                self._open()
                yield
            else:
                with self.connection.execute_wrapper(self._open_first):
                    yield

    def _open(self) -> None:
        if opening := self._opening:
            self._opening = ""
            with self.connection.wrap_database_errors:
                self._wire.script(opening)

    def _open_first(self, execute: Callable[..., Any], *query: Any) -> Any:
        self._open()
        return execute(*query)

    def _send(self, statement: Statement, parameters: dict[str, object], after: str) -> list[Row]:
        before, self._opening = self._opening, ""
        if (now := time.monotonic()) > self._state.planned_at + _PLAN_SECONDS:
            self._state.planned_at = now
            before += "; DISCARD PLANS"
        with self.connection.wrap_database_errors:
            return self._wire.run(statement, parameters, before, after)
