"""A workflow's row, its arguments and its outcome."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

from django.db import models
from django.db.models import F, Q, Value
from django.db.models.functions import Coalesce, Collate, Left, Lower
from django.db.models.lookups import Exact
from django.db.models.signals import post_save

from ..arguments import Reference, subject_keys
from ..causes import Cause
from ..conf import config
from ..errors import UsageError
from ..status import LIVE, Status
from .base import (
    NEXT_POSITION,
    NOW,
    RANDOM_UUID,
    EngineManager,
    id_field,
    keep_order,
    workflow_relation,
)
from .schedules import Schedule, ScheduleQuerySet

_LIVE = Q(status__in=[status.value for status in LIVE])


class WorkflowQuerySet(models.QuerySet["WorkflowStatus"]):
    #: A plain DELETE would leave steps behind, to be replayed by the next owner of the id. The app
    #: sets this when it is ready, so that the models need not import the features.
    delete_through_engine: ClassVar[Callable[["WorkflowQuerySet"], tuple[int, int]]]

    def about(self, subject: models.Model | Iterable[models.Model]) -> Self:
        """The workflows started with this subject, or any of these, and their descendants."""
        subject = list(subject) if isinstance(subject, Iterator) else subject
        matches = [Q(subjects__contains=[key]) for key in subject_keys(subject)]
        found = self.filter(Q(*matches, _connector=Q.OR)) if matches else self.none()
        # On the query, because that is what a chained queryset copies.
        vars(found.query)["dbos_subject"] = subject if matches else None
        return found

    def schedules_to_erase(self) -> ScheduleQuerySet | None:
        """The schedules that ``delete`` takes too: none unless ``about`` is the only filter."""
        if (subject := vars(self.query).get("dbos_subject")) is None or self.query.is_sliced:
            return None
        workflows = WorkflowQuerySet(self.model)
        # A declared schedule is part of the code, and a worker would create it again.
        schedules = Schedule.objects.about(subject).exclude(
            declaration__isnull=False, removed_at=None
        )
        if self.query.where == workflows.about(subject).query.where:
            return schedules
        ours = workflows.of_this_app().about(subject), workflows.about(subject).of_this_app()
        if any(self.query.where == rows.query.where for rows in ours):
            return schedules.of_this_app()
        return None

    def live(self) -> Self:
        return self.filter(_LIVE)

    def of_this_app(self) -> Self:
        """The rows of ``DBOS["APP_NAME"]`` and the unnamed ones; all rows if it is unset."""
        if (name := config().app_name) is None:
            return self
        return self.filter(Q(application_name=name) | Q(application_name=None))

    def delete(self) -> tuple[int, dict[str, int]]:
        counts = self.delete_through_engine()
        labels = self.model._meta.label, Schedule._meta.label
        return sum(counts), {label: n for label, n in zip(labels, counts, strict=True) if n}

    delete.alters_data = True  # type: ignore[attr-defined]
    delete.queryset_only = True  # type: ignore[attr-defined]


WorkflowManager = EngineManager.from_queryset(WorkflowQuerySet)


class WorkflowStatus(Reference, models.Model):
    """One workflow. Times are epoch milliseconds on the database's clock."""

    workflow_uuid = id_field(primary_key=True, verbose_name="id")
    status = models.TextField(null=True, choices=[(s.value, s.value) for s in Status])
    name = models.TextField(null=True)
    attributes = models.JSONField(null=True)
    serialization = models.TextField(null=True)
    application_name = models.TextField(null=True)
    application_version = models.TextField(null=True)

    queue_name = models.TextField(null=True, db_collation="C")
    queue_partition_key = models.TextField(null=True, db_collation="C")
    deduplication_id = models.TextField(null=True)
    priority = models.IntegerField(db_default=0)
    is_debounced = models.BooleanField(db_default=False)
    debounce_deadline_epoch_ms = models.BigIntegerField(null=True)
    schedule_name = models.TextField(null=True)

    created_at = models.BigIntegerField(db_default=NOW)
    updated_at = models.BigIntegerField(db_default=NOW)
    # Set by the first claim. From then on the workflow holds its partition and needs no rate.
    started_at_epoch_ms = models.BigIntegerField(null=True)
    completed_at = models.BigIntegerField(null=True)
    workflow_timeout_ms = models.BigIntegerField(null=True)
    workflow_deadline_epoch_ms = models.BigIntegerField(null=True)
    delay_until_epoch_ms = models.BigIntegerField(null=True)
    suspend_key = models.TextField(null=True)

    executor_id = models.TextField(null=True)
    owner_xid = models.TextField(null=True)
    creator_xid = models.TextField(null=True)
    recovery_attempts = models.BigIntegerField(null=True, db_default=0)

    parent_workflow_id = models.TextField(null=True, db_collation="C")
    forked_from = models.TextField(null=True, db_collation="C")
    was_forked_from = models.BooleanField(db_default=False)

    # Only stock DBOS clients use these.
    class_name = models.TextField(null=True)
    config_name = models.TextField(null=True)
    authenticated_user = models.TextField(null=True)
    assumed_role = models.TextField(null=True)
    authenticated_roles = models.TextField(null=True)
    application_id = models.TextField(null=True)
    rate_limited = models.BooleanField(db_default=False)

    # DBOS has none of the rest.
    position = models.BigIntegerField(db_default=NEXT_POSITION)
    # The first half of every idempotency key.
    run_key = models.UUIDField(db_default=RANDOM_UUID)
    # Zero, on a row that is no fork, means that there is no history to read.
    claims = models.IntegerField(db_default=0)
    # Some workflow other than its parent has waited for it, so its changes write wake-ups.
    awaited = models.BooleanField(db_default=False)
    # It is running its last allowed recovery, apart from other workflows that have crashed.
    on_trial = models.BooleanField(db_default=False)
    reason = models.TextField(null=True)
    # Why it is suspended: in words, and as a code with fields. Read them by ``current_cause``.
    detail = models.TextField(null=True)
    cause = models.JSONField(null=True)
    error_type = models.TextField(null=True)
    failed_step = models.TextField(null=True)
    # Which checkpoints the failure came from, for a retry. It is a ``FailureTrace``.
    failure = models.JSONField(null=True)
    # The digest of each code that has tried it and blocked, with how many checkpoints it had then.
    # They count only while it is blocked.
    blocked_by = models.JSONField(null=True)
    # How many executions in a row database trouble has ended before they got any further.
    outages = models.IntegerField(null=True)
    # The key that it held when it ended, which a resume takes back if it is free.
    former_deduplication_id = models.TextField(null=True)
    undo_id = models.TextField(null=True, db_collation="C")
    context = models.TextField(null=True)
    subjects = models.JSONField(null=True)

    objects = WorkflowManager()

    class Meta:
        db_table = "dbos_workflow_status"
        verbose_name = "workflow"
        base_manager_name = "objects"
        default_permissions = ()
        permissions = [
            ("view_workflowstatus", "Can view workflows"),
            ("view_payloads", "Can view inputs, results, errors and messages"),
            ("cancel_workflow", "Can cancel workflows"),
            ("resume_workflow", "Can resume workflows"),
            ("retry_workflow", "Can retry workflows"),
            ("fork_workflow", "Can fork workflows"),
            ("rewind_workflow", "Can rewind workflows"),
            ("delete_workflow", "Can delete workflows"),
            ("send_message", "Can send messages to workflows"),
            ("release_workflow", "Can release delayed workflows"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["queue_name", "deduplication_id"],
                condition=Q(deduplication_id__isnull=False),
                name="dbos_deduplication",
            ),
        ]
        indexes = [
            # Claim order. In each partition, work that has begun comes before fresh work.
            models.Index(
                F("queue_name"),
                Coalesce("queue_partition_key", Value(""), output_field=models.TextField()),
                models.ExpressionWrapper(
                    Q(started_at_epoch_ms__isnull=True), output_field=models.BooleanField()
                ),
                F("priority"),
                F("position"),
                condition=Q(status="ENQUEUED"),
                name="dbos_ready",
            ),
            # The same order for each workflow name, so that a worker can skip names that it lacks.
            # The name is shortened to fit an index entry. The condition is spelled differently so
            # that Postgres, whatever its statistics, never uses one of the two for the other's job.
            models.Index(
                F("queue_name"),
                Collate(Left("name", 100), "C"),
                Coalesce("queue_partition_key", Value(""), output_field=models.TextField()),
                models.ExpressionWrapper(
                    Q(started_at_epoch_ms__isnull=True), output_field=models.BooleanField()
                ),
                F("priority"),
                F("position"),
                condition=Q(Exact(Lower("status"), "enqueued")),
                name="dbos_ready_by_name",
            ),
            models.Index(fields=["queue_name"], condition=Q(status="PENDING"), name="dbos_running"),
            models.Index(
                fields=["delay_until_epoch_ms"],
                condition=Q(status__in=["DELAYED", "SUSPENDED"]),
                name="dbos_timers",
            ),
            models.Index(
                fields=["workflow_deadline_epoch_ms"],
                condition=Q(workflow_deadline_epoch_ms__isnull=False) & _LIVE,
                name="dbos_deadlines",
            ),
            models.Index(
                fields=["queue_name", "queue_partition_key"],
                condition=Q(queue_partition_key__isnull=False, started_at_epoch_ms__isnull=False)
                & _LIVE,
                name="dbos_partition_holders",
            ),
            models.Index(
                fields=["parent_workflow_id"],
                condition=Q(parent_workflow_id__isnull=False),
                name="dbos_children",
            ),
            models.Index(
                fields=["forked_from"], condition=Q(forked_from__isnull=False), name="dbos_forks"
            ),
            # For the admin. A workflow that succeeds never enters it.
            models.Index(
                fields=["status", "completed_at"],
                condition=Q(status__in=["ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"])
                | Q(reason="blocked")
                | Q(recovery_attempts__gte=2),
                name="dbos_troubled",
            ),
            models.Index(fields=["created_at"], name="dbos_created"),
            models.Index(
                fields=["completed_at"], condition=Q(completed_at__isnull=False), name="dbos_ended"
            ),
        ]

    def __str__(self) -> str:
        return self.workflow_uuid

    def save(self, *args: Any, **kwargs: Any) -> None:
        if not self._state.adding and kwargs.get("update_fields") is None:
            raise UsageError(
                "save() would write an old status and owner over the workflow's row. Use "
                "dbos.set_attributes(), cancel(), resume() and the like."
            )
        super().save(*args, **kwargs)

    @property
    def id(self) -> str:  # type: ignore[override]
        return self.workflow_uuid

    @property
    def current_cause(self) -> Cause | None:
        return Cause.of_row(self.cause, self.detail)

    def delete(self, *args: Any, **kwargs: Any) -> tuple[int, dict[str, int]]:
        return WorkflowStatus.objects.filter(pk=self.pk).delete()


class WorkflowInput(models.Model):
    workflow_uuid = id_field(primary_key=True)
    workflow = workflow_relation("input_rows")
    inputs = models.TextField(null=True)
    retention_timestamp = models.BigIntegerField(db_default=NOW)

    objects = EngineManager["WorkflowInput"]()

    class Meta:
        db_table = "dbos_workflow_input"
        default_permissions = ()

    def __str__(self) -> str:
        return f"input of {self.workflow_uuid}"


class WorkflowOutput(models.Model):
    workflow_uuid = id_field(primary_key=True)
    workflow = workflow_relation("output_rows")
    output = models.TextField(null=True)
    error = models.TextField(null=True)
    retention_timestamp = models.BigIntegerField(db_default=NOW)
    # Not DBOS's. The status row's word is the input's format, which the outcome may not share.
    serialization = models.TextField(null=True)

    objects = EngineManager["WorkflowOutput"]()

    class Meta:
        db_table = "dbos_workflow_output"
        default_permissions = ()

    def __str__(self) -> str:
        return f"outcome of {self.workflow_uuid}"


post_save.connect(keep_order, WorkflowStatus)
