"""Computes the ticks of a cron expression: the times that it matches in a given time zone.

All times are milliseconds since the epoch.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime, tzinfo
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


class Cron:
    """A validated cron expression, or interval, in a time zone."""

    def __init__(self, expression: str, zone: str) -> None:
        if not isinstance(expression, str) or len(expression) > _MAX_LENGTH:
            raise InvalidArgument(f"{expression!r:.80} is not a cron expression. {_FORMAT}.")
        self.zone = ZoneInfo(zone)
        interval = _INTERVAL.fullmatch(expression)
        #: For an interval, the milliseconds between its ticks. They are counted from the epoch.
        self._period = interval and int(interval[1]) * 1000
        if interval:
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
        if period := self._period:
            yield from range(moment - moment % period + period, _END_OF_TIME, period)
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
