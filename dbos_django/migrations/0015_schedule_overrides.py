"""Adds overrides of a declared schedule's timing, and the permissions to edit schedules."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables

# A worker of the first release knows nothing of overrides. When it starts, it writes the timing
# that its code declares over the one that is in force. This trigger undoes that part of its write.
CREATE = """
    CREATE FUNCTION dbos_keep_override() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF NEW.declaration IS NULL THEN
            NEW.override := NULL;
        ELSE
            NEW.override := NEW.override || jsonb_build_object(
                'declared', jsonb_build_object('cron', NEW.cron, 'timezone', NEW.timezone)
            );
            NEW.cron := OLD.cron;
            NEW.timezone := OLD.timezone;
            NEW.next_tick_at := OLD.next_tick_at;
        END IF;
        RETURN NEW;
    END $$;

    CREATE TRIGGER dbos_keep_override BEFORE UPDATE ON dbos_schedules FOR EACH ROW
    WHEN (
        NEW.override -> 'in_force' <> jsonb_build_object('cron', NEW.cron, 'timezone', NEW.timezone)
    )
    EXECUTE FUNCTION dbos_keep_override()
"""


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0014_model_names")]

    operations = [
        migrations.AlterModelOptions(
            name="schedule",
            options={
                "base_manager_name": "objects",
                "default_permissions": ("view", "add", "change", "delete"),
                "permissions": [
                    ("pause_schedule", "Can pause and resume schedules"),
                    ("trigger_schedule", "Can run schedules now"),
                    ("backfill_schedule", "Can backfill schedules"),
                ],
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
            },
        ),
        lock_tables("dbos_schedules"),
        migrations.AddField(
            model_name="schedule", name="override", field=models.JSONField(null=True)
        ),
        migrations.RunSQL([CREATE], ["DROP FUNCTION dbos_keep_override CASCADE"]),
    ]
