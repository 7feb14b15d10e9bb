"""Executors keep to a core each while all are under load, and nothing else keeps that pin."""

import importlib
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import dbos_django as dbos
from tests.support.common import mark, marks, wait_until

CORES = sorted(os.sched_getaffinity(0))[:2] if sys.platform == "linux" else []

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="It takes Linux and two cores.")


def own_cores():
    return sorted(os.sched_getaffinity(0))


def spin_until(condition):
    while not condition():
        sum(range(100_000))


@dbos.step
def spin(until):
    mark("spinning", os.getpid())
    spin_until(Path(until).exists)


@dbos.step(isolate=True)
def cores_when_isolated():
    return own_cores()


@dbos.workflow
def when_pinned(action, folder):
    wait_for_pin()
    return cores_when_isolated() if action == "isolate" else act(action, folder)


@dbos.step
def wait_for_pin():
    spin_until(lambda: len(own_cores()) == 1)


@dbos.step
def act(action, folder):
    spin_until(lambda: len(own_cores()) == 1)
    if action == "subprocess":
        return subprocess.Popen(["sleep", "600"]).pid
    Path(folder, "counts_cores.py").write_text("import os\nCORES = os.sched_getaffinity(0)\n")
    sys.path.append(folder)
    return sorted(importlib.import_module("counts_cores").CORES)


def cores_of_threads(process):
    found = set()
    for thread in process.threads():
        try:
            found.add(tuple(sorted(os.sched_getaffinity(thread.id))))
        except ProcessLookupError:
            continue
    return found


@pytest.fixture
def busy_worker(start_worker, tmp_path):
    """A worker on two cores, with a backlog until the file ``done`` exists."""

    def start(*args):
        spin.start_many([(str(tmp_path / "done"),)] * 200)
        return start_worker(*args, prepare=partial(os.sched_setaffinity, 0, CORES))

    yield start
    (tmp_path / "done").touch()


def test_each_executor_has_its_own_core_until_the_backlog_is_gone(busy_worker, tmp_path):
    worker = busy_worker()

    def pins():
        return sorted(min(cores_of_threads(each), key=len) for each in worker.executors)

    wait_until(lambda: pins() == [(core,) for core in CORES], "a core for each")
    assert cores_of_threads(psutil.Process(worker.pid)) == {tuple(CORES)}
    (tmp_path / "done").touch()
    wait_until(
        lambda: all(cores_of_threads(each) == {tuple(CORES)} for each in worker.executors),
        "every thread to be unpinned",
    )


def test_a_worker_with_fewer_processes_than_cores_is_not_pinned(busy_worker):
    worker = busy_worker("--processes", "1")
    wait_until(lambda: len(marks("spinning")) >= 2, "a second thread, which takes a second of load")
    assert [cores_of_threads(each) for each in worker.executors] == [{tuple(CORES)}]


@pytest.mark.parametrize("action", ["import", "isolate"])
def test_a_new_module_and_an_isolated_step_see_every_core(busy_worker, tmp_path, action):
    handle = when_pinned.start(action, str(tmp_path))
    busy_worker()
    assert handle.result(timeout=60) == CORES


def test_a_subprocess_is_unpinned_with_its_executor(busy_worker, tmp_path):
    handle = when_pinned.start("subprocess", str(tmp_path))
    busy_worker()
    process = psutil.Process(handle.result(timeout=60))
    try:
        (tmp_path / "done").touch()
        wait_until(lambda: process.cpu_affinity() == CORES, "it to be unpinned")
    finally:
        process.kill()
