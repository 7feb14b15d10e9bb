"""Computes the overview's bar chart of how many workflows ended over time."""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from django.db.models import Count, QuerySet
from django.http import HttpRequest
from django.utils import dateformat
from django.utils.translation import gettext_lazy as _

from ..arguments import epoch_ms
from ..formatting import DAY, HOUR, MINUTE, local_time
from ..inspection.function_stats import bar_number
from ..status import FAILED, Status

if TYPE_CHECKING:
    from django.utils.functional import _StrOrPromise

#: Bars are counted from the newest back. Counting stops once the total has passed this many.
COUNT_LIMIT = 1_000_000
#: The height of the SVG drawing.
HEIGHT = 1000


class Period(NamedTuple):
    """A period is a time range that the chart can show, with the time that one bar covers."""

    label: "_StrOrPromise"
    length_ms: int
    bar_ms: int
    #: How a bar is labelled, as for Django's ``date`` filter.
    date_format: str

    def bar_starts(self, now: int) -> list[int]:
        """Returns when each bar begins, at a round local time. The first may precede the period."""
        starts = [self._start_of_bar(now)]
        while starts[-1] > now - self.length_ms:
            starts.append(self._start_of_bar(starts[-1] - 1))
        return starts[::-1]

    def _start_of_bar(self, moment: int) -> int:
        local = local_time(moment)
        since_midnight = local - local.replace(hour=0, minute=0, second=0, microsecond=0)
        excess = since_midnight % timedelta(milliseconds=self.bar_ms)
        if self.bar_ms <= HOUR:  # An hour that a clock change repeats gets bars of its own.
            return moment - excess // timedelta(milliseconds=1)
        # This subtracts on the wall clock, so a day with a clock change has 23 or 25 hours.
        return min(epoch_ms((local - excess).replace(fold=0), "bar"), moment)

    def bar_label(self, start: int) -> str:
        return dateformat.format(local_time(start), self.date_format)


PERIODS = {
    "1h": Period(_("Last hour"), HOUR, 2 * MINUTE, "H:i"),
    "24h": Period(_("Last 24 hours"), DAY, HOUR, "H:i"),
    "7d": Period(_("Last 7 days"), 7 * DAY, 6 * HOUR, "D H:i"),
    "30d": Period(_("Last 30 days"), 30 * DAY, DAY, "d M"),
}


def chosen_period(request: HttpRequest) -> dict[str, Any]:
    """Returns the context for a page's choice of periods, with the one that its address names."""
    if (key := request.GET.get("period", "")) not in PERIODS:
        key = "24h"
    return {"periods": PERIODS, "period_key": key, "period": PERIODS[key]}


@dataclass
class Column:
    """A column is one stacked bar, with its counts by outcome."""

    label: str
    counted: bool = False
    succeeded: int = 0
    cancelled: int = 0
    failed: int = 0
    #: The colour, top and height of each part of the bar.
    parts: tuple[tuple[str, int, int], ...] = ()

    @property
    def total(self) -> int:
        return self.succeeded + self.cancelled + self.failed


class Chart:
    """A chart holds the columns for one period, and their totals."""

    def __init__(self, rows: QuerySet[Any], period: Period, now: int) -> None:
        starts = period.bar_starts(now)
        self.columns = [Column(period.bar_label(start)) for start in starts]
        # The first and the last bar are partial, so that together they cover exactly the period.
        self.since = now - period.length_ms
        self.count(rows, [self.since, *starts[1:], now + 1])
        self.total = sum(column.total for column in self.columns)
        self.is_complete = self.columns[0].counted
        self.succeeded = sum(column.succeeded for column in self.columns)
        self.cancelled = sum(column.cancelled for column in self.columns)
        self.failed = sum(column.failed for column in self.columns)
        self.labels = [self.columns[len(starts) * quarter // 4].label for quarter in range(4)]
        self._lay_out_bars()

    def count(self, rows: QuerySet[Any], edges: list[int]) -> None:
        """Fills in the columns. Each lasts from its edge to the next."""
        found = rows.filter(status__in=[*FAILED, Status.CANCELLED], completed_at__gte=self.since)
        groups = found.values_list(bar_number(edges), "status").annotate(n=Count("*"))
        unsuccessful = Counter({(number - 1, status): n for number, status, n in groups})
        so_far = 0
        for index, column in reversed(list(enumerate(self.columns))):
            if so_far > COUNT_LIMIT:
                break
            # One count for each bar is faster than a GROUP BY, because it reads only the index.
            total = rows.filter(completed_at__range=(edges[index], edges[index + 1] - 1)).count()
            column.counted, so_far = True, so_far + total
            column.failed = sum(unsuccessful[index, status] for status in FAILED)
            column.cancelled = unsuccessful[index, Status.CANCELLED]
            column.succeeded = max(total - column.failed - column.cancelled, 0)

    def _lay_out_bars(self) -> None:
        self.peak = max(column.total for column in self.columns)
        for column in self.columns:
            top, parts = HEIGHT, []
            # Failures go at the bottom, where they are easy to compare. Each part has a minimum
            # height, so that a single failure is visible.
            for tone, n in [
                ("bad", column.failed),
                ("quiet", column.cancelled),
                ("good", column.succeeded),
            ]:
                if n:
                    height = min(max(n * HEIGHT // self.peak, 12), top)
                    parts.append((tone, top := top - height, height))
            column.parts = tuple(parts)
