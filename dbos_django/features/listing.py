"""``list_workflows``: a query for workflows that a workflow's body can use.

A body cannot use the ORM for this, because the answer would differ on a replay. This call saves its
answer as a checkpoint.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Unpack

from .. import arguments
from ..engine import operations
from ..engine.durable_call import DurableCall, async_form, sync_form
from ..inspection.filters import Filters, matching
from ..serialization.classes import stored_in
from ..status import Status, StepName


@stored_in("dbos_django.calls.listing")
@dataclass(frozen=True)
class WorkflowInfo(arguments.Reference):
    """A workflow info describes one workflow, as it was when it was listed."""

    id: str
    name: str | None
    status: Status
    queue: str | None
    partition: str | None
    priority: int
    version: str | None
    parent: str | None
    forked_from: str | None
    attributes: dict[str, Any] | None
    created_at: datetime
    completed_at: datetime | None


async def _list_workflows(
    call: DurableCall,
    *,
    limit: int | None = None,
    offset: int = 0,
    newest_first: bool = False,
    **filters: Unpack[Filters],
) -> list[WorkflowInfo]:
    """Returns the workflows that match the filters, in the order of their creation."""
    ordered = matching(filters).order_by("created_at", "position")
    page = (ordered.reverse() if newest_first else ordered)[arguments.page(limit, offset)]
    return await operations.read(call, StepName.LIST_WORKFLOWS, lambda db: _infos(page))


if TYPE_CHECKING:
    from ..models import WorkflowQuerySet


#: The model's fields, in the order of ``WorkflowInfo``'s.
_FIELDS = (
    *("pk", "name", "status", "queue_name", "queue_partition_key", "priority"),
    *("application_version", "parent_workflow_id", "forked_from", "attributes"),
    *("created_at", "completed_at"),
)


def _infos(page: "WorkflowQuerySet") -> list[WorkflowInfo]:
    moment = arguments.from_epoch_ms
    return [
        WorkflowInfo(id, name, Status(status), *rest, moment(created), ended and moment(ended))  # type: ignore[call-arg]
        for id, name, status, *rest, created, ended in page.values_list(*_FIELDS)
    ]


list_workflows, alist_workflows = sync_form(_list_workflows), async_form(_list_workflows)
