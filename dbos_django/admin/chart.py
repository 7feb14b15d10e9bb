"""Computes the overview's bar chart of how many workflows ended over time."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db.models import Count, F, QuerySet

from ..formatting import DAY, HOUR, MINUTE, local_time
from ..status import Status
from . import display

FAILED = (Status.ERROR, Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED)
#: Bars are counted from the newest back. Counting stops once the total has passed this many.
COUNT_LIMIT = 1_000_000
_HEIGHT = 1000


class Period(NamedTuple):
    """A period is a time range that the chart can show, with the time that one bar covers."""

    label: str
    length_ms: int
    bar_ms: int
    label_format: str


PERIODS = {
    "1h": Period("hour", HOUR, 2 * MINUTE, "%H:%M"),
    "24h": Period("24 hours", DAY, HOUR, "%H:%M"),
    "7d": Period("7 days", 7 * DAY, 6 * HOUR, "%a %H:%M"),
    "30d": Period("30 days", 30 * DAY, DAY, "%d %b"),
}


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
        step, count = period.bar_ms, period.length_ms // period.bar_ms
        zone = local_time(now).utcoffset()
        local = now + int(zone.total_seconds() * 1000 if zone else 0)
        self.since = now - local % step - (count - 1) * step
        starts = range(self.since, now + 1, step)
        self.columns = [Column(display.format_time(start, period.label_format)) for start in starts]
        unsuccessful = self._count_unsuccessful(rows, step)
        self.total = 0
        for index, column in reversed(list(enumerate(self.columns))):
            if self.total > COUNT_LIMIT:
                break
            # One count for each bar is faster than a GROUP BY, because it reads only the index.
            ended = rows.filter(completed_at__range=(starts[index], starts[index] + step - 1))
            total = ended.count()
            column.counted, self.total = True, self.total + total
            column.failed = sum(unsuccessful[index, status] for status in FAILED)
            column.cancelled = unsuccessful[index, Status.CANCELLED]
            column.succeeded = max(total - column.failed - column.cancelled, 0)
        self.is_complete = self.columns[0].counted
        self.succeeded = sum(column.succeeded for column in self.columns)
        self.cancelled = sum(column.cancelled for column in self.columns)
        self.failed = sum(column.failed for column in self.columns)
        self.labels = [column.label for column in self.columns[:: count // 4]][:4]
        self._lay_out_bars()

    def _count_unsuccessful(self, rows: QuerySet[Any], step: int) -> Counter[tuple[int, str]]:
        found = rows.filter(status__in=[*FAILED, Status.CANCELLED], completed_at__gte=self.since)
        slices = found.values_list((F("completed_at") - self.since) / step, "status")
        return Counter({(at, status): n for at, status, n in slices.annotate(n=Count("*"))})

    def _lay_out_bars(self) -> None:
        self.peak = max(column.total for column in self.columns)
        for column in self.columns:
            top, parts = _HEIGHT, []
            # Failures go at the bottom, where they are easy to compare. Each part has a minimum
            # height, so that a single failure is visible.
            for tone, n in [
                ("bad", column.failed),
                ("quiet", column.cancelled),
                ("good", column.succeeded),
            ]:
                if n:
                    height = min(max(n * _HEIGHT // self.peak, 12), top)
                    parts.append((tone, top := top - height, height))
            column.parts = tuple(parts)
