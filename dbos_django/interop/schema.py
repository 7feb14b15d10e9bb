"""Creating, refreshing and dropping the ``dbos`` schema, whose SQL is in ``sql/``."""

import re
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from django.core.management.base import CommandError
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.operations.base import Operation

from ..db.statements import Statement
from ..features import compensation
from ..features.lifecycle import cancelling, deleting, resuming

#: These become the functions ``dbos._<name>``, so that a client's cancel, resume and delete are
#: the engine's own. ``refresh`` carries any change to a database. A change of name or of
#: parameters changes the callers in ``sql/`` too.
ENGINE_STATEMENTS = (
    cancelling.CANCEL,
    resuming.LEAVE_QUEUE,
    resuming.RETAKE_KEYS,
    resuming.REQUEUE,
    deleting.DELETE,
    deleting.TELL_WAITERS,
    deleting.ORPHAN,
    compensation.ENQUEUE_UNDO,
)

_OCCUPANTS = """
    SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('dbos')
    UNION SELECT proname FROM pg_proc WHERE pronamespace = to_regnamespace('dbos')
    ORDER BY 1 LIMIT 3
"""

_INSTALLED = """
    SELECT proname, prosrc, coalesce(proargnames, '{}') FROM pg_proc
    WHERE pronamespace = to_regnamespace('dbos')
"""

_SCRIPTS = ("arrivals", "management", "forks", "functions")

# In the scripts, only a new statement or its comment starts a line with one of these words.
_STATEMENT_START = re.compile(r"^(?=CREATE |ALTER |DROP |-- )", re.MULTILINE)
_FUNCTION = re.compile(r"FUNCTION dbos\.(\w+)\(.*?\$\$(.*)\$\$", re.DOTALL)


def _body(statement: Statement) -> str:
    # Parameters go in the order of their names, so that rewording a statement keeps its signature.
    numbers = {name: f"${n}" for n, name in enumerate(sorted(statement.parameters), 1)}
    return statement.text % numbers


def _as_function(statement: Statement) -> str:
    # Every parameter carries a cast in the statement, so text serves for all of them.
    parameters = ", ".join(f'"{name}" text' for name in sorted(statement.parameters))
    return (
        f"CREATE OR REPLACE FUNCTION dbos._{statement.name}({parameters}) RETURNS void "
        f"LANGUAGE sql AS $${_body(statement)}$$"
    )


def _script(name: str) -> str:
    return (files(__package__) / "sql" / f"{name}.sql").read_text()


def _functions() -> list[str]:
    """Today's definition of every function that a view does not depend on."""
    statements = _STATEMENT_START.split("".join(map(_script, (*_SCRIPTS, "guards"))))
    return [
        *map(_as_function, ENGINE_STATEMENTS),
        *(
            sql.replace("CREATE", "CREATE OR REPLACE", 1)
            for sql in statements
            if sql.startswith("CREATE FUNCTION")
        ),
    ]


def _install(editor: BaseDatabaseSchemaEditor, *scripts: str) -> None:
    # Today's functions may name columns that a later migration adds.
    editor.execute("SET LOCAL check_function_bodies = off", None)
    # Replacing a function keeps its owner and its grants, but not its search path.
    for sql in (*scripts, _script("privileges")):
        editor.execute(sql, None)
    editor.execute("SET LOCAL check_function_bodies = DEFAULT", None)


def create(editor: BaseDatabaseSchemaEditor) -> None:
    """What all the migrations together create."""
    CreateSchema.forwards(editor)
    AddGuards.forwards(editor)


def drop(editor: BaseDatabaseSchemaEditor) -> None:
    AddGuards.backwards(editor)
    CreateSchema.backwards(editor)


def refresh(using: str, **kwargs: Any) -> None:
    """After each ``migrate``, replaces the functions if any of them has changed."""
    connection = connections[using]
    if not _has_engine(connection):
        return
    with connection.cursor() as cursor:
        cursor.execute(_INSTALLED)
        installed = cursor.fetchall()
    bodies = {(name, body) for name, body, _ in installed}
    functions = _functions()
    wanted = {found.groups() for sql in functions if (found := _FUNCTION.search(sql))}
    if not installed or wanted <= bodies or not _is_migrated(connection):
        return
    # Postgres cannot replace a function with one that has other parameters.
    parameters = {f"_{s.name}": sorted(s.parameters) for s in ENGINE_STATEMENTS}
    drops = [
        f"DROP FUNCTION dbos.{name}({', '.join(['text'] * len(names))})"
        for name, _, names in installed
        if parameters.get(name, names) != names
    ]
    with connection.schema_editor() as editor:
        _install(editor, *drops, *functions)


def _is_migrated(connection: BaseDatabaseWrapper) -> bool:
    """Today's statements may not fit the tables of an earlier migration."""
    executor = MigrationExecutor(connection)
    leaves = executor.loader.graph.leaf_nodes
    return not executor.migration_plan([*leaves("dbos_django"), *leaves("dbos_interop")])


def _check_vacant(editor: BaseDatabaseSchemaEditor) -> None:
    with editor.connection.cursor() as cursor:
        cursor.execute(_OCCUPANTS)
        if found := [name for (name,) in cursor]:
            raise CommandError(
                f"The database already has a schema named dbos, in use ({', '.join(found)}), "
                "probably by DBOS itself. Nothing was changed. Rename that schema, or take "
                "dbos_django.interop out of INSTALLED_APPS."
            )


class _SchemaOperation(Operation):
    forwards: Callable[[BaseDatabaseSchemaEditor], None]
    backwards: Callable[[BaseDatabaseSchemaEditor], None]

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(self, app_label: str, schema_editor: Any, *a: Any, **kw: Any) -> None:
        if _has_engine(schema_editor.connection):
            self.forwards(schema_editor)

    def database_backwards(self, app_label: str, schema_editor: Any, *a: Any, **kw: Any) -> None:
        if _has_engine(schema_editor.connection):
            self.backwards(schema_editor)


class CreateSchema(_SchemaOperation):
    def describe(self) -> str:
        return "Create the dbos schema for stock DBOS clients"

    @staticmethod
    def forwards(editor: BaseDatabaseSchemaEditor) -> None:
        if not editor.collect_sql:
            _check_vacant(editor)
        engine = map(_as_function, ENGINE_STATEMENTS)
        _install(editor, _script("views"), *engine, *map(_script, _SCRIPTS))

    @staticmethod
    def backwards(editor: BaseDatabaseSchemaEditor) -> None:
        editor.execute(_script("drop"), None)


class AddGuards(_SchemaOperation):
    def describe(self) -> str:
        return "Keep clients from writing inputs, steps and outcomes"

    @staticmethod
    def forwards(editor: BaseDatabaseSchemaEditor) -> None:
        _install(editor, _script("lock"), _script("guards"))

    @staticmethod
    def backwards(editor: BaseDatabaseSchemaEditor) -> None:
        editor.execute(_script("drop_guards"), None)


def _has_engine(connection: BaseDatabaseWrapper) -> bool:
    """The views go wherever the tables have gone."""
    return connection.vendor == "postgresql" and router.allow_migrate(
        connection.alias, "dbos_django"
    )
