"""What a workflow has done: its checkpoints, and the attempts that came before them."""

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
    # A hash of the call's arguments, by which a replay notices calls that have changed places.
    fingerprint = models.BigIntegerField(null=True)
    # It ran in an `except` or a `finally` for a failure that has been retried. Replays pass it by.
    superseded = models.BooleanField(null=True)

    objects = StepManager()

    class Meta:
        db_table = "dbos_operation_outputs"
        verbose_name = "step"
        ordering = ["workflow_uuid", "function_id"]
        default_permissions = ()
        indexes = [
            # Who holds a handle to a workflow, for retention.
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
    """A failed attempt that is to be retried or, as attempt 0, the start of a wait that parked."""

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

    objects = EngineManager["StepAttempt"]()

    class Meta:
        db_table = "dbos_step_attempts"
        ordering = ["workflow_uuid", "function_id", "attempt"]
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.workflow_uuid} step {self.function_id}, attempt {self.attempt}"
