import base64
import dataclasses
import enum
import json
import subprocess
import sys
import threading
import zlib
from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from django.contrib.auth.models import User
from django.db import models
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy
from hypothesis import given, settings
from hypothesis import strategies as st

from dbos_django import serialization as s
from dbos_django.errors import InvalidArgument, SerializationError

T = TypeVar("T")
quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)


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


class Name(str):
    pass


class Zipped:
    name = "zipped"

    def encode(self, text):
        return base64.b64encode(zlib.compress(text.encode())).decode()

    def decode(self, text):
        return zlib.decompress(base64.b64decode(text)).decode()


class Binary(Zipped):
    def encode(self, text):
        return "\0" + text


class Impostor(Zipped):
    name = s.PORTABLE


class OneWay(Zipped):
    def decode(self, text):
        raise KeyError("no key")


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def assert_round_trips(value):
    payload, first = s.round_trip(value)
    assert payload == s.dump(value)
    assert s.clean_text(payload.text) == payload.text
    for loaded in (first, s.load(*payload), s.load(payload.text, s.TAGGED)):
        assert repr(loaded) == repr(value)
        assert type(loaded) is type(value)
    return payload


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
    assert s.load(*stored("dataclass", f"{__name__}:Line", {"sku": 1, "old": 2})) == Line(1)
    assert s.load(*stored("namedtuple", f"{__name__}:Point", {"x": 1, "old": 2})) == Point(1)
    page = s.load(*stored("pydantic", f"{__name__}:Page", {"items": [], "old": 2}))
    assert page == Page(items=[])


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (stored("dataclass", f"{__name__}:Line", {}), "no field 'sku'. Give the new field a"),
        (stored("enum", f"{__name__}:Level", "LOW"), "Level.LOW no longer exists"),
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


def local_instance():
    @dataclasses.dataclass
    class Local:
        pass

    return Local()


def cycle():
    value = {"a": []}
    value["a"].append(value)
    return value


REFUSED = {
    r"value\['a'\]\[1\].sku: the type lock": lambda: {"a": [0, Line(threading.Lock())]},
    r"model instance \(User\).*primary key": User,
    "queryset": User.objects.all,
    "lazy object": lambda: SimpleLazyObject(pytest.fail),
    "subclass of str": lambda: Name("x"),
    "top level of a module": local_instance,
    "factory": lambda: defaultdict(lambda: 1),
    r"value\['a'\]\[0\]: .* cycle": cycle,
    "100 levels": lambda: nested(10_000, lambda v: [v]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_place_and_the_fix(message):
    with pytest.raises(SerializationError, match=message):
        s.dump(REFUSED[message]())


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, lambda v: {"a": v}, Line]
)
def test_the_nesting_limit_is_exact(wrap):
    depth = 99 if wrap is Line else 100
    value = nested(depth, wrap)
    assert s.round_trip(value)[1] == value
    assert s.load_arguments(*s.dump_arguments([value], {})) == ((value,), {})
    with pytest.raises(SerializationError, match="100 levels"):
        s.dump(wrap(value))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(90, lambda v: [v, v]),
        lambda: nested(90, lambda v: (v, v)),
        lambda: nested(90, lambda v: {"a": v, "b": v}),
        lambda: nested(90, lambda v: Point(v, v)),
        lambda: ["x" * 10**6] * 10**6,
        lambda: [{"x" * 10**6: 1}] * 10**6,
        lambda: [b"x" * 10**6] * 10**6,
        lambda: [1 << 10**6] * 10**6,
    ],
)
def test_shared_references_cannot_explode(make):
    with pytest.raises(SerializationError, match="MAX_PAYLOAD_BYTES"):
        s.dump(make())


@pytest.mark.parametrize("value", ["é" * 1000, [[1]] * 999, ({"a": ()},) * 99, {1: b"x" * 2000}])
def test_the_size_limit_is_exact(settings, value):
    size = len(s.dump(value).text.encode())
    settings.DBOS = {"MAX_PAYLOAD_BYTES": size}
    assert s.round_trip(value)[1] == value
    settings.DBOS = {"MAX_PAYLOAD_BYTES": size - 1}
    with pytest.raises(SerializationError, match="over the limit"):
        s.dump(value)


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


def test_registered_types():
    s.register_type(
        Fraction, "fraction", encode=Fraction.as_integer_ratio, decode=lambda v: Fraction(*v)
    )
    assert_round_trips({Fraction(1, 3): 1})
    with pytest.raises(InvalidArgument, match="Another type"):
        s.register_type(PurePosixPath, "fraction", encode=str, decode=PurePosixPath)
    s.register_type(PurePosixPath, "path", encode=str, decode=int)
    with pytest.raises(SerializationError, match="would not load again"):
        s.dump(PurePosixPath("a"))


def test_a_custom_serializer_wraps_values_and_errors(settings):
    before = s.dump((1,))
    settings.DBOS = {"SERIALIZER": f"{__name__}.Zipped"}
    payload, loaded = s.round_trip({"secret": Decimal(1), "__dbos__": 1})
    assert (payload.format, loaded) == ("zipped", {"secret": Decimal(1), "__dbos__": 1})
    assert "secret" not in payload.text
    assert "secret" in s.preview(*payload, 100)
    assert s.load(*before) == (1,)
    error = s.dump_error(KeyError("secret"))
    assert (error.format, s.load_error(*error).args) == ("zipped", ("secret",))
    assert s.dump_error(KeyError(), builtin=True).format == s.PORTABLE


@pytest.mark.parametrize(
    ("name", "message"),
    [("Binary", "base64"), ("Impostor", "name of its own"), ("OneWay", "would not load again")],
)
def test_a_faulty_serializer_is_refused(settings, name, message):
    settings.DBOS = {"SERIALIZER": f"{__name__}.{name}"}
    with pytest.raises(SerializationError, match=message):
        s.dump(1)


def test_a_failed_serializer_records_the_class_but_no_secret(settings):
    settings.DBOS = {"SERIALIZER": f"{__name__}.Binary"}
    payload = s.dump_error(KeyError("secret"))
    assert "secret" not in payload.text
    assert isinstance(s.load_error(*payload), KeyError)


def test_preview():
    value = {"a": [1, {}], "b": 'x,"{'}
    assert s.preview(*s.dump(value), 100) == json.dumps(value, indent=2)
    assert s.preview(*s.dump([Decimal("1.5")]), 100) == '[\n  decimal("1.5")\n]'
    assert s.preview(*s.dump("x" * 10**6), 5) == '"xxx…'
    assert "pickle" in s.preview("gASV", "py_pickle", 100)


def test_plain_json():
    value = {Size.SMALL: (Level.HIGH, gettext_lazy("Hi")), "__dbos__": SafeString("a")}
    assert s.plain_json(value, "attributes") == '{"s":[3,"Hi"],"__dbos__":"a"}'


@pytest.mark.parametrize(
    "bad",
    ["\0", "\ud800", {"\0": 1}, {1: 1}, float("nan"), 2**70, Decimal(1), {1}, cycle()],
    ids=lambda value: type(value).__name__,
)
def test_plain_json_refuses_what_jsonb_would_refuse_or_change(bad):
    with pytest.raises(SerializationError, match=r"Cannot store attributes\['k'\]"):
        s.plain_json({"k": bad}, "attributes")


texts = st.text(st.characters(exclude_categories=[]) | st.sampled_from('\0\ud83d\ude00\\"'))
keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers() | st.integers(-(2**70), 2**70),
    st.floats(),
    texts,
    st.sampled_from(["__dbos__", "value", Size.SMALL, Access.READ]),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    st.datetimes(timezones=st.sampled_from([None, UTC, ZoneInfo("America/New_York")])),
)
values = st.recursive(
    keys,
    lambda inner: st.one_of(
        st.lists(inner),
        st.tuples(inner, inner),
        st.dictionaries(keys, inner),
        st.dictionaries(texts, inner),
        st.builds(Line, inner),
        st.builds(Point, inner, inner),
    ),
    max_leaves=12,
)


@quick
@given(values)
def test_any_supported_value_round_trips(value):
    assert_round_trips(value)


@quick
@given(values, st.data())
def test_a_damaged_row_fails_cleanly(value, data):
    text = s.dump(value).text
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(texts) + text[start + data.draw(st.integers(0, 5)) :]
    with suppress(SerializationError):
        s.load(text, s.TAGGED)
    shown = s.preview(text, s.TAGGED, 50)
    assert len(shown) <= 50
    assert b"\0" not in shown.encode()
