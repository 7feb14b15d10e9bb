"""Builds the list of workflow functions, and the page that sums up the workflows of one."""

from collections import Counter
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.http import Http404, HttpRequest
from django.utils.translation import gettext as _

from ..engine import definitions
from ..engine.definitions import job_names
from ..formatting import DAY, HOUR, MINUTE, SECOND
from ..inspection import clock, function_stats, labels, positions
from ..inspection.function_stats import FunctionStats, Percentiles, Window
from ..serialization.text import is_clean
from ..status import FAILED, LIVE, Status
from . import display, links, position_filter, start_page
from .base import ConsoleAdmin
from .chart import HEIGHT, Chart, Period, chosen_period
from .workflow_list import SEARCH_ALL

_ROWS_SHOWN, _POSITIONS_SHOWN, _FUNCTIONS_SHOWN = 10, 30, 500


def _period(request: HttpRequest, now: int) -> dict[str, Any]:
    """Returns the chosen period, and the part of it that is read."""
    chosen = chosen_period(request)
    since = now - chosen["period"].length_ms
    window = Window(since, True) if SEARCH_ALL in request.GET else function_stats.window(since)
    return chosen | {"window": window}


class Function(NamedTuple):
    """This is one line of the list of functions."""

    name: str
    live: int
    ended: int
    failed: int
    url: str


def list_context(admin: ConsoleAdmin, request: HttpRequest) -> dict[str, Any]:
    rows, chosen = admin.get_queryset(request), _period(request, clock.now())
    live = function_stats.counts_by_name(rows.filter(labels.FILTERS["live"]))
    ended = function_stats.counts_by_name(rows.filter(completed_at__gte=chosen["window"].since))
    # Every step could be started as a job, so one is listed only while it is used in that way.
    defined = set(filter(start_page.own_function, definitions.workflows.keys() - job_names()))
    names = sorted(defined | live.keys() | ended.keys())
    functions = [
        Function(
            name,
            sum(live[name][status] for status in LIVE),
            ended[name].total(),
            sum(ended[name][status] for status in FAILED),
            admin.url("function", name=name, period=request.GET.get("period")),
        )
        for name in names[:_FUNCTIONS_SHOWN]
    ]
    return chosen | {
        "title": _("Functions"),
        "functions": functions,
        "unlisted": len(names) - len(functions),
        "start_url": admin.url("start") if start_page.may_start(admin, request) else None,
    }


class FunctionChart(Chart):
    """This chart takes its counts from a function's figures, which it reads for its own bars."""

    def __init__(self, rows: QuerySet[Any], period: Period, now: int, window: Window) -> None:
        self._window = window
        super().__init__(rows, period, now)
        took = [self.stats.took_by_bar.get(index) for index in range(len(self.columns))]
        self.longest = max((found.p95 for found in took if found), default=0)
        #: For each column: its durations, and the tops of their two marks.
        self.durations = [
            (column, found, found and Percentiles(*map(self._top, found)))
            for column, found in zip(self.columns, took, strict=True)
        ]

    def count(self, rows: QuerySet[Any], edges: list[int]) -> None:
        self.stats = FunctionStats(rows, self._window.since, edges[:-1])
        counts = self.stats.counts
        for index, column in enumerate(self.columns):
            column.counted = edges[index] >= self._window.since
            column.succeeded = counts[index, Status.SUCCESS]
            column.failed = sum(counts[index, status] for status in FAILED)
            column.cancelled = counts[index, Status.CANCELLED]

    def _top(self, ms: int) -> int:
        return HEIGHT - max(ms * HEIGHT // max(self.longest, 1), 12)


def context(admin: ConsoleAdmin, request: HttpRequest) -> dict[str, Any]:
    if not (name := request.GET.get("name")) or not is_clean(name):
        raise Http404
    site, now = admin.admin_site, clock.now()
    rows, chosen = admin.get_queryset(request).filter(name=name), _period(request, now)
    window = chosen["window"]
    chart, live = FunctionChart(rows, chosen["period"], now, window), positions.count(rows)
    stats, in_window = chart.stats, {"name": name, "completed_at__gte": window.since}
    timed = [(step.name, step.took) for step in stats.steps if step.took]
    slowest = sorted(timed, key=lambda step: -step[1].p95)
    failing = sorted((step for step in stats.steps if step.failures), key=lambda s: -s.failures)
    may_start = start_page.may_start(admin, request, name)
    return chosen | {
        "title": name,
        "chart": chart,
        "stats": stats,
        "rate": _rate(chart.total, now - window.since),
        "duration_sample": function_stats.DURATION_SAMPLE,
        "live": live,
        "position_sample": positions.SAMPLE_SIZE,
        "positions": _positions(admin, name, live.counts),
        "other_positions": max(len(live.counts) - _POSITIONS_SHOWN, 0),
        "failures": _failures(admin, stats, in_window),
        "other_failures": max(len(stats.failures) - _ROWS_SHOWN, 0),
        "other_steps": max(len(slowest) - _ROWS_SHOWN, 0),
        "other_failing": max(len(failing) - _ROWS_SHOWN, 0),
        "slowest": slowest[:_ROWS_SHOWN],
        "failing": failing[:_ROWS_SHOWN],
        "list_url": links.workflows(site, name=name),
        "live_url": links.workflows(site, name=name, status="live"),
        "ended_url": links.workflows(site, **in_window, **{SEARCH_ALL: 1}),
        "start_url": admin.url("start", name=name) if may_start else None,
    }


def _rate(count: int, ms: int) -> str:
    """Returns a rate in the shortest unit of time in which it is at least one."""
    units = {
        SECOND: _("%(rate)s a second"),
        MINUTE: _("%(rate)s a minute"),
        HOUR: _("%(rate)s an hour"),
        DAY: _("%(rate)s a day"),
    }
    unit = next((unit for unit in units if count * unit >= ms), DAY)
    rate = count * unit / max(ms, 1)
    return units[unit] % {"rate": display.number(round(rate)) if rate >= 10 else f"{rate:.2g}"}


def _positions(admin: ConsoleAdmin, name: str, counts: Counter[Any]) -> list[dict[str, Any]]:
    largest = max(counts.values(), default=1)
    return [
        {
            "total": total,
            "width": max(total * 100 // largest, 1),
            "badge": position_filter.badge(position),
            "place": position_filter.place(position),
            "waits_for": position_filter.waits_for(position),
            "url": links.workflows(admin.admin_site, **position_filter.query(name, position)),
        }
        for position, total in counts.most_common(_POSITIONS_SHOWN)
    ]


def _failures(
    admin: ConsoleAdmin, stats: FunctionStats, filters: dict[str, Any]
) -> list[dict[str, Any]]:
    return [
        {
            "total": total,
            "error": error,
            "step": step,
            "url": links.failures(admin.admin_site, step, error, **filters),
        }
        for (step, error), total in stats.failures.most_common(_ROWS_SHOWN)
    ]
