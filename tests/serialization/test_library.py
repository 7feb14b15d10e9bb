"""The value types of the standard library, Django and common packages, and subclasses."""

import ipaddress
import re
import time
from array import array
from collections import ChainMap, UserDict, UserList, UserString, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import IntEnum
from fractions import Fraction
from pathlib import Path, PurePath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import pydantic
import pytest
from django.contrib.auth.models import Group
from django.core.files.base import ContentFile
from django.db.backends.postgresql.psycopg_any import DateRange, NumericRange
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict

import dbos_django as dbos
from dbos_django import serialization, testing
from dbos_django.serialization import classes
from tests.support.wallets import Seat


def copied(value):
    return serialization.load(*serialization.dump(value))


@attrs.frozen(cache_hash=True)
class Parcel:
    _weight: int = attrs.field(converter=lambda grams: grams * 1000)
    tags: tuple = attrs.Factory(tuple)


@attrs.define(slots=False)
class Crate:
    contents: object
    sealed: bool = False


class Upload(pydantic.BaseModel):
    path: Path
    source: ipaddress.IPv4Address


@pytest.mark.parametrize(
    "value",
    [
        *(Path("/tmp/é \udc80"), PurePath("a/b"), PureWindowsPath(r"C:\a")),
        *(complex(1, float("inf")), Fraction(1, 3), range(1, 2**70, 2), slice(None, 2)),
        *(deque([Decimal(1)], 3), array("d", [0.5]), SimpleNamespace(day=date(2030, 1, 1))),
        *(MappingProxyType({1: 2}), ChainMap({"a": 1}, {"a": 2}), re.compile(b"a+", re.IGNORECASE)),
        *(ZoneInfo("Asia/Tokyo"), UTC, timezone(timedelta(hours=1), "CET"), time.gmtime(0)),
        *(ipaddress.ip_address("::1"), ipaddress.ip_network("10.0.0.0/8")),
        *(
            ipaddress.ip_interface("10.0.0.1/8"),
            QueryDict("a=1&a=2"),
            MultiValueDict({"a": [1, 2]}),
        ),
        *(DateRange(date(2030, 1, 1), None, "(]"), NumericRange(empty=True)),
        *(Parcel(2), {Parcel(2): 1}, Crate([Path("a")]), Upload(path="a", source="10.0.0.1")),
    ],
    ids=ascii,
)
def test_a_value_comes_back_with_its_type(value):
    copy = copied(value)
    assert (copy, type(copy), repr(copy)) == (value, type(value), repr(value))


def subclass(base, *args):
    return type("Local", (base,), {"__str__": lambda _: "misleading"})(*args)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((subclass(type(v), v), v) for v in ("a", 1, 1.5, b"a", [1], (1,), {"a": 1}, Decimal(1))),
        (subclass(datetime, 2030, 1, 2, 3, 0, 0, 0, UTC), datetime(2030, 1, 2, 3, tzinfo=UTC)),
        (subclass(date, 2030, 1, 2), date(2030, 1, 2)),
        (subclass(timedelta, 1, 2), timedelta(1, 2)),
        (subclass(UUID, "0" * 32), UUID(int=0)),
        ({subclass(str, "key"): IntEnum("Local", "one").one}, {"key": 1}),
        (defaultdict(lambda: 1, a=2), {"a": 2}),
        (memoryview(b"a"), b"a"),
        ([UserDict(a=1), UserList([1]), UserString("a")], [{"a": 1}, [1], "a"]),
        ({"a": 1}.items(), [("a", 1)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_subclass_comes_back_as_its_base_type(value, expected):
    assert repr(copied(value)) == repr(expected)


def test_a_subclass_that_contains_itself_is_refused():
    value = subclass(list)
    value.append(value)
    with pytest.raises(dbos.SerializationError, match="levels deep"):
        copied(value)


def test_numpy_numbers_and_rest_framework_data():
    import numpy as np
    from rest_framework import serializers

    class Names(serializers.Serializer):
        name = serializers.CharField()

    numbers = [np.mean([1, 2]), np.float32(0.5), np.sum([1, 2]), np.any([1])]
    assert repr(copied(numbers)) == "[1.5, 0.5, 3, True]"
    assert repr(copied(Names([{"name": "a"}], many=True).data)) == "[{'name': 'a'}]"
    invalid = Names(data={})
    assert not invalid.is_valid()
    assert repr(copied(invalid.errors)) == "{'name': ['This field is required.']}"
    with pytest.raises(dbos.SerializationError, match="tolist"):
        copied(np.array([1]))


@pytest.mark.django_db
def test_named_rows_keep_their_fields():
    Group.objects.create(name="staff")
    stored = Group.objects.values_list("name", named=True).get(name="staff")
    row, local = copied([stored, namedtuple("P", "x")(1)])
    assert (row.name, local.x) == ("staff", 1)
    assert copied(row).name == "staff"


@pytest.mark.django_db
def test_a_file_and_a_reference_in_an_attrs_class_reach_a_step(settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    seat = Seat.objects.create(day=date(2030, 1, 1), number=1)
    seat.ticket.save("ticket.txt", ContentFile(b"row 1"))

    @dbos.step
    def read(crate):
        file, inner = crate.contents
        with file.open():
            return file.name, file.read(), type(inner).__name__

    assert testing.run(read, Crate([seat.ticket, seat])) == ("ticket.txt", b"row 1", "Seat")


def test_an_attrs_class_can_gain_a_field_with_a_default():
    text, format = serialization.dump([Parcel(1), Crate(1)])
    older = re.sub(r',"tags":\{.*?\}|,"sealed":false', "", text)
    assert older != text
    assert serialization.load(older, format) == [Parcel(1), Crate(1)]


def test_a_registered_type_keeps_its_own_codec(monkeypatch):
    monkeypatch.setattr(classes, "CODECS_BY_TYPE", {})
    monkeypatch.setattr(classes, "CODECS_BY_NAME", {})
    dbos.register_type(Fraction, "half", encode=str, decode=lambda text: Fraction(text) / 2)
    assert copied(Fraction(1)) == Fraction(1, 2)
