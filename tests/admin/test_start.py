"""Starting a workflow from the admin, and the form that is made from a signature."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal, NewType
from uuid import UUID

import pydantic
import pytest
from django.contrib.auth.admin import GroupAdmin
from django.contrib.auth.models import Group
from django.db.models import Model
from django.test import Client

import dbos_django as dbos
from dbos_django import admin as console
from dbos_django import testing
from dbos_django.admin.arguments_form import ArgumentsForm, Call
from dbos_django.models import WorkflowStatus
from tests.support.admin import confirm, greet, log, pay, press, staff, text, url
from tests.support.wallets import Wallet

if TYPE_CHECKING:
    from django.contrib.auth.models import Permission

pytestmark = pytest.mark.django_db

GREET = url(None, "start", name="console.greet")
KEY = UUID(int=7)


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


@dataclass
class Line:
    price: Decimal
    size: Size = Size.SMALL


class Address(pydantic.BaseModel):
    since: date


@dbos.workflow(name="start.invite")
def invite(group: Group):
    return group


@dbos.workflow(name="start.impossible")
def impossible(data: bytes, then: Callable[[int], None] | None = None, any: Model = None):
    pass


def taking(annotation):
    def fn(value):
        pass

    fn.__annotations__["value"] = annotation
    return fn


def typed_back(field):
    """Returns what a browser would submit for a field that was left as it was shown."""
    shown = field.field.widget.format_value(field.value())
    return shown[0] if isinstance(shown, list) else shown


def filled(fn, **typed):
    return ArgumentsForm(fn, {f"argument-{name}": value for name, value in typed.items()})


@pytest.mark.parametrize(
    ("annotation", "typed", "value", "wrong"),
    [
        (str, " 7 ", " 7 ", "\0"),
        (int, "7", 7, "7.5"),
        (float, "1.5", 1.5, "nan"),
        ("Decimal", "1.10", Decimal("1.10"), "1,1,"),
        (UUID, KEY.hex, KEY, "7"),
        (date, "2030-01-02", date(2030, 1, 2), "2030-13-01"),
        (time, "03:04:05", time(3, 4, 5), "25:00"),
        (datetime, "2030-01-02T03:04", datetime(2030, 1, 2, 3, 4, tzinfo=UTC), "soon"),
        (timedelta, "90", timedelta(seconds=90), "9" * 30),
        (Size, "2", Size.LARGE, "3"),
        (Literal["a", 1], "1", 1, "b"),
        (Annotated[NewType("Id", int), "x"] | None, "7", 7, "x"),
        (int | str, '"7"', "7", "seven"),
        (dict, '{"a": [null]}', {"a": [None]}, "[]"),
        (dict[int, set[Size]], '{"1": [2]}', {1: {Size.LARGE}}, '{"a": []}'),
        (tuple[str, bool | None], '["a", null]', ("a", None), "[1, true]"),
        (list[Line], '[{"price": "1.5"}]', [Line(Decimal("1.5"))], '[{"cost": 1}]'),
        (Address, '{"since": "2030-01-02"}', Address(since=date(2030, 1, 2)), "{}"),
        (list[int], "[]", [], "[" * 100_000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_type_is_read_refuses_what_is_wrong_and_can_be_edited(annotation, typed, value, wrong):
    form = filled(fn := taking(annotation), value=typed)
    assert form.is_valid(), form.errors
    assert form.call() == ((value,), {})
    assert type(form.call().args[0]) is type(value)
    assert list(filled(fn, value=wrong).errors) == ["value"]
    shown = ArgumentsForm(fn, given=form.call())["value"]
    again = filled(fn, value=typed_back(shown))
    assert again.is_valid()
    assert again.call() == form.call()


def test_empty_fields_defaults_and_every_kind_of_parameter():
    def fn(a: int, b: int = 2, /, c: int | None = 3, *rest: Size, d="x", e=None, f=True, **more):
        pass

    def call(**typed):
        form = filled(fn, **typed)
        assert form.is_valid(), form.errors
        return form.call()

    assert [field.value() for field in ArgumentsForm(fn)] == [
        None,
        2,
        3,
        None,
        "x",
        None,
        True,
        None,
    ]
    assert list(filled(fn).errors) == ["a"]
    assert call(a=1) == ((1, 2, None), {"d": "", "f": False})
    assert call(a=1, b=5, c=6, rest="[1]", d="y", e="7", f="on", more='{"g": 8}') == (
        (1, 5, 6, Size.SMALL),
        {"d": "y", "e": 7, "g": 8},
    )
    assert call(a=1, b=2, c=3, d="x", f="on") == ((1,), {})
    edited = ArgumentsForm(fn, given=Call([9], {"d": "z"}), skip=1)
    assert ("a" in edited.fields, edited["b"].value(), edited["d"].value()) == (False, 9, "z")


def test_models_are_named_by_key_even_as_self_or_under_type_checking():
    def fn(permission: "Permission", groups: list[Group]):
        pass

    group = Group.objects.create(name="g")
    permission = group.permissions.model.objects.first()
    form = filled(fn, permission=permission.pk, groups=f"[{group.pk}]")
    assert form.is_valid()
    assert form.call().args == (permission, [group])
    for key in ("0", "x", "9" * 30):
        assert "There is no permission" in filled(fn, permission=key).errors["permission"][0]
    method = filled(Group.natural_key, self=group.pk)
    assert method.is_valid()
    assert method.call().args == (group,)


def test_a_start_happens_once_and_is_logged_without_its_arguments():
    client = staff("view_workflowstatus", "start_workflow")
    assert "console.greet Greets somebody." in text(client.get(url(None, "start")))
    page = client.get(GREET)
    typed = {"argument-name": "Secret", "argument-times": "2", "reason": "A test."}
    first, second = (confirm(client, page, GREET, **typed) for _ in range(2))
    row = WorkflowStatus.objects.get()
    assert first.url == second.url == url(row.pk)
    assert log() == [(row.pk, "Started. Reason: A test.")]
    testing.drain()
    assert dbos.handle(row.pk).result() == "Secret Secret"


def test_an_exclusive_method_is_started_on_the_instance_with_a_key(admin_client):
    wallet, page = Wallet.objects.create(), url(None, "start", name=Wallet.visit.name)
    typed = {"argument-self": wallet.pk, "argument-label": '"a"', "id": "v"}
    assert press(admin_client, page, **typed).url == url("v")
    testing.drain()
    assert dbos.handle("v").result() == "a"
    assert f'{wallet.pk} label "a"' in text(admin_client.get(url("v")))


def test_options_apply_and_a_refusal_keeps_what_was_typed(admin_client):
    typed = {"argument-name": "Ann", "id": "g", "queue": "default", "delay": "2999-01-01T00:00"}
    assert press(admin_client, GREET, **typed).url == url("g")
    assert WorkflowStatus.objects.get().status == "DELAYED"
    for change, problem in [({}, "'g'"), ({"id": "x" * 300}, "id"), ({"queue": "no"}, "choice")]:
        page = press(admin_client, GREET, **typed | change)
        assert problem in text(page)
        assert 'value="Ann"' in page.text
    assert (WorkflowStatus.objects.count(), len(log())) == (1, 1)


def test_who_may_start_what(admin_client, monkeypatch):
    def status(name, client=admin_client):
        return client.post(url(None, "start", name=name), {"argument-name": "A"}).status_code

    for client in (staff("view_workflowstatus", "fork_workflow"), staff("start_workflow")):
        assert status(greet.name, client) == client.get(url(None, "start")).status_code == 403
    assert "Start" not in text(staff("view_workflowstatus").get(url(None, "functions")))
    strict = Client(enforce_csrf_checks=True)
    strict.cookies = admin_client.cookies
    assert status(greet.name, strict) == 403
    assert [status(name) for name in ("dbos.undo", "unknown", "\0", pay.job.name)] == [404] * 4
    assert status("dbos.unlock") == 404
    assert "cannot supply these arguments: data: bytes" in text(
        admin_client.post(url(None, "start", name=impossible.name))
    )
    assert not WorkflowStatus.objects.exists()
    pay.start("as a job")
    assert status(pay.job.name) == 200
    monkeypatch.setattr(
        console.WorkflowAdmin, "has_start_permission", lambda _, request, name: name != greet.name
    )
    assert status(greet.name) == 403
    assert greet.name not in text(admin_client.get(url(None, "start")))


def test_an_instance_becomes_the_subject_unless_its_admin_hides_it(admin_client, monkeypatch):
    shown, hidden = Group.objects.create(name="shown"), Group.objects.create(name="hidden")
    monkeypatch.setattr(GroupAdmin, "get_queryset", lambda *_: Group.objects.filter(name="shown"))
    address = url(None, "start", name=invite.name)
    assert "There is no group" in text(
        press(admin_client, address, **{"argument-group": hidden.pk})
    )
    press(admin_client, address, **{"argument-group": shown.pk})
    assert WorkflowStatus.objects.about(shown).count() == 1
