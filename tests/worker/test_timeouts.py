"""A step's timeout holds, whatever the step does, and costs its neighbours nothing."""
# ruff: noqa: ASYNC110, ASYNC240, ASYNC251

import asyncio
import inspect
import time
from pathlib import Path

import pytest
from django.db import transaction

import dbos_django as dbos
from dbos_django.models import WorkflowStatus
from tests.app.models import Account
from tests.support import hanging
from tests.support.common import marks, note, result, wait_until
from tests.support.hanging import (
    held,
    hold_gil,
    is_dead,
    open_file_gate,
    trace,
    traces,
    wait_for_file,
    wait_for_traces,
)


@dbos.step(timeout=0.2, retries=1, retry_delay=0)
def hang(how, path):
    trace(path)
    getattr(hanging, how)()


@dbos.step(timeout=0.2, retries=1, retry_delay=0)
async def ahang(how, path):
    trace(path)
    await getattr(hanging, how)()


def step_for(how):
    return ahang if inspect.iscoroutinefunction(getattr(hanging, how)) else hang


@dbos.workflow
def sync_body(how, path):
    try:
        return step_for(how)(how, path)
    except dbos.StepTimeout:
        return "timed out"


@dbos.workflow
async def async_body(how, path):
    try:
        return await step_for(how)(how, path)
    except dbos.StepTimeout:
        return "timed out"


def test_each_attempt_times_out_whatever_the_step_does(worker, tmp_path):
    ways = ["sleeps", "spins", "sits_in_c", "awaits", "swallows_cancels", "hangs_in_thread"]
    paths = {
        (body, how): f"{tmp_path}/{how}{n}"
        for n, body in enumerate([sync_body, async_body])
        for how in ways
    }
    handles = {path: body.start(how, path) for (body, how), path in paths.items()}
    for path, handle in handles.items():
        assert (result(handle), len(traces(path))) == ("timed out", 2), path


@pytest.mark.parametrize(
    ("body", "how"), [(sync_body, "blocks_loop"), (async_body, "blocks_loop_in_task")]
)
def test_a_step_that_blocks_the_event_loop_times_out(worker, tmp_path, body, how):
    assert result(body.start(how, f"{tmp_path}/step")) == "timed out"
    assert len(traces(tmp_path / "step")) == 2


@dbos.step(timeout=0.2)
def returns_late(path):
    trace(path)
    wait_for_file(f"{path}.open")
    trace(f"{path}.returned")
    return "late"


@dbos.workflow
def charges(path):
    returns_late(path)


@dbos.step
def refund(path):
    return "after" if traces(f"{path}.returned") or is_dead(traces(path)[0]) else "too early"


@dbos.workflow
def saga(path, *, in_child):
    dbos.compensate(refund, path)
    return charges.start(path).result() if in_child else returns_late(path)


def undo_of(handle):
    with pytest.raises(dbos.StepTimeout):
        result(handle)
    undo = WorkflowStatus.objects.filter(pk=f"{handle.id}-undo")
    wait_until(lambda: undo.exclude(reason=None).exists() or undo.filter(status="SUCCESS").exists())
    return dbos.handle(f"{handle.id}-undo")


def test_an_undo_waits_until_the_attempt_has_returned_or_is_dead(start_worker, tmp_path):
    start_worker("--processes", "1")
    neighbour = held.start(f"{tmp_path}/neighbour")
    [process] = wait_for_traces(tmp_path / "neighbour")
    returning = saga.start(f"{tmp_path}/returning", in_child=False)
    staying = saga.start(f"{tmp_path}/staying", in_child=True)
    first, second = undo_of(returning), undo_of(staying)
    assert (first.steps(), second.steps()) == ([], [])

    open_file_gate(tmp_path / "returning")
    result(first)
    assert returning.steps()[-1].output is None
    assert second.steps() == []

    # The process takes no more work, and lives until its other step is done.
    probe = f"{tmp_path}/probe"
    open_file_gate(probe)
    wait_until(lambda: result(held.start(probe)) and traces(probe)[-1] != process)
    assert not is_dead(process)
    open_file_gate(tmp_path / "neighbour")
    result(second)
    assert (result(neighbour), traces(tmp_path / "neighbour")) == ("done", [process])
    assert is_dead(process)
    assert "too early" not in str([step.output for step in [*first.steps(), *second.steps()]])


@dbos.transaction(timeout=1)
def holds_a_lock(path):
    Account.objects.update(balance=1)
    trace(path)
    wait_for_file(f"{path}.open")
    trace(f"{path}.returned")


@dbos.workflow
def locks(path):
    holds_a_lock(path)


def test_a_late_transaction_is_rolled_back_and_frees_its_locks(worker, tmp_path):
    Account.objects.create(name="a")
    neighbour = held.start(f"{tmp_path}/neighbour")  # It keeps the process alive.
    wait_for_traces(tmp_path / "neighbour")
    handle = locks.start(f"{tmp_path}/step")
    with pytest.raises(dbos.StepTimeout):
        result(handle)
    with transaction.atomic():
        wait_until(Account.objects.select_for_update(skip_locked=True).first)
    open_file_gate(tmp_path / "step")
    wait_for_traces(tmp_path / "step.returned")
    open_file_gate(tmp_path / "neighbour")
    result(neighbour)
    assert worker.stop() == 0
    assert Account.objects.get().balance == 0


@dbos.step(timeout=2)
async def patient(path):
    trace(path)
    while not traces(f"{path}.over"):
        await asyncio.sleep(0.02)


@dbos.step(timeout=2)
def patient_on_thread(path):
    trace(path)
    wait_for_file(f"{path}.over")


@dbos.step
async def rude(how, path):
    hold_gil(3) if how == "gil" else time.sleep(3)
    trace(f"{path}.over")


@dbos.workflow
async def beside_a_rude_step(how, path):
    steps = [patient(path), patient_on_thread(path)] if how == "gil" else [patient(path)]
    await asyncio.gather(*steps, rude_after(how, path, len(steps)))


@dbos.step
async def rude_after(how, path, neighbours):
    while len(traces(path)) < neighbours:
        await asyncio.sleep(0.01)
    await rude(how, path)


@pytest.mark.parametrize("how", ["loop", "gil"])
def test_a_step_that_holds_up_the_process_uses_none_of_its_neighbours_time(worker, tmp_path, how):
    neighbour = held.start(f"{tmp_path}/neighbour")
    wait_for_traces(tmp_path / "neighbour")
    result(beside_a_rude_step.start(how, f"{tmp_path}/steps"))
    open_file_gate(tmp_path / "neighbour")
    assert result(neighbour) == "done"


@dbos.step
async def async_gate(path):
    trace(path)
    while not Path(f"{path}.open").exists():
        await asyncio.sleep(0.02)


@dbos.workflow
def needs_the_loop(path):
    async_gate(path)
    return "done"


@dbos.step(timeout=0.2)
async def blocks_once():
    await hanging.blocks_loop()


@dbos.workflow
async def blocker():
    await blocks_once()


def test_workflows_leave_a_loop_that_is_blocked_for_good(start_worker, tmp_path):
    start_worker("--processes", "1")
    on_loop, on_thread = needs_the_loop.start(f"{tmp_path}/loop"), held.start(f"{tmp_path}/thread")
    wait_for_traces(tmp_path / "loop"), wait_for_traces(tmp_path / "thread")
    with pytest.raises(dbos.StepTimeout):
        result(blocker.start())
    open_file_gate(tmp_path / "loop")
    assert result(on_loop) == "done"
    open_file_gate(tmp_path / "thread")
    assert (result(on_thread), len(traces(tmp_path / "thread"))) == ("done", 1)


@dbos.step(timeout=0.1)
def keeps_gil(seconds):
    hold_gil(seconds)
    return "late"


@dbos.workflow
def gil_with_timeout(seconds):
    try:
        return keeps_gil(seconds)
    except dbos.StepTimeout:
        return note("after", "timed out")


@pytest.mark.parametrize("seconds", [1, hanging.FOR_EVER])
def test_a_step_that_keeps_the_gil_times_out(worker, seconds):
    assert result(gil_with_timeout.start(seconds)) == "timed out"
    assert marks("after") == ["timed out"]
