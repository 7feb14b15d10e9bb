"""Builds the overview page, which shows what needs attention and how many workflows are ending."""

from collections import defaultdict
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet
from django.http import HttpRequest

from ..inspection import clock, labels, queue_stats, stuck, why, workers
from ..inspection.stuck import BLOCKED, CRASH_LOOPING
from ..models import QueueState
from ..status import Status
from . import display, links
from .base import ConsoleAdmin
from .chart import PERIODS, Chart
from .workflow_list import LIST_COLUMNS

#: A crash-looping workflow is still being tried. A crashed one has been stopped, with this status.
_CRASHED_STATUS = Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED
_CRASHED = Q(status=_CRASHED_STATUS)
#: The table of failures by kind covers only this many of the latest.
_FAILURES_TO_GROUP = 5000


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
    key = request.GET.get("period", "")
    period = PERIODS[key := key if key in PERIODS else "24h"]
    chart = Chart(rows, period, now)
    queues = list(queue_stats.read(now).values())
    failed = rows.filter(status=Status.ERROR, completed_at__gte=chart.since)

    def tile(label: str, tone: str, found: QuerySet[Any], **filters: object) -> Tile:
        count = stuck.capped_count(found)
        url = links.workflows(site, **filters)
        return Tile(label, display.capped(count, stuck.CAP), tone if count else "quiet", url)

    blocked, in_outage = stuck.blocked(rows, now), stuck.in_outage(rows, now)
    needing_attention = [
        row
        for condition in (BLOCKED, CRASH_LOOPING, _CRASHED)
        for row in rows.filter(condition).only(*LIST_COLUMNS)[:5]
    ]
    return {
        "title": "Overview",
        "is_live": True,
        "periods": PERIODS,
        "period_key": key,
        "period": period,
        "tiles": [
            tile("Failed", "bad", failed, status=Status.ERROR, completed_at__gte=chart.since),
            tile("Blocked", "warn", rows.filter(BLOCKED), status="blocked"),
            tile("Crash-looping", "warn", rows.filter(CRASH_LOOPING), status="crashing"),
            tile("Crashed", "bad", rows.filter(_CRASHED), status=_CRASHED_STATUS),
            *(
                tile(labels.LABELS[status], "plain", rows.filter(status=status), status=status)
                for status in (Status.ENQUEUED, Status.PENDING, Status.SUSPENDED, Status.DELAYED)
            ),
        ],
        "chart": chart,
        "failures": _failures(admin, failed, chart.since),
        "failures_cut_off_at": _FAILURES_TO_GROUP if chart.failed > _FAILURES_TO_GROUP else None,
        "needing_attention": needing_attention,
        "blocked": blocked,
        "blocked_why": blocked and why.why_suspended(blocked.row),
        "in_outage": in_outage,
        "in_outage_why": in_outage and why.why_suspended(in_outage.row),
        "workers": workers.of_this_app(workers.live_workers(now)),
        "queues": sorted(queues, key=lambda queue: -queue.depth)[:20],
        "queues_with_problems": [queue for queue in queues if display.queue_problem(queue)],
        "sees_queues": links.may_see(site, request, QueueState),
    }


def _failures(admin: ConsoleAdmin, failed: QuerySet[Any], since: int) -> list[FailureGroup]:
    latest = failed.order_by("-completed_at").values_list(
        "name", "failed_step", "error_type", "was_forked_from", "completed_at", "pk", named=True
    )
    groups = defaultdict(list)
    for row in latest[:_FAILURES_TO_GROUP]:
        groups[row.name, row.failed_step, row.error_type].append(row)
    found = []
    for (name, step, error), members in sorted(groups.items(), key=lambda g: -len(g[1]))[:20]:
        url = links.workflows(
            admin.admin_site,
            status=Status.ERROR,
            name=name,
            error_type=error,
            completed_at__gte=since,
            **({"failed_step": step} if step else {"failed_step__isnull": True}),
        )
        forked = sum(member.was_forked_from for member in members)
        newest = members[0]
        found.append(
            FailureGroup(
                name, step, error, len(members), forked, newest.completed_at, newest.pk, url
            )
        )
    return found
