"""A view that holds workflows' rows delays those workflows, and no others."""

import asyncio
import time

import pytest
from django.db import connections

import dbos_django as dbos
from dbos_django.models import WorkflowStatus
from tests.app.models import Effect
from tests.support.common import (
    book,
    gate,
    marks,
    note,
    open_gate,
    result,
    wait_at_gate,
    wait_for_status,
)

#: With a short lease, this outlasts the lease and the engine's lock timeout as 30 s do by default.
HOLD_SECONDS = 6

shared = dbos.Queue("beside held rows", concurrency=20, partition_concurrency=50)


@pytest.fixture
def view(transactional_db):
    """Another connection, in a transaction."""
    other = connections.create_connection("default")
    other.set_autocommit(False)
    yield other
    other.close()


def hold(view, handles):
    with view.cursor() as cursor:
        cursor.execute(
            f"SELECT FROM {WorkflowStatus._meta.db_table} WHERE workflow_uuid = ANY(%s) FOR UPDATE",
            [[handle.id for handle in handles]],
        )
        assert cursor.rowcount == len(handles)


@dbos.workflow
def leaf():
    return dbos.current().workflow_id


@dbos.workflow
def gated(key):
    gate(key)
    return book(key, "done")


@dbos.workflow
def waiting(key):
    dbos.recv(timeout=1 if key != "parked" else None, default=None)
    gate("running")  # So that no stall lets it end before its row is held.
    return book(key, "done")


@dbos.workflow
def watching(id):
    return dbos.handle(id).result()


@dbos.step
async def count_effects():
    return [await Effect.objects.acount() for _ in range(3)]


@dbos.workflow
async def async_bystander():
    await asyncio.gather(count_effects(), dbos.aset_event("key", 1), note("bystander"))
    return await leaf()


@dbos.workflow
def bystander():
    book("bystander")
    dbos.sleep(0.06)
    dbos.send(dbos.current().workflow_id, 1)
    dbos.recv()
    return leaf()


def others_go_on():
    handles = bystander.using(queue=shared, partition="a").start_many([()] * 10)
    handles += async_bystander.start_many([()] * 20)
    assert len(set(dbos.gather(handles, timeout=20))) == 30


def test_others_go_on_while_a_view_holds_rows_in_every_state(start_worker, view, settings):
    settings.DBOS = {"LEASE_SECONDS": 2}
    worker = start_worker()
    on_queue = {"queue": shared, "partition": "a"}
    held = {
        "running": gated.using(**on_queue).start("running"),
        "parked": waiting.using(**on_queue).start("parked"),
        "delayed": waiting.using(delay=1, **on_queue).start("delayed"),
    }
    overdue = gated.using(timeout=1.5).start("overdue")
    wait_at_gate("running")
    wait_for_status(held["parked"], "SUSPENDED")
    dbos.queues.pause(shared)
    held["queued"] = waiting.using(**on_queue).start("queued")
    dbos.send(held["parked"].id, "wake up")
    hold(view, [*held.values(), overdue])
    began = time.monotonic()
    dbos.queues.resume(shared)
    open_gate("running")
    watcher = watching.start(held["running"].id)

    while time.monotonic() < began + HOLD_SECONDS:
        others_go_on()
        time.sleep(0.5)
    assert not any(handle.status().ended for handle in held.values())
    view.rollback()
    assert [result(handle) for handle in [*held.values(), watcher]] == ["done"] * 5
    assert [marks(key) for key in held] == [["done"]] * 4
    with pytest.raises(dbos.DeadlineExceeded):
        result(overdue)
    assert not WorkflowStatus.objects.filter(recovery_attempts__gt=0).exists()
    assert "taken for dead" not in worker.log


@dbos.workflow
async def async_sender(to):
    return await dbos.asend(to, "hello")


@dbos.workflow
def sender(to):
    return dbos.send(to, "hello")


@dbos.workflow
def receiver():
    return dbos.recv()


@pytest.mark.parametrize("workflow", [sender, async_sender])
def test_workflows_that_write_to_a_held_row_hold_up_no_others(worker, view, workflow):
    target = receiver.start()
    wait_for_status(target, "SUSPENDED")
    hold(view, [target])
    senders = workflow.start_many([(target.id,)] * 10)
    others_go_on()
    view.rollback()
    assert result(target) == "hello"
    assert any(dbos.gather(senders, timeout=30))
