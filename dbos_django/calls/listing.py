"""``list_workflows``: a listing that a workflow's body can make, because it is recorded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

import orjson
from django.db.models import Model

from .. import arguments
from ..arguments import Id
from ..errors import InvalidArgument
from ..execution import helper, registry
from ..execution.call import Call, awaitable, blocking
from ..status import Status, StepName
from ..store import listing
from .limits import Queue
from .workflows import Workflow, stored_attributes

if TYPE_CHECKING:
    from ..models import WorkflowQuerySet

OneOrMore: TypeAlias = str | Iterable[str] | None


class Filters(TypedDict, total=False):
    ids: Id | Iterable[Id] | None
    id_prefix: str | None
    status: OneOrMore
    name: OneOrMore | Workflow[..., Any]
    queue: OneOrMore | Queue
    version: OneOrMore
    parent: Id | Iterable[Id] | None
    forked_from: Id | Iterable[Id] | None
    schedule: OneOrMore
    #: Matches workflows whose attributes contain these.
    attributes: Mapping[str, Any] | None
    subject: Model | None
    #: Each "after" includes its moment, and each "before" does not.
    created_after: datetime | None
    created_before: datetime | None
    completed_after: datetime | None
    completed_before: datetime | None


@dataclass(frozen=True)
class WorkflowInfo(arguments.Reference):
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


_COLUMNS = {
    "ids": "workflow_uuid",
    "status": "status",
    "name": "name",
    "queue": "queue_name",
    "version": "application_version",
    "parent": "parent_workflow_id",
    "forked_from": "forked_from",
    "schedule": "schedule_name",
}


def matching(filters: Mapping[str, Any]) -> "WorkflowQuerySet":
    """This app's workflows that pass the ``Filters``."""
    if unknown := filters.keys() - Filters.__annotations__.keys():
        known = ", ".join(Filters.__annotations__)
        raise InvalidArgument(f"There is no filter {min(unknown)!r}. The filters are {known}.")
    found = listing.workflows().of_this_app()
    for key, value in filters.items():
        if value is None:
            continue
        if key in _COLUMNS:
            found = found.filter(**{f"{_COLUMNS[key]}__in": _words(key, value)})
        elif key == "id_prefix":
            found = found.filter(workflow_uuid__startswith=value and arguments.name(value, key))
        elif key == "attributes":
            found = found.filter(attributes__contains=orjson.loads(stored_attributes(value) or ""))
        elif key == "subject":
            found = found.about(value)
        else:
            column, side = key.split("_")
            lookup = f"{column}_at__{'gte' if side == 'after' else 'lt'}"
            found = found.filter(**{lookup: arguments.epoch_ms(value, key)})
    return found


def known_names() -> set[str]:
    """The workflows that this code or some worker's defines."""
    return {*registry.workflows, *listing.served_names()}


def _words(key: str, value: Any) -> list[str]:
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if key in ("ids", "parent", "forked_from"):
        return list(map(arguments.workflow_id, values))
    words = [arguments.name(v.name if isinstance(v, Queue | Workflow) else v, key) for v in values]
    if key == "name":
        known = [registry.workflows[word] for word in words if word in registry.workflows]
        return [*words, *(name for found in known for name in (found.name, *found.aliases))]
    if key == "status":
        return [arguments.choice(word.upper(), key, *map(str, Status)) for word in words]
    return words


#: In the order of ``WorkflowInfo``'s fields.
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


async def _list_workflows(
    call: Call,
    *,
    limit: int | None = None,
    offset: int = 0,
    newest_first: bool = False,
    **filters: Unpack[Filters],
) -> list[WorkflowInfo]:
    """Workflows in the order of their creation. Code outside a body can use the ORM instead."""
    ordered = matching(filters).order_by("created_at", "position")
    page = (ordered.reverse() if newest_first else ordered)[arguments.page(limit, offset)]
    return await helper.read(call, StepName.LIST_WORKFLOWS, lambda db: _infos(page))


list_workflows, alist_workflows = blocking(_list_workflows), awaitable(_list_workflows)
