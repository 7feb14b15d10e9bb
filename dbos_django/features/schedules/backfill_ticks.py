"""Decides which ticks a backfill starts. The admin's preview uses the same functions."""

from datetime import datetime
from itertools import islice, takewhile
from typing import TYPE_CHECKING

from ... import arguments
from ...errors import InvalidArgument

if TYPE_CHECKING:
    from ...models import Schedule

MAX_BACKFILL = 10_000


def check_period(start: datetime, end: datetime) -> tuple[int, int]:
    """Validates a backfill's period, and returns it in epoch milliseconds."""
    first, stop = arguments.epoch_ms(start, "start"), arguments.epoch_ms(end, "end")
    if not 0 <= first <= stop:
        raise InvalidArgument(
            f"A backfill's start must be from 1970 on and before its end, not {start} to {end}."
        )
    return first, stop


def in_period(row: "Schedule", start: datetime, end: datetime, now: int) -> list[int]:
    """Returns the schedule's past ticks from ``start`` up to, but not including, ``end``."""
    first, stop = check_period(start, end)
    # A future tick is left out: it would run early, and then not run at its proper time.
    stop = min(stop, now + 1)
    within = takewhile(lambda tick: tick < stop, row.ticks.after(min(first, stop) - 1))
    due = list(islice(within, MAX_BACKFILL + 1))
    if len(due) > MAX_BACKFILL:
        raise InvalidArgument(
            f"The schedule {row.name!r} has more than {MAX_BACKFILL:,} ticks from {start} to "
            f"{end}. Backfill a shorter span at a time."
        )
    return due
