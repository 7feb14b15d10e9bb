"""A workflow's page: its timeline's words, its tree, where a failure began, and long values."""

import json
import re
from decimal import Decimal

import pytest
from django.contrib.auth.models import Group

import dbos_django as dbos
from dbos_django import admin as console
from dbos_django import testing
from dbos_django.admin import step_tree, step_words, timeline
from dbos_django.models import Notification, WorkflowStatus
from dbos_django.status import StepName
from tests.support.admin import family, link, listed, pay, press, ran, staff, text, url, waiter
from tests.support.common import book, mark, note

pytestmark = pytest.mark.django_db


@dbos.workflow(name="page.chatty")
def chatty():
    dbos.now()
    dbos.patch("gift-wrap")
    dbos.compensate(note, "undo")
    book("reserve")
    dbos.set_event("stage", 1)
    dbos.recv("<b>reminder", timeout=0, default=None)
    dbos.recv("confirmation")
    dbos.sleep(100)


@dbos.workflow(name="page.bad_undo")
def bad_undo():
    dbos.compensate(pay, "refund")
    raise RuntimeError("no")


@dbos.workflow(name="page.around")
def around():
    bad_undo.using(id="saga")()


@dbos.workflow(name="page.echo")
def echo(group, total=None, *rest, **options):
    return group


@dbos.workflow(name="page.late_child")
def late_child():
    for _ in range(2):
        note("before")
    return family.using(id="child")(0)


@dbos.step(name="page.even", queue="default")
def even(number):
    if number % 2:
        raise ValueError(number)


@dbos.transaction(name="page.spawn")
def spawn():
    waiter.using(id="spawned").start()


@dbos.workflow(name="page.fan_out")
def fan_out(on_error):
    spawn()
    even(0)
    dbos.map(even, [0, 2, 3], on_error=on_error)


@dbos.workflow(name="page.gathers")
def gathers():
    dbos.gather([waiter.start(), family.start(0)])


def rows(page, folded=False):
    """Returns the key and the title of each row that is shown, or of each that is folded away."""
    found = re.findall(
        r'<details class="(dbos-step [^"]*)" id="step-([^"]+)".*?step-title">(.*?)</span>',
        page.content.decode(),
        re.DOTALL,
    )
    return {
        key: re.sub("<[^>]*>", "", title)
        for classes, key, title in found
        if ("dbos-folded" in classes) == folded
    }


def test_every_built_in_call_has_words():
    assert set(StepName) <= step_words.WORDS.keys()


def test_the_timeline_says_what_happened_and_folds_the_bookkeeping_away(admin_client):
    ran(chatty, "c")
    assert rows(admin_client.get(url("c")))["7"] == "Waiting for the message confirmation"
    dbos.send("c", True, "confirmation"), testing.drain()
    for client in (admin_client, staff("view_workflowstatus")):
        page = client.get(url("c"))
        assert rows(page) == {
            "4": "book",
            "6": "Waited for the message &lt;b&gt;reminder",
            "7": "Waited for the message confirmation",
            "8": "Sleeping",
        }
        assert list(rows(page, folded=True).values()) == [
            "Read the clock",
            "Took the patch gift-wrap",
            "Registered the compensation note",
            "Set the event stage",
        ]
        assert "Show 4 bookkeeping steps" in text(page)
        assert "timed out" in text(page, "step-6")
        assert b"dbos-failed" not in page.content


def test_a_failure_is_traced_to_its_origin_and_retried_from_there(admin_client):
    ran(family, "top", 2)
    page = admin_client.get(url("top"))
    assert text(page, "dbos-why") == "Failed with Refused, from a workflow that it waited for."
    assert "The failure began in the step console.pay of top-1-1 ." in text(page, "dbos-failure")
    assert list(rows(page)) == ["1", "1-1", "1-1-1", "1-2", "2"]
    assert "began in the step console.pay ." in text(admin_client.get(url("top-1-1")))
    assert "Retry" not in text(staff("view_workflowstatus").get(url("top")))
    mark("mended")
    press(admin_client, link(page, "Retry from there"))
    testing.drain()
    page = admin_client.get(url("top"))
    assert rows(page) == {"1": "Started console.family"}
    assert rows(page, folded=True) == {"2": "Waited for the result of console.family"}
    assert "The failure began" not in text(page)


def test_the_page_opens_where_the_failure_is_and_a_child_opens_from_any_page(
    admin_client, monkeypatch
):
    monkeypatch.setattr(timeline, "PAGE_SIZE", 3)
    ran(late_child, "l")
    assert list(rows(admin_client.get(url("l")))) == ["4", "4-1"]


def test_maps_queued_steps_and_the_children_of_steps_open_too(admin_client):
    def titles(**query):
        return list(rows(admin_client.get(url("held", **query))).values())

    ran(fan_out, "held", "hold")
    page = admin_client.get(url("held"))
    assert "2 of 3 done, 1 failed" in text(page, "step-3")
    running = "Running page.even for each item"
    assert titles() == ["page.spawn", "page.even", running, *["page.even"] * 3, "console.waiter"]
    assert "Failed" in text(page, f"step-{list(rows(page))[3]}")
    assert len(listed(admin_client, link(page, "List all the items"))) == 3
    assert titles(open=f"2,{list(rows(page))[-1]}")[2:] == [
        "page.even", running, "console.waiter", "note", "Waiting for the message go",
    ]  # fmt: skip
    assert running in text(admin_client.get(url(None, "function", name=fan_out.name)))
    WorkflowStatus.objects.all().delete(), ran(fan_out, "raised", "raise")
    item = WorkflowStatus.objects.get(status="ERROR", name="page.even")
    assert f"began in the step page.even of {item.pk}" in text(admin_client.get(url("raised")))


def test_retry_is_not_recommended_for_code_that_does_not_fit_the_history(admin_client):
    ran(waiter, "w")
    WorkflowStatus.objects.update(reason="blocked")
    assert b"dbos-primary" not in admin_client.get(url("w")).content
    WorkflowStatus.objects.update(error_type="KeyError")
    assert "began in its own code, outside any step. Retry" in text(admin_client.get(url("w")))


def test_a_failed_gather_leaves_no_wait_behind(admin_client):
    ran(gathers, "g")
    assert list(rows(admin_client.get(url("g")))) == ["1", "2", "2-1", "4"]


def test_the_address_says_which_children_are_open(admin_client, monkeypatch):
    mark("mended"), ran(family, "top", 2)

    def toggle(page, key):
        query = re.search(rf'id="toggle-{key}" href="([^"#]*)', page.content.decode())[1]
        return admin_client.get(url("top") + query)

    page = toggle(toggle(admin_client.get(url("top")), "1"), "1-1")
    assert list(rows(page)) == ["1", "1-1", "1-1-1"]
    assert list(rows(toggle(page, "1"))) == ["1"]
    monkeypatch.setattr(step_tree, "MAX_OPEN", 1)
    assert "No more children can be open" in text(admin_client.get(url("top", open="1,1-1")))


def test_an_opened_child_shows_only_what_its_own_page_would(admin_client, monkeypatch):
    mark("mended"), ran(family, "top", 1)
    assert "paid" in text(admin_client.get(url("top", open="1")), "step-1-1")
    monkeypatch.setattr(
        console.WorkflowAdmin, "has_payloads_permission", lambda _, request, row: row.pk == "top"
    )
    assert "paid" not in text(admin_client.get(url("top", open="1")), "step-1-1")
    monkeypatch.setattr(
        console.WorkflowAdmin, "get_queryset", lambda *_: WorkflowStatus.objects.filter(pk="top")
    )
    assert list(rows(admin_client.get(url("top", open="1")))) == ["1"]


def test_a_failed_compensation_is_never_shown_as_undone(admin_client):
    ran(around, "outer")
    page = admin_client.get(url("saga"))
    assert "Failed Undo failed" in text(page, "dbos-heading")
    assert "This compensation did not succeed: console.pay." in text(page, "dbos-failed-undo")
    assert rows(page) == {"undo": "Compensations", "undo-1": "console.pay"}
    outer = admin_client.get(url("outer"))
    assert "Compensations Undo failed" in text(outer, "step-1-undo")
    assert "cannot be retried, because the compensations of saga" in text(outer, "dbos-failure")
    assert "Retry from there" not in text(outer)
    mark("mended")
    press(admin_client, link(page, "Retry the undo"))
    page = admin_client.get(url("saga"))
    assert "Failed Undoing" in text(page, "dbos-heading")
    assert b"data-refresh" in page.content
    testing.drain()
    assert "Failed Undone" in text(admin_client.get(url("saga")), "dbos-heading")


def test_inputs_have_their_parameters_names_and_references_are_links(admin_client):
    group = Group.objects.create(name="buyers")
    echo.using(id="e").start(group, Decimal("1.5"), 3, 4, note="auth.group(1)", more=[group])
    testing.drain()
    page = admin_client.get(url("e"))
    assert text(page, "dbos-input") == (
        f'Input group Group {group.pk} total decimal("1.5") *rest [ 3, 4 ] '
        f'note "auth.group(1)" more [ Group {group.pk} ]'
    )
    assert text(page, "dbos-output") == f"Result Group {group.pk}"
    address = f"/admin/auth/group/{group.pk}/change/"
    assert f'<pre><a href="{address}">'.encode() in page.content
    assert address not in staff("view_workflowstatus", "view_payloads").get(url("e")).text
    dbos.named("elsewhere").using(id="x").start("<i>", size=2)
    assert text(admin_client.get(url("x")), "dbos-input") == 'Input Argument 1 "<i>" size 2'


def test_every_kind_of_long_value_can_be_read_to_its_end(admin_client):
    value = "x" * 5_000_000 + "the end"
    ran(waiter, "w", value[-200_000:])
    dbos.send("w", value[-200_000:], "unread"), dbos.send("w", value, "go"), testing.drain()
    message = Notification.objects.get(topic="unread").pk

    def download(words, **query):
        more = url("w", "payload", **query)
        page = admin_client.get(more)
        assert "Download it to read the rest" in text(page)
        return json.loads(admin_client.get(url("w", "payload") + link(page, words)).content)

    assert download("Download all") == download("Download all", step=4) == value
    assert download("Download the input")["positionalArgs"] == [value[-200_000:]]
    for query in ({"message": message}, {"event": "stage"}, {"stream": "log", "offset": 0}):
        assert url("w", "payload", **query).replace("&", "&amp;") in admin_client.get(url("w")).text
        assert download("Download all", **query) == value[-200_000:]
    for query in ({"event": "\0"}, {"stream": "no"}, {"download": "error"}, {"download": "pk"}):
        assert admin_client.get(url("w", "payload", **query)).status_code == 404
    assert (
        staff("view_workflowstatus").get(url("w", "payload", download="value")).status_code == 403
    )
