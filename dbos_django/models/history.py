"""Defines the tables that hold a workflow's history: its checkpoints and its failed attempts."""

from typing import Any, NoReturn

from django.db import models
from django.db.models import Q

from ..errors import UsageError
from .base import NOW, EngineManager, id_field, workflow_relation


def _refuse_deletion() -> NoReturn:
    raise UsageError(
        "A step whose checkpoint is deleted would run again. Delete the whole workflow, or use "
        "dbos.rewind() or dbos.fork() to run steps again."
    )


class StepQuerySet(models.QuerySet["OperationOutput"]):
    """A queryset of checkpoints, which refuses to delete them."""

    def delete(self) -> NoReturn:
        _refuse_deletion()

    delete.alters_data = True  # type: ignore[attr-defined]
    delete.queryset_only = True  # type: ignore[attr-defined]


StepManager = EngineManager.from_queryset(StepQuerySet)


class OperationOutput(models.Model):
    """A checkpoint: the result or the error of one step."""

    pk = models.CompositePrimaryKey("workflow_uuid", "function_id")
    workflow_uuid = id_field()
    workflow = workflow_relation("steps")
    function_id = models.IntegerField()
    function_name = models.TextField()
    output = models.TextField(null=True)
    error = models.TextField(null=True)
    serialization = models.TextField(null=True)
    child_workflow_id = models.TextField(null=True, db_collation="C")
    started_at_epoch_ms = models.BigIntegerField(null=True)
    completed_at_epoch_ms = models.BigIntegerField(null=True)
    application_name = models.TextField(null=True)
    retention_timestamp = models.BigIntegerField(db_default=NOW)
    # A hash of the call's arguments, which lets a replay notice calls that have been reordered.
    fingerprint = models.BigIntegerField(null=True)
    # True if the call was made in an `except` or `finally` block for a failure that has since been
    # retried. Replays skip it.
    superseded = models.BooleanField(null=True)

    objects = StepManager()

    class Meta:
        db_table = "dbos_operation_outputs"
        verbose_name = "step"
        ordering = ["workflow_uuid", "function_id"]
        default_permissions = ()
        indexes = [
            # Retention uses this to find the workflows that still refer to a given one.
            models.Index(
                fields=["child_workflow_id"],
                condition=Q(child_workflow_id__isnull=False),
                name="dbos_handles",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.workflow_uuid} step {self.function_id}: {self.function_name}"

    def delete(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_deletion()


class StepAttempt(models.Model):
    """A failed attempt of a step that will be retried.

    Attempt number 0 is different: it records the start and the timeout of a wait that was
    suspended, or that a call has started children to do its work.
    """

    pk = models.CompositePrimaryKey("workflow_uuid", "function_id", "attempt")
    workflow_uuid = id_field()
    workflow = workflow_relation("attempts")
    function_id = models.IntegerField()
    attempt = models.IntegerField()
    function_name = models.TextField()
    error = models.TextField(null=True)
    serialization = models.TextField(null=True)
    started_at_epoch_ms = models.BigIntegerField()
    completed_at_epoch_ms = models.BigIntegerField(null=True)
    # When the next attempt is due, or when the wait times out.
    due_at_epoch_ms = models.BigIntegerField(null=True)
    # For a queued step or a map: the ``call_id`` of its children, and a hash of its arguments.
    call_id = models.TextField(null=True, db_collation="C")
    fingerprint = models.BigIntegerField(null=True)

    objects = EngineManager["StepAttempt"]()

    class Meta:
        db_table = "dbos_step_attempts"
        ordering = ["workflow_uuid", "function_id", "attempt"]
        default_permissions = ()
        indexes = [
            models.Index(fields=["call_id"], condition=Q(call_id__isnull=False), name="dbos_calls")
        ]

    def __str__(self) -> str:
        return f"{self.workflow_uuid} step {self.function_id}, attempt {self.attempt}"


class JournalRow(models.Model):
    """Part of an async workflow's journal: the order in which its calls and timers ended.

    ``engine.journal`` describes the entries. A foreign key deletes the rows with their workflow.
    """

    pk = models.CompositePrimaryKey("workflow_uuid", "number")
    workflow_uuid = id_field()
    workflow = workflow_relation("journal")
    number = models.IntegerField()
    # The step id that the body's next call would have got when the entries were made.
    function_id = models.IntegerField()
    entries = models.TextField()

    objects = EngineManager["JournalRow"]()

    class Meta:
        db_table = "dbos_journal"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.workflow_uuid} journal row {self.number}"
