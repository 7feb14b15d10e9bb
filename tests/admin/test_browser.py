"""The on-call story in Chromium, against a real worker and a strict content security policy."""

import json
import re
from decimal import Decimal
from uuid import uuid4

import pytest
from django.contrib.auth.models import User
from django.core.servers.basehttp import ThreadedWSGIServer
from django.test.testcases import LiveServerThread
from playwright.sync_api import expect

import dbos_django as dbos
from dbos_django import Status
from dbos_django.models import Notification, Worker, WorkflowStatus
from project.models import Card, Order, Product
from project.workflows import checkout
from tests.support.admin import LIST, OVERVIEW, family, log, sale, url, waiter
from tests.support.browser import browsing
from tests.support.common import mark, marks, result, wait_for_status, wait_until
from tests.support.lifecycle import held_open, plant, statuses, wait_for_lock
from tests.support.programs import need

#: Finds the page itself, or the tables in it, if they would have to be scrolled sideways.
TOO_WIDE = """[...document.querySelectorAll("html, .results, .dbos-scroll, .dbos-card, .dbos-tabs")]
    .filter(part => part.scrollWidth > part.clientWidth + 1).map(part => part.className)"""


def strict_policy(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'; base-uri 'none'"
        return response

    return middleware


class Server(LiveServerThread):
    class server_class(ThreadedWSGIServer):  # noqa: N801
        # Closing then waits for a page's last refresh, which could deadlock with the tables' flush.
        daemon_threads = False


@pytest.fixture
def chromium():
    return need("chromium")


@pytest.fixture
def page(chromium, worker, admin_client, settings, monkeypatch):
    """The worker is forked first, so that it inherits neither the server nor the browser."""
    settings.MIDDLEWARE = [f"{__name__}.strict_policy", *settings.MIDDLEWARE]
    settings.ALLOWED_HOSTS = ["127.0.0.1"]
    server = Server("127.0.0.1", lambda application: application)
    server.daemon = True
    server.start()
    server.is_ready.wait()
    with browsing(f"http://127.0.0.1:{server.port}", admin_client, monkeypatch) as page:
        yield page
    server.terminate()


def click(page, name, role="link"):
    page.locator("#content").get_by_role(role, name=name, exact=True).first.click()
    page.wait_for_load_state()  # The next page's scripts have to be listening.


def test_from_order_123_is_stuck_to_shipped(page):
    product = Product.objects.create(name="Mug", price=Decimal(20), stock=5)
    order = Order.objects.create(
        pk=123, customer=uuid4(), product=product, total=20, card=Card.DECLINED
    )
    handle = checkout.using(id=order.workflow_id).start(order)
    wait_for_status(handle, Status.ERROR)
    result(dbos.handle("order-123-undo"))

    page.goto(OVERVIEW)
    expect(page.locator("#dbos-failures")).to_contain_text("CardDeclined")
    page.get_by_label("Find a workflow").fill("order 123")
    page.keyboard.press("Enter")
    click(page, "order-123 shop.checkout")
    why = page.locator("#dbos-why")
    expect(why).to_contain_text("Failed with CardDeclined in the step charge")
    page.locator("#dbos-error summary").click()
    expect(page.locator("#dbos-error pre")).to_be_visible()
    with page.expect_download() as download:
        click(page, "Download the history")
    assert json.loads(download.value.path().read_text())["id"] == "order-123"

    Order.objects.update(card=Card.GOOD)
    page.get_by_label("bookkeeping step").check()
    page.locator("#step-2").get_by_role("link", name="Fork from here").click()
    expect(page.locator("#dbos-again")).to_contain_text("reserve_stock")
    expect(page.locator("#dbos-compensations")).to_contain_text("close_order")
    page.get_by_label("From step").fill("1")
    page.keyboard.press("Enter")
    expect(page.locator("#dbos-again")).to_contain_text("from step 1")
    page.wait_for_load_state()
    page.get_by_label("Reason").fill("The customer has a new card.")
    page.get_by_label("Repeat the work that has succeeded").check()
    click(page, "Yes, fork", "button")
    expect(why).to_contain_text("Waiting for a message on the topic 'confirmation'")
    assert WorkflowStatus.objects.filter(forked_from="order-123").count() == 1

    click(page, "Send a message")
    expect(page.get_by_label("Topic")).to_have_value("confirmation")
    page.get_by_label("Message").fill("true")
    click(page, "Yes, send a message", "button")
    expect(why).to_contain_text("Succeeded")
    click(page, "Order 123")
    expect(page.locator(".field-status")).to_contain_text("Shipped")
    expect(page.locator("#dbos-workflows")).to_contain_text("Failed with CardDeclined")
    assert log()[0][1].endswith("Reason: The customer has a new card.")


def test_a_live_page_follows_a_cancel_and_a_resume_and_keeps_what_is_open(page):
    handle = waiter.using(id="注文/7 a").start("kept open")
    wait_for_status(handle, Status.SUSPENDED)
    page.goto(url(handle.id))
    click(page, "Cancel")
    click(page, "Yes, cancel", "button")
    expect(page.locator("#dbos-why")).to_contain_text("Cancelled")
    click(page, "Resume")
    click(page, "Yes, resume", "button")
    page.locator("#step-1 .dbos-step-id").click()
    dbos.send(handle.id, "done", "go")
    expect(page.locator("#dbos-output")).to_contain_text("done")
    expect(page.locator("#step-1 pre")).to_be_visible()
    expect(page.locator("#dbos-heading")).to_contain_text("Rewind")
    expect(page.locator("[data-refresh]")).to_have_count(0)


def test_all_the_failures_of_an_outage_are_retried_at_once(page):
    dbos.gather(sale.start_many([(n,) for n in range(55)]), return_exceptions=True)
    mark("mended")
    page.goto(OVERVIEW)
    click(page, "Refused")
    page.locator("#action-toggle").check()
    click(page, "Select all 55 that match", "button")
    page.locator("select[name=action]").select_option("retry")
    page.locator("button[name=index]").click()
    click(page, "Yes, retry", "button")
    expect(page.locator(".messagelist")).to_contain_text("Retried 55 workflows.")
    mended = WorkflowStatus.objects.filter(name="console.sale", status=Status.SUCCESS)
    wait_until(lambda: mended.count() == 55)


def test_a_message_is_sent_once_through_stop_reload_back_and_a_second_tab(page):
    def fill_in(tab, message):
        tab.goto(url("w", "send"))
        tab.get_by_label("Message").fill(message)
        return tab.get_by_role("button", name="Yes, send a message")

    def lose_the_answer(route):
        route.fetch(max_redirects=0)
        route.fulfill(status=504, body="Gateway timeout")

    plant(["w"], status="SUSPENDED")
    other_tab, notices = page.context.new_page(), page.locator(".messagelist")
    yes_in_other_tab, yes = fill_in(other_tab, "1"), fill_in(page, "1")
    devtools = page.context.new_cdp_session(page)
    with held_open(WorkflowStatus.objects.select_for_update().get):
        yes.click(no_wait_after=True)
        wait_for_lock()
        devtools.send("Page.stopLoading")
    yes.click()
    expect(notices).to_contain_text("The change was made only once")
    page.go_back()
    expect(page.locator("#dbos-page")).to_contain_text("Already done")
    yes_in_other_tab.click()
    expect(other_tab.get_by_role("alert")).to_contain_text("has been done since the page was shown")
    assert Notification.objects.count() == 1

    yes = fill_in(page, "2")
    page.route("**/send/*", lose_the_answer, times=1)
    yes.click()
    expect(page.locator("body")).to_have_text("Gateway timeout")
    page.reload()
    expect(notices).to_contain_text("The change was made only once")
    assert Notification.objects.count() == len(log()) == 2


def test_a_changed_field_or_tree_is_shown_before_it_is_cancelled(page):
    plant(["root", "child"], status="SUSPENDED", parents={"child": "root"})
    page.goto(url("root", "cancel"))
    page.get_by_label("Cancel the descendants too").check()
    click(page, "Yes, cancel", "button")
    expect(page.locator("#dbos-relatives-1 li")).to_have_count(1)
    plant(["grandchild"], status="SUSPENDED", parents={"grandchild": "child"})
    click(page, "Yes, cancel", "button")
    expect(page.locator("#dbos-relatives-1 li")).to_have_count(2)
    assert set(statuses().values()) == {"SUSPENDED"}
    click(page, "Yes, cancel", "button")
    expect(page.locator(".messagelist")).to_contain_text("also changed 2 related workflows")
    assert set(statuses().values()) == {"CANCELLED"}


def test_a_page_tells_the_truth_or_says_that_it_is_stale(page, worker):
    def after_a_refresh(locator):
        """The page waits on the browser's clock, which this test moves."""
        page.clock.fast_forward(2000)
        return expect(locator)

    stale, content = page.locator("#dbos-stale p"), page.locator("#dbos-page")
    page.clock.install()
    page.goto(LIST)
    expect(stale).to_be_hidden()
    page.clock.fast_forward(61_000)
    expect(stale).to_contain_text("Reload to bring it up to date")

    page.goto(url(None, "changelist", Worker))
    expect(content).to_contain_text("Alive")
    worker.kill()
    Worker.objects.update(heartbeat_at=1)
    page.context.set_offline(True)
    after_a_refresh(stale).to_contain_text("The server does not answer")
    page.context.set_offline(False)
    after_a_refresh(content).to_contain_text("Gone")
    expect(stale).to_be_hidden()
    page.context.clear_cookies()
    after_a_refresh(stale).to_contain_text("your session has ended")


def test_a_failure_deep_in_a_tree_is_retried_and_the_tree_opens_in_place(page):
    wait_for_status(family.using(id="top").start(2), Status.ERROR)
    page.goto(url("top"))
    expect(page.locator("#step-1-1-1")).to_contain_text("Refused")
    mark("mended")
    click(page, "Retry from there")
    click(page, "Yes, retry", "button")
    expect(page.locator("#dbos-why")).to_contain_text("Succeeded")
    expect(page.locator("#step-2")).to_be_hidden()
    page.get_by_label("Show 1 bookkeeping step").check()
    page.evaluate("window.stayed = true")
    page.get_by_role("button", name="The steps of top-1", exact=True).click()
    page.get_by_role("button", name="The steps of top-1-1").click()
    expect(page.locator("#step-1-1-1")).to_contain_text("paid family")
    expect(page.locator("#step-2")).to_contain_text("Waited for the result of console.family")
    expect(page.locator("#step-2")).to_be_visible()
    assert page.evaluate("window.stayed")
    page.reload()
    expect(page.locator("#step-1-1-1")).to_be_visible()


def test_a_workflow_is_started_once_and_found_on_its_functions_page(page):
    page.goto(OVERVIEW)
    for name in ("Functions", "Start a workflow", "console.waiter"):
        click(page, name)
    page.get_by_label("value").fill('"typed in"')
    click(page, "Start", "button")
    expect(page.locator("#dbos-input")).to_contain_text('value"typed in"')
    expect(page.locator("#step-4")).to_contain_text("Waiting for the message go")
    page.go_back()
    expect(page.locator("#dbos-page")).to_contain_text("Already done")
    page.go_forward()
    click(page, "console.waiter")
    expect(page.locator("#dbos-positions")).to_contain_text("After note")
    page.locator("#dbos-positions li a").click()
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    assert WorkflowStatus.objects.count() == 1


def test_every_page_fits_a_phone_and_obeys_the_policy(page):
    handle = sale.using(id="x" * 255, attributes={"long": "y" * 150}).start("z" * 500)
    wait_for_status(handle, Status.ERROR)
    dbos.schedules.create("daily", dbos.named("elsewhere"), "0 6 * * *")
    views = ("change", "retry", "fork", "delete", "payload")
    pages = [OVERVIEW, LIST, *(url(handle.id, view) for view in views)]
    dbos.named(name := "a_name_" * 10).using(queue="mail", subject=User.objects.get()).start()
    pages += [url(None, view, name=name) for view in ("functions", "function")]
    pages += [url(None, "start", name=sale.name)]
    for model, key in [
        ("queuestate", "mail"),
        ("schedule", "daily"),
        ("worker", Worker.objects.get().pk),
    ]:
        pages += [f"/admin/dbos_django/{model}/", f"/admin/dbos_django/{model}/{key}/change/"]
    for width, addresses in [(375, pages), (1280, [LIST])]:
        page.set_viewport_size({"width": width, "height": 700})
        for address in addresses:
            assert page.goto(address).ok
            assert page.evaluate(TOO_WIDE) == [], address


@dbos.step(name="console.remind")
def remind(tick, word: str):
    """Reminds the team."""
    mark("reminded", word)


def test_a_schedule_is_added_and_edited_and_then_fires(page):
    page.goto("/admin/dbos_django/schedule/")
    click(page, "Add a schedule")
    click(page, "console.remind")
    runs = page.locator("#dbos-next-runs li")
    page.get_by_label("Name").fill("reminder")
    page.get_by_label("word").fill("first")
    page.get_by_label("Expression", exact=True).fill("0 9 29 2 *")
    expect(runs).to_contain_text(["-02-29 09:00:00"] * 5)
    click(page, "Save", "button")

    click(page, "Change")
    page.get_by_label("word").fill("second")
    page.get_by_label("Runs", exact=True).select_option("every")
    expect(page.get_by_label("Expression", exact=True)).to_be_hidden()
    page.get_by_label("Unit").select_option("Seconds")
    page.get_by_label("Every").fill("1")
    expect(page.locator("[name=shown]")).to_have_value(re.compile("@every 1s"))
    click(page, "Save", "button")
    expect(page.locator("#dbos-facts")).to_contain_text("Every 1 second")
    wait_until(lambda: marks("reminded"))
    assert set(marks("reminded")) == {"second"}
    dbos.schedules.delete("reminder")
