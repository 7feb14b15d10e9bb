"""Parses dates and durations from the command line, and refuses any that are ambiguous."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from django.utils.timezone import get_current_timezone, localtime

from ... import arguments
from ...errors import InvalidArgument
from ...inspection import clock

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
_PART = re.compile(rf"({_NUMBER}) ?([a-z]+),? ?", re.ASCII)
_TIME_OF_DAY = re.compile(
    r"(?:^|,? (?:at )?|(?<=\d)t)(?P<hour>\d\d?)(?=:| ?[ap]m)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r"(?: ?(?P<half>[ap]m))?(?: ?(?P<zone>[a-z]{1,5}|[+-]\d\d(?::?\d\d)?))?(?P<year> \d{4})?$",
    re.ASCII,
)
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b")
_DAY_FORMATS = [
    order.format(month)
    for order in ("%Y {} %d", "%d {} %Y", "{} %d %Y")
    for month in ("%m", "%b", "%B")
]
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}


def now() -> datetime:
    return arguments.from_epoch_ms(clock.now())


def _normalize(text: str) -> str:
    return " ".join(text.lower().split())


def _parse_duration(text: str, option: str) -> timedelta | None:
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
    """Parses text such as "1h30m". A bare number means seconds, as in the Python API."""
    normalized = _normalize(text)
    found = _parse_duration(normalized + "s" * bool(re.fullmatch(_NUMBER, normalized)), option)
    if found is None:
        raise InvalidArgument(f"{option}: {text!r} is not a duration. Write 30s, 15min, 2h or 7d.")
    return found


def past(text: str, option: str) -> datetime:
    """Parses a date, or an age such as "2h" or "7 days ago"."""
    age = _parse_duration(_normalize(text).removesuffix(" ago"), option)
    return _parse_datetime(text, option) if age is None else now() - age


def future(text: str, option: str) -> datetime | timedelta:
    """Parses a date, or a duration such as "2h" or "in 7 days"."""
    normalized = _normalize(text).removeprefix("in ")
    if (
        re.fullmatch(r"\d{1,7}(\.\d+)?", normalized)
        or _parse_duration(normalized, option) is not None
    ):
        return duration(normalized, option)
    return _parse_datetime(text, option)


def _parse_datetime(text: str, option: str) -> datetime:
    normalized = re.sub(r"([ap])\.m\.", r"\1m", _normalize(text))
    if normalized == "now":
        return now()
    try:
        found = _TIME_OF_DAY.search(normalized)
        day = _parse_date(
            (normalized[: found.start()] + (found["year"] or "") or "today")
            if found
            else normalized
        )
        if not 1000 <= day.year <= 9000:
            raise ValueError(day)
        if found is None:
            return datetime.combine(day, time(), get_current_timezone())
        return _in_zone(datetime.combine(day, _parse_clock(found)), found["zone"])
    except InvalidArgument as ambiguity:
        raise InvalidArgument(f"{option}: {text!r} {ambiguity}") from None
    except (ValueError, OverflowError):
        raise InvalidArgument(
            f"{option}: {text!r} is not a date or duration. Write 2026-03-31, '2026-03-31 14:00', "
            "'31 Mar 2026', 2h or 7d."
        ) from None


def _parse_date(text: str) -> date:
    if text in _DAYS:
        return localtime(now()).date() + timedelta(days=_DAYS[text])
    if re.fullmatch(r"\d{8}", text):
        return date.fromisoformat(text)
    words = re.findall(r"[^\s,./-]+", _WEEKDAY_OR_ORDINAL.sub("", text))
    spelled, readings = " ".join("sep" if word == "sept" else word for word in words), set()
    for format in _DAY_FORMATS:
        with suppress(ValueError):
            readings.add(datetime.strptime(spelled, format).date())  # noqa: DTZ007
    if len(readings) > 1:
        raise InvalidArgument(f"could be {min(readings)} or {max(readings)}. Write one of those.")
    if readings:
        return readings.pop()
    if re.fullmatch(r"(\w+ )?\w+ \d\d?", spelled) and not re.search(r"\d{4}", spelled):
        raise InvalidArgument("needs a year of four digits, as in 2026-03-31.")
    raise ValueError(text)


def _parse_clock(found: re.Match[str]) -> time:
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
    # Zone abbreviations are ambiguous worldwide, so only those of TIME_ZONE are accepted.
    readings = [r for r in readings if zone in (None, (r.tzname() or "").lower())]
    if not readings:
        raise InvalidArgument(f"names a zone that is not {here}'s. Give an offset, as +02:00.")
    if len({reading.utcoffset() for reading in readings}) > 1:
        raise InvalidArgument(f"falls in a change of the clocks in {here}. Add its offset.")
    return readings[0]
