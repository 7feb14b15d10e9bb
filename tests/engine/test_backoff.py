"""When a step is tried again: jitter, and a step that raises ``Retry``."""

import itertools
from datetime import datetime, timedelta

import pytest

import dbos_django as dbos
from dbos_django import testing

pytestmark = pytest.mark.django_db


@dbos.workflow
def try_step():
    return STEP[0]()


STEP = [None]


def gaps_of(raising, expected, **options):
    """Runs a step that always raises, and returns the seconds between its attempts."""
    times, keys = [], set()

    def attempt():
        times.append(testing.now())
        keys.add(dbos.current().idempotency_key)
        raise raising()

    STEP[0] = dbos.step(attempt, **options)
    with pytest.raises(expected):
        testing.run(try_step)
    assert len(keys) == 1
    return [(b - a).total_seconds() for a, b in itertools.pairwise(times)]


def test_jitter_spreads_the_delay_and_never_lengthens_it():
    gaps = gaps_of(OSError, OSError, retries=12, retry_delay=100_000, max_retry_delay=10_000)
    assert all(5_000 <= gap <= 10_030 for gap in gaps)
    assert max(gaps) - min(gaps) > 300


@pytest.mark.parametrize(
    ("after", "seconds"),
    [
        (lambda: 9000, 9000),
        (lambda: timedelta(hours=2), 7200),
        (lambda: testing.now() + timedelta(hours=3), 10_800),
        (lambda: testing.now() - timedelta(hours=3), 0),
        (lambda: -5, 0),
        (lambda: None, 500),
    ],
)
def test_retry_chooses_the_delay_and_uses_the_retries_whatever_retry_on_says(after, seconds):
    options = {"retries": 2, "retry_on": KeyError, "retry_delay": 500, "backoff": 1}
    gaps = gaps_of(lambda: dbos.Retry(after()), dbos.Retry, jitter=seconds != 500, **options)
    assert gaps == pytest.approx([seconds] * 2, abs=30)


@pytest.mark.parametrize("after", ["6", float("nan"), datetime.fromisoformat("2030-01-01")])
def test_a_retry_with_a_bad_delay_fails_the_step(after):
    assert gaps_of(lambda: dbos.Retry(after=after), dbos.InvalidArgument, retries=2) == []


def test_the_last_retry_is_the_error_and_keeps_its_delay_and_cause():
    def limited():
        raise dbos.Retry(after=timedelta(seconds=6)) from ConnectionError("429")

    STEP[0] = dbos.step(limited)
    with pytest.raises(dbos.Retry, match="again after 0:00:06") as caught:
        testing.run(try_step)
    assert caught.value.after == timedelta(seconds=6)
    assert isinstance(caught.value.__cause__, ConnectionError)
