"""Stored values between workers that share no hash seed, no imports, or not even a release."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django import context
from dbos_django.errors import CodeChanged
from dbos_django.models import Schedule, Worker, WorkflowStatus
from tests.e2e.stored import workflows as flows
from tests.support.common import marks, result, row, wait_for_status, wait_until

ROOT = Path(__file__).parents[2]
RELEASE = "13653b4"


@pytest.fixture
def fresh_worker(transactional_db, settings, tmp_path):
    started = []

    def start(seed=0, code=ROOT):
        given = {name: getattr(settings, name, {}) for name in ("SECRET_KEY", "TIME_ZONE", "DBOS")}
        keys = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")
        given["DATABASES"] = {"default": {key: connection.settings_dict[key] for key in keys}}
        env = os.environ | {
            "STORED_SETTINGS": json.dumps(given, default=str),
            "DJANGO_SETTINGS_MODULE": "tests.e2e.stored.settings",
            "PYTHONHASHSEED": str(seed),
            "PYTHONPATH": os.pathsep.join([str(code), str(ROOT)]),
        }
        command = [sys.executable, "-m", "django", "runworkflows"]
        started.append(process := subprocess.Popen(command, env=env, cwd=tmp_path))
        wait_until(Worker.objects.filter(pid=process.pid).exists, "a worker to start")
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def stop(process):
    process.terminate()
    process.wait()


def test_a_loop_over_a_set_goes_on_under_another_hash_seed(fresh_worker):
    handle, first = flows.loop.start(frozenset("abc")), fresh_worker(seed=1)
    wait_for_status(handle, "SUSPENDED")
    stop(first)
    dbos.send(handle.id, None)
    fresh_worker(seed=2)
    result(handle)
    assert marks("name") == sorted([*"abc", *(f"name {n}" for n in range(1, 12))])


@pytest.mark.parametrize(
    ("workflow", "expected"),
    [
        (flows.lazy_values, "[Quote(cents=5), <Tier.GOLD: 1>, Pair(left=1), Buyer(name='Al')]"),
        (flows.lazy_error, "Declined"),
    ],
)
def test_a_class_that_only_a_step_imports_survives_a_restart(fresh_worker, workflow, expected):
    handle, first = workflow.start(), fresh_worker()
    wait_for_status(handle, "SUSPENDED")
    stop(first)
    dbos.send(handle.id, None)
    fresh_worker()
    assert result(handle) == expected


@pytest.fixture
def encrypted(settings):
    settings.DBOS = {
        "SERIALIZER": f"{flows.__name__}.Hidden",
        "CONTEXT": [f"{flows.__name__}.Tenant"],
    }


@pytest.mark.usefixtures("encrypted")
def test_contexts_are_encoded_and_the_release_never_runs_without_one(fresh_worker, tmp_path):
    command = ["git", "archive", RELEASE, "dbos_django"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("The released code is not in this checkout's history.")
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=release, check=True)

    first = fresh_worker()
    with flows.Tenant().restore("acme"):
        saga = flows.tenanted.start("saga", wait=True)
        wait_for_status(saga, "SUSPENDED")
        stop(first)
        plain = flows.tenanted.start("start")
    bounced = flows.tenanted.debounce("key", 60).start("first")
    clear = flows.tenanted.start("clear")
    with flows.Tenant().restore("acme"):
        flows.tenanted.debounce("key", 0.001).start("bounce")
        dbos.schedules.create("tick", flows.tenanted, "@yearly")
    dbos.cancel(saga.id)
    handles = [plain, bounced, dbos.fork(plain.id), dbos.handle(row(saga).undo_id)]
    handles.append(dbos.schedules.trigger("tick"))
    stored = [*(row(handle).context for handle in handles), Schedule.objects.get().context]
    assert all(text and "acme" not in text for text in stored)
    in_clear = json.dumps({f"{flows.__name__}.Tenant": "old"})
    WorkflowStatus.objects.filter(pk=clear.id).update(context=in_clear)
    Schedule.objects.update(next_tick_at=0)

    old = fresh_worker(code=release)
    result(clear)
    wait_until(lambda: all(row(handle).reason == "blocked" for handle in handles))
    wait_until(lambda: Schedule.objects.get().problem)
    stop(old)
    dbos.schedules.delete("tick")
    assert marks("start") + marks("bounce") + marks("undo") == []

    fresh_worker()
    for handle in handles:
        result(handle)
    assert marks("start") + marks("bounce") + marks("undo") == ["acme"] * 4
    assert marks("clear") == ["old"]


@pytest.mark.usefixtures("encrypted")
def test_a_context_that_cannot_be_decoded_is_changed_code(settings):
    with flows.Tenant().restore("acme"):
        captured = context.capture()
    with context.restored(captured):
        assert flows.tenant.get() == "acme"
    settings.DBOS = {}
    for text in (captured, captured[:-5], "[]"):
        with pytest.raises(CodeChanged, match="stored context"), context.restored(text):
            pass


@pytest.mark.usefixtures("encrypted")
def test_a_worker_blocks_a_workflow_whose_context_it_cannot_decode(start_worker):
    with flows.Tenant().restore("acme"):
        handle = flows.tenanted.start("ran")
    WorkflowStatus.objects.update(context=row(handle).context.replace("hidden", "another"))
    start_worker()
    wait_until(lambda: row(handle).reason == "blocked" or handle.status().ended)
    assert (handle.status(), marks("ran")) == ("SUSPENDED", [])
    assert "stored context" in row(handle).detail
