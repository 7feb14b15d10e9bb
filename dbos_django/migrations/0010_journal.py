"""Adds the journal, which records the order of an async workflow's concurrent calls and timers."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0009_stream_drafts")]

    operations = [
        migrations.CreateModel(
            name="JournalRow",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "workflow_uuid",
                        "number",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("number", models.IntegerField()),
                ("function_id", models.IntegerField()),
                ("entries", models.TextField()),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=models.DO_NOTHING,
                        related_name="journal",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={"db_table": "dbos_journal", "default_permissions": ()},
        ),
        # With the cascade, a process that runs the first release deletes the journal too.
        lock_tables("dbos_workflow_status", mode="SHARE ROW EXCLUSIVE"),
        migrations.RunSQL(
            "ALTER TABLE dbos_journal ADD FOREIGN KEY (workflow_uuid) "
            "REFERENCES dbos_workflow_status ON DELETE CASCADE",
            migrations.RunSQL.noop,
        ),
    ]
