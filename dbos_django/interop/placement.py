"""Finds the schema that holds the views, and keeps it apart from other people's objects.

``DBOS["INTEROP_SCHEMA"]`` says where the views should be, which need not be where they are. So the
schema is recognised by a trigger on the engine's table, and never by its name.
"""

import re

from django.core.management.base import CommandError
from django.db.backends.base.base import BaseDatabaseWrapper

from ..conf import SCHEMA_NAME_RULE, config, is_schema_name

_INSTALLED = """
    SELECT nspname FROM pg_trigger
    JOIN pg_proc ON pg_proc.oid = tgfoid JOIN pg_namespace ON pg_namespace.oid = pronamespace
    WHERE tgrelid = to_regclass('dbos_workflow_status') AND tgname = 'dbos_client_enqueue'
"""

_EXISTS = "SELECT nspname FROM pg_namespace WHERE nspname = %s"

_CONTENTS = """
    SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
    JOIN pg_namespace ON refclassid = 'pg_namespace'::regclass AND pg_namespace.oid = refobjid
    WHERE nspname = %s AND deptype = 'n' ORDER BY 1 DESC LIMIT 3
"""

_OTHER_TABLES = """
    SELECT relname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE nspname = %s AND relkind IN ('r', 'p') AND NOT starts_with(relname, '_')
    ORDER BY 1 LIMIT 3
"""

_PATH_THAT_STARTS_WITH = """
    SELECT current_setting('search_path') WHERE current_user = %s AND current_schema = current_user
"""

# A role may change its own defaults, but not while it acts as another role (assume_role).
_KEEP_PATH = """
    DO $$ BEGIN
        IF session_user = current_user THEN
            EXECUTE format(
                'ALTER ROLE CURRENT_USER IN DATABASE %I SET search_path FROM CURRENT',
                current_database()
            );
        END IF;
    END $$
"""


def wanted() -> str:
    """Returns the name in the settings. It goes into SQL, and system checks can be skipped."""
    name = config().interop_schema
    if not is_schema_name(name):
        raise CommandError(f"DBOS['INTEROP_SCHEMA'] is {name!r}. It must be {SCHEMA_NAME_RULE}.")
    return name


def installed(connection: BaseDatabaseWrapper) -> str | None:
    """Returns the name of the schema that holds the views, if they exist."""
    return next(iter(_column(connection, _INSTALLED)), None)


def quoted(name: str) -> str:
    return name if name == "dbos" else '"{}"'.format(name.replace('"', '""'))


def check_is_unused(connection: BaseDatabaseWrapper, name: str) -> None:
    """Accepts an empty schema, which is how a role that cannot create schemas is given one."""
    if found := _column(connection, _CONTENTS, name):
        raise CommandError(
            f"The database already has a schema named {name}, which is in use "
            f"({', '.join(found)}). Nothing was changed. Set DBOS['INTEROP_SCHEMA'] to another "
            "name, and give that name to the clients."
        )


def check_can_rename(connection: BaseDatabaseWrapper, old: str, new: str) -> None:
    if _column(connection, _EXISTS, new):
        problem = "a schema of that name already exists. Choose another name"
    elif found := _column(connection, _OTHER_TABLES, old):
        problem = f"other tables would move with them ({', '.join(found)}). Move those out first"
    else:
        return
    raise CommandError(
        f"The views stay in the schema {old}. DBOS['INTEROP_SCHEMA'] asks for {new}, but {problem}."
    )


def move_to_end_of_search_path(connection: BaseDatabaseWrapper, name: str) -> None:
    """Keeps the schema from becoming the default schema of a role that has the same name.

    Postgres's search path starts with ``"$user"``. For such a role, new tables would be created
    among the views, and the views would hide its own tables with names such as ``notifications``.
    The schema stays on the path, because some tables may be in it already.
    """
    for path in _column(connection, _PATH_THAT_STARTS_WITH, name):
        reordered = re.sub(r'^(.*?)"\$user"\s*,\s*(.+)$', r'\1\2, "$user"', path)
        if reordered != path:
            with connection.cursor() as cursor:
                cursor.execute("SELECT set_config('search_path', %s, false)", [reordered])
                cursor.execute(_KEEP_PATH)


def _column(connection: BaseDatabaseWrapper, sql: str, *parameters: str) -> list[str]:
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters or None)
        return [value for (value,) in cursor.fetchall()]
