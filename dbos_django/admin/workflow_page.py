"""What a workflow's page shows around its timeline."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.db.models import Q, QuerySet, TextField, Value
from django.http import Http404, HttpRequest

from ..engine.outcomes import STREAM_CLOSED
from ..errors import WorkflowNotFound
from ..features.fork import previews
from ..features.handles import Handle
from ..inspection import clock
from ..models import (
    Notification,
    OperationOutput,
    StreamValue,
    WorkflowEvent,
    WorkflowInput,
    WorkflowOutput,
    WorkflowStatus,
)
from ..serialization.text import shorten
from ..status import LIVE, NO_TOPIC
from . import display, links, payloads, subject_links
from .base import ConsoleAdmin
from .fork_and_rewind import Fork, Rewind
from .timeline import Timeline
from .workflow_list import COLUMNS

#: How many relatives, messages, events, and values of each stream are shown.
_FEW = 10
_COUNT_CAP = 1000
_FACTS = [
    ("Queue", "queue_name"),
    ("Partition", "queue_partition_key"),
    ("Priority", "priority"),
    ("Deduplication key", "deduplication_id"),
    ("Version", "application_version"),
    ("Application", "application_name"),
    ("Schedule", "schedule_name"),
    ("Worker", "executor_id"),
    ("Crashes", "recovery_attempts"),
]
_KIN = [("Parent", "parent_workflow_id"), ("Forked from", "forked_from"), ("Undone by", "undo_id")]


class Some(NamedTuple):
    """The first few of something, and how many there are."""

    title: str
    items: list[Any]
    total: str
    url: str | None = None


def context(
    admin: ConsoleAdmin, request: HttpRequest, row: WorkflowStatus, readable: bool
) -> dict[str, Any]:
    site, now = admin.admin_site, clock.now()
    try:
        why = Handle(row.pk).why()
    except WorkflowNotFound as error:
        why = str(error)
    timeline = Timeline(row, _number(request.GET.get("page")), now, readable)
    pager = Paginator(range(timeline.pages), 1)
    return {
        "why": why,
        "is_live": row.status in LIVE,
        "took": (row.completed_at or now) - row.created_at,
        "waited": (row.started_at_epoch_ms or now) - row.created_at,
        "readable": readable,
        "timeline": timeline,
        "page_numbers": list(pager.get_elided_page_range(timeline.page, on_each_side=2, on_ends=1)),
        "step_actions": [
            (action.label, label, admin.url(action.name, row.pk))
            for action, label in [(Fork, "Fork from here"), (Rewind, "Rewind to here")]
            if action.applies(row) and action.permitted(admin, request, row)
        ],
        "last_restart_point": previews.latest_allowed_points([row]).get(row.pk, timeline.last),
        "payload_url": admin.url("payload", row.pk),
        "download_url": admin.url("download", row.pk),
        "subjects": [subject_links.link(site, request, key) for key in (row.subjects or [])[:_FEW]],
        "facts": [(label, value) for label, field in _FACTS if (value := getattr(row, field))],
        "kin": [(label, id) for label, field in _KIN if (id := getattr(row, field))],
        "attributes": _attributes(admin, row),
        "relatives": [
            _relatives(admin, request, "Children", parent_workflow_id=row.pk),
            _relatives(admin, request, "Forks", forked_from=row.pk),
        ],
        "mail": [_unread(row, readable), _events(row, readable), *_streams(row, readable)],
        **(_ends(row, payloads.LONG) if readable else {}),
    }


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 10 else None


def _attributes(admin: ConsoleAdmin, row: WorkflowStatus) -> list[subject_links.Link]:
    found = []
    attributes = row.attributes if isinstance(row.attributes, dict) else {}
    for key, value in list(attributes.items())[: 3 * _FEW]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        pair = f"{key}={text}"
        url = links.workflows(admin.admin_site, attribute=pair) if len(pair) < 200 else None
        found.append(subject_links.Link(shorten(pair, 200), url))
    return found


def _total(rows: QuerySet[Any, Any]) -> str:
    return display.capped(rows.order_by()[: _COUNT_CAP + 1].count(), _COUNT_CAP)


def _relatives(admin: ConsoleAdmin, request: HttpRequest, title: str, **link: str) -> Some:
    rows = admin.get_queryset(request).filter(**link)
    # Any other order would read all of a huge fan-out to find its first ten.
    first = list(rows.only(*COLUMNS, "position").order_by(*link)[:_FEW])
    first.sort(key=lambda row: row.position)
    total = _total(rows) if len(first) == _FEW else str(len(first))
    return Some(title, first, total, links.workflows(admin.admin_site, **link))


def _values(rows: QuerySet[Any], label: str, column: str, readable: bool) -> list[Any]:
    if not readable:
        return [(name, None) for name in rows.values_list(label, flat=True)[:_FEW]]
    found = rows.values_list(label, payloads.head(column, payloads.SHORT), "serialization")
    return [(name, payloads.value(text, f, payloads.SHORT)) for name, text, f in found[:_FEW]]


def _unread(row: WorkflowStatus, readable: bool) -> Some:
    rows = Notification.objects.filter(destination_uuid=row.pk, consumed=False).order_by("position")
    found = _values(rows, "topic", "message", readable)
    named = [("no topic" if topic in (None, NO_TOPIC) else topic, value) for topic, value in found]
    return Some("Unread messages", named, _total(rows) if found else "0")


def _events(row: WorkflowStatus, readable: bool) -> Some:
    rows = WorkflowEvent.objects.filter(workflow_uuid=row.pk).order_by("key")
    found = _values(rows, "key", "value", readable)
    return Some("Events", found, _total(rows) if found else "0")


def _streams(row: WorkflowStatus, readable: bool) -> list[Some]:
    """The end of each stream. Hopping from key to key reads none of the values between."""
    everything = StreamValue.objects.filter(workflow_uuid=row.pk)
    keys = everything.order_by("key").values_list("key", flat=True)
    streams: list[Some] = []
    key = keys.first()
    while key is not None and len(streams) < _FEW:
        rows = everything.filter(key=key).order_by("-offset")
        last, closed = rows.annotate(closes=Q(value=STREAM_CLOSED.text)).values_list(
            "offset", "closes"
        )[0]
        latest = _values(rows.filter(offset__lte=last - closed), "offset", "value", readable)
        title = f"Stream “{key}”{', closed' * closed}"
        streams.append(Some(title, latest[::-1], f"{last + 1 - closed:,}"))
        key = keys.filter(key__gt=key).first()
    return streams


def _ends(row: WorkflowStatus, limit: int) -> dict[str, Any]:
    """The workflow's input, and its result or its error."""
    inputs = WorkflowInput.objects.filter(pk=row.pk).annotate(
        serialization=Value(row.serialization, TextField())
    )
    stored = inputs.values_list(payloads.head("inputs", limit), flat=True).first()
    outcomes = WorkflowOutput.objects.filter(pk=row.pk)
    return {
        "input": payloads.value(stored, row.serialization, limit),
        **_outcome(outcomes, limit, row.serialization),
    }


def _outcome(rows: QuerySet[Any], limit: int, fallback: str | None = None) -> dict[str, Any]:
    columns = payloads.head("output", limit), payloads.error_head(), "serialization"
    output, error, format = rows.values_list(*columns).first() or (None, None, None)
    return {
        "output": payloads.value(output, format or fallback, limit),
        "error": payloads.error(error, format or fallback, limit),
    }


def whole_value(row: WorkflowStatus, query: Mapping[str, Any]) -> dict[str, Any]:
    """The page that a value which was cut links to."""
    if "step" not in query:
        return {"title": f"Input and result of {row.pk}", "original": row} | _ends(
            row, payloads.WHOLE
        )
    number = _number(query["step"])
    step = OperationOutput.objects.filter(workflow_uuid=row.pk, function_id=number or 0)
    if not step.exists():
        raise Http404
    return {"title": f"Step {number} of {row.pk}", "original": row} | _outcome(step, payloads.WHOLE)
