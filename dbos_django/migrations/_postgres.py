"""What the migrations after the first have in common. Django skips a module with such a name."""

from typing import Any

from django.db import migrations


class PostgresMigration(migrations.Migration):
    """A project's other databases need not be Postgres, and have none of these tables."""

    def apply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return self.mutate_state(project_state, preserve=False)
        return super().apply(project_state, schema_editor, collect_sql)

    def unapply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return project_state
        return super().unapply(project_state, schema_editor, collect_sql)


def lock_tables(*tables: str, mode: str = "ACCESS EXCLUSIVE") -> migrations.RunSQL:
    """Takes the lock that changing a table needs, without holding up a live table.

    While a request for that lock waits behind a long transaction, every other query waits behind
    the request. So it gives way after a moment, and asks again.
    """
    sql = f"""
        SET LOCAL statement_timeout = 0;
        SET LOCAL lock_timeout = '100ms';
        DO $$ BEGIN
            LOOP
                BEGIN
                    LOCK TABLE {", ".join(tables)} IN {mode} MODE;
                    EXIT;
                EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
                    PERFORM pg_sleep(0.2);
                END;
            END LOOP;
        END $$;
        SET LOCAL lock_timeout = DEFAULT
    """
    return migrations.RunSQL([sql], migrations.RunSQL.noop)
