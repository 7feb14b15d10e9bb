"""A called child that starts in its parent's process behaves like one that a queue hands out."""

import asyncio
import signal

import pytest
from django.db import connection, transaction
from django.utils import translation

import dbos_django as dbos
from dbos_django import testing
from dbos_django.engine import suspending
from dbos_django.models import WorkflowStatus
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    note,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_for_status,
    wait_until,
)
from tests.support.workers import kill_own_worker

dbos.Queue("local-free")
dbos.Queue("local-limited", concurrency=5)


def patient():
    """Keeps a parent in memory however slow the machine is, so that the path is certain."""
    suspending._LINGER_SECONDS = suspending._MAX_LINGER_SECONDS = 60


def rows(query, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(query, parameters)
        return cursor.fetchall()


def local_children(parent):
    """The step ids of the calls whose result was committed together with the child's own."""
    query = """
        SELECT function_id - 1 FROM dbos_operation_outputs c
        JOIN dbos_workflow_output o ON o.workflow_uuid = c.child_workflow_id AND o.xmin = c.xmin
        WHERE c.workflow_uuid = %s ORDER BY 1
    """
    return [step for (step,) in rows(query, parent.id)]


@dbos.workflow
def child(key):
    return book("child", key), translation.get_language()


@dbos.workflow
async def async_child(key):
    return await book.acall("child", key), translation.get_language()


@dbos.workflow
def failing():
    raise LookupError("No such thing.")


@dbos.workflow
def parent():
    values = [child(1), async_child(2), child.using(priority=3, timeout=600, partition="p")(3)]
    try:
        failing()
    except LookupError as error:
        return [*values, str(error)]


@dbos.workflow
async def async_parent():
    first = await async_child(1)
    return [first, *await asyncio.gather(async_child(2), async_child(3))]


def stored(id):
    """What the tables say about a workflow and its children, apart from ids and times."""
    steps = """
        SELECT function_id, function_name, output, error, serialization,
            replace(child_workflow_id, workflow_uuid, ''), fingerprint IS NULL
        FROM dbos_operation_outputs WHERE workflow_uuid = %s ORDER BY 1
    """
    children = """
        SELECT to_jsonb(w) - ARRAY[
            'workflow_uuid', 'parent_workflow_id', 'created_at', 'updated_at', 'completed_at',
            'started_at_epoch_ms', 'workflow_deadline_epoch_ms', 'executor_id', 'owner_xid',
            'position', 'run_key'
        ], workflow_deadline_epoch_ms - started_at_epoch_ms, inputs, output, error
        FROM dbos_workflow_status w JOIN dbos_workflow_input USING (workflow_uuid)
            JOIN dbos_workflow_output USING (workflow_uuid)
        WHERE parent_workflow_id = %s ORDER BY workflow_uuid
    """
    return rows(steps, id), rows(children, id)


def test_what_is_stored_does_not_depend_on_where_a_child_ran(start_worker):
    with translation.override("de"):
        queued = parent.start(), async_parent.start()
    testing.drain()

    def prepare():
        patient()
        for sent in (dbos.signals.workflow_started, dbos.signals.workflow_succeeded):
            sent.connect(lambda workflow_id, **_: mark(f"signal {workflow_id}"), weak=False)

    start_worker(prepare=prepare)
    for workflow, other in zip((parent, async_parent), queued, strict=True):
        with translation.override("de"):
            handle = workflow.start()
        assert result(handle) == other.result()
        assert result(handle)[0] == (1, "de")
        assert (local_children(handle), local_children(other)) == ([1, 3, 5], [])
        assert stored(handle.id) == stored(other.id)
        wait_until(lambda: len(marks(f"signal {handle.id}")) == 2)  # noqa: B023
        assert len(marks(f"signal {handle.id}-1")) == 2
    assert dbos.fork(handle.id, 7).result(30) == result(handle)


@dbos.workflow
def call_with(**options):
    return child.using(**options)(0)[0]


def test_a_child_is_queued_if_anything_is_in_its_way(start_worker):
    start_worker("--queues", "default,local-free,local-limited", prepare=patient)

    def is_local(**options):
        handle = call_with.start(**options)
        assert result(handle) == 0
        return bool(local_children(handle))

    def stays_queued(queue):
        id = f"{call_with.start(queue=queue).id}-1"
        wait_until(WorkflowStatus.objects.filter(pk=id).exists)
        is_queued = (row(id).status, row(id).claims) == ("ENQUEUED", 0)
        dbos.cancel(id)
        return is_queued

    assert is_local(queue="local-free")
    assert not is_local(queue="local-limited")
    assert not is_local(delay=0.01)
    dbos.queues.create("local-elsewhere")
    assert stays_queued("local-elsewhere")
    dbos.queues.pause("local-free")
    assert stays_queued("local-free")
    dbos.queues.resume("local-free")
    dbos.queues.update("local-free", rate_limit=(100, 1))
    assert not is_local(queue="local-free")
    dbos.queues.update("local-free", rate_limit=None)
    assert is_local(queue="local-free")
    dbos.named("local.unknown").using(queue="local-free").start()
    assert not is_local(queue="local-free")


@dbos.workflow
def gated(key):
    gate(key)
    return book("gated", key)


@dbos.workflow
def call_gated(key, **options):
    try:
        return gated.using(**options)(key)
    except (dbos.WorkflowCancelled, dbos.DeadlineExceeded) as error:
        return type(error).__name__


@dbos.workflow
def watch(id):
    return dbos.handle(id).result()


def held_at_gate(key, **options):
    handle = call_gated.start(key, **options)
    wait_at_gate(key)
    return handle, dbos.handle(f"{handle.id}-1")


def test_parent_and_child_are_stopped_and_awaited_separately(start_worker):
    start_worker(prepare=patient)
    handle, its_child = held_at_gate("child cancelled")
    dbos.cancel(its_child)
    assert result(handle) == "WorkflowCancelled"
    assert result(call_gated.start("late", timeout=0.2)) == "DeadlineExceeded"

    handle, its_child = held_at_gate("parent cancelled")
    dbos.cancel(handle, children=False)
    open_gate("parent cancelled")
    assert result(its_child) == "parent cancelled"
    dbos.resume(handle)
    assert result(handle) == "parent cancelled"

    handle, its_child = held_at_gate("parent locked")
    with transaction.atomic():
        WorkflowStatus.objects.select_for_update().get(pk=handle.id)
        open_from_elsewhere("parent locked")
        wait_for_status(its_child, "SUCCESS")
    assert result(handle) == "parent locked"
    assert marks("gated") == ["parent cancelled", "parent locked"]


def open_from_elsewhere(key):
    """Opens a gate on another connection, since the test's own is in a transaction."""

    def commit():
        open_gate(key)
        connection.close()

    asyncio.run(asyncio.to_thread(commit))


@dbos.step
def wait_for_the_children():
    gate("children")


@dbos.step
def report_the_children():
    open_gate("children")


@dbos.workflow
async def children_beside_a_step():
    async def in_turn(first):
        for key in range(first, first + 10):
            await async_child(key)

    async def children():
        await asyncio.gather(*map(in_turn, range(0, 50, 10)))
        await report_the_children.acall()

    await asyncio.gather(wait_for_the_children.acall(), children())


def test_a_parent_that_locks_its_own_row_is_not_replayed(start_worker):
    """Each start locks the parent's row for a moment, as another child's result is being saved."""
    start_worker(prepare=patient)
    result(handle := children_beside_a_step.start())
    assert (row(handle).claims, len(marks("reached children"))) == (1, 1)
    assert sorted(marks("child")) == list(range(50))


@dbos.workflow
def descend(depth):
    return descend(depth - 1) + 1 if depth else dbos.recv(timeout=0.1, default=0)


def test_slow_and_deep_children_let_their_parents_be_suspended(worker):
    handle, its_child = held_at_gate("slow")
    watcher = watch.start(its_child.id)
    wait_for_status(handle, "SUSPENDED")
    wait_for_status(watcher, "SUSPENDED")
    open_gate("slow")
    assert result(handle) == result(watcher) == "slow"
    assert result(descend.start(60)) == 60


def test_another_waiter_is_woken_by_the_shared_commit(start_worker):
    start_worker("--queues", "default", prepare=patient)
    start_worker("--queues", "local-free")
    handle, its_child = held_at_gate("watched")
    watcher = watch.using(queue="local-free").start(its_child.id)
    wait_for_status(watcher, "SUSPENDED")
    open_gate("watched")
    assert (result(watcher), result(handle), local_children(handle)) == ("watched", "watched", [1])


@dbos.step
def crash_once():
    if not marks("crashed"):
        mark("crashed")
        kill_own_worker()


@dbos.workflow
def crashing():
    book("before the crash")
    crash_once()


@dbos.workflow
def call_in_turn():
    return gated("stop"), crashing(), note("done")


def test_a_stop_and_a_crash_repeat_no_transaction(start_worker):
    first = start_worker(prepare=patient)
    handle = call_in_turn.start()
    wait_at_gate("stop")
    first.signal(signal.SIGTERM)
    wait_for_status(handle, "ENQUEUED")
    open_gate("stop")
    assert first.wait() == 0
    assert (row(f"{handle.id}-1").status, row(handle).recovery_attempts) == ("ENQUEUED", 0)
    start_worker(prepare=patient).wait()
    start_worker()
    assert result(handle) == ("stop", None, None)
    assert (len(marks("reached stop")), len(marks("before the crash"))) == (1, 1)
    assert row(f"{handle.id}-3").recovery_attempts == 1


@pytest.mark.parametrize("delivered", [True, False])
@pytest.mark.parametrize("request_", [b"dbos_start_local_child", b"dbos_write_child_results"])
def test_a_lost_answer_repeats_nothing(start_worker, proxy, request_, delivered):
    def prepare():
        patient()
        proxy.route()

    loss = proxy.lose_answer(request_, delivered=delivered)
    handle = call_with.start()
    worker = start_worker(prepare=prepare)
    assert (result(handle), loss.happened, marks("child")) == (0, 1, [0])
    assert [each.recovery_attempts for each in WorkflowStatus.objects.all()] == [0, 0]
    wait_until(lambda: f"'{handle.id}-1' succeeded" in worker.log)
