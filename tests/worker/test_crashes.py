"""Executors that crash, leak or multiply cost no workflow its outcome, and pass no limit."""

import asyncio
import faulthandler
import os
import signal
import time
from pathlib import Path

import pytest

import dbos_django as dbos
from dbos_django import processes
from dbos_django.models import WorkflowStatus
from dbos_django.worker.child import Child
from tests.support.common import result, wait_for_status, wait_until
from tests.support.hanging import (
    file_gate,
    held,
    is_dead,
    open_file_gate,
    trace,
    traces,
    wait_for_traces,
)

two_a_worker = dbos.Queue("crashes-two", worker_concurrency=2)


@dbos.step
def segfault():
    faulthandler.disable()
    signal.raise_signal(signal.SIGSEGV)


@dbos.workflow(max_recoveries=3)
def culprit():
    segfault()


@dbos.step
def innocent_step(directory, number):
    trace(f"{directory}/{number}")
    file_gate(f"{directory}/gate")


@dbos.workflow(max_recoveries=3)
def innocent(directory, number):
    innocent_step(directory, number)


def test_crashes_stop_the_culprits_and_repeat_no_other_step_more_than_twice(start_worker, tmp_path):
    start_worker("--processes", "1")
    innocents = [innocent.start(str(tmp_path), number) for number in range(40)]
    wait_for_traces(tmp_path / "gate", 40)
    culprits = []
    for crashes in range(1, 4):
        culprits.append(culprit.start())
        crashed = WorkflowStatus.objects.filter(pk=culprits[-1].id, recovery_attempts__gte=1)
        wait_until(crashed.exists, f"crash {crashes}")
    open_file_gate(tmp_path / "gate")
    for handle in innocents:
        result(handle)
    assert max(len(traces(tmp_path / str(number))) for number in range(40)) <= 3
    for handle in culprits:
        wait_for_status(handle, "MAX_RECOVERY_ATTEMPTS_EXCEEDED")


def test_killing_the_supervisor_takes_its_executors_along(worker, tmp_path):
    held.start(f"{tmp_path}/gate")
    [executor] = wait_for_traces(tmp_path / "gate")
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: is_dead(executor))


leaked = []


@dbos.step
def leak(path):
    leaked.append(b"x" * 150 * 2**20)
    file_gate(path)
    return os.getpid()


@dbos.workflow
def leaking(path):
    return leak(path)


def test_a_process_past_max_memory_is_replaced_once_its_steps_are_done(start_worker, tmp_path):
    worker = start_worker("--max-memory", f"{processes.memory_of(os.getpid()) // 2**20 + 60}M")
    handle = leaking.start(f"{tmp_path}/gate")
    wait_until(lambda: "more than --max-memory" in worker.log)
    open_file_gate(tmp_path / "probe")
    assert result(held.start(f"{tmp_path}/probe")) == "done"
    open_file_gate(tmp_path / "gate")
    assert [result(handle)] == traces(tmp_path / "gate")
    wait_until(lambda: is_dead(result(handle)))


def spread_over_processes():
    Child.is_saturated = property(lambda child: True)


def enter(directory):
    """Returns a file that counts as one running step, and how many there are with it."""
    (mine := Path(directory, dbos.current().workflow_id)).touch()
    return mine, len(list(Path(directory).iterdir()))


@dbos.step
def counted(directory):
    mine, running = enter(directory)
    time.sleep(0.03)
    mine.unlink()
    return running, os.getpid()


@dbos.step
async def async_counted(directory):
    mine, running = enter(directory)
    await asyncio.sleep(0.03)
    mine.unlink()
    return running, os.getpid()


@dbos.workflow
def sync_counting(directory):
    return counted(directory)


@dbos.workflow
async def async_counting(directory):
    return await async_counted(directory)


@pytest.mark.parametrize(
    ("body", "flags", "most"),
    [
        (sync_counting, ["--concurrency", "4"], 4),
        (async_counting, ["--async-concurrency", "4"], 4),
        (sync_counting.using(queue=two_a_worker), [], 2),
    ],
)
def test_a_limit_holds_across_processes(start_worker, tmp_path, body, flags, most):
    (directory := tmp_path / "running").mkdir()
    start_worker("--processes", "3", *flags, prepare=spread_over_processes)
    seen = []

    def has_used_several_processes():
        seen.extend(map(result, [body.start(str(directory)) for _ in range(30)]))
        return len({pid for _, pid in seen}) > 1

    wait_until(has_used_several_processes)
    assert max(running for running, _ in seen) <= most


def test_burst_with_several_processes_runs_everything_and_exits(start_worker, tmp_path):
    (directory := tmp_path / "running").mkdir()
    handles = [sync_counting.start(str(directory)) for _ in range(60)]

    def spread_while_busy():
        Child.is_saturated = property(lambda child: child.state.running > 0)

    worker = start_worker("--burst", "--processes", "3", prepare=spread_while_busy)
    assert worker.wait() == 0
    assert {handle.status() for handle in handles} == {"SUCCESS"}
