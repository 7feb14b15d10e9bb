"""Creating, refreshing and dropping the ``dbos`` schema, whose SQL is in ``sql/``."""

from importlib.resources import files
from typing import Any

from django.core.management.base import CommandError
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.operations.base import Operation

from ..store import lifecycle, undo
from ..store.db import Statement

#: These become the functions ``dbos._<name>``, so that a client's cancel, resume and delete are
#: the engine's own. ``refresh`` carries a change of text to a database. A change of name or of
#: parameters changes the callers in ``sql/`` too, and needs a migration.
ENGINE_STATEMENTS = (
    lifecycle.CANCEL,
    lifecycle.LEAVE_QUEUE,
    lifecycle.RETAKE_KEYS,
    lifecycle.REQUEUE,
    lifecycle.DELETE,
    lifecycle.TELL_WAITERS,
    lifecycle.ORPHAN,
    undo.ENQUEUE,
)

_OCCUPANTS = """
    SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('dbos')
    UNION SELECT proname FROM pg_proc WHERE pronamespace = to_regnamespace('dbos')
    ORDER BY 1 LIMIT 3
"""

_BODIES = "SELECT proname, prosrc FROM pg_proc WHERE pronamespace = to_regnamespace('dbos')"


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


def create(editor: BaseDatabaseSchemaEditor) -> None:
    if not editor.collect_sql:
        _check_vacant(editor)
    for sql in (
        _script("views"),
        *map(_as_function, ENGINE_STATEMENTS),
        *map(_script, ("arrivals", "management", "forks", "functions", "privileges")),
    ):
        editor.execute(sql, None)


def refresh(using: str, **kwargs: Any) -> None:
    """After each ``migrate``, replaces the functions whose statements have changed."""
    connection = connections[using]
    if not _has_engine(connection):
        return
    with connection.cursor() as cursor:
        cursor.execute(_BODIES)
        bodies = dict(cursor.fetchall())
    stale = [s for s in ENGINE_STATEMENTS if bodies.get(f"_{s.name}") not in (None, _body(s))]
    if stale and _is_migrated(connection):
        with connection.schema_editor() as editor:
            # Replacing a function keeps its owner and its grants, but not its search path.
            for sql in (*map(_as_function, stale), _script("privileges")):
                editor.execute(sql, None)


def _is_migrated(connection: BaseDatabaseWrapper) -> bool:
    """Today's statements may not fit the tables of an earlier migration."""
    executor = MigrationExecutor(connection)
    leaves = executor.loader.graph.leaf_nodes
    return not executor.migration_plan([*leaves("dbos_django"), *leaves("dbos_interop")])


def drop(editor: BaseDatabaseSchemaEditor) -> None:
    editor.execute(_script("drop"), None)


def _check_vacant(editor: BaseDatabaseSchemaEditor) -> None:
    with editor.connection.cursor() as cursor:
        cursor.execute(_OCCUPANTS)
        if found := [name for (name,) in cursor]:
            raise CommandError(
                f"The database already has a schema named dbos, in use ({', '.join(found)}), "
                "probably by DBOS itself. Nothing was changed. Rename that schema, or take "
                "dbos_django.interop out of INSTALLED_APPS."
            )


class CreateSchema(Operation):
    def describe(self) -> str:
        return "Create the dbos schema for stock DBOS clients"

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(self, app_label: str, schema_editor: Any, *a: Any, **kw: Any) -> None:
        if _has_engine(schema_editor.connection):
            create(schema_editor)

    def database_backwards(self, app_label: str, schema_editor: Any, *a: Any, **kw: Any) -> None:
        if _has_engine(schema_editor.connection):
            drop(schema_editor)


def _has_engine(connection: BaseDatabaseWrapper) -> bool:
    """The views go wherever the tables have gone."""
    return connection.vendor == "postgresql" and router.allow_migrate(
        connection.alias, "dbos_django"
    )
