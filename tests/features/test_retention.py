"""Retention and erasure: what goes, what stays, and who wins a race with a prune."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from django.apps import apps
from django.db import connection
from django.db.models import F

import dbos_django as dbos
from dbos_django import testing
from dbos_django.db import clock
from dbos_django.db.worker_connection import WorkerConnection
from dbos_django.features.retention import PrunePass
from dbos_django.models import QueueState, WorkflowStatus
from dbos_django.worker import pruner
from tests.app.models import Account
from tests.support.common import book, note, result, row, wait_until
from tests.support.lifecycle import all_ids, elsewhere, held_open, plant, wait_for_lock

pytestmark = pytest.mark.django_db(transaction=True)

DAY = 86_400_000


@dbos.workflow
def leaf(value=None):
    return note("leaf", value)


@dbos.workflow
def waiting():
    return dbos.recv()


@dbos.workflow
def family(child="tests.features.test_retention.leaf"):
    dbos.named(child).start()


@dbos.workflow
def reads_late(child_id):
    child = leaf.using(id=child_id).start("late")
    dbos.recv("read")
    value = child.result()
    dbos.recv("end")
    return value


@dbos.workflow
def undone():
    dbos.compensate(book, "undo")
    dbos.recv()


def age(*ids, days=2):
    rows = WorkflowStatus.objects.filter(pk__in=ids) if ids else WorkflowStatus.objects
    rows.update(completed_at=F("completed_at") - days * DAY)


class CountingLink(WorkerConnection):
    def __init__(self):
        super().__init__("test")
        self.statements = []
        self.before = {}

    def run(self, statement, /, **parameters):
        self.before.pop(statement.name, lambda: None)()
        self.statements.append(statement.name)
        return super().run(statement, **parameters)


@pytest.fixture
def link():
    with closing(CountingLink()) as link:
        yield link


def prune(link, going_on=None, **options):
    walk = going_on or PrunePass(link, **options)
    while walk.advance(clock.now(link) - DAY):
        pass
    return walk.deleted


def rows_left():
    models = apps.get_app_config("dbos_django").get_models()
    ours = [model for model in models if model is not QueueState]
    return {model.__name__: count for model in ours if (count := model.objects.count())}


def test_only_what_ended_long_enough_ago_goes(link):
    for id in ("old", "young"):
        leaf.using(id=id).start()
    waiting.using(id="live").start()
    testing.drain()
    age("old")
    assert prune(link) == 1
    assert all_ids() == ["live", "young"]


def test_a_tree_goes_whole_once_its_last_member_is_old(link):
    family.using(id="root").start(waiting.name)
    testing.drain()
    age(days=5)
    walk = PrunePass(link)
    assert prune(link, walk) == 0
    dbos.send("root-1", "go")
    testing.drain()
    assert prune(link) == 0
    age("root-1")
    assert prune(link) == 2
    assert rows_left() == {}


def test_a_pass_comes_back_to_a_tree_through_its_last_member(link):
    plant(["root", "late"], {"late": "root"}, status="SUCCESS")
    age("root", days=5)
    age("late", days=0.5)
    walk = PrunePass(link)
    assert prune(link, walk) == 0
    walk.advance(clock.now(link))
    assert all_ids() == []


def test_an_old_child_stays_while_its_parent_lives(link):
    reads_late.using(id="parent").start("child")
    testing.drain()
    age()
    assert prune(link) == 0


def test_a_tree_stays_until_its_undo_has_ended(link):
    handle = undone.start()
    testing.drain()
    dbos.cancel(handle.id)
    age()
    assert prune(link) == 0
    testing.drain()
    age()
    assert prune(link) == 2


@pytest.mark.parametrize("holder", ["found the id taken", "is a fork"])
def test_an_unread_handle_keeps_a_tree(link, holder):
    if holder == "is a fork":
        reads_late.using(id="source").start("child")
        testing.drain()
        dbos.cancel("source")
        dbos.fork("source", 2, new_id="holder")
    else:
        leaf.using(id="child").start("late")
        reads_late.using(id="holder").start("child")
    testing.drain()
    age()
    assert prune(link) == 0
    dbos.send("holder", None, "read")
    testing.drain()
    prune(link)
    assert all_ids() == ["holder"]
    dbos.send("holder", None, "end")
    testing.drain()
    assert dbos.handle("holder").result() == "late"


@dbos.workflow
def forks_and_reads_late(id):
    fork = dbos.fork(id, new_id="fork")
    dbos.recv()
    return fork.result()


def test_the_handle_that_a_fork_returns_counts(link):
    leaf.using(id="source").start(7)
    holder = forks_and_reads_late.using(id="holder").start("source")
    testing.drain()
    age()
    prune(link)
    assert all_ids() == ["fork", "holder"]
    dbos.send("holder", None)
    testing.drain()
    assert holder.result() == 7


@dbos.workflow
def awaits(id):
    return dbos.handle(id).result()


def test_a_waiter_that_has_not_been_woken_keeps_a_tree(link):
    waiting.using(id="target").start()
    awaits.start("target")
    testing.drain()
    dbos.cancel("target")
    age()
    assert prune(link) == 0


def test_a_child_whose_parent_is_gone_is_a_root(link):
    plant(["orphan", "below"], {"orphan": "gone", "below": "orphan"}, status="ERROR")
    age()
    assert prune(link) == 2


def test_the_root_decides_whose_tree_it_is(link, settings):
    settings.DBOS = {"APP_NAME": "shop"}
    parents = {"ours-1": "ours", "theirs-1": "theirs"}
    plant(["ours", "ours-1", "theirs", "theirs-1", "unnamed"], parents, status="SUCCESS")
    for name, ids in {"shop": ["ours", "theirs-1"], "crm": ["theirs", "ours-1"]}.items():
        WorkflowStatus.objects.filter(pk__in=ids).update(application_name=name)
    age()
    age("ours")
    prune(link)
    assert all_ids() == ["theirs", "theirs-1"]


def spread_endings():
    with connection.cursor() as cursor:
        cursor.execute("UPDATE dbos_workflow_status SET completed_at = position")


def test_a_dry_run_counts_what_a_real_one_deletes_in_small_transactions(link):
    ids = [f"{n:02}" for n in range(60)]
    plant(ids, {id: ids[n % 10] for n, id in enumerate(ids) if n >= 10}, status="SUCCESS")
    plant(["live"], {"live": "00"})
    WorkflowStatus.objects.exclude(pk="live").update(completed_at=F("position"))
    assert prune(link, size=12, dry_run=True) == 54
    assert len(all_ids()) == 61
    assert prune(link, size=12) == 54
    assert link.statements.count("delete") >= 54 / 12
    assert len(all_ids()) == 7


def test_what_must_stay_is_read_once(link):
    children = [f"child-{n}" for n in range(100)]
    plant(["root", *children], dict.fromkeys(children, "root"), status="SUCCESS")
    spread_endings()
    plant(["live"], {"live": "root"})
    walk = PrunePass(link, size=10)
    assert prune(link, walk) == 0
    assert link.statements.count("prune_trees") == 1
    for _ in range(3):
        prune(link, walk)
    assert walk.seen == 101


@pytest.mark.parametrize("rival", [dbos.resume, dbos.rewind])
@pytest.mark.parametrize("member", ["root", "child"])
def test_a_rerun_that_lands_just_before_the_locks_keeps_the_tree(link, rival, member):
    plant(["root", "child", "other"], {"child": "root"}, status="CANCELLED")
    age()
    link.before["lock_for_update_skip_locked"] = lambda: rival(member)
    assert prune(link) == 1
    assert all_ids() == ["child", "root"]


@pytest.mark.parametrize("member", ["root", "child"])
def test_a_prune_does_not_wait_for_an_open_resume(link, member):
    plant(["root", "child", "other"], {"child": "root"}, status="CANCELLED")
    age()
    with held_open(lambda: dbos.resume(member)):
        assert prune(link) == 1
    assert all_ids() == ["child", "root"]
    assert row(member).status == "ENQUEUED"


def test_a_resume_that_comes_too_late_is_told_so(link):
    plant(["root", "child"], {"child": "root"}, status="CANCELLED")
    age()
    resumes = []

    def resume_meanwhile():
        resumes.append(elsewhere(lambda: dbos.resume("child")))
        wait_for_lock()

    link.before["delete"] = resume_meanwhile
    assert prune(link) == 2
    with pytest.raises(dbos.WorkflowNotFound):
        resumes[0].result()
    assert rows_left() == {}


def test_several_pruners_share_the_work():
    ids = [str(n) for n in range(1500)]
    plant(ids, {id: str(n % 300) for n, id in enumerate(ids) if n >= 300}, status="SUCCESS")
    spread_endings()

    def one_pruner(_):
        with closing(WorkerConnection("test")) as link:
            return prune(link, size=50)

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(one_pruner, range(4))) == 1500
    assert rows_left() == {}


def test_the_service_opens_no_connection_while_retention_is_unset():
    plant(["old"], status="SUCCESS")
    age(days=10_000)
    with closing(pruner.Pruner()) as service:
        service.turn()
        assert not service._db.is_open
    assert all_ids() == ["old"]


def test_the_service_starts_over_for_what_it_had_to_leave(settings, monkeypatch):
    settings.DBOS = {"RETENTION": timedelta(days=1)}
    plant(["busy"], status="SUCCESS")
    age()
    now = [0]
    monkeypatch.setattr(pruner, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with closing(pruner.Pruner()) as service:
        with held_open(lambda: dbos.set_attributes("busy", {"a": 1})):
            service.turn()
        service.turn()
        assert all_ids() == ["busy"]
        now[0] += 60
        service.turn()
    assert all_ids() == []


def test_workers_prune_beside_live_traffic(settings, start_worker):
    settings.DBOS = {"RETENTION": timedelta(days=1)}
    plant([str(n) for n in range(2500)], status="SUCCESS")
    age()
    start_worker()
    start_worker()
    handles = leaf.start_many((n,) for n in range(20))
    assert [result(handle) for handle in handles] == list(range(20))
    wait_until(lambda: WorkflowStatus.objects.count() == 20, "the old workflows to go")


@dbos.step(retries=1, retry_delay=0)
def flaky():
    if dbos.current().attempt == 1:
        raise ConnectionError


@dbos.workflow
def busy_life(depth):
    dbos.compensate(book, "undo")
    flaky()
    dbos.set_event("address", "1 High Street")
    dbos.write_stream("log", "1 High Street")
    leaf("1 High Street")
    if depth:
        busy_life(depth - 1)
    dbos.recv()


def test_erasing_a_customer_leaves_no_row():
    customer = Account.objects.create(name="erased")
    for id in ("live", "cancelled"):
        busy_life.using(id=id, subject=customer).start(2)
    testing.drain()
    dbos.send("live", "1 High Street", "unread")
    dbos.cancel("cancelled", children=True)
    dbos.fork("live", dbos.LAST_STEP)
    assert len(rows_left()) >= 11
    count = WorkflowStatus.objects.count()
    assert WorkflowStatus.objects.about(customer).delete()[0] == count
    assert rows_left() == {}


def test_erasure_catches_a_child_that_is_being_inserted():
    customer = Account.objects.create(name="erased")
    waiting.using(id="parent", subject=customer).start()

    def insert_child():
        waiting.using(id="child", subject=customer).start()
        WorkflowStatus.objects.filter(pk="child").update(parent_workflow_id="parent")
        dbos.set_attributes("parent", {"held": True})

    plant(["unrelated"], {"unrelated": "parent"})
    with held_open(insert_child):
        erasure = elsewhere(WorkflowStatus.objects.about(customer).delete)
        wait_for_lock()
    assert erasure.result()[0] == 2
    assert all_ids() == ["unrelated"]
