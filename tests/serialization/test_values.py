"""Values and arguments to stored text, and back."""

import json
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.models import User
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy

from dbos_django import serialization as s
from dbos_django.errors import InvalidArgument, SerializationError
from dbos_django.serialization import classes
from tests.support.serialization import (
    Access,
    Customer,
    Level,
    Line,
    Page,
    Point,
    Price,
    Size,
    assert_round_trips,
)


@pytest.mark.parametrize(
    "value",
    [None, True, 0, -(2**63), 2**64 - 1, -0.0, 1e22, "", "a\0é😀", [1, {"a": [None]}], {"$ref": 1}],
    ids=ascii,
)
def test_plain_values_are_portable(value):
    payload = assert_round_trips(value)
    assert payload.format == s.PORTABLE
    assert json.loads(payload.text) == value


@pytest.mark.parametrize(
    "value",
    [
        float("nan"),
        [float("inf"), float("-inf")],
        2**64,
        -(2**63) - 1,
        "\ud83d\ude00 \\ é",
        {"\udc00": 1},
        "__DBOS_STREAM_CLOSED__",
        {"__dbos__": "uuid", "value": "x"},
        {1: "a", (2, 3): "b", None: "c"},
        {Size.SMALL: 1},
        (1, [2, (3,)]),
        {1},
        frozenset({(1, 2)}),
        b"\0\xff",
        bytearray(b"a"),
        Decimal("1.50"),
        UUID(int=5),
        date(2025, 1, 2),
        time(1, 2, 3, 4, fold=1),
        time(1, tzinfo=ZoneInfo("Europe/Paris")),
        datetime(2025, 1, 2, tzinfo=UTC),
        datetime(2025, 1, 2, tzinfo=timezone(timedelta(hours=-3))),
        datetime(2025, 10, 26, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
        timedelta.max,
        [Size.SMALL, Level.HIGH, Access.READ | Access.WRITE, Access(0)],
        SafeString("<b>"),
        OrderedDict(b=1, a=2),
        Counter("aab"),
        defaultdict(list, a=[1]),
        Point(Decimal(1), 2),
        Line("a", 2, (Line("b"),)),
    ],
    ids=ascii,
)
def test_other_values_are_tagged(value):
    payload = assert_round_trips(value)
    assert payload.format == s.TAGGED
    assert payload.text != '"__DBOS_STREAM_CLOSED__"'


def test_an_integer_too_long_to_print():
    assert s.round_trip(-(10**20_000))[1] == -(10**20_000)


def test_a_lazy_string_is_stored_as_its_text():
    assert s.round_trip([gettext_lazy("Hi")]) == (('["Hi"]', s.PORTABLE), ["Hi"])


def test_the_caller_gets_a_copy():
    value = {"a": [1]}
    assert s.round_trip(value)[1]["a"] is not value["a"]


def test_post_init_does_not_run_twice():
    assert vars(s.round_trip(Price(2))[1]) == {"cents": 200, "label": "200 cents"}


@pytest.mark.parametrize(
    "model",
    [
        Customer(fullName="Al", site="https://example.com/a", anything=(Decimal(1),), more={1}),
        Customer(fullName="Al"),
        Page[int](items=[1]),
    ],
)
def test_pydantic_models(model):
    loaded = s.round_trip(model)[1]
    assert loaded == model
    assert loaded.model_fields_set == model.model_fields_set


def test_pydantic_is_not_imported():
    code = "import sys, dbos_django.serialization; sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def stored(tag, cls, value):
    return json.dumps({"__dbos__": tag, "class": cls, "value": value}), s.TAGGED


def test_classes_may_gain_defaulted_fields_and_lose_fields():
    assert s.load(*stored("dataclass", f"{Line.__module__}:Line", {"sku": 1})) == Line(1)
    assert s.load(*stored("namedtuple", f"{Line.__module__}:Point", {"x": 1})) == Point(1)
    page = s.load(*stored("pydantic", f"{Line.__module__}:Page", {"items": [], "old": 2}))
    assert page == Page(items=[])


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (
            stored("dataclass", f"{Line.__module__}:Line", {}),
            "no field 'sku'. Give the new field a",
        ),
        (stored("enum", f"{Line.__module__}:Level", "LOW"), "Level.LOW no longer exists"),
        (stored("dataclass", "this:Thing", {}), "not loaded"),
        (stored("enum", "builtins:print", "x"), "not loaded"),
        (stored("namedtuple", "subprocess:Popen", {}), "not loaded"),
        (stored("registered", "gone", 1), "register_type"),
        (stored("surprise", "", 1), "corrupt"),
        (("{", s.PORTABLE), "corrupt"),
        (("[" * 10_000 + "]" * 10_000, s.TAGGED), "corrupt"),
        (("gASV", "py_pickle"), "DBOSPortableJSONSerializer"),
        (("1", "rot13"), "unknown format 'rot13'"),
    ],
)
def test_unreadable_rows(payload, message):
    with pytest.raises(SerializationError, match=message):
        s.load(*payload)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "value", [10**30, [-(2**63) - 1], {"a": 2**64}, [float("inf")], "\ud800"], ids=ascii
)
def test_other_clients_json_is_read_exactly(value):
    assert repr(s.load(json.dumps(value), s.PORTABLE)) == repr(value)


def test_arguments():
    payload = s.dump_arguments((1,), {"a": "b"})
    assert payload == ('{"positionalArgs":[1],"namedArgs":{"a":"b"}}', s.PORTABLE)
    assert s.load_arguments('{"positionalArgs":null}', s.PORTABLE) == ((), {})
    assert s.load_arguments('{"namedArgs":{"a":1}}', None) == ((), {"a": 1})
    with pytest.raises(SerializationError, match=r"store kwargs\['user'\]: it is a model"):
        s.dump_arguments((), {"user": User()})
    for text in ("[1]", '{"order":1}', '{"positionalArgs":"ab"}'):
        with pytest.raises(SerializationError, match="must have the form"):
            s.load_arguments(text, s.PORTABLE)


def test_registered_types(monkeypatch):
    monkeypatch.setattr(classes, "CODECS_BY_TYPE", {})
    monkeypatch.setattr(classes, "CODECS_BY_NAME", {})
    s.register_type(
        Fraction, "fraction", encode=Fraction.as_integer_ratio, decode=lambda v: Fraction(*v)
    )
    assert_round_trips({Fraction(1, 3): 1})
    with pytest.raises(InvalidArgument, match="Another type"):
        s.register_type(PurePosixPath, "fraction", encode=str, decode=PurePosixPath)
    s.register_type(PurePosixPath, "path", encode=str, decode=int)
    with pytest.raises(SerializationError, match="would not load again"):
        s.dump(PurePosixPath("a"))


def test_preview():
    value = {"a": [1, {}], "b": 'x,"{'}
    assert s.preview(*s.dump(value), 100) == json.dumps(value, indent=2)
    assert s.preview(*s.dump([Decimal("1.5")]), 100) == '[\n  decimal("1.5")\n]'
    assert s.preview(*s.dump("x" * 10**6), 5) == '"xxx…'
    assert "pickle" in s.preview("gASV", "py_pickle", 100)
