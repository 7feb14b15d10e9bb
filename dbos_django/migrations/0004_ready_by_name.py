"""Adds the index with which a claim skips the workflows whose code a worker lacks."""

from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models
from django.db.models.functions import Coalesce, Collate, Left, Lower
from django.db.models.lookups import Exact

from ._postgres import PostgresMigration

# A concurrent build holds up no reads or writes, but it waits for older transactions and reads the
# whole table, so the project's timeouts must not apply to it.
LIFT_TIMEOUTS = "SET statement_timeout = 0; SET lock_timeout = 0"
RESTORE_TIMEOUTS = "RESET statement_timeout; RESET lock_timeout"

# An interrupted build leaves an unusable index behind.
DROP_UNFINISHED = "DROP INDEX CONCURRENTLY IF EXISTS dbos_ready_by_name"


class Migration(PostgresMigration):
    atomic = False

    dependencies = [("dbos_django", "0003_encoded_context")]

    operations = [
        migrations.RunSQL([LIFT_TIMEOUTS, DROP_UNFINISHED], [RESTORE_TIMEOUTS]),
        AddIndexConcurrently(
            "workflowstatus",
            models.Index(
                models.F("queue_name"),
                Collate(Left("name", 100), "C"),
                Coalesce("queue_partition_key", models.Value(""), output_field=models.TextField()),
                models.ExpressionWrapper(
                    models.Q(started_at_epoch_ms__isnull=True), output_field=models.BooleanField()
                ),
                models.F("priority"),
                models.F("position"),
                condition=models.Q(Exact(Lower("status"), "enqueued")),
                name="dbos_ready_by_name",
            ),
        ),
        migrations.RunSQL([RESTORE_TIMEOUTS], [LIFT_TIMEOUTS]),
    ]
