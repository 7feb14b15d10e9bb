"""Turns the filters of ``list_workflows`` and of the command into conditions on columns."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypedDict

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
    """The keywords that ``list_workflows`` can filter by."""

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


_STATUSES = tuple(map(str, Status))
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


class Condition(NamedTuple):
    """A condition compares one column with a value. ``lookup`` is the ORM's word for how."""

    column: str
    lookup: str
    value: Any


def conditions(filters: Mapping[str, Any]) -> list[Condition]:
    """Validates the ``Filters``, and returns the conditions of all but ``subject``."""
    if unknown := filters.keys() - Filters.__annotations__.keys():
        known = ", ".join(Filters.__annotations__)
        raise InvalidArgument(f"There is no filter {min(unknown)!r}. The filters are {known}.")
    return [
        _condition(key, value)
        for key, value in filters.items()
        if value is not None and key != "subject"
    ]


def _condition(key: str, value: Any) -> Condition:
    if key in _COLUMNS:
        return Condition(_COLUMNS[key], "in", _column_values(key, value))
    if key == "id_prefix":
        return Condition("workflow_uuid", "startswith", value and arguments.name(value, key))
    if key == "attributes":
        return Condition("attributes", "contains", orjson.loads(stored_attributes(value) or ""))
    column, side = key.split("_")
    lookup = "gte" if side == "after" else "lt"
    return Condition(f"{column}_at", lookup, arguments.epoch_ms(value, key))


def matching(filters: Mapping[str, Any]) -> "WorkflowQuerySet":
    """Returns this application's workflows that match the ``Filters``."""
    lookups = {f"{column}__{lookup}": value for column, lookup, value in conditions(filters)}
    found = rows.all_workflows().of_this_app().filter(**lookups)
    return found if (subject := filters.get("subject")) is None else found.about(subject)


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
        return [arguments.choice(text.upper(), key, *_STATUSES) for text in texts]
    return texts
