"""Step timeouts, and G9: whoever depends on an aborted run is told."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, connections

import dbos_django as dbos
from dbos_django import testing
from dbos_django.engine import scope
from dbos_django.engine.alarms import alarms
from dbos_django.models import WorkflowStatus
from tests.support.common import (
    mark,
    marks,
    note,
    result,
    row,
    step_names,
    wait_at_gate,
    wait_until,
)
from tests.support.lifecycle import elsewhere
from tests.support.workers import freeze, set_lease


def long_query():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(120)")


def queries_asleep():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event = 'PgSleep'"
        )
        return cursor.fetchone()[0]


@pytest.fixture(autouse=True)
def _end_leftover_queries(transactional_db):
    """Postgres goes on with the query of a worker that a test has killed."""
    yield
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event = 'PgSleep'"
        )


@dbos.step
def attentive():
    here, called = dbos.current(), []
    here.on_abort(lambda: called.append("callback"))
    dbos.write_stream("log", "begun")
    mark("reached step")
    assert here.aborted.wait(60)
    mark("told", wait_until(lambda: called))


@dbos.workflow
def abortable():
    attentive()
    note("went on")


def pass_deadline(id):
    WorkflowStatus.objects.filter(pk=id).update(workflow_deadline_epoch_ms=1)


@pytest.mark.parametrize(
    ("abort", "error"),
    [
        (dbos.cancel, dbos.WorkflowCancelled),
        (dbos.delete, dbos.WorkflowNotFound),
        (pass_deadline, dbos.DeadlineExceeded),
    ],
)
def test_an_abort_reaches_the_step_and_every_waiter(worker, abort, error):
    handle = abortable.using(timeout=3600).start()
    wait_at_gate("step")
    stream = dbos.read_stream(handle.id, "log", timeout=30)
    assert next(stream) == "begun"

    def waiter(fn):
        try:
            return fn()
        finally:
            connections.close_all()

    waits = [
        lambda: result(handle),
        lambda: dbos.get_event(handle.id, "k", 30),
        lambda: next(stream),
    ]
    with ThreadPoolExecutor() as threads:
        waiters = [threads.submit(waiter, wait) for wait in waits]
        abort(handle.id)
    assert [type(w.exception()) for w in waiters] == [error, error, dbos.StreamAborted]
    assert wait_until(lambda: marks("told")) == [["callback"]]
    assert worker.stop() == 0
    assert not marks("went on")


def test_a_cancel_is_announced_and_not_left_to_the_poll(start_worker, monkeypatch):
    monkeypatch.setattr("dbos_django.worker.queue_poller._AUDIT_SECONDS", 3600)
    start_worker()
    handle = abortable.start()
    wait_at_gate("step")
    dbos.cancel(handle.id)
    assert wait_until(lambda: marks("told"))


def test_a_takeover_aborts_the_old_owners_step(start_worker):
    frozen = start_worker()
    abortable.start()
    wait_at_gate("step")
    freeze(frozen)
    set_lease(frozen, 0)
    start_worker()
    wait_at_gate("step", times=2)
    frozen.signal(signal.SIGCONT)
    assert wait_until(lambda: marks("told")) == [["callback"]]


async def async_query():
    await sync_to_async(long_query)()


@pytest.mark.parametrize(
    "step", [dbos.step(long_query), dbos.transaction(long_query), dbos.step(async_query)]
)
def test_a_cancel_stops_the_steps_running_query(start_worker, step):
    handle = dbos.workflow(lambda: step(), name="querying").start()  # noqa: PLW0108
    worker = start_worker()
    wait_until(queries_asleep)
    dbos.cancel(handle.id)
    wait_until(lambda: not queries_asleep())
    assert worker.stop() == 0
    assert step_names(handle) == []


async def async_sleep():
    await asyncio.sleep(120)


def wait_for_event():
    dbos.get_event(dbos.current().workflow_id, "never")


@pytest.mark.parametrize("fn", [long_query, async_query, async_sleep, wait_for_event])
def test_each_attempt_has_its_own_timeout(start_worker, monkeypatch, fn):
    step = dbos.step(fn, timeout=0.2, retries=1, retry_delay=0)
    set_alarm = alarms.set

    def set_once_the_query_runs(attempt, seconds):
        """A plain step's query that began after the timeout would be left to run."""

        def watch():
            wait_until(queries_asleep)
            set_alarm(attempt, seconds)

        elsewhere(watch)

    if fn in (long_query, async_query):
        monkeypatch.setattr(alarms, "set", set_once_the_query_runs)

    @dbos.workflow
    def timed():
        with pytest.raises(dbos.StepTimeout, match=r"0\.2 s"):
            step()
        return note("after", "usable")

    handle = timed.start()
    start_worker()
    assert result(handle) == "usable"
    assert row(handle).attempts.count() == 1


def run_out_of_time():
    """Rings the step's alarm now. Returns once the engine has cancelled what it will cancel."""
    told = threading.Event()
    dbos.current().on_abort(told.set)
    alarms.set(scope.current.get(), 0)
    assert told.wait(30)


def test_a_result_that_comes_after_the_timeout_is_discarded_and_the_step_is_retried(db):
    @dbos.step(timeout=3600, retries=3, retry_delay=0)
    def late():
        if (attempt := dbos.current().attempt) < 3:
            run_out_of_time()
        mark("returned", attempt)
        if attempt == 1:
            raise OSError
        return attempt

    assert testing.run(dbos.workflow(lambda: late(), name="late success")) == 3  # noqa: PLW0108
    assert marks("returned") == [1, 2, 3]


def test_a_query_that_cleans_up_after_an_abort_is_not_cancelled(db, monkeypatch):
    cancel = scope.RunningStep._cancel_queries

    def late(self):
        time.sleep(0.2)  # As a loaded machine may.
        cancel(self)

    monkeypatch.setattr(scope.RunningStep, "_cancel_queries", late)

    @dbos.step(timeout=3600)
    def tidy():
        alarms.set(scope.current.get(), 0)
        assert dbos.current().aborted.wait(30)
        connection.cursor().execute("SELECT pg_sleep(0.4)")
        mark("tidied")

    with pytest.raises(dbos.StepTimeout):
        testing.run(dbos.workflow(lambda: tidy(), name="tidying"))  # noqa: PLW0108
    assert marks("tidied")


def test_a_retry_waits_a_moment_for_the_thread_of_an_async_step(start_worker, monkeypatch):
    monkeypatch.setattr("dbos_django.engine.alarms.GRACE_SECONDS", 30)

    def blocking():
        here = dbos.current()
        mark("order", f"in {here.attempt}")
        run_out_of_time()
        wait_until(lambda: marks(f"cancelled {here.attempt}"))
        mark("order", f"out {here.attempt}")

    @dbos.step(timeout=3600, retries=1, retry_delay=0)
    async def threaded():
        try:
            await asyncio.to_thread(blocking)
        finally:
            await sync_to_async(mark)(f"cancelled {dbos.current().attempt}")

    handle = dbos.workflow(lambda: threaded(), name="threaded").start()  # noqa: PLW0108
    start_worker()
    with pytest.raises(dbos.StepTimeout):
        result(handle)
    assert marks("order") == ["in 1", "out 1", "in 2", "out 2"]


def test_a_query_that_a_transaction_begins_after_its_timeout_is_cancelled_too(start_worker):
    @dbos.transaction(timeout=3600)
    def late_query():
        run_out_of_time()
        long_query()

    handle = dbos.workflow(lambda: late_query(), name="late query").start()  # noqa: PLW0108
    start_worker()
    with pytest.raises(dbos.StepTimeout):
        result(handle)
