"""Adds the index by which workers find the waits for real DBOS applications."""

from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models

from ._postgres import PostgresMigration

# As in 0004, the build holds up no reads or writes, and an interrupted one leaves an index behind.
LIFT_TIMEOUTS = "SET statement_timeout = 0; SET lock_timeout = 0"
RESTORE_TIMEOUTS = "RESET statement_timeout; RESET lock_timeout"
DROP_UNFINISHED = "DROP INDEX CONCURRENTLY IF EXISTS dbos_remote_waits"


class Migration(PostgresMigration):
    atomic = False

    dependencies = [("dbos_django", "0016_redaction")]

    operations = [
        migrations.RunSQL([LIFT_TIMEOUTS, DROP_UNFINISHED], [RESTORE_TIMEOUTS]),
        AddIndexConcurrently(
            "waiter",
            models.Index(
                fields=["id"], condition=models.Q(kind="remote"), name="dbos_remote_waits"
            ),
        ),
        migrations.RunSQL([RESTORE_TIMEOUTS], [LIFT_TIMEOUTS]),
    ]
