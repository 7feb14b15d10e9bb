"""Adds what queued steps and maps need to record."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0011_start_permission")]

    operations = [
        migrations.CreateModel(
            name="MapCall",
            fields=[
                ("id", models.TextField(db_collation="C", primary_key=True, serialize=False)),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("name", models.TextField()),
                ("total", models.IntegerField()),
                ("concurrency", models.IntegerField(null=True)),
                ("on_error", models.TextField()),
                ("deadline", models.BigIntegerField(null=True)),
                ("is_over", models.BooleanField(db_default=False)),
            ],
            options={
                "db_table": "dbos_maps",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["workflow_uuid"], name="dbos_maps_of"),
                    models.Index(
                        fields=["id"], condition=models.Q(is_over=False), name="dbos_open_maps"
                    ),
                ],
            },
        ),
        lock_tables("dbos_workflow_status", "dbos_step_attempts"),
        migrations.AddField(
            "workflowstatus", "call_id", models.TextField(db_collation="C", null=True)
        ),
        migrations.AddField(
            "stepattempt", "call_id", models.TextField(db_collation="C", null=True)
        ),
        migrations.AddField("stepattempt", "fingerprint", models.BigIntegerField(null=True)),
    ]
