"""Trouble with the engine's database fails no workflow, uses no retry and compensates nothing."""

import time
from contextlib import contextmanager

import pytest
from django.db import IntegrityError, InternalError, OperationalError, connection, transaction

import dbos_django as dbos
from tests.e2e.deployments.site import database
from tests.e2e.outages.shop import WRITES, cluster, drop_sessions, in_each_kind_of_step, shop, sql  # noqa: F401
from tests.support.common import marks, wait_until


def assert_logged(cluster, text):
    """The fault did strike: a test that passes without it shows nothing."""
    wait_until(lambda: text in cluster.log.read_text(), f"Postgres to log {text!r}")


@contextmanager
def stopped(cluster, mode="fast"):
    cluster.stop(mode)
    connection.close()
    yield
    cluster.start()


def test_a_read_only_spell(shop, cluster):
    shop.begin(WRITES)
    sql(cluster, "ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()")
    with connection.cursor() as cursor:
        show = "SHOW transaction_read_only"
        wait_until(lambda: cursor.execute(show).fetchone() == ("on",), "the reload")
    shop.run_into_the_outage()
    assert_logged(cluster, "in a read-only transaction")
    sql(cluster, "ALTER SYSTEM RESET ALL", "SELECT pg_reload_conf()")
    shop.assert_unharmed()


def test_connections_that_stay_read_only_after_the_spell(shop, cluster):
    shop.begin(WRITES)
    # A session reads its role's settings once, when it starts.
    sql(cluster, "ALTER ROLE app SET default_transaction_read_only = on")
    drop_sessions(cluster)
    shop.run_into_the_outage()
    assert_logged(cluster, "in a read-only transaction")
    sql(cluster, "ALTER ROLE app RESET ALL")
    shop.assert_unharmed()


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_while_steps_use_the_orm(shop, cluster, mode):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(12)")  # pause_in_a_query waits for it.
    shop.begin(in_each_kind_of_step("pause_between_queries", "pause_in_a_query") * 4)
    wait_until(lambda: shop.sessions("wait_event = 'advisory'") == 16, "the queries to run")
    with stopped(cluster, mode):
        shop.open("outage")
        time.sleep(1)
    shop.assert_unharmed()


def test_a_restart_behind_pgbouncer(shop, cluster):
    # With any other zone Django sets it on connecting, and so notices the outage at once.
    assert sql(cluster, "SHOW TimeZone") == [("UTC",)]
    shop.use(default=shop.pgbouncer(size=40, **shop.alias))
    shop.begin(WRITES + in_each_kind_of_step("pause_between_queries"))
    with stopped(cluster):
        # Long enough to use up the tries that a transaction gets for conflicts.
        shop.run_into_the_outage(seconds=4)
    shop.assert_unharmed()


@pytest.mark.parametrize("health_checks", [False, True])
def test_a_restart_leaves_a_worker_with_dead_idle_connections(shop, cluster, health_checks):
    # The timeout outlasts the test's patience, so the worker cannot rely on waiting it out.
    options = {"pool": {"min_size": 40, "timeout": 600}}
    shop.use(default=database(**shop.alias, OPTIONS=options, CONN_HEALTH_CHECKS=health_checks))
    shop.begin(["transaction write", "step write", "set_event"])
    with stopped(cluster):
        pass
    shop.open("outage")
    shop.assert_unharmed()


def test_djangos_pool_times_out(shop):
    pool = {"min_size": 2, "max_size": 2, "timeout": 0.2}
    shop.use(default=database(**shop.alias, OPTIONS={"pool": pool}))
    shop.workers()
    # The first two to reach the gate keep both connections, and the others ask for one.
    shop.start(in_each_kind_of_step("pause_between_queries") * 2)
    wait_until(lambda: [e for _, e, _ in shop.journal()].count("reached outage") >= 2)
    time.sleep(5 * pool["timeout"])
    shop.open("outage")
    shop.assert_unharmed()


def test_a_view_holds_the_row_for_longer_than_the_roles_statement_timeout(shop, cluster):
    sql(cluster, "ALTER ROLE app SET statement_timeout = '400ms'")
    shop.begin(WRITES)
    with transaction.atomic():
        for handle in shop.handles:
            dbos.set_attributes(handle, {"seen": True})
        shop.run_into_the_outage(seconds=1.5)
        assert marks("credit") == []
    shop.assert_unharmed()


# A trigger stands in for the disk. A sequence is its switch, because that takes no lock.
FULL_DISK = """
    CREATE SEQUENCE disk_is_full MINVALUE 0;
    GRANT SELECT ON disk_is_full TO app;
    CREATE FUNCTION check_disk() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF (SELECT last_value FROM disk_is_full) = 1 THEN
            RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
        END IF;
        RETURN NULL;
    END $$;
    DO $$ DECLARE name text; BEGIN
        FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'public' LOOP
            EXECUTE format('CREATE TRIGGER disk AFTER INSERT OR UPDATE ON %I
                FOR EACH ROW EXECUTE FUNCTION check_disk()', name);
        END LOOP;
    END $$
"""


def test_a_full_disk(shop, cluster):
    with connection.cursor() as cursor:
        cursor.execute(FULL_DISK)
        shop.begin(WRITES)
        cursor.execute("SELECT setval('disk_is_full', 1)")
        shop.run_into_the_outage()
        assert_logged(cluster, "No space left on device")
        cursor.execute("SELECT setval('disk_is_full', 0)")
    shop.assert_unharmed()


def test_too_many_connections(shop, cluster):
    shop.begin(WRITES)
    sql(cluster, "ALTER ROLE app CONNECTION LIMIT 2")
    drop_sessions(cluster)
    shop.run_into_the_outage()
    assert_logged(cluster, "too many connections")
    sql(cluster, "ALTER ROLE app CONNECTION LIMIT -1")
    shop.assert_unharmed()


def test_a_steps_own_database_errors_are_still_its_own(shop):
    errors = {
        "time_out": (OperationalError, "statement timeout"),
        "break_a_constraint": (IntegrityError, "duplicate key"),
        "use_a_database_that_is_down": (OperationalError, "No such file or directory"),
        "write_to_a_replica": (InternalError, "read-only transaction"),
        "lose_another_connection": (OperationalError, "terminating connection"),
    }
    read_only = {"options": "-c default_transaction_read_only=on"}
    shop.use(
        default=database(**shop.alias),
        down=database(HOST=str(shop.directory)),
        replica=database(**shop.alias, OPTIONS=read_only),
    )
    actions = in_each_kind_of_step(*errors)
    # A @transaction step may not write to another database at all.
    shop.begin([action for action in actions if "transaction write_to" not in action])
    shop.open("outage")
    assert set(shop.outcomes().values()) == {"ERROR"}
    for handle in shop.handles:
        kind, message = errors[handle.id.split()[-2]]
        with pytest.raises(kind, match=message):
            handle.result()
        attempts = [n for id, event, n in shop.journal() if (id, event) == (handle.id, "attempt")]
        assert attempts == ([1, 2] if "retried" in handle.id else [1]), handle.id
    assert sorted(marks("refund")) == sorted(f"{handle.id}-undo" for handle in shop.handles)
    assert marks("credit") == []
