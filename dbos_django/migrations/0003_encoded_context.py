"""Adds the triggers that keep workers of the first release from misreading an encoded context."""

from django.db import migrations

from ._postgres import PostgresMigration, lock_tables

# A worker from before contexts were encoded would find none of its hooks in one, and run the
# workflow without them: for the wrong tenant, say. But it blocks a workflow whose arguments have a
# format that it does not know. So a row with an encoded context gets a prefix on its format.
# Triggers add it, because older code also writes such rows: forks, undo workflows and schedules.
_UNMARKED = """
    starts_with(NEW.context, '{"__dbos__":"encoded"')
    AND NOT starts_with(coalesce(NEW.serialization, ''), 'encoded_context:')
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


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0002_failures")]

    operations = [
        lock_tables("dbos_workflow_status", "dbos_schedules", mode="SHARE ROW EXCLUSIVE"),
        migrations.RunSQL([CREATE], ["DROP FUNCTION dbos_mark_context CASCADE"]),
    ]
