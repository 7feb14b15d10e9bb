"""``manage.py workflows health``."""

import pytest
from django.db.models import F

import dbos_django as dbos
from dbos_django.models import WorkflowStatus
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
    assert run("health").error == "A loop of the worker stuck has stalled for 45 s."
    assert run("health --local --max-stall 1min").code == 0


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


@pytest.mark.django_db(transaction=True)
def test_a_database_that_is_down_gets_one_line():
    with Proxy() as proxy, proxy.routed():
        proxy.down = True
        ran = run("health")
    assert ran.code == 1
    assert ran.error.startswith("The database cannot be used")
