"""Adds what blocking, retrying and checking replays need to record."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0001_initial")]

    operations = [
        lock_tables("dbos_workflow_status", "dbos_operation_outputs"),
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
