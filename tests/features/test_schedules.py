"""Schedules on the test clock: definition, the run-time calls and the policies."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import translation

import dbos_django as dbos
from dbos_django import schedules, testing
from dbos_django.db import clock
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.features.schedules import declaring
from dbos_django.models import Schedule, WorkflowStatus
from tests.support.common import book, marks, row, step_names

pytestmark = pytest.mark.django_db

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
keyed = dbos.Queue("schedules-keyed", partition_concurrency=1)


@dbos.workflow
def report(tick, *args, **kwargs):
    book("tick", tick.isoformat()[5:16])
    return tick, args, kwargs, translation.get_language()


@dbos.workflow
def slow(tick):
    book("tick", tick.isoformat()[5:16])
    dbos.sleep(2.5 * HOUR)


@dbos.workflow
def no_arguments():
    dbos.recv()


@dbos.workflow
def month_long():
    dbos.sleep(30 * DAY)
    return "done"


def jump(text):
    """Moves the clock as an outage does, with nothing running meanwhile."""
    clock.move_to(DjangoConnection(), int(at(text).timestamp() * 1000))


def at(text):
    return datetime.fromisoformat(f"2099-{text}Z")


@pytest.fixture(autouse=True)
def _a_known_time(db, settings):
    settings.TIME_ZONE = "UTC"
    jump("01-01T00:10")


def test_a_declared_schedule_fires_each_tick_in_order():
    assert dbos.schedule("@hourly")(report) is report
    dbos.schedule("30 1 * * *", name="other")(report)
    testing.advance(3 * HOUR)
    assert marks("tick") == ["01-01T01:00", "01-01T01:30", "01-01T02:00", "01-01T03:00"]
    assert row("sched-other-2099-01-01T01:30:00Z").schedule_name == "other"
    info = schedules.get(report.name)
    assert (info.declared, info.last_run) == (True, at("01-01T03:00"))
    assert info.next_runs[:2] == (at("01-01T04:00"), at("01-01T05:00"))


@pytest.mark.parametrize(
    ("zone", "cron", "since", "expected"),
    [
        ("Europe/Berlin", "30 2 * * *", "03-28", ["03-28T02:30", "03-29T03:00", "03-30T02:30"]),
        ("Europe/Berlin", "30 2 * * *", "10-24", ["10-24T02:30", "10-25T02:30", "10-26T02:30"]),
        ("America/New_York", "30 2 * * *", "03-07", ["03-07T02:30", "03-08T03:00", "03-09T02:30"]),
        ("America/New_York", "30 1 * * *", "10-31", ["10-31T01:30", "11-01T01:30", "11-02T01:30"]),
    ],
)
def test_a_nightly_schedule_fires_once_a_night_over_a_clock_change(zone, cron, since, expected):
    jump(f"{since}T00:00")
    schedules.create("nightly", report, cron, timezone=zone)
    testing.advance(3 * DAY)
    assert marks("tick") == expected


def test_both_passes_of_the_repeated_hour_reach_the_workflow_as_different_moments():
    jump("10-25T00:00")
    schedules.create("s", report, "30 * * * *", timezone=ZoneInfo("Europe/Berlin"))
    testing.advance(2 * HOUR)
    ids = WorkflowStatus.objects.order_by("position").values_list("pk", flat=True)
    assert [dbos.handle(id).result()[0].isoformat()[11:] for id in ids] == [
        "02:30:00+02:00",
        "02:30:00+01:00",
    ]


def test_the_zone_defaults_to_the_projects(settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    assert schedules.create("s", report, "0 12 * * *").next_run == at("01-01T03:00")


@pytest.mark.parametrize(
    ("cron", "options", "named"),
    [
        ("61 * * * *", {}, r"'61 \* \* \* \*' is not valid: bad minute"),
        ("* * *", {}, "wrong number of fields"),
        ("@reboot", {}, "'@reboot'"),
        ("0 0 30 2 *", {}, "bad day-of-month"),
        ("0 0 */20 2 1#5", {}, "no day that exists"),
        (5, {}, "5 is not a cron expression"),
        ("@daily", {"timezone": "Mars/Olympus"}, "no time zone 'Mars/Olympus'"),
        ("@daily", {"timezone": "Europe"}, "no time zone 'Europe'"),
        ("@daily", {"timezone": ""}, "no time zone ''"),
        ("@daily", {"catch_up": "some"}, "catch_up must be"),
        ("@daily", {"overlap": True}, "overlap must be"),
        ("@daily", {"zone": "UTC"}, "no option 'zone'"),
    ],
)
def test_a_mistake_fails_at_definition_and_is_named(cron, options, named):
    with pytest.raises(dbos.InvalidArgument, match=f"'mine' is refused.*{named}"):
        dbos.schedule(cron, name="mine", **options)(report)
    with pytest.raises(dbos.InvalidArgument, match=f"'mine' is refused.*{named}"):
        schedules.create("mine", report, cron, **options)
    assert schedules.list() == []


def test_a_misplaced_decorator_says_where_it_goes():
    with pytest.raises(dbos.InvalidArgument, match="needs a cron expression"):
        dbos.schedule(report)
    with pytest.raises(dbos.InvalidArgument, match=r"above @dbos\.workflow"):
        dbos.schedule("@daily")(lambda tick: None)
    with pytest.raises(dbos.BadSignature, match="tick as the first argument"):
        dbos.schedule("@daily")(no_arguments)
    dbos.schedule("@daily")(report)
    with pytest.raises(dbos.InvalidArgument, match="declared twice"):
        dbos.schedule("@hourly")(report)


def test_a_schedule_whose_ticks_could_not_start_is_refused():
    with pytest.raises(dbos.UnknownQueue):
        schedules.create("s", report, "@daily", queue="nowhere")
    with pytest.raises(dbos.InvalidArgument, match="need a key"):
        schedules.create("s", report, "@daily", queue=keyed)
    with pytest.raises(dbos.BadSignature):
        schedules.create("s", slow, "@daily", args=(1,))
    with pytest.raises(dbos.SerializationError):
        schedules.create("s", report, "@daily", args=(object(),))
    with pytest.raises(dbos.InvalidArgument, match="args must be a tuple"):
        schedules.create("s", report, "@daily", args="abc")
    with pytest.raises(dbos.InvalidArgument, match="cannot share one id"):
        schedules.create("s", report.using(id="x"), "@daily")
    with pytest.raises(dbos.InvalidArgument, match="limit is 200"):
        schedules.create("s" * 201, report, "@daily")
    assert schedules.list() == []


def test_arguments_options_and_context_reach_each_run():
    target = report.using(queue=keyed, partition="acme", priority=3, attributes={"a": 1}, timeout=9)
    with translation.override("de"):
        schedules.create("s", target, "@hourly", (Decimal("1.5"),), {"to": "x"})
    testing.advance(HOUR)
    run = WorkflowStatus.objects.get()
    assert dbos.handle(run.pk).result() == (at("01-01T01:00"), (Decimal("1.5"),), {"to": "x"}, "de")
    assert (run.queue_name, run.queue_partition_key, run.priority) == (keyed.name, "acme", 3)
    assert (run.attributes, run.workflow_timeout_ms) == ({"a": 1}, 9000)


@pytest.mark.parametrize(
    ("catch_up", "expected"), [("latest", ["03"]), ("all", ["01", "02", "03"]), ("none", [])]
)
def test_catching_up_after_an_outage(catch_up, expected):
    schedules.create("s", report, "@hourly", catch_up=catch_up)
    jump("01-01T03:30")
    testing.advance(HOUR)
    assert marks("tick") == [f"01-01T{hour}:00" for hour in [*expected, "04"]]


def test_a_catch_up_longer_than_one_batch_leaves_out_nothing():
    schedules.create("s", report, "* * * * *", catch_up="all")
    jump("01-01T02:10")
    testing.drain()
    assert len(marks("tick")) == len(set(marks("tick"))) == 120


@pytest.mark.parametrize(("overlap", "hours"), [("allow", [1, 2, 3, 4, 5]), ("skip", [1, 4])])
def test_overlap(overlap, hours):
    schedules.create("s", slow, "@hourly", overlap=overlap)
    testing.advance(5 * HOUR)
    assert marks("tick") == [f"01-01T0{hour}:00" for hour in hours]


def test_a_tick_is_skipped_for_a_live_run_of_the_schedules_former_workflow():
    schedules.create("s", slow, "@hourly", overlap="skip")
    testing.advance(HOUR)
    schedules.update("s", workflow=report)
    testing.advance(3 * HOUR)
    assert marks("tick") == ["01-01T01:00", "01-01T04:00"]


def test_a_pause_drops_its_ticks():
    dbos.schedule("@hourly", name="s", catch_up="all")(report)
    paused = schedules.pause("s")
    assert (paused.paused, paused.next_run) == (True, None)
    testing.advance(2 * HOUR)
    assert schedules.resume("s").next_run == at("01-01T03:00")
    jump("01-01T03:30")
    schedules.resume("s")  # It is not paused, so it still owes its tick.
    testing.drain()
    assert marks("tick") == ["01-01T03:00"]


def test_create_update_apply_and_delete():
    schedules.create("s", report, "@hourly", (1,), catch_up="all", queue="default")
    with pytest.raises(dbos.InvalidArgument, match="exists"):
        schedules.create("s", report, "@daily")
    jump("01-01T01:30")
    info = schedules.update("s", args=(2,))
    assert (info.args, info.catch_up, info.queue) == ((2,), "all", "default")
    assert info.next_run == at("01-01T01:00")
    assert schedules.update("s", cron="45 * * * *").next_run == at("01-01T01:45")
    schedules.pause("s")
    info = schedules.apply("s", slow, "@daily")
    assert (info.workflow, info.args, info.catch_up, info.paused) == (slow.name, (), "latest", True)
    assert schedules.apply("new", report.name, "@daily").next_run == at("01-02T00:00")
    assert [each.name for each in schedules.list()] == ["new", "s"]
    assert (schedules.delete("new"), schedules.delete("new")) == (True, False)
    testing.advance(2 * DAY)
    assert marks("tick") == []


def test_an_unknown_name_gets_a_suggestion():
    schedules.create("nightly", report, "@daily")
    for call in (schedules.get, schedules.pause, schedules.update, schedules.trigger):
        with pytest.raises(dbos.UnknownSchedule, match="Did you mean 'nightly'"):
            call("nightyl")


def test_only_the_code_changes_a_declared_schedule():
    dbos.schedule("@hourly", name="s")(report)
    assert [info.next_run for info in schedules.list()] == [at("01-01T01:00")]
    for call in (
        lambda: schedules.update("s", overlap="skip"),
        lambda: schedules.apply("s", report, "@daily"),
        lambda: schedules.create("s", report, "@daily"),
        lambda: schedules.delete("s"),
    ):
        with pytest.raises(dbos.InvalidArgument, match="declared in the code"):
            call()


@pytest.mark.parametrize(("back_at", "expected"), [("01:05", ["01-01T01:00"]), ("03:30", [])])
def test_a_schedule_that_returns_to_the_code_catches_up_only_on_a_short_gap(back_at, expected):
    dbos.schedule("@hourly", name="s", catch_up="all")(report)
    testing.advance(timedelta(minutes=48))
    declaring.declared.clear()
    testing.advance(0)
    assert schedules.get("s").removed
    jump(f"01-01T{back_at}")
    dbos.schedule("@hourly", name="s", catch_up="all")(report)
    testing.advance(0)
    assert (marks("tick"), schedules.get("s").removed) == (expected, False)


def test_trigger_runs_now_even_when_paused_and_respects_overlap():
    schedules.create("s", slow, "@daily", overlap="skip")
    schedules.pause("s")
    first, second = schedules.trigger("s"), schedules.trigger("s")
    assert (first.created, second.created, second.id) == (True, False, first.id)
    testing.advance(3 * HOUR)
    assert marks("tick") == ["01-01T00:10"]
    assert schedules.trigger("s").created


def test_backfill_repeats_no_tick_and_fires_none_early():
    schedules.create("s", report, "@hourly")
    jump("01-01T03:30")
    testing.drain()
    assert len(schedules.backfill("s", at("01-01T01:00"), at("01-01T02:00"))) == 1
    handles = schedules.backfill("s", at("01-01T00:00"), at("01-02T00:00"))
    assert [handle.created for handle in handles] == [True, False, True, False]
    testing.drain()
    assert sorted(marks("tick")) == [f"01-01T0{hour}:00" for hour in range(4)]


def test_a_backfill_that_is_too_long_or_backwards_is_refused():
    schedules.create("s", report, "* * * * * *")
    with pytest.raises(dbos.InvalidArgument, match="more than 10,000 ticks"):
        schedules.backfill("s", datetime(2000, 1, 1, tzinfo=UTC), at("01-01T00:00"))
    with pytest.raises(dbos.InvalidArgument, match="before its end"):
        schedules.backfill("s", at("01-02T00:00"), at("01-01T00:00"))
    assert not WorkflowStatus.objects.exists()


def test_a_tick_that_cannot_start_is_kept_and_holds_up_no_other(caplog):
    dbos.schedule("@hourly", name="broken", queue="later")(report)
    schedules.create("sound", report, "@hourly")
    testing.advance(timedelta(minutes=51))
    assert marks("tick") == ["01-01T01:00"]
    assert "no queue 'later'" in schedules.get("broken").problem
    assert caplog.text.count("cannot start its workflow") == 1
    dbos.queues.create("later")
    testing.advance(11)
    assert (marks("tick"), schedules.get("broken").problem) == (["01-01T01:00"] * 2, None)


def test_calls_join_the_callers_transaction():
    with transaction.atomic():
        schedules.create("s", report, "@hourly")
        schedules.trigger("s")
        transaction.set_rollback(True)
    assert not Schedule.objects.exists()
    assert not WorkflowStatus.objects.exists()


@dbos.workflow
def subscriber():
    info = schedules.create("s", report, "@yearly", (1,))
    handle = schedules.trigger("s")
    dbos.sleep(DAY)
    return info.args, handle.result()[1], schedules.delete("s")


def test_calls_from_a_body_are_steps():
    assert testing.run(subscriber) == ((1,), (1,), True)
    assert len(marks("tick")) == 1
    steps = step_names(dbos.handle(WorkflowStatus.objects.get(name=subscriber.name).pk))
    assert steps.count("DBOS.manageSchedules") == 3


def test_the_async_twins():
    async def use():
        await schedules.acreate("s", report, "@hourly")
        await schedules.aapply("s", report, "@daily")
        await schedules.aupdate("s", overlap="skip")
        await schedules.apause("s")
        await schedules.aresume("s")
        await schedules.atrigger("s")
        await schedules.abackfill("s", at("01-01T00:00"), at("01-01T00:01"))
        assert await schedules.alist() == [await schedules.aget("s")]
        return await schedules.adelete("s")

    assert async_to_sync(use)()
    assert WorkflowStatus.objects.filter(schedule_name="s").count() == 2


def test_each_app_sees_and_fires_only_its_own(settings):
    settings.DBOS = {"APP_NAME": "billing"}
    schedules.create("s", report, "@hourly")
    settings.DBOS = {"APP_NAME": "shop"}
    testing.advance(HOUR)
    assert (schedules.list(), schedules.delete("s"), marks("tick")) == ([], False, [])
    with pytest.raises(dbos.InvalidArgument, match="another DBOS"):
        schedules.apply("s", report, "@daily")


def test_run_skips_time_without_firing_schedules():
    schedules.create("s", report, "* * * * *", catch_up="all")
    assert testing.run(month_long) == "done"
    testing.drain()
    assert marks("tick") == []
    testing.advance(60)
    assert marks("tick") == ["01-31T00:11"]


def test_run_still_fails_for_a_workflow_that_can_never_finish():
    schedules.create("s", report, "* * * * *")
    with pytest.raises(AssertionError, match=r"(?s)can never finish.*use advance\(\)"):
        testing.run(no_arguments)
