"""Tasks get retries through their backend's options."""

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

import dbos_django as dbos
from dbos_django import testing
from dbos_django.tasks import DurableBackend
from tests.support.common import mark, marks
from tests.tasks.test_backend import BACKEND, task

pytestmark = pytest.mark.django_db

OPTIONS = {"retries": 2, "RETRY_DELAY": 100, "jitter": False, "retry_on": [OSError]}
TASKS = {"default": {"BACKEND": BACKEND, "OPTIONS": OPTIONS}, "once": {"BACKEND": BACKEND}}
ERRORS = {"down": ConnectionError, "bad": ValueError, "later": dbos.Retry(after=5000)}

with override_settings(TASKS=TASKS):

    @task(takes_context=True)
    def flaky(context, error, failures):
        mark("attempts", [context.attempt, dbos.current().idempotency_key])
        if context.attempt <= failures:
            raise ERRORS[error]
        return "done"

    @task
    async def aflaky():
        if dbos.current().attempt == 1:
            raise ConnectionError
        return "done"


@pytest.fixture(autouse=True)
def _backends(settings):
    settings.TASKS = TASKS


def state_after(seconds, result):
    testing.advance(seconds)
    result.refresh()
    return result.status, len(marks("attempts"))


def test_a_task_backs_off_and_keeps_its_key():
    result, other = flaky.enqueue("down", 2), aflaky.enqueue()
    assert state_after(80, result) == ("READY", 1)
    assert state_after(190, result) == ("READY", 2)
    assert state_after(40, result) == ("SUCCESSFUL", 3)
    assert (result.return_value, result.attempts) == ("done", 3)
    assert len({key for _, key in marks("attempts")}) == 1
    assert dbos.handle(other.id).result() == "done"


def test_a_task_fails_when_its_retries_are_used_up_and_gets_them_again_from_an_operator():
    result = flaky.enqueue("down", 5)
    assert state_after(1000, result) == ("FAILED", 3)
    assert result.errors[-1].exception_class is ConnectionError
    dbos.retry(result.id)
    assert state_after(1000, result) == ("SUCCESSFUL", 6)


def test_the_error_and_the_backend_decide_whether_a_task_is_retried():
    assert state_after(1000, flaky.enqueue("bad", 1)) == ("FAILED", 1)
    assert state_after(1000, flaky.using(backend="once").enqueue("down", 1)) == ("FAILED", 2)
    result = flaky.enqueue("later", 1)
    assert state_after(4000, result) == ("READY", 3)
    assert state_after(1000, result) == ("SUCCESSFUL", 4)


@pytest.mark.parametrize("options", [{"retrys": 1}, {"retries": -1}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(ImproperlyConfigured, match=r"TASKS\['mail'\].*retries"):
        DurableBackend("mail", {"OPTIONS": options})
