"""Adds the record of abandoned attempts, and what each worker reports about its processes."""

from importlib import import_module

from django.db import migrations, models

# Heartbeats must not queue behind a request for the lock, so it is taken as in migration 0002.
LOCK_WORKERS = import_module(f"{__package__}.0002_failures").LOCK_TABLES.replace(
    "dbos_workflow_status, dbos_operation_outputs", "dbos_workers"
)


class Migration(migrations.Migration):
    dependencies = [
        ("dbos_django", "0005_functions"),
    ]

    operations = [
        migrations.CreateModel(
            name="AbandonedAttempt",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("attempt", models.TextField()),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("worker_id", models.TextField()),
                ("process", models.TextField()),
            ],
            options={
                "db_table": "dbos_abandoned_attempts",
                "default_permissions": (),
            },
        ),
        migrations.RunSQL([LOCK_WORKERS], migrations.RunSQL.noop),
        migrations.AddField(
            model_name="worker",
            name="connections",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="memory",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="processes",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="threads",
            field=models.IntegerField(null=True),
        ),
    ]
