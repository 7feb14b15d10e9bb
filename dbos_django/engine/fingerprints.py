"""Computes fingerprints, which are short hashes of a call's arguments.

A checkpoint stores one instead of the arguments, so that a replay can notice when a deploy has
reordered two calls of the same step. Equal arguments have the same fingerprint in every process.

The idempotency keys of nested steps are also made from ``sketch``, so its output must never change.
"""

import dataclasses
import struct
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
from ..serialization.references import ModelReference

#: Roughly how many values a sketch looks at, however large the arguments are.
_BUDGET = 512
#: How many items and characters a sketch takes from each end of a long sequence or string, and how
#: many entries from the start of a mapping.
_END_ITEMS, _END_CHARACTERS, _MAX_FIELDS = 4, 1000, 64
#: A sequence up to this long is taken whole.
_MAX_ITEMS = 16

# A union that is written in place is built again on each call.
_TEXTS, _SEQUENCES, _SETS = (str, bytes, bytearray), (list, tuple), (set, frozenset)
_UNKEYED = blake2b(digest_size=8)
_as_bigint = struct.Struct(">q").unpack


def fingerprint(*values: object) -> int:
    return of_call(values, {})


def of_call(args: tuple[object, ...], kwargs: Mapping[str, object]) -> int:
    """Returns a hash of a call's arguments that fits a ``bigint`` column, or 0 if it has none."""
    if kwargs:
        args = (*args, kwargs)
    elif not args:
        return 0
    text = (sketch(args[0]) if len(args) == 1 else f"*{sketch(args)}").encode()
    if config().serializer is None:
        hash = _UNKEYED.copy()  # A copy costs half of what a new one does.
    else:
        # A custom serializer may encrypt payloads. The hash is then keyed, or somebody who cannot
        # decrypt them could still confirm a guess at an argument.
        hash = blake2b(digest_size=8, key=sha256(settings.SECRET_KEY.encode()).digest())
    hash.update(text)
    fingerprint: int = _as_bigint(hash.digest())[0]
    return fingerprint


def sketch(value: Any, budget: int = _BUDGET) -> str:
    """Returns a summary of a value, of limited length, that differs for most different values.

    It runs no query, and does not call the ``repr()`` of the project's own classes.
    """
    kind = type(value)
    if kind is int:
        return hex(value)
    if value is None:
        return "'None'"
    if issubclass(kind, _TEXTS):
        if len(value) <= 2 * _END_CHARACTERS:
            return ascii(value[:])
        return f"{len(value)}{value[:_END_CHARACTERS]!a}{value[-_END_CHARACTERS:]!a}"
    if issubclass(kind, _SEQUENCES):
        ends = (*value[:_END_ITEMS], *value[-_END_ITEMS:]) if len(value) > _MAX_ITEMS else value
        return f"[{len(value)}:{','.join(_sketches(ends, budget))}]"
    if issubclass(kind, dict):
        return f"{{{len(value)}:{','.join(sorted(_sketch_entries(value, budget)))}}}"
    if issubclass(kind, _SETS):
        members = list(value) if len(value) <= _MAX_FIELDS else []
        return f"<{len(value)}:{','.join(sorted(_sketches(members, budget)))}>"
    return _sketch_object(value, budget)


def _sketches(values: Any, budget: int) -> list[str]:
    """Sketches each value with an equal share of the budget, so a large one crowds out no other."""
    if budget < 1 or not values:
        return []
    share = budget * 7 // 8 // len(values)
    return [sketch(value, share) for value in values]


def _sketch_entries(mapping: dict[Any, Any], budget: int) -> list[str]:
    if budget < 1 or not mapping:
        return []
    share = budget * 7 // 8 // min(len(mapping), _MAX_FIELDS)
    first = islice(mapping.items(), _MAX_FIELDS)
    return [f"{sketch(key, share)}={sketch(value, share)}" for key, value in first]


def _sketch_object(value: Any, budget: int) -> str:
    kind = type(value)
    if issubclass(kind, Enum):
        return f"{kind.__name__}.{value.name}"
    if issubclass(kind, int | float | Decimal | UUID | PurePath):
        return ascii(str(value))
    if issubclass(kind, date | time | timedelta):
        return str(value)
    if issubclass(kind, Model | ModelReference):
        return str(value.__class__.__name__) + sketch(value.pk, budget)
    if dataclasses.is_dataclass(kind):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
        return f"{kind.__name__}({','.join(_sketches(fields, budget))})"
    if is_pydantic_model(kind):
        return kind.__name__ + sketch(vars(value), budget)
    # Use only the class name. Any other object, such as an API client, may hold state that steps
    # change and that a replay therefore lacks.
    return kind.__name__


class SwapDetector:
    """A detector of calls that have changed places since their checkpoints were recorded.

    One changed argument is allowed, because editing an email's subject must not block workflows. A
    swap takes two matching changes: a call now has the arguments that were recorded at another step
    id, and the call at that step id has changed as well.
    """

    def __init__(self) -> None:
        # Each maps a call's name and fingerprint to a step id: in the history, and in this run.
        self._recorded_at: dict[tuple[str, int], int] = {}
        self._made_at: dict[tuple[str, int], int] = {}

    def note(
        self, position: int, name: str, recorded: int | None, now: int
    ) -> tuple[int, int] | None:
        """Notes a call that is new, or whose fingerprint differs from the recorded one.

        If that reveals a moved call, it returns that call's recorded and current step ids.
        """
        if (origin := self._recorded_at.get((name, now))) is not None:
            return origin, position
        if recorded is not None:
            if (moved_to := self._made_at.get((name, recorded))) is not None:
                return position, moved_to
            self._recorded_at.setdefault((name, recorded), position)
            self._made_at.setdefault((name, now), position)
        return None
