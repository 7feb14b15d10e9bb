"""Creating and dropping the ``dbos`` schema, whose SQL is in ``sql/``."""

from importlib.resources import files
from typing import Any

from django.core.management.base import CommandError
from django.db import router
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation

from ..store import lifecycle, undo
from ..store.db import Statement

#: These become the functions ``dbos._<name>``, so that a client's cancel, resume and delete are
#: the engine's own. A release that changes one needs a migration that replaces its function.
_ENGINE_STATEMENTS = (
    lifecycle._CANCEL,
    lifecycle._LEAVE_QUEUE,
    lifecycle._REQUEUE,
    lifecycle._DELETE,
    lifecycle._TELL_WAITERS,
    lifecycle._ORPHAN,
    undo._ENQUEUE,
)

_OCCUPANTS = """
    SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('dbos')
    UNION SELECT proname FROM pg_proc WHERE pronamespace = to_regnamespace('dbos')
    ORDER BY 1 LIMIT 3
"""


def _as_function(statement: Statement) -> str:
    # Every parameter carries a cast in the statement, so text serves for all of them.
    parameters = ", ".join(f'"{name}" text' for name in statement.parameters)
    return (
        f"CREATE FUNCTION dbos._{statement.name}({parameters}) RETURNS void LANGUAGE sql "
        f"AS $${statement.numbered.decode()}$$"
    )


def _script(name: str) -> str:
    return (files(__package__) / "sql" / f"{name}.sql").read_text()


def create(editor: BaseDatabaseSchemaEditor) -> None:
    if not editor.collect_sql:
        _check_vacant(editor)
    for sql in (
        _script("views"),
        *map(_as_function, _ENGINE_STATEMENTS),
        *map(_script, ("arrivals", "management", "forks", "functions", "privileges")),
    ):
        editor.execute(sql, None)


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
        if _has_engine(schema_editor):
            create(schema_editor)

    def database_backwards(self, app_label: str, schema_editor: Any, *a: Any, **kw: Any) -> None:
        if _has_engine(schema_editor):
            drop(schema_editor)


def _has_engine(editor: BaseDatabaseSchemaEditor) -> bool:
    """The views go wherever the tables have gone."""
    connection = editor.connection
    return connection.vendor == "postgresql" and router.allow_migrate(
        connection.alias, "dbos_django"
    )
