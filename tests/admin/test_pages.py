"""What the admin's pages say, and what its filters and searches find."""

import re
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.utils import timezone, translation

import dbos_django as dbos
from dbos_django import testing
from dbos_django.admin import chart, timeline, workflow_list
from dbos_django.arguments import subject_key
from dbos_django.engine.code_digest import code_digest
from dbos_django.formatting import DAY, HOUR, MINUTE
from dbos_django.inspection import clock, queue_stats
from dbos_django.models import QueueState, Worker, WorkflowStatus
from project.models import Order, Product
from tests.app.models import SavingsAccount
from tests.support.admin import (
    LIST,
    OVERVIEW,
    link,
    listed,
    parent,
    ran,
    sale,
    staff,
    text,
    url,
    waiter,
)
from tests.support.common import mark, note

pytestmark = pytest.mark.django_db


@dbos.step(name="console.shaky", retries=2, retry_delay=1000, backoff=1, jitter=False)
def shaky():
    if (attempt := dbos.current().attempt) < 3:
        raise ConnectionError(f"try {attempt}")


@dbos.workflow(name="console.slow")
def slow():
    shaky()
    dbos.sleep(2000)


@dbos.workflow(name="console.long")
def long(count, value=None):
    for _ in range(count):
        note("long", value)
    return value


@pytest.fixture
def order():
    product = Product.objects.create(name="Mug", price=Decimal(5), stock=1)
    return Order.objects.create(pk=123, customer=uuid4(), product=product, total=5)


def add_worker(id="one", **fields):
    defaults = {"workflow_names": ["console.sale"], "concurrency": 8, "lease_ms": HOUR}
    return Worker.objects.create(id=id, host="box", pid=7, **defaults | fields)


def bars(page, step):
    row = page.content.decode().split(f'id="step-{step}"')[1].split("</svg>")[0]
    found = re.findall(r'class="dbos-(\w+)" x="(\d+)" width="(\d+)"', row)
    # To the nearest twentieth, since the steps themselves take a little real time.
    return sorted((tone, round(int(x) / 50), round(int(width) / 50)) for tone, x, width in found)


def test_the_timeline_has_bars_for_attempts_back_offs_and_waits(admin_client):
    ran(slow, "s")
    assert "attempt 2 is due at" in text(admin_client.get(url("s")), "step-1")
    testing.advance(6000)
    page = admin_client.get(url("s"))
    assert bars(page, 1) == [
        ("bad", 0, 0), ("bad", 5, 0), ("good", 10, 0), ("idle", 0, 5), ("idle", 5, 5),
    ]  # fmt: skip
    assert bars(page, 2) == [("wait", 10, 10)]
    assert "ConnectionError : try 2" in text(page, "attempt-1-2")
    assert b"data-refresh" not in page.content


def test_a_live_page_says_why_and_links_to_its_relatives(admin_client, order):
    ran(parent, "p", subject=order)
    dbos.send("p-child", {"late": Decimal("1.5")}, "other")
    dbos.fork("p-child", new_id="copy")
    page, child = admin_client.get(url("p")), admin_client.get(url("p-child"))
    assert text(page, "dbos-why") == "Waiting for the result of 'p-child'."
    assert b"data-refresh" in page.content
    assert [tone for step in (1, 2) for tone, _, _ in bars(page, step)] == ["wait", "wait"]
    assert link(page, "Order 123") == "/admin/shop/order/123/change/"
    assert listed(admin_client, link(page, "List all")) == ["p-child"]
    assert (link(child, "p<"), link(child, "copy<")) == (url("p"), url("copy"))
    assert 'Unread messages 1 other { "late": decimal("1.5") }' in text(child)
    assert "Events 1 stage null Stream “log” 1 0 null" in text(child)


def test_a_failure_shows_its_traceback_and_downloads_as_a_fixture(admin_client):
    ran(sale, "s")
    page = admin_client.get(url("s"))
    assert "raise Refused(" in text(page, "dbos-error")
    history = admin_client.get(link(page, "Download")).json()
    assert [step["name"] for step in history["steps"]] == ["book", "console.pay"]
    testing.assert_replays(history)


def test_a_huge_value_is_truncated_and_has_a_page_of_its_own(admin_client):
    ran(long, "big", 1, "x" * 2_000_000)
    page = admin_client.get(url("big"))
    assert len(page.content) < 50_000
    for more in (link(page, "Show more"), url("big", "payload")):
        assert 100_000 < len(admin_client.get(more).content) < 250_000
    assert admin_client.get(url("big", "payload", step="x")).status_code == 404


class Reversing:
    name = "reversed"
    encode = decode = staticmethod(lambda text: text[::-1])


def test_a_custom_serializer_gets_its_whole_text(admin_client, settings):
    settings.DBOS = {"SERIALIZER": f"{__name__}.Reversing"}
    ran(long, "big", 1, "start" + "x" * 100_000)
    assert '"startxxx' in text(admin_client.get(url("big")), "dbos-output")


def test_steps_come_in_pages_whatever_the_locale(admin_client, monkeypatch, settings):
    monkeypatch.setattr(timeline, "PAGE_SIZE", 2)
    settings.USE_THOUSAND_SEPARATOR = True
    ran(long, "l", 5)
    WorkflowStatus.objects.get().steps.filter(function_id=5).update(function_id=1001)

    def steps(**query):
        with translation.override("de"):
            page = admin_client.get(url("l", **query)).content.decode()
        return re.findall(r'fork/\?from_step=([^"]+)', page)

    assert steps() == steps(page="x") == ["1", "2"]
    assert (steps(page=2), steps(page=999)) == (["3", "4"], ["1001"])


@pytest.mark.parametrize("page", [LIST, OVERVIEW, f"{LIST}p0/change/"])
def test_queries_do_not_grow_with_rows(admin_client, page):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            assert admin_client.get(page).status_code == 200
        return [query["sql"] for query in captured]

    ran(parent, "p0"), ran(sale, "s0"), queries()
    few = queries()
    for number in range(1, 8):
        ran(parent, f"p{number}"), ran(sale, f"s{number}")
    assert len(queries()) == len(few)
    if "change" not in page:
        own = [sql for sql in few if "dbos_inbox" not in sql]  # The menu counts the user's inbox.
        assert not [sql for sql in own if re.search("_input|_output", sql)]


@pytest.fixture
def mixed(order):
    ran(sale, "old", attributes={"tenant": "7"})
    WorkflowStatus.objects.update(created_at=F("created_at") - 2 * DAY, application_version="v1")
    ran(waiter, "wait-1", subject=order, attributes={"tenant": 7, "vip": True})
    ran(waiter, "wait-10", queue="mail")
    blocked = {"reason": "blocked", "blocked_by": {code_digest(): 0}}
    WorkflowStatus.objects.filter(pk="wait-10").update(**blocked)
    sale.using(id="queued").start()
    WorkflowStatus.objects.filter(pk="queued").update(recovery_attempts=2)


def test_filters_and_searches(admin_client, mixed):
    yesterday = f"{timezone.now() - timedelta(days=1):%Y-%m-%dT%H:%M}"
    recent = ["queued", "wait-10", "wait-1"]
    for query, found in [
        ({}, [*recent, "old"]),
        ({"status": "ERROR"}, ["old"]),
        ({"status__exact": "ERROR"}, ["old"]),
        ({"status": "live"}, recent),
        ({"status": "blocked"}, ["wait-10"]),
        ({"status": "crashing"}, ["queued"]),
        ({"name": "console.sale"}, ["queued", "old"]),
        ({"name": "unheard of"}, []),
        ({"queue_name": "mail"}, ["wait-10"]),
        ({"application_version": "v1"}, ["old"]),
        ({"created": "24h"}, recent),
        ({"since": yesterday}, recent),
        ({"until": yesterday}, ["old"]),
        ({"attribute": "tenant=7"}, ["wait-1", "old"]),
        ({"attribute": "vip=true", "status": "live"}, ["wait-1"]),
        ({"q": "wait-1"}, ["wait-10", "wait-1"]),
        ({"q": "%"}, []),
        ({"q": "tenant=7"}, ["wait-1", "old"]),
        ({"q": "Sale"}, ["queued", "old"]),
        *(
            ({"q": term}, ["wait-1"])
            for term in ("order 123", " Order #123", "123", "shop.order:123")
        ),
        ({"q": "product 123"}, []),
    ]:
        assert listed(admin_client, **query) == found, query
    assert "exactly this id: wait-1" in text(admin_client.get(LIST, {"q": "wait-1"}))


@pytest.mark.parametrize("aware", [True, False])
def test_times_are_read_and_shown_in_the_projects_zone(admin_client, settings, aware):
    settings.USE_TZ, settings.TIME_ZONE = aware, "Asia/Kolkata"
    WorkflowStatus.objects.create(pk="w", status="SUCCESS", created_at=DAY)
    assert "Created 1970-01-02 05:30:00" in text(admin_client.get(url("w")))
    assert listed(admin_client, since="1970-01-02T05:30", until="1970-01-02T05:31") == ["w"]
    assert admin_client.get(OVERVIEW).context["chart"].labels[0].endswith(":00")


def test_bad_parameters_break_no_page(admin_client, mixed):
    values = [
        "\0",
        "9" * 30,
        "-1",
        "x" * 5000,
        "a=NaN",
        'a="\\u0000"',
        'a="\\ud800"',
        "0001-01-01",
        "²",
    ]
    keys = ["q", "p", "o", "status", "name", "since", "created", "attribute", "completed_at__gte"]
    for value in values:
        for key in keys:
            assert admin_client.get(LIST, {key: value}).status_code in (200, 302), (key, value)
        query = dict.fromkeys(["period", "page", "from_step"], value)
        for page in (OVERVIEW, url("old"), url("old", "fork")):
            assert admin_client.get(page, query).status_code == 200, (page, value)
        assert admin_client.get(url(value)).url == LIST
    assert "Write it as key=value" in text(admin_client.get(LIST, {"attribute": "tenant"}))


def test_counts_are_capped_and_paging_goes_past_the_cap(admin_client, monkeypatch):
    monkeypatch.setattr(workflow_list, "COUNT_CAP", 60)
    ids = [handle.id for handle in sale.start_many([()] * 120)][::-1]
    assert "1 to 50 of 60+ workflows" in text(admin_client.get(LIST))
    assert "101 to 120 of 120 workflows" in text(admin_client.get(LIST, {"p": 3}))
    assert [id for page in (1, 2, 3) for id in listed(admin_client, p=page)] == ids


def test_only_a_filter_without_an_index_skips_old_workflows_and_says_so(
    admin_client, mixed, monkeypatch
):
    monkeypatch.setattr(workflow_list, "RECENT_LIMIT", 2)
    page = admin_client.get(LIST, {"name": "console.sale"})
    assert "1+ workflow" in text(page)
    assert listed(admin_client, LIST + link(page, "Search the older")) == ["queued", "old"]
    for query in ({"status": "ERROR"}, {"q": "old"}, {"attribute": "tenant=7"}):
        assert listed(admin_client, **query)[-1] == "old"


def test_another_applications_workflows_are_not_there(admin_client, mixed, settings):
    WorkflowStatus.objects.filter(pk="old").update(application_name="theirs")
    settings.DBOS = {"APP_NAME": "ours"}
    assert "old" not in listed(admin_client)
    assert admin_client.get(url("old", "fork")).url == LIST
    assert "Nothing has failed" in text(admin_client.get(OVERVIEW))


def test_the_overview_counts_groups_and_links(admin_client, mixed):
    ran(sale, "again"), mark("mended"), dbos.fork("old"), testing.drain(), dbos.cancel("wait-1")
    page = admin_client.get(OVERVIEW)
    assert text(page, "dbos-tiles").startswith("3 Failed 1 Blocked 0 Crash-looping")
    assert "1 succeeded 3 failed or crashed 1 cancelled" in text(page, "dbos-chart")
    assert "3 Refused console.sale console.pay" in text(page, "dbos-failures")
    assert listed(admin_client, link(page, "Refused")) == ["again", "queued", "old"]
    assert listed(admin_client, link(page, "2 not forked")) == ["again", "queued"]
    testing.advance(timedelta(hours=2))
    assert "Nothing has failed" in text(admin_client.get(OVERVIEW, {"period": "1h"}))


def test_the_chart_puts_each_ending_in_its_bar_and_stops_at_its_limit(monkeypatch):
    now = 100 * DAY + 30 * MINUTE
    for hours, status in [
        (0, "SUCCESS"),
        (0, "ERROR"),
        (1, "CANCELLED"),
        (23, "ERROR"),
        (25, "ERROR"),
    ]:
        at = now - hours * HOUR
        WorkflowStatus.objects.create(pk=uuid4(), status=status, completed_at=at)

    def drawn():
        return chart.Chart(WorkflowStatus.objects.all(), chart.PERIODS["24h"], now)

    columns = [(c.label, c.succeeded, c.failed, c.cancelled) for c in drawn().columns if c.total]
    assert columns == [("01:00", 0, 1, 0), ("23:00", 0, 0, 1), ("00:00", 1, 1, 0)]
    monkeypatch.setattr(chart, "COUNT_LIMIT", 2)
    assert (drawn().total, drawn().is_complete) == (3, False)


def test_the_overview_says_why_a_queue_does_not_move(admin_client, monkeypatch):
    def alerts():
        return text(admin_client.get(OVERVIEW), "dbos-alerts")

    monkeypatch.setattr(queue_stats, "DEPTH_CAP", 2)
    waiter.using(queue="mail").start_many([()] * 3)
    WorkflowStatus.objects.update(updated_at=F("updated_at") - HOUR)
    assert "No worker is running" in alerts()
    add_worker(queues=["default"])
    assert alerts() == (
        "2+ workflows have waited for up to 1 h. Queued on 'mail', but no worker serves this queue."
    )
    add_worker("two")
    assert "no worker on it knows the name 'console.waiter'." in alerts()
    add_worker("three", workflow_names=["console.waiter"])
    assert alerts() == ""
    dbos.queues.pause("mail")
    assert "which is paused." in alerts()
    assert (
        text(admin_client.get(url("mail", model=QueueState)), "dbos-workflows").count("paused") == 3
    )


def test_workers_show_their_heartbeats_versions_and_load(admin_client):
    add_worker("well", running=3, application_version="v2", heartbeat_at=clock.now() + HOUR)
    add_worker("late", heartbeat_at=clock.now() - 10_000)
    add_worker("lost", heartbeat_at=clock.now() - 2 * HOUR)
    page = text(admin_client.get("/admin/dbos_django/worker/"))
    assert "well box, process 7 Alive 3 workflows Not reported All v2" in page
    assert "late box, process 7 Silent" in page
    assert "lost box, process 7 Gone" in page


def test_an_object_lists_its_workflows_for_those_who_may_see_them(admin_client, order):
    page = "/admin/shop/order/123/change/"
    assert "No workflow is about this order" in text(admin_client.get(page))
    ran(parent, "p", subject=order), ran(sale, "unrelated")
    found = text(admin_client.get(page), "dbos-workflows")
    assert "console.waiter · Waiting for a message on the topic 'go'." in found
    assert "unrelated" not in found
    assert listed(admin_client, link(admin_client.get(page), "List all")) == ["p-child", "p"]
    assert "console.waiter" not in text(staff("view_order").get(page))
    assert page not in staff("view_workflowstatus").get(url("p")).content.decode()
    assert "Workflows" not in text(admin_client.get("/admin/shop/invoice/add/"))


def test_the_demo_begins_with_something_of_each_kind(admin_client):
    call_command("loaddata", "products", verbosity=0)
    stock = list(Product.objects.values_list("stock"))
    call_command("seed")
    tiles = {tile.label: tile.figure for tile in admin_client.get(OVERVIEW).context["tiles"]}
    assert [label for label, figure in tiles.items() if figure == "0"] == [
        "Crash-looping",
        "Running",
    ]
    assert list(Product.objects.values_list("stock")) == stock
    assert abs(testing.now() - timezone.now()) < timedelta(minutes=1)
    assert not WorkflowStatus.objects.filter(updated_at__gt=clock.now()).exists()
    with pytest.raises(CommandError, match="has run no workflow yet"):
        call_command("seed")


def test_a_search_finds_a_subject_by_the_name_of_its_child_model(admin_client):
    savings = SavingsAccount.objects.create(name="s")
    WorkflowStatus.objects.create(pk="w", status="SUCCESS", subjects=[subject_key(savings)])
    for term in (f"savings account {savings.pk}", f"account {savings.pk}"):
        assert listed(admin_client, q=term) == ["w"], term
