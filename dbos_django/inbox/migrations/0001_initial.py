"""Creates the inbox's tables."""

import django.db.models.deletion
from django.db import migrations, models

from ...migrations._postgres import PostgresMigration, lock_tables
from ..titles import TitleField


class Migration(PostgresMigration):
    initial = True

    dependencies = [
        ("dbos_django", "0014_model_names"),
    ]

    operations = [
        migrations.CreateModel(
            name="Folder",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("assignment_id", models.UUIDField()),
                ("workflow_uuid", models.TextField(db_collation="C", null=True)),
                ("origin", models.TextField(db_collation="C")),
                ("name", models.TextField(db_collation="C")),
                ("files", models.JSONField()),
            ],
            options={
                "db_table": "dbos_inbox_folders",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["workflow_uuid"], name="dbos_inbox_holders"),
                    models.Index(fields=["name"], name="dbos_inbox_folder_names"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Assignment",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("function_id", models.IntegerField()),
                ("is_latest", models.BooleanField()),
                ("tenant", models.TextField()),
                ("state", models.TextField()),
                ("title", TitleField()),
                ("form", models.TextField()),
                ("details", models.TextField()),
                ("details_format", models.TextField()),
                ("assignees", models.JSONField()),
                ("reassignments", models.JSONField()),
                ("sends_mail", models.BooleanField()),
                ("created_at", models.BigIntegerField()),
                ("due_at", models.BigIntegerField(null=True)),
                ("remind_every_ms", models.BigIntegerField(null=True)),
                ("remind_at", models.BigIntegerField(null=True)),
                ("answer", models.TextField(null=True)),
                ("answer_format", models.TextField(null=True)),
                ("answered_by", models.TextField(null=True)),
                ("answered_at", models.BigIntegerField(null=True)),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="assignments",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "verbose_name": "assignment",
                "verbose_name_plural": "assignments",
                "db_table": "dbos_inbox_assignments",
                "ordering": ["created_at", "workflow_uuid", "function_id"],
                "permissions": [
                    ("reassign_assignment", "Can list and reassign everybody's assignments")
                ],
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        fields=["workflow_uuid", "function_id"], name="dbos_inbox_of_call"
                    ),
                    models.Index(
                        condition=models.Q(("state", "open")),
                        fields=["created_at"],
                        name="dbos_inbox_open",
                    ),
                ],
            },
        ),
        lock_tables("dbos_workflow_status", mode="SHARE ROW EXCLUSIVE"),
        migrations.RunSQL(
            [
                "ALTER TABLE dbos_inbox_assignments ADD FOREIGN KEY (workflow_uuid) "
                "REFERENCES dbos_workflow_status ON DELETE CASCADE",
                "ALTER TABLE dbos_inbox_folders ADD FOREIGN KEY (workflow_uuid) "
                "REFERENCES dbos_workflow_status ON DELETE SET NULL",
            ],
            migrations.RunSQL.noop,
        ),
    ]
