"""The shop's support agent, through its pages."""

import json
from decimal import Decimal

import pytest
from django.test import Client
from django.urls import reverse

import dbos_django as dbos
from dbos_django import testing
from project import gateway
from project.models.orders import Order, Product
from project.support import script
from project.support.workflows import CHAT, chat_id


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


def post(client, name, order, **data):
    """Returns what the chat has gained, and the id of its last event."""
    handle = dbos.handle(chat_id(order.pk))
    offset = handle.progress(CHAT).offset if dbos.list_workflows(ids=[handle.id]) else 0
    assert client.post(reverse(name, args=[order.pk]), data).status_code == 302
    testing.drain()
    progress = handle.progress(CHAT, offset)
    words = [
        each if isinstance(each, str) else each.get("question", "") for each in progress.values
    ]
    return "".join(words), progress.offset


def is_refunded():
    return gateway.Charge.objects.get().refunded


def test_the_agent_looks_the_order_up_and_asks_before_it_refunds(client, order):
    said, _ = post(client, "support", order, text="Where is it?")
    assert said == "Your order of 1 x Kettle is shipped. Its tracking code is TRK-1."
    said, refused = post(client, "support", order, text="A refund, please.")
    assert said == "Refund $10.00 to your card?"
    assert post(client, "support-decide", order, question=refused)[0] == "All right, no refund."

    _, question = post(client, "support", order, text="I do want my money back.")
    assert post(client, "support-decide", order, question=refused, approve="")[0] == ""
    testing.advance(2 * 86400)
    assert not is_refunded()
    said, _ = post(client, "support-decide", order, question=question, approve="")
    assert (said, is_refunded()) == ("$10.00 is on its way back to your card.", True)

    events = client.get(reverse("support-events", args=[order.pk])).streaming_content
    assert json.dumps({"customer": "Where is it?"}) in (next(events) + next(events)).decode()


def test_only_its_customer_can_chat_and_an_old_chat_is_replaced(client, order):
    post(client, "support", order, text="Hello")
    for name in ("support", "support-events"):
        assert Client().get(reverse(name, args=[order.pk])).status_code == 404
    decide = reverse("support-decide", args=[order.pk])
    assert Client().post(decide, {"question": 1}).status_code == 404
    assert {client.post(decide, {"question": n}).status_code for n in ("x", 0, 1, 2, 99)} == {404}
    page = client.post(reverse("support", args=[order.pk]), {"text": "\0"}, follow=True)
    assert "up to 500 characters" in page.text

    testing.advance(31 * 86400)
    post(client, "support", order, text="Again")
    assert dbos.handle(chat_id(order.pk)).progress(CHAT).values[0] == {"customer": "Again"}
