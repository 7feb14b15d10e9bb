"""How many workflows ended in each slice of a period, as stacked bars."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db.models import Count, F, QuerySet

from ..formatting import DAY, HOUR, MINUTE, local_time
from ..status import Status
from . import display

FAILED = (Status.ERROR, Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED)
#: Counting goes from the newest slice back, and stops once it has passed this many.
BUDGET = 1_000_000
_HEIGHT = 1000


class Period(NamedTuple):
    label: str
    length: int
    slice: int
    pattern: str


PERIODS = {
    "1h": Period("hour", HOUR, 2 * MINUTE, "%H:%M"),
    "24h": Period("24 hours", DAY, HOUR, "%H:%M"),
    "7d": Period("7 days", 7 * DAY, 6 * HOUR, "%a %H:%M"),
    "30d": Period("30 days", 30 * DAY, DAY, "%d %b"),
}


@dataclass
class Column:
    label: str
    counted: bool = False
    succeeded: int = 0
    cancelled: int = 0
    failed: int = 0
    #: The tone, top and height of each part.
    parts: tuple[tuple[str, int, int], ...] = ()

    @property
    def total(self) -> int:
        return self.succeeded + self.cancelled + self.failed


class Chart:
    def __init__(self, rows: QuerySet[Any], period: Period, now: int) -> None:
        step, count = period.slice, period.length // period.slice
        zone = local_time(now).utcoffset()
        local = now + int(zone.total_seconds() * 1000 if zone else 0)
        self.since = now - local % step - (count - 1) * step
        starts = range(self.since, now + 1, step)
        self.columns = [Column(display.moment(start, period.pattern)) for start in starts]
        troubles = self._troubles(rows, step)
        self.total = 0
        for index, column in reversed(list(enumerate(self.columns))):
            if self.total > BUDGET:
                break
            # A count over one range of an index needs neither the rows nor a grouping.
            ended = rows.filter(completed_at__range=(starts[index], starts[index] + step - 1))
            total = ended.count()
            column.counted, self.total = True, self.total + total
            column.failed = sum(troubles[index, status] for status in FAILED)
            column.cancelled = troubles[index, Status.CANCELLED]
            column.succeeded = max(total - column.failed - column.cancelled, 0)
        self.is_complete = self.columns[0].counted
        self.succeeded = sum(column.succeeded for column in self.columns)
        self.cancelled = sum(column.cancelled for column in self.columns)
        self.failed = sum(column.failed for column in self.columns)
        self.labels = [column.label for column in self.columns[:: count // 4]][:4]
        self._stack()

    def _troubles(self, rows: QuerySet[Any], step: int) -> Counter[tuple[int, str]]:
        troubled = rows.filter(status__in=[*FAILED, Status.CANCELLED], completed_at__gte=self.since)
        slices = troubled.values_list((F("completed_at") - self.since) / step, "status")
        return Counter({(at, status): n for at, status, n in slices.annotate(n=Count("*"))})

    def _stack(self) -> None:
        self.peak = max(column.total for column in self.columns)
        for column in self.columns:
            top, parts = _HEIGHT, []
            # Failures are at the bottom, where they can be compared, and a single one shows.
            for tone, n in [
                ("bad", column.failed),
                ("quiet", column.cancelled),
                ("good", column.succeeded),
            ]:
                if n:
                    height = min(max(n * _HEIGHT // self.peak, 12), top)
                    parts.append((tone, top := top - height, height))
            column.parts = tuple(parts)
