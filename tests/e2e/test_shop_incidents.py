"""The shop under double clicks, stale pages, absent workers and operators' repairs."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier
from uuid import uuid4

import pytest
from django.contrib.messages import get_messages
from django.db import connection
from django.test import Client
from django.urls import reverse

import dbos_django as dbos
from dbos_django import inbox, testing
from dbos_django.models import WorkflowStatus
from project.apps import MANAGERS
from project.models import Card, Charge, Invoice, Order, Product, SalesReport
from project.workflows import nightly_report
from project.workflows.abandoned import close_abandoned_orders
from tests.support.shop import books, confirm, member_of, order_of, place, product, start  # noqa: F401

pytestmark = pytest.mark.django_db

MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)


def field(response, name):
    return re.search(rf'name="{name}" value="([^"]*)"', response.text)[1]


def said(response):
    """The latest message that the user is shown."""
    return [str(message) for message in get_messages(response.wsgi_request)][-1]


def act(admin_client, action, row):
    url = reverse(f"admin:shop_{row._meta.model_name}_changelist")
    return said(admin_client.post(url, {"action": action, "_selected_action": row.pk}))


# Placing an order


def test_a_form_that_is_sent_twice_is_one_order(client, product):
    token = field(client.get("/"), "token")
    first = place(client, product, token=token, quantity=10)
    testing.drain()  # That takes the last of the stock.
    assert place(client, product, token=token, quantity=10).url == first.url
    assert books() == ("reserved", 0, [])


def test_a_new_or_changed_form_is_a_new_order(client, product):
    first, second = (field(client.get("/"), "token") for _ in range(2))
    for token, quantity in [(first, 1), (first, 1), (first, 2), (second, 2)]:
        place(client, product, token=token, quantity=quantity)
    assert (Order.objects.count(), WorkflowStatus.objects.count()) == (3, 3)


@pytest.mark.django_db(transaction=True)
def test_two_clicks_at_once_are_one_order(product):
    token, together = uuid4(), Barrier(4)

    def click(_):
        together.wait()
        try:
            return place(Client(), product, token=token).url
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(click, range(4)))) == 1
    assert (Order.objects.count(), WorkflowStatus.objects.count()) == (1, 1)


def test_more_than_the_stock_is_an_error_at_the_top_of_the_form(client, product):
    Product.objects.update(stock=1)
    page = place(client, product).text
    assert page.index("Only 1 left.") < page.index("<form")
    assert not WorkflowStatus.objects.exists()


def test_orders_outlive_signing_in_and_out(client, admin_user, product):
    page = place(client, product).url
    client.force_login(admin_user)
    assert client.get(page).status_code == 200
    client.post(reverse("admin:logout"))
    assert client.get(page).status_code == 200
    client.cookies["customer"] = str(Order.objects.get().customer)  # Not signed.
    assert client.get(page).status_code == 404


def test_a_stale_csrf_token_leads_back_to_the_order(client, product):
    page = place(client, product).url
    refusal = Client(enforce_csrf_checks=True).post(f"{page}confirm/")
    assert (refusal.status_code, f'href="{page}"' in refusal.text) == (403, True)


# Answers


@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        ({}, {"refuse": ""}, ("shipped", 8, [False])),
        ({"refuse": ""}, {}, ("cancelled", 10, [True])),
    ],
)
def test_the_customers_first_answer_counts(client, product, first, second, outcome):
    page = place(client, product).url
    testing.drain()
    for _ in range(2):
        assert "Nothing has changed" not in client.post(f"{page}confirm/", first, follow=True).text
    assert "Nothing has changed" in client.post(f"{page}confirm/", second, follow=True).text
    assert client.get(f"{page}progress/").json()["answered"]["confirm"] is not None
    testing.advance(MINUTE)
    assert books() == outcome
    assert f"is {outcome[0]}" in said(client.post(f"{page}confirm/", first))


@pytest.mark.parametrize(
    ("first", "second", "status"), [("yes", "no", "shipped"), ("no", "yes", "cancelled")]
)
def test_the_managers_first_answer_counts(client, product, first, second, status):
    client.force_login(manager := member_of(MANAGERS, "manager"))
    confirm(start(order_of(product, quantity=5)))
    testing.drain()
    page = reverse("admin:dbos_inbox_assignment_change", args=[inbox.for_user(manager).get().pk])
    assert "Thank you" in said(client.post(page, {"approved": first}))
    assert "Your first answer" in said(client.post(page, {"approved": second}))
    testing.advance(MINUTE)
    assert books()[0] == status


def test_an_answer_that_comes_as_the_time_runs_out_counts(product):
    start(order_of(product))
    testing.drain()
    Order.objects.update(confirmation=True)  # As if its message had come just too late.
    testing.advance(DAY)
    assert books() == ("shipped", 9, [False])


# Cancels


def test_a_cancel_ends_the_approval(product, mailoutbox):
    manager = member_of(MANAGERS, "manager")
    handle = start(order_of(product, quantity=5))
    testing.drain()
    dbos.cancel(handle)
    assert not inbox.for_user(manager)
    testing.advance(10 * DAY)
    assert (books(), len(mailoutbox)) == (("cancelled", 10, []), 1)


def test_a_cancel_before_the_start_closes_the_order(product, django_capture_on_commit_callbacks):
    handle = start(order_of(product))
    with django_capture_on_commit_callbacks(execute=True):
        dbos.cancel(handle)
    assert books() == ("cancelled", 10, [])


def test_the_nightly_sweep_closes_what_no_signal_told_of(product):
    cancelled, deleted, waiting = (order_of(product) for _ in range(3))
    dbos.cancel(start(cancelled))
    dbos.delete(start(deleted))
    dbos.queues.create("held")
    dbos.queues.pause("held")
    dbos.resume(start(waiting), queue="held")
    assert testing.run(close_abandoned_orders, testing.now()) == 2
    assert list(Order.objects.exclude(status="cancelled")) == [waiting]


# Forks


@pytest.mark.parametrize("from_step", [1, "charge", dbos.LAST_STEP])
@pytest.mark.parametrize("cancels_original", [False, True])
def test_a_fork_charges_once_and_can_be_confirmed(
    client, product, mailoutbox, from_step, cancels_original
):
    page = place(client, product).url
    testing.drain()
    original = Order.objects.get().workflow_id
    fork = dbos.fork(original, from_step)
    testing.drain()
    if cancels_original:
        dbos.cancel(original)
        testing.drain()
    progress = client.get(f"{page}progress/").json()
    assert (progress["workflow"], progress["stage"]) == (fork.id, "confirm")
    client.post(f"{page}confirm/")
    testing.advance(DAY)
    assert (books(), len(mailoutbox)) == (("shipped", 8, [False]), 1)
    assert fork.result() == Order.objects.get().tracking_code


def test_a_fork_of_a_refunded_order_pays_anew_and_one_of_a_shipped_order_does_not(client, product):
    page = place(client, product).url
    testing.advance(DAY)
    second = dbos.fork(Order.objects.get().workflow_id)
    testing.drain()
    client.post(f"{page}confirm/")
    testing.advance(MINUTE)
    assert books() == ("shipped", 8, [True, False])
    for from_step in ("charge", 1):
        dbos.fork(second, from_step)
        testing.advance(DAY)
    assert books() == ("shipped", 8, [True, False])
    assert client.get(f"{page}progress/").json()["stage"] == "done"


# The back office


@pytest.mark.parametrize(("typed", "left"), [(10, 7), (15, 12), (0, 0)])
def test_saving_a_product_keeps_what_was_sold_meanwhile(admin_client, product, typed, left):
    url = reverse("admin:shop_product_change", args=[product.pk])
    shown = field(admin_client.get(url), "initial-stock")
    Product.objects.update(stock=7)
    form = {"name": "Pot", "picture": "mug", "price": 5, "stock": typed, "initial-stock": shown}
    assert admin_client.post(url, form).status_code == 302
    assert Product.objects.values_list("name", "stock").get() == ("Pot", left)
    assert admin_client.post(reverse("admin:shop_product_add"), form).status_code == 302


def test_each_shipped_order_is_in_exactly_one_report(product):
    def report():
        testing.run(nightly_report, tick := testing.now())
        return SalesReport.objects.values_list("orders", "revenue").get(until=tick)

    handle = start(order_of(product))
    assert report() == (0, 0)
    confirm(handle)
    testing.advance(MINUTE)
    assert [report(), report()] == [(1, 100), (0, 0)]
    order_of(product, 2, status="shipped", shipped_at=testing.now() - 3 * DAY)  # A late commit.
    assert report() == (1, 200)


def test_orders_are_found_by_number(admin_client, product):
    wanted, other = order_of(product, pk=76), order_of(product, pk=176, tracking_code="TRK-765")
    for term, found in [
        ("76", [wanted]),
        ("Order #76", [wanted]),
        ("765", [other]),
        ("9" * 30, []),
    ]:
        page = admin_client.get(reverse("admin:shop_order_changelist"), {"q": term})
        assert list(page.context["cl"].result_list) == found


def add_invoice(admin_client, amount=20):
    form = {"email": "ann@example.com", "amount": amount, "card": Card.DECLINED}
    admin_client.post(reverse("admin:shop_invoice_add"), form)
    return Invoice.objects.first()


def test_an_invoice_for_nothing_is_refused(admin_client):
    assert (add_invoice(admin_client, 0), WorkflowStatus.objects.count()) == (None, 0)


def test_charge_now_asks_the_dunning(admin_client, mailoutbox):
    invoice = add_invoice(admin_client)
    page = reverse("admin:shop_invoice_change", args=[invoice.pk])
    url = reverse("admin:shop_invoice_charge", args=[invoice.pk])
    assert url in admin_client.get(page).text
    testing.advance(0.9 * DAY)
    assert said(admin_client.post(url)) == "The card was declined."
    testing.advance(0.2 * DAY)
    assert (Charge.objects.count(), len(mailoutbox)) == (2, 1)  # Day 1 has not moved.
    Invoice.objects.update(card=Card.GOOD)
    assert "is paid, with the receipt" in said(admin_client.post(url))
    assert "Nothing was charged" in said(admin_client.post(url))
    assert (Invoice.objects.get().status, url in admin_client.get(page).text) == ("paid", False)


def test_an_invoice_is_charged_once_despite_lost_answers_and_a_fork(settings):
    invoice = Invoice.objects.create(email="ann@example.com", amount=20, card=Card.GOOD)
    settings.GATEWAY_FAILURE_RATE = 1
    dbos.fork(invoice.dunning.start())
    testing.advance(2 * DAY)
    settings.GATEWAY_FAILURE_RATE = 0
    testing.advance(2 * DAY)
    assert (Invoice.objects.get().status, Charge.objects.count()) == ("paid", 1)
