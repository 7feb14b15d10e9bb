"""Adds the time of a workflow's redaction, and lets a wake-up report a stock client's cancel."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0015_schedule_overrides")]

    operations = [
        lock_tables("dbos_workflow_status", "dbos_wakeups"),
        migrations.AddField("workflowstatus", "redacted_at", models.BigIntegerField(null=True)),
        migrations.AddField("wakeup", "cancelled_name", models.TextField(null=True)),
    ]
