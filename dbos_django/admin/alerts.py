"""Finds what needs an operator's attention, for the notes at the top of the overview."""

from typing import Any, NamedTuple

from django.db.models import Q, QuerySet
from django.http import HttpRequest

from ..conf import config
from ..formatting import DAY
from ..inspection import stuck, workers
from ..inspection.queue_stats import QueueStats
from ..inspection.why import HeldBy
from ..models import Schedule
from ..status import Status
from . import display, links, schedule_status
from .base import ConsoleAdmin

#: How many queues, and how many schedules, get a note each.
_NAMED = 5
#: Failed compensations are looked for this far back, whatever the chosen period. No index holds
#: just them, so the search reads every failure in that time.
_UNDO_WINDOW_MS = 7 * DAY


class Excerpt(NamedTuple):
    """An excerpt is the first few items of a list, and how many it leaves out."""

    shown: list[Any]
    more: int

    @classmethod
    def of(cls, items: list[Any], size: int) -> "Excerpt":
        return cls(items[:size], max(len(items) - size, 0))


class Trouble(NamedTuple):
    """This says how many workflows have one kind of trouble, and gives an example."""

    total: int
    example: str
    example_url: str
    age: str = ""
    why: str = ""

    @property
    def label(self) -> str:
        return display.capped(self.total, stuck.CAP)


def context(
    admin: ConsoleAdmin, request: HttpRequest, queues: list[QueueStats], now: int
) -> dict[str, Any]:
    rows, live = admin.get_queryset(request), workers.live_workers(now)
    return {
        "workers": workers.of_this_app(live),
        "application": config().app_name,
        "other_applications": sorted({worker.application_name or "" for worker in live}),
        "failed_undos": _failed_undos(admin, rows, now),
        "blocked": _trouble(admin, stuck.blocked(rows, now)),
        "in_outage": _trouble(admin, stuck.in_outage(rows, now)),
        "held_queues": _held_queues(admin, queues),
        "troubled_schedules": _troubled_schedules(admin, request, now),
    }


def _trouble(admin: ConsoleAdmin, found: stuck.StuckWorkflows | None) -> Trouble | None:
    if found is None:
        return None
    row, age = found.row, display.format_duration(found.age_ms)
    return Trouble(found.total, row.pk, admin.url("change", row.pk), age, display.why(row))


def _failed_undos(admin: ConsoleAdmin, rows: QuerySet[Any], now: int) -> Trouble | None:
    recent = (
        Q(status__in=stuck.ENDED_BADLY, completed_at__gte=now - _UNDO_WINDOW_MS) | stuck.BLOCKED
    )
    ids = list(rows.filter(recent, stuck.UNDO_FAILED).values_list("pk", flat=True)[: stuck.CAP + 1])
    return Trouble(len(ids), min(ids), admin.url("change", min(ids))) if ids else None


def _held_queues(admin: ConsoleAdmin, queues: list[QueueStats]) -> Excerpt:
    """Lists first the queues that need help, and then those that are only at a limit."""
    notes = [
        (
            queue,
            "wait" if queue.holds[0].by is HeldBy.LIMIT else "warn",
            links.workflows(admin.admin_site, status=Status.ENQUEUED, queue_name=queue.name),
        )
        for queue in queues
        if queue.holds
    ]
    return Excerpt.of(sorted(notes, key=lambda note: note[1] == "wait"), _NAMED)


def _troubled_schedules(admin: ConsoleAdmin, request: HttpRequest, now: int) -> Excerpt:
    """Names the schedules only to a user who may see them."""
    site, troubled = admin.admin_site, schedule_status.troubled(now)
    if not links.may_see(site, request, Schedule):
        return Excerpt([], Schedule.objects.of_this_app().filter(troubled).count())
    found = site.get_model_admin(Schedule).get_queryset(request).filter(troubled)
    shown = [
        {
            "id": row.name,
            "url": links.url(site, Schedule, "change", row.name),
            "note": schedule_status.badge(row, now).title,
        }
        for row in found[:_NAMED]
    ]
    return Excerpt(shown, found.count() - _NAMED if len(shown) == _NAMED else 0)
