"""Holds small ORM queries about workflows.

Models are imported inside the functions, because ``dbos_django`` is imported before Django's app
registry is ready.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from django.db.models import Q, QuerySet

from ..conf import config
from ..errors import InvalidArgument
from ..status import Status

if TYPE_CHECKING:
    from ..models import WorkflowQuerySet, WorkflowStatus


def all_workflows() -> "WorkflowQuerySet":
    from ..models import WorkflowStatus

    return WorkflowStatus.objects.all()


def ids_of(queryset: QuerySet[Any]) -> list[str]:
    if not issubclass(queryset.model, all_workflows().model):
        raise InvalidArgument(
            f"Expected a queryset of WorkflowStatus, not of {queryset.model.__name__}. "
            "WorkflowStatus.objects.about(instance) finds the workflows about an object."
        )
    return list(queryset.using(config().database).values_list("pk", flat=True))


def stored_inputs(ids: list[str]) -> dict[str, str | None]:
    from ..models import WorkflowInput

    return dict(WorkflowInput.objects.filter(pk__in=ids).values_list("workflow_uuid", "inputs"))


def running_count(queue: str | None) -> int:
    return all_workflows().filter(status=Status.PENDING, queue_name=queue).count()


def partition_holders(row: "WorkflowStatus", limit: int) -> list[str]:
    """Returns the started, live workflows that occupy this workflow's partition."""
    same = Q(queue_name=row.queue_name, queue_partition_key=row.queue_partition_key)
    holders = all_workflows().live().filter(same, started_at_epoch_ms__isnull=False)
    return list(holders.values_list("pk", flat=True)[:limit])


def recent_starts(queue: str | None, partition: str, now: int) -> int:
    """Counts the starts that still count against a rate limit."""
    from ..models import RateUse

    uses = RateUse.objects.filter(queue_name=queue, partition_key=partition, expires_at__gt=now)
    return sum(uses.values_list("starts", flat=True))


class StoredResult(NamedTuple):
    """This is a workflow's return value or error, still serialized. Either may be None."""

    output: str | None
    error: str | None
    format: str | None


def stored_result(row: "WorkflowStatus") -> StoredResult:
    from ..models import WorkflowOutput

    saved = WorkflowOutput.objects.filter(pk=row.pk).first() or WorkflowOutput()
    return StoredResult(saved.output, saved.error, saved.serialization or row.serialization)
