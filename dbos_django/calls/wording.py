"""Counts, times and advice as the calls, the admin and the commands all say them."""

from collections.abc import Iterable
from datetime import datetime
from difflib import get_close_matches

from django.utils import timezone

from ..arguments import from_epoch_ms


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def local_time(epoch_ms: int) -> datetime:
    return timezone.localtime(from_epoch_ms(epoch_ms))


def stamp(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S %Z}"


def did_you_mean(word: str, known: Iterable[str], otherwise: str) -> str:
    near = get_close_matches(word, list(known), n=1)
    return f"Did you mean {near[0]!r}?" if near else otherwise
