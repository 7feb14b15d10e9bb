"""The shop's support agent, through its pages."""

import json
from decimal import Decimal

import pytest
from django.test import Client
from django.urls import reverse

import dbos_django as dbos
from dbos_django import inbox, testing
from project import gateway
from project.apps import MANAGERS
from project.models.orders import Order, Product
from project.support import script
from project.support.workflows import CHAT, chat_id
from tests.support.shop import member_of


@pytest.fixture
def order(db, client, monkeypatch, settings):
    monkeypatch.setattr(script, "SECONDS_A_WORD", 0)
    settings.GATEWAY_FAILURE_RATE = 0
    customer = client.get(reverse("storefront")).cookies["customer"].value.partition(":")[0]
    product = Product.objects.create(name="Kettle", price=Decimal(10), stock=1)
    order = Order.objects.create(
        customer=customer, product=product, total=10, status="shipped", tracking_code="TRK-1"
    )
    gateway.charge("good", order.total, reference=order.payment_reference, key="key")
    return order


def said_after(order, action):
    """Returns what the agent adds to the chat."""
    handle = dbos.handle(chat_id(order.pk))
    offset = handle.progress(CHAT).offset if dbos.list_workflows(ids=[handle.id]) else 0
    action()
    testing.drain()
    values = handle.progress(CHAT, offset).values
    return "".join(each if isinstance(each, str) else each.get("waiting", "") for each in values)


def write(client, order, text):
    page = reverse("support", args=[order.pk])
    return said_after(order, lambda: client.post(page, {"text": text}))


def decide(manager, order, approved):
    assignment = inbox.for_user(manager).about(order).get()
    return said_after(order, lambda: assignment.submit(manager, {"approved": approved}))


def is_refunded():
    return gateway.Charge.objects.get().refunded


def test_the_agent_looks_the_order_up_and_asks_before_it_refunds(client, order):
    manager = member_of(MANAGERS, "manager")
    said = write(client, order, "Where is it?")
    assert said == "Your order of 1 x Kettle is shipped. Its tracking code is TRK-1."
    assert write(client, order, "A refund, please.") == "I have asked a manager to approve that."
    assert inbox.for_user(manager).get().description == "The customer writes: A refund, please."
    assert decide(manager, order, "no") == "I am sorry, the refund was not approved."

    write(client, order, "I do want my money back.")
    testing.advance(2 * 86400)
    assert not is_refunded()
    said = decide(manager, order, "yes")
    assert (said, is_refunded()) == ("$10.00 is on its way back to your card.", True)
    assert write(client, order, "And now?") == "Your order of 1 x Kettle has been refunded."

    events = client.get(reverse("support-events", args=[order.pk])).streaming_content
    assert json.dumps({"customer": "Where is it?"}) in (next(events) + next(events)).decode()


def test_only_its_customer_can_chat_and_an_old_chat_is_replaced(client, order):
    write(client, order, "Hello")
    for name in ("support", "support-events"):
        assert Client().get(reverse(name, args=[order.pk])).status_code == 404
    page = client.post(reverse("support", args=[order.pk]), {"text": "\0"}, follow=True)
    assert "up to 500 characters" in page.text

    testing.advance(31 * 86400)
    write(client, order, "Again")
    assert dbos.handle(chat_id(order.pk)).progress(CHAT).values[0] == {"customer": "Again"}
