"""Mistakes in a workflow's body are refused on first use, with the fix."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import dbos_django as dbos
from dbos_django import testing
from tests.app.models import Account
from tests.support.common import marks, note


async def branch():
    await note("never")


def thread():
    started = threading.Thread(target=note, args=["never"])
    started.start()
    started.join()


def pool():
    with ThreadPoolExecutor() as threads:
        threads.submit(note, "never").result()


@pytest.mark.parametrize("body", [thread, pool])
def test_a_durable_call_from_a_thread_is_refused_on_first_use(db, body):
    with pytest.raises(dbos.UsageError, match=r"dbos\.select\(\).*child workflows"):
        testing.run(dbos.workflow(body))
    assert not marks("never")


async def to_thread():
    await asyncio.to_thread(note, "never")


async def anyio_thread():
    await anyio.to_thread.run_sync(abs, -1)


async def connection():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await asyncio.open_connection(sock=ours)


async def subprocess():
    await asyncio.create_subprocess_exec("true")


async def deadlock():
    await asyncio.Event().wait()


async def shared_with_a_step():
    @dbos.step
    async def signal(event):
        event.set()

    event = asyncio.Event()
    await asyncio.gather(event.wait(), signal(event))


@pytest.mark.parametrize(
    "body", [to_thread, anyio_thread, connection, subprocess, deadlock, shared_with_a_step]
)
def test_what_a_replay_could_not_repeat_is_refused_with_the_fix(db, body):
    with pytest.raises(dbos.UsageError, match=r"Move .* into a @dbos\.step function"):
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
