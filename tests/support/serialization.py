"""Classes and checks that the tests of stored values share."""

import dataclasses
import enum
from typing import Any, Generic, NamedTuple, TypeVar

import pydantic
from django.db import models
from hypothesis import HealthCheck, settings

from dbos_django import serialization as s

# What is generated depends on the modules that are loaded, and how fast on the machine's load.
QUICK = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
T = TypeVar("T")


class Size(models.TextChoices):
    SMALL = "s"


class Level(enum.IntEnum):
    HIGH = 3


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    sku: Any
    count: int = 1
    notes: tuple = dataclasses.field(default_factory=tuple)


@dataclasses.dataclass
class Price:
    cents: Any

    def __post_init__(self):
        self.cents *= 100
        self.label = f"{self.cents} cents"


class Customer(pydantic.BaseModel, extra="allow"):
    name: str = pydantic.Field(alias="fullName")
    site: pydantic.HttpUrl | None = None
    anything: Any = None

    @pydantic.field_validator("name")
    @classmethod
    def greet(cls, name):
        return "Dear " + name


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


def assert_round_trips(value):
    payload, first = s.round_trip(value)
    assert payload == s.dump(value)
    assert s.clean_text(payload.text) == payload.text
    for loaded in (first, s.load(*payload), s.load(payload.text, s.TAGGED)):
        assert repr(loaded) == repr(value)
        assert type(loaded) is type(value) or type(loaded).__base__ in (set, frozenset)
    return payload
