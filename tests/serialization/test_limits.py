"""What cannot be stored, and how it is refused."""

import dataclasses
import threading
from decimal import Decimal

import pytest
from django.contrib.auth.models import AnonymousUser, User
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy

from dbos_django import serialization as s
from dbos_django.errors import SerializationError
from tests.support.serialization import Level, Line, Point, Size


class Name(str):
    pass


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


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
    r"model instance \(User\) that is unsaved": User,
    "queryset": User.objects.all,
    "anonymous user": lambda: SimpleLazyObject(AnonymousUser),
    r"exception \(KeyError\)": KeyError,
    "top level of a module": local_instance,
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
