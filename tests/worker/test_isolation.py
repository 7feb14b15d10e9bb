"""``@step(isolate=True)``, and steps that fork by themselves."""

import asyncio
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import Worker
from tests.app.models import Effect
from tests.support.common import mark, marks, result, wait_until
from tests.support.hanging import (
    FOR_EVER,
    hold_gil,
    is_dead,
    trace,
    traces,
    wait_for_file,
    wait_for_traces,
)


@dbos.step(isolate=True)
def apart(work):
    return work()


@dbos.step(isolate=True)
async def async_apart(key):
    await asyncio.sleep(0)
    await Effect.objects.acreate(key=key, value="async")
    await dbos.aset_event("async", key)
    return os.getpid()


@dbos.step
def here():
    return os.getpid()


def use_the_database():
    mark("isolated", "sync")
    dbos.set_event("sync", dbos.current().step_name)
    return os.getpid(), {1, 2}, "x" * 1_000_000


@dbos.workflow
def sync_caller():
    pid, *values = apart(lambda: use_the_database())  # noqa: PLW0108 - It cannot be stored.
    return len({here(), pid, async_apart("isolated")}), values[0], len(values[1])


@dbos.workflow
async def async_caller():
    pid, *values = await apart(use_the_database)
    return len({await here(), pid, await async_apart("isolated")}), values[0], len(values[1])


def test_an_isolated_step_is_like_any_other_but_for_its_process(worker):
    for body in (sync_caller, async_caller):
        handle = body.start()
        assert result(handle) == (3, {1, 2}, 1_000_000)
        assert [dbos.get_event(handle.id, key) for key in ("sync", "async")] == [
            "apart",
            "isolated",
        ]
    assert marks("isolated") == ["sync", "async"] * 2


@pytest.mark.django_db
def test_the_test_helpers_run_it_inline():
    handle = sync_caller.start()
    testing.drain()
    assert result(handle) == (1, {1, 2}, 1_000_000)


def deep_inside():
    raise ValueError("no good", 7)


@dbos.workflow
def raises():
    apart(deep_inside)


def test_an_error_keeps_its_type_and_its_traceback(worker):
    handle = raises.start()
    with pytest.raises(ValueError, match="no good") as caught:
        result(handle)
    assert caught.value.args == ("no good", 7)
    wait_until(lambda: "in deep_inside" in worker.log)


def start_subprocess(path):
    sleeper = subprocess.Popen([sys.executable, "-c", f"import time; time.sleep({FOR_EVER})"])
    with open(path, "a") as file:  # noqa: PTH123
        file.write(f"{os.getpid()} {sleeper.pid}\n")
    return sleeper


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


@dbos.step(isolate=True, timeout=1)
def past_timeout(path):
    with start_subprocess(path):
        hold_gil()


@dbos.step(isolate=True, max_memory=20 * 2**20)
def past_memory(path):
    with start_subprocess(path):
        _kept = b"x" * 100 * 2**20
        hold_gil()


@dbos.step(isolate=True, retries=1, retry_delay=0)
def crashes(path):
    with start_subprocess(path):
        segfault()


@dbos.step(isolate=True)
def endless(path):
    with start_subprocess(path):
        hold_gil()


@dbos.workflow
def calls(name, path):
    globals()[name](path)


def wait_for_deaths(pids):
    wait_until(lambda: all(map(is_dead, pids)), f"the processes {pids} to die")


@pytest.mark.parametrize(
    ("name", "error", "text", "attempts"),
    [
        ("past_timeout", dbos.StepTimeout, "timeout of 1 s", 1),
        ("past_memory", dbos.StepCrashed, "max_memory", 1),
        ("crashes", dbos.StepCrashed, "signal 11", 2),
    ],
)
def test_it_ends_with_its_subprocesses(worker, tmp_path, name, error, text, attempts):
    with pytest.raises(error, match=text):
        result(calls.start(name, f"{tmp_path}/pids"))
    assert len(traces(tmp_path / "pids")) == 2 * attempts
    wait_for_deaths(traces(tmp_path / "pids"))
    assert not any(executor.children() for executor in worker.executors)


def test_it_is_killed_at_a_cancel_and_with_its_worker(worker, tmp_path):
    cancelled = calls.start("endless", f"{tmp_path}/cancelled")
    calls.start("endless", f"{tmp_path}/orphaned")
    first, second = (wait_for_traces(tmp_path / name, 2) for name in ("cancelled", "orphaned"))
    dbos.cancel(cancelled.id)
    wait_for_deaths(first)
    assert not any(map(is_dead, second))
    everything = [process.pid for process in psutil.Process(worker.pid).children(recursive=True)]
    os.kill(worker.pid, signal.SIGKILL)
    wait_for_deaths(everything)


def lose_the_connection_once(path):
    trace(path)
    if len(traces(path)) == 1:
        connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")
    return dbos.current().attempt


@dbos.workflow
def meets_an_outage(path):
    return apart(lambda: lose_the_connection_once(path))


def test_an_outage_inside_it_is_not_its_failure(worker, tmp_path):
    assert result(meets_an_outage.start(f"{tmp_path}/step")) == 1
    assert len(traces(tmp_path / "step")) == 2


@pytest.mark.parametrize(
    ("decorator", "options", "text"),
    [
        (dbos.step, {"isolate": "yes"}, "True or False"),
        (dbos.step, {"max_memory": 1}, "needs isolate=True"),
        (dbos.step, {"isolate": True, "max_memory": "1G"}, "number of bytes"),
        (dbos.step, {"isolate": True, "max_memory": 0}, "number of bytes"),
        (dbos.transaction, {"isolate": True}, "another process"),
    ],
)
def test_bad_options_are_refused(decorator, options, text):
    with pytest.raises(dbos.InvalidArgument, match=text):
        decorator(**options)(deep_inside)


@dbos.step
def uses_pools():
    totals = []
    for _ in range(4):
        with multiprocessing.get_context("fork").Pool(4) as pool:
            totals.append(sum(pool.map(abs, [-1, -2])))
    return totals


@dbos.step
def prints(path):
    while not traces(path):
        print(end=".", flush=True)
        time.sleep(0)


@dbos.workflow
def noisy(path):
    prints(path)


@dbos.workflow
def forks_often():
    return uses_pools(), [apart(lambda: print(end="!")) for _ in range(4)]


def test_forks_never_hang_even_while_another_step_prints(start_worker, tmp_path):
    start_worker("--processes", "1")
    noise = noisy.start(f"{tmp_path}/quiet")
    for handle in [forks_often.start() for _ in range(3)]:
        assert result(handle) == ([3] * 4, [None] * 4)
    trace(tmp_path / "quiet")
    result(noise)


@dbos.step
def forks_and_returns():
    if (pid := os.fork()) == 0:
        return "child"
    return f"parent of one that exited with {os.waitpid(pid, 0)[1]}"


@dbos.step
def leaves_a_child(path):
    if os.fork() == 0:
        trace(path)
        wait_for_file(f"{path}.open")


@dbos.workflow
def forking(path):
    leaves_a_child(path)
    return forks_and_returns()


def test_a_forked_child_saves_nothing_and_keeps_no_lock(worker, tmp_path):
    try:
        assert result(forking.start(f"{tmp_path}/child")) == "parent of one that exited with 0"
        [child] = wait_for_traces(tmp_path / "child")
        lock = Worker.objects.get().session_lock
        worker.kill()
        with connection.cursor() as cursor:
            query = "SELECT pg_try_advisory_xact_lock(%s)"
            wait_until(lambda: (cursor.execute(query, [lock]), cursor.fetchone()[0])[1])
        assert not is_dead(child)
    finally:
        trace(tmp_path / "child.open")
