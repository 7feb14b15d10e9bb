"""One of each kind of value and exception that can be stored, and the project's own hooks."""

import base64
import enum
from collections import Counter, OrderedDict, defaultdict
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from django.core.exceptions import ValidationError
from django.db import models
from django.utils.safestring import SafeString

import dbos_django as dbos
from tests.app.models import Account


class Size(models.TextChoices):
    SMALL = "s"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: Decimal


@dataclass(frozen=True)
class Parcel:
    size: Size
    corner: Point


class Address(pydantic.BaseModel):
    city: str
    since: date


class Money:
    def __init__(self, amount, code):
        self.amount, self.code = amount, code

    def __repr__(self):
        return f"Money({self.amount!r}, {self.code!r})"


dbos.register_type(
    Money, "upgrade.money", encode=lambda m: (m.amount, m.code), decode=lambda v: Money(*v)
)

VALUES = {
    "json": [None, True, 1, 1.5, "é", [], {"a": {"b": 2}}],
    "beyond json": [float("nan"), float("-inf"), 10**40, "\0", "\ud800", {"__dbos__": "set"}],
    "collections": [(1, (2,)), {1, 2}, frozenset({3}), OrderedDict(b=1, a=2), Counter("aab")],
    "dicts": [defaultdict(list, a=[1]), {1: "int", (1, 2): "tuple", None: "none"}],
    "scalars": [b"\xff", bytearray(b"a"), Decimal("1.50"), UUID(int=7), SafeString("<b>")],
    "dates": [date(2026, 2, 3), time(4, 5, 6, 7), timedelta(days=-1, microseconds=1)],
    "datetimes": [
        datetime(2026, 1, 1),  # noqa: DTZ001
        datetime(2026, 1, 1, tzinfo=UTC),
        datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30))),
        datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    ],
    "enums": [Size.SMALL, Access.READ | Access.WRITE],
    "classes": [
        Parcel(Size.SMALL, Point(1, Decimal(2))),
        Address(city="Oslo", since=date(2020, 1, 1)),
        Money(Decimal("9.99"), "EUR"),
    ],
}


def type_name(value):
    """A stored set comes back as a subclass that keeps its order."""
    return next((t for t in (set, frozenset) if isinstance(value, t)), type(value)).__name__


def describe(values):
    """Equal descriptions mean equal values of equal types, NaN included."""
    return {kind: [f"{type_name(v)} {v!r}" for v in some] for kind, some in values.items()}


class Declined(Exception):
    def __init__(self, code, *, amount):
        super().__init__(f"declined: {code}")
        self.amount = amount


def _chained():
    error = RuntimeError("outer")
    error.__cause__ = KeyError("inner")
    return error


def _local():
    class Local(LookupError):
        pass

    return Local("local")


#: How to make each exception, and what must be true of it when it has been read back.
ERRORS = {
    "built in": (
        lambda: ValueError("no", 2),
        lambda e: (type(e), e.args) == (ValueError, ("no", 2)),
    ),
    "os": (
        lambda: FileNotFoundError(2, "Gone", "a.txt"),
        lambda e: (type(e), e.errno, e.filename) == (FileNotFoundError, 2, "a.txt"),
    ),
    "own": (
        lambda: Declined(51, amount=Decimal("1.50")),
        lambda e: (type(e), str(e), e.amount) == (Declined, "declined: 51", Decimal("1.50")),
    ),
    "chained": (_chained, lambda e: type(e) is RuntimeError and KeyError in map(type, _causes(e))),
    "local": (_local, lambda e: (type(e), str(e)) == (LookupError, "local")),
    "group": (
        lambda: ExceptionGroup("both", [ValueError(1), OSError(2)]),
        lambda e: [type(member) for member in e.exceptions] == [ValueError, OSError],
    ),
    "model": (lambda: Account.DoesNotExist("none"), lambda e: type(e) is Account.DoesNotExist),
    "validation": (
        lambda: ValidationError({"city": ["Required."]}),
        lambda e: e.message_dict == {"city": ["Required."]},
    ),
    "engine": (lambda: dbos.WaitTimeout("late"), lambda e: type(e) is dbos.WaitTimeout),
    "exit": (
        lambda: SystemExit(3),
        lambda e: (type(e), e.name) == (dbos.RemoteError, "SystemExit"),
    ),
}


def _causes(error):
    while error := error.__cause__:
        yield error


tenant = ContextVar("tenant", default=None)


class Tenant:
    def capture(self):
        return tenant.get()

    @contextmanager
    def restore(self, value):
        token = tenant.set(value)
        try:
            yield
        finally:
            tenant.reset(token)


class Scrambled:
    """Stands for a serializer that encrypts."""

    name = "scrambled_v1"

    def encode(self, text):
        return base64.b85encode(text.encode()).decode()

    def decode(self, text):
        return base64.b85decode(text).decode()
