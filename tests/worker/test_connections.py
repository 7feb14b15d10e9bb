"""How many connections workers take, and how they open them."""

import multiprocessing
import signal
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from django.db import connection, connections
from django.db.backends.postgresql.base import DatabaseWrapper
from django.db.backends.signals import connection_created

import dbos_django as dbos
from dbos_django.models import Worker, WorkflowStatus
from tests.app.models import Account, Effect
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    note,
    open_gate,
    result,
    wait_at_gate,
    wait_until,
    worker_pid,
)
from tests.support.connections import database, django_pool, sql
from tests.support.workers import freeze, set_lease

# The budget


@dbos.step
def query_and_wait():
    Account.objects.exists()
    time.sleep(0.2)


@dbos.transaction
def hold_session():
    mark("held")
    time.sleep(0.2)


@dbos.workflow
def saga():
    dbos.compensate(note, "undone")
    query_and_wait()
    hold_session()


def test_the_web_can_always_connect_while_eight_workers_double(role, start_worker):
    user = role("CONNECTION LIMIT 100")
    as_web = connection.get_connection_params() | {"user": user}
    workers, handles = [], []

    def serve_requests():
        """Opens ten connections at once, and raises if any is refused."""
        with ExitStack() as stack:
            for _ in range(10):
                stack.enter_context(psycopg.connect(**as_web))

    def work_until(condition):
        def turn():
            serve_requests()
            if len(handles) - Effect.objects.filter(key="held").count() < 200:
                handles.extend(saga.start() for _ in range(100))
            time.sleep(0.1)
            return condition()

        wait_until(turn, seconds=90)

    def have_all_worked():
        return Effect.objects.filter(key="held").values("pid").distinct().count() == len(workers)

    for _ in range(2):
        for _ in range(8):
            workers.append(start_worker(prepare=database(USER=user)))
            serve_requests()
        work_until(have_all_worked)
    unfinished = WorkflowStatus.objects.filter(status__in=["PENDING", "ENQUEUED", "SUSPENDED"])
    wait_until(lambda: serve_requests() or time.sleep(0.1) or not unfinished.exists(), seconds=90)
    assert WorkflowStatus.objects.filter(status="SUCCESS").count() == len(handles)
    assert (len(marks("held")), marks("undone")) == (len(handles), [])
    assert not any("too many connections" in worker.log for worker in workers)


@dbos.transaction
def hog(directory):
    Path(directory, f"holding {threading.get_ident()}").touch()
    wait_until(Path(directory, "let go").exists, seconds=120)


@dbos.workflow
def hogs(directory):
    hog(directory)


def announce_and_write(directory, name):
    Path(directory, f"waiting {name}").touch()
    mark("waited")


@dbos.step(timeout=2)
def hurried(directory):
    announce_and_write(directory, "sync")


@dbos.step(timeout=2)
def hurried_pool(directory):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(announce_and_write, directory, "pool").result()


@dbos.step(timeout=2, isolate=True)
def hurried_isolated(directory):
    announce_and_write(directory, "isolated")


@dbos.step(timeout=2)
async def hurried_async(directory):
    await Effect.objects.acreate(key="waited")


@dbos.transaction(timeout=2)
def hurried_transaction(directory):
    mark("waited")


@dbos.step(timeout=3)
def outlasts_them(directory):
    threading.Event().wait(3.3)


@dbos.workflow
def hurries(name, directory):
    globals()[name](directory)


def test_steps_wait_for_djangos_pool_and_their_timeouts_do_not_run(start_worker, tmp_path):
    start_worker("--processes=1", prepare=django_pool(8))
    handles = [hogs.start(str(tmp_path)) for _ in range(12)]
    wait_until(lambda: len(list(tmp_path.glob("holding *"))) == 8)
    names = ["hurried", "hurried_pool", "hurried_isolated", "hurried_async", "hurried_transaction"]
    handles += [hurries.start(name, str(tmp_path)) for name in names]
    wait_until(lambda: len(list(tmp_path.glob("waiting *"))) == 3)
    with pytest.raises(dbos.StepTimeout):
        result(hurries.start("outlasts_them", str(tmp_path)))
    assert (len(list(tmp_path.glob("holding *"))), marks("waited")) == (8, [])
    (tmp_path / "let go").touch()
    for handle in handles:
        result(handle)
    assert len(marks("waited")) == len(names)


# How connections are opened


@dbos.step
def dirties():
    sql("SET app.tenant = '7'")


@dbos.workflow
def ordinary(key):
    dirties()
    book(key, 1)
    dbos.set_event("half", True)
    dbos.sleep(0.01)
    return note(key, 2)


def test_a_receiver_may_set_the_search_path(role, start_worker):
    def set_path(connection, **kwargs):
        with connection.cursor() as cursor:
            cursor.execute("SET search_path = public")

    def prepare():
        database(OPTIONS={"options": "-c search_path=nowhere"})()
        connection_created.connect(set_path, weak=False)

    start_worker(prepare=prepare)
    assert result(ordinary.start("path")) == 2


def test_a_backend_may_supply_the_credentials(start_worker):
    user = connection.settings_dict["USER"]

    class WithCredentials(DatabaseWrapper):
        def get_new_connection(self, conn_params):
            return super().get_new_connection(conn_params | {"user": user})

    def prepare():
        sys.modules["vault.base"] = types.SimpleNamespace(DatabaseWrapper=WithCredentials)
        sys.modules["vault"] = types.ModuleType("vault")
        database(ENGINE="vault", USER="nobody")()

    start_worker(prepare=prepare)
    assert result(ordinary.start("credentials")) == 2


@dbos.transaction
def locks_account(flag):
    Account.objects.update(balance=worker_pid())
    if not Path(flag).exists():
        Path(flag).touch()
        time.sleep(120)


@dbos.workflow
def locks(flag):
    locks_account(flag)


def test_a_frozen_workers_locks_go_with_its_lease_under_assume_role(role, start_worker, tmp_path):
    owner = role()
    prepare = database(USER=role(f"NOINHERIT IN ROLE {owner}"), OPTIONS={"assume_role": owner})
    Account.objects.create(name="contested")
    frozen = start_worker(prepare=prepare)
    handle = locks.start(str(tmp_path / "flag"))
    wait_until((tmp_path / "flag").exists)
    freeze(frozen)
    heir = start_worker(prepare=prepare)
    set_lease(frozen, 0)
    result(handle)  # The server alone would end the transaction only after ten leases.
    assert Account.objects.get().balance == heir.pid


@dbos.workflow
def gated():
    gate("clock")


def test_a_jump_of_the_databases_clock_kills_no_live_worker(start_worker):
    workers = [start_worker() for _ in range(3)]
    handle = gated.start()
    wait_at_gate("clock")
    original, now = sql("SELECT pg_get_functiondef('dbos_now'::regproc)"), sql("SELECT dbos_now()")
    sql("""
        CREATE OR REPLACE FUNCTION dbos_now() RETURNS bigint LANGUAGE sql
        AS 'SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint + 60000'
    """)
    try:
        beaten_twice = Worker.objects.filter(heartbeat_at__gt=now + 61_500)
        wait_until(lambda: beaten_twice.count() == 3)
        open_gate("clock")
        result(handle)
    finally:
        sql(original)
    assert len(marks("reached clock")) == 1
    assert not any("is gone" in worker.log or "for dead" in worker.log for worker in workers)


# A web server that forks


def serve(number):
    for turn in range(20):
        handle = ordinary.using(id=f"{number} {turn}").start("forked")
        assert sql("SELECT %s", [handle.id]) == f"{number} {turn}"
        connection.close()
    mark("backend", sql("SELECT pg_backend_pid()"))


def preload_and_fork():
    signal.alarm(60)
    django_pool(1)()
    ordinary.start("preloaded")
    parents = sql("SELECT pg_backend_pid()")
    connections.close_all()
    children = [FORK.Process(target=serve, args=[number]) for number in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert sql("SELECT pg_backend_pid()") == parents
    mark("backend", parents)


FORK = multiprocessing.get_context("fork")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_children_of_a_preloaded_server_do_not_share_its_pool(transactional_db):
    connections.close_all()
    server = FORK.Process(target=preload_and_fork)
    server.start()
    server.join()
    assert server.exitcode == 0
    assert (len(set(marks("backend"))), WorkflowStatus.objects.count()) == (4, 61)
