"""Turns the filters of ``list_workflows`` and of the command into a queryset."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypedDict

import orjson
from django.db.models import Model

from .. import arguments
from ..arguments import Id
from ..engine import definitions
from ..errors import InvalidArgument
from ..serialization.plain import stored_attributes
from ..status import Status
from . import rows, workers

if TYPE_CHECKING:
    from ..models import WorkflowQuerySet


class Named(Protocol):
    """This is a workflow function or a queue, which a filter accepts in place of its name."""

    @property
    def name(self) -> str: ...


OneOrMore: TypeAlias = str | Iterable[str] | None


class Filters(TypedDict, total=False):
    """These are the keywords that ``list_workflows`` can filter by."""

    ids: Id | Iterable[Id] | None
    id_prefix: str | None
    status: OneOrMore
    name: OneOrMore | Named
    queue: OneOrMore | Named
    version: OneOrMore
    parent: Id | Iterable[Id] | None
    forked_from: Id | Iterable[Id] | None
    schedule: OneOrMore
    #: Matches workflows whose attributes contain these.
    attributes: Mapping[str, Any] | None
    subject: Model | None
    #: An "after" bound is inclusive, and a "before" bound is exclusive.
    created_after: datetime | None
    created_before: datetime | None
    completed_after: datetime | None
    completed_before: datetime | None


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
    """Returns this application's workflows that match the ``Filters``."""
    if unknown := filters.keys() - Filters.__annotations__.keys():
        known = ", ".join(Filters.__annotations__)
        raise InvalidArgument(f"There is no filter {min(unknown)!r}. The filters are {known}.")
    found = rows.all_workflows().of_this_app()
    for key, value in filters.items():
        if value is None:
            continue
        if key in _COLUMNS:
            found = found.filter(**{f"{_COLUMNS[key]}__in": _column_values(key, value)})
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
    """Returns the workflow names that this code, or any worker's code, defines."""
    return {*definitions.workflows, *workers.served_names()}


def _column_values(key: str, value: Any) -> list[str]:
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if key in ("ids", "parent", "forked_from"):
        return list(map(arguments.workflow_id, values))
    texts = [
        arguments.name(v if isinstance(v, str) else getattr(v, "name", v), key) for v in values
    ]
    if key == "name":
        known = [definitions.workflows[text] for text in texts if text in definitions.workflows]
        return [*texts, *(name for found in known for name in (found.name, *found.aliases))]
    if key == "status":
        return [arguments.choice(text.upper(), key, *map(str, Status)) for text in texts]
    return texts
