"""Large arguments and histories are read by their own runs, and only so many at once."""

import asyncio
import os
import signal
import tracemalloc

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.engine import histories, large_reads
from dbos_django.engine.claim import SMALL_BYTES, Claimant
from dbos_django.features.queues import claims, waiting_work
from dbos_django.models import WorkflowStatus
from dbos_django.worker import byte_budget
from tests.support.common import (
    gate,
    mark,
    marks,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_for_status,
    wait_until,
)

MB = 2**20
LARGE = 2 * SMALL_BYTES


@dbos.step(name="large.make")
def make(number, size):
    mark("made", number)
    if number % 5 == 4:
        raise ValueError(str(number % 10) * size)
    return str(number % 10) * size


def digest(value):
    return [str(value)[0], len(str(value))]


@dbos.step(name="large.peak")
def peak():
    return tracemalloc.get_traced_memory()[1]


@dbos.workflow(name="large.collect")
def collect(sizes, padding=""):
    seen = []
    for number, size in enumerate(sizes):
        try:
            seen.append(digest(make(number, size)))
        except ValueError as error:
            seen.append(digest(error))
    message = dbos.recv()
    dbos.recv()
    return [seen, len(message), len(padding), peak()]


@dbos.workflow(name="large.acollect")
async def acollect(sizes, padding=""):
    calls = [make(number, size) for number, size in enumerate(sizes)]
    seen = list(map(digest, await asyncio.gather(*calls, return_exceptions=True)))
    message = (await dbos.aselect(dbos.message(), dbos.timer(600)))[1]
    await dbos.arecv()
    return [seen, len(message), len(padding), 0]


def expected(sizes):
    return [[str(number % 10), size] for number, size in enumerate(sizes)]


@pytest.mark.django_db
def test_a_claim_brings_only_what_is_small():
    small, large = collect.start([10]), collect.start([LARGE], "x" * LARGE)
    db, backlog = DjangoConnection(), waiting_work.Backlog("default", False, {})
    search = waiting_work.Search(Claimant("w", "code"), backlog, ["large.collect"])
    first, second = claims.claim(db, search, [{"key": "", "take": 2, "starts": 2}])
    assert (bool(first.inputs), first.left_out_bytes) == (True, 0)
    assert (second.inputs, second.left_out_bytes > LARGE) == (None, True)
    WorkflowStatus.objects.update(status="ENQUEUED")
    testing.drain()
    found = histories.read_small(db, [small.id, large.id])
    assert found[small.id] == histories.read(db, [small.id])[small.id]
    assert (found[large.id].steps, found[large.id].left_out_bytes > LARGE) == ({}, True)


@pytest.mark.parametrize("workflow", [collect, acollect])
def test_a_replay_in_pieces_gets_every_value_and_error(workflow, start_worker, monkeypatch):
    monkeypatch.setattr(large_reads, "_PAGE_ROWS", 4)
    monkeypatch.setattr(large_reads, "_PIECE_BYTES", 2 * LARGE)
    start_worker()
    sizes = [LARGE, 1, 300, 3 * LARGE, 2000, LARGE, LARGE, 1, LARGE, 1, 500, LARGE]
    handle = workflow.start(sizes, "x" * LARGE)
    wait_for_status(handle, "SUSPENDED")
    dbos.send(handle.id, "m" * LARGE)
    wait_until(lambda: row(handle).claims > 1 and handle.status() == "SUSPENDED")
    dbos.send(handle.id, None)
    assert result(handle)[:3] == [expected(sizes), LARGE, LARGE]
    assert len(marks("made")) == len(sizes)


def suspended_with(sizes, count=1):
    handles = [collect.start(sizes) for _ in range(count)]
    testing.drain()
    for handle in handles:
        dbos.send(handle.id, "m")
        dbos.send(handle.id, None)
    return handles


def test_a_replay_holds_one_piece_at_a_time(start_worker):
    sizes = [MB // 2 if number % 5 != 4 else 1 for number in range(80)]
    (handle,) = suspended_with(sizes)
    start_worker(prepare=tracemalloc.start)
    seen, _, _, most = result(handle)
    assert seen == expected(sizes)
    assert most < sum(sizes) / 3


def test_a_history_that_kills_its_reader_is_stopped(start_worker, monkeypatch):
    (handle,) = suspended_with([LARGE])
    monkeypatch.setattr(collect.definition, "max_recoveries", 1)
    monkeypatch.setattr(
        large_reads._OutcomeReader, "fill", lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    )
    start_worker()
    wait_for_status(handle, "MAX_RECOVERY_ATTEMPTS_EXCEEDED")


@dbos.workflow(name="large.forgiving")
def forgiving():
    try:
        value = make(0, LARGE)
    except Exception as error:
        return repr(error)
    dbos.recv()
    return len(value)


def test_an_outage_during_a_read_does_not_reach_the_body(start_worker, monkeypatch):
    handle = forgiving.start()
    testing.drain()
    dbos.send(handle.id, None)
    # Until the gate opens, the server ends the session of whoever reads a piece.
    ends_session = """
        AND CASE WHEN EXISTS (SELECT FROM app_effect WHERE key = 'open server') THEN true
        ELSE pg_terminate_backend(pg_backend_pid()) END
    """
    piece = large_reads._PIECE
    monkeypatch.setattr(large_reads, "_PIECE", type(piece)(piece.name, piece.text + ends_session))
    start_worker()
    wait_until(lambda: row(handle).outages)
    open_gate("server")
    assert (result(handle), marks("made")) == (LARGE, [0])


@dbos.workflow(name="large.hold")
def hold(key, padding=""):
    gate(key)
    return len(padding)


@dbos.workflow(name="large.ahold")
async def ahold(key, padding=""):
    await gate(key)
    return len(padding)


@pytest.mark.parametrize("workflow", [hold, ahold])
def test_only_so_many_large_arguments_are_in_memory(workflow, start_worker, monkeypatch):
    monkeypatch.setattr(byte_budget, "BUDGET_BYTES", 2.5 * LARGE)
    monkeypatch.setattr(byte_budget, "PATIENCE_SECONDS", 600)
    handles = workflow.start_many([("large", "x" * LARGE)] * 6)
    worker = start_worker("--processes", "1")
    wait_at_gate("large", 2)
    open_gate("small")
    assert result(workflow.start("small")) == 0
    assert len(marks("reached large")) == 2

    dbos.cancel(handles.pop().id)
    worker.signal(signal.SIGTERM)
    wait_until(lambda: WorkflowStatus.objects.filter(status="ENQUEUED").count() == 3)
    open_gate("large")
    assert worker.wait() == 0
    start_worker()
    assert [result(handle) for handle in handles] == [LARGE] * 5


def test_slow_runs_that_fill_the_budget_do_not_hold_up_others_for_good(start_worker, monkeypatch):
    monkeypatch.setattr(byte_budget, "BUDGET_BYTES", 1)
    monkeypatch.setattr(byte_budget, "PATIENCE_SECONDS", 0.1)
    hold.start_many([("slow", "x" * LARGE)] * 3)
    start_worker("--processes", "1")
    wait_at_gate("slow", 3)
