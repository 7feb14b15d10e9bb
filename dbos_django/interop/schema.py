"""Creates, refreshes and drops the schema that stock DBOS clients use.

The schema's SQL is in ``sql/``. It does not restate the engine's rules: a client's cancel, resume,
rewind and delete call the engine's own database functions. The scripts refer to those, and to other
pieces of the engine's SQL, by placeholders such as ``{{cancel}}``. They call the schema ``dbos``,
and that word is replaced by its real name.
"""

import re
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.operations.base import Operation

from ..db import functions
from ..db.django_connection import may_hold_tables
from ..db.statements import LIVE
from ..features.fork import forking, rewinding
from ..features.fork.restart_points import KEEPS_JOURNAL, first_compensated_step, keeps_value
from ..features.lifecycle import cancelling, deleting, resuming
from ..features.lifecycle.targets import MAY_MOVE
from ..status import UNDO_WORKFLOW, UNLOCK_WORKFLOW
from . import placement

#: What each placeholder in the scripts stands for.
ENGINE_SQL = {
    "cancel": cancelling.CANCEL.sql_name,
    "resume": resuming.RESUME.sql_name,
    "delete": deleting.DELETE.sql_name,
    "rewind": rewinding.REWIND.sql_name,
    "rewind_refusal": functions.inline(rewinding.REFUSAL, ids="ids"),
    "children_started_from": functions.inline(rewinding.CHILDREN_STARTED_FROM, points="points"),
    "copy_messages": forking.COPY_MESSAGES,
    "detach_children": functions.inline(deleting.DETACH_CHILDREN, ids="ids"),
    "first_compensated_step": first_compensated_step("source"),
    "keeps_journal": KEEPS_JOURNAL,
    "keeps_value": keeps_value("stored"),
    "live": LIVE,
    "may_move": MAY_MOVE,
    "undo_workflow": f"'{UNDO_WORKFLOW}'",
    "unlock_workflow": f"'{UNLOCK_WORKFLOW}'",
}

_INSTALLED = """
    SELECT proname, prosrc, pg_get_function_identity_arguments(oid) FROM pg_proc
    WHERE pronamespace = quote_ident(%s)::regnamespace
"""

_SCRIPTS = ("views", "arrivals", "management", "forks", "functions")
_LATER_SCRIPTS = ("guards", "fork_journals", "reruns")

# In the scripts, only a new statement or its comment starts a line with one of these words.
_STATEMENT_START = re.compile(r"^(?=CREATE |ALTER |DROP |-- )", re.MULTILINE)
_FUNCTION = re.compile(r"FUNCTION [^(]+\.(\w+)\(.*?\$\$(.*)\$\$", re.DOTALL)
# Strings and comments are matched only so that the word is left alone inside them.
_SCHEMA_WORD = re.compile(r"('[^']*'|--.*)|\bdbos\b")


def _script(name: str, schema: str) -> str:
    quoted = placement.quoted(schema)
    text = (files(__package__) / "sql" / f"{name}.sql").read_text("utf-8")
    text = _SCHEMA_WORD.sub(lambda found: found[1] or quoted, text)
    values = ENGINE_SQL | {"namespace": f"'{quoted}'::regnamespace"}
    return re.sub(r"\{\{(\w+)\}\}", lambda found: values[found[1]], text)


def _functions(schema: str) -> list[str]:
    """Returns a CREATE OR REPLACE for every function."""
    scripts = (_script(name, schema) for name in (*_SCRIPTS, *_LATER_SCRIPTS))
    statements = _STATEMENT_START.split("".join(scripts))
    return [
        sql.replace("CREATE", "CREATE OR REPLACE", 1)
        for sql in statements
        if sql.startswith("CREATE FUNCTION")
    ]


def _install(editor: BaseDatabaseSchemaEditor, schema: str, *scripts: str) -> None:
    # Migrations install the current functions, which may use columns that a later one adds.
    editor.execute("SET LOCAL check_function_bodies = off", None)
    # Replacing a function resets its search path, so the privileges script always runs last.
    for sql in (*scripts, _script("privileges", schema)):
        editor.execute(sql, None)
    editor.execute("SET LOCAL check_function_bodies = DEFAULT", None)
    if not editor.collect_sql:
        placement.move_to_end_of_search_path(editor.connection, schema)


def _current_name(editor: BaseDatabaseSchemaEditor) -> str:
    """Returns the schema's name. Under ``sqlmigrate`` the schema may not exist yet."""
    return placement.installed(editor.connection) or placement.wanted()


def _run(editor: BaseDatabaseSchemaEditor, script: str) -> None:
    editor.execute(_script(script, _current_name(editor)), None)


def create(editor: BaseDatabaseSchemaEditor) -> None:
    """Creates the whole schema, as running all of this app's migrations would."""
    CreateSchema.forwards(editor)
    AddGuards.forwards(editor)
    CopyJournals.forwards(editor)
    AddReruns.forwards(editor)


def drop(editor: BaseDatabaseSchemaEditor) -> None:
    AddReruns.backwards(editor)
    CopyJournals.backwards(editor)
    AddGuards.backwards(editor)
    CreateSchema.backwards(editor)


def prepare(using: str, **kwargs: Any) -> None:
    """Before each ``migrate``, makes sure that new tables will not be created among the views."""
    connection = connections[using]
    if may_hold_tables(connection) and (schema := placement.installed(connection)):
        placement.move_to_end_of_search_path(connection, schema)


def refresh(using: str, **kwargs: Any) -> None:
    """After each ``migrate``, brings the schema's name and functions up to date."""
    connection = connections[using]
    if not may_hold_tables(connection) or (old := placement.installed(connection)) is None:
        return
    with connection.cursor() as cursor:
        cursor.execute(_INSTALLED, [old])
        installed = cursor.fetchall()
    schema = placement.wanted()
    definitions = _functions(schema)
    wanted = {found[1]: found[2] for sql in definitions if (found := _FUNCTION.search(sql))}
    bodies = {(name, body) for name, body, _ in installed}
    if (old == schema and wanted.items() <= bodies) or not _is_migrated(connection):
        return
    quoted = placement.quoted(schema)
    unused = [
        f"DROP FUNCTION {quoted}.{placement.quoted(name)}({parameters})"
        for name, _, parameters in installed
        if name.startswith("_") and name not in wanted
    ]
    with connection.schema_editor() as editor:
        if old != schema:
            # A rename keeps clients' grants, and the project's own views of these views.
            placement.check_can_rename(connection, old, schema)
            editor.execute(f"ALTER SCHEMA {placement.quoted(old)} RENAME TO {quoted}", None)
        _install(editor, schema, *definitions, *unused)


def _is_migrated(connection: BaseDatabaseWrapper) -> bool:
    """Whether every migration is applied. The current functions may not fit older tables."""
    executor = MigrationExecutor(connection)
    leaves = executor.loader.graph.leaf_nodes
    return not executor.migration_plan([*leaves("dbos_django"), *leaves("dbos_interop")])


class _SchemaOperation(Operation):
    """A migration operation that runs SQL scripts and changes no models."""

    forwards: Callable[[BaseDatabaseSchemaEditor], None]
    backwards: Callable[[BaseDatabaseSchemaEditor], None]

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(self, app_label: str, schema_editor: Any, *a: Any, **kw: Any) -> None:
        if may_hold_tables(schema_editor.connection):
            self.forwards(schema_editor)

    def database_backwards(self, app_label: str, schema_editor: Any, *a: Any, **kw: Any) -> None:
        if may_hold_tables(schema_editor.connection):
            self.backwards(schema_editor)


class CreateSchema(_SchemaOperation):
    """Creates the views, and the triggers that carry out clients' writes."""

    def describe(self) -> str:
        return "Create the schema for stock DBOS clients"

    @staticmethod
    def forwards(editor: BaseDatabaseSchemaEditor) -> None:
        schema = placement.wanted()
        if not editor.collect_sql:
            placement.check_is_unused(editor.connection, schema)
        _install(editor, schema, *(_script(name, schema) for name in _SCRIPTS))

    @staticmethod
    def backwards(editor: BaseDatabaseSchemaEditor) -> None:
        _run(editor, "drop")


class _Extension(_SchemaOperation):
    """An operation that runs one of the later scripts. ``drop_<script>.sql`` reverses it."""

    script: str

    @classmethod
    def forwards(cls, editor: BaseDatabaseSchemaEditor) -> None:
        schema = _current_name(editor)
        _install(editor, schema, _script("lock", schema), _script(cls.script, schema))

    @classmethod
    def backwards(cls, editor: BaseDatabaseSchemaEditor) -> None:
        _run(editor, f"drop_{cls.script}")


class AddGuards(_Extension):
    """Adds the triggers that refuse the writes which clients may not make."""

    script = "guards"

    def describe(self) -> str:
        return "Keep clients from writing inputs, steps and outcomes"


class CopyJournals(_Extension):
    """Adds the trigger that gives a client's fork the journal of its source."""

    script = "fork_journals"

    def describe(self) -> str:
        return "Copy an async workflow's journal into a client's fork"


class AddReruns(_Extension):
    """Adds the triggers for a client's rewind, and for the messages of a client's fork."""

    script = "reruns"

    def describe(self) -> str:
        return "Let clients rewind, and copy messages into their forks"
