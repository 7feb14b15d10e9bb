"""Builds the context for a workflow's own page."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ..engine.outcomes import STREAM_CLOSED
from ..features.fork import previews
from ..inspection import clock
from ..inspection.failure_path import failure_path
from ..models import Notification, StreamValue, WorkflowEvent, WorkflowStatus
from ..serialization.text import shorten
from ..status import LIVE, NO_TOPIC
from . import display, failure_card, links, map_cards, payloads, stored_values, subject_links
from .access import Access
from .base import ConsoleAdmin
from .fork_and_rewind import Fork, Rewind
from .step_tree import StepTree
from .workflow_list import LIST_COLUMNS

#: How many relatives, messages, events, and values of each stream are shown.
_ITEMS_SHOWN = 10
_COUNT_CAP = 1000
_FACTS = [
    (gettext_lazy("Queue"), "queue_name"),
    (gettext_lazy("Partition"), "queue_partition_key"),
    (gettext_lazy("Priority"), "priority"),
    (gettext_lazy("Deduplication key"), "deduplication_id"),
    (gettext_lazy("Version"), "application_version"),
    (gettext_lazy("Application"), "application_name"),
    (gettext_lazy("Schedule"), "schedule_name"),
    (gettext_lazy("Worker"), "executor_id"),
    (gettext_lazy("Crashes"), "recovery_attempts"),
]
_RELATED_IDS = [
    (gettext_lazy("Parent"), "parent_workflow_id"),
    (gettext_lazy("Forked from"), "forked_from"),
    (gettext_lazy("Compensations"), "undo_id"),
]


class Section(NamedTuple):
    """A section is a card that shows the first few items of a list, and how many there are."""

    title: str
    items: list[Any]
    total: str
    url: str | None = None


class Item(NamedTuple):
    """An item is a message, an event or a stream's value."""

    label: str
    #: None if the user may not see it.
    value: payloads.Preview | None
    #: The page that shows more of it.
    url: str


def context(admin: ConsoleAdmin, request: HttpRequest, row: WorkflowStatus) -> dict[str, Any]:
    site, now, access = admin.admin_site, clock.now(), Access(admin, request)
    can_view_payloads = access.can_view_payloads(row)
    path, undo = failure_path(row, access.find), access.undo_of(row)
    tree = StepTree(
        access, row, path, payloads.number(request.GET.get("page")), request.GET.get("open")
    )
    timeline, values = tree.root, _Values(admin, row, can_view_payloads)
    pager = Paginator(range(timeline.pages), 1)
    return {
        "why": display.why(row),
        "caption_url": admin.url("function", name=row.name),
        "has_ended": row.status not in LIVE,
        "is_live": tree.is_live,
        "failure": failure_card.failure(admin, request, access, path),
        "failed_undo": failure_card.failed_undo(admin, request, undo),
        "undo_badge": undo and display.undo_badge(undo),
        "took": (row.completed_at or now) - row.created_at,
        "waited": (row.started_at_epoch_ms or now) - row.created_at,
        "can_view_payloads": can_view_payloads,
        "maps": map_cards.cards(site, timeline),
        "tree": tree,
        "timeline": timeline,
        "page_numbers": list(pager.get_elided_page_range(timeline.page, on_each_side=2, on_ends=1)),
        "step_actions": [
            (action.label, label, admin.url(action.name, row.pk))
            for action, label in [(Fork, _("Fork from here")), (Rewind, _("Rewind to here"))]
            if action.applies(row) and action.permitted(admin, request, row)
        ],
        "last_restart_point": previews.latest_allowed_points([row]).get(row.pk, timeline.last),
        "download_url": row.redacted_at is None and admin.url("download", row.pk),
        "subjects": [
            subject_links.link(site, request, key) for key in (row.subjects or [])[:_ITEMS_SHOWN]
        ],
        "facts": [(label, value) for label, field in _FACTS if (value := getattr(row, field))],
        "related_ids": [
            (label, id) for label, field in _RELATED_IDS if (id := getattr(row, field))
        ],
        "attributes": _attributes(admin, row),
        "relatives": {
            "children": _relatives(admin, request, _("Children"), parent_workflow_id=row.pk),
            "forks": _relatives(admin, request, _("Forks"), forked_from=row.pk),
        },
        "messages_and_events": [values.unread_messages(), values.events(), *values.streams()],
        "arguments": stored_values.arguments_of(row, payloads.LONG) if can_view_payloads else [],
        "output": stored_values.result_of(row) if can_view_payloads else None,
    }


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


class _Values:
    """This reads the first few of a workflow's messages, events and stream values."""

    def __init__(self, admin: ConsoleAdmin, row: WorkflowStatus, can_view_payloads: bool) -> None:
        self._admin, self._id, self._can_view_payloads = admin, row.pk, can_view_payloads

    def _items(
        self, rows: QuerySet[Any], column: str, describe: Callable[[Any], tuple[str, Any]]
    ) -> list[Item]:
        """``describe`` returns a row's label, and the query that names it on the value's page."""
        rows = rows.defer(column)
        if self._can_view_payloads:
            rows = rows.annotate(text=payloads.truncated_column(column, payloads.SHORT))
        items = []
        for found in rows[:_ITEMS_SHOWN]:
            label, query = describe(found)
            text = getattr(found, "text", None)
            value = payloads.value_preview(text, found.serialization, payloads.SHORT)
            items.append(Item(label, value, self._admin.url("payload", self._id, **query)))
        return items

    def unread_messages(self) -> Section:
        def describe(message: Notification) -> tuple[str, Any]:
            has_topic = message.topic not in (None, NO_TOPIC)
            return str(message.topic) if has_topic else _("no topic"), {"message": message.pk}

        rows = Notification.objects.filter(destination_uuid=self._id, consumed=False)
        items = self._items(rows.order_by("position"), "message", describe)
        return Section(_("Unread messages"), items, _capped_count(rows) if items else "0")

    def events(self) -> Section:
        rows = WorkflowEvent.objects.filter(workflow_uuid=self._id).order_by("key")
        items = self._items(rows, "value", lambda event: (event.key, {"event": event.key}))
        return Section(_("Events"), items, _capped_count(rows) if items else "0")

    def streams(self) -> list[Section]:
        """Returns the last values of each stream. It skips from key to key, and reads no others."""

        def describe(value: StreamValue) -> tuple[str, Any]:
            label = _("%(offset)s, discarded") if value.discarded else "%(offset)s"
            return label % {"offset": value.offset}, {"stream": value.key, "offset": value.offset}

        everything = StreamValue.objects.filter(workflow_uuid=self._id)
        keys = everything.order_by("key").values_list("key", flat=True)
        streams: list[Section] = []
        key = keys.first()
        while key is not None and len(streams) < _ITEMS_SHOWN:
            rows = everything.filter(key=key).order_by("-offset")
            last, closed = rows.annotate(closes=Q(value=STREAM_CLOSED.text)).values_list(
                "offset", "closes"
            )[0]
            latest = self._items(rows.filter(offset__lte=last - closed), "value", describe)
            title = _("Stream “%(key)s”, closed") if closed else _("Stream “%(key)s”")
            streams.append(Section(title % {"key": key}, latest[::-1], f"{last + 1 - closed:,}"))
            key = keys.filter(key__gt=key).first()
        return streams
