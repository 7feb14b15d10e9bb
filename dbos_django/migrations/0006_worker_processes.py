"""Adds the record of abandoned attempts, and what each worker reports about its processes."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables


class Migration(PostgresMigration):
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
        lock_tables("dbos_workers"),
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
