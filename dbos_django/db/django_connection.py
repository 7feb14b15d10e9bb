"""Runs the engine's SQL statements on Django's ordinary database connection."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
from django.db import ProgrammingError, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from ..conf import config
from ..errors import SetupError
from .statements import Database, PostCommitEffects, Row, Statement, as_json


def engine_connection() -> BaseDatabaseWrapper:
    """Returns this thread's connection to the database that holds the workflow tables."""
    connection = connections[config().database]
    if connection.vendor != "postgresql":
        raise SetupError(
            f"Workflows need PostgreSQL, and the database {connection.alias!r} is "
            f"{connection.display_name}. Change its ENGINE, or set DBOS['DATABASE']."
        )
    return connection


def may_hold_tables(connection: BaseDatabaseWrapper) -> bool:
    """Returns whether ``migrate`` creates the workflow tables in this database."""
    is_postgres = connection.vendor == "postgresql"
    return is_postgres and router.allow_migrate(connection.alias, "dbos_django")


def migrate_command() -> str:
    """Returns the command that creates the workflow tables, for use in a message."""
    alias = config().database
    return "manage.py migrate" + ("" if alias == "default" else f" --database={alias}")


def in_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Returns whether the connection is inside ``atomic()`` or has autocommit turned off."""
    manual = connection.connection is not None and not connection.autocommit
    return connection.in_atomic_block or manual


def in_test_case(connection: BaseDatabaseWrapper) -> bool:
    """Returns whether the innermost ``atomic()`` is the one that a test is wrapped in.

    Django uses the same flag to allow ``atomic(durable=True)`` in a ``TestCase``.
    """
    return any(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks[-1:])


@contextmanager
def atomic_like_test_case(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """Opens an ``atomic()`` block that the code inside it need not know of."""
    with transaction.atomic(connection.alias):
        connection.atomic_blocks[-1]._from_testcase = True  # type: ignore[attr-defined]
        yield


class DjangoConnection(Database):
    """A ``Database`` that uses Django's cursor, so query logs and wrappers see every statement."""

    def __init__(self, connection: BaseDatabaseWrapper | None = None) -> None:
        self.connection = connection or engine_connection()
        self.effects = PostCommitEffects()

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        for name, value in parameters.items():
            if isinstance(value, list | dict):
                parameters[name] = as_json(value)
        return self.execute(statement.text, parameters)

    @contextmanager
    def own_transaction(self, isolation: str) -> Iterator[None]:
        """Opens an outermost ``atomic()`` block at the given isolation level."""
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
            self._explain(error)
            raise

    def _explain(self, error: ProgrammingError) -> None:
        """Raises ``SetupError`` if the error means that the migrations have not been run."""
        missing = psycopg.errors.UndefinedTable | psycopg.errors.UndefinedFunction
        if isinstance(error.__cause__, missing):
            raise SetupError(
                f"The workflow tables are missing from the database {self.connection.alias!r}. "
                f"Run `{migrate_command()}`."
            ) from error
