"""Child workflows, deadlines and compensation."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import User

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    note,
    open_gate,
    result,
    row,
    step_names,
    wait_at_gate,
    wait_for_status,
    wait_until,
)

DAY = timedelta(days=1)


@dbos.workflow
def child(delay=0, fail=False):
    dbos.sleep(delay)
    if fail:
        raise KeyError(delay)
    return delay


@dbos.workflow
def parent(**options):
    try:
        return child.using(**options)(DAY.total_seconds())
    except dbos.WorkflowError as error:
        return type(error).__name__


@dbos.workflow
def tree(depth):
    return 1 + sum(dbos.gather(tree.start_many([(depth - 1,)] * 3))) if depth else 1


@dbos.step(name="undo")
def undo(what):
    mark("undone", what)
    if what == "bad":
        raise OSError(what)


@dbos.workflow
def saga(*things):
    for thing in things:
        dbos.compensate(undo, thing)
        book("done", thing)
    if dbos.recv() == "fail":
        raise ValueError("failed")


def test_a_child_has_a_derived_id_and_its_parents_subjects(db):
    user = User.objects.create(username="ann")
    handle = parent.using(id="p", subject=user).start()
    testing.advance(2 * DAY)
    assert handle.result() == 86400
    assert [(s.function_name, s.child_workflow_id) for s in handle.steps()] == [
        (child.name, "p-1"),
        ("DBOS.getResult", "p-1"),
    ]
    assert {w.pk for w in WorkflowStatus.objects.about(user)} == {"p", "p-1"}


def test_a_taken_derived_id_gets_a_suffix_and_never_the_old_child(db):
    child.using(id="p-1").start(5)
    assert testing.run(parent.using(id="p")) == 86400
    assert dbos.handle("p").steps()[0].child_workflow_id.startswith("p-1-")


def test_ids_stay_within_the_limit_however_deep_the_tree(db):
    @dbos.workflow
    def chain(depth):
        return chain(depth - 1) + 1 if depth else 0

    assert testing.run(chain.using(id="x" * 230), 30) == 30
    assert max(len(w.pk) for w in WorkflowStatus.objects.all()) <= 255


def crash_out(id):
    WorkflowStatus.objects.filter(pk=id).update(
        recovery_attempts=99, on_trial=True, status="ENQUEUED"
    )


@pytest.mark.parametrize(
    ("end", "seen"),
    [
        (dbos.cancel, "WorkflowCancelled"),
        (dbos.delete, "WorkflowNotFound"),
        (crash_out, "TooManyRecoveries"),
        (lambda id: testing.advance(3600), "DeadlineExceeded"),
    ],
)
def test_every_way_a_child_can_end_wakes_its_parent(db, end, seen):
    handle = parent.using(id="p").start(timeout=600)
    testing.drain()
    assert handle.why() == "Waiting for the result of 'p-1'."
    end("p-1")
    testing.drain()
    assert handle.result() == seen


def test_a_child_inherits_the_deadline_unless_it_is_detached(db):
    @dbos.workflow(timeout=60)
    def hurried():
        child.using(id="bound", timeout=DAY).start(3600)
        child.using(id="free", timeout=None).start(3600)
        dbos.recv()

    handle = hurried.start()
    testing.advance(120)
    assert [row(id).status for id in (handle.id, "bound", "free")] == [
        "CANCELLED",
        "CANCELLED",
        "SUSPENDED",
    ]
    with pytest.raises(dbos.DeadlineExceeded):
        handle.result()
    assert "timeout passed" in handle.why()


def test_a_timeout_counts_from_the_first_run_and_a_moment_does_not(db):
    counted = child.using(delay=DAY, timeout=60).start(30)
    fixed = child.using(delay=DAY, timeout=testing.now() + timedelta(hours=1)).start()
    testing.advance(2 * DAY)
    assert (counted.status(), fixed.status()) == ("SUCCESS", "CANCELLED")


def test_gather_replays_its_parent_a_bounded_number_of_times(db):
    @dbos.workflow
    def fan_out():
        return dbos.gather(child.start(n * 100) for n in range(1, 31))

    handle = fan_out.start()
    testing.advance(DAY)
    assert handle.result() == [n * 100 for n in range(1, 31)]
    assert row(handle).claims == 2


def test_gather_fails_fast_or_returns_exceptions(db):
    @dbos.workflow
    def mixed():
        began = dbos.now()
        handles = [child.start(86400), child.start(10, fail=True)]
        with pytest.raises(KeyError):
            dbos.gather(handles)
        waited = dbos.now() - began
        return (
            waited < DAY / 2,
            list(map(repr, dbos.gather(handles, return_exceptions=True))),
            dbos.gather([]),
        )

    assert testing.run(mixed) == (True, ["86400", "KeyError(10)"], [])


def test_waiting_for_ones_own_result_is_refused(db):
    @dbos.workflow
    def narcissus():
        dbos.handle(dbos.current().workflow_id).result()

    with pytest.raises(dbos.SelfTarget):
        testing.run(narcissus)


def test_a_tree_deeper_and_wider_than_the_pool_finishes(start_worker):
    start_worker("--concurrency", "4")
    assert result(tree.start(5)) == 364


@pytest.mark.parametrize(
    "end", [lambda id: dbos.send(id, "fail"), dbos.cancel, lambda id: testing.advance(DAY)]
)
def test_compensations_run_last_first_on_failure_cancel_and_timeout(db, end):
    handle = saga.using(id="s", timeout=3600).start("a", "b")
    testing.drain()
    assert not marks("undone"), "Parking is no failure"
    end("s")
    testing.drain()
    assert marks("undone") == ["b", "a"]
    assert (row(handle).undo_id, dbos.handle("s-undo").status()) == ("s-undo", "SUCCESS")


def test_success_and_a_pause_compensate_nothing(db):
    handle = saga.start("a")
    testing.drain()
    dbos.cancel(handle.id, compensate=False)
    testing.drain()
    dbos.resume(handle.id)
    dbos.send(handle.id, "fine")
    testing.drain()
    assert (handle.status(), marks("undone"), marks("done")) == ("SUCCESS", [], ["a"])


def test_a_failing_compensation_stops_no_other_and_fails_the_undo(db):
    handle = saga.using(id="s").start("a", "bad", "c")
    testing.drain()
    dbos.cancel(handle.id)
    with pytest.raises(dbos.WrongState, match="s-undo"):
        dbos.resume(handle.id)
    dbos.delete(handle.id)  # The undo has its own copy of the plan.
    testing.drain()
    assert marks("undone") == ["c", "bad", "a"]
    assert dbos.handle("s-undo").why() == "Failed with OSError in the step undo."


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: dbos.compensate(print), "needs a @step"),
        (lambda: dbos.compensate(dbos.step(print)), "top of a module"),
        (lambda: dbos.compensate(undo), "missing a required argument"),
        (lambda: dbos.compensate(undo, object()), "object"),
    ],
)
def test_a_compensation_that_could_not_run_is_refused_at_once(db, register, message):
    with pytest.raises(ValueError, match=message):
        testing.run(dbos.workflow(register, name=f"compensate {message}"))


def test_an_undo_waits_for_the_step_that_was_running(start_worker):
    @dbos.step
    def slow_charge():
        gate("charge")
        mark("undone", "charged")

    @dbos.workflow
    def charging():
        dbos.compensate(undo, "refunded")
        slow_charge()

    start_worker()
    charging.using(id="c").start()
    wait_at_gate("charge")
    dbos.cancel("c")
    since = row("c-undo").delay_until_epoch_ms
    wait_until(lambda: row("c-undo").delay_until_epoch_ms > since + 1500, "the hold to be renewed")
    assert "running step to return" in dbos.handle("c-undo").why()
    open_gate("charge")
    result(dbos.handle("c-undo"))
    assert marks("undone") == ["charged", "refunded"]


def test_compensation_survives_a_crash_and_a_stop_sets_off_none(start_worker, settings):
    settings.DBOS = {"LEASE_SECONDS": 1}

    @dbos.workflow
    def interrupted():
        dbos.compensate(note, "undone", "first")
        dbos.compensate(gate, "undo")
        dbos.compensate(book, "undone", "last")
        gate("work")
        raise ValueError

    handle = interrupted.using(id="i").start()
    stopped = start_worker("--grace", "0")
    wait_at_gate("work")
    stopped.stop()
    assert (handle.status(), row(handle).undo_id) == ("ENQUEUED", None)
    open_gate("work")
    killed = start_worker()
    wait_at_gate("undo")
    killed.kill()
    open_gate("undo")
    start_worker()
    wait_for_status(dbos.handle("i-undo"), "SUCCESS")
    assert marks("undone") == ["last", "first"]
    assert step_names(dbos.handle("i-undo")) == ["book", "gate", "note"]


def test_resuming_a_paused_tree_resumes_what_was_cancelled_with_it(db):
    @dbos.workflow
    def family():
        child.using(id="earlier").start(3600)
        return parent()

    handle = family.start()
    testing.drain()
    dbos.cancel("earlier")
    testing.advance(1)
    assert len(dbos.cancel(handle.id, children=True)) == 3
    dbos.resume(handle.id)
    testing.advance(2 * DAY)
    assert (handle.result(), row("earlier").status) == (86400, "CANCELLED")
