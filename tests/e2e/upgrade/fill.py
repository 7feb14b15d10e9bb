"""Run by a release, beside its worker: leaves workflows in every state, and kills the worker."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

from django.db import connection
from django.utils import timezone, translation

import dbos_django as dbos
from tests.app.models import Account, Effect
from tests.e2e.upgrade import tasks
from tests.e2e.upgrade import workflows as w
from tests.e2e.upgrade.values import ERRORS, VALUES, tenant

PARKED = ["recv", "select", "child", "gather", "result", "publish", "get_event", "read_stream"]
PARKED += ["recorded", "loop"]
TIMED = ["sleep", "recv timeout", "select timer", "back-off"]

expected = {}


def wait_until(condition, explain):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)


def expect(status, *ids):
    expected.update(dict.fromkeys(ids, status))


def settle():
    def wrong():
        found = {info.id: info.status for info in dbos.list_workflows(ids=list(expected))}
        return {id: found.get(id) for id in expected if found.get(id) != expected[id]}

    wait_until(lambda: not wrong(), wrong)


def start(status, id, workflow, *args, **options):
    workflow.using(id=id, **options).start(*args)
    expect(status, id)


def run(worker):
    start_workflows()
    settle()
    manage_workflows()
    settle()
    block_one()
    slow_steps = Effect.objects.filter(value__0__in=["slow", "slow refund", "begun"])
    wait_until(lambda: slow_steps.count() == 4 and Path("in a transaction").exists(), list)
    wait_until(lambda: dbos.list_workflows(schedule="declared", status="SUCCESS"), list)
    # Last, so that the worker is dead before they are due.
    for plan in TIMED:
        start("SUSPENDED", plan, w.order, plan)
    start("DELAYED", "delayed", w.order, "plain", delay=w.SOON)
    for value in ("first", "last"):
        debounced = w.echo.debounce("key", w.SOON).start(value)
    name("debounced", debounced.id, "DELAYED")
    settle()
    os.kill(worker, signal.SIGKILL)


def name(label, id, status):
    """Tells the test an id that could not be chosen."""
    Effect.objects.create(key=f"id of {label}", value=id)
    expect(status, id)


def start_workflows():
    dbos.queues.pause("held")
    dbos.queues.update("held", concurrency=2)
    dbos.queues.create("made", rate_limit=(100, 60))
    dbos.schedules.create(
        "made", w.tick, "0 9 1 1 *", args=(VALUES["enums"],), timezone="Asia/Tokyo"
    )
    dbos.schedules.pause("made")

    expect("MAX_RECOVERY_ATTEMPTS_EXCEEDED", "crashed")  # It has killed an earlier worker.
    for plan in PARKED:
        start("SUSPENDED", plan, w.order, plan)
    expect("SUSPENDED", "child-3", "gather-4")
    for id in ("cancelled", "paused", "woken"):
        start("SUSPENDED", id, w.order, "recv", queue="made" if id == "woken" else "default")
    start("SUSPENDED", "blocked", w.order, "misfit")
    start("SUSPENDED", "before the patch", w.order, "patch")
    start("SUSPENDED", "continued", w.counter, 0)
    start("SUSPENDED", "async", w.async_order, "recv")
    start("SUSPENDED", "values", w.keeper, VALUES)
    start("SUSPENDED", "holds the lock", w.order, "recv", queue="accounts", partition=1)
    start("ENQUEUED", "wants the lock", w.order, "plain", queue="accounts", partition=1)
    start("ENQUEUED", "queued", w.order, "plain", queue="held", priority=3, dedup_key="once")
    with translation.override("de"), timezone.override("Asia/Tokyo"):
        token = tenant.set("acme")
        start("SUSPENDED", "context", w.order, "context")
        tenant.reset(token)

    start("PENDING", "mid-step", w.order, "mid-step", timeout=3600)
    start("PENDING", "mid-transaction", w.order, "mid-transaction")
    start("PENDING", "async mid-step", w.async_order, "slow")
    start("ERROR", "undoing", w.order, "undo slowly")
    expect("PENDING", "undoing-undo")

    ann = Account.objects.create(name="Ann")
    start("SUCCESS", "succeeded", w.order, "plain", subject=ann, attributes={"tenant": 7})
    start("SUCCESS", "ended values", w.echo, VALUES)
    start("ERROR", "failed", w.order, "fail")
    start("ERROR", "tree", w.tree)
    start("CANCELLED", "timed out", w.order, "recv", timeout=2)
    expect("SUCCESS", "failed-undo", "timed out-undo", "tree-2")
    for kind in ERRORS:
        start("ERROR", f"error {kind}", w.failure, kind)

    name("ended task", tasks.add.enqueue(1, 2).id, "SUCCESS")
    name("failed task", tasks.fail.enqueue().id, "ERROR")
    name("running task", tasks.slow_add.enqueue(3, 4).id, "PENDING")
    later = tasks.add.using(run_after=timezone.now() + timedelta(hours=1))
    name("delayed task", later.enqueue(5, 6).id, "DELAYED")

    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT dbos.enqueue_workflow('order', 'held', ARRAY[to_json('recv'::text)], "
            "workflow_id => 'from sql')"
        )
        cursor.execute("""SELECT dbos.send_message('from sql', '"sql"', topic => 'go')""")
    expect("ENQUEUED", "from sql")


def manage_workflows():
    dbos.cancel("cancelled")
    dbos.cancel("paused", compensate=False)
    expect("CANCELLED", "cancelled", "paused")
    expect("SUCCESS", "cancelled-undo")
    dbos.fork("succeeded", from_step=3, new_id="forked", queue="held")
    dbos.queues.pause("made")
    dbos.send("woken", "early", "go", idempotency_key="webhook-1")
    expect("ENQUEUED", "forked", "woken")
    dbos.send("values", VALUES, "values")
    Path("patch").touch()
    start("SUSPENDED", "after the patch", w.order, "patch")


def block_one():
    Path("bad deploy").touch()
    dbos.send("blocked", "went", "go")
    blocked = dbos.handle("blocked")
    wait_until(lambda: "blocked" in blocked.why().lower(), blocked.why)
