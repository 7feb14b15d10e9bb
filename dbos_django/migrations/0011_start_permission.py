"""Adds the permission to start a workflow from the admin. It changes no table."""

from django.db import migrations

from ._postgres import PostgresMigration


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0010_journal")]

    operations = [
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
                    ("start_workflow", "Can start workflows"),
                ],
                "verbose_name": "workflow",
            },
        ),
    ]
