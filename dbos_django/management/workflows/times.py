"""Dates and durations as people type them. What could mean two things is refused."""

import re
from datetime import UTC, date, datetime, time, timedelta

from django.utils.timezone import get_current_timezone, localtime

from ... import arguments
from ...errors import InvalidArgument
from ...store import clock
from ...store.session import Session

_UNITS = {
    word: seconds
    for words, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
        "w week weeks": 604_800,
    }.items()
    for word in words.split()
}
_NUMBER = r"\d{1,15}(?:\.\d{1,9})?"
_PART = re.compile(rf"({_NUMBER}) ?([a-z]+) ?", re.ASCII)
_CLOCK = re.compile(
    r"(?:^|,? (?:at )?|(?<=\d)t)(?P<hour>\d\d?)(?=:| ?[ap]m)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r"(?: ?(?P<half>[ap]m))?(?: ?(?P<zone>[a-z]{1,5}|[+-]\d\d(?::?\d\d)?))?$",
    re.ASCII,
)
_MONTHS = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september",
    "october", "november", "december",
)  # fmt: skip
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}


def now() -> datetime:
    return arguments.from_epoch_ms(clock.now(Session()))


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())


def _span(text: str, option: str) -> timedelta | None:
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text):
        return None
    if any(unit == "m" for _, unit in parts) and len(parts) == 1:
        raise InvalidArgument(
            f"{option}: {text!r} could be minutes or months. Write min, or count in days."
        )
    units = _UNITS | {"m": 60}
    if any(unit not in units for _, unit in parts):
        return None
    seconds = sum(float(number) * units[unit] for number, unit in parts)
    return timedelta(seconds=arguments.seconds(seconds, option))


def duration(text: str, option: str) -> timedelta:
    """A bare number is seconds, as it is in the Python calls."""
    tidy = _tidy(text)
    found = _span(tidy + "s" * bool(re.fullmatch(_NUMBER, tidy)), option)
    if found is None:
        raise InvalidArgument(f"{option}: {text!r} is no duration. Write 30s, 15min, 2h or 7d.")
    return found


def past(text: str, option: str) -> datetime:
    """A date, or an age."""
    age = _span(_tidy(text).removesuffix(" ago"), option)
    return _moment(text, option) if age is None else now() - age


def future(text: str, option: str) -> datetime | timedelta:
    """A date, or a duration."""
    tidy = _tidy(text).removeprefix("in ")
    if re.fullmatch(r"\d{1,7}(\.\d+)?", tidy) or _span(tidy, option) is not None:
        return duration(tidy, option)
    return _moment(text, option)


def _moment(text: str, option: str) -> datetime:
    tidy = _tidy(text)
    if tidy == "now":
        return now()
    try:
        found = _CLOCK.search(tidy)
        day = _day((tidy[: found.start()] or "today") if found else tidy)
        if not 1000 <= day.year <= 9000:
            raise ValueError(day)
        if found is None:
            return datetime.combine(day, time(), get_current_timezone())
        return _in_zone(datetime.combine(day, _time(found)), found["zone"])
    except InvalidArgument as ambiguity:
        raise InvalidArgument(f"{option}: {text!r} {ambiguity}") from None
    except (ValueError, OverflowError):
        raise InvalidArgument(
            f"{option}: {text!r} is no date or duration. Write 2026-03-31, '2026-03-31 14:00', "
            "'31 Mar 2026', 2h or 7d."
        ) from None


def _day(text: str) -> date:
    if text in _DAYS:
        return localtime(now()).date() + timedelta(days=_DAYS[text])
    if re.fullmatch(r"\d{8}", text):
        return date.fromisoformat(text)
    words = re.findall(r"[^\s,./-]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text))
    if len(words) != 3:
        raise ValueError(text)
    months = [n for n, name in enumerate(_MONTHS, 1) for w in words if name.startswith(w) and w[2:]]
    numbers = [word for word in words if word.isdecimal()]
    if len(months) + len(numbers) != 3 or len(months) > 1:
        raise ValueError(text)
    if len(numbers[0]) == 4:
        return date(int(numbers[0]), *months, *map(int, numbers[1:]))
    if len(numbers[-1]) != 4:
        raise InvalidArgument("needs a year of four digits, as in 2026-03-31.")
    year, first, second = int(numbers[-1]), int(numbers[0]), int(numbers[1])
    if months:
        return date(year, months[0], first)
    if first != second and max(first, second) <= 12:
        one, other = date(year, second, first), date(year, first, second)
        raise InvalidArgument(f"could be {one} or {other}. Write one of those.")
    return date(year, min(first, second), max(first, second))


def _time(found: re.Match[str]) -> time:
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + 12 * (found["half"] == "pm")
    microseconds = int((found["fraction"] or "").ljust(6, "0")[:6])
    return time(hour, int(found["minute"] or 0), int(found["second"] or 0), microseconds)


def _in_zone(naive: datetime, zone: str | None) -> datetime:
    if zone in ("z", "utc", "gmt"):
        return naive.replace(tzinfo=UTC)
    if zone and zone[0] in "+-":
        return datetime.fromisoformat(naive.isoformat() + zone)
    here = get_current_timezone()
    readings = [naive.replace(tzinfo=here, fold=fold) for fold in (0, 1)]
    # Abbreviations are not unique in the world, so only this project's own are known.
    readings = [r for r in readings if zone in (None, (r.tzname() or "").lower())]
    if not readings:
        raise InvalidArgument(f"names a zone that is not {here}'s. Give an offset, as +02:00.")
    if len({reading.utcoffset() for reading in readings}) > 1:
        raise InvalidArgument(f"falls in a change of the clocks in {here}. Add its offset.")
    return readings[0]
