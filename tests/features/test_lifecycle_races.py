"""Management calls against other connections, real workers, crashes and lost answers."""

import signal
import threading

import pytest
from django.db import connection, connections, transaction

import dbos_django as dbos
from dbos_django.db import transactions
from dbos_django.features.fork import forking
from dbos_django.features.lifecycle import cancelling, targets
from dbos_django.features.start import inserts
from dbos_django.models import WorkflowStatus
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    open_gate,
    result,
    row,
    step_names,
    wait_at_gate,
    wait_for_status,
    wait_until,
)
from tests.support.lifecycle import (
    all_ids,
    elsewhere,
    held_open,
    plant,
    planted,
    statuses,
    wait_for_lock,
)
from tests.support.proxy import Proxy
from tests.support.workers import kill_own_worker

pytestmark = pytest.mark.django_db(transaction=True)


def pause(key):
    """A gate that can stand inside an open transaction."""
    elsewhere(lambda: gate(key)).result()


def hook(module, name, *, before=None, after=None):
    """For a worker's ``prepare``."""
    original = getattr(module, name)

    def hooked(*args, **kwargs):
        if before:
            before(*args)
        answer = original(*args, **kwargs)
        if after:
            after(*args)
        return answer

    setattr(module, name, hooked)


def forks_of(id):
    return list(WorkflowStatus.objects.filter(forked_from=id).values_list("pk", flat=True))


@dbos.workflow
def forker(id):
    return dbos.fork(id).id


@pytest.mark.parametrize("moment", ["before the commit", "after the commit"])
def test_a_crash_gives_one_fork(start_worker, settings, moment):
    settings.DBOS = {"LEASE_SECONDS": 1}

    def doom(db, *args):
        if moment == "before the commit":
            kill_own_worker()
        db.connection.on_commit(kill_own_worker)

    plant(["source"], status="SUCCESS")
    doomed = start_worker(prepare=lambda: hook(forking, "_copy_workflows", after=doom))
    handle = forker.start("source")
    assert doomed.wait() == -signal.SIGKILL
    assert len(forks_of("source")) == (moment == "after the commit")
    start_worker()
    assert [result(handle)] == forks_of("source")


@pytest.mark.parametrize("delivered", [True, False])
def test_a_lost_commit_answer_gives_a_body_one_fork(start_worker, delivered):
    plant(["source"], status="SUCCESS")
    with Proxy() as proxy:
        loss = proxy.lose_answer(after=b"dbos_fork", delivered=delivered)
        start_worker(prepare=proxy.route)
        assert [result(forker.start("source"))] == forks_of("source")
    assert loss.happened == 1


@pytest.mark.parametrize("delivered", [True, False])
@pytest.mark.parametrize("new_id", [None, "chosen"])
def test_a_lost_commit_answer_gives_a_view_one_fork(delivered, new_id):
    plant(["source"], status="SUCCESS")
    with Proxy() as proxy, proxy.routed():
        # Without an id of its own, a fork is one statement, which commits by itself.
        commit = b"COMMIT" if new_id else b"dbos:fork"
        loss = proxy.lose_answer(commit, after=b"dbos:fork", delivered=delivered)
        assert [dbos.fork("source", new_id=new_id).id] == forks_of("source")
    assert loss.happened == 1


def test_a_view_is_told_when_it_cannot_know_whether_its_rewind_happened():
    plant(["source"], status="SUCCESS")
    with Proxy() as proxy, proxy.routed():
        proxy.lose_answer(after=b"dbos:rewind")
        with pytest.raises(dbos.OutcomeUnknown):
            dbos.rewind("source")


@pytest.fixture(params=["read committed", "repeatable read"])
def default_isolation(request):
    def alter(change):
        with connection.cursor() as cursor:
            cursor.execute(f'ALTER DATABASE "{connection.settings_dict["NAME"]}" {change}')
        connections.close_all()

    alter(f"SET default_transaction_isolation = '{request.param}'")
    yield
    alter("RESET default_transaction_isolation")


@dbos.workflow
def idle():
    dbos.recv()


@dbos.workflow
def breeder(depth, child):
    if depth:
        return breeder.using(id="middle").start(depth - 1, child).result()
    # A child with a derived id is started by one statement, and any other by a transaction.
    (idle.using(id=child) if child == "child" else idle).start()
    return dbos.recv()


@pytest.fixture
def hold_commit():
    """The transaction that inserts the child stops inside its COMMIT, with all its locks."""
    with connection.cursor() as cursor:
        cursor.execute("""
            CREATE FUNCTION hold_commit() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
            AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER hold_commit AFTER INSERT ON dbos_workflow_status
            INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.parent_workflow_id = 'middle')
            EXECUTE FUNCTION hold_commit()
        """)
    yield held_open(lambda: connection.cursor().execute("SELECT pg_advisory_xact_lock(1)"))
    with connection.cursor() as cursor:
        cursor.execute("DROP FUNCTION hold_commit CASCADE")


@pytest.mark.parametrize("child", ["child", "middle-1"])
@pytest.mark.parametrize("verb", [dbos.cancel, dbos.delete])
def test_a_child_that_is_being_inserted_is_caught(
    hold_commit, start_worker, default_isolation, verb, child
):
    start_worker()
    with hold_commit:
        breeder.using(id="root").start(1, child)
        wait_for_lock()
        call = elsewhere(lambda: verb("root", children=True))
        wait_for_lock(2)
    assert call.result() == (3 if verb is dbos.delete else ["root", "middle", child])
    assert set(statuses().values()) <= {"CANCELLED"}


@pytest.mark.parametrize(("child", "when"), [("child", "after"), ("middle-1", "before")])
@pytest.mark.parametrize("verb", [dbos.cancel, dbos.delete])
def test_a_child_that_comes_afterwards_is_never_created(
    start_worker, default_isolation, verb, child, when
):
    def stop_short(db, common, rows, *seal):
        if rows[0]["id"] == child:
            pause("unsealed")

    worker = start_worker(prepare=lambda: hook(inserts, "insert", **{when: stop_short}))
    breeder.using(id="root").start(1, child)
    wait_at_gate("unsealed")
    verb("root", children=True)
    open_gate("unsealed")
    assert worker.stop() == 0
    assert all_ids() == ([] if verb is dbos.delete else ["middle", "root"])


@pytest.mark.parametrize("verb", [dbos.cancel, dbos.delete])
def test_a_tree_walk_is_refused_in_a_views_repeatable_read_transaction(verb):
    plant(["root"])
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        with pytest.raises(dbos.UsageError, match="REPEATABLE READ"):
            verb("root", children=True)
        assert statuses() == {"root": "ENQUEUED"}
        assert verb("root")


@dbos.workflow
def duellist(other):
    gate("duel")
    return dbos.cancel(other)


def test_two_workflows_that_cancel_each_other_settle(start_worker):
    def prepare():
        both, met = threading.Barrier(2), []

        def meet(*args):
            if len(met) < 4:
                met.append(True)
                both.wait(30)

        # Each holds the other's row and then needs its own, which is a deadlock.
        hook(targets, "lock", before=meet, after=meet)

    start_worker(prepare=prepare)
    handles = [duellist.using(id="a").start("b"), duellist.using(id="b").start("a")]
    wait_at_gate("duel", 2)
    open_gate("duel")
    wait_until(lambda: all(handle.status().ended for handle in handles))
    loser, winner = sorted(handles, key=lambda handle: handle.status())
    assert (loser.status(), result(winner)) == ("CANCELLED", [loser.id])
    assert step_names(loser) == ["gate"]


@dbos.workflow
def contender(id):
    dbos.cancel(id)
    return "no conflict"


def test_conflicts_in_the_engines_own_sql_are_never_the_workflows(start_worker):
    def conflict(db, *args):
        if not marks("calm"):
            db.connection.cursor().execute("DO 'BEGIN RAISE serialization_failure; END'")

    def prepare():
        transactions.MAX_CONFLICTS = 3
        hook(cancelling, "write_cancellations", after=conflict)

    start_worker(prepare=prepare)
    plant(["target"], status="DELAYED")
    handle = contender.start("target")
    wait_until(lambda: (row(handle).outages or 0) >= 2)
    mark("calm")
    assert result(handle) == "no conflict"
    assert row("target").status == "CANCELLED"


def test_a_body_waits_out_a_view_that_holds_its_target(worker):
    plant(["target"], status="DELAYED")
    with held_open(lambda: dbos.set_attributes("target", {"held": True})):
        handle = contender.start("target")
        wait_until(lambda: row(handle).reason == "passed_on")
    assert (result(handle), row("target").status) == ("no conflict", "CANCELLED")


def test_a_start_waits_for_no_earlier_child_of_its_id(worker):
    plant(["middle-1"], status="DELAYED")
    with held_open(lambda: dbos.set_attributes("middle-1", {"held": True})):
        handle = breeder.using(id="middle").start(0, None)
        wait_until(lambda: row(handle).reason == "passed_on")
    dbos.send(handle.id, "done")
    assert result(handle) == "done"
    assert handle.steps()[0].child_workflow_id.startswith("middle-1-")


@dbos.workflow
def latecomer(place, verb):
    def act():
        pause("about to act")
        getattr(dbos, verb)("target")

    if place == "body":
        getattr(dbos, verb)("target")
    else:
        getattr(dbos, place)(act)()


@pytest.mark.parametrize("place", ["body", "step", "transaction"])
def test_a_caller_that_lost_ownership_changes_nothing(start_worker, place):
    verbs = ["cancel", "resume", "fork", "delete"]

    def prepare():
        if place == "body":
            hook(targets, "lock", before=lambda *args: pause("about to act"))

    worker = start_worker(prepare=prepare)
    plant(["target"], status="DELAYED")
    before = WorkflowStatus.objects.values().get(pk="target")
    handles = [latecomer.start(place, verb) for verb in verbs]
    wait_at_gate("about to act", len(verbs))
    dbos.cancel_many(handles)
    open_gate("about to act")
    assert worker.stop() == 0
    assert list(WorkflowStatus.objects.exclude(status="CANCELLED").values()) == [before]
    assert [handle.steps() for handle in handles] == [[]] * len(verbs)


@dbos.workflow
def ledger(count):
    gate("ledger")
    for n in range(count):
        book("entry", n)


def test_resuming_a_running_workflow_never_gives_two_writers(start_worker):
    start_worker()
    start_worker()
    handle = ledger.start(60)
    for times in (1, 2):
        wait_at_gate("ledger", times)
        dbos.resume(handle.id)
    open_gate("ledger")
    for progress in range(5, 60, 10):
        wait_until(lambda progress=progress: len(marks("entry")) >= progress)
        dbos.resume(handle.id)
    result(handle)
    assert marks("entry") == list(range(60))
    assert step_names(handle) == ["gate", *["book"] * 60]


@dbos.workflow
def collector():
    return list(iter(dbos.recv, "end"))


def test_a_fork_gets_a_message_whose_transaction_is_still_open(worker):
    source = collector.start()
    wait_for_status(source, "SUSPENDED")
    with held_open(lambda: dbos.send(source.id, "in flight")):
        forking = elsewhere(lambda: dbos.fork(source.id))
        wait_for_lock()
    dbos.send(source.id, "end", to_forks=forking.result() is not None)
    assert result(source) == result(forking.result()) == ["in flight"]


def test_forks_of_a_busy_receiver_lose_no_message(worker):
    source = collector.start()
    sending = elsewhere(lambda: [dbos.send(source.id, n, to_forks=True) for n in range(60)])
    forks = [dbos.fork(source.id, dbos.LAST_STEP) for _ in range(12)]
    sending.result()
    dbos.send(source.id, "end", to_forks=True)
    assert [result(handle) for handle in [source, *forks]] == [list(range(60))] * 13


def test_rewinds_of_a_busy_receiver_lose_no_message(worker):
    handle = collector.start()
    sending = elsewhere(lambda: [n for n in range(80) if dbos.send(handle.id, n)])
    for _ in range(8):
        dbos.cancel(handle.id)
        dbos.rewind(handle.id, dbos.LAST_STEP)
    accepted = sending.result()
    dbos.send(handle.id, "end")
    assert result(handle) == accepted


def test_a_fork_that_loses_its_id_to_an_open_start_is_refused():
    plant(["source"], status="SUCCESS")
    with held_open(planted.using(id="wanted").start):
        forking = elsewhere(lambda: dbos.fork("source", new_id="wanted"))
        wait_for_lock()
    with pytest.raises(dbos.WorkflowExists):
        forking.result()
    assert forks_of("source") == []
