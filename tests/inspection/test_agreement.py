"""The admin, the commands, the metrics and ``why()`` agree with each other."""

import pytest
from prometheus_client import CollectorRegistry

import dbos_django as dbos
from dbos_django import testing
from dbos_django.inspection import labels
from dbos_django.models import Schedule, WorkflowStatus
from dbos_django.observability.prometheus import QueueCollector
from tests.support.admin import OVERVIEW, press, text, url
from tests.support.commands import add_worker, run
from tests.support.lifecycle import plant

pytestmark = pytest.mark.django_db


def alerts(client):
    return text(client.get(OVERVIEW), "dbos-alerts")


def metric(name, **label_values):
    registry = CollectorRegistry()
    registry.register(QueueCollector())
    return registry.get_sample_value(name, label_values)


@pytest.mark.parametrize("column", ["application_name", "application_version"])
@pytest.mark.parametrize("wanted", ["a", None])
@pytest.mark.parametrize("offered", ["a", "b", None])
def test_a_workflow_is_said_to_lack_a_worker_only_if_none_would_claim_it(
    admin_client, settings, column, wanted, offered
):
    plant(["w"], **{column: wanted})
    add_worker(**{column: offered})
    why, overview = dbos.handle("w").why(), alerts(admin_client)

    setting = {"application_name": "APP_NAME", "application_version": "APP_VERSION"}[column]
    settings.DBOS = {setting: offered}
    testing.drain()
    claimed = WorkflowStatus.objects.get().status == "SUCCESS"

    assert claimed == ((wanted, offered) != ("a", "b"))
    complaint = f"worker on it has the {column.replace('_', ' ')} 'a'"
    assert (complaint in why) == (complaint in overview) == (not claimed)


def test_one_worker_must_have_both_the_version_and_the_queue(admin_client, settings):
    settings.DBOS = {"APP_VERSION": "new"}
    plant(["w"], application_version="old")
    add_worker("right version", application_version="old", queues=["other"])
    add_worker("right queue", application_version="new")
    assert "version 'old'" in dbos.handle("w").why()
    assert "version 'old'" in alerts(admin_client)
    assert "waits on the queue 'default', which nothing serves" in run("check").out
    add_worker("both", application_version="old")
    assert run("check").code == 0
    assert alerts(admin_client) == ""


@pytest.mark.django_db(transaction=True)
def test_the_worker_of_another_application_does_not_count(admin_client, settings):
    settings.DBOS = {"APP_NAME": "shop"}
    add_worker(application_name="warehouse")
    assert run("health").error == "No worker is alive."
    assert "No worker of this application is running" in alerts(admin_client)
    assert metric("dbos_workers") == 0


def test_any_application_can_claim_a_workflow_that_names_none(admin_client, settings):
    settings.DBOS = {"APP_NAME": "shop"}
    add_worker(application_name="warehouse")
    plant(["unnamed"])
    assert "waiting for its turn" in dbos.handle("unnamed").why()
    assert "The queue default holds" not in alerts(admin_client)
    plant(["ours"], application_name="shop")
    assert "application name 'shop'" in dbos.handle("ours").why()
    assert "application name 'shop'" in alerts(admin_client)


@pytest.mark.django_db(transaction=True)
def test_the_same_workflows_are_blocked_everywhere(admin_client):
    for status in ("ENQUEUED", "SUSPENDED", "PENDING", "DELAYED"):
        plant([status], status=status, reason="blocked")
    tiles = {tile.label: tile.figure for tile in admin_client.get(OVERVIEW).context["tiles"]}
    assert tiles["Blocked"] == "2"
    assert len(run("list --status blocked --json").data) == 2
    assert metric("dbos_queue_workflows", queue="default", state="blocked") == 2


def test_the_command_accepts_every_label_that_the_admin_shows():
    for status in dbos.Status:
        plant([status], status=status)
    for status in dbos.Status:
        listed = run("list --json --status", labels.label(status, None)).data
        assert [row["id"] for row in listed] == [status]


@pytest.mark.parametrize(
    ("start", "end", "refusal"),
    [
        ("2024-02-01", "2024-01-01", "before its end"),
        ("1960-01-01", "1970-01-02", "from 1970 on"),
        ("2024-01-01", "2024-02-01", "more than 10,000 ticks"),
    ],
)
def test_the_preview_refuses_the_backfills_that_the_call_refuses(admin_client, start, end, refusal):
    dbos.schedules.create("often", dbos.named("elsewhere"), "* * * * *", timezone="UTC")
    page = url("often", "backfill", Schedule)
    assert refusal in text(press(admin_client, page, start=start, end=end, _preview=""))
    assert refusal in text(press(admin_client, page, start=start, end=end))
