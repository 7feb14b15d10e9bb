"""A call from users' code costs one round trip, mostly by way of a database function."""

import hashlib
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from django.core.management import call_command
from django.core.management.commands.migrate import Command as Migrate
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

import dbos_django as dbos
from dbos_django.db import functions
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.testing import drain
from tests.db.test_query_plans import READ, load
from tests.support.lifecycle import all_ids, elsewhere

pytestmark = pytest.mark.django_db(transaction=True)


@dbos.workflow
def publishes():
    dbos.set_event("number", 2)
    return 3


def sql(text):
    with connection.cursor() as cursor:
        cursor.execute(text)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture
def workflows():
    publishes.using(id="ended").start()
    drain()
    publishes.using(id="queued").start()
    publishes.using(id="delayed", delay=60).start()
    dbos.cancel(publishes.using(id="cancelled", dedup_key="key").start())


CALLS = {
    "start": (lambda: publishes.start().created, True),
    "start with options": (lambda: publishes.using(id="a", priority=1, delay=1).start().id, "a"),
    "start_many": (lambda: len(publishes.start_many([()] * 100)), 100),
    "send": (lambda: dbos.send("queued", 1), True),
    "send_many": (lambda: dbos.send_many([("queued", 1), ("ended", 2)]), [True, False]),
    "get_event": (lambda: dbos.get_event("ended", "number"), 2),
    "status": (lambda: dbos.handle("queued").status(), "ENQUEUED"),
    "result": (lambda: dbos.handle("ended").result(), 3),
    "gather": (lambda: dbos.gather([dbos.handle("ended")] * 2), [3, 3]),
    "steps": (lambda: len(dbos.handle("ended").steps()), 1),
    "list_workflows": (lambda: len(dbos.list_workflows()), 4),
    "cancel": (lambda: dbos.cancel("queued"), ["queued"]),
    "cancel of an ended workflow": (lambda: dbos.cancel("ended"), []),
    "cancel_many": (lambda: dbos.cancel_many(["queued", "delayed"]), ["delayed", "queued"]),
    "resume": (lambda: dbos.resume("cancelled").id, "cancelled"),
    "fork": (lambda: dbos.fork("ended", 2).created, True),
    "delete": (lambda: dbos.delete("ended"), 1),
    "set_delay": (lambda: dbos.set_delay("delayed", 0), True),
    "set_attributes": (lambda: dbos.set_attributes("queued", {"a": 1}), None),
}


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_one_query(workflows, name, in_transaction):
    call, answer = CALLS[name]
    with (
        transaction.atomic() if in_transaction else nullcontext(),
        CaptureQueriesContext(connection) as queries,
    ):
        assert call() == answer
    # A notification may follow the commit. It is separate, because transactions that notify
    # commit one at a time.
    own = [query["sql"] for query in queries if "pg_notify" not in query["sql"]]
    assert len(own) == 1, own
    assert len(queries) <= (1 if in_transaction else 2)


@pytest.mark.parametrize("name", ["cancel", "resume", "fork", "delete"])
def test_a_connection_that_died_while_idle_is_replaced(workflows, name):
    [(pid,)] = sql("SELECT pg_backend_pid()")
    elsewhere(lambda: sql(f"SELECT pg_terminate_backend({pid}, 30000)")).result()
    call, answer = CALLS[name]
    assert call() == answer


@pytest.mark.parametrize("name", ["cancel", "resume", "fork", "delete"])
def test_a_stricter_default_isolation_gets_a_read_committed_transaction(workflows, name):
    call, answer = CALLS[name]
    sql("SET default_transaction_isolation = 'repeatable read'")
    try:
        with CaptureQueriesContext(connection) as queries:
            assert call() == answer
    finally:
        connection.close()
    assert any("LEVEL READ COMMITTED" in query["sql"] for query in queries)


def test_plans_made_for_tiny_tables_read_few_rows_once_the_tables_have_grown(workflows):
    def life_cycle():
        child = publishes.using(dedup_key="grown").start()
        publishes.start_many([(), ()])
        dbos.send(child, 1)
        dbos.get_event("ended", "number")
        dbos.handle("ended").result()
        dbos.cancel(child)
        dbos.resume(child)
        dbos.delete(dbos.fork(child))
        dbos.delete(child)

    with transaction.atomic():  # No automatic ANALYZE can replace the plans meanwhile.
        sql("ANALYZE")
        life_cycle()
        load("SUCCESS", "done")
        load("ENQUEUED", "queued-", queue="'default'")
        load("SUSPENDED", "waiting")
        before = DjangoConnection().run(READ)[0][0]
        life_cycle()
        assert DjangoConnection().run(READ)[0][0] - before < 1000
        transaction.set_rollback(True)


def test_a_function_leaves_the_callers_planner_settings_alone():
    with transaction.atomic():
        dbos.cancel(publishes.start())
        assert sql("SHOW enable_seqscan") == [("on",)]


def test_functions_are_created_beside_the_tables_and_follow_the_search_path():
    publishes.using(id="public").start()
    with transaction.atomic():
        sql("""
            CREATE SCHEMA first; CREATE SCHEMA "Tenant";
            CREATE TABLE "Tenant".dbos_workflow_status (LIKE dbos_workflow_status INCLUDING ALL);
            CREATE TABLE "Tenant".dbos_workflow_input (LIKE dbos_workflow_input INCLUDING ALL);
            SET LOCAL search_path = first, "Tenant", public
        """)
        functions.install("default")
        homes = sql("""
            SELECT DISTINCT nspname FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace
            WHERE proname LIKE 'dbos_start_one%'
        """)
        assert sorted(homes) == [("Tenant",), ("public",)]
        publishes.using(id="tenant").start()
        assert all_ids() == ["tenant"]
        transaction.set_rollback(True)
    publishes.using(id="again").start()
    assert sorted(all_ids()) == ["again", "public"]


def test_a_change_to_the_functions_comes_with_a_migration():
    """Projects run ``migrate`` only when Django reports an unapplied migration.

    If this fails, make sure that there is a migration since the last release (an empty one will
    do), and then update the digest here.
    """
    names = " ".join(sorted(function.sql_name for function in functions.FUNCTIONS))
    assert hashlib.sha256(names.encode()).hexdigest()[:8] == "10396b43"


def test_a_missing_function_asks_for_migrate_which_restores_it():
    [function] = [each for each in functions.FUNCTIONS if each.name == "start_one"]
    sql(f"DROP FUNCTION {function.sql_name}")
    with pytest.raises(dbos.SetupError, match="migrate"):
        publishes.start()
    call_command("migrate", verbosity=0)
    assert publishes.start().status() == "ENQUEUED"


def test_a_data_migration_can_start_a_workflow_during_the_first_migrate():
    def start_after_the_tables_exist(self, action, migration=None, fake=False):
        if action == "apply_success" and str(migration) == "dbos_django.0001_initial":
            publishes.using(id="backfill").start()

    call_command("migrate", "dbos_django", "zero", verbosity=0)
    left = sql("SELECT proname FROM pg_proc WHERE proname LIKE 'dbos%'")
    with patch.object(Migrate, "migration_progress_callback", start_after_the_tables_exist):
        call_command("migrate", verbosity=0)
    assert (left, all_ids()) == ([], ["backfill"])
