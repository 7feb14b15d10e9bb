"""Each change that the admin makes: its preview, its effect and its log entry."""

from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from django.contrib.admin.models import DELETION, LogEntry
from django.db import connection

import dbos_django as dbos
from dbos_django import Status, testing
from dbos_django.admin import WorkflowAdmin
from dbos_django.models import OperationOutput, QueueState, Schedule, WorkflowStatus
from tests.support.admin import (
    LIST,
    act,
    ask,
    confirm,
    insist,
    log,
    parent,
    pay,
    press,
    ran,
    saga,
    sale,
    text,
    url,
    waiter,
)
from tests.support.common import mark, marks, row

pytestmark = pytest.mark.django_db

QUEUES, SCHEDULES = "/admin/dbos_django/queuestate/", "/admin/dbos_django/schedule/"


def fork_of(id):
    return dbos.handle(WorkflowStatus.objects.get(forked_from=id).pk)


def test_the_three_main_actions_need_only_djangos_own_fields(admin_client):
    def post(action, **more):
        return admin_client.post(LIST, {"action": action, "_selected_action": "w", **more})

    handle = ran(waiter, "w")
    assert "Cancel the workflow “w”?" in text(post("cancel"))
    assert (handle.status(), log()) == (Status.SUSPENDED, [])
    assert post("cancel", post="yes").status_code == 302
    assert handle.status() == Status.CANCELLED
    assert post("resume", post="yes").status_code == 302
    assert handle.status() == Status.ENQUEUED
    assert post("fork", post="yes").status_code == 302
    assert [message for _, message in log()] == [
        "Cancelled.",
        "Resumed.",
        f"Forked from step 3 as “{fork_of('w').id}”.",
    ]


def test_a_cancel_shows_its_compensations_and_logs_its_reason(admin_client):
    ran(saga, "s", True)
    page = admin_client.get(url("s", "cancel"))
    assert "Compensations that will run 1 note" in text(page)
    confirm(admin_client, page, url("s", "cancel"), reason="Asked to.")
    testing.drain()
    assert (len(marks("undo")), log()) == (1, [("s", "Cancelled. Reason: Asked to.")])
    assert "can only be forked or rewound" in text(admin_client.get(url("s", "resume")))


def test_a_cancel_without_compensations_is_a_pause(admin_client):
    handle = ran(saga, "s", True)
    cancel = url("s", "cancel")
    insist(admin_client, admin_client.get(cancel), cancel, skip_compensation="on")
    dbos.queues.create("urgent")
    press(admin_client, url("s", "resume"), queue="urgent")
    press(admin_client, url("s", "send"), topic="go", message='{"n": 1}')
    testing.drain()
    assert (handle.result(), row(handle).queue_name, marks("undo")) == ({"n": 1}, "urgent", [])


def test_descendants_are_cancelled_and_logged_only_if_asked(admin_client):
    for id in "pq":
        ran(parent, id)
    assert "1 live descendant will keep running" in text(admin_client.get(url("p", "cancel")))
    for action in ("cancel", "delete_selected"):
        assert "descendant will" not in text(ask(admin_client, action, ["p", "p-child"]))
    act(admin_client, "cancel", ["p"])
    insist(admin_client, ask(admin_client, "cancel", ["q"]), LIST, children="on")
    assert [id for id, _ in log()] == ["p", "q", "q-child"]
    assert row("p-child").status == Status.SUSPENDED


def test_a_bulk_action_leaves_out_what_it_does_not_apply_to(admin_client):
    ran(waiter, "live"), ran(sale, "failed")
    assert "leaves out “failed”" in text(ask(admin_client, "cancel", ["live", "failed"]))
    act(admin_client, "cancel", ["live", "failed"])
    assert (row("failed").status, log()) == (Status.ERROR, [("live", "Cancelled.")])


def test_a_fork_previews_its_restart_point_and_continues_from_the_failure(admin_client):
    ran(sale, "s")
    page = admin_client.get(url("s", "fork"))
    assert text(page, "dbos-reused") == "Reused 1 step 1 book"
    assert text(page, "dbos-again").startswith("Run again from step 2 2 console.pay failed")
    mark("mended")
    assert confirm(admin_client, page, url("s", "fork"), new_id="t").url == url("t")
    testing.drain()
    assert (dbos.handle("t").result(), len(marks("reserve a"))) == ("paid a", 1)
    assert "reused" in text(admin_client.get(url("t")), "step-1")
    assert "reused" not in text(admin_client.get(url("t")), "step-2")


def test_a_bulk_fork_restarts_each_at_an_allowed_point(admin_client):
    ran(sale, "plain"), ran(saga, "undone")
    with mock.patch.object(pay.definition, "name", "old name"):
        ran(sale, "blocked", "b")
    dbos.rewind("blocked", 3)
    testing.drain()
    assert row("blocked").reason == "blocked"
    page = ask(admin_client, "fork", ["plain", "undone", "blocked"])
    assert "undone Failed Reuses 2 steps, and runs from step 3 book · Already" in text(page)
    assert "blocked Blocked Reuses 1 step, and runs from step 2 old name" in text(page)
    assert "New id" not in text(page)
    mark("mended")
    confirm(admin_client, page, LIST, repeat_work="on")
    testing.drain()
    results = [fork_of(id).result() for id in ("plain", "undone", "blocked")]
    assert results == ["paid a", "paid saga", "paid b"]
    assert (len(marks("look")), len(marks("do"))) == (1, 2)


def test_no_step_after_an_undone_one_offers_a_fork(admin_client):
    ran(saga, "s")
    page = admin_client.get(url("s")).content.decode()
    assert [n for n in range(1, 5) if f"fork/?from_step={n}" in page] == [1, 2, 3]


@pytest.mark.parametrize(
    ("action", "fields", "problem"),
    [
        ("fork", {"from_step": "4"}, "which its compensations have undone"),
        ("fork", {"from_step": "0"}, "from_step must be a whole number"),
        ("fork", {"from_step": "9" * 12}, "from_step must be a whole number"),
        ("fork", {"from_step": "nonesuch"}, "has no step named 'nonesuch'"),
        ("fork", {"new_id": "s", "repeat_work": "on"}, "The id 's' is taken"),
        ("fork", {"new_id": "x" * 300, "repeat_work": "on"}, "the limit is 255"),
        ("fork", {"queue": "nonesuch"}, "Select a valid choice"),
        ("rewind", {"reason": "a\0b"}, "Null characters"),
    ],
)
def test_a_refusal_is_explained_and_changes_nothing(admin_client, action, fields, problem):
    ran(saga, "s")
    assert problem in text(press(admin_client, url("s", action), **fields))
    assert (row("s").status, row("s").was_forked_from, log()) == (Status.ERROR, False, [])


def test_updating_the_preview_changes_nothing(admin_client):
    ran(sale, "s")
    page = press(admin_client, url("s", "rewind"), from_step="book", _preview="")
    assert "Run again from step 1" in text(page)
    assert row("s").status == Status.ERROR


def test_a_rewind_names_the_children_that_it_cancels(admin_client):
    ran(parent, "p", False)
    page = admin_client.get(url("p", "rewind", from_step=1))
    assert "Live descendants, cancelled 1 p-child" in text(page, "dbos-relatives-1")
    confirm(admin_client, page, url("p", "rewind"), from_step=1, repeat_work="on")
    assert (row("p").status, row("p-child").status) == (Status.ENQUEUED, Status.CANCELLED)
    assert log() == [("p", "Rewound to step 1."), ("p-child", "Cancelled by an ancestor's rewind.")]


def test_a_message_is_json_is_sent_once_and_stays_out_of_the_log(admin_client):
    ran(waiter, "w")
    page = admin_client.get(url("w", "send"))
    assert 'name="topic" value="go"' in page.content.decode()
    assert "This is not JSON" in text(confirm(admin_client, page, url("w", "send"), message="hi"))
    for _ in range(2):
        confirm(admin_client, page, url("w", "send"), topic="other", message='"secret"')
    assert row("w").messages.count() == 1
    assert log()[0] == ("w", "Sent a message on the topic “other”.")


def test_a_topic_is_filled_in_only_if_no_other_is_awaited(admin_client):
    ran(waiter, "a"), ran(waiter, "b"), waiter.using(id="queued").start()
    assert b'value="go"' in ask(admin_client, "send", ["a", "b", "queued"]).content
    WorkflowStatus.objects.filter(pk="a").update(suspend_key="stop")
    assert b'name="topic" value' not in ask(admin_client, "send", ["a", "b"]).content


def test_a_delayed_workflow_is_released(admin_client):
    handle = ran(waiter, "w", delay=timedelta(days=1))
    assert "console.waiter · Delayed until " in text(admin_client.get(url("w", "release")))
    assert "1 delayed workflow will start now" in text(ask(admin_client, "resume", ["w"]))
    press(admin_client, url("w", "release"))
    testing.drain()
    assert (handle.status(), log()) == (Status.SUSPENDED, [("w", "Released.")])


def test_a_delete_takes_the_steps_along(admin_client):
    ran(parent, "p"), ran(sale, "s")
    assert press(admin_client, url("s", "delete")).url == LIST
    insist(admin_client, ask(admin_client, "delete_selected", ["p"]), LIST, children="on")
    assert not WorkflowStatus.objects.exists()
    assert not OperationOutput.objects.exists()
    assert list(LogEntry.objects.values_list("action_flag", flat=True)) == [DELETION] * 3


def test_all_that_match_means_those_that_were_shown(admin_client):
    failed = f"{LIST}?status=ERROR"
    sale.start_many([()] * 60)
    ran(waiter, "live")
    page = ask(admin_client, "delete_selected", ["any"], failed, across=True)
    assert "Delete 60 workflows?" in text(page)
    testing.advance(1)
    ran(sale, "later")
    confirm(admin_client, page, failed)
    assert set(WorkflowStatus.objects.values_list("pk", flat=True)) == {"live", "later"}
    assert len(log()) == 60


def test_what_comes_to_match_later_is_left_out(admin_client):
    failed = f"{LIST}?status=ERROR"
    ran(sale, "first"), sale.using(id="second").start()
    page = ask(admin_client, "delete_selected", ["first"], failed, across=True)
    testing.drain()
    page = admin_client.get(confirm(admin_client, page, failed).url)
    assert b"1 more has come to match since you chose" in page.content
    assert WorkflowStatus.objects.get().pk == "second"


def test_a_selection_past_the_limit_is_refused(admin_client, monkeypatch):
    monkeypatch.setattr(WorkflowAdmin, "max_selection", 2)
    ids = [handle.id for handle in sale.start_many([()] * 3)]
    form = {"action": "cancel", "_selected_action": ids, "post": "yes"}
    assert "more than 2 match" in admin_client.post(LIST, form, follow=True).content.decode()
    assert WorkflowStatus.objects.live().count() == 3


def test_a_mistyped_filter_does_not_widen_an_action(admin_client):
    ran(waiter, "w")
    form = {"action": "cancel", "_selected_action": "w", "select_across": 1, "post": "yes"}
    admin_client.post(f"{LIST}?until=yesterday", form)
    assert row("w").status == Status.SUSPENDED


@pytest.mark.django_db(transaction=True)
def test_a_change_and_its_log_entry_commit_together_and_are_retried_together(admin_client):
    def failing_once(code):
        def wrapper(execute, sql, params, many, context):
            if 'INSERT INTO "django_admin_log"' in sql and not failures:
                failures.append(sql)
                execute(f"DO $$ BEGIN RAISE SQLSTATE '{code}'; END $$", None, False, context)
            return execute(sql, params, many, context)

        failures = []
        return connection.execute_wrapper(wrapper)

    sale.using(id="s").start(), sale.using(id="t").start()
    admin_client.raise_request_exception = False
    with failing_once("53100"):  # The disk is full.
        assert act(admin_client, "cancel", ["s"]).status_code == 500
    assert (row("s").status, log()) == (Status.ENQUEUED, [])
    for action in (
        lambda: act(admin_client, "fork", ["s"]),
        lambda: press(admin_client, url("t", "fork")),
    ):
        with failing_once("40P01"):  # A deadlock.
            assert action().status_code == 302
    assert WorkflowStatus.objects.exclude(forked_from=None).count() == len(log()) == 2


def test_a_queue_is_paused_before_any_worker_has_stored_it(admin_client):
    assert "shipping No worker" in text(admin_client.get(QUEUES))
    act(admin_client, "pause", ["shipping"], QUEUES)
    assert dbos.queues.get("shipping").paused
    press(admin_client, url("shipping", "resume", QueueState))
    assert not dbos.queues.get("shipping").paused
    assert log() == [("shipping", "Paused."), ("shipping", "Resumed.")]


def test_only_the_limits_that_are_changed_stop_following_the_code(admin_client):
    limits = url("shipping", "limits", QueueState)
    assert 'name="concurrency" value="10"' in admin_client.get(limits).content.decode()
    assert "such as 100/60" in text(press(admin_client, limits, rate_limit="fast"))
    for rate in ("0/5", "5/0"):
        assert "must be above zero" in text(press(admin_client, limits, rate_limit=rate))
    press(admin_client, limits, concurrency=10, rate_limit="5/1.5")
    queue = dbos.queues.get("shipping")
    assert (queue.rate_limit, queue.overridden) == ((5, 1.5), ("rate_limit",))
    press(admin_client, limits, concurrency="")
    queue = dbos.queues.get("shipping")
    assert (queue.concurrency, queue.rate_limit) == (None, (5, 1.5))
    act(admin_client, "reset", ["shipping"], QUEUES)
    assert dbos.queues.get("shipping").concurrency == 10
    assert log()[0] == ("shipping", "Set rate_limit to 5/1.5.")


def test_queues_keep_the_limits_in_which_they_differ(admin_client):
    dbos.queues.create("a", concurrency=1, worker_concurrency=1)
    dbos.queues.create("b", concurrency=2, worker_concurrency=1)
    form = {"concurrency": "", "worker_concurrency": "", "rate_limit": "5/1"}
    act(admin_client, "limits", ["a", "b"], QUEUES, **form)
    limits = [
        (q.concurrency, q.worker_concurrency, q.rate_limit) for q in map(dbos.queues.get, "ab")
    ]
    assert limits == [(1, None, (5, 1)), (2, None, (5, 1))]


def test_a_schedule_is_paused_triggered_and_backfilled(admin_client):
    name = "daily/1"
    dbos.schedules.create(name, dbos.named("elsewhere"), "0 6 * * *", timezone="UTC")
    page = text(admin_client.get(url(name, model=Schedule)))
    assert f"{testing.now() + timedelta(days=3):%Y-%m-%d} 06:00:00 UTC" in page
    act(admin_client, "pause", [name], SCHEDULES)
    assert dbos.schedules.get(name).paused
    act(admin_client, "resume", [name], SCHEDULES)
    assert press(admin_client, url(name, "trigger", Schedule)).url == url(
        WorkflowStatus.objects.get().pk
    )

    dbos.schedules.backfill(
        name, datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 2, tzinfo=UTC)
    )
    backfill, period = url(name, "backfill", Schedule), {"start": "2024-01-01", "end": "2024-01-04"}
    preview = text(press(admin_client, backfill, _preview="", **period))
    assert "3 ticks in this period, from 2024-01-01 06:00:00 to 2024-01-03 06:00:00." in preview
    assert "Of those, 1 ran before and will not again. In all, 2 runs will start." in preview
    assert "before its end" in text(
        press(admin_client, backfill, start="2024-02-01", end="2024-01-01")
    )
    insist(admin_client, admin_client.get(backfill), backfill, **period)
    assert log()[-1] == (name, "Backfilled 2024-01-01 00:00 to 2024-01-04 00:00 UTC: 2 runs.")
    assert (
        text(admin_client.get(url(name, model=Schedule)), "dbos-workflows").count("Queued on") == 4
    )
