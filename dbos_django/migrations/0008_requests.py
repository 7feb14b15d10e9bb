"""Adds the columns in which a message that is a request keeps its state and its answer."""

from django.db import migrations, models

from ._postgres import PostgresMigration, lock_tables


class Migration(PostgresMigration):
    dependencies = [("dbos_django", "0007_receipts")]

    operations = [
        lock_tables("dbos_notifications"),
        migrations.AddField("notification", "request_state", models.TextField(null=True)),
        migrations.AddField("notification", "expires_at", models.BigIntegerField(null=True)),
        migrations.AddField("notification", "answer", models.TextField(null=True)),
        migrations.AddField("notification", "answer_serialization", models.TextField(null=True)),
    ]
