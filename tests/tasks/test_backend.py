"""``DurableBackend``, on django.tasks or on the backport, whichever this Django uses."""

import asyncio
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import django
import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.test import override_settings
from django.test.utils import CaptureQueriesContext
from django.utils import timezone, translation

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import OperationOutput, StepAttempt, WorkflowOutput, WorkflowStatus
from dbos_django.tasks import DurableBackend
from dbos_django.tasks.framework import TaskResultDoesNotExist, signals
from tests.app.models import Effect
from tests.support.common import book, gate, mark, marks, open_gate, row, wait_at_gate, wait_until

PACKAGE = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
task = __import__(PACKAGE, fromlist=["task"]).task

BACKEND = "dbos_django.tasks.DurableBackend"
TASKS = {
    "default": {"BACKEND": BACKEND, "QUEUES": ["default", "tasks-plain", "tasks-limited"]},
    "second": {"BACKEND": BACKEND, "QUEUES": []},
}


class Declined(Exception):
    class Softly(Exception):
        pass


with override_settings(TASKS=TASKS):

    @task
    def add(a, b=0):
        mark("added", a + b)
        return (a + b, translation.get_language())

    @task
    async def aadd(a, b):
        await Effect.objects.acreate(key="added", value=a + b, pid=0)
        return a + b

    @task
    def fail(how):
        if how == "result":
            return {1, 2}
        raise {"declined": Declined, "nested": Declined.Softly, "exit": SystemExit}[how]("no")

    @task(takes_context=True)
    def introspect(context, key=None):
        if key:
            gate(key)
        result = context.task_result
        return {
            "attempt": context.attempt,
            "id": result.id,
            "status": result.status,
            "options": [result.task.priority, result.task.queue_name, result.backend],
            "enqueued": result.enqueued_at.isoformat(),
            "key": dbos.current().idempotency_key,
        }

    @task
    def flaky():
        mark("flaky", dbos.current().idempotency_key)
        if len(marks("flaky")) == 1:
            raise Declined
        return "done"

    @task
    def fan_out():
        book("plain call")
        return [add.enqueue(1).id, child.start().id]

    # These two report in a file, since an abort cancels whatever query they have running.
    @task
    def until_aborted(path):
        Path(path).write_text("waiting")
        if dbos.current().aborted.wait(120):
            Path(path).write_text("aborted")

    @task
    async def until_cancelled(path):
        write = Path(path).write_text
        write("waiting")
        try:
            await asyncio.sleep(120)
        except asyncio.CancelledError:
            write("aborted")
            raise

    @task
    def break_connection():
        mark("breaking")
        if len(marks("breaking")) == 1:
            connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")


# After TASKS has named it, as a workflows.py that is imported late would.
dbos.Queue("tasks-limited", rate_limit=(1, 3600))


@dbos.workflow
def empty():
    pass


@dbos.workflow
def child():
    book("child")


@dbos.workflow
def enqueuer():
    result = add.enqueue(1, 2)
    dbos.sleep(3600)
    return add.get_result(result.id).return_value[0]


@dbos.workflow
async def async_enqueuer():
    result = await aadd.aenqueue(1, 2)
    await dbos.asleep(3600)
    return (await aadd.aget_result(result.id)).return_value


@pytest.fixture(autouse=True)
def _durable(settings):
    settings.TASKS = TASKS


@pytest.fixture
def heard():
    """Each signal, with the result's status, the stored status and the exception in hand."""
    log = []

    def receiver(signal, sender, task_result, **kwargs):
        assert sender is DurableBackend
        name = next(name for name, value in vars(signals).items() if value is signal)
        log.append((name, task_result.status, row(task_result.id).status, sys.exc_info()[0]))

    three = signals.task_enqueued, signals.task_started, signals.task_finished
    for signal in three:
        signal.connect(receiver)
    yield log
    for signal in three:
        signal.disconnect(receiver)


def finished(result):
    wait_until(lambda: result.refresh() or result.is_finished, "the task")
    return result


def drained(result):
    testing.drain()
    result.refresh()
    return result


def test_a_result_follows_its_task(db):
    with translation.override("de"):
        result = add.enqueue(1, b=2)
    stored = add.get_result(result.id)
    for each in (result, stored):
        assert (each.status, each.args, each.kwargs) == ("READY", [1], {"b": 2})
        assert (each.task, each.backend) == (add, "default")
        assert (each.attempts, each.started_at) == (0, None)
    drained(result)
    assert (result.status, result.return_value, result.errors) == ("SUCCESSFUL", [3, "de"], [])
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert result.worker_ids == ["inline"]
    assert row(result.id).name == "tests.tasks.test_backend.add"


def test_a_task_costs_one_statement_to_enqueue_and_records_no_step(db):
    add.enqueue(1)  # A process's first call may look things up.
    with CaptureQueriesContext(connection) as queries:
        add.using(priority=5).enqueue(1)
    assert len(queries) == 1

    def statements(start):
        testing.drain()
        start()
        with CaptureQueriesContext(connection) as queries:
            testing.drain()
        return [query["sql"].split("*/")[0] for query in queries if "SAVEPOINT" not in query["sql"]]

    assert statements(introspect.enqueue) == statements(empty.start)
    assert not OperationOutput.objects.exists()
    assert not StepAttempt.objects.exists()


def test_enqueue_joins_the_callers_transaction(db):
    with transaction.atomic():
        result = add.enqueue(1)
        transaction.set_rollback(True)
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_the_larger_priority_runs_first_and_equals_keep_their_order(db):
    for number, priority in enumerate([0, -100, 100, 0, 7]):
        add.using(priority=priority).enqueue(number)
    testing.drain()
    assert marks("added") == [2, 4, 0, 3, 1]


def test_a_deferred_task_waits_and_keeps_its_options(db):
    deferred = add.using(
        run_after=timezone.now() + timedelta(hours=1), priority=-3, queue_name="tasks-plain"
    )
    result = deferred.enqueue(1)
    testing.advance(3000)
    assert drained(result).status == "READY"
    testing.advance(1200)
    assert drained(result).status == "SUCCESSFUL"
    assert add.get_result(result.id).task == deferred


def test_a_declared_queue_limits_its_tasks(db):
    for number in range(2):
        add.using(queue_name="tasks-limited").enqueue(number)
    testing.advance(3000)
    assert marks("added") == [0]
    testing.advance(1200)
    assert marks("added") == [0, 1]


def test_the_context_has_the_running_result(db):
    result = introspect.using(backend="second", queue_name="tasks-any", priority=9).enqueue()
    seen = drained(result).return_value
    assert (seen["attempt"], seen["id"], seen["status"]) == (1, result.id, "RUNNING")
    assert seen["options"] == [9, "tasks-any", "second"]
    assert seen["enqueued"] == result.enqueued_at.isoformat()


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("declined", Declined),
        ("nested", Declined.Softly),
        ("exit", SystemExit),
        ("result", TypeError),
    ],
)
def test_a_failure_keeps_its_class_and_traceback(db, how, kind):
    result = drained(fail.enqueue(how))
    (error,) = result.errors
    assert (result.status, error.exception_class) == ("FAILED", kind)
    assert error.exception_class_path == f"{kind.__module__}.{kind.__qualname__}"
    assert "Traceback" in error.traceback
    assert kind.__name__ in error.traceback


def test_stored_text_imports_nothing_and_picks_no_callable(db):
    result = drained(fail.enqueue("declined"))
    WorkflowOutput.objects.update(
        error='{"name": "X", "classes": ["this:X", "builtins:Exception"]}'
    )
    result.refresh()
    assert result.errors[0].exception_class is dbos.RemoteError
    for name in ("this.s", "tests.support.common.open_gate"):
        handle = dbos.named(name).start("x")
        assert testing.drain() == 0
        with pytest.raises(TaskResultDoesNotExist, match="not a task that this process has"):
            add.get_result(handle.id)
    assert "this" not in sys.modules


@pytest.mark.parametrize("id", ["missing", "", "nul\0", "x" * 300, None])
def test_any_unknown_id_does_not_exist(db, id):
    with pytest.raises(TaskResultDoesNotExist):
        add.get_result(id)


def test_bad_arguments_are_refused_at_enqueue(db):
    with pytest.raises(dbos.BadSignature):
        add.enqueue(1, 2, 3)
    with pytest.raises(dbos.BadSignature):
        introspect.enqueue(1, 2)
    with pytest.raises(TypeError, match="Unsupported type"):
        add.enqueue(timezone.now())
    with pytest.raises(Exception, match="'tasks-plian' is not valid"):
        add.using(queue_name="tasks-plian")
    assert not WorkflowStatus.objects.exists()


@pytest.mark.parametrize(
    ("enqueue", "ending"),
    [
        (lambda: add.enqueue(1), ("SUCCESSFUL", "SUCCESS", None)),
        (lambda: async_to_sync(aadd.aenqueue)(1, 2), ("SUCCESSFUL", "SUCCESS", None)),
        (lambda: fail.enqueue("declined"), ("FAILED", "ERROR", Declined)),
    ],
)
def test_the_three_signals(db, heard, enqueue, ending):
    drained(enqueue())
    assert heard == [
        ("task_enqueued", "READY", "ENQUEUED", None),
        ("task_started", "RUNNING", "PENDING", None),
        ("task_finished", *ending),
    ]


def test_a_task_can_enqueue_tasks_and_start_workflows(db):
    result = drained(fan_out.enqueue())
    assert (marks("added"), marks("child"), marks("plain call")) == ([1], [None], [None])
    assert [row(id).parent_workflow_id for id in result.return_value] == [None, None]


@pytest.mark.parametrize("workflow", [enqueuer, async_enqueuer])
def test_a_body_enqueues_once_however_often_it_is_replayed(db, heard, workflow):
    assert testing.run(workflow) == 3
    assert marks("added") == [3]
    assert [name for name, *_ in heard].count("task_enqueued") == 1


def test_a_task_is_managed_like_any_workflow(db):
    result = add.enqueue(1)
    dbos.cancel(result.id)
    assert drained(result).errors[0].exception_class is dbos.WorkflowCancelled
    dbos.queues.create("tasks-unlisted")
    dbos.resume(result.id, queue="tasks-unlisted")
    assert drained(result).return_value[0] == 1
    assert drained(add.get_result(dbos.fork(result.id).id)).return_value[0] == 1


def test_times_are_naive_without_use_tz(db, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    result = drained(add.using(run_after=timezone.now() - timedelta(seconds=1)).enqueue(1))
    assert abs(result.finished_at - timezone.now()) < timedelta(minutes=5)


def test_a_failed_task_can_be_retried(worker):
    result = flaky.enqueue()
    assert finished(result).status == "FAILED"
    dbos.retry(result.id)
    again = finished(flaky.get_result(result.id))
    assert (again.return_value, again.attempts, again.errors) == ("done", 2, [])
    assert len(set(marks("flaky"))) == 1


def test_a_killed_workers_task_runs_again_elsewhere(start_worker):
    first = start_worker()
    result = introspect.enqueue("kill")
    wait_at_gate("kill")
    result.refresh()
    assert (result.status, result.attempts) == ("RUNNING", 1)
    first.kill()
    second = start_worker()
    assert wait_at_gate("kill", 2) == second.pid
    open_gate("kill")
    assert (finished(result).return_value["attempt"], result.attempts) == (2, 2)
    assert result.return_value["key"] == f"{row(result.id).run_key}:1"
    assert f"-{second.pid}-" in result.worker_ids[-1]


@pytest.mark.parametrize("waiting", [until_aborted, until_cancelled])
def test_a_cancel_aborts_a_running_task(worker, waiting, tmp_path):
    state = tmp_path / "state"
    result = waiting.enqueue(str(state))
    wait_until(state.exists, "the task to begin")
    dbos.cancel(result.id)
    wait_until(lambda: state.read_text() == "aborted", "the abort")
    assert finished(result).status == "FAILED"


def test_a_task_that_loses_its_connection_runs_again_and_spoils_no_other(start_worker):
    start_worker("--concurrency=1")
    results = [break_connection.enqueue(), add.enqueue(1), aadd.enqueue(1, 1)]
    assert [finished(each).status for each in results] == ["SUCCESSFUL"] * 3
    assert len(marks("breaking")) == 2


@pytest.mark.parametrize(
    ("backend", "loaded"),
    [(BACKEND, "['shop.tasks.ours', 'shop.tasks.theirs']"), (None, "[]")],
)
def test_each_apps_tasks_are_loaded_only_for_this_backend(tmp_path, backend, loaded):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/tasks.py").write_text(
        f"from {PACKAGE} import task\n"
        "@task\ndef ours(): pass\n"
        "@task(backend='inline')\ndef theirs(): pass\n"
    )
    inline = {"BACKEND": f"{PACKAGE}.backends.immediate.ImmediateBackend"}
    tasks = {"default": {"BACKEND": backend} if backend else inline, "inline": inline}
    (tmp_path / "config.py").write_text(
        f"INSTALLED_APPS = ['dbos_django', 'shop']\nTASKS = {tasks}"
    )
    script = (
        "import django; django.setup(); from dbos_django.engine.definitions import workflows;"
        "print(sorted(name for name in workflows if name.startswith('shop')))"
    )
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "config", "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == loaded
