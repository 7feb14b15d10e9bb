"""Gives each new fork its own hold on the files of its source's answers.

A trigger does it, so that it also covers the forks of stock DBOS clients and of older releases.
"""

from django.db import migrations, models

from ...migrations._postgres import PostgresMigration, lock_tables

# A stock client's role has no rights on these tables, and may have another search path.
_CREATE = """
    CREATE FUNCTION dbos_inbox_hold_files() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
    BEGIN
        INSERT INTO dbos_inbox_folders (assignment_id, workflow_uuid, name, files)
        SELECT assignment_id, NEW.workflow_uuid, name, files FROM dbos_inbox_folders
        WHERE workflow_uuid = NEW.forked_from AND files <> '[]';
        RETURN NULL;
    END $$;

    DO $$ BEGIN
        EXECUTE format(
            'ALTER FUNCTION dbos_inbox_hold_files() SET search_path = pg_catalog, %s, pg_temp',
            (
                SELECT relnamespace::regnamespace FROM pg_class
                WHERE oid = 'dbos_inbox_folders'::regclass
            )
        );
    END $$;

    CREATE TRIGGER dbos_inbox_hold_files AFTER INSERT ON dbos_workflow_status
    FOR EACH ROW WHEN (NEW.forked_from IS NOT NULL) EXECUTE FUNCTION dbos_inbox_hold_files()
"""

_HOLD_FOR_EXISTING_FORKS = """
    WITH RECURSIVE heirs AS (
        SELECT assignment_id, origin AS heir, name, files, false AS is_new
        FROM dbos_inbox_folders WHERE files <> '[]'
        UNION
        SELECT assignment_id, workflow_uuid, heirs.name, files, true
        FROM heirs JOIN dbos_workflow_status ON forked_from = heir
    )
    INSERT INTO dbos_inbox_folders (assignment_id, workflow_uuid, origin, name, files)
    SELECT assignment_id, heir, heir, name, files FROM heirs WHERE is_new
"""


class Migration(PostgresMigration):
    dependencies = [("dbos_inbox", "0001_initial")]

    operations = [
        lock_tables("dbos_workflow_status", "dbos_inbox_folders", mode="SHARE ROW EXCLUSIVE"),
        migrations.RunSQL([_HOLD_FOR_EXISTING_FORKS], migrations.RunSQL.noop),
        migrations.RunSQL([_CREATE], "DROP FUNCTION dbos_inbox_hold_files CASCADE"),
        migrations.AlterField("folder", "origin", models.TextField(db_collation="C", null=True)),
        migrations.RemoveField("folder", "origin"),
    ]
