"""Which moments an expression names, over both clock changes."""

import random
from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise, takewhile

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.cron import Cron


def ms(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


def between(cron, first, last):
    return list(takewhile(lambda tick: tick <= last, cron.after(first)))


def local_ticks(expression, zone, after, count):
    cron = Cron(expression, zone)
    return [cron.local(tick).isoformat()[5:] for tick in islice(cron.after(ms(after)), count)]


@pytest.mark.parametrize("seconds", ["", "0 "])
@pytest.mark.parametrize(
    ("expression", "zone", "after", "expected"),
    [
        # A time that the clock skips fires as the gap ends, and one that it repeats fires once.
        ("30 2 * * *", "Europe/Berlin", "2027-03-27T00:00Z",
         ["03-27T02:30:00+01:00", "03-28T03:00:00+02:00", "03-29T02:30:00+02:00"]),
        ("30 2 * * *", "Europe/Berlin", "2027-10-30T12:00Z",
         ["10-31T02:30:00+02:00", "11-01T02:30:00+01:00"]),
        ("30 2 * * *", "America/New_York", "2027-03-13T12:00Z",
         ["03-14T03:00:00-04:00", "03-15T02:30:00-04:00"]),
        ("30 1 * * *", "America/New_York", "2027-11-06T12:00Z",
         ["11-07T01:30:00-04:00", "11-08T01:30:00-05:00"]),
        # Asked during the second pass of the repeated hour.
        ("30 2 * * *", "Europe/Berlin", "2027-10-31T01:10Z", ["11-01T02:30:00+01:00"]),
        ("30 1 * * *", "America/New_York", "2027-11-07T06:10Z", ["11-08T01:30:00-05:00"]),
        # A wildcard hour keeps its rhythm in real time.
        ("30 * * * *", "Europe/Berlin", "2027-10-31T00:00Z",
         ["10-31T02:30:00+02:00", "10-31T02:30:00+01:00", "10-31T03:30:00+01:00"]),
        ("30 * * * *", "America/New_York", "2027-03-14T06:00Z",
         ["03-14T01:30:00-05:00", "03-14T03:30:00-04:00"]),
        # Here the clock skips midnight itself.
        ("0 0 * * *", "America/Santiago", "2027-09-04T12:00Z",
         ["09-05T01:00:00-03:00", "09-06T00:00:00-03:00"]),
    ],
)  # fmt: skip
def test_clock_changes(seconds, expression, zone, after, expected):
    assert local_ticks(seconds + expression, zone, after, len(expected)) == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("@yearly", "01-01T00:00:00"),
        ("@annually", "01-01T00:00:00"),
        ("@monthly", "06-01T00:00:00"),
        ("@weekly", "05-16T00:00:00"),
        ("@daily", "05-13T00:00:00"),
        ("@midnight", "05-13T00:00:00"),
        ("@HOURLY", "05-12T11:00:00"),
        ("*/20 * * * * *", "05-12T10:15:40"),
        ("0 9 L * *", "05-31T09:00:00"),
    ],
)
def test_forms_of_expression(expression, expected):
    assert local_ticks(expression, "UTC", "2027-05-12T10:15:20Z", 1) == [f"{expected}+00:00"]


@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("Europe/Berlin", "2027-03-28T01:00Z"),
        ("Europe/Berlin", "2027-10-31T01:00Z"),
        ("America/New_York", "2027-03-14T07:00Z"),
        ("America/New_York", "2027-11-07T06:00Z"),
    ],
)
@pytest.mark.parametrize(
    "expression",
    ["0,30 1-3 * * *", "*/20 * * * *", "*/15 1,2 * * *", "10,50 30 1,2 * * *", "@hourly"],
)
def test_the_ticks_are_the_same_wherever_the_search_begins(zone, change, expression):
    cron, day = Cron(expression, zone), 86_400_000
    first, last = ms(change) - 2 * day, ms(change) + 2 * day
    ticks = between(cron, first, last)
    assert all(a < b for a, b in pairwise(ticks))
    chance = random.Random(4)
    near = [ms(change) + chance.randrange(-7_200_000, 7_200_000) for _ in range(30)]
    for moment in [*near, *(tick for tick in ticks if abs(tick - ms(change)) < 7_200_000)]:
        assert between(cron, moment, last) == [tick for tick in ticks if tick > moment]
        assert cron.latest(ticks[0], moment) == max(tick for tick in ticks if tick <= moment)


def test_the_latest_of_years_of_ticks_is_found_without_visiting_them():
    now = datetime(2030, 1, 1, 12, 0, 7, tzinfo=UTC)
    latest = Cron("*/5 * * * * *", "UTC").latest(0, ms(now.isoformat()))
    assert latest == ms((now - timedelta(seconds=2)).isoformat())


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("0 9 * * SAT-SUN", "0 9 * * 6,0"),
        ("0 9 * * monday", "0 9 * * 1"),
        ("0 9 * * Friday-Tues,thurs", "0 9 * * 0,1,2,4,5,6"),
        ("0 9 * * 7-2", "0 9 * * 0-2"),
        ("0 9 * * tuesday#2", "0 9 * * 2#2"),
        ("0 0 1 november-FEB,sept *", "0 0 1 1,2,9,11,12 *"),
        ("0 0 22-4/2 * * *", "0 0,2,4,22 * * *"),
    ],
)
def test_an_expression_is_read_as_people_mean_it(written, meant):
    assert list(islice(Cron(written, "UTC").after(0), 30)) == list(
        islice(Cron(meant, "UTC").after(0), 30)
    )


@dbos.workflow
def ticked(tick):
    return tick


@pytest.mark.parametrize(
    ("cron", "options", "message"),
    [
        ("*/90 * * * *", {}, r"every=timedelta\(minutes=90\)"),
        ("0 0-23/36 * * *", {}, r"every=timedelta\(hours=36\)"),
        ("0 0 */45 * *", {}, r"every=timedelta\(days=45\)"),
        ("0 9 * * monkey", {}, "day-of-week"),
        ("0 30-2 * * *", {}, "bad hour"),
        ("@daily", {"every": 60}, "either"),
        (None, {}, "either"),
        (None, {"every": 0.5}, "whole number of seconds"),
    ],
)
def test_a_schedule_that_would_not_fire_as_written_is_refused(cron, options, message):
    with pytest.raises(dbos.InvalidArgument, match=message):
        dbos.schedule(cron, **options)(ticked)


@pytest.mark.django_db
def test_an_interval_keeps_its_length():
    dbos.schedule(every=timedelta(minutes=90), name="declared")(ticked)
    dbos.schedules.create("hourly", ticked, "*/60 * * * *")
    runs = dbos.schedules.update("hourly", every=5400, timezone="Europe/Berlin").next_runs
    assert {b.timestamp() - a.timestamp() for a, b in pairwise(runs)} == {5400}
    testing.advance(timedelta(hours=6))
    ticks = [dbos.handle(info.id).result() for info in dbos.list_workflows(schedule="declared")]
    assert [b - a for a, b in pairwise(ticks)] == [timedelta(minutes=90)] * 3
