"""A page is true, agrees with ``why()``, or says what it leaves out."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.admin import chart, filters
from dbos_django.arguments import epoch_ms
from dbos_django.formatting import DAY, HOUR, MINUTE
from dbos_django.inspection import clock
from dbos_django.models import QueueState, RateUse, Schedule, Worker, WorkflowStatus
from tests.support.admin import (
    LIST,
    OVERVIEW,
    Refused,
    link,
    listed,
    press,
    ran,
    sale,
    staff,
    text,
    url,
    waiter,
)
from tests.support.common import mark, marks
from tests.support.lifecycle import plant

pytestmark = pytest.mark.django_db

QUEUES, WORKERS = "/admin/dbos_django/queuestate/", "/admin/dbos_django/worker/"


def add_worker(**fields):
    defaults = {"workflow_names": ["console.waiter"], "concurrency": 32, "lease_ms": HOUR}
    return Worker.objects.create(id="one", host="box", pid=7, **defaults | fields)


@pytest.mark.parametrize(
    ("worker", "limits", "words", "badge"),
    [
        ({"application_version": "v2"}, {}, "has the application version 'v1'", "Stuck"),
        ({"application_name": "theirs"}, {}, "has the application name 'ours'", "Stuck"),
        ({}, {"rate_limit": (1, 60)}, "is at its rate limit of 1 start in 60 s", "At its limit"),
        ({}, {"partition_concurrency": 1}, "'held' must first leave", "At its limit"),
    ],
)
def test_every_page_gives_the_answer_of_why(admin_client, settings, worker, limits, words, badge):
    settings.DBOS = {"APP_NAME": "ours"}
    dbos.queues.create("q", **limits)
    add_worker(**worker)
    RateUse.objects.create(queue_name="q", partition_key="", starts=1, expires_at=clock.now() + DAY)
    place = {"queue_name": "q", "queue_partition_key": "k"}
    plant(["held"], status="SUSPENDED", started_at_epoch_ms=1, **place)
    handle = waiter.using(id="w", queue="q", partition="k").start()
    WorkflowStatus.objects.update(application_version="v1")
    assert words in (why := handle.why())
    for page in (OVERVIEW, LIST, QUEUES, url("q", model=QueueState), url("w"), url("w", "cancel")):
        assert why in text(admin_client.get(page)), page
    assert f"q {badge}" in text(admin_client.get(OVERVIEW), "dbos-queues")


def test_a_queue_that_runs_only_some_of_its_workflows_is_not_just_busy(admin_client):
    add_worker()
    plant(["running"], status="PENDING", queue_name="mail", executor_id="dead")
    sale.using(queue="mail").start()
    assert "mail Partly stuck" in text(admin_client.get(QUEUES))
    assert "Its worker dead has gone silent" in text(admin_client.get(LIST))


def test_a_worker_of_another_application_does_not_count(admin_client, settings):
    settings.DBOS = {"APP_NAME": "ours"}
    add_worker(application_name="theirs", running=80)
    alerts = text(admin_client.get(OVERVIEW), "dbos-alerts")
    assert "APP_NAME is ours, and the workers that are running have another: theirs" in alerts
    assert "Another application 80 workflows" in text(admin_client.get(WORKERS))


def test_a_timer_that_nobody_fires_is_not_just_asleep():
    plant(["w"], status="DELAYED", delay_until_epoch_ms=clock.now() - MINUTE)
    assert dbos.handle("w").why().endswith("That time has passed, but no worker is running.")


def test_the_overview_names_a_failing_schedule(admin_client):
    for name in ("failing", "overdue", "well"):
        dbos.schedules.create(name, dbos.named("elsewhere"), "0 6 * * *")
    Schedule.objects.filter(name="failing").update(problem="There is no queue 'gone'.")
    Schedule.objects.filter(name="overdue").update(next_tick_at=1)
    alerts = text(admin_client.get(OVERVIEW), "dbos-alerts")
    assert "The schedule failing is starting nothing. There is no queue 'gone'." in alerts
    assert ("schedule overdue" in alerts, "well" in alerts) == (True, False)
    alerts = text(staff("view_workflowstatus").get(OVERVIEW), "dbos-alerts")
    assert "2 schedules that are not named here are failing or overdue" in alerts


@dbos.step(name="truth.refund")
def refund():
    if not marks("refunds work"):
        raise Refused


@dbos.workflow(name="truth.buying")
def purchase():
    dbos.compensate(refund)
    raise Refused


def test_a_failed_compensation_is_on_the_overview_until_it_is_retried(admin_client):
    handle = ran(purchase, "p")
    testing.advance(timedelta(days=2))
    page = admin_client.get(OVERVIEW)
    assert "Undo failed for 1 workflow" in text(page, "dbos-undo-failed")
    assert listed(admin_client, link(page, "1 workflow<")) == ["p-undo"]
    assert "Undo failed" in handle.why()
    assert "Failed undo failed" in text(admin_client.get(LIST))
    mark("refunds work"), dbos.retry("p-undo")
    assert "Failed undoing" in text(admin_client.get(LIST))
    testing.drain()
    assert "Failed undone" in text(admin_client.get(LIST))
    assert "Undo failed" not in text(admin_client.get(OVERVIEW)) + handle.why()


@pytest.mark.parametrize("key", chart.PERIODS)
def test_a_period_is_covered_to_its_very_beginning(admin_client, key):
    beginning = clock.now() - chart.PERIODS[key].length_ms
    plant(["in"], status="ERROR", completed_at=beginning + 20_000)
    plant(["out"], status="ERROR", completed_at=beginning - 1)
    page = admin_client.get(OVERVIEW, {"period": key})
    assert text(page, "dbos-tiles").startswith("1 Failed")
    assert "0 succeeded 1 failed or crashed" in text(page, "dbos-chart")
    assert listed(admin_client, link(page, "List all")) == ["in"]


@pytest.mark.parametrize(
    ("now", "endings", "labels"),
    [
        ((2026, 4, 5, 12), [(2026, 3, 20, 22, 30), (2026, 3, 30, 22, 30)], ["20 Mar", "31 Mar"]),
        ((2026, 11, 5, 12), [(2026, 10, 20, 22, 30), (2026, 10, 25, 22, 30)], ["21 Oct", "25 Oct"]),
    ],
)
def test_bars_keep_to_local_days_across_a_clock_change(settings, now, endings, labels):
    def at(fields):
        return epoch_ms(datetime(*fields, tzinfo=UTC), "time")

    settings.TIME_ZONE = "Europe/Berlin"
    for ending in endings:
        WorkflowStatus.objects.create(pk=uuid4(), status="ERROR", completed_at=at(ending))
    drawn = chart.Chart(WorkflowStatus.objects.all(), chart.PERIODS["30d"], at(now))
    assert [column.label for column in drawn.columns if column.failed] == labels
    assert len({column.label for column in drawn.columns}) == len(drawn.columns) == 31


def test_what_a_page_leaves_out_is_counted(admin_client, monkeypatch):
    add_worker()
    for n in range(23):
        plant([f"f{n}"], status="ERROR", completed_at=clock.now(), error_type=f"Error{n}")
        plant([f"q{n}"], queue_name=f"queue{n}")
        plant([f"r{n}"], status="PENDING", executor_id="one", queue_name="mail")
        plant([f"b{n}"], status="SUSPENDED", reason="blocked")
        dbos.queues.create(f"queue{n}")
    page = text(admin_client.get(OVERVIEW))
    assert "3 smaller groups are not shown" in page
    assert f"{len(dbos.queues.list()) - 20} less busy queues are not shown" in page
    assert "held back on 18 more queues" in page
    assert "There are more. The counts at the top" in page
    for address in (url("one", model=Worker), url("mail", model=QueueState)):
        assert "There are more than are shown here" in text(admin_client.get(address))
    monkeypatch.setattr(filters, "_QUEUES_OFFERED", 5)
    assert "the Queues page has more" in text(admin_client.get(LIST))


def test_a_page_past_the_end_claims_no_count(admin_client):
    ran(sale, "s")
    page = admin_client.get(LIST, {"p": 999, "status": "ERROR"})
    assert "The list ends before page 999." in text(page)
    assert "49,900" not in text(page)
    assert listed(admin_client, LIST + link(page, "Go to the first page")) == ["s"]


def test_a_queues_head_is_in_the_order_of_claiming(admin_client):
    for n in range(12):
        waiter.using(id=f"w{n}", queue="mail", priority=20 - n).start()
    page = admin_client.get(url("mail", model=QueueState))
    assert [row.pk for row in page.context["workflows"]] == [f"w{n}" for n in range(11, 1, -1)]


def test_the_reason_for_a_delete_can_be_read(admin_client, monkeypatch):
    ran(sale, "gone")
    press(admin_client, url("gone", "delete"), reason="A duplicate.")
    viewer = staff("view_workflowstatus")
    deleted = link(viewer.get(LIST), "Deleted workflows")
    assert "gone Deleted. Reason: A duplicate. admin" in text(viewer.get(deleted, {"q": "go"}))
    assert "admin deleted “gone”" in text(viewer.get(LIST, {"q": "gone"}))
    assert b"Reason: A duplicate." in viewer.get(url("gone"), follow=True).content
    assert staff("view_worker").get(deleted).status_code == 403

    def narrowed(self, request):
        return WorkflowStatus.objects.filter(name="mine")

    monkeypatch.setattr("dbos_django.admin.WorkflowAdmin.get_queryset", narrowed)
    assert ["duplicate" in text(c.get(deleted)) for c in (viewer, admin_client)] == [False, True]
