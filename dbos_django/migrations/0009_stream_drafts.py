"""Adds the record of which attempt of a step has written which stream values."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables

# With a cascade, older code that deletes a workflow deletes its drafts too.
FOREIGN_KEY = """
    ALTER TABLE dbos_stream_drafts ADD FOREIGN KEY (workflow_uuid) REFERENCES dbos_workflow_status
    ON DELETE CASCADE
"""


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0008_requests")]

    operations = [
        migrations.CreateModel(
            name="StreamDraft",
            fields=[
                ("draft", models.BigIntegerField(primary_key=True, serialize=False)),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("function_id", models.IntegerField()),
                ("stream_uuid", models.TextField(db_collation="C")),
                ("key", models.TextField()),
                ("first_offset", models.IntegerField()),
                ("written", models.IntegerField(db_default=0)),
                ("discarded_at", models.IntegerField(null=True)),
            ],
            options={
                "db_table": "dbos_stream_drafts",
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["workflow_uuid", "function_id"], name="dbos_drafts_of_step"
                    ),
                    models.Index(
                        fields=["stream_uuid", "key", "discarded_at"],
                        condition=models.Q(discarded_at__isnull=False),
                        name="dbos_discarded_drafts",
                    ),
                ],
            },
        ),
        lock_tables("dbos_workflow_status", "dbos_streams"),
        migrations.RunSQL([FOREIGN_KEY], migrations.RunSQL.noop),
        migrations.AddField(
            model_name="streamvalue", name="draft", field=models.BigIntegerField(null=True)
        ),
        migrations.AddField(
            model_name="streamvalue", name="discarded", field=models.BooleanField(null=True)
        ),
    ]
