"""Marks the version of the database functions (see ``dbos_django.db.functions``).

Every ``migrate`` creates the functions that are missing, so there is nothing to apply here. This
migration makes Django report that ``migrate`` is needed, and unapplying it drops the functions.
"""

from typing import Any

from django.db import migrations

_FUNCTIONS = """
    SELECT oid::regprocedure::text FROM pg_proc
    WHERE proname ~ '^dbos_[a-z_]+_[0-9a-f]{8}$' AND pronamespace = (
        SELECT relnamespace FROM pg_class WHERE oid = to_regclass('dbos_workflow_status')
    )
"""


def drop_functions(apps: Any, schema_editor: Any) -> None:
    # A project's other databases need not be Postgres.
    if schema_editor.connection.vendor == "postgresql":
        with schema_editor.connection.cursor() as cursor:
            cursor.execute(_FUNCTIONS)
            for (signature,) in cursor.fetchall():
                cursor.execute(f"DROP FUNCTION {signature}")


class Migration(migrations.Migration):
    dependencies = [("dbos_django", "0004_ready_by_name")]

    operations = [migrations.RunPython(migrations.RunPython.noop, drop_functions)]
