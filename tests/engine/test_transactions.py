"""The transactional helper: conflicts, lost answers, outages and Django's connection handling."""

import contextlib

import pytest
from django.db import IntegrityError, OperationalError, connection, transaction

import dbos_django as dbos
from dbos_django.models import Notification, WorkflowStatus
from tests.app.models import Account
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
    wait_until,
)


def sql(text):
    with connection.cursor() as cursor:
        cursor.execute(text)
        return cursor.fetchone()[0] if cursor.description else None


def fail_with(code):
    sql(f"DO $$ BEGIN RAISE EXCEPTION 'staged' USING ERRCODE = '{code}'; END $$")


@dbos.workflow
def inbox():
    return dbos.recv()


@dbos.transaction
def pay():
    mark("paid")
    transaction.on_commit(lambda: mark("hook"))
    return "receipt"


@dbos.workflow
def one_of_each(target):
    receipt = pay()
    note("noted")
    dbos.write_stream("log", "once")
    dbos.set_event("key", "once")
    dbos.send(target, "once")
    dbos.send(target, "with a key", idempotency_key="key")
    inbox.start()
    inbox.using(id="named").start()
    return receipt


@pytest.mark.parametrize("delivered", [True, False])
@pytest.mark.parametrize(
    ("request_", "after"),
    [
        (b"COMMIT", b"app_effect"),
        (b"COMMIT", b"dbos_send"),
        (b"COMMIT", b"dbos_start_one"),
        (b"dbos_start_child", b""),
        (b"dbos_append_in_batch", b""),
        (b"dbos_set_event_in_batch", b""),
        (b"dbos_send_in_batch", b""),
        (b"dbos_write_steps", b""),
        (b"dbos_write_endings", b""),
        (b"dbos_claim", b""),
    ],
)
def test_a_lost_answer_is_replayed_and_not_repeated(
    start_worker, proxy, request_, after, delivered
):
    target = inbox.using(delay=3600).start()
    loss = proxy.lose_answer(request_, after=after, delivered=delivered)
    handle = one_of_each.start(target.id)
    worker = start_worker(prepare=proxy.route)
    assert result(handle) == "receipt"
    assert loss.happened == 1
    assert [len(marks(key)) for key in ("paid", "hook", "noted")] == [1, 1, 1]
    assert (Notification.objects.count(), WorkflowStatus.objects.count()) == (2, 4)
    assert (row(handle).recovery_attempts, row(handle).stream_values.count()) == (0, 1)
    wait_until(lambda: f"{handle.id!r} succeeded" in worker.log)


def test_outside_a_workflow_a_lost_answer_is_repeated_safely_or_reported(proxy):
    with proxy.routed():
        losses = [proxy.lose_answer(b"dbos:start"), proxy.lose_answer(b"dbos:send")]
        handle = inbox.using(id="once", id_reuse="reject").start()
        assert (handle.created, dbos.send("once", 1)) == (True, True)
        losses.append(proxy.lose_answer(b"dbos:cancel"))
        with pytest.raises(dbos.OutcomeUnknown):
            dbos.cancel("once")
    assert [loss.happened for loss in losses] == [1, 1, 1]
    assert (Notification.objects.count(), handle.status()) == (1, "CANCELLED")


def test_an_unreachable_database_is_an_ordinary_error_outside_a_workflow(proxy):
    proxy.down = True
    with proxy.routed(), pytest.raises(OperationalError):
        inbox.start()


def test_an_outage_never_reaches_a_workflows_code(start_worker, proxy, tmp_path):
    @dbos.step
    def until_down():
        (tmp_path / "running").touch()
        wait_until((tmp_path / "down").exists)

    @dbos.workflow
    def through_outage():
        try:
            book("before")
            until_down()
            return pay()
        except Exception as error:
            return repr(error)

    worker = start_worker(prepare=proxy.route)
    handle = through_outage.start()
    wait_until((tmp_path / "running").exists)
    proxy.down = True
    proxy.drop_connections()
    (tmp_path / "down").touch()
    wait_until(lambda: "checkpoint writer has a database error" in worker.log)
    proxy.down = False
    assert result(handle) == "receipt"
    assert (len(marks("paid")), row(handle).claims) == (1, 1)


def test_a_connection_that_died_between_steps_fails_neither(start_worker, tmp_path):
    @dbos.workflow
    def twice():
        note("backend", dbos.step(sql, name="pid")("SELECT pg_backend_pid()"))
        dbos.step(wait_until, name="wait")(flag.exists)
        return note("after", 1)

    flag = tmp_path / "killed"
    start_worker()
    handle = twice.start()
    wait_until(lambda: len(handle.steps()) == 2)
    (pid,) = marks("backend")
    assert sql(f"SELECT pg_terminate_backend({pid}, 30000)")
    flag.touch()
    assert result(handle) == 1


def outcome_of(start_worker, fn, **options):
    """Runs a function as a @transaction step, and gives what the workflow saw."""
    step = dbos.transaction(fn, **options)

    def body():
        try:
            return step()
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    handle = dbos.workflow(body, name=f"outcome of {fn.__qualname__}").start()
    start_worker()
    return result(handle)


@pytest.mark.parametrize("code", ["40001", "40P01"])
def test_conflicts_are_retried_whole(start_worker, code):
    tries = []

    def contended():
        tries.append(mark("write"))
        if len(tries) < 4:
            fail_with(code)
        return len(tries), dbos.current().attempt

    assert outcome_of(start_worker, contended) == (4, 1)
    assert len(marks("write")) == 1


def test_a_conflict_that_never_ends_is_the_steps_error(start_worker):
    def hopeless():
        fail_with("40001")

    assert outcome_of(start_worker, hopeless).startswith("TransactionConflict")


def test_a_deferred_constraint_fails_the_step(start_worker):
    def dangling():
        Account.objects.create(name="orphan", parent_id=404)

    assert outcome_of(start_worker, dangling).startswith("IntegrityError")
    assert not Account.objects.exists()


@pytest.mark.parametrize(
    "swallowed", [lambda: Account.objects.create(name=None), lambda: sql("SELECT 1/0")]
)
def test_a_swallowed_database_error_fails_the_step(start_worker, swallowed):
    def careless():
        mark("write")
        with contextlib.suppress(Exception):
            swallowed()

    assert "caught a database error" in outcome_of(start_worker, careless)
    assert not marks("write")


def test_a_hook_that_raises_undoes_nothing_and_stops_no_other(start_worker):
    def hooked():
        mark("write")
        transaction.on_commit(lambda: fail_with("40001"))
        transaction.on_commit(lambda: mark("hook", len(marks("write"))))
        return "done"

    assert outcome_of(start_worker, hooked) == "done"
    assert marks("hook") == [1]


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_a_transaction_has_the_isolation_that_it_asks_for(start_worker, isolation):
    def level():
        return sql("SHOW transaction_isolation")

    assert outcome_of(start_worker, level, isolation=isolation) == isolation


def test_calls_inside_a_transaction_step_share_its_fate(start_worker):
    def regretful():
        inbox.start()
        dbos.set_event("key", 1)
        raise IntegrityError("no")

    assert outcome_of(start_worker, regretful) == "IntegrityError: no"
    assert WorkflowStatus.objects.get().events.count() == 0


def test_a_long_transaction_step_holds_up_no_cancel_and_then_commits_nothing(
    start_worker, tmp_path
):
    @dbos.transaction
    def slow():
        mark("write")
        inbox.start()
        dbos.set_event("progress", 0)
        dbos.write_stream("log", 0)
        (tmp_path / "in").touch()
        wait_until((tmp_path / "cancelled").exists)

    handle = dbos.workflow(lambda: slow(), name="slow transaction").start()  # noqa: PLW0108
    worker = start_worker()
    wait_until((tmp_path / "in").exists)
    assert dbos.cancel(handle.id) == [handle.id]
    (tmp_path / "cancelled").touch()
    assert worker.stop() == 0
    assert (marks("write"), step_names(handle), WorkflowStatus.objects.count()) == ([], [], 1)


def test_a_step_that_has_lost_its_workflow_can_send_nothing(start_worker):
    @dbos.step
    def late_sender(to):
        gate("k")
        try:
            dbos.send(to, "too late")
        finally:
            mark("tried")

    target = inbox.using(delay=3600).start()
    handle = dbos.workflow(lambda: late_sender(target.id), name="late sender").start()
    start_worker()
    wait_at_gate("k")
    dbos.cancel(handle.id)
    open_gate("k")
    wait_until(lambda: marks("tried"))
    assert not Notification.objects.exists()


def test_a_durable_call_inside_a_bodys_atomic_is_refused(start_worker):
    @dbos.workflow
    def wrapped():
        with transaction.atomic():
            note("never")

    start_worker()
    with pytest.raises(dbos.UsageError, match="inside atomic"):
        result(wrapped.start())
    assert not marks("never")


def test_the_query_log_does_not_grow_under_debug(start_worker, settings):
    settings.DEBUG = True

    @dbos.workflow
    def logged():
        note("a")
        book("b")
        return dbos.step(lambda: len(connection.queries), name="count")()

    start_worker()
    assert result(logged.start()) == 0
