"""The list of workflow functions, and the page that sums up one of them."""

from uuid import UUID

import pytest

import dbos_django as dbos
from dbos_django import admin as console
from dbos_django import testing
from dbos_django.formatting import HOUR, MINUTE
from dbos_django.inspection import clock, function_stats, positions
from dbos_django.models import OperationOutput, WorkflowStatus
from tests.support.admin import LIST, link, listed, pay, ran, sale, staff, text, url
from tests.support.common import book, note

pytestmark = pytest.mark.django_db


@dbos.step(name="function.flaky", retries=1, retry_delay=1000)
def flaky(fails):
    if fails and dbos.current().attempt == 1:
        raise ConnectionError


@dbos.workflow(name="function.order")
def order(fails=False):
    book("reserve")
    dbos.set_event("stage", 1)
    dbos.recv("approval")
    flaky(fails)
    dbos.recv("confirmation")
    note("ship")


def page_of(client, name, **query):
    return client.get(url(None, "function", name=name, **query))


def ended(count, ago, status="SUCCESS", name="f", **fields):
    """Adds workflows that took 1 s, 2 s and so on, with evenly spread run keys."""
    at = clock.now() - ago
    WorkflowStatus.objects.bulk_create(
        WorkflowStatus(
            pk=f"{name}-{status}-{ago}-{n}",
            run_key=UUID(int=(2**128 - 1) * n // count),
            name=name,
            status=status,
            created_at=at - 1000 * n,
            completed_at=at,
            **fields,
        )
        for n in range(1, count + 1)
    )


def test_live_workflows_are_counted_by_position_and_each_count_links_to_them(admin_client):
    for id in "abcdef":
        ran(order, id, id == "f")
    for id in "def":
        dbos.send(id, True, "approval")
    ran(sale, "another function")
    WorkflowStatus.objects.filter(pk="c").update(reason="blocked")
    order.using(id="new").start()
    page = page_of(admin_client, "function.order")
    found = {
        tuple(sorted(listed(admin_client, position["url"]))): position["total"]
        for position in page.context["positions"]
    }
    assert found == {("a", "b"): 2, ("c",): 1, ("d", "e"): 2, ("f",): 1, ("new",): 1}
    for line in [
        "Where they are now 7",
        "2 Waiting After book · Waiting for the message approval",
        "2 Waiting After function.flaky · Waiting for the message confirmation",
        "1 Waiting After book · Waiting to try the step function.flaky again",
        "1 Blocked After book",
        "1 Queued Before its first step",
    ]:
        assert line in text(page, "dbos-positions")
    assert "sample" not in text(page)
    assert "By position All After" in text(admin_client.get(page.context["positions"][0]["url"]))


def test_rates_durations_and_failures(admin_client):
    ended(100, 10 * MINUTE), ended(10, 5 * HOUR), ended(1, 25 * HOUR), ended(7, HOUR, name="g")
    ended(10, HOUR, "ERROR", error_type="Refused", failed_step="pay")
    page = page_of(admin_client, "f")
    assert text(page, "dbos-figures") == (
        "Ended 120 Rate 5 an hour Failed or crashed 8.3% "
        "Median duration 45 s 95th percentile 1 min 35 s"
    )
    assert "median 5 s, 95th percentile 10 s" in text(page, "dbos-durations")
    assert "median 50 s, 95th percentile 1 min 35 s" in text(page, "dbos-durations")
    assert "10 Refused pay" in text(page, "dbos-failures")
    assert len(listed(admin_client, page.context["failures"][0]["url"])) == 10
    assert "Ended 121" in text(page_of(admin_client, "f", period="7d"), "dbos-figures")


def test_the_slowest_and_the_most_failing_steps(admin_client):
    for id in "abc":
        ran(order, id, id == "a"), dbos.send(id, 1, "approval"), dbos.send(id, 1, "confirmation")
    testing.advance(2000)
    steps = OperationOutput.objects.update
    steps(started_at_epoch_ms=0, completed_at_epoch_ms=5)
    OperationOutput.objects.filter(function_name="note", workflow_uuid="a").update(
        completed_at_epoch_ms=3000
    )
    page = page_of(admin_client, "function.order")
    assert "95th percentile note 5 ms 3 s " in text(page, "dbos-slowest")
    assert "DBOS" not in text(page)
    assert text(page, "dbos-failing").endswith("Share function.flaky 4 1 25%")


def test_a_page_that_samples_or_is_cut_short_says_so(admin_client, monkeypatch):
    monkeypatch.setattr(function_stats, "WINDOW_SIZE", 45)
    monkeypatch.setattr(function_stats, "DURATION_SAMPLE", 10)
    monkeypatch.setattr(function_stats, "STEP_SAMPLE", 3)
    monkeypatch.setattr(positions, "SAMPLE_SIZE", 10)
    ended(40, HOUR), ended(10, 5 * HOUR), ended(40, 0, "PENDING")
    WorkflowStatus.objects.live().update(completed_at=None)
    page = page_of(admin_client, "f")
    assert "Ended 40 " in text(page, "dbos-figures")
    assert "40 Running" in text(page, "dbos-positions")
    for words in ("estimates from a random sample of about 10,", "about 10 workflows", "3 ended"):
        assert words in text(page)
    whole = admin_client.get(url(None, "function") + link(page, "Count the whole period"))
    assert "Ended 50 " in text(whole, "dbos-figures")
    assert "look back only" not in text(whole)


def test_the_list_has_what_is_defined_and_what_has_run(admin_client):
    ran(sale, "s"), ran(order, "o"), ended(2, HOUR, name="elsewhere/<b>")
    page = admin_client.get(url(None, "functions"))
    for line in ("console.sale 0 1 1", "function.order 1 0 0", "console.saga 0 0 0", "/<b> 0 2 0"):
        assert line in text(page)
    assert pay.job.name not in text(page)
    assert "Ended 2 " in text(admin_client.get(link(page, "<b>elsewhere")))


def test_permissions_scopes_and_bad_input(admin_client, monkeypatch):
    ran(order, "mine"), ran(order, "theirs")
    for view in ("functions", "function"):
        assert staff("view_worker").get(url(None, view, name="f")).status_code == 403
    assert [page_of(admin_client, name).status_code for name in ("", "\0", "x")] == [404, 404, 200]
    for at in ("x", "7", "[]", "[1]", '["\\u0000"]', '["a", "b", "c", "d", "e"]', "[" * 5000):
        assert admin_client.get(LIST, {"at": at}).status_code == 302, at
    monkeypatch.setattr(
        console.WorkflowAdmin, "get_queryset", lambda *_: WorkflowStatus.objects.filter(pk="mine")
    )
    assert "Where they are now 1 " in text(page_of(admin_client, "function.order"))
