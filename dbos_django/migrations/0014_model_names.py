"""Names the models of the admin in both numbers, for translation. It changes no table."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("dbos_django", "0013_call_indexes"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="queuestate",
            options={
                "default_permissions": ("view",),
                "permissions": [
                    ("pause_queue", "Can pause and resume queues"),
                    ("change_queue", "Can change queues' limits"),
                ],
                "verbose_name": "queue",
                "verbose_name_plural": "queues",
            },
        ),
        migrations.AlterModelOptions(
            name="schedule",
            options={
                "base_manager_name": "objects",
                "default_permissions": ("view", "delete"),
                "permissions": [
                    ("pause_schedule", "Can pause and resume schedules"),
                    ("trigger_schedule", "Can run schedules now"),
                    ("backfill_schedule", "Can backfill schedules"),
                ],
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
            },
        ),
        migrations.AlterModelOptions(
            name="worker",
            options={
                "default_permissions": ("view",),
                "verbose_name": "worker",
                "verbose_name_plural": "workers",
            },
        ),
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
                "verbose_name_plural": "workflows",
            },
        ),
    ]
