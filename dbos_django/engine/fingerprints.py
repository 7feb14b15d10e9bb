"""Fingerprints: short hashes of a call's arguments.

A checkpoint stores one in place of the arguments, so that a replay can notice calls that have
changed places. Equal arguments have the same fingerprint in every process. Nested steps'
idempotency keys are made from ``sketch``, so its output must never change.
"""

import dataclasses
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from hashlib import blake2b, sha256
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db.models import Model

from ..conf import config
from ..serialization.classes import is_pydantic_model

#: About how many values a sketch looks at, however large the arguments are.
_BUDGET = 512
#: How much it takes from each end of a sequence and of a text, and from the start of a mapping.
_END_ITEMS, _END_CHARACTERS, _MAX_FIELDS = 4, 1000, 64
#: A sequence up to this long is taken whole.
_MAX_ITEMS = 16


def fingerprint(*values: object) -> int:
    """A hash that fits a ``bigint``."""
    # Without a key, a guessable argument could be found by someone who cannot decrypt payloads.
    key = b"" if config().serializer is None else sha256(settings.SECRET_KEY.encode()).digest()
    digest = blake2b(sketch(values).encode(), digest_size=8, key=key).digest()
    return int.from_bytes(digest, signed=True)


def of_call(args: tuple[object, ...], kwargs: Mapping[str, object]) -> int:
    if kwargs:
        return fingerprint(*args, kwargs)
    return fingerprint(*args) if args else 0


def sketch(value: Any, budget: int = _BUDGET) -> str:
    """A text that tells values apart. It runs no query and none of the value's own methods."""
    kind = type(value)
    if kind is int:
        return hex(value)
    if kind is str or issubclass(kind, str | bytes | bytearray):
        if len(value) <= 2 * _END_CHARACTERS:
            return ascii(value[:])
        return f"{len(value)}{value[:_END_CHARACTERS]!a}{value[-_END_CHARACTERS:]!a}"
    if issubclass(kind, list | tuple):
        ends = (*value[:_END_ITEMS], *value[-_END_ITEMS:]) if len(value) > _MAX_ITEMS else value
        return f"[{len(value)}:{','.join(_sketches(ends, budget))}]"
    if issubclass(kind, dict):
        first = dict(islice(value.items(), _MAX_FIELDS))
        pairs = zip(_sketches(first, budget), _sketches(first.values(), budget), strict=True)
        return f"{{{len(value)}:{','.join(sorted(map('='.join, pairs)))}}}"
    if issubclass(kind, set | frozenset):
        members = list(value) if len(value) <= _MAX_FIELDS else []
        return f"<{len(value)}:{','.join(sorted(_sketches(members, budget)))}>"
    return _sketch_object(value, budget)


def _sketches(values: Any, budget: int) -> list[str]:
    """Each value gets an equal share of the budget, so that a large one hides no other."""
    if budget < 1 or not values:
        return []
    share = budget * 7 // 8 // len(values)
    return [sketch(value, share) for value in values]


def _sketch_object(value: Any, budget: int) -> str:
    kind = type(value)
    if issubclass(kind, Enum):
        return f"{kind.__name__}.{value.name}"
    if value is None or issubclass(kind, int | float | Decimal | UUID | PurePath):
        return ascii(str(value))
    if issubclass(kind, date | time | timedelta):
        return str(value)
    if issubclass(kind, Model):
        return kind.__name__ + sketch(value.pk, budget)
    if dataclasses.is_dataclass(kind):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
        return f"{kind.__name__}({','.join(_sketches(fields, budget))})"
    if is_pydantic_model(kind):
        return kind.__name__ + sketch(vars(value), budget)
    # Any other object may hold state, a client's say, that steps change and replays do not.
    return kind.__name__


class SwapDetector:
    """Finds a call whose arguments were recorded at another position, whose own call has changed.

    A changed argument alone is let through, because editing a mail's subject must block nothing.
    It takes two changes that fit together to show that a call got another call's result.
    """

    def __init__(self) -> None:
        # Positions, by a call's name and fingerprint.
        self._recorded_at: dict[tuple[str, int], int] = {}
        self._made_at: dict[tuple[str, int], int] = {}

    def note(
        self, position: int, name: str, recorded: int | None, now: int
    ) -> tuple[int, int] | None:
        """Takes a call that is new or has changed. Returns where one was recorded and is now."""
        if (origin := self._recorded_at.get((name, now))) is not None:
            return origin, position
        if recorded is not None:
            if (moved_to := self._made_at.get((name, recorded))) is not None:
                return position, moved_to
            self._recorded_at.setdefault((name, recorded), position)
            self._made_at.setdefault((name, now), position)
        return None
