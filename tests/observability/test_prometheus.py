"""Metrics, scraped from a real worker and from a registry of one's own."""

import re
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest
from django.db import connection
from django.db.models import F
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import dbos_django as dbos
from dbos_django.models import WorkflowStatus
from dbos_django.observability.prometheus import QueueCollector
from tests.support.common import gate, wait_at_gate, wait_for_status, wait_until

measured = dbos.Queue("measured", concurrency=1)


@dbos.step(name="weigh")
def weigh(fail):
    if fail:
        raise ValueError


@dbos.workflow(name="metered")
def metered(then=None):
    weigh(then == "fail")
    if then == "wait":
        dbos.recv()
    if then == "hold":
        gate("metered")


def parse(text):
    """By name and labels' values, which are in the order of the labels' names."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }


def scrape(worker, query=""):
    port = re.search(r"Metrics are on 127.0.0.1, port (\d+)", worker.log)[1]
    with closing(HTTPConnection("127.0.0.1", int(port), timeout=30)) as http:
        http.request("GET", "/metrics" + query)
        return parse(http.getresponse().read())


def test_a_worker_serves_rates_durations_and_depths(start_worker):
    worker = start_worker("--metrics", "0")
    assert scrape(worker)["dbos_workflow_events_total", "failed", "metered"] == 0
    waiting = metered.start("wait")
    wait_for_status(waiting, "SUSPENDED")
    dbos.send(waiting.id, None)
    dbos.gather([waiting, metered.start(), metered.start("fail")], True, timeout=30)
    metered.using(queue=measured).start("hold")
    wait_at_gate("metered")
    metered.using(queue=measured).start_many([()] * 3)
    expected = {
        ("dbos_workflow_events_total", "started", "metered"): 4,
        ("dbos_workflow_events_total", "succeeded", "metered"): 2,
        ("dbos_workflow_events_total", "failed", "metered"): 1,
        ("dbos_step_duration_seconds_count", "returned", "weigh"): 3,
        ("dbos_step_duration_seconds_count", "raised", "weigh"): 1,
        ("dbos_queue_workflows", "measured", "running"): 1,
        ("dbos_queue_workflows", "measured", "enqueued"): 3,
        ("dbos_queue_workflows", "default", "enqueued"): 0,
        ("dbos_workers",): 1,
        ("dbos_database_up",): 1,
    }
    wait_until(lambda: expected.items() <= scrape(worker).items(), expected)
    assert scrape(worker)["dbos_step_duration_seconds_sum", "returned", "weigh"] > 0


def test_a_port_that_is_taken_is_a_clear_error(start_worker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = start_worker("--metrics", f"127.0.0.1:{taken.getsockname()[1]}")
        assert worker.wait() == 1
    assert "Metrics cannot be served on 127.0.0.1" in worker.log


@pytest.fixture
def registry(transactional_db):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(QueueCollector())
    return registry


def test_the_queues_can_be_measured_with_no_worker(registry):
    old, blocked, waiting, ended = (metered.start().id for _ in range(4))
    metered.start()
    metered.using(delay=3600, queue=measured).start()
    rows = WorkflowStatus.objects
    rows.filter(pk=old).update(updated_at=F("updated_at") - 600_000)
    rows.filter(pk=blocked).update(status="SUSPENDED", reason="blocked", updated_at=0)
    rows.filter(pk=waiting).update(status="SUSPENDED", reason="waiting")
    dbos.cancel(ended)
    found = parse(generate_latest(registry))
    depths = {key[1:]: n for key, n in found.items() if key[0] == "dbos_queue_workflows" and n}
    assert depths == {
        ("default", "enqueued"): 2,
        ("default", "blocked"): 1,
        ("default", "waiting"): 1,
        ("measured", "delayed"): 1,
    }
    assert 600 <= found["dbos_queue_oldest_wait_seconds", "default"] < 700
    assert found["dbos_queue_oldest_wait_seconds", "measured"] == found["dbos_workers",] == 0


def test_a_scrape_survives_the_database(registry, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "NAME", connection.settings_dict["NAME"] + "_gone")
        assert parse(generate_latest(registry)) == {("dbos_database_up",): 0}
    assert parse(generate_latest(registry))["dbos_database_up",] == 1


def test_a_worker_imports_neither_library_unless_asked():
    program = """if True:
        import sys, django, django.conf
        django.conf.settings.configure(INSTALLED_APPS=["dbos_django"])
        django.setup()
        import dbos_django.management.commands.runworkflows
        assert not {"opentelemetry", "prometheus_client"} & set(sys.modules)
        assert not dbos_django.signals.step_attempted.receivers
    """
    subprocess.run([sys.executable, "-c", program], check=True)
