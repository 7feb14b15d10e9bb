"""Adds the indexes that find the children of a queued step or a map, and the record of its call."""

from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models

from ._postgres import PostgresMigration

# As in 0004, the builds hold up no reads or writes, and an interrupted one leaves an index behind.
LIFT_TIMEOUTS = "SET statement_timeout = 0; SET lock_timeout = 0"
RESTORE_TIMEOUTS = "RESET statement_timeout; RESET lock_timeout"
DROP_UNFINISHED = [
    "DROP INDEX CONCURRENTLY IF EXISTS dbos_call_children",
    "DROP INDEX CONCURRENTLY IF EXISTS dbos_calls",
]


class Migration(PostgresMigration):
    atomic = False

    dependencies = [("dbos_django", "0012_call_children")]

    operations = [
        migrations.RunSQL([LIFT_TIMEOUTS, *DROP_UNFINISHED], [RESTORE_TIMEOUTS]),
        AddIndexConcurrently(
            "workflowstatus",
            models.Index(
                models.F("call_id"),
                models.Case(
                    models.When(
                        reason__in=["awaiting_turn", "blocked", "deadline", "withdrawn"],
                        then="reason",
                    ),
                    default="status",
                ),
                models.F("position"),
                condition=models.Q(call_id__isnull=False),
                name="dbos_call_children",
            ),
        ),
        AddIndexConcurrently(
            "stepattempt",
            models.Index(
                fields=["call_id"], condition=models.Q(call_id__isnull=False), name="dbos_calls"
            ),
        ),
        migrations.RunSQL([RESTORE_TIMEOUTS], [LIFT_TIMEOUTS]),
    ]
