from typing import Any

import django.db.models.deletion
import django.db.models.functions.comparison
from django.db import migrations, models

# statement_timestamp() moves on inside a long transaction, and is stable enough for an index scan.
CLOCK = """
    CREATE FUNCTION dbos_now() RETURNS bigint LANGUAGE sql STABLE PARALLEL SAFE
    RETURN floor(date_part('epoch', statement_timestamp()) * 1000)::bigint
        + coalesce(nullif(current_setting('dbos.clock_offset', true), ''), '0')::bigint;
    CREATE SEQUENCE dbos_position
"""

# Plain SQL cannot raise. Class 55 is for an object that is not in the state that is needed.
FENCE = """
    CREATE FUNCTION dbos_fenced(id text) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
        RAISE SQLSTATE '55D01' USING MESSAGE =
            'an execution rolls back, since it no longer owns the workflow ' || quote_literal(id);
    END $$
"""

FOREIGN_KEYS = [
    f"ALTER TABLE {table} ADD FOREIGN KEY ({column}) REFERENCES dbos_workflow_status "
    "ON DELETE CASCADE"
    for table, column in [
        ("dbos_notifications", "destination_uuid"),
        ("dbos_workflow_events", "workflow_uuid"),
        ("dbos_workflow_events_history", "workflow_uuid"),
        ("dbos_streams", "workflow_uuid"),
    ]
]

# As models' indexes, these would need django.contrib.postgres among the installed apps.
GIN_INDEXES = [
    f"CREATE INDEX dbos_{column} ON dbos_workflow_status USING gin ({column} jsonb_path_ops) "
    f"WHERE {column} IS NOT NULL"
    for column in ("subjects", "attributes")
]

# Live rows leave dead index entries at the heads of the queues. By default these would wait for a
# vacuum until they made up a fifth of a table that is mostly history.
VACUUM = """
    ALTER TABLE dbos_workflow_status
    SET (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000)
"""


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.RunSQL([FENCE], "DROP FUNCTION dbos_fenced"),
        migrations.RunSQL(CLOCK, "DROP FUNCTION dbos_now; DROP SEQUENCE dbos_position"),
        migrations.CreateModel(
            name="QueueState",
            fields=[
                ("name", models.TextField(db_collation="C", primary_key=True, serialize=False)),
                ("declared", models.JSONField(null=True)),
                ("overrides", models.JSONField(db_default={})),
                ("paused", models.BooleanField(db_default=False)),
            ],
            options={
                "verbose_name": "queue",
                "db_table": "dbos_queues",
                "permissions": [
                    ("pause_queue", "Can pause and resume queues"),
                    ("change_queue", "Can change queues' limits"),
                ],
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="WakeUp",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("own", models.BooleanField(db_default=False)),
            ],
            options={
                "db_table": "dbos_wakeups",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("host", models.TextField()),
                ("pid", models.IntegerField()),
                ("application_name", models.TextField(null=True)),
                ("application_version", models.TextField(null=True)),
                ("queues", models.JSONField(null=True)),
                ("workflow_names", models.JSONField()),
                ("concurrency", models.IntegerField()),
                ("running", models.IntegerField(db_default=0)),
                ("stopping", models.BooleanField(db_default=False)),
                ("stalled_ms", models.BigIntegerField(db_default=0)),
                (
                    "started_at",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
                (
                    "heartbeat_at",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
                ("lease_ms", models.BigIntegerField()),
                ("session_lock", models.BigIntegerField(null=True)),
            ],
            options={
                "db_table": "dbos_workers",
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="RateUse",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("queue_name", models.TextField(db_collation="C")),
                ("partition_key", models.TextField(db_collation="C")),
                ("starts", models.IntegerField()),
                ("expires_at", models.BigIntegerField()),
            ],
            options={
                "db_table": "dbos_rate_uses",
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["queue_name", "partition_key", "expires_at"], name="dbos_rates"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("name", models.TextField(db_collation="C", primary_key=True, serialize=False)),
                ("workflow_name", models.TextField()),
                ("cron", models.TextField()),
                ("timezone", models.TextField()),
                ("catch_up", models.TextField()),
                ("overlap", models.TextField()),
                ("options", models.JSONField(default=dict)),
                ("inputs", models.TextField(null=True)),
                ("serialization", models.TextField(null=True)),
                ("context", models.TextField(null=True)),
                ("application_name", models.TextField(null=True)),
                ("declaration", models.TextField(null=True)),
                ("declared_by", models.JSONField(default=list)),
                ("removed_at", models.BigIntegerField(null=True)),
                ("paused", models.BooleanField(default=False)),
                ("next_tick_at", models.BigIntegerField(null=True)),
                ("last_tick_at", models.BigIntegerField(null=True)),
                ("problem", models.TextField(null=True)),
                ("retry_at", models.BigIntegerField(null=True)),
                (
                    "created_at",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
            ],
            options={
                "db_table": "dbos_schedules",
                "permissions": [
                    ("pause_schedule", "Can pause and resume schedules"),
                    ("trigger_schedule", "Can run schedules now"),
                    ("backfill_schedule", "Can backfill schedules"),
                ],
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        condition=models.Q(("paused", False), ("removed_at", None)),
                        fields=["next_tick_at"],
                        name="dbos_ticks",
                    ),
                    models.Index(
                        condition=models.Q(("declaration__isnull", False)),
                        fields=["name"],
                        name="dbos_declared",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Waiter",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("kind", models.TextField()),
                ("target_uuid", models.TextField(db_collation="C")),
                ("key", models.TextField(null=True)),
                ("stream_offset", models.IntegerField(null=True)),
                ("batch", models.IntegerField(null=True)),
                ("fail_fast", models.BooleanField(db_default=False)),
            ],
            options={
                "db_table": "dbos_waiters",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["workflow_uuid", "batch"], name="dbos_waits_of"),
                    models.Index(fields=["target_uuid"], name="dbos_waits_for"),
                ],
            },
        ),
        migrations.CreateModel(
            name="WorkflowStatus",
            fields=[
                (
                    "workflow_uuid",
                    models.TextField(
                        db_collation="C", primary_key=True, serialize=False, verbose_name="id"
                    ),
                ),
                (
                    "status",
                    models.TextField(
                        choices=[
                            ("ENQUEUED", "ENQUEUED"),
                            ("DELAYED", "DELAYED"),
                            ("PENDING", "PENDING"),
                            ("SUSPENDED", "SUSPENDED"),
                            ("SUCCESS", "SUCCESS"),
                            ("ERROR", "ERROR"),
                            ("CANCELLED", "CANCELLED"),
                            ("MAX_RECOVERY_ATTEMPTS_EXCEEDED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"),
                        ],
                        null=True,
                    ),
                ),
                ("name", models.TextField(null=True)),
                ("attributes", models.JSONField(null=True)),
                ("serialization", models.TextField(null=True)),
                ("application_name", models.TextField(null=True)),
                ("application_version", models.TextField(null=True)),
                ("queue_name", models.TextField(db_collation="C", null=True)),
                ("queue_partition_key", models.TextField(db_collation="C", null=True)),
                ("deduplication_id", models.TextField(null=True)),
                ("priority", models.IntegerField(db_default=0)),
                ("is_debounced", models.BooleanField(db_default=False)),
                ("debounce_deadline_epoch_ms", models.BigIntegerField(null=True)),
                ("schedule_name", models.TextField(null=True)),
                (
                    "created_at",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
                (
                    "updated_at",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
                ("started_at_epoch_ms", models.BigIntegerField(null=True)),
                ("completed_at", models.BigIntegerField(null=True)),
                ("workflow_timeout_ms", models.BigIntegerField(null=True)),
                ("workflow_deadline_epoch_ms", models.BigIntegerField(null=True)),
                ("delay_until_epoch_ms", models.BigIntegerField(null=True)),
                ("suspend_key", models.TextField(null=True)),
                ("executor_id", models.TextField(null=True)),
                ("owner_xid", models.TextField(null=True)),
                ("creator_xid", models.TextField(null=True)),
                ("recovery_attempts", models.BigIntegerField(db_default=0, null=True)),
                ("parent_workflow_id", models.TextField(db_collation="C", null=True)),
                ("forked_from", models.TextField(db_collation="C", null=True)),
                ("was_forked_from", models.BooleanField(db_default=False)),
                ("class_name", models.TextField(null=True)),
                ("config_name", models.TextField(null=True)),
                ("authenticated_user", models.TextField(null=True)),
                ("assumed_role", models.TextField(null=True)),
                ("authenticated_roles", models.TextField(null=True)),
                ("application_id", models.TextField(null=True)),
                ("rate_limited", models.BooleanField(db_default=False)),
                (
                    "position",
                    models.BigIntegerField(
                        db_default=models.Func(
                            models.Value("dbos_position"),
                            function="nextval",
                            output_field=models.BigIntegerField(),
                        )
                    ),
                ),
                (
                    "run_key",
                    models.UUIDField(
                        db_default=models.Func(
                            function="gen_random_uuid", output_field=models.UUIDField()
                        )
                    ),
                ),
                ("claims", models.IntegerField(db_default=0)),
                ("awaited", models.BooleanField(db_default=False)),
                ("on_trial", models.BooleanField(db_default=False)),
                ("reason", models.TextField(null=True)),
                ("detail", models.TextField(null=True)),
                ("error_type", models.TextField(null=True)),
                ("failed_step", models.TextField(null=True)),
                ("former_deduplication_id", models.TextField(null=True)),
                ("undo_id", models.TextField(db_collation="C", null=True)),
                ("context", models.TextField(null=True)),
                ("subjects", models.JSONField(null=True)),
            ],
            options={
                "verbose_name": "workflow",
                "db_table": "dbos_workflow_status",
                "permissions": [
                    ("view_workflowstatus", "Can view workflows"),
                    ("view_payloads", "Can view inputs, results, errors and messages"),
                    ("cancel_workflow", "Can cancel workflows"),
                    ("resume_workflow", "Can resume workflows"),
                    ("fork_workflow", "Can fork workflows"),
                    ("rewind_workflow", "Can rewind workflows"),
                    ("delete_workflow", "Can delete workflows"),
                    ("send_message", "Can send messages to workflows"),
                    ("release_workflow", "Can release delayed workflows"),
                ],
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        models.F("queue_name"),
                        django.db.models.functions.comparison.Coalesce(
                            "queue_partition_key", models.Value(""), output_field=models.TextField()
                        ),
                        models.ExpressionWrapper(
                            models.Q(("started_at_epoch_ms__isnull", True)),
                            output_field=models.BooleanField(),
                        ),
                        models.F("priority"),
                        models.F("position"),
                        condition=models.Q(("status", "ENQUEUED")),
                        name="dbos_ready",
                    ),
                    models.Index(
                        condition=models.Q(("status", "PENDING")),
                        fields=["queue_name"],
                        name="dbos_running",
                    ),
                    models.Index(
                        condition=models.Q(("status__in", ["DELAYED", "SUSPENDED"])),
                        fields=["delay_until_epoch_ms"],
                        name="dbos_timers",
                    ),
                    models.Index(
                        condition=models.Q(
                            ("workflow_deadline_epoch_ms__isnull", False),
                            ("status__in", ["ENQUEUED", "DELAYED", "PENDING", "SUSPENDED"]),
                        ),
                        fields=["workflow_deadline_epoch_ms"],
                        name="dbos_deadlines",
                    ),
                    models.Index(
                        condition=models.Q(
                            ("queue_partition_key__isnull", False),
                            ("started_at_epoch_ms__isnull", False),
                            ("status__in", ["ENQUEUED", "DELAYED", "PENDING", "SUSPENDED"]),
                        ),
                        fields=["queue_name", "queue_partition_key"],
                        name="dbos_partition_holders",
                    ),
                    models.Index(
                        condition=models.Q(("parent_workflow_id__isnull", False)),
                        fields=["parent_workflow_id"],
                        name="dbos_children",
                    ),
                    models.Index(
                        condition=models.Q(("forked_from__isnull", False)),
                        fields=["forked_from"],
                        name="dbos_forks",
                    ),
                    models.Index(
                        condition=models.Q(
                            (
                                "status__in",
                                ["ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"],
                            ),
                            ("reason", "blocked"),
                            ("recovery_attempts__gte", 2),
                            _connector="OR",
                        ),
                        fields=["status", "completed_at"],
                        name="dbos_troubled",
                    ),
                    models.Index(fields=["created_at"], name="dbos_created"),
                    models.Index(
                        condition=models.Q(("completed_at__isnull", False)),
                        fields=["completed_at"],
                        name="dbos_ended",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("deduplication_id__isnull", False)),
                        fields=("queue_name", "deduplication_id"),
                        name="dbos_deduplication",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="WorkflowOutput",
            fields=[
                (
                    "workflow_uuid",
                    models.TextField(db_collation="C", primary_key=True, serialize=False),
                ),
                ("output", models.TextField(null=True)),
                ("error", models.TextField(null=True)),
                (
                    "retention_timestamp",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
                ("serialization", models.TextField(null=True)),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="output_rows",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "db_table": "dbos_workflow_output",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="WorkflowInput",
            fields=[
                (
                    "workflow_uuid",
                    models.TextField(db_collation="C", primary_key=True, serialize=False),
                ),
                ("inputs", models.TextField(null=True)),
                (
                    "retention_timestamp",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="input_rows",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "db_table": "dbos_workflow_input",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="WorkflowEventHistory",
            fields=[
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("key", models.TextField()),
                ("value", models.TextField()),
                ("serialization", models.TextField(null=True)),
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "workflow_uuid",
                        "function_id",
                        "key",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("function_id", models.IntegerField()),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="event_history",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "db_table": "dbos_workflow_events_history",
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="WorkflowEvent",
            fields=[
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("key", models.TextField()),
                ("value", models.TextField()),
                ("serialization", models.TextField(null=True)),
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "workflow_uuid",
                        "key",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="events",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "db_table": "dbos_workflow_events",
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StreamValue",
            fields=[
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("key", models.TextField()),
                ("value", models.TextField()),
                ("serialization", models.TextField(null=True)),
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "workflow_uuid",
                        "key",
                        "offset",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("offset", models.IntegerField()),
                ("function_id", models.IntegerField(db_default=0)),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="stream_values",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "db_table": "dbos_streams",
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StepAttempt",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "workflow_uuid",
                        "function_id",
                        "attempt",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("function_id", models.IntegerField()),
                ("attempt", models.IntegerField()),
                ("function_name", models.TextField()),
                ("error", models.TextField(null=True)),
                ("serialization", models.TextField(null=True)),
                ("started_at_epoch_ms", models.BigIntegerField()),
                ("completed_at_epoch_ms", models.BigIntegerField(null=True)),
                ("due_at_epoch_ms", models.BigIntegerField(null=True)),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="attempts",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "db_table": "dbos_step_attempts",
                "ordering": ["workflow_uuid", "function_id", "attempt"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="OperationOutput",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "workflow_uuid",
                        "function_id",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("workflow_uuid", models.TextField(db_collation="C")),
                ("function_id", models.IntegerField()),
                ("function_name", models.TextField()),
                ("output", models.TextField(null=True)),
                ("error", models.TextField(null=True)),
                ("serialization", models.TextField(null=True)),
                ("child_workflow_id", models.TextField(db_collation="C", null=True)),
                ("started_at_epoch_ms", models.BigIntegerField(null=True)),
                ("completed_at_epoch_ms", models.BigIntegerField(null=True)),
                ("application_name", models.TextField(null=True)),
                (
                    "retention_timestamp",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["workflow_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="steps",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "verbose_name": "step",
                "db_table": "dbos_operation_outputs",
                "ordering": ["workflow_uuid", "function_id"],
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        condition=models.Q(("child_workflow_id__isnull", False)),
                        fields=["child_workflow_id"],
                        name="dbos_handles",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Notification",
            fields=[
                (
                    "message_uuid",
                    models.TextField(
                        db_collation="C",
                        db_default=models.Func(
                            function="gen_random_uuid", output_field=models.UUIDField()
                        ),
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("destination_uuid", models.TextField(db_collation="C")),
                ("topic", models.TextField(null=True)),
                ("message", models.TextField()),
                ("serialization", models.TextField(null=True)),
                (
                    "created_at_epoch_ms",
                    models.BigIntegerField(
                        db_default=models.Func(
                            function="dbos_now", output_field=models.BigIntegerField()
                        )
                    ),
                ),
                ("consumed", models.BooleanField(db_default=False)),
                ("consumed_by_function_id", models.IntegerField(null=True)),
                (
                    "position",
                    models.BigIntegerField(
                        db_default=models.Func(
                            models.Value("dbos_position"),
                            function="nextval",
                            output_field=models.BigIntegerField(),
                        )
                    ),
                ),
                (
                    "workflow",
                    models.ForeignObject(
                        from_fields=["destination_uuid"],
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="messages",
                        serialize=False,
                        to="dbos_django.workflowstatus",
                        to_fields=["workflow_uuid"],
                    ),
                ),
            ],
            options={
                "verbose_name": "message",
                "db_table": "dbos_notifications",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["destination_uuid"], name="dbos_mailbox"),
                    models.Index(
                        condition=models.Q(("consumed", False)),
                        fields=["destination_uuid", "topic", "position"],
                        name="dbos_unread",
                    ),
                ],
            },
        ),
        migrations.RunSQL([*FOREIGN_KEYS, *GIN_INDEXES, VACUUM], migrations.RunSQL.noop),
    ]

    # A project's other databases need not be Postgres. A system check covers the engine's own.

    def apply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return self.mutate_state(project_state, preserve=False)
        state = super().apply(project_state, schema_editor, collect_sql)
        # Django gives each text key a second index, for LIKE. With the C collation one does both.
        deferred = schema_editor.deferred_sql
        deferred[:] = [sql for sql in deferred if "text_pattern_ops" not in str(sql)]
        return state

    def unapply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        if schema_editor.connection.vendor != "postgresql":
            return project_state
        return super().unapply(project_state, schema_editor, collect_sql)
