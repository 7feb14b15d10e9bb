"""Database functions, which let a call from users' code finish in one round trip.

Postgres plans a statement that comes through Django's cursor each time that it is sent. A PL/pgSQL
function keeps its plans for the session, and can run several statements. Unlike a prepared
statement, it also works behind PgBouncer in transaction mode.

A feature defines its functions beside its other SQL, and ``migrate`` creates them. A function's
name ends in a digest of its definition, so during a rolling deploy each version of the package
calls its own functions.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations import Migration

from .django_connection import DjangoConnection, may_hold_tables
from .statements import Database, Row, Statement, among
from .transactions import Transaction

T = TypeVar("T")

#: Every function that the package defines.
FUNCTIONS: list["Function"] = []

# A plan lasts as long as the session, so it must still be good when a table that was empty has
# grown. These settings apply only while the function runs.
_PLANNER_SETTINGS = (
    "SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan"
)


class Function:
    """A PL/pgSQL function. ``returns`` is a type, such as ``bool`` or ``TABLE (id text)``.

    As in a ``Statement``, the body names each parameter with a cast: ``%(id)s::text``. Pass
    ``searches=False`` if it only inserts. It then needs no planner settings, which take time.
    """

    def __init__(self, name: str, returns: str, body: str, *, searches: bool = True) -> None:
        self.name = name
        self._returns_rows = returns.startswith("TABLE")
        text = _without_label(Statement(name, body))
        #: Each parameter's type, in the order of the function's arguments.
        self.types: dict[str, str] = dict(sorted(re.findall(r"%\((\w+)\)s::(\w+)", text)))
        text %= {parameter: f"${number}" for number, parameter in enumerate(self.types, 1)}
        parameters = ", ".join(f'"{parameter}" {type}' for parameter, type in self.types.items())
        settings = _PLANNER_SETTINGS if searches else ""
        #: What follows the name in CREATE FUNCTION.
        self.definition = (
            f"({parameters}) RETURNS {returns} LANGUAGE plpgsql {settings} "
            f"AS $$ #variable_conflict use_column {text} $$"
        )
        self.sql_name = f"dbos_{name}_{hashlib.sha256(self.definition.encode()).hexdigest()[:8]}"
        self._calls: dict[tuple[object, ...], Statement] = {}
        FUNCTIONS.append(self)

    def run(self, db: Database, /, **arguments: object) -> list[Row]:
        """Calls the function. A parameter that is left out is NULL."""
        return db.run(self._call(tuple(arguments), ""), **arguments)

    def run_if_read_committed(self, db: Database, /, **arguments: object) -> list[Row]:
        """Calls the function at READ COMMITTED. At a higher level it does nothing.

        A function that waits for a lock must then see what the lock's holder committed. At the
        higher levels it would still see the snapshot from before the wait.
        """
        condition = "WHERE current_setting('transaction_isolation') = 'read committed'"
        return db.run(self._call(tuple(arguments), condition), **arguments)

    def _call(self, given: tuple[str, ...], condition: str) -> Statement:
        if (statement := self._calls.get((given, condition))) is None:
            # A worker prepares statements by name, so each form of the call needs its own.
            form = sum(2 << index for index, name in enumerate(self.types) if name not in given)
            form += bool(condition)
            name = f"{self.name}_{form:x}" if form else self.name
            statement = Statement(name, f"{self._select(given)} {condition}")
            self._calls[given, condition] = statement
        return statement

    def _select(self, given: tuple[str, ...]) -> str:
        # Django puts a number into the text, where a cast would bind more tightly than its sign.
        arguments = (
            f"(%({name})s)::{type}" if name in given else "NULL"
            for name, type in self.types.items()
        )
        call = f"{self.sql_name}({', '.join(arguments)})"
        return f"SELECT * FROM {call}" if self._returns_rows else f"SELECT {call}"


def inline(statement: Statement, **expressions: str) -> str:
    """Returns a statement's SQL for a function's body, with expressions for some parameters.

    Its other parameters become parameters of the function. For a list, which is JSON, pass
    ``to_json(variable)``. Where the statement only needs an array, it then reads the variable.
    """
    text = re.sub(
        r"%\((\w+)\)s",
        lambda found: f"({expressions[found[1]]})" if found[1] in expressions else found[0],
        _without_label(statement),
    )
    return _AMONG_AN_ARRAY.sub(r"ANY(\1)", text)


_AMONG_AN_ARRAY = re.compile(
    re.escape(among("ids") % {"ids": "(to_json(VARIABLE))"}).replace("VARIABLE", r"(\w+)")
)


def _without_label(statement: Statement) -> str:
    return statement.text.partition("*/ ")[2]


class FunctionCall(Transaction[T]):
    """Calls one function with no transaction around it, so that sending the call commits it."""

    def __init__(self, work: Callable[[Database], T], *, repeatable: bool) -> None:
        super().__init__(work, single=True, repeatable=repeatable)

    def session(self, connection: BaseDatabaseWrapper) -> DjangoConnection:
        # If the server closed the connection while it was idle, find out before the call is sent,
        # while it is still safe to reconnect. The first read gets the server's last message and
        # the second gets the end of the stream. Neither waits.
        with connection.wrap_database_errors:
            connection.connection.pgconn.consume_input()
            connection.connection.pgconn.consume_input()
        return super().session(connection)


# The functions go in the schema that holds the tables, so any search path finds both or neither.
# If the tables are about to be created, they will go in the current schema.
_SCHEMA = """
    SELECT coalesce(
        (
            SELECT relnamespace::regnamespace::text FROM pg_class
            WHERE oid = to_regclass('dbos_workflow_status')
        ),
        CASE WHEN %s THEN quote_ident(current_schema()) END
    )
"""
_INSTALLED = "SELECT proname FROM pg_proc WHERE pronamespace = %s::text::regnamespace"


def install(using: str, plan: Sequence[tuple[Migration, bool]] = (), **kwargs: Any) -> None:
    """Creates the functions that a database lacks.

    It runs before each ``migrate``, so that a project's data migration can start workflows, and
    again afterwards, when the tables' schema is certain.
    """
    connection = connections[using]
    if not may_hold_tables(connection) or any(backwards for _, backwards in plan):
        return
    with connection.cursor() as cursor:
        cursor.execute(_SCHEMA, [any(each.app_label == "dbos_django" for each, _ in plan)])
        if (schema := cursor.fetchone()[0]) is None:
            return
        cursor.execute(_INSTALLED, [schema])
        installed = {name for (name,) in cursor.fetchall()}
        for function in FUNCTIONS:
            if function.sql_name not in installed:
                name = f"{schema}.{function.sql_name}"
                cursor.execute(f"CREATE OR REPLACE FUNCTION {name}{function.definition}")
