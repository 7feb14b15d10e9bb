"""Mistakes in a workflow's body are refused on first use, with the fix."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dbos_django as dbos
from dbos_django import testing
from tests.app.models import Account
from tests.support.common import marks, note


@dbos.step
async def after(seconds, value):
    await asyncio.sleep(seconds)
    return value


async def branch():
    await note("never")


async def own_tasks():
    await asyncio.gather(branch(), branch())


async def wait_for():
    await asyncio.wait_for(after(0, 1), 60)


async def timeout():
    async with asyncio.timeout(60):
        await after(0, 1)


async def wait():
    await asyncio.wait([asyncio.ensure_future(after(0, 1))])


async def wait_on_gathers():
    gathers = [asyncio.gather(after(0, n)) for n in (1, 2)]
    await asyncio.wait(gathers, return_when=asyncio.FIRST_COMPLETED)


async def gathers_as_completed():
    for gather in asyncio.as_completed([asyncio.gather(after(0, n)) for n in (1, 2)]):
        await gather


async def as_completed():
    for call in asyncio.as_completed([after(0, 1)]):
        await call


async def task_group():
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(after(0, 1))
    except* dbos.UsageError as errors:
        raise errors.exceptions[0] from None


async def shield():
    await asyncio.shield(dbos.asleep(60))


async def running_task():
    task = asyncio.create_task(dbos.arecv())
    await asyncio.sleep(0)
    await asyncio.gather(task)


async def to_thread():
    await asyncio.to_thread(note, "never")


def thread():
    started = threading.Thread(target=note, args=["never"])
    started.start()
    started.join()


def pool():
    with ThreadPoolExecutor() as threads:
        threads.submit(note, "never").result()


@pytest.mark.parametrize(
    "body",
    [
        own_tasks,
        wait_for,
        timeout,
        wait,
        wait_on_gathers,
        gathers_as_completed,
        as_completed,
        task_group,
        shield,
        running_task,
        to_thread,
        thread,
        pool,
    ],
)
def test_what_depends_on_timing_is_refused_on_first_use(db, body):
    with pytest.raises(dbos.UsageError, match=r"dbos\.select\(\).*child workflows"):
        testing.run(dbos.workflow(body))
    assert not marks("never")


async def sync_form():
    dbos.sleep(1)


def async_form():
    dbos.asleep(1)


async def forgotten():
    note("never")


async def query():
    await Account.objects.acount()


async def select_a_wait():
    await dbos.aselect(dbos.arecv())


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        (sync_form, r"write await asleep\(\)"),
        (async_form, r"write sleep\(\)"),
        (forgotten, "never awaited"),
        (query, "Move the query"),
        (select_a_wait, "cannot wait for arecv"),
    ],
)
def test_other_mistakes_name_their_fix(db, body, fix):
    with pytest.raises(dbos.WorkflowError, match=fix):
        testing.run(dbos.workflow(body))


def test_an_async_transaction_is_refused_at_definition():
    with pytest.raises(ValueError, match="plain def"):
        dbos.transaction(branch)
