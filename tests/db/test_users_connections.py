"""Calls from users' code go through Django's cursor, however busy the connection is."""

import gc
import signal
import threading
import weakref

import psycopg
import pytest
from django.db import DatabaseError, connection, connections, transaction
from django.db.transaction import TransactionManagementError
from django.test.utils import CaptureQueriesContext

import dbos_django as dbos
from tests.support.lifecycle import all_ids, elsewhere, held_open, wait_for_lock

pytestmark = pytest.mark.django_db(transaction=True)


@dbos.workflow
def job():
    pass


def sql(text):
    with connection.cursor() as cursor:
        cursor.execute(text)
        return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture(autouse=True)
def busy(monkeypatch):
    connection.close()
    connection.ensure_connection()
    # Running workflows in this process, as earlier tests have, adds a guard to each connection.
    monkeypatch.setattr(connections["default"], "execute_wrappers", [])
    for _ in range(30):
        job.using(id="old").start()
    yield
    connection.close()


@pytest.mark.parametrize("call", [job.start, lambda: dbos.delete("old")])
@pytest.mark.parametrize("comes_first", [True, False])
def test_a_call_rolls_back_with_the_callers_transaction(call, comes_first):
    with transaction.atomic():
        if not comes_first:
            sql("SELECT 1")
        call()
        assert all_ids() != ["old"]
        transaction.set_rollback(True)
    assert all_ids() == ["old"]


def test_deallocation_breaks_neither_a_call_nor_the_callers_transaction():
    def deallocate_and_start(id):
        sql("DEALLOCATE ALL")
        job.using(id=id).start()

    with transaction.atomic():
        deallocate_and_start("first")
        deallocate_and_start("second")
    deallocate_and_start("alone")
    assert dbos.cancel("old") == ["old"]
    sql("DISCARD ALL")
    assert dbos.cancel("alone") == ["alone"]
    assert len(all_ids()) == 4


def test_the_connections_isolation_level_holds():
    connection.connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    with transaction.atomic():
        job.start()
        assert sql("SHOW transaction_isolation") == "serializable"


def test_a_health_check_replaces_a_connection_that_died_between_requests():
    pid = sql("SELECT pg_backend_pid()")
    elsewhere(lambda: sql(f"SELECT pg_terminate_backend({pid}, 30000)")).result()
    connection.health_check_enabled, connection.health_check_done = True, False
    assert dbos.set_delay("old", 0) is False


def test_a_backend_that_hooks_its_cursors_sees_every_call(monkeypatch):
    backend, seen = type(connections["default"]), []
    cursor = backend._cursor
    monkeypatch.setattr(backend, "_cursor", lambda self: seen.append(1) or cursor(self))
    dbos.handle("old").status()
    assert seen == [1]


@pytest.mark.parametrize("state", ["40P01", "P0001"])
def test_a_write_that_fails_is_retried_or_fails_the_call(state):
    sql(f"""
        CREATE TEMP SEQUENCE tries;
        CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('tries') = 1 THEN RAISE SQLSTATE '{state}'; END IF;
            RETURN NULL;
        END $$;
        CREATE TRIGGER fail_once AFTER UPDATE ON dbos_workflow_status EXECUTE FUNCTION fail_once()
    """)
    try:
        if state == "P0001":
            with pytest.raises(DatabaseError):
                dbos.cancel("old")
        assert dbos.cancel("old") == ["old"]
    finally:
        sql("DROP FUNCTION fail_once CASCADE")
    assert dbos.handle("old").status() == "CANCELLED"


def test_watchers_see_every_query():
    with CaptureQueriesContext(connection) as queries:
        dbos.handle("old").status()
    assert ["dbos:status" in query["sql"] for query in queries] == [True]


def test_a_transaction_that_must_roll_back_takes_no_call():
    with transaction.atomic():
        transaction.set_rollback(True)
        with pytest.raises(TransactionManagementError):
            job.start()


def test_a_call_that_waits_for_a_row_can_be_interrupted(request):
    # A shell starts its background jobs with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    main = threading.get_ident()
    with held_open(lambda: dbos.set_attributes("old", {"held": True})):
        elsewhere(lambda: (wait_for_lock(), signal.pthread_kill(main, signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            dbos.cancel("old")
    assert dbos.handle("old").status() == "ENQUEUED"


def test_a_closed_connection_is_let_go():
    raw = weakref.ref(connection.connection)
    connection.close()
    connection.ensure_connection()
    gc.collect()
    assert raw() is None
