"""Reads that go through the ORM.

``dbos_django`` is imported before Django's app registry is ready, so the models are imported late.
"""

from typing import TYPE_CHECKING, Any

from django.db.models import Q, QuerySet

from ..conf import config
from ..errors import InvalidArgument
from ..status import DEFAULT_QUEUE, INTERNAL_QUEUE, Status

if TYPE_CHECKING:
    from ..models import Worker, WorkflowQuerySet, WorkflowStatus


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


def live_workers(now: int) -> list["Worker"]:
    """Those whose leases have not run out."""
    from ..models import Worker

    return [w for w in Worker.objects.all() if w.heartbeat_at + w.lease_ms > now]


def claiming_workers(now: int) -> list["Worker"]:
    """Those that still take new work."""
    return [worker for worker in live_workers(now) if not worker.stopping]


def served_names() -> set[str]:
    from ..models import Worker

    return {
        name for names in Worker.objects.values_list("workflow_names", flat=True) for name in names
    }


def serves_queue(served: list[str] | None, queue: str | None) -> bool:
    return served is None or (DEFAULT_QUEUE if queue == INTERNAL_QUEUE else queue) in served


def running_count(queue: str | None) -> int:
    return all_workflows().filter(status=Status.PENDING, queue_name=queue).count()


def partition_holders(row: "WorkflowStatus", limit: int) -> list[str]:
    same = Q(queue_name=row.queue_name, queue_partition_key=row.queue_partition_key)
    holders = all_workflows().live().filter(same, started_at_epoch_ms__isnull=False)
    return list(holders.values_list("pk", flat=True)[:limit])


def rate_spent(queue: str | None, partition: str, now: int) -> int:
    from ..models import RateUse

    uses = RateUse.objects.filter(queue_name=queue, partition_key=partition, expires_at__gt=now)
    return sum(uses.values_list("starts", flat=True))
