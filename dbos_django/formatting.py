"""Formats counts, times and suggestions for error messages, the admin and the commands."""

from collections.abc import Iterable
from datetime import datetime
from difflib import get_close_matches

from django.utils import timezone

from .arguments import from_epoch_ms

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000


def counted(count: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 step" or "2,000 steps"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(ms: int) -> str:
    """Returns a duration in at most two units, such as "2 h 5 min"."""
    for unit, word, part, part_word in [
        (DAY, "d", HOUR, "h"),
        (HOUR, "h", MINUTE, "min"),
        (MINUTE, "min", SECOND, "s"),
    ]:
        if ms >= unit:
            rest = ms % unit // part
            return f"{ms // unit:,} {word}" + (f" {rest} {part_word}" if rest else "")
    return f"{ms // 100 / 10:g} s" if ms >= SECOND else f"{max(ms, 0)} ms"


def megabytes(size: int) -> str:
    """Returns a number of bytes as text, such as "1,200 MB"."""
    return f"{round(size / 2**20):,} MB"


def local_time(epoch_ms: int) -> datetime:
    """Converts milliseconds since the epoch to a datetime in the active time zone."""
    return timezone.localtime(from_epoch_ms(epoch_ms))


def optional_local_time(epoch_ms: int | None) -> datetime | None:
    return None if epoch_ms is None else local_time(epoch_ms)


def stamp(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S %Z}"


def did_you_mean(word: str, known: Iterable[str], otherwise: str) -> str:
    """Suggests the known word that is closest to ``word``, or returns ``otherwise``."""
    near = get_close_matches(word, list(known), n=1)
    return f"Did you mean {near[0]!r}?" if near else otherwise
