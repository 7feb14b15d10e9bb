"""Validates the names, durations and counts that callers pass, and converts them for storage.

A bad value raises ``InvalidArgument``. The parameter ``what`` names the argument in its message.
"""

import math
import os
import time
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from hashlib import blake2b
from typing import Any, TypeAlias
from uuid import UUID

from django.conf import settings
from django.db.models import Model
from django.utils import timezone

from .errors import InvalidArgument

Duration: TypeAlias = float | timedelta
#: Either a duration from now or a point in time.
When: TypeAlias = Duration | datetime
Key: TypeAlias = str | int | UUID


class Reference:
    """The base class of objects that can be passed in place of a workflow id, such as a handle."""

    __slots__ = ()
    id: str


class RemoteReference(Reference):
    """The base class of references to a workflow that a real DBOS application runs."""

    __slots__ = ()
    schema: str
    database: str | None


Id: TypeAlias = Key | Reference

#: With this limit, two names fit in one entry of a Postgres index even at four bytes a character.
MAX_NAME_LENGTH = 255
_MAX_SECONDS = timedelta(days=365 * 1000).total_seconds()
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def shown(value: object) -> str:
    """Describes a value for an error message.

    Only small, simple values are printed. The ``repr()`` of anything else could run a query or
    never finish.
    """
    if isinstance(value, str | bytes):
        small = len(value) < 100
    elif isinstance(value, int):
        small = value.bit_length() < 200
    else:
        small = isinstance(value, float | date | timedelta | None)
    return repr(value) if small else f"this {type(value).__name__}"


def name(value: object, what: str) -> str:
    """Validates an id, topic, key or other name, and returns the string to store."""
    is_number = isinstance(value, int) and not isinstance(value, bool) and value.bit_length() < 800
    if is_number or isinstance(value, UUID):
        value = str(value)
    if not isinstance(value, str):
        raise InvalidArgument(f"The {what} must be a string, not {type(value).__name__}.")
    if len(value) > MAX_NAME_LENGTH:
        raise InvalidArgument(
            f"The {what} has {len(value):,} characters and the limit is {MAX_NAME_LENGTH}. "
            "Use a shorter one, or a hash of it."
        )
    if not value.strip():
        raise InvalidArgument(f"The {what} is empty. Give it at least one visible character.")
    if not value.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value):
        raise InvalidArgument(
            f"The {what} {value!r} holds a NUL or a lone surrogate, which Postgres cannot store. "
            "Remove it."
        )
    return str.__str__(value)


def optional_name(value: object, what: str) -> str | None:
    return None if value is None else name(value, what)


def workflow_id(value: object) -> str:
    if isinstance(value, RemoteReference):
        raise InvalidArgument(
            f"{value.id!r} is a workflow of a DBOS application, and this call works only on "
            "Django's. A remote handle can be awaited, sent to, read from and cancelled."
        )
    return name(value.id if isinstance(value, Reference) else value, "workflow id")


def integer(value: object, what: str, least: int = 0, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InvalidArgument(
            f"{what} must be a whole number from {least:,} to {most:,}, not {shown(value)}."
        )
    return int(value)


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{what} must be True or False, not {shown(value)}.")
    return value


def page(limit: object, offset: object) -> slice:
    """Validates ``limit`` and ``offset``, and returns them as a slice."""
    first = integer(offset, "offset")
    return slice(first, None if limit is None else first + integer(limit, "limit"))


def choice(value: str, what: str, *allowed: str) -> str:
    if value not in allowed:
        raise InvalidArgument(
            f"{what} must be {' or '.join(map(repr, allowed))}, not {shown(value)}."
        )
    return value


def seconds(value: object, what: str) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidArgument(f"{what} must be seconds or a timedelta, not {shown(value)}.")
    if not 0 <= value <= _MAX_SECONDS:
        raise InvalidArgument(f"{what} must be between zero and 1,000 years, not {shown(value)}.")
    return value


def _is_negative(duration: object) -> bool:
    """Returns whether a duration is below zero, as a wait's ``deadline - now`` may well be."""
    if isinstance(duration, timedelta):
        return duration < timedelta(0)
    return isinstance(duration, int | float) and duration < 0


def milliseconds(value: object, what: str) -> int:
    return math.ceil(seconds(value, what) * 1000)


def epoch_ms(moment: object, what: str) -> int:
    """Converts a datetime to milliseconds since the epoch, rounding up."""
    if not isinstance(moment, datetime):
        raise InvalidArgument(f"{what} must be a datetime, not {shown(moment)}.")
    if timezone.is_naive(moment):
        if settings.USE_TZ:
            raise InvalidArgument(
                f"{what} has no time zone, so {moment} could be any of several moments. "
                "Pass an aware datetime, such as one from timezone.make_aware()."
            )
        moment = timezone.make_aware(moment)
    return -((_EPOCH - moment) // _MILLISECOND)


def span_or_moment(value: object, what: str) -> tuple[int | None, int | None]:
    """Converts a ``When`` to a pair: milliseconds from now, and milliseconds since the epoch.

    A duration sets the first and a datetime sets the second. None sets neither.
    """
    if value is None:
        return None, None
    if isinstance(value, datetime):
        return None, epoch_ms(value, what)
    return milliseconds(value, what), None


def wait_span_or_moment(value: object, what: str) -> tuple[int | None, int | None]:
    """Does the same as ``span_or_moment`` for a wait, where a negative duration counts as zero."""
    return span_or_moment(0 if _is_negative(value) else value, what)


def wait_ms(duration: object, what: str) -> int:
    """Converts the duration of a wait to milliseconds. A negative one counts as zero."""
    return 0 if _is_negative(duration) else milliseconds(duration, what)


def from_epoch_ms(value: int) -> datetime:
    return _EPOCH + value * _MILLISECOND


def subject_key(instance: object) -> str:
    """Returns the string that identifies a model instance as the subject of a workflow."""
    if not isinstance(instance, Model) or instance.pk is None:
        raise InvalidArgument(
            f"A subject must be a saved model instance, not this {type(instance).__name__}. "
            "For one that has been deleted, pass Model(pk=its_key). Plain values are attributes."
        )
    return subject_key_for(instance.__class__, instance.pk)


def subject_key_for(model: type[Model], pk: object) -> str:
    """Does the same as ``subject_key``, given a model and a primary key or its text."""
    meta = (model._meta.concrete_model or model)._meta
    # With multi-table inheritance, a child's row and its parent's row are the same subject.
    while (link := meta.pk.remote_field) and getattr(link, "parent_link", False):
        meta = (link.model._meta.concrete_model or link.model)._meta
    key = f"{meta.label_lower}:{meta.pk.to_python(pk)}"
    return name(shortened(key, MAX_NAME_LENGTH), "subject's key")


def shortened(key: str, limit: int) -> str:
    """Returns a key of at most ``limit`` characters. A longer one ends in a hash of the whole."""
    if len(key) <= limit:
        return key
    return (
        key[: limit - 32] + blake2b(key.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    )


def subject_keys(subject: object) -> tuple[str, ...]:
    """Returns the keys for one model instance, an iterable of them, or None."""
    many = isinstance(subject, Iterable) and not isinstance(subject, Model | str)
    instances: Any = subject if many else () if subject is None else [subject]
    return tuple(map(subject_key, instances))


def new_id() -> str:
    """Returns a version 7 UUID. These sort by time, which keeps inserts at one end of an index."""
    now, noise = f"{time.time_ns() // 1_000_000:012x}", os.urandom(10).hex()
    variant = "89ab"[int(noise[3], 16) & 3]
    return f"{now[:8]}-{now[8:]}-7{noise[:3]}-{variant}{noise[4:7]}-{noise[7:19]}"
