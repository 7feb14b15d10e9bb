"""Defines the tables that hold each workflow's status, its arguments and its result."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

from django.db import models
from django.db.models import F, Q, Value
from django.db.models.functions import Coalesce, Collate, Left, Lower
from django.db.models.lookups import Exact
from django.db.models.signals import post_save
from django.utils.translation import gettext_lazy as _

from ..arguments import Reference, subject_keys
from ..causes import Cause
from ..errors import UsageError
from ..redaction import Redaction
from ..status import CALL_REASONS, LIVE, Status
from .base import (
    NEXT_POSITION,
    NOW,
    RANDOM_UUID,
    EngineManager,
    belongs_to_this_app,
    id_field,
    keep_order,
    workflow_relation,
)
from .schedules import Schedule, ScheduleQuerySet

_LIVE = Q(status__in=[status.value for status in LIVE])


class WorkflowQuerySet(models.QuerySet["WorkflowStatus"]):
    """A queryset of workflows, whose ``delete()`` also removes everything that belongs to them."""

    #: The function that does the deleting. A plain DELETE would leave checkpoints behind, and the
    #: next workflow with the same id would replay them. ``DbosConfig.ready`` sets this, so that the
    #: models need not import the features.
    delete_through_engine: ClassVar[Callable[["WorkflowQuerySet"], tuple[int, int]]]
    redact_through_engine: ClassVar[Callable[["WorkflowQuerySet"], Redaction]]
    aredact_through_engine: ClassVar[Callable[["WorkflowQuerySet"], Awaitable[Redaction]]]

    def about(self, subject: models.Model | Iterable[models.Model]) -> Self:
        """Returns the workflows with this subject, or any of these, and their descendants."""
        subject = list(subject) if isinstance(subject, Iterator) else subject
        matches = [Q(subjects__contains=[key]) for key in subject_keys(subject)]
        found = self.filter(Q(*matches, _connector=Q.OR)) if matches else self.none()
        # Remember the subject for delete(). It is kept on the query, which chained querysets copy.
        vars(found.query)["dbos_subject"] = subject if matches else None
        return found

    def schedules_to_erase(self) -> ScheduleQuerySet | None:
        """Returns the schedules that ``delete()`` removes along with the workflows.

        There are none unless ``about()`` is the only filter, apart from ``of_this_app()``.
        """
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
        """Returns the workflows that have not ended."""
        return self.filter(_LIVE)

    def of_this_app(self) -> Self:
        """Returns the rows of ``DBOS["APP_NAME"]`` or of no app. If it is unset, returns all."""
        return self.filter(is_ours) if (is_ours := belongs_to_this_app()) else self

    def delete(self) -> tuple[int, dict[str, int]]:
        counts = self.delete_through_engine()
        labels = self.model._meta.label, Schedule._meta.label
        return sum(counts), {label: n for label, n in zip(labels, counts, strict=True) if n}

    def redact(self) -> Redaction:
        """Removes the payloads of these workflows, and of their descendants and forks.

        Names, times and outcomes stay. It skips those that are live, or that a live one needs.
        """
        return self.redact_through_engine()

    def aredact(self) -> Awaitable[Redaction]:
        return self.aredact_through_engine()

    delete.alters_data = redact.alters_data = aredact.alters_data = True  # type: ignore[attr-defined]
    delete.queryset_only = redact.queryset_only = aredact.queryset_only = True  # type: ignore[attr-defined]


WorkflowManager = EngineManager.from_queryset(WorkflowQuerySet)


class WorkflowStatus(Reference, models.Model):
    """One workflow. Times are milliseconds since the epoch, on the database's clock."""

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
    # Set by the first claim. From then on the workflow occupies a place in its partition, and later
    # claims do not count against the rate limit.
    started_at_epoch_ms = models.BigIntegerField(null=True)
    completed_at = models.BigIntegerField(null=True)
    workflow_timeout_ms = models.BigIntegerField(null=True)
    workflow_deadline_epoch_ms = models.BigIntegerField(null=True)
    delay_until_epoch_ms = models.BigIntegerField(null=True)
    suspend_key = models.TextField(null=True)

    executor_id = models.TextField(null=True)
    # The token of the current claim, which the ownership check compares.
    owner_xid = models.TextField(null=True)
    creator_xid = models.TextField(null=True)
    recovery_attempts = models.BigIntegerField(null=True, db_default=0)

    parent_workflow_id = models.TextField(null=True, db_collation="C")
    forked_from = models.TextField(null=True, db_collation="C")
    #: True on the original once a fork has been made of it. The fork itself has ``forked_from``.
    was_forked_from = models.BooleanField(db_default=False)

    # Only DBOS's own clients use these columns.
    class_name = models.TextField(null=True)
    config_name = models.TextField(null=True)
    authenticated_user = models.TextField(null=True)
    assumed_role = models.TextField(null=True)
    authenticated_roles = models.TextField(null=True)
    application_id = models.TextField(null=True)
    rate_limited = models.BooleanField(db_default=False)

    # The remaining columns do not exist in DBOS. The first orders workflows by arrival.
    position = models.BigIntegerField(db_default=NEXT_POSITION)
    # The prefix of the idempotency keys of its steps.
    run_key = models.UUIDField(db_default=RANDOM_UUID)
    # How often it has been claimed. Zero means that it has no history to read, unless it is a fork.
    claims = models.IntegerField(db_default=0)
    # True once a workflow other than its parent has waited for it. Its changes then insert
    # wake-ups.
    awaited = models.BooleanField(db_default=False)
    # True while it runs its last allowed recovery, apart from other workflows that have crashed.
    on_trial = models.BooleanField(db_default=False)
    reason = models.TextField(null=True)
    # Why it is suspended, as text and as a code with fields. Use ``current_cause`` to read them.
    detail = models.TextField(null=True)
    cause = models.JSONField(null=True)
    error_type = models.TextField(null=True)
    failed_step = models.TextField(null=True)
    # A ``FailureTrace``, which tells a retry which checkpoints the failure came from.
    failure = models.JSONField(null=True)
    # The digest of each version of the code that has blocked on it, with the number of checkpoints
    # that it had then. This matters only while it is blocked.
    blocked_by = models.JSONField(null=True)
    # How many runs in a row an outage has ended before they made any progress.
    outages = models.IntegerField(null=True)
    # The deduplication key that it had when it ended. A resume takes the key back if it is free.
    former_deduplication_id = models.TextField(null=True)
    # The id of the workflow that runs its compensations.
    undo_id = models.TextField(null=True, db_collation="C")
    # For a queued step or an item of a map, the id of the parent's call whose work it does.
    call_id = models.TextField(null=True, db_collation="C")
    context = models.TextField(null=True)
    subjects = models.JSONField(null=True)
    # When ``redact()`` first removed its payloads.
    redacted_at = models.BigIntegerField(null=True)

    objects = WorkflowManager()

    class Meta:
        db_table = "dbos_workflow_status"
        verbose_name = _("workflow")
        verbose_name_plural = _("workflows")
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
            ("start_workflow", "Can start workflows"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["queue_name", "deduplication_id"],
                condition=Q(deduplication_id__isnull=False),
                name="dbos_deduplication",
            ),
        ]
        indexes = [
            # This is the order of claiming. In each partition, workflows that have already started
            # come before new ones.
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
            # This lets the admin find workflows in trouble. One that simply succeeds is never added
            # to it.
            models.Index(
                fields=["status", "completed_at"],
                condition=Q(status__in=["ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"])
                | Q(reason="blocked")
                | Q(recovery_attempts__gte=2),
                name="dbos_troubled",
            ),
            models.Index(
                F("call_id"),
                models.Case(
                    models.When(reason__in=[word.value for word in CALL_REASONS], then="reason"),
                    default="status",
                ),
                F("position"),
                condition=Q(call_id__isnull=False),
                name="dbos_call_children",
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
    """A workflow's serialized arguments."""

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
    """A workflow's serialized return value or exception."""

    workflow_uuid = id_field(primary_key=True)
    workflow = workflow_relation("output_rows")
    output = models.TextField(null=True)
    error = models.TextField(null=True)
    retention_timestamp = models.BigIntegerField(db_default=NOW)
    # DBOS does not have this column. The one on the status row gives the format of the arguments,
    # and the result may have a different one.
    serialization = models.TextField(null=True)

    objects = EngineManager["WorkflowOutput"]()

    class Meta:
        db_table = "dbos_workflow_output"
        default_permissions = ()

    def __str__(self) -> str:
        return f"outcome of {self.workflow_uuid}"


post_save.connect(keep_order, WorkflowStatus)
