"""Builds the context for a workflow's own page, and for the page that shows one long value."""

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
from .workflow_list import LIST_COLUMNS

#: How many relatives, messages, events, and values of each stream are shown.
_ITEMS_SHOWN = 10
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
_RELATED_IDS = [
    ("Parent", "parent_workflow_id"),
    ("Forked from", "forked_from"),
    ("Undone by", "undo_id"),
]


class Section(NamedTuple):
    """A section is a card that shows the first few items of a list, and how many there are."""

    title: str
    items: list[Any]
    total: str
    url: str | None = None


def context(
    admin: ConsoleAdmin, request: HttpRequest, row: WorkflowStatus, can_view_payloads: bool
) -> dict[str, Any]:
    site, now = admin.admin_site, clock.now()
    try:
        why = Handle(row.pk).why()
    except WorkflowNotFound as error:
        why = str(error)
    timeline = Timeline(row, _number(request.GET.get("page")), now, can_view_payloads)
    pager = Paginator(range(timeline.pages), 1)
    return {
        "why": why,
        "is_live": row.status in LIVE,
        "took": (row.completed_at or now) - row.created_at,
        "waited": (row.started_at_epoch_ms or now) - row.created_at,
        "can_view_payloads": can_view_payloads,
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
        "subjects": [
            subject_links.link(site, request, key) for key in (row.subjects or [])[:_ITEMS_SHOWN]
        ],
        "facts": [(label, value) for label, field in _FACTS if (value := getattr(row, field))],
        "related_ids": [
            (label, id) for label, field in _RELATED_IDS if (id := getattr(row, field))
        ],
        "attributes": _attributes(admin, row),
        "relatives": [
            _relatives(admin, request, "Children", parent_workflow_id=row.pk),
            _relatives(admin, request, "Forks", forked_from=row.pk),
        ],
        "messages_and_events": [
            _unread_messages(row, can_view_payloads),
            _events(row, can_view_payloads),
            *_streams(row, can_view_payloads),
        ],
        **(_input_and_result(row, payloads.LONG) if can_view_payloads else {}),
    }


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 10 else None


def _attributes(admin: ConsoleAdmin, row: WorkflowStatus) -> list[subject_links.Link]:
    found = []
    attributes = row.attributes if isinstance(row.attributes, dict) else {}
    for key, value in list(attributes.items())[: 3 * _ITEMS_SHOWN]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        pair = f"{key}={text}"
        url = links.workflows(admin.admin_site, attribute=pair) if len(pair) < 200 else None
        found.append(subject_links.Link(shorten(pair, 200), url))
    return found


def _capped_count(rows: QuerySet[Any, Any]) -> str:
    return display.capped(rows.order_by()[: _COUNT_CAP + 1].count(), _COUNT_CAP)


def _relatives(admin: ConsoleAdmin, request: HttpRequest, title: str, **link: str) -> Section:
    rows = admin.get_queryset(request).filter(**link)
    # With any other order, Postgres would read every child of a huge fan-out to find ten.
    first = list(rows.only(*LIST_COLUMNS, "position").order_by(*link)[:_ITEMS_SHOWN])
    first.sort(key=lambda row: row.position)
    total = _capped_count(rows) if len(first) == _ITEMS_SHOWN else str(len(first))
    return Section(title, first, total, links.workflows(admin.admin_site, **link))


def _values(rows: QuerySet[Any], label: str, column: str, can_view_payloads: bool) -> list[Any]:
    if not can_view_payloads:
        return [(name, None) for name in rows.values_list(label, flat=True)[:_ITEMS_SHOWN]]
    found = rows.values_list(
        label, payloads.truncated_column(column, payloads.SHORT), "serialization"
    )
    return [
        (name, payloads.value_preview(text, f, payloads.SHORT))
        for name, text, f in found[:_ITEMS_SHOWN]
    ]


def _unread_messages(row: WorkflowStatus, can_view_payloads: bool) -> Section:
    rows = Notification.objects.filter(destination_uuid=row.pk, consumed=False).order_by("position")
    found = _values(rows, "topic", "message", can_view_payloads)
    named = [("no topic" if topic in (None, NO_TOPIC) else topic, value) for topic, value in found]
    return Section("Unread messages", named, _capped_count(rows) if found else "0")


def _events(row: WorkflowStatus, can_view_payloads: bool) -> Section:
    rows = WorkflowEvent.objects.filter(workflow_uuid=row.pk).order_by("key")
    found = _values(rows, "key", "value", can_view_payloads)
    return Section("Events", found, _capped_count(rows) if found else "0")


def _streams(row: WorkflowStatus, can_view_payloads: bool) -> list[Section]:
    """Returns the last values of each stream. It skips from key to key, and reads no others."""
    everything = StreamValue.objects.filter(workflow_uuid=row.pk)
    keys = everything.order_by("key").values_list("key", flat=True)
    streams: list[Section] = []
    key = keys.first()
    while key is not None and len(streams) < _ITEMS_SHOWN:
        rows = everything.filter(key=key).order_by("-offset")
        last, closed = rows.annotate(closes=Q(value=STREAM_CLOSED.text)).values_list(
            "offset", "closes"
        )[0]
        latest = _values(
            rows.filter(offset__lte=last - closed), "offset", "value", can_view_payloads
        )
        title = f"Stream “{key}”{', closed' * closed}"
        streams.append(Section(title, latest[::-1], f"{last + 1 - closed:,}"))
        key = keys.filter(key__gt=key).first()
    return streams


def _input_and_result(row: WorkflowStatus, limit: int) -> dict[str, Any]:
    """Returns previews of the workflow's input, and of its result or error."""
    inputs = WorkflowInput.objects.filter(pk=row.pk).annotate(
        serialization=Value(row.serialization, TextField())
    )
    stored = inputs.values_list(payloads.truncated_column("inputs", limit), flat=True).first()
    outcomes = WorkflowOutput.objects.filter(pk=row.pk)
    return {
        "input": payloads.value_preview(stored, row.serialization, limit),
        **_outcome(outcomes, limit, row.serialization),
    }


def _outcome(rows: QuerySet[Any], limit: int, fallback: str | None = None) -> dict[str, Any]:
    columns = (
        payloads.truncated_column("output", limit),
        payloads.truncated_error(),
        "serialization",
    )
    output, error, format = rows.values_list(*columns).first() or (None, None, None)
    return {
        "output": payloads.value_preview(output, format or fallback, limit),
        "error": payloads.error_preview(error, format or fallback, limit),
    }


def payload_context(row: WorkflowStatus, query: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the context for the "Show more" page of a truncated value."""
    if "step" not in query:
        return {"title": f"Input and result of {row.pk}", "original": row} | _input_and_result(
            row, payloads.WHOLE
        )
    number = _number(query["step"])
    step = OperationOutput.objects.filter(workflow_uuid=row.pk, function_id=number or 0)
    if not step.exists():
        raise Http404
    return {"title": f"Step {number} of {row.pk}", "original": row} | _outcome(step, payloads.WHOLE)
