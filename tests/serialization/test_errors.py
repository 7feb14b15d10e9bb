"""Exceptions to stored text, and back."""

import asyncio
import dataclasses
import json
import threading
import traceback
from decimal import Decimal

import psycopg
import pydantic
import pytest
from django.contrib.auth.models import Permission, User
from django.core.exceptions import ValidationError
from django.db import IntegrityError
from django.utils.translation import gettext_lazy
from hypothesis import given
from hypothesis import strategies as st

from dbos_django import serialization as s
from dbos_django.errors import RemoteError, SerializationError, WaitTimeout
from tests.support.serialization import QUICK


class Declined(Exception):
    def __init__(self, amount, *, code):
        super().__init__(f"{amount} declined")
        self.amount, self.code = amount, code


class Slotted(Exception):
    __slots__ = ("count", "unset")

    def __init__(self, count):
        self.count = count


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str


class Locked(Exception):
    def __init__(self):
        self.lock, self.tries = threading.Lock(), 3

    def __str__(self):
        return f"locked: {self.lock.locked()}"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Form(pydantic.BaseModel):
    age: int = pydantic.Field(gt=0)
    tags: list[str]
    name: str = ""

    @pydantic.field_validator("name")
    @classmethod
    def refuse(cls, name):
        raise ValueError("taken")


def caught(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except BaseException as exc:
        return exc
    pytest.fail("nothing was raised")


def throw(exc, cause=None):
    raise exc from cause


def rebuilt(exc):
    payload = s.dump_error(exc)
    assert payload.format == s.PORTABLE
    assert s.clean_text(payload.text) == payload.text
    return s.load_error(*payload)


@pytest.mark.parametrize(
    ("exc", "attributes"),
    [
        (Exception(), ""),
        (ValueError("\0 \ud800", float("inf"), 2**70), ""),
        (KeyError("k"), ""),
        (OSError(2, "Missing", "a.txt"), "errno strerror filename filename2"),
        (ConnectionError("reset"), "errno"),
        (WaitTimeout("late"), ""),
        (caught(b"a\xff".decode), "encoding object start end reason"),
        (caught(json.loads, "{"), "msg pos lineno"),
        (caught(compile, "a b", "f.py", "exec"), "msg lineno filename"),
        (caught(getattr, 1, "nope"), "name"),
        (caught(Decimal, "1", "2"), ""),
        (StopIteration(5), "value"),
        (Declined(Decimal(5), code=402), "amount code"),
        (Slotted(2), "count"),
        (Frozen("cold"), "reason"),
        (User.DoesNotExist("none"), ""),
        (caught(getattr, Permission(), "content_type"), ""),
        (IntegrityError("duplicate"), ""),
        (ValidationError(gettext_lazy("%(n)s is bad"), "bad", {"n": 1}), "messages code params"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_exceptions_come_back_as_they_were(exc, attributes):
    for loaded in (rebuilt(exc), rebuilt(rebuilt(exc))):
        assert type(loaded) is type(exc)
        assert (str(loaded), loaded.args) == (str(exc), exc.args)
        for name in attributes.split():
            assert getattr(loaded, name) == getattr(exc, name)


def test_a_validation_error_keeps_its_fields():
    inner = ValidationError("%(user)s is taken", "unique", {"user": User(username="al")})
    loaded = rebuilt(ValidationError({"name": [inner, "Short"]}))
    assert loaded.message_dict == {"name": ["al is taken", "Short"]}
    assert loaded.error_dict["name"][0].code == "unique"


def test_a_group_keeps_its_members():
    group = ExceptionGroup("both", [KeyError("a"), ExceptionGroup("inner", [Declined(1, code=2)])])
    loaded = rebuilt(group)
    assert (repr(loaded), str(loaded)) == (repr(group), str(group))
    assert loaded.subgroup(Declined).exceptions[0].exceptions[0].code == 2


@pytest.mark.parametrize(
    "exc",
    [caught(Form, age=0, name="al"), caught(Form.model_validate_json, '{"age":"x","tags":1}')],
)
def test_a_pydantic_error_keeps_its_lines(exc):
    loaded = rebuilt(exc)
    assert type(loaded) is pydantic.ValidationError
    assert (str(loaded), repr(loaded.errors())) == (str(exc), repr(exc.errors()))


def test_a_database_error_keeps_its_cause_and_diagnostics():
    info = {psycopg.pq.DiagnosticField.CONSTRAINT_NAME: b"one_name"}
    cause = psycopg.errors.UniqueViolation("duplicate", info=info)
    loaded = rebuilt(caught(throw, IntegrityError("duplicate"), cause))
    assert (loaded.__cause__.sqlstate, loaded.__cause__.diag.constraint_name) == (
        "23505",
        "one_name",
    )


def test_the_message_survives_an_attribute_that_cannot_be_stored():
    for loaded in (rebuilt(Locked()), rebuilt(rebuilt(Locked()))):
        assert isinstance(loaded, Locked)
        assert (str(loaded), vars(loaded).get("lock"), loaded.tries) == ("locked: False", None, 3)


def test_a_local_class_becomes_its_nearest_loaded_base():
    class Lookup(KeyError):
        pass

    class Bare(Exception):
        pass

    assert type(rebuilt(Lookup("k"))) is KeyError
    loaded = rebuilt(Bare("text"))
    assert (type(loaded), str(loaded)) == (RemoteError, "text")
    assert s.describe_error(*s.dump_error(loaded)).name == "Bare"


@pytest.mark.parametrize(
    "exc",
    [
        SystemExit(3),
        KeyboardInterrupt(),
        asyncio.CancelledError(),
        BaseExceptionGroup("g", [SystemExit()]),
    ],
    ids=repr,
)
def test_what_is_not_an_exception_becomes_a_remote_error(exc):
    loaded = rebuilt(exc)
    assert type(loaded) is RemoteError
    assert str(loaded).startswith(type(exc).__name__)


def test_the_format_is_shared_with_stock_clients():
    exc = Declined(1, code=402)
    exc.data = {"a": 1}
    stock = {"name": "Declined", "message": "1 declined", "code": 402, "data": {"a": 1}}
    assert json.loads(s.dump_error(exc).text).items() >= stock.items()
    loaded = s.load_error(json.dumps(stock), s.PORTABLE)
    assert (type(loaded), str(loaded)) == (RemoteError, "Declined: 1 declined")
    assert (loaded.name, loaded.code, loaded.data) == ("Declined", 402, {"a": 1})


def test_printing_shows_the_stored_traceback():
    exc = caught(throw, ValueError("bad"), KeyError("why"))
    exc.add_note("a note")
    loaded = rebuilt(rebuilt(exc))
    assert "in throw" in "".join(traceback.format_exception(loaded))
    assert (str(loaded), loaded.__notes__) == ("bad", ["a note"])
    record = s.describe_error(*s.dump_error(exc))
    assert (record.name, record.message) == ("ValueError", "bad")
    assert record.traceback.startswith("KeyError: 'why'")


def bomb(wrap, seed=1):
    for _ in range(80):
        seed = wrap(seed)
    return seed


def own_cause():
    exc = ValueError()
    exc.__cause__ = exc.me = exc
    return exc


HOSTILE = {
    "long": lambda: ValueError("\0é" * 100_000),
    "bomb": lambda: ValueError(bomb(lambda v: [v, v])),
    "group bomb": lambda: bomb(lambda e: ExceptionGroup("g", [e, e]), ValueError()),
    "queryset": lambda: ValueError(User.objects.all()),
    "unprintable": Unprintable,
    "own cause": own_cause,
    "huge integer": lambda: ValueError(10**5000),
}


@pytest.mark.parametrize("limit", [1024, 100_000])
@pytest.mark.parametrize("name", HOSTILE)
def test_any_exception_fits_the_limit(settings, name, limit):
    settings.DBOS = {"MAX_PAYLOAD_BYTES": limit}
    exc = HOSTILE[name]()
    payload = s.dump_error(exc)
    assert len(payload.text.encode()) <= limit
    assert s.describe_error(*payload).name == type(exc).__name__
    # A group with no room for any member cannot be a group.
    expected = (ExceptionGroup, RemoteError) if name == "group bomb" else type(exc)
    assert isinstance(s.load_error(*payload), expected)


@pytest.mark.parametrize("payload", [("{", s.PORTABLE), ("gASV", "py_pickle"), (None, None)])
def test_an_unreadable_error_is_still_an_error(payload):
    assert isinstance(s.load_error(*payload), SerializationError)
    assert s.describe_error(*payload).name == "SerializationError"


def test_stored_text_picks_only_exception_classes():
    chain = ["subprocess:Popen", "builtins:SystemExit", "builtins:Exception"]
    text = json.dumps({"name": "X", "message": "m", "classes": chain})
    assert type(s.load_error(text, s.PORTABLE)) is RemoteError


json_values = st.recursive(
    st.none() | st.integers() | st.text() | st.just("builtins:Exception"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)
KEYS = ["name", "message", "classes", "args", "attributes", "causes", "members", "traceback"]


@QUICK
@given(st.dictionaries(st.sampled_from(KEYS), json_values))
def test_any_damaged_record_loads_as_an_exception(damage):
    text = json.dumps(json.loads(s.dump_error(KeyError("k")).text) | damage)
    assert isinstance(s.load_error(text, s.PORTABLE), Exception)
    assert isinstance(s.describe_error(text, s.PORTABLE).message, str)
