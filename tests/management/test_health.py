"""``manage.py workflows health``."""

import psycopg
import pytest
from django.db import connection
from django.db.models import F

import dbos_django as dbos
from dbos_django.models import WorkflowStatus
from tests.e2e.deployments.site import connected_to
from tests.support.commands import add_worker, run, slow
from tests.support.common import mark, wait_until
from tests.support.lifecycle import (
    held_open,
    plant,
)
from tests.support.proxy import Proxy

pytestmark = pytest.mark.django_db


def test_health_needs_a_live_worker_whose_loops_turn():
    assert run("health")[::2] == (1, "No worker is alive.")
    add_worker("silent", heartbeat_at=0)
    add_worker("far", host="elsewhere")
    assert run("health").code == 0
    assert run("health --local")[::2] == (1, "No worker is alive on this host.")
    add_worker("stuck", stalled_ms=45_000)
    assert run("health").error == "The worker stuck has been unable to make progress for 45 s."
    ran = run("health --local --max-stall 1min")
    assert (ran.code, "none for 45 s" in ran.out) == (0, True)


def test_health_shows_what_each_worker_uses():
    add_worker("new", running=7, processes=2, threads=40, memory=130 * 2**20, connections=9)
    add_worker("old", running=3)
    heading, new, old = (line.split() for line in run("health").out.splitlines()[1:4])
    assert heading[2:7] == ["RUNNING", "PROCESSES", "THREADS", "MEMORY", "CONNECTIONS"]
    assert (new[2:8], old[2:7]) == (["7", "2", "40", "130", "MB", "9"], ["3", *"----"])
    assert [w["memory"] for w in run("health --json").data["workers"]] == [130 * 2**20, None]


def test_a_real_worker_reports_what_it_uses(worker):
    def reported():
        return run("health --json").data["workers"][0]

    wait_until(lambda: reported()["processes"] == 1 and reported()["connections"] > 1)
    assert reported()["memory"] > 2**20


def test_health_reports_the_oldest_wait():
    add_worker()
    plant(["old", "new"], queue_name=slow.name)
    WorkflowStatus.objects.filter(pk="old").update(updated_at=F("updated_at") - 36_000_000)
    ran = run("health")
    assert ran.code == 0
    assert "Warning: 'old' has waited 10 h on the queue 'command-slow'." in ran.out
    assert run("health --max-wait 5min").code == 1
    dbos.queues.pause(slow)
    assert run("health --max-wait 5min --json").data["waiting"] is None
    plant(["overdue"], status="SUSPENDED", delay_until_epoch_ms=0)
    assert run("health --json").data["waiting"]["id"] == "overdue"


def test_health_with_a_real_worker_and_an_old_transaction(worker):
    assert [w["pid"] for w in run("health --local --json").data["workers"]] == [worker.pid]
    with held_open(lambda: mark("held")):
        wait_until(lambda: "has held back vacuum" in run("health --max-transaction 0").error)
    worker.stop()
    assert run("health").code == 1


def test_health_sees_the_transactions_of_other_roles(role):
    add_worker()
    ordinary, monitor = role(), role("IN ROLE pg_read_all_stats")
    with psycopg.connect(**connection.get_connection_params()) as other:
        other.execute("SELECT pg_current_xact_id()")
        with connected_to(USER=ordinary):
            out = run("health").out
            assert "No transaction is open" not in out
            assert "grant pg_read_all_stats" in out
            limited = run("health --max-transaction 1h --json")
            assert limited.code == 0
            assert other.info.backend_pid in limited.data["hidden_transactions"]
            assert "Postgres hides the age" in limited.data["warnings"][0]
        with connected_to(USER=monitor):
            ran = run("health --max-transaction 0 --json")
            assert "has held back vacuum" in ran.error
            assert other.info.backend_pid not in ran.data["hidden_transactions"]


@pytest.mark.django_db(transaction=True)
def test_a_database_that_is_down_gets_one_line():
    with Proxy() as proxy, proxy.routed():
        proxy.down = True
        ran = run("health")
    assert ran.code == 1
    assert ran.error.startswith("The database cannot be used")
