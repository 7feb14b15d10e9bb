"""The async versions of the public functions, as async views use them."""

import asyncio
import inspect

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction

import dbos_django as dbos
from dbos_django.models import WorkflowStatus


@dbos.workflow
def plain(value):
    return value


def test_every_call_that_waits_or_writes_has_a_twin():
    pure = {
        "current",
        "handle",
        "message",
        "named",
        "register_type",
        "step",
        "timer",
        "transaction",
        "workflow",
        "schedule",
    }
    functions = {name for name in dbos.__all__ if inspect.isfunction(getattr(dbos, name))} - pure
    unpaired = {
        name for name in functions if f"a{name}" not in functions and name[1:] not in functions
    }
    assert not unpaired
    assert list(inspect.signature(dbos.arecv).parameters) == ["topic", "timeout", "default"]


def test_twins_join_the_transaction_of_a_view_under_wsgi(worker):
    async def view():
        return await plain.astart(1)

    with transaction.atomic():
        async_to_sync(view)()
        transaction.set_rollback(True)
    assert not WorkflowStatus.objects.exists()
    assert async_to_sync(async_to_sync(view)().aresult)(30) == 1


def test_twins_wait_without_blocking_the_loop_under_asgi(start_worker):
    @dbos.workflow
    async def talker():
        await dbos.aset_event("ready", True)
        await dbos.awrite_stream("out", await dbos.arecv())
        return "bye"

    async def view():
        handle = await talker.astart()

        async def listen():
            return [value async for value in dbos.aread_stream(handle.id, "out", timeout=30)]

        async def speak():
            await dbos.aget_event(handle.id, "ready", timeout=30)
            return await dbos.asend(handle.id, "hi")

        try:
            return await asyncio.gather(handle.aresult(30), listen(), speak())
        finally:
            await sync_to_async(lambda: connection.close())()  # noqa: PLW0108

    start_worker()
    assert asyncio.run(view()) == ["bye", ["hi"], True]
