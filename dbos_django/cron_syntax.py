"""Rewrites a cron expression as people write it into the stricter form that cronsim reads."""

import re
from typing import NamedTuple

from .errors import InvalidArgument


class _Field(NamedTuple):
    """A field of a cron expression, with the values that it cycles through."""

    unit: str
    values: range
    names: tuple[str, ...] = ()


_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_FIELDS = (
    _Field("seconds", range(60)),
    _Field("minutes", range(60)),
    _Field("hours", range(24)),
    _Field("days", range(1, 32)),
    _Field("months", range(1, 13), _MONTHS),
    _Field("days", range(7), _WEEKDAYS),
)
_RANGE = re.compile(r"([0-9]+)-([0-9]+)(?:/([0-9]*[1-9][0-9]*))?")


def _fields(expression: str) -> list[tuple[str, _Field]]:
    """Pairs each part with its field. With a wrong number of parts, it gives none."""
    parts = expression.split()
    return list(zip(parts, _FIELDS[-len(parts) :], strict=True)) if len(parts) in (5, 6) else []


def normalized(expression: str) -> str:
    """Replaces names with numbers, and spells out the ranges that wrap around, as FRI-MON does."""
    parts = [
        ",".join(_unwrapped(term, field) for term in _numbered(part, field).split(","))
        for part, field in _fields(expression)
    ]
    return " ".join(parts) or expression


def _numbered(part: str, field: _Field) -> str:
    def number(word: re.Match[str]) -> str:
        named = zip(field.values, field.names, strict=False)
        return next((str(n) for n, name in named if name.startswith(word[0].lower())), word[0])

    return re.sub("[A-Za-z]{3,}", number, part)


def _unwrapped(term: str, field: _Field) -> str:
    if not (match := _RANGE.fullmatch(term)):
        return term
    first, last, values = int(match[1]), int(match[2]), field.values
    # Sunday is 7 as well as 0.
    is_valid = last in values and (first in values or (first == 7 and field.names is _WEEKDAYS))
    if first <= last or not is_valid:
        return term
    wrapped = [*range(first, values.stop), *range(values.start, last + 1)]
    return ",".join(map(str, wrapped[:: int(match[3] or 1)]))


def check_steps(expression: str) -> None:
    """Refuses a step that is longer than its field, since cron would restart it at each cycle."""
    for part, field in _fields(expression):
        for step in map(int, re.findall("/([0-9]+)", part)):
            if step > len(field.values):
                interval = f"days={30 * step}" if field.names is _MONTHS else f"{field.unit}={step}"
                raise InvalidArgument(
                    f"The cron expression {expression!r} would not fire every {step} {field.unit}, "
                    f"because cron counts only to {len(field.values)} and then starts again. For a "
                    f"fixed interval, pass every=timedelta({interval})."
                )
