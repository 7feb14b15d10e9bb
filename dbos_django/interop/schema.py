"""Creates, refreshes and drops the ``dbos`` schema, which stock DBOS clients use.

The schema's SQL is in ``sql/``. It does not restate the engine's rules: a client's cancel, resume
and delete call the engine's own database functions. The scripts refer to those, and to other pieces
of the engine's SQL, by placeholders such as ``{{cancel}}``.
"""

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

from ..db import functions
from ..db.statements import LIVE
from ..features.fork.restart_points import KEEPS_JOURNAL, first_compensated_step, keeps_value
from ..features.lifecycle import cancelling, deleting, resuming
from ..features.lifecycle.targets import MAY_MOVE
from ..status import UNDO_WORKFLOW

#: What each placeholder in the scripts stands for.
ENGINE_SQL = {
    "cancel": cancelling.CANCEL.sql_name,
    "resume": resuming.RESUME.sql_name,
    "delete": deleting.DELETE.sql_name,
    "detach_children": functions.inline(deleting.DETACH_CHILDREN, ids="ids"),
    "first_compensated_step": first_compensated_step("source"),
    "keeps_journal": KEEPS_JOURNAL,
    "keeps_value": keeps_value("stored"),
    "live": LIVE,
    "may_move": MAY_MOVE,
    "undo_workflow": f"'{UNDO_WORKFLOW}'",
}

_OBJECTS_IN_SCHEMA = """
    SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('dbos')
    UNION SELECT proname FROM pg_proc WHERE pronamespace = to_regnamespace('dbos')
    ORDER BY 1 LIMIT 3
"""

_INSTALLED = """
    SELECT proname, prosrc, oid::regprocedure::text FROM pg_proc
    WHERE pronamespace = to_regnamespace('dbos')
"""

_SCRIPTS = ("arrivals", "management", "forks", "functions")

# In the scripts, only a new statement or its comment starts a line with one of these words.
_STATEMENT_START = re.compile(r"^(?=CREATE |ALTER |DROP |-- )", re.MULTILINE)
_FUNCTION = re.compile(r"FUNCTION dbos\.(\w+)\(.*?\$\$(.*)\$\$", re.DOTALL)


def _script(name: str) -> str:
    text = (files(__package__) / "sql" / f"{name}.sql").read_text()
    return re.sub(r"\{\{(\w+)\}\}", lambda found: ENGINE_SQL[found[1]], text)


def _functions() -> list[str]:
    """Returns a CREATE OR REPLACE for every function, except the one that the views use."""
    scripts = map(_script, (*_SCRIPTS, "guards", "fork_journals"))
    statements = _STATEMENT_START.split("".join(scripts))
    return [
        sql.replace("CREATE", "CREATE OR REPLACE", 1)
        for sql in statements
        if sql.startswith("CREATE FUNCTION")
    ]


def _install(editor: BaseDatabaseSchemaEditor, *scripts: str) -> None:
    # Migrations install the current functions, which may use columns that a later one adds.
    editor.execute("SET LOCAL check_function_bodies = off", None)
    # Replacing a function resets its search path, so the privileges script always runs last.
    for sql in (*scripts, _script("privileges")):
        editor.execute(sql, None)
    editor.execute("SET LOCAL check_function_bodies = DEFAULT", None)


def create(editor: BaseDatabaseSchemaEditor) -> None:
    """Creates the whole schema, as running all of this app's migrations would."""
    CreateSchema.forwards(editor)
    AddGuards.forwards(editor)
    CopyJournals.forwards(editor)


def drop(editor: BaseDatabaseSchemaEditor) -> None:
    CopyJournals.backwards(editor)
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
    definitions = _functions()
    wanted = {found[1]: found[2] for sql in definitions if (found := _FUNCTION.search(sql))}
    bodies = {(name, body) for name, body, _ in installed}
    if not installed or wanted.items() <= bodies or not _is_migrated(connection):
        return
    unused = [
        f"DROP FUNCTION {signature}"
        for name, _, signature in installed
        if name.startswith("_") and name not in wanted
    ]
    with connection.schema_editor() as editor:
        _install(editor, *definitions, *unused)


def _is_migrated(connection: BaseDatabaseWrapper) -> bool:
    """Whether every migration is applied. The current functions may not fit older tables."""
    executor = MigrationExecutor(connection)
    leaves = executor.loader.graph.leaf_nodes
    return not executor.migration_plan([*leaves("dbos_django"), *leaves("dbos_interop")])


def _check_schema_is_unused(editor: BaseDatabaseSchemaEditor) -> None:
    with editor.connection.cursor() as cursor:
        cursor.execute(_OBJECTS_IN_SCHEMA)
        if found := [name for (name,) in cursor]:
            raise CommandError(
                f"The database already has a schema named dbos, in use ({', '.join(found)}), "
                "probably by DBOS itself. Nothing was changed. Rename that schema, or take "
                "dbos_django.interop out of INSTALLED_APPS."
            )


class _SchemaOperation(Operation):
    """A migration operation that runs SQL scripts and changes no models."""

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
    """Creates the views, and the triggers that carry out clients' writes."""

    def describe(self) -> str:
        return "Create the dbos schema for stock DBOS clients"

    @staticmethod
    def forwards(editor: BaseDatabaseSchemaEditor) -> None:
        if not editor.collect_sql:
            _check_schema_is_unused(editor)
        _install(editor, _script("views"), *map(_script, _SCRIPTS))

    @staticmethod
    def backwards(editor: BaseDatabaseSchemaEditor) -> None:
        editor.execute(_script("drop"), None)


class AddGuards(_SchemaOperation):
    """Adds the triggers that refuse the writes which clients may not make."""

    def describe(self) -> str:
        return "Keep clients from writing inputs, steps and outcomes"

    @staticmethod
    def forwards(editor: BaseDatabaseSchemaEditor) -> None:
        _install(editor, _script("lock"), _script("guards"))

    @staticmethod
    def backwards(editor: BaseDatabaseSchemaEditor) -> None:
        editor.execute(_script("drop_guards"), None)


class CopyJournals(_SchemaOperation):
    """Adds the trigger that gives a client's fork the journal of its source."""

    def describe(self) -> str:
        return "Copy an async workflow's journal into a client's fork"

    @staticmethod
    def forwards(editor: BaseDatabaseSchemaEditor) -> None:
        _install(editor, _script("lock"), _script("fork_journals"))

    @staticmethod
    def backwards(editor: BaseDatabaseSchemaEditor) -> None:
        editor.execute("DROP FUNCTION dbos._copy_journals() CASCADE", None)


def _has_engine(connection: BaseDatabaseWrapper) -> bool:
    """Whether this database holds the engine's tables. The views belong in the same one."""
    return connection.vendor == "postgresql" and router.allow_migrate(
        connection.alias, "dbos_django"
    )
