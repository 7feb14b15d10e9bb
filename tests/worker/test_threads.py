"""Threads and processes follow the work, with no options."""

import gc
import os
import threading
import time

import pytest

import dbos_django as dbos
from dbos_django.models import Worker
from dbos_django.worker.thread_pool import ThreadPool
from tests.app.models import Effect
from tests.support.common import mark, marks, result, wait_until

MANY = 100
_together = threading.Barrier(MANY)


@dbos.step
def meet():
    _together.wait(60)


@dbos.workflow
def meeting():
    meet()


@dbos.step
def compute(until):
    mark("computing", os.getpid())
    while not os.path.exists(until):  # noqa: PTH110
        sum(range(1_000_000))


@dbos.workflow
def computing(until):
    compute(until)


def test_threads_grow_while_steps_wait_and_go_again_afterwards(start_worker, monkeypatch):
    monkeypatch.setattr("dbos_django.worker.thread_pool._IDLE_SECONDS", 1)
    start_worker("--processes", "1")
    assert dbos.gather(meeting.start_many([()] * MANY), timeout=90) == [None] * MANY
    wait_until(Worker.objects.filter(threads=0, running=0).exists, "the threads to end")


def test_computing_steps_spread_over_processes_and_the_spare_one_goes_again(
    start_worker, monkeypatch, tmp_path
):
    monkeypatch.setattr("dbos_django.worker.supervisor._SURPLUS_SECONDS", 0.5)
    worker = start_worker("--processes", "2")
    handles = computing.start_many([(str(tmp_path / "done"),)] * 8)
    wait_until(lambda: len(set(marks("computing"))) == 2, "a second process")
    (tmp_path / "done").touch()
    dbos.gather(handles, timeout=30)
    assert len(set(marks("computing"))) == 2
    wait_until(lambda: len(worker.executors) == 1, "the second process to go")


def test_two_idle_workers_share_computing_steps(start_worker, tmp_path):
    workers = [start_worker("--processes", "1") for _ in range(2)]
    handles = computing.start_many([(str(tmp_path / "done"),)] * 8)
    took_one = Effect.objects.filter(key="computing").values_list("pid", flat=True)
    wait_until(lambda: set(took_one.all()) == {worker.pid for worker in workers}, "both to work")
    (tmp_path / "done").touch()
    dbos.gather(handles, timeout=30)


def test_a_pool_replaces_a_thread_that_it_has_written_off():
    pool, hung, release = ThreadPool("test", 1), [], threading.Event()
    stuck = pool.submit(lambda: hung.append(threading.get_ident()) or release.wait())
    behind = pool.submit(time.monotonic)
    wait_until(lambda: hung)
    assert not behind.done()
    pool.write_off(hung[0])
    assert behind.result(30)
    release.set()
    assert stuck.result(30)
    wait_until(lambda: pool.load == 0)
    assert pool.threads == 1


@dbos.step
def collector():
    return gc.isenabled(), gc.get_threshold()[0]


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (None, (True, 10_000)),
        (lambda: gc.set_threshold(500), (True, 500)),
        (lambda: gc.set_threshold(0), (True, 0)),
        (gc.disable, (False, 10_000)),
    ],
)
def test_an_executor_collects_garbage_less_often_unless_the_project_has_chosen(
    start_worker, prepare, expected
):
    start_worker(prepare=prepare)
    assert result(collector.start()) == expected
