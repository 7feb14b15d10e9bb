"""The shop, tested as a project would test its own workflows: no worker, and no sleeping."""

from datetime import timedelta

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.inbox.testing import answer
from dbos_django.models import WorkflowStatus
from project import gateway
from project.apps import MANAGERS, OWNERS
from project.mail import send_email
from project.models import Card, Charge, Invoice, Order, SalesReport, invoices
from project.workflows import checkout, orders
from tests.support.shop import books, confirm, member_of, order_of, place, product, start  # noqa: F401

pytestmark = pytest.mark.django_db

DAY = timedelta(days=1)


def test_an_order_goes_from_the_storefront_to_shipped(client, product, mailoutbox):
    page = place(client, product).url
    testing.drain()
    assert client.get(f"{page}progress/").json()["stage"] == "confirm"
    client.post(f"{page}confirm/")
    testing.advance(timedelta(minutes=1))
    assert client.get(f"{page}progress/").json()["done"]
    assert books() == ("shipped", 8, [False])
    assert Order.objects.get().tracking_code in mailoutbox[0].body


def test_a_view_that_fails_leaves_no_workflow(client, product, monkeypatch):
    def broken(*args):
        assert WorkflowStatus.objects.count() == 1
        raise RuntimeError("after the start")

    monkeypatch.setattr("project.views.redirect", broken)
    with pytest.raises(RuntimeError, match="after the start"):
        place(client, product)
    assert (Order.objects.count(), WorkflowStatus.objects.count()) == (0, 0)


def test_a_flaky_card_is_charged_once(product):
    confirm(start(order_of(product, card=Card.FLAKY)))
    testing.advance(timedelta(minutes=1))
    assert (books(), Charge.objects.get().requests) == (("shipped", 9, [False]), 3)


def test_an_unconfirmed_payment_is_refunded_after_an_hour(product):
    order = order_of(product)
    with pytest.raises(orders.OrderFailed, match="not confirmed"):
        testing.run(checkout, order)
    assert books() == ("cancelled", 10, [True])


def test_a_cancel_puts_the_stock_and_the_money_back(product):
    handle = start(order_of(product))
    testing.drain()
    dbos.cancel(handle.id)
    testing.drain()
    assert books() == ("cancelled", 10, [True])


def test_a_gateway_that_stays_down_fails_the_order(product):
    down = testing.mock_step(orders.charge, side_effect=gateway.GatewayTimeout("down"))
    with down as charge, pytest.raises(gateway.GatewayTimeout):
        testing.run(checkout, order_of(product))
    assert (charge.call_count, books()) == (6, ("cancelled", 10, []))


def test_settings_can_be_overridden(product, settings):
    settings.GATEWAY_FAILURE_RATE = 1
    with pytest.raises(gateway.GatewayTimeout):
        testing.run(checkout, order_of(product))
    assert books() == ("cancelled", 10, [True])


@pytest.mark.parametrize("card", [Card.GOOD, Card.DECLINED])
def test_the_checkout_survives_a_crash_anywhere(product, card):
    order = order_of(product, card=card)
    testing.assert_crash_safe(checkout, order, after_start=confirm, observe=books)


def test_an_order_in_flight_fits_the_code(product):
    handle = start(order_of(product))
    testing.drain()
    testing.assert_replays(handle)
    assert "confirmation" in handle.why()


def test_a_large_order_is_reminded_of_and_escalated(product, mailoutbox):
    member_of(MANAGERS, "manager")
    owner = member_of(OWNERS, "owner")
    confirm(start(order := order_of(product, quantity=5)))
    testing.advance(3.5 * DAY)
    assert [(mail.to[0], mail.subject) for mail in mailoutbox] == [
        ("manager@example.com", f"Approve order {order.pk}"),
        ("manager@example.com", f"Reminder: Approve order {order.pk}"),
        ("owner@example.com", f"Escalated: approve order {order.pk}"),
    ]
    answer(owner, {"approved": "yes"})
    testing.advance(timedelta(minutes=1))
    assert books() == ("shipped", 5, [False])


def test_dunning_tries_on_days_one_three_and_seven():
    invoice = Invoice.objects.create(email="ann@example.com", amount=20)
    handle = invoice.dunning.start()
    testing.advance(timedelta(hours=1))
    tries = []
    for _ in range(7):
        testing.advance(DAY)
        tries.append(Charge.objects.count())
    assert (tries, handle.result()) == ([1, 1, 2, 2, 2, 2, 3], False)
    assert Invoice.objects.get().status == "written_off"


def test_dunning_stops_when_the_invoice_is_paid():
    invoice = Invoice.objects.create(email="ann@example.com", amount=20)
    handle = invoice.dunning.start()
    testing.advance(2 * DAY)
    dbos.send(handle.id, None, invoices.PAID)
    testing.advance(30 * DAY)
    assert (handle.result(), Charge.objects.count()) == (True, 1)


@pytest.fixture
def shop_schedules(db):
    """They run, and it is noon, far from a tick."""
    now = testing.now()
    testing.advance(now.replace(hour=12) + DAY - now)
    SalesReport.objects.all().delete()


def test_the_report_runs_each_night(shop_schedules):
    testing.advance(3 * DAY)
    assert [f"{report.until:%H:%M}" for report in SalesReport.objects.all()] == ["02:30"] * 3


def test_mail_keeps_to_its_rate(mailoutbox):
    send_email.start_many([("ann@example.com", "Hello", "")] * 40)
    testing.drain()
    assert len(mailoutbox) == 30
    testing.advance(timedelta(minutes=1))
    assert len([mail for mail in mailoutbox if mail.subject == "Hello"]) == 40
