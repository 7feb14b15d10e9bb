"""Adding and changing schedules in the admin."""

from datetime import datetime
from html.parser import HTMLParser

import pytest
from django.contrib.auth.models import Group

import dbos_django as dbos
from dbos_django import schedules, testing
from dbos_django.admin import WorkflowAdmin
from dbos_django.models import Schedule
from tests.features.test_schedules import DAY, _a_known_time, at  # noqa: F401
from tests.support.admin import log, press, staff, text, url
from tests.support.common import mark, marks

ADD = url(None, "add", Schedule, workflow="editor.digest")
EDIT, PAGE = url("s", "edit", Schedule), url("s", model=Schedule)
START = ("view_workflowstatus", "start_workflow")


@dbos.workflow(name="editor.digest")
def digest(when: datetime, word: str, times: int = 1, group: Group | None = None):
    """Sends the digest."""


@dbos.step(name="editor.job")
def job(tick, words: list[str]):
    mark("job", " ".join(words))


@dbos.step(name="editor.inner")
def inner(since: datetime): ...


class Form(HTMLParser):
    """What a browser would send for a page's form."""

    def __init__(self, response):
        super().__init__()
        assert response.status_code == 200
        self.values, self.name = {}, None
        self.feed(response.content.decode().partition("data-once")[2])

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "input":
            self.values[given["name"]] = given.get("value") or ""
        elif tag == "select":
            self.name = given["name"]
        elif tag == "option" and ("selected" in given or self.name not in self.values):
            self.values[self.name] = given["value"]


def previewed(client, address, page=None, **typed):
    values = Form(page or client.get(address)).values | typed
    return Form(client.post(address, values | {"_preview": ""})).values | typed


def save(client, address, page=None, **typed):
    return client.post(address, previewed(client, address, page, **typed))


def test_a_schedule_is_added_once_and_only_after_its_runs_were_shown(admin_client):
    choice = text(admin_client.get(url(None, "add", Schedule)), "dbos-functions")
    assert "editor.digest Sends the digest. editor.job" in choice
    assert ("editor.inner" in choice, "console.greet" in choice) == (False, False)
    address = url(None, "add", Schedule, workflow="editor.job")
    typed = {"name": "s", "cron": "30 9 * * *", "timezone": "Asia/Tokyo", "reason": "why"}
    typed["argument-words"] = '["SECRET"]'
    page = admin_client.post(address, Form(admin_client.get(address)).values | typed)
    assert "Check the next runs" in text(page)
    assert text(page, "dbos-next-runs").count("09:30:00 JST") == 5
    assert not Schedule.objects.exists()
    for _ in range(2):
        assert admin_client.post(address, Form(page).values | typed).url == PAGE
    assert log() == [("s", "Added, to start editor.job: “30 9 * * *, Asia/Tokyo”. Reason: why")]
    testing.advance(DAY)
    assert marks("job") == ["SECRET"]
    assert "a schedule “s” already" in text(save(admin_client, address, **typed))


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({}, "Expression: This field is required"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"kind": "every", "every": "99999999", "unit": "86400"}, "1,000 years"),
        ({"kind": "at", "at": "2098-12-31 09:00"}, "has passed"),
        ({"kind": "at", "at": "2099-03-29 02:30"}, "does not exist in Europe/Berlin"),
        ({"kind": "at", "at": "2099-10-25 02:30"}, "occurs twice in Europe/Berlin"),
        ({"kind": "at", "at": "31.12.2099 09:00"}, "such as 2030-12-31 09:00"),
        ({"kind": "at", "at": "0001-01-01 00:00"}, "between the years"),
        ({"cron": "@daily", "start": "2099-05-01", "end": "2099-04-01"}, "after its start"),
        ({"cron": "@daily", "end": "2098-04-01"}, "no tick between now and its end"),
    ],
)
def test_a_bad_timing_is_refused_with_its_cause(admin_client, typed, cause):
    typed = {"name": "s", "argument-word": "a", "timezone": "Europe/Berlin"} | typed
    assert cause in text(save(admin_client, ADD, **typed))
    assert (Schedule.objects.count(), log()) == (0, [])


@pytest.mark.parametrize(
    ("language", "typed", "expected"),
    [
        ("de", "02.03.2099 09:00", "03-02T00:00"),
        ("en", "02/03/2099 09:00", "02-03T00:00"),
        ("en", "2099-02-03T09:00+00:00", "02-03T09:00"),
    ],
)
def test_a_time_is_read_by_the_locale_in_the_chosen_zone(
    admin_client, settings, language, typed, expected
):
    settings.LANGUAGE_CODE = language
    schedules.create("s", digest, "@daily", args=("a",))
    save(admin_client, EDIT, kind="at", at=typed, timezone="Asia/Tokyo")
    assert schedules.get("s").next_runs == (at(expected),)


def test_two_operators_change_only_what_they_touched(admin_client):
    group = Group.objects.create(name="Readers")
    schedules.create("s", digest, "@daily", args=("a", 2, group), end=at("06-01T00:00"))
    first, second, third = (admin_client.get(EDIT) for _ in range(3))
    save(admin_client, EDIT, first, kind="every", every="90", **{"argument-word": "SECRET"})
    save(admin_client, EDIT, second, end="", overlap="skip", **{"argument-times": "3"})
    save(admin_client, EDIT, third)
    info = schedules.get("s")
    assert (info.cron, info.end, info.overlap) == ("@every 5400s", None, "skip")
    assert info.args == ("SECRET", 3, group)
    assert len(log()) == 2
    assert log()[0][1].startswith("Set the timing to “Every 90 minutes, UTC, until Mon 2099-06-01")
    assert log()[0][1].endswith("), the argument word.")


def test_a_declared_timing_is_overridden_and_reset(admin_client):
    dbos.schedule("@daily", name="s")(inner)
    assert "overlap" not in Form(admin_client.get(EDIT)).values
    save(admin_client, EDIT, cron="0 5 * * *")
    assert schedules.get("s").next_run == at("01-01T05:00")
    assert "Overrides the code's @daily, UTC" in text(admin_client.get(PAGE))
    reset = url("s", "reset", Schedule)
    assert staff("view_schedule").post(reset, {"post": "yes"}).status_code == 403
    assert "the code says: @daily, UTC" in text(admin_client.get(reset))
    press(admin_client, reset)
    assert (schedules.get("s").cron, log()[1]) == ("@daily", ("s", "Reset the timing."))


def test_adding_needs_the_permission_to_start_that_workflow(monkeypatch):
    for codenames in [("add_schedule",), START, ("change_schedule", *START)]:
        client = staff("view_schedule", *codenames)
        assert client.get(ADD).status_code == client.post(ADD).status_code == 403
    client = staff("view_schedule", "add_schedule", *START)
    assert save(client, ADD, name="s", cron="@daily", **{"argument-word": "a"}).url == PAGE
    assert client.get(EDIT).status_code == client.post(EDIT).status_code == 403
    assert client.get(url(None, "add", Schedule, workflow="editor.inner")).status_code == 404
    monkeypatch.setattr(WorkflowAdmin, "has_start_permission", lambda *a: a[2] != digest.name)
    assert client.post(ADD).status_code == 403
    assert digest.name not in text(client.get(url(None, "add", Schedule)))


@pytest.mark.parametrize("more", [(), START, ("view_payloads",)])
def test_arguments_need_their_own_permissions(more):
    schedules.create("s", digest, "@daily", args=("SECRET",))
    client = staff("view_schedule", "change_schedule", *more)
    assert b"SECRET" not in client.get(EDIT).content
    assert ("SECRET" in text(client.get(PAGE))) == ("view_payloads" in more)
    save(client, EDIT, cron="@hourly", **{"argument-word": "mine"})
    assert (schedules.get("s").cron, schedules.get("s").args) == ("@hourly", ("SECRET",))
