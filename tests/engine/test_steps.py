"""Steps on the test's own connection: their forms, failures, retries and context."""

import itertools
from unittest import mock

import pytest
from django.db import IntegrityError
from django.utils import timezone, translation

import dbos_django as dbos
from dbos_django import testing
from tests.app.models import Account
from tests.support.common import mark, marks, note, step_names

pytestmark = pytest.mark.django_db


def test_a_step_is_a_plain_call_outside_a_workflow_and_inside_a_step():
    @dbos.step
    def outer():
        return note("inner", 1), dbos.current().step_id

    @dbos.workflow
    def nested():
        return outer()

    assert outer() == (1, None)
    handle = nested.start()
    testing.drain()
    assert (handle.result(), len(handle.steps())) == ((1, 1), 1)


def test_steps_can_be_methods_or_made_in_place():
    class Gateway:
        fee = 2

        @dbos.step
        def charge(self, amount):
            return amount + self.fee

    @dbos.workflow
    def pay():
        return Gateway().charge(1), dbos.step(max, name="larger")(1, 2)

    handle = pay.start()
    testing.drain()
    assert handle.result() == (3, 2)
    assert step_names(handle)[1] == "larger"


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), StopIteration("x")])
def test_odd_exceptions_fail_only_their_step(error):
    @dbos.step
    def odd():
        raise error

    @dbos.workflow
    def catch():
        try:
            odd()
        except Exception as caught:
            return type(caught).__name__

    assert testing.run(catch) == ("StopIteration" if error.args == ("x",) else "RemoteError")


def test_a_value_that_cannot_be_stored_fails_once():
    @dbos.step(retries=3)
    def make():
        mark("made")
        return object()

    @dbos.workflow
    def unstorable(from_step):
        return make() if from_step else object()

    for from_step in (True, False):
        with pytest.raises(dbos.SerializationError):
            testing.run(unstorable, from_step)
    assert len(marks("made")) == 1


def test_retries_back_off_and_keep_the_key_and_count_across_suspensions():
    attempts = []

    @dbos.step(retries=4, retry_delay=100, backoff=3, max_retry_delay=500, jitter=False)
    def flaky():
        here = dbos.current()
        attempts.append((here.attempt, here.idempotency_key, testing.now()))
        raise ConnectionError(f"attempt {here.attempt}")

    @dbos.workflow
    def retry():
        flaky()

    with pytest.raises(ConnectionError, match="attempt 5"):
        testing.run(retry)
    numbers, keys, times = zip(*attempts, strict=True)
    assert numbers == (1, 2, 3, 4, 5)
    assert len(set(keys)) == 1
    assert keys[0].endswith(":1")
    gaps = [(b - a).total_seconds() for a, b in itertools.pairwise(times)]
    assert gaps == pytest.approx([100, 300, 500, 500], abs=30)


@pytest.mark.parametrize(
    ("rule", "attempts"), [(KeyError, 1), ((KeyError, ValueError), 3), (lambda e: False, 1)]
)
def test_retry_on_chooses_what_is_retried(rule, attempts):
    @dbos.step(retries=2, retry_on=rule)
    def fussy():
        mark("tried")
        raise ValueError("no")

    @dbos.workflow
    def try_it():
        fussy()

    with pytest.raises(ValueError, match="no"):
        testing.run(try_it)
    assert len(marks("tried")) == attempts


def test_a_failed_transaction_leaves_no_writes_and_a_failed_step_keeps_them():
    def write_and_fail(key):
        mark(key)
        raise ValueError(key)

    @dbos.workflow
    def both():
        for make, key in ((dbos.transaction, "atomic"), (dbos.step, "plain")):
            with pytest.raises(ValueError, match=key):
                make(write_and_fail)(key)

    testing.run(both)
    assert (len(marks("atomic")), len(marks("plain"))) == (0, 1)


def test_a_database_error_in_a_plain_step_spares_the_tests_transaction():
    @dbos.workflow
    def clash():
        dbos.step(lambda: Account.objects.create(name="a").pk, name="create")()

    testing.run(clash)
    with pytest.raises(IntegrityError):
        testing.run(clash)
    assert Account.objects.count() == 1


def test_language_and_zone_reach_steps_and_children_and_do_not_leak():
    @dbos.step
    def locale():
        found = translation.get_language(), timezone.get_current_timezone_name()
        translation.activate("ja")
        return found

    @dbos.workflow
    def localised(depth):
        return [locale(), *(localised(depth - 1) if depth else [])]

    with translation.override("de"), timezone.override("Asia/Tokyo"):
        handle = localised.start(1)
    plain = localised.start(0)
    testing.drain()
    assert handle.result() == [("de", "Asia/Tokyo")] * 2
    assert plain.result() == [("en-us", "UTC")]


class Tenant:
    value = None

    def capture(self):
        return Tenant.value

    def restore(self, value):
        return mock.patch.object(Tenant, "value", value)


def test_context_hooks_are_restored_around_steps(settings, monkeypatch):
    settings.DBOS = {"CONTEXT": [f"{__name__}.Tenant"]}

    @dbos.workflow
    def tenant():
        return dbos.step(lambda: Tenant.value, name="tenant")()

    monkeypatch.setattr(Tenant, "value", "acme")
    handle = tenant.start()
    Tenant.value = None
    testing.drain()
    assert (handle.result(), Tenant.value) == ("acme", None)
