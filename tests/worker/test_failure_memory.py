"""The local variables of code that has raised are freed at once, with no garbage collection."""

import gc
import itertools
import traceback
import weakref
from contextlib import suppress

import django
import pytest
from django.test import override_settings

import dbos_django as dbos
from dbos_django import signals
from tests.support.common import mark, marks, result, wait_until

task = __import__(
    "django.tasks" if django.VERSION >= (6, 0) else "django_tasks", fromlist=["task"]
).task
TASKS = {"default": {"BACKEND": "dbos_django.tasks.DurableBackend"}}

alive = weakref.WeakSet()


class Ballast:
    """It stands for a large local variable."""

    def __init__(self):
        alive.add(self)


def fail(how):
    ballast = Ballast()  # noqa: F841
    if how == "plain":
        raise ValueError
    if how == "bug":
        raise NameError
    try:
        fail("plain")
    except ValueError as error:
        kept = error  # A cycle that the project's own code makes.
        if how == "group":
            raise ExceptionGroup("several", [kept]) from None
        raise LookupError from error


async def afail(how):
    ballast = Ballast()  # noqa: F841
    fail(how)


STEPS = {
    "step": dbos.step(name="memory.step")(fail),
    "async step": dbos.step(name="memory.astep")(afail),
    "retries": dbos.step(name="memory.retries", retries=2, retry_delay=0)(fail),
    "async retries": dbos.step(name="memory.aretries", retries=2, retry_delay=0)(afail),
    "timeout": dbos.step(name="memory.timeout", timeout=600)(fail),
    "async timeout": dbos.step(name="memory.atimeout", timeout=600)(afail),
    "transaction": dbos.transaction(name="memory.transaction")(fail),
}


@dbos.workflow(name="memory.sync")
def sync_body(where, how):
    ballast = Ballast()  # noqa: F841
    if where == "suspends":
        dbos.sleep(600)
    STEPS.get(where, fail)(how)


@dbos.workflow(name="memory.async")
async def async_body(where, how):
    ballast = Ballast()  # noqa: F841
    if where == "suspends":
        await dbos.asleep(600)
    await STEPS.get(where, afail)(how)


@dbos.step(name="memory.count")
def count():
    return len(alive)


@dbos.workflow(name="memory.census")
def census():
    return count()


with override_settings(TASKS=TASKS):

    @task
    def failing_task(how):
        fail(how)

    @task
    async def failing_atask(how):
        await afail(how)


HOWS = ("plain", "bug", "chain", "group")


def wait_until_freed(handle, what):
    wait_until(lambda: handle.status() in ("ERROR", "SUSPENDED"))
    wait_until(lambda: result(census.start()) == 0, f"the variables of {what} to be freed", 10)


@pytest.mark.parametrize("workflow", [sync_body, async_body])
def test_a_step_or_a_body_leaves_no_variables_behind(workflow, start_worker):
    start_worker("--processes", "1", prepare=gc.disable)
    for where, how in [*itertools.product([*STEPS, "body"], HOWS), ("suspends", "plain")]:
        wait_until_freed(workflow.start(where, how), (where, how))


def test_a_task_leaves_no_variables_behind(start_worker, settings):
    settings.TASKS = TASKS
    start_worker("--processes", "1", prepare=gc.disable)
    for failing, how in itertools.product([failing_task, failing_atask], HOWS):
        wait_until_freed(dbos.handle(failing.enqueue(how).id), (failing.name, how))


@dbos.workflow(name="memory.reraises")
def reraises():
    try:
        fail("plain")
    except ValueError:
        with suppress(LookupError):
            STEPS["step"]("chain")
        dbos.recv()
        raise


def test_the_exception_that_a_body_is_handling_keeps_its_traceback(start_worker):
    worker = start_worker()
    handle = reraises.start()
    dbos.send(handle.id, None)
    wait_until(lambda: "failed with ValueError" in worker.log)
    assert 'fail("plain")' in worker.log


def test_receivers_still_get_the_variables(start_worker):
    def look(exception, **kwargs):
        frames = traceback.walk_tb(exception.__cause__.__traceback__)
        mark("seen", all("ballast" in frame.f_locals for frame, _ in frames))

    def listen():
        signals.step_attempted.connect(look, weak=False)
        signals.workflow_failed.connect(look, weak=False)

    start_worker(prepare=listen)
    sync_body.start("body", "chain")
    wait_until(lambda: marks("seen") == [True])
    sync_body.start("retries", "chain")
    wait_until(lambda: marks("seen")[:4] == [True] * 4)
