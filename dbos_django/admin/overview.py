"""Builds the overview page, which shows what needs attention and how many workflows are ending."""

from collections import defaultdict
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext as _

from ..inspection import clock, labels, queue_stats, stuck
from ..inspection.stuck import BLOCKED, CRASH_LOOPING
from ..models import QueueState
from ..status import Status
from ..wording import translated
from . import alerts, display, links
from .alerts import Excerpt
from .base import ConsoleAdmin
from .chart import Chart, chosen_period
from .workflow_list import LIST_COLUMNS

#: A crash-looping workflow is still being tried. A crashed one has been stopped, with this status.
_CRASHED_STATUS = Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED
_CRASHED = Q(status=_CRASHED_STATUS)
#: The table of failures by kind covers only this many of the latest.
_FAILURES_TO_GROUP = 5000
#: How many rows the tables have, and how many workflows are named for each way of being stuck.
_ROWS, _EXAMPLES = 20, 5


class Tile(NamedTuple):
    """A tile is a count of workflows that links to the list of them."""

    label: str
    figure: str
    tone: str
    url: str


class FailureGroup(NamedTuple):
    """A failure group holds the failures with the same workflow name, step and exception type."""

    name: str | None
    step: str | None
    error: str | None
    total: int
    #: How many of them somebody has made a fork of, which the column ``was_forked_from`` records.
    forked: int
    latest_at: int
    latest_id: str
    url: str

    @property
    def unforked(self) -> int:
        return self.total - self.forked


def context(admin: ConsoleAdmin, request: HttpRequest) -> dict[str, Any]:
    site, now, rows = admin.admin_site, clock.now(), admin.get_queryset(request)
    chosen = chosen_period(request)
    chart = Chart(rows, chosen["period"], now)
    with translated():
        queues = sorted(queue_stats.read(now).values(), key=lambda q: (-q.depth, -q.running))
    failed = rows.filter(status=Status.ERROR, completed_at__gte=chart.since)
    failed_filter = {"status": Status.ERROR, "completed_at__gte": chart.since}

    def tile(label: str, tone: str, found: QuerySet[Any], **filters: object) -> Tile:
        count = stuck.capped_count(found)
        url = links.workflows(site, **filters)
        return Tile(label, display.capped(count, stuck.CAP), tone if count else "quiet", url)

    stuck_kinds = [
        rows.filter(condition).only(*LIST_COLUMNS)[: _EXAMPLES + 1]
        for condition in (BLOCKED, CRASH_LOOPING, _CRASHED)
    ]
    latest_failures = failed.order_by("-completed_at").values_list(
        "name", "failed_step", "error_type", "was_forked_from", "completed_at", "pk", named=True
    )
    failures = list(latest_failures[: _FAILURES_TO_GROUP + 1])
    return {
        "title": _("Overview"),
        "is_live": True,
        **chosen,
        "tiles": [
            tile(_("Failed"), "bad", failed, **failed_filter),
            tile(_("Blocked"), "warn", rows.filter(BLOCKED), status="blocked"),
            tile(_("Crash-looping"), "warn", rows.filter(CRASH_LOOPING), status="crashing"),
            tile(_("Crashed"), "bad", rows.filter(_CRASHED), status=_CRASHED_STATUS),
            *(
                tile(_(labels.LABELS[status]), "plain", rows.filter(status=status), status=status)
                for status in (Status.ENQUEUED, Status.PENDING, Status.SUSPENDED, Status.DELAYED)
            ),
        ],
        "chart": chart,
        "failures": _group(admin, failures[:_FAILURES_TO_GROUP], chart.since),
        "failures_cut_off_at": _FAILURES_TO_GROUP if len(failures) > _FAILURES_TO_GROUP else None,
        "failures_url": links.workflows(site, **failed_filter),
        "needing_attention": [row for kind in stuck_kinds for row in list(kind)[:_EXAMPLES]],
        "more_need_attention": any(len(kind) > _EXAMPLES for kind in stuck_kinds),
        "queues": Excerpt.of(queues, _ROWS),
        "sees_queues": links.may_see(site, request, QueueState),
        **alerts.context(admin, request, queues, now),
    }


def _group(admin: ConsoleAdmin, failures: list[Any], since: int) -> Excerpt:
    """Groups failures, which are given newest first, and returns the largest groups."""
    groups = defaultdict(list)
    for row in failures:
        groups[row.name, row.failed_step, row.error_type].append(row)
    largest = Excerpt.of(sorted(groups.items(), key=lambda group: -len(group[1])), _ROWS)
    found = []
    for (name, step, error), members in largest.shown:
        url = links.failures(admin.admin_site, step, error, name=name, completed_at__gte=since)
        forked = sum(member.was_forked_from for member in members)
        newest = members[0]
        found.append(
            FailureGroup(
                name, step, error, len(members), forked, newest.completed_at, newest.pk, url
            )
        )
    return Excerpt(found, largest.more)
