"""Single times, periods and overrides, and what a worker of the first release does to them."""

from datetime import UTC, datetime, timedelta

import pytest

import dbos_django as dbos
from dbos_django import schedules, testing
from dbos_django.features.schedules import declaring
from dbos_django.models import Schedule
from tests.features.test_schedules import DAY, HOUR, _a_known_time, at, jump, report  # noqa: F401
from tests.support.commands import run
from tests.support.common import marks

pytestmark = pytest.mark.django_db


def test_a_single_time_fires_once_even_if_it_was_missed():
    info = schedules.create("once", report, at=at("01-01T02:00"), timezone="Asia/Tokyo")
    assert (info.at, info.every, info.next_runs) == (at("01-01T02:00"), None, (info.at,))
    jump("01-03T00:00")
    testing.advance(DAY)
    # Neither the same definition again nor new arguments bring it back.
    schedules.apply("once", report, at=info.at, timezone="Asia/Tokyo")
    assert schedules.update("once", args=(1,)).next_run is None
    schedules.update("once", at=at("01-04T01:00"))
    testing.advance(DAY)
    assert marks("tick") == ["01-01T11:00", "01-04T10:00"]


def test_a_period_includes_its_start_and_not_its_end():
    schedules.create("cron", report, "@hourly", start=at("01-01T02:00"), end=at("01-01T04:00"))
    info = schedules.create(
        "every", report, every=1.5 * HOUR, start=at("01-01T05:07"), end=at("01-01T08:00")
    )
    assert (info.cron, info.every, info.end) == ("@every 5400s", 1.5 * HOUR, at("01-01T08:00"))
    testing.advance(DAY)
    assert marks("tick") == ["01-01T02:00", "01-01T03:00", "01-01T05:07", "01-01T06:37"]
    assert len(schedules.backfill("cron", at("01-01T00:00"), at("01-02T00:00"))) == 2
    info = schedules.update("cron", end=None)
    assert (info.start, info.next_run) == (at("01-01T02:00"), at("01-02T01:00"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"at": at("01-01T00:09")}, "2099-01-01 00:09:00.00:00 has passed"),
        ({"at": datetime(2099, 2, 1)}, "at has no time zone"),  # noqa: DTZ001
        ({"at": "tomorrow"}, "at must be a datetime"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "between the years"),
        ({"at": at("02-01T00:00"), "every": 5}, "either a cron expression"),
        ({"at": at("02-01T00:00"), "end": at("01-09T00:00")}, "outside its start and end"),
        ({"every": 5, "start": at("02-01T00:00"), "end": at("01-09T00:00")}, "after its start"),
        ({"cron": "@daily", "end": at("01-01T12:00")}, "no tick between now and its end"),
        ({"cron": "@at 2099-13-01T00:00:00Z"}, "not a valid time"),
    ],
)
def test_a_timing_that_cannot_fire_is_refused(options, cause):
    with pytest.raises(dbos.InvalidArgument, match=cause):
        schedules.create("bad", report, **options)
    assert not Schedule.objects.exists()


def test_a_declared_time_that_has_passed_does_not_break_the_import():
    dbos.schedule(at=datetime(2020, 1, 1, tzinfo=UTC), name="launch")(report)
    testing.advance(DAY)
    assert (marks("tick"), schedules.get("launch").next_run) == ([], None)


def test_a_new_timing_neither_repeats_a_tick_nor_catches_up():
    schedules.create("s", report, "@hourly", catch_up="all")
    testing.advance(timedelta(minutes=50))
    schedules.update("s", cron="*/30 * * * *")
    jump("01-01T05:05")
    schedules.update("s", every=timedelta(minutes=20))
    testing.advance(timedelta(minutes=20))
    assert marks("tick") == ["01-01T01:00", "01-01T05:20"]


def test_the_command_lists_each_timing():
    assert run("schedules").out == "There are no schedules.\n"
    schedules.create("s", report, every=HOUR, end=at("01-02T00:00"), args=("SECRET",))
    line = " ".join(run("schedules").out.splitlines()[1].split())
    assert line.endswith("@every 3600s UTC 2099-01-01 01:00:00 UTC until 2099-01-02 00:00:00 UTC")
    listed = run("schedules --json")
    assert (listed.data[0]["end"], "SECRET" in listed.out) == ("2099-01-02T00:00:00Z", False)


def deploy(cron, **options):
    """Replaces the code, and the worker that ran it."""
    Schedule.objects.update(declared_by=[])
    declaring.declared.pop("s", None)
    dbos.schedule(cron, name="s", **options)(report)
    testing.advance(1)
    return schedules.get("s")


def test_an_override_outlasts_deploys_and_the_rest_follows_the_code():
    deploy("0 3 * * *")
    assert schedules.update("s", cron="0 5 * * *", timezone="UTC").overridden
    assert deploy("0 3 * * *").next_run == at("01-01T05:00")
    info = deploy("0 4 * * *", timezone="Asia/Tokyo")
    assert (info.cron, info.next_run, info.declared) == ("0 5 * * *", at("01-01T20:00"), True)
    testing.advance(DAY)
    info = schedules.reset("s")
    assert (info.overridden, info.next_run) == (False, at("01-02T19:00"))
    assert marks("tick") == ["01-02T05:00"]
    schedules.create("made", report, "@daily")
    with pytest.raises(dbos.InvalidArgument, match="not declared"):
        schedules.reset("made")


def test_a_worker_of_the_first_release_neither_drops_an_override_nor_delays_a_tick():
    deploy("0 3 * * *")
    schedules.update("s", every=HOUR)
    # These are its writes when it starts, and when it meets a tick that it cannot read.
    Schedule.objects.update(cron="0 3 * * *", next_tick_at=1)
    problem = "InvalidArgument: The cron expression '@every 3600s' is not valid"
    Schedule.objects.update(problem=problem, retry_at=2**50)
    testing.advance(HOUR)
    assert (marks("tick"), schedules.get("s").problem) == (["01-01T01:00"], None)
    assert schedules.reset("s").cron == "0 3 * * *"
