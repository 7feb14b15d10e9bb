"""Adds the admin's receipts, a permission to delete schedules, and a flag on queues."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0006_worker_processes")]

    operations = [
        migrations.CreateModel(
            name="Receipt",
            fields=[
                ("key", models.UUIDField(primary_key=True, serialize=False)),
                ("digest", models.TextField(db_collation="C")),
                ("message", models.TextField()),
                ("url", models.TextField()),
                ("created_at", models.BigIntegerField()),
            ],
            options={
                "db_table": "dbos_receipts",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["digest"], name="dbos_receipt_digests"),
                    models.Index(fields=["created_at"], name="dbos_receipt_ages"),
                ],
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
            },
        ),
        lock_tables("dbos_queues"),
        migrations.AddField("queuestate", "keys_optional", models.BooleanField(db_default=False)),
    ]
