"""An action does exactly what its page showed, once."""

import threading
from datetime import timedelta
from functools import partial

import pytest
from django.contrib.messages import get_messages
from django.db import connection
from django.test import Client

import dbos_django as dbos
from dbos_django import Status, testing
from dbos_django.admin import WorkflowAdmin
from dbos_django.causes import Diverged
from dbos_django.models import Notification, QueueState, Receipt, Schedule, WorkflowStatus
from tests.support.admin import (
    LIST,
    act,
    ask,
    confirm,
    insist,
    log,
    press,
    ran,
    sale,
    text,
    url,
    waiter,
)
from tests.support.admin_changes import CHANGES, everything, fill_world
from tests.support.common import book, mark, marks, note, row
from tests.support.lifecycle import elsewhere, held_open, plant, statuses, wait_for_lock

pytestmark = pytest.mark.django_db

FAILED = f"{LIST}?status=ERROR"


def state():
    return everything(), Notification.objects.count()


def previewed(client, model, id, action, fields, *, in_list):
    """Returns an action's page, with the fields filled in and previewed, and its address."""
    if in_list:
        address = url(None, "changelist", model)
        page = ask(client, action.replace("delete", "delete_selected"), [id], address)
    else:
        page = client.get(address := url(id, action, model))
    return confirm(client, page, address, _preview="", **fields), address


def said(response):
    return " ".join(map(str, get_messages(response.wsgi_request)))


@pytest.mark.parametrize(("model", "id", "action", "codename", "fields"), CHANGES)
def test_a_repeated_post_and_a_second_tab_change_nothing(
    admin_client, model, id, action, codename, fields
):
    fill_world()
    tabs = [previewed(admin_client, model, id, action, fields, in_list=True) for _ in range(2)]
    first = confirm(admin_client, *tabs[0], **fields)
    assert [logged for logged, _ in log()] == [id]
    testing.drain()  # A workflow that was retried or rewound fails again, just as before.
    before = state()
    again = confirm(admin_client, *tabs[0], **fields)
    assert (again.url, "made only once" in said(again)) == (first.url, True)
    assert "has been done since the page" in text(confirm(admin_client, *tabs[1], **fields))
    assert state() == before


@pytest.mark.django_db(transaction=True)
def test_two_posts_at_once_make_each_change_once(admin_client):
    def submit(page, address, fields):
        client = Client()
        client.cookies.update(admin_client.cookies)
        with connection.execute_wrapper(meet):
            return confirm(client, page, address, **fields).url

    def meet(execute, sql, *rest):
        """Neither request goes on until both are past the first look for a receipt."""
        if "1684172661" in sql and threading.get_ident() not in arrived:
            arrived.add(threading.get_ident())
            barrier.wait(30)
        return execute(sql, *rest)

    for model, id, action, _, fields in CHANGES:
        WorkflowStatus.objects.all().delete(), Schedule.objects.all().delete()
        fill_world()
        arrived, barrier, logged = set(), threading.Barrier(2), len(log())
        form = previewed(admin_client, model, id, action, fields, in_list=False)
        one, other = [elsewhere(partial(submit, *form, fields)) for _ in range(2)]
        assert one.result() == other.result(), action
        assert len(log()) == logged + 1, action


def test_the_same_change_can_be_made_again_on_purpose(admin_client):
    ran(waiter, "w")
    send = url("w", "send")
    page = admin_client.get(send)
    confirm(admin_client, page, send, message="1")
    page = confirm(admin_client, page, send, message="2")  # Back, and a changed field.
    assert ("Confirm again only if" in text(page), row("w").messages.count()) == (True, 1)
    confirm(admin_client, page, send, message="2")
    press(admin_client, send, message="2")
    assert row("w").messages.count() == 3


def test_a_page_older_than_the_receipts_is_shown_again(admin_client):
    ran(waiter, "w")
    send = url("w", "send")
    confirm(admin_client, page := admin_client.get(send), send, message="1")
    testing.advance(timedelta(days=31))
    press(admin_client, send, message="2")
    assert Receipt.objects.count() == 1
    assert "too old" in text(confirm(admin_client, page, send, message="1"))
    assert row("w").messages.count() == 2


@pytest.mark.parametrize("junk", ["", "x", "[]", '["", {"a": 1e999}, ""]', "[1, 2, 3]", "\0"])
def test_a_damaged_form_changes_nothing(admin_client, junk):
    ran(waiter, "w")
    assert "Nothing to do" in text(press(admin_client, url("w", "cancel"), shown=junk, once=junk))
    assert row("w").status == Status.SUSPENDED


def test_a_second_round_of_forks_leaves_out_the_forked(admin_client):
    sale.start_many([(n,) for n in range(3)]), testing.drain()
    act(admin_client, "fork", ["any"], FAILED, across=True)
    testing.drain()
    for action in ("retry", "rewind", "fork"):
        page = ask(admin_client, action, ["any"], FAILED, across=True)
        assert f"{action.title()} 3 workflows? " in text(page)
        assert "leaves out 3 of those chosen. A workflow that has been forked" in text(page)
    mark("mended"), confirm(admin_client, page, FAILED), testing.drain()
    assert [len(marks(f"ship {n}")) for n in range(3)] == [1, 1, 1]


def test_a_workflow_is_forked_again_only_on_request(admin_client):
    ran(sale, "s"), dbos.fork("s")
    fork = url("s", "fork")
    page = admin_client.get(fork)
    assert "Yes, fork" not in text(page)
    page = confirm(admin_client, confirm(admin_client, page, fork), fork, include_forked="on")
    assert "1 workflow has been forked before" in text(page)
    assert WorkflowStatus.objects.count() == 2
    confirm(admin_client, page, fork, include_forked="on")
    assert WorkflowStatus.objects.filter(forked_from="s").count() == 2


def test_a_step_that_succeeded_runs_again_only_after_a_warning_and_a_tick(admin_client):
    mark("mended"), ran(sale, "s")
    cause = Diverged(2, "console.pay", "check")
    blocked = {"reason": "blocked", "cause": cause.as_json(), "detail": str(cause)}
    WorkflowStatus.objects.update(status="SUSPENDED", **blocked)
    fork = url("s", "fork")
    page = admin_client.get(fork)
    assert "2 steps that succeeded again, such as console.pay, note" in text(page, "dbos-repeats")
    page = confirm(admin_client, page, fork)
    assert "tick the box" in text(page)
    # A tick that was given for one restart point does not count for another.
    page = confirm(admin_client, page, fork, repeat_work="on", from_step=1)
    assert "3 steps that succeeded again" in text(page, "dbos-repeats")
    assert b"checked" not in page.content.partition(b'name="repeat_work"')[2].partition(b">")[0]
    assert WorkflowStatus.objects.count() == 1
    assert confirm(admin_client, page, fork, repeat_work="on", from_step=1).status_code == 302


def test_a_changed_step_or_period_is_previewed_again(admin_client):
    ran(sale, "s")
    rewind = url("s", "rewind")
    page = press(admin_client, rewind, from_step=1, repeat_work="on")
    assert "Run again from step 1" in text(page, "dbos-again")
    dbos.schedules.create("daily", dbos.named("elsewhere"), "0 6 * * *")
    backfill = url("daily", "backfill", Schedule)
    page = press(admin_client, backfill, start="2024-01-01", end="2024-01-04", _preview="")
    for end, runs in [("2024-02-01", 31), ("2024-01-03", 2)]:
        again = confirm(admin_client, page, backfill, start="2024-01-01", end=end)
        assert f"{runs} runs will start" in text(again, "dbos-runs")
    assert (statuses(), log()) == ({"s": "ERROR"}, [])


@dbos.workflow(name="once.branch")
def branch(depth):
    """It starts a child at once, and another for each message."""
    id = dbos.current().workflow_id
    dbos.compensate(note, f"undo {id}")
    book(f"do {id}")
    if depth:
        branch.using(id=f"{id}.1").start(depth - 1)
    while name := dbos.recv():
        branch.using(id=name).start(0)


@pytest.mark.parametrize(
    ("action", "words", "entry"),
    [
        ("cancel", "Compensations that will run 3", "Cancelled with an ancestor."),
        ("delete", "3 workflows have not ended", "Deleted with an ancestor."),
    ],
)
def test_counts_and_log_entries_cover_the_tree(admin_client, action, words, entry):
    ran(branch, "r", 2)
    address = url("r", action)
    page = admin_client.get(address)
    assert "2 live descendants will keep" in text(page) or "2 descendants will stay" in text(page)
    page = confirm(admin_client, page, address, children="on")
    assert (words in text(page), log()) == (True, [])
    assert "too 2 r.1 " in text(page, "dbos-relatives-1")
    confirm(admin_client, page, address, children="on")
    assert log()[1:] == [("r.1", entry), ("r.1.1", entry)]
    assert not WorkflowStatus.objects.live().filter(name="once.branch").exists()


def test_a_resume_names_and_logs_the_descendants_that_go_on(admin_client):
    ran(branch, "r", 1), dbos.cancel("r", children=True, compensate=False)
    page = admin_client.get(url("r", "resume"))
    assert "resumed too 1 r.1 " in text(page, "dbos-relatives-1")
    confirm(admin_client, page, url("r", "resume"))
    assert log() == [("r", "Resumed."), ("r.1", "Resumed with an ancestor.")]


def test_a_child_that_its_parent_starts_anew_is_not_forked_as_well(admin_client):
    ran(branch, "r", 1)
    page = ask(admin_client, "fork", ["r", "r.1"])
    page = confirm(admin_client, page, LIST, from_step=1)
    assert "leaves out “r.1”. An ancestor that you also chose" in text(page)
    confirm(admin_client, page, LIST, from_step=1, repeat_work="on")
    assert [id for id, _ in log()] == ["r"]


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_permissions_and_the_limit_cover_the_tree(admin_client, monkeypatch, action):
    def refusal():
        address = url("r", action)
        return text(insist(admin_client, admin_client.get(address), address, children="on"))

    ran(branch, "r", 2)
    for name, value, words in [
        (f"has_{action}_permission", lambda s, r, obj=None: str(obj) != "r.1.1", "1 related"),
        ("get_queryset", lambda s, r: WorkflowStatus.objects.filter(pk="r"), "2 related"),
        ("max_selection", 2, "more than 2 workflows"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(WorkflowAdmin, name, value)
            assert words in refusal()
    assert (set(statuses().values()), log()) == ({"SUSPENDED"}, [])


def test_a_tree_that_has_grown_is_shown_again_and_one_that_has_shrunk_is_not(admin_client):
    def grow(name):
        dbos.send("r.1", name), testing.drain()

    ran(branch, "r", 1), ran(branch, "s", 2)
    cancel = url("r", "cancel")
    page = press(admin_client, cancel, children="on")
    assert "counts grow" not in text(page)
    grow("a")
    page = confirm(admin_client, page, cancel, children="on")
    assert ("Compensations that will run 3" in text(page), log()) == (True, [])
    assert "Go ahead even if these counts grow" in text(page)
    grow("b")
    confirm(admin_client, page, cancel, children="on", allow_growth="on")
    assert {id for id, _ in log()} == {"r", "r.1", "a", "b"}

    page = press(admin_client, url("s", "cancel"), children="on")
    dbos.cancel("s.1.1")
    confirm(admin_client, page, url("s", "cancel"), children="on")
    assert [id for id, _ in log()[4:]] == ["s", "s.1"]


@pytest.mark.django_db(transaction=True)
def test_a_child_that_commits_during_the_confirmation_is_not_cancelled_unseen(admin_client):
    def start_a_child():
        WorkflowStatus.objects.select_for_update().get(pk="r.1")
        plant(["late"], parents={"late": "r.1"})

    ran(branch, "r", 1)
    page = press(admin_client, url("r", "cancel"), children="on")
    with held_open(start_a_child):
        answer = elsewhere(lambda: confirm(admin_client, page, url("r", "cancel"), children="on"))
        wait_for_lock()
    assert "cancelled too 2 " in text(answer.result(), "dbos-relatives-1")
    assert "CANCELLED" not in statuses().values()


def test_two_operators_change_only_the_limits_that_each_touched(admin_client):
    limits = url("shipping", "limits", QueueState)
    one, other = admin_client.get(limits), admin_client.get(limits)
    confirm(admin_client, one, limits, concurrency=3, rate_limit="")
    other = confirm(admin_client, other, limits, concurrency=10, rate_limit="5/0")
    confirm(admin_client, other, limits, concurrency=10, rate_limit="5/1")
    queue = dbos.queues.get("shipping")
    assert (queue.concurrency, queue.rate_limit) == (3, (5, 1))


def test_a_removed_schedule_can_only_be_deleted(admin_client):
    for name in ("removed", "declared"):
        dbos.schedules.create(name, dbos.named("elsewhere"), "0 6 * * *")
    Schedule.objects.update(declaration="digest")
    Schedule.objects.filter(name="removed").update(removed_at=1)

    def buttons(name):
        return [
            action.name
            for action, _ in admin_client.get(url(name, model=Schedule)).context["buttons"]
        ]

    assert (buttons("removed"), buttons("declared")) == (
        ["delete"],
        ["edit", "trigger", "backfill", "pause"],
    )
    assert "can start nothing" in text(admin_client.get(url("removed", "trigger", Schedule)))
    act(admin_client, "delete_selected", ["removed", "declared"], url(None, "changelist", Schedule))
    assert (Schedule.objects.get().name, log()) == ("declared", [("removed", "Deleted.")])
