"""Sets' order, signed imports, renamed fields and erasure."""

import copy
import dataclasses
import json
import operator
import pickle
import sys
from decimal import Decimal
from typing import NamedTuple

import pydantic
import pytest

import dbos_django as dbos
from dbos_django import serialization as s
from dbos_django.errors import CodeChanged
from dbos_django.models import Schedule, WorkflowStatus
from tests.app.models import Account
from tests.support.commands import run
from tests.support.common import result, row, wait_for_status, wait_until
from tests.support.serialization import Level, Line, Size

MIXED = [None, 2, 1.5, "b", "a", b"x", Decimal(7), (1, "a"), (1, None), Size.SMALL, Level.HIGH]
MIXED += [Line("b"), Line(1), frozenset("xy"), frozenset("xz")]


@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_loaded_set_is_a_set_with_one_order(kind):
    loaded = s.round_trip(kind(MIXED))[1]
    tree = json.loads(s.dump(loaded).text)
    tree["value"].reverse()
    for same in (s.load(json.dumps(tree), s.TAGGED), pickle.loads(pickle.dumps(loaded))):
        assert isinstance(same, kind)
        assert (same, list(same)) == (kind(MIXED), list(loaded))

    words, other = s.round_trip(kind("hgfedcba"))[1], kind("zyxab")
    assert repr(words & other) == {set: "{'a', 'b'}", frozenset: "frozenset({'a', 'b'})"}[kind]
    derived = [words.copy(), copy.deepcopy(words), words.union("qrs"), words.difference("a")]
    for combine in (operator.or_, operator.and_, operator.sub, operator.xor):
        derived += [combine(words, other), combine(other, words)]
        assert derived[-1] == combine(other, kind("hgfedcba"))
    assert [list(each) for each in derived] == [sorted(each) for each in derived]


def test_a_loaded_set_pops_in_order_while_it_changes():
    words = s.round_trip(set("edcb"))[1]
    popped = [words.pop()]
    words.add("a")
    words.discard("c")
    popped.append(words.pop())
    words |= {"z", "b"}
    popped += [words.pop() for _ in range(4)]
    assert popped == list("babdez")
    with pytest.raises(KeyError):
        words.pop()


def test_only_a_signed_module_is_imported(tmp_path, monkeypatch, settings):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("signed_here", "not_signed"):
        (tmp_path / f"{name}.py").write_text("import enum\nKind = enum.Enum('Kind', 'A')")
    text, format = s.dump(__import__("signed_here").Kind.A)
    del sys.modules["signed_here"]
    with pytest.raises(CodeChanged, match="not loaded"):
        s.load(text.replace("signed_here", "not_signed"), format)
    forged = json.dumps({"name": "Kind", "classes": ["not_signed:Kind", "builtins:Exception"]})
    s.load_error(*s.dump_error(s.load_error(forged, s.PORTABLE)))
    assert "not_signed" not in sys.modules

    former, settings.SECRET_KEY = settings.SECRET_KEY, "another"
    with pytest.raises(CodeChanged, match="not loaded"):
        s.load(text, format)
    settings.SECRET_KEY_FALLBACKS = [former]
    assert s.load(text, format).name == "A"
    del sys.modules["signed_here"]


def define(kind, *fields):
    """Deploys a class named Parcel, whose fields all have defaults."""
    bases = {"tuple": "NamedTuple", "model": "BaseModel", "open": "BaseModel, extra='allow'"}
    source = f"class Parcel({bases.get(kind, '')}):\n" + "".join(f" {f}: int = 0\n" for f in fields)
    scope = {"__name__": __name__, "NamedTuple": NamedTuple, "BaseModel": pydantic.BaseModel}
    exec(source, scope)
    cls = dataclasses.dataclass(scope["Parcel"]) if kind == "dataclass" else scope["Parcel"]
    globals()["Parcel"] = cls
    return cls


@pytest.mark.parametrize("kind", ["dataclass", "tuple", "model", "open"])
def test_a_renamed_field_is_refused_and_an_added_or_removed_one_is_not(kind):
    stored = s.dump(define(kind, "id", "weight")(id=1, weight=5))
    error = s.dump_error(ValueError(s.load(*stored)))
    for fields in (["id"], ["id", "weight", "height"]):
        define(kind, *fields)
        assert s.load(*stored).id == 1
    define(kind, "id", "grams")
    with pytest.raises(CodeChanged, match=r"Parcel has the field 'weight'.*'grams'"):
        s.load(*stored)
    with pytest.raises(CodeChanged, match="'weight'"):
        s.load_error(*error)


@dbos.step(name="values.weigh")
def weigh():
    return globals()["Parcel"](weight=5)


@dbos.workflow(name="values.ship")
def ship(*tick):
    parcel = weigh()
    dbos.recv()
    return parcel.weight


def test_check_names_a_renamed_field_and_a_worker_waits_for_the_rollback(start_worker):
    parcel = define("dataclass", "weight")(weight=1)
    first, handle = start_worker(), ship.start()
    wait_for_status(handle, "SUSPENDED")
    first.stop()
    dbos.send(handle.id, parcel)
    dbos.schedules.create("parcels", ship, "@yearly", args=(parcel,))
    assert run("check").code == 0
    define("dataclass", "grams")
    ran = run("check")
    assert (ran.code, ran.out.count("Parcel has the field 'weight'")) == (1, 3)
    renamed = start_worker()
    wait_until(lambda: row(handle).reason == "blocked")
    renamed.stop()
    define("dataclass", "weight")
    start_worker()
    assert result(handle) == 5


@dbos.workflow(name="values.remind")
def remind(*tick):
    pass


@dbos.workflow(name="values.forget")
def forget(pk):
    return WorkflowStatus.objects.about(Account(pk=pk)).delete()[1]


def test_erasing_a_subject_takes_its_schedules(worker):
    accounts = [Account.objects.create(name=name) for name in "abcd"]
    for account in accounts:
        dbos.schedules.create(account.name, remind.using(subject=account), "@yearly")
        result(dbos.schedules.trigger(account.name))
    a, b, c, d = accounts
    both = {"dbos_django.WorkflowStatus": 1, "dbos_django.Schedule": 1}
    assert WorkflowStatus.objects.about(a).order_by("pk").delete() == (2, both)
    assert result(forget.start(b.pk)) == both
    assert run(f"delete --about app.Account:{c.pk} --dry-run --json").data["schedules"] == ["c"]
    ran = run(f"delete --about app.Account:{c.pk} --yes")
    assert ran.out == "Deleted 1 workflow and 1 schedule.\n"
    assert WorkflowStatus.objects.about(d).filter(status="SUCCESS").delete()[0] == 1
    assert [schedule.name for schedule in Schedule.objects.all()] == ["d"]
