from typing import Any

from django.db import migrations, models

# Adding a nullable column takes no time, but it needs the table to itself. While a request for
# that lock waits behind a long transaction, every other query waits behind the request. So it
# gives way after a moment, and asks again.
LOCK_TABLES = """
    SET LOCAL statement_timeout = 0;
    SET LOCAL lock_timeout = '100ms';
    DO $$ BEGIN
        LOOP
            BEGIN
                LOCK TABLE dbos_workflow_status, dbos_operation_outputs;
                EXIT;
            EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
                PERFORM pg_sleep(0.2);
            END;
        END LOOP;
    END $$;
    SET LOCAL lock_timeout = DEFAULT
"""


class Migration(migrations.Migration):
    dependencies = [("dbos_django", "0001_initial")]

    operations = [
        migrations.RunSQL([LOCK_TABLES], migrations.RunSQL.noop),
        migrations.AddField("workflowstatus", "cause", models.JSONField(null=True)),
        migrations.AddField("workflowstatus", "failure", models.JSONField(null=True)),
        migrations.AddField("workflowstatus", "blocked_by", models.JSONField(null=True)),
        migrations.AddField("workflowstatus", "outages", models.IntegerField(null=True)),
        migrations.AddField("operationoutput", "fingerprint", models.BigIntegerField(null=True)),
        migrations.AddField("operationoutput", "superseded", models.BooleanField(null=True)),
        migrations.AlterModelOptions(
            name="workflowstatus",
            options={
                "base_manager_name": "objects",
                "default_permissions": (),
                "permissions": [
                    ("view_workflowstatus", "Can view workflows"),
                    ("view_payloads", "Can view inputs, results, errors and messages"),
                    ("cancel_workflow", "Can cancel workflows"),
                    ("resume_workflow", "Can resume workflows"),
                    ("retry_workflow", "Can retry workflows"),
                    ("fork_workflow", "Can fork workflows"),
                    ("rewind_workflow", "Can rewind workflows"),
                    ("delete_workflow", "Can delete workflows"),
                    ("send_message", "Can send messages to workflows"),
                    ("release_workflow", "Can release delayed workflows"),
                ],
                "verbose_name": "workflow",
            },
        ),
    ]

    # A project's other databases need not be Postgres, and have none of these tables.

    def apply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return self.mutate_state(project_state, preserve=False)
        return super().apply(project_state, schema_editor, collect_sql)

    def unapply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return project_state
        return super().unapply(project_state, schema_editor, collect_sql)
