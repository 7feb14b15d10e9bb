"""Today's code migrates, reads and finishes what each release's own code has stored."""

import signal
from collections import defaultdict
from datetime import UTC, timedelta
from io import StringIO

import pytest
from django.contrib.auth.models import User
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.urls import reverse

import dbos_django as dbos
from dbos_django.models import Schedule, WorkflowStatus
from tests.app.models import Account, Effect
from tests.e2e.upgrade.releases import project_on, release, script, upgrade  # noqa: F401
from tests.e2e.upgrade.values import ERRORS, VALUES, describe
from tests.support.common import marks, wait_until

BOTH = ["before", "after"]
CONTEXT = ["de", "Asia/Tokyo", "acme"]

#: Each workflow's result, and every effect that it has had under both versions.
FINISHED = {
    "queued": ("done", BOTH),
    "delayed": ("done", BOTH),
    "woken": ("early", BOTH),
    "from sql": ("sql", BOTH),
    "holds the lock": ("went", BOTH),
    "wants the lock": ("done", BOTH),
    # A plain step that was killed runs again. A transaction's first try left nothing.
    "mid-step": ("slow", ["before", "slow", "slow", "after"]),
    "mid-transaction": ("slow", ["before", "slow", "after"]),
    "async mid-step": ([2, "slow", 4], ["before", "slow", "slow", "after"]),
    "async": ([2, "went", 4], BOTH),
    "recv": ("went", BOTH),
    "recv timeout": ("timed out", BOTH),
    "sleep": (None, BOTH),
    "select": ((1, "went"), BOTH),
    "select timer": (1, BOTH),
    "child": ("went", BOTH),
    "child-3": ("went", BOTH),
    "gather": (["done", "went"], BOTH),
    "gather-3": ("done", BOTH),
    "gather-4": ("went", BOTH),
    "result": ("went", BOTH),
    "publish": ("published", BOTH),
    "get_event": (3, BOTH),
    "read_stream": ([1, 2], BOTH),
    "loop": ("looped", ["before", "a", "b", "c", "after"]),
    "back-off": (2, ["before", "flaky", "flaky", "after"]),
    "blocked": ("went", ["before", "renamed", "after"]),
    "crashed": ("survived", ["before"]),
    "paused": ("went", BOTH),
    "before the patch": ("old", ["before", "old", "after"]),
    "after the patch": ("new", ["before", "new", "after"]),
    "context": ([CONTEXT, "went", CONTEXT], BOTH),
    "continued": (2, ["round 0", "round 1", "round 2"]),
    "succeeded": ("done", BOTH),
    "forked": ("done", ["after"]),
    "forked today": ("done", ["after"]),
    # Retried: only the step that failed has run again.
    "tree": (["fine", "delivered"], BOTH),
    "tree-2": ("fine", ["echo"]),
    "tree-3": ("delivered", ["before", "deliver"]),
    "undoing-undo": (None, ["release", "slow refund", "slow refund", "refund"]),
    "failed-undo": (None, ["refund"]),
    "cancelled-undo": (None, ["refund"]),
}
WAITING_FOR_A_MESSAGE = [
    *("recv", "select", "child-3", "gather-4", "publish", "recorded", "loop", "paused", "async"),
    *("before the patch", "after the patch", "context", "continued", "values", "holds the lock"),
]


def effects(id):
    return [label for label, _ in marks(id)]


def named(label):
    return dbos.handle(*marks(f"id of {label}"))


def wait_for_the_end():
    live = WorkflowStatus.objects.live().exclude(name="tick")
    try:
        wait_until(lambda: not live.exists(), "the workflows to end", 60)
    except AssertionError as error:
        error.add_note("\n".join(f"{row.id}: {dbos.handle(row).why()}" for row in live))
        raise


@pytest.mark.parametrize("serializer", [None, "tests.e2e.upgrade.values.Scrambled"])
def test_workflows_in_every_state_survive_the_upgrade(db_server, release, settings, serializer):
    settings.DBOS = {"SERIALIZER": serializer} if serializer else {}
    with project_on(release, **settings.DBOS) as site:
        site.manage("workflows", "start", "crasher", "--id=crashed")
        site.manage("runworkflows", "--burst", expect=-signal.SIGKILL)
        [worker] = site.workers()
        site.manage(*script(site, "fill", f"run({worker.pid})"))
        assert worker.wait() == -signal.SIGKILL
        site.forget_logs()

        upgrade(site)
        (site.directory / "bad deploy").unlink()
        (site.directory / "upgraded").touch()
        with (site.directory / "deployed.py").open("a") as settings:
            # This process shows the admin, and has the inbox too.
            settings.write("INSTALLED_APPS.append('dbos_django.inbox')\n")
        site.manage("migrate")
        check_what_is_stored(site)
        check_the_pages()
        site.workers()
        let_everything_go_on()
        wait_for_the_end()
        check_the_results(site)
        check_the_schedules()


def test_a_released_worker_leaves_an_overridden_schedule_to_todays(db_server, release):
    with project_on(release) as site:
        upgrade(site)
        site.manage("migrate")
        site.code = release
        site.workers()
        row = Schedule.objects.filter(name="declared")
        wait_until(row.exists, "the schedule to be stored")
        first = dbos.schedules.update("declared", every=1).next_run
        wait_until(lambda: row.get().problem, "the old worker to meet the interval")
        site.workers()
        wait_until(lambda: len(row.get().declared_by) == 2, "it to store its declaration")
        assert dbos.schedules.get("declared").next_run == first
        upgrade(site)
        site.workers(1, "--processes=1")
        id = f"sched-declared-{first.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        wait_until(WorkflowStatus.objects.filter(pk=id).exists, "the tick that was owed")
        assert dbos.schedules.get("declared").cron == "@every 1s"
        site.forget_logs()


@pytest.fixture
def db_server(transactional_db):
    yield
    ContentType.objects.clear_cache()  # It holds the other database's ids.


def check_what_is_stored(site):
    assert "Replayed" in site.manage("workflows", "check")
    assert describe(dbos.handle("ended values").result()) == describe(VALUES)
    assert describe(dbos.get_event("values", "values", timeout=0)) == describe(VALUES)
    assert describe(dbos.read_stream_value("values", "values", 0)) == describe(VALUES)
    for kind, (_, is_right) in ERRORS.items():
        with pytest.raises(Exception) as raised:  # noqa: PT011
            dbos.handle(f"error {kind}").result()
        assert is_right(raised.value), kind
    for id, error in {
        "failed": ConnectionError,
        "tree": ConnectionError,
        "cancelled": dbos.WorkflowCancelled,
        "timed out": dbos.DeadlineExceeded,
        "crashed": dbos.TooManyRecoveries,
    }.items():
        with pytest.raises(error):
            dbos.handle(id).result()
    with pytest.raises(dbos.WrongState):
        dbos.resume("cancelled")  # It has been compensated.
    with pytest.raises(dbos.WrongState):
        dbos.retry("failed")  # So has this.

    for found in ({"subject": Account.objects.get()}, {"attributes": {"tenant": 7}}):
        assert {info.id for info in dbos.list_workflows(**found)} == {"succeeded", "forked"}
    assert dbos.named("order").using(queue="held", dedup_key="once").start("plain").id == "queued"
    held = dbos.queues.get("held")
    assert (held.paused, held.concurrency) == (True, 2)
    assert dbos.queues.get("made").rate_limit == (100, 60)


def check_the_pages():
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    for id in WorkflowStatus.objects.exclude(name="tick").values_list("pk", flat=True):
        call_command("workflows", "show", id, stdout=(shown := StringIO()))
        assert id in shown.getvalue()
        page = client.get(reverse("admin:dbos_django_workflowstatus_change", args=[id]))
        assert page.status_code == 200, id


def let_everything_go_on():
    dbos.send("woken", "repeated", "go", idempotency_key="webhook-1")
    dbos.retry("tree")
    dbos.resume_many(["paused", "crashed"])
    dbos.fork("succeeded", from_step=3, new_id="forked today")
    dbos.set_delay(named("delayed task"), 0)
    for queue in ("held", "made"):
        dbos.queues.resume(queue)
    wait_until(lambda: dbos.handle("queued").status().ended, "the new worker to work")
    assert effects("wants the lock") == []
    with connection.cursor() as cursor:
        cursor.execute("""SELECT dbos.send_message('recv', '"went"', topic => 'go')""")
    for id in WAITING_FOR_A_MESSAGE[1:]:
        dbos.send(id, "went", "go")


def check_the_results(site):
    assert {id: (dbos.handle(id).result(), effects(id)) for id in FINISHED} == FINISHED
    assert (named("debounced").result(), effects(named("debounced").id)) == ("last", ["echo"])
    assert dbos.handle("recorded").result() == dbos.get_event("recorded", "recorded")
    copies, misread_errors = dbos.handle("values").result()
    assert [describe(copy) for copy in copies] == [describe(VALUES)] * 3
    assert (misread_errors, effects("values")) == ([], ["produce"])

    undone = {info.parent for info in dbos.list_workflows(name="dbos.undo")}
    assert undone == {"failed", "cancelled", "timed out", "undoing"}
    assert all(effects(id) == ["before"] for id in undone)

    # A step that both versions ran gave other services the same idempotency key.
    keys = defaultdict(set)
    for id, (label, key) in Effect.objects.exclude(pid=None).values_list("key", "value"):
        keys[id, label].add(key)
    assert {step for step, used in keys.items() if len(used) > 1} == set()

    ids = [named(f"{state} task").id for state in ("ended", "running", "delayed", "failed")]
    assert site.manage(*script(site, "tasks", f"report({ids})")).splitlines() == [
        *("SUCCESSFUL 3", "SUCCESSFUL 7", "SUCCESSFUL 11", "FAILED builtins.ValueError")
    ]
    assert site.alarms() == []


def check_the_schedules():
    made = dbos.schedules.get("made")
    assert (made.paused, made.cron, str(made.timezone)) == (True, "0 9 1 1 *", "Asia/Tokyo")
    triggered = dbos.schedules.trigger("made")
    wait_until(lambda: triggered.status().ended, "the triggered run")
    assert triggered.result()[1] == VALUES["enums"]

    # Every second has had its tick, once, through the time when no worker ran.
    runs = dbos.list_workflows(schedule="declared")
    wait_until(lambda: all(dbos.handle(run).status().ended for run in runs), "the ticks")
    ticks = sorted(dbos.handle(run).result()[0] for run in runs)
    assert ticks == [ticks[0] + timedelta(seconds=n) for n in range(len(ticks))]
    assert all(effects(run.id) == ["tick"] for run in runs)
    assert len(set(Effect.objects.filter(value__0="tick").values_list("pid"))) >= 2
