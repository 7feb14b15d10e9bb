"""A freeze of the process takes no time from running attempts, and gives none to later ones."""

import threading
import time

import pytest

from dbos_django.background import start_thread
from dbos_django.engine import alarms as module
from tests.support.common import PATIENCE


class Clock:
    """To the alarms, a jump of the clock looks like a step that has kept the GIL for so long."""

    skipped = 0

    def monotonic(self):
        return time.monotonic() + self.skipped

    def freeze(self):
        self.skipped += 1000


class Attempt:
    is_aborted = is_held_up = False

    def __init__(self, on_abort):
        self.timed_out, self._on_abort = threading.Event(), on_abort

    def abort(self, *, timed_out):
        self.is_aborted = True
        self._on_abort()
        self.timed_out.set()

    def abandon(self):
        pass


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(module, "time", clock := Clock())
    return clock


@pytest.fixture
def begin(clock):
    """Begins an attempt that has a timeout."""
    alarms, attempts = module.Alarms(), []

    def begin(seconds, on_abort=lambda: None):
        attempts.append(attempt := Attempt(on_abort))
        alarms.set(attempt, seconds)
        return attempt

    yield begin
    for attempt in attempts:
        alarms.clear(attempt)


def wait_for_the_next_check(begin):
    assert begin(0).timed_out.wait(PATIENCE)


def test_a_freeze_as_the_alarm_thread_starts_is_given_back(clock, begin, monkeypatch):
    def start_late(name, target):
        if name == "alarms":
            clock.freeze()
        start_thread(name, target)

    monkeypatch.setattr(module, "start_thread", start_late)
    innocent = begin(100)
    wait_for_the_next_check(begin)
    assert not innocent.is_aborted


def test_a_freeze_while_another_attempt_is_timed_out_is_given_back(clock, begin):
    innocent = begin(100)
    assert begin(0, on_abort=clock.freeze).timed_out.wait(PATIENCE)
    wait_for_the_next_check(begin)
    assert not innocent.is_aborted


def test_an_attempt_that_begins_after_a_freeze_is_given_nothing(clock, begin):
    innocent = begin(100)
    wait_for_the_next_check(begin)
    clock.freeze()
    wait_for_the_next_check(begin)
    assert not innocent.is_aborted
