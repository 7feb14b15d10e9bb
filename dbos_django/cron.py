"""Computes the ticks of a cron expression: the times that it matches in a given time zone.

All times are milliseconds since the epoch.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from itertools import takewhile
from typing import Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from . import arguments, cron_syntax
from .arguments import from_epoch_ms
from .errors import InvalidArgument

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
#: The stored form of ``every=``.
_INTERVAL = re.compile(r"@every ([1-9][0-9]{0,10})s")
_MOMENT = r"([0-9]{4}-[0-9-]{5}T[0-9:]{8}Z)"
#: The stored form of ``at=``.
_SINGLE_TIME = re.compile(f"@at {_MOMENT}")
_BOUNDED = re.compile(f"(.*?)(?: from {_MOMENT})?(?: until {_MOMENT})?", re.DOTALL)
#: The year 9000, which leaves a datetime room for any time zone.
_END_OF_TIME = 221_845_392_000_000
_MAX_LENGTH = 1000
_FORMAT = (
    "Give five fields (minute, hour, day, month, weekday), six with the second first, or one of "
    + ", ".join(_NICKNAMES)
)


def zone_name(zone: str | tzinfo) -> str:
    """Validates a time zone, and returns its IANA name."""
    name = zone if isinstance(zone, str) else str(zone)
    try:
        return ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgument(
            f"There is no time zone {name!r}. Use an IANA name, such as 'Europe/Berlin' or 'UTC'."
        ) from None


def interval_expression(every: object) -> str:
    """Returns the expression that stands for ``every=``."""
    seconds = arguments.seconds(every, "every")
    if seconds < 1 or seconds % 1:
        raise InvalidArgument(f"every must be a whole number of seconds, not {seconds:g}.")
    return f"@every {int(seconds)}s"


def single_time_expression(at: object) -> str:
    """Returns the expression that stands for ``at=``."""
    return f"@at {_written(whole_second(at, 'at'))}"


def whole_second(moment: object, what: str) -> int:
    """Validates a datetime, and rounds it up to a second, since ticks are no finer than that."""
    ms = arguments.epoch_ms(moment, what)
    if not 0 <= ms < _END_OF_TIME:
        raise InvalidArgument(f"{what} must be between the years 1970 and 9000, not {moment}.")
    return ms + -ms % 1000


def _written(moment: int) -> str:
    return f"{from_epoch_ms(moment):%Y-%m-%dT%H:%M:%SZ}"


def _read(text: str) -> int:
    try:
        return whole_second(datetime.fromisoformat(text), "The time")
    except ValueError as error:
        raise InvalidArgument(f"{text} is not a valid time: {error}") from None


@dataclass(frozen=True)
class Timing:
    """A timing says when a schedule fires: by which rule, in which zone and in which period."""

    #: A cron expression, or what stands for an interval or a single time.
    rule: str
    timezone: str
    #: No tick is before ``start``, and none is at or after ``end``.
    start: int | None = None
    end: int | None = None

    @classmethod
    def from_columns(cls, cron: str, timezone: str) -> Self:
        parts = _BOUNDED.fullmatch(cron)
        assert parts is not None
        start, end = (_read(text) if text else None for text in (parts[2], parts[3]))
        return cls(parts[1], timezone, start, end)

    @property
    def columns(self) -> dict[str, str]:
        """The values for a schedule's row.

        The period is a part of ``cron``. A worker that knows nothing of periods therefore cannot
        read the timing, and leaves it to one that can, where it would otherwise fire past the end.
        """
        bounds = [("from", self.start), ("until", self.end)]
        period = "".join(f" {word} {_written(at)}" for word, at in bounds if at is not None)
        return {"cron": self.rule + period, "timezone": self.timezone}

    @property
    def every(self) -> timedelta | None:
        found = _INTERVAL.fullmatch(self.rule)
        return timedelta(seconds=int(found[1])) if found else None

    @property
    def at(self) -> int | None:
        found = _SINGLE_TIME.fullmatch(self.rule)
        return _read(found[1]) if found else None

    @property
    def ticks(self) -> "Cron":
        return Cron(self.rule, self.timezone, self.start, self.end)

    def local(self, moment: int | None) -> datetime | None:
        return None if moment is None else from_epoch_ms(moment).astimezone(ZoneInfo(self.timezone))


class Cron:
    """A validated cron expression, interval or single time, in a time zone and a period."""

    def __init__(
        self, expression: str, zone: str, start: int | None = None, end: int | None = None
    ) -> None:
        if not isinstance(expression, str) or len(expression) > _MAX_LENGTH:
            raise InvalidArgument(f"{expression!r:.80} is not a cron expression. {_FORMAT}.")
        self.zone = ZoneInfo(zone)
        self._start, self._end = start or 0, _END_OF_TIME if end is None else end
        #: Every tick of an interval or a single time. A cron expression has no such list.
        self._listed: range | None = None
        if interval := _INTERVAL.fullmatch(expression):
            self._listed = range(self._start, _END_OF_TIME, int(interval[1]) * 1000)
        elif single := _SINGLE_TIME.fullmatch(expression):
            self._listed = range(at := _read(single[1]), at + 1)
        if self._listed is not None:
            return
        full = cron_syntax.normalized(_NICKNAMES.get(expression.strip().lower(), expression))
        try:
            self._seconds = sorted(CronSim(full, from_epoch_ms(0)).seconds)
        except CronSimError as error:
            raise InvalidArgument(
                f"The cron expression {expression!r} is not valid: {str(error).lower()}. {_FORMAT}."
            ) from None
        # cronsim handles daylight saving changes only for expressions with five fields. So we ask
        # it for the minutes, and add the seconds ourselves.
        self._minutes = " ".join(full.split()[-5:])

    def after(self, moment: int) -> Iterator[int]:
        """Yields the ticks that are later than ``moment``, in order."""
        ticks = self._unbounded(max(moment, self._start - 1))
        return takewhile(lambda tick: tick < self._end, ticks)

    def _unbounded(self, moment: int) -> Iterator[int]:
        if (listed := self._listed) is not None:
            yield from listed[max((moment - listed.start) // listed.step + 1, 0) :]
            return
        for minute in CronSim(self._minutes, self.local(moment - moment % 60_000 - 1000)):
            for second in self._seconds:
                # When the clocks go back, an hour occurs twice. If cronsim starts in the second
                # pass, it can return times from the first, which we skip.
                if (tick := (int(minute.timestamp()) + second) * 1000) > moment:
                    yield (moment := tick)

    def next(self, moment: int) -> int | None:
        return next(self.after(moment), None)

    def latest(self, first: int, moment: int) -> int:
        """Returns the last tick up to ``moment``, by binary search from the tick ``first``."""

        def is_last(since: int) -> bool:
            return (tick := self.next(since)) is None or tick > moment

        seconds = range(first, moment + 1, 1000)
        return seconds[bisect_right(seconds, False, key=is_last)]

    def local(self, tick: int) -> datetime:
        """Returns a tick as a datetime in the expression's time zone."""
        return from_epoch_ms(tick).astimezone(self.zone)
