"""``dbos.retry``, with real workers."""

import asyncio
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

import dbos_django as dbos
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.features.lifecycle import targets
from dbos_django.features.retry.retrying import retry_awaited
from dbos_django.models import OperationOutput, Worker, WorkflowStatus
from tests.support.common import book, mark, marks, note, result, row, wait_for_status, wait_until
from tests.support.lifecycle import elsewhere, held_open, plant, statuses, wait_for_lock

lane = dbos.Queue("retry-lane", partition_concurrency=1)


@dbos.step(name="retry.call", retries=1, retry_delay=0)
def call(key):
    mark(f"tried {key}", dbos.current().idempotency_key)
    if key.startswith("bad") and not marks("mended"):
        raise ConnectionError(key)
    return key


@dbos.workflow(name="retry.leaf")
def leaf(key, compensate=False):
    if compensate:
        dbos.compensate(note, "undone")
    book(f"before {key}")
    return call(key)


@dbos.workflow(name="retry.tree")
def tree(shape, compensate=False):
    """A dict is a workflow with children. Keys are ids. A leaf's value is its ``compensate``."""
    if compensate:
        dbos.compensate(note, "undone")
    return dbos.gather(
        [
            tree.using(id=id).start(below)
            if isinstance(below, dict)
            else leaf.using(id=id).start(id, below)
            for id, below in shape.items()
        ]
    )


@pytest.fixture(params=["traced", "untraced"])
def settled(request):
    """Waits until all have ended. The first release's workers leave no trace."""

    def wait(*ids):
        wait_until(lambda: not WorkflowStatus.objects.live().exists(), "all workflows to end")
        assert {row(id).status for id in ids} == {"ERROR"}
        if request.param == "untraced":
            WorkflowStatus.objects.update(failure=None)

    return wait


def test_the_failed_step_gets_its_retries_again_with_the_same_key(worker, settled):
    handle = leaf.start("bad")
    settled(handle)
    assert dbos.retry(handle) == handle
    settled(handle)
    assert len(marks("tried bad")) == 4
    mark("mended")
    assert result(dbos.retry(handle.id)) == "bad"
    assert result(dbos.retry(handle.id)) == "bad"
    assert len(marks("tried bad")) == 5
    assert len(set(marks("tried bad"))) == len(marks("before bad")) == 1
    assert row(handle).error_type is None


def test_new_keys_reach_the_child_that_failed(worker, settled):
    handle = tree.start({"bad": False})
    settled(handle)
    mark("mended")
    assert result(async_to_sync(dbos.aretry)(handle, new_keys=True)) == ["bad"]
    assert len(set(marks("tried bad"))) == 2


@pytest.mark.parametrize("entry", ["top", "middle", "bad1", "bad3"])
def test_a_tree_is_repaired_from_any_of_its_failed_workflows(worker, settled, entry):
    top = tree.using(id="top").start(
        {"middle": {"ok": False, "bad1": False, "bad2": False}, "other": {"bad3": False}}
    )
    settled("top", "middle", "other", "bad1", "bad2", "bad3")
    mark("mended")
    dbos.retry(entry)
    assert result(top) == [["ok", "bad1", "bad2"], ["bad3"]]
    assert list(statuses().values()) == ["SUCCESS"] * 7
    assert len(marks("tried ok")) == len(marks("before bad2")) == 1


@dbos.workflow(name="retry.tolerant")
def tolerant():
    with suppress(ConnectionError):
        leaf.using(id="handled").start("bad child").result()
    with suppress(ConnectionError):
        call("bad handled")
    return call("bad")


def test_failures_that_were_handled_stay(worker, settled):
    handle = tolerant.start()
    settled(handle, "handled")
    mark("mended")
    assert result(dbos.retry("handled")) == "bad child"
    assert handle.status() == "ERROR"
    assert result(dbos.retry(handle)) == "bad"
    assert len(marks("tried bad handled")) == 2


@dbos.workflow(name="retry.reacting")
def reacting(wrap):
    try:
        call("bad")
    except ConnectionError as error:
        note("mail", "sorry")
        if wrap:
            raise ValueError("The order failed") from error
        raise
    return note("mail", "thanks")


@pytest.mark.parametrize("wrap", [False, True])
def test_what_an_except_block_did_is_superseded(worker, settled, wrap):
    handle = reacting.start(wrap)
    settled(handle)
    mark("mended")
    assert result(dbos.retry(handle)) == "thanks"
    assert marks("mail") == ["sorry", "thanks"]
    assert OperationOutput.objects.get(superseded=True).function_id == 2
    assert result(dbos.fork(handle, 99)) == "thanks"
    assert marks("mail") == ["sorry", "thanks"]


@dbos.workflow(name="retry.clumsy")
def clumsy():
    try:
        call("bad")
    except ConnectionError:
        note("mail", "sorry")
        return {}["typo"]


def test_a_typo_in_an_except_block_repeats_nothing(worker, settled):
    handle = clumsy.start()
    settled(handle)
    dbos.retry(handle)
    settled(handle)
    assert (len(marks("tried bad")), marks("mail")) == (2, ["sorry"])


@dbos.workflow(name="retry.overlapping")
async def overlapping():
    return await asyncio.gather(call("ok1"), call("bad"), call("ok2"))


def test_steps_that_succeeded_beside_the_failure_are_kept(worker, settled):
    handle = overlapping.start()
    settled(handle)
    mark("mended")
    assert result(dbos.retry(handle)) == ["ok1", "bad", "ok2"]
    assert len(marks("tried ok1")) == len(marks("tried ok2")) == 1


@pytest.mark.parametrize(
    ("child", "parent", "entry", "words"),
    [
        (True, False, "bad", "'bad' cannot be retried: it has been compensated by 'bad-undo'"),
        (True, False, "top", "'top' cannot be retried: it needs 'bad', which has been compensated"),
        (False, True, "bad", "its ancestor 'top', which failed because of it, has been compens"),
    ],
)
def test_compensation_refuses_the_whole_retry(worker, settled, child, parent, entry, words):
    tree.using(id="top").start({"bad": child}, parent)
    leaf.using(id="alone").start("bad alone")
    settled("top", "bad", "alone")
    before = statuses()
    with transaction.atomic():
        with pytest.raises(dbos.WrongState, match=words + ".*Rewind or fork"):
            dbos.retry_many(["alone", entry])
        assert statuses() == before


@dbos.workflow(name="retry.saga")
def saga():
    for key in ("bad1", "ok", "bad2"):
        dbos.compensate(call, key)
    raise ValueError


def test_an_undo_runs_each_compensation_that_failed(worker, settled):
    saga.using(id="saga").start()
    wait_until(lambda: "saga-undo" in statuses())
    settled("saga-undo")
    mark("mended")
    result(dbos.retry("saga-undo"))
    assert [len(marks(f"tried {key}")) for key in ("bad1", "ok", "bad2")] == [3, 1, 3]
    assert row("saga").status == "ERROR"


@dbos.workflow(name="retry.waiting")
def waiting():
    return dbos.recv()


@dbos.workflow(name="retry.patient")
def patient(timeout=None):
    return waiting.using(id="child", timeout=timeout).start().result()


def test_a_cancel_is_not_overridden(worker, settled):
    parent = patient.start()
    wait_until(lambda: "child" in statuses())
    dbos.cancel("child")
    settled(parent)
    with pytest.raises(dbos.WrongState, match=r"it was cancelled\. Resume it instead"):
        dbos.retry("child")
    with pytest.raises(dbos.WrongState, match="Resume 'child' first"):
        dbos.retry(parent)
    dbos.resume("child")
    dbos.retry(parent)
    dbos.send("child", 7)
    assert result(parent) == 7


def test_a_child_that_timed_out_gets_its_time_again(worker):
    parent = patient.start(600)
    wait_until(lambda: statuses().get("child") == "SUSPENDED")
    WorkflowStatus.objects.filter(pk="child").update(workflow_deadline_epoch_ms=1)
    wait_for_status(parent, "ERROR")
    dbos.retry(parent)
    dbos.send("child", 7)
    assert result(parent) == 7


@dbos.workflow(name="retry.onlooker")
def onlooker(id):
    return dbos.handle(id).result()


def test_a_workflow_outside_the_tree_is_not_retried(worker, settled):
    leaf.using(id="other").start("bad")
    handle = onlooker.start("other")
    settled(handle, "other")
    mark("mended")
    dbos.retry(handle)
    settled(handle, "other")
    assert [result(h) for h in dbos.retry_many([handle, "other"])] == ["bad", "bad"]


def test_a_fork_retries_the_child_that_it_shares_and_not_its_source(worker, settled):
    source = tree.start({"bad": False})
    settled(source)
    fork = dbos.fork(source, dbos.LAST_FAILURE)
    settled(fork)
    mark("mended")
    assert result(dbos.retry(fork)) == ["bad"]
    assert source.status() == "ERROR"


def test_keys_partitions_and_deadlines(start_worker, settled):
    worker = start_worker()
    handle = leaf.using(queue=lane, partition="p", dedup_key="k", timeout=600).start("bad")
    settled(handle)
    worker.stop()
    WorkflowStatus.objects.update(workflow_deadline_epoch_ms=1)
    mark("mended")
    holder = waiting.using(queue=lane, partition="p").start()
    start_worker()
    wait_for_status(holder, "SUSPENDED")
    dbos.retry(handle)
    assert "must first leave the partition" in handle.why()
    assert row(handle).deduplication_id == "k"
    dbos.send(holder, None)
    assert result(handle) == "bad"


@pytest.mark.parametrize("old_worker_stays", [False, True])
def test_a_retry_reaches_a_newer_version(start_worker, settings, old_worker_stays):
    base = getattr(settings, "DBOS", {})
    settings.DBOS = base | {"APP_VERSION": "1"}
    old = start_worker()
    handles = [leaf.start(f"bad{n}") for n in range(6)]
    wait_until(lambda: set(statuses().values()) == {"ERROR"})
    settings.DBOS = base | {"APP_VERSION": "2"}
    start_worker()
    if not old_worker_stays:
        old.stop()
        settings.DBOS = base
    mark("mended")
    for handle in dbos.retry_many(handles):
        result(handle)
        assert row(handle).application_version == "2"


@pytest.mark.parametrize(
    ("queue", "version"), [("default", "2"), ("dbos.exclusive", "2"), ("mail", None)]
)
def test_a_retry_takes_the_version_of_a_worker_that_serves_its_queue(db, settings, queue, version):
    settings.DBOS = getattr(settings, "DBOS", {}) | {"APP_VERSION": "2"}
    Worker.objects.create(
        id="new", host="box", pid=7, queues=["default"], workflow_names=["planted"], concurrency=1,
        lease_ms=99_999, application_version="2",
    )  # fmt: skip
    plant(["failed"], status="ERROR", queue_name=queue, application_version="1")
    assert row(dbos.retry("failed")).application_version == version


@dbos.workflow(name="retry.medic")
def medic(id):
    return dbos.retry(id or dbos.current().workflow_id).result()


def test_a_body_can_retry_another_workflow(worker):
    handle = leaf.start("bad")
    wait_for_status(handle, "ERROR")
    mark("mended")
    assert result(medic.start(handle.id)) == "bad"
    with pytest.raises(dbos.SelfTarget):
        result(medic.start(None))
    with pytest.raises(dbos.WorkflowNotFound):
        dbos.retry("nobody")


def test_crashed_and_blocked_workflows_go_on_and_their_waiters_hear(worker):
    plant(["crashed"], status="MAX_RECOVERY_ATTEMPTS_EXCEEDED", recovery_attempts=9)
    plant(["blocked"], status="SUSPENDED", reason="blocked", name="nobody has this code")
    plant(["delayed"], status="DELAYED", delay_until_epoch_ms=2**50)
    parked = onlooker.start("blocked")
    wait_for_status(parked, "SUSPENDED")
    in_memory = elsewhere(lambda: result(dbos.handle("blocked")))
    with transaction.atomic():
        WorkflowStatus.objects.filter(pk="blocked").update(name="planted")
        dbos.retry_many(WorkflowStatus.objects.all())
    assert result(dbos.handle("crashed")) == result(parked) == in_memory.result() == "grown"
    assert row("delayed").status == "DELAYED"


def plant_family(size, status="ERROR", **fields):
    children = [f"{size}-{n}" for n in range(size)]
    trace = {"steps": [], "reactions": [], "awaited": children}
    plant([f"{size}"], status=status, failure=trace, **fields)
    plant(children, dict.fromkeys(children, f"{size}"), status="ERROR")
    return children


def test_two_retries_of_one_tree_act_once(transactional_db):
    children = plant_family(2)
    keys = []
    with held_open(lambda: keys.append(row(dbos.retry(children[1], new_keys=True)).run_key)):
        second = elsewhere(lambda: dbos.retry("2", new_keys=True))
        wait_for_lock()
    second.result()
    assert [row(children[1]).run_key] == keys
    assert set(statuses().values()) == {"ENQUEUED"}


def test_a_cancel_that_commits_first_is_seen(transactional_db):
    plant_family(1, "SUSPENDED", reason="blocked")
    with held_open(lambda: dbos.cancel("1")):
        retrying = elsewhere(lambda: dbos.retry("1"))
        wait_for_lock()
    with pytest.raises(dbos.WrongState, match="was cancelled"):
        retrying.result()
    assert statuses() == {"1": "CANCELLED", "1-0": "ERROR"}


def test_a_wide_tree_takes_no_more_statements(db):
    counts = []
    for size in (3, 3000):
        children = plant_family(size)
        with CaptureQueriesContext(connection) as queries:
            dbos.retry(children[0])
        counts.append(len(queries))
    assert counts[1] <= counts[0]
    assert set(statuses().values()) == {"ENQUEUED"}


def test_healing_retries_only_what_failed_and_was_not_compensated(db):
    children = plant_family(4, "SUSPENDED", reason="blocked")
    WorkflowStatus.objects.filter(pk=children[1]).update(undo_id="undo")
    WorkflowStatus.objects.filter(pk=children[2]).update(status="CANCELLED")
    WorkflowStatus.objects.filter(pk=children[3]).delete()
    session = DjangoConnection()
    targets.lock(session, ["4"])
    assert retry_awaited(session, ["4"]) == [children[0]]
    assert statuses() == {"4": "SUSPENDED", "4-0": "ENQUEUED", "4-1": "ERROR", "4-2": "CANCELLED"}
