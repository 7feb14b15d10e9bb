"""Dates and durations on the command line."""

from datetime import datetime, timedelta

import pytest

import dbos_django as dbos
from dbos_django.management.workflows import parse_time


@pytest.fixture(autouse=True)
def in_berlin(settings, monkeypatch):
    settings.TIME_ZONE = "Europe/Berlin"
    monkeypatch.setattr(parse_time, "now", lambda: datetime.fromisoformat("2026-03-13T23:30Z"))


@pytest.mark.parametrize(
    ("meant", "spellings"),
    {
        "2026-03-14T00:00+01:00": [
            *("2026-03-14", " 2026/3/14 ", "2026.03.14", "20260314", "14/03/2026", "3/14/2026"),
            *(
                "14.3.2026",
                "14 Mar 2026",
                "14-MAR-2026",
                "March 14th, 2026",
                "2026-Mar-14",
                "Today",
            ),
        ],
        "2026-03-14T15:05+01:00": [
            *("2026-03-14T15:05", "2026-03-14 15:05:00 CET", "2026-03-14t14:05:00.000z"),
            *("2026-03-14 14:05 UTC", "2026-03-14T09:05-05:00", "2026-03-14 15:05:00+01"),
            *("14 march 2026, 3:05 PM", "Mar 14 2026 at 3:05pm", "today 15:05", "15:05"),
            *("Sat Mar 14 15:05:00 CET 2026", "Sat, 14 Mar 2026 14:05:00 GMT"),
            *("March 14, 2026, 3:05 p.m.", "Saturday 14 March 2026 15:05"),
        ],
        "2026-09-01T00:00+02:00": ["1 Sept 2026", "Sep. 1st 2026", "2026-9-1 12am"],
        "2026-08-02T00:00+02:00": ["2nd August 2026"],
        "2026-05-05T00:00+02:00": ["5/5/2026"],
        "2026-10-25T02:30+01:00": ["2026-10-25 02:30 CET"],
        "2026-03-13T22:00Z": ["90min", "1.5 Hours ago", "1h30m", "1 hour, 30 min", "5400s"],
        "2026-03-13T00:00+01:00": ["yesterday"],
    }.items(),
)
def test_spellings_of_a_moment(meant, spellings):
    for text in spellings:
        assert (
            parse_time.past(text, "--since").timestamp()
            == datetime.fromisoformat(meant).timestamp()
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("03/04/2026", "could be 2026-03-04 or 2026-04-03"),
        ("14/03/26", "four digits"),
        ("14 Mar 26", "four digits"),
        ("Mar 14", "four digits"),
        ("2026-10-25 02:30", "change of the clocks"),
        ("2026-03-29 02:30", "change of the clocks"),
        ("2026-03-14 12:00 IST", "Give an offset"),
        ("6M", "minutes or months"),
        ("9999999999 days", "1,000 years"),
        *(
            (text, "not a date or duration")
            for text in [
                *("", "30", "2026", "2026-03", "2026-02-30", "2026-14-03", "13/13/2026", "-2h"),
                *("2026-03-14 25:00", "2026-03-14 13pm", "2 fortnights", "soon", "1 ju 2026"),
                *("1" * 5000, "2026-03-14T10:00+99:00", "0001-01-01"),
            ]
        ),
    ],
    ids=lambda text: text[:24],
)
def test_what_is_unclear_is_refused(text, message):
    with pytest.raises(dbos.InvalidArgument, match=message):
        parse_time.past(text, "--since")


def test_a_future_is_a_duration_or_a_date():
    assert (
        parse_time.future("90", "--delay")
        == parse_time.future("in 1.5 min", "--delay")
        == timedelta(0, 90)
    )
    assert parse_time.future("Tomorrow 9am", "--delay").isoformat() == "2026-03-15T09:00:00+01:00"
