from typing import Any

from django.db import migrations

# A worker from before contexts were encoded would find none of its hooks in one, and run the
# workflow without them: for the wrong tenant, say. But it blocks a workflow whose arguments have a
# format that it does not know. So a row with an encoded context gets a prefix on its format.
# Triggers add it, because older code also writes such rows: forks, undo workflows and schedules.
_UNMARKED = """
    starts_with(NEW.context, '{"__dbos__":"encoded"')
    AND NOT starts_with(coalesce(NEW.serialization, ''), 'encoded_context:')
"""

# As in 0002, a request for a lock gives way after a moment, so that queries do not pile up.
LOCK_TABLES = """
    SET LOCAL statement_timeout = 0;
    SET LOCAL lock_timeout = '100ms';
    DO $$ BEGIN
        LOOP
            BEGIN
                LOCK TABLE dbos_workflow_status, dbos_schedules IN SHARE ROW EXCLUSIVE MODE;
                EXIT;
            EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
                PERFORM pg_sleep(0.2);
            END;
        END LOOP;
    END $$;
    SET LOCAL lock_timeout = DEFAULT
"""

CREATE = f"""
    CREATE FUNCTION dbos_mark_context() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        NEW.serialization := 'encoded_context:' || coalesce(NEW.serialization, 'portable_json');
        IF TG_WHEN = 'AFTER' THEN
            EXECUTE format(
                'UPDATE %s SET serialization = $1 WHERE workflow_uuid = $2', TG_RELID::regclass
            ) USING NEW.serialization, NEW.workflow_uuid;
        END IF;
        RETURN NEW;
    END $$;

    CREATE TRIGGER dbos_mark_context BEFORE INSERT OR UPDATE ON dbos_schedules
    FOR EACH ROW WHEN ({_UNMARKED}) EXECUTE FUNCTION dbos_mark_context();

    CREATE TRIGGER dbos_mark_context BEFORE INSERT ON dbos_workflow_status
    FOR EACH ROW WHEN ({_UNMARKED}) EXECUTE FUNCTION dbos_mark_context();

    -- With a BEFORE trigger, every update of any column would lock its row a second time.
    CREATE TRIGGER dbos_mark_new_context
    AFTER UPDATE OF context, serialization ON dbos_workflow_status
    FOR EACH ROW WHEN ({_UNMARKED}) EXECUTE FUNCTION dbos_mark_context()
"""


class Migration(migrations.Migration):
    dependencies = [("dbos_django", "0002_failures")]

    operations = [
        migrations.RunSQL([LOCK_TABLES, CREATE], ["DROP FUNCTION dbos_mark_context CASCADE"])
    ]

    # A project's other databases need not be Postgres, and have none of these tables.

    def apply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return project_state
        return super().apply(project_state, schema_editor, collect_sql)

    def unapply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return project_state
        return super().unapply(project_state, schema_editor, collect_sql)
