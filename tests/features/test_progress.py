"""Progress for end users: polling, and the manual's server-sent events under a real ASGI server."""

import socket
import threading
from decimal import Decimal
from http.client import HTTPConnection
from types import ModuleType

import pytest
import uvicorn
from django.core.asgi import get_asgi_application
from django.test import Client
from django.urls import path, reverse

import dbos_django as dbos
from dbos_django import testing
from project import urls as shop_urls
from project.models import Order, Product
from project.models.orders import CONFIRMATION
from tests.support.common import result, wait_until
from tests.support.manual import ROOT, blocks


def place_order(client):
    product = Product.objects.create(name="Kettle", price=Decimal(10), stock=10)
    form = {"email": "ann@example.com", "product": product.pk, "quantity": 1, "card": "good"}
    client.post(reverse("storefront"), form)
    return Order.objects.get(product=product)


def poll(client, order, **query):
    return client.get(reverse("order-progress", args=[order.pk]), query)


@pytest.mark.django_db
def test_polling_with_the_offset_shows_each_entry_once(client):
    order = place_order(client)
    queued = poll(client, order).json()
    assert (queued["status"], queued["stage"], queued["journal"]) == ("ENQUEUED", None, [])
    testing.drain()
    waiting = poll(client, order, offset=queued["offset"]).json()
    assert (waiting["stage"], waiting["offset"], waiting["done"]) == ("confirm", 3, False)
    assert poll(client, order, offset=3).json()["journal"] == []
    dbos.send(order.workflow_id, True, CONFIRMATION)
    testing.advance(60)
    response = poll(client, order, offset=3)
    assert "no-store" in response["Cache-Control"]
    assert response.json()["done"]
    whole = list(dbos.read_stream(order.workflow_id, "journal"))
    assert waiting["journal"] + response.json()["journal"] == whole


@pytest.mark.django_db
def test_only_its_customer_sees_an_orders_progress(client):
    order, neighbour = place_order(client), Client()
    place_order(neighbour)
    statuses = [poll(visitor, order).status_code for visitor in (client, neighbour, Client())]
    assert statuses == [200, 404, 404]


@pytest.mark.django_db
def test_a_bad_offset_and_a_deleted_workflow_are_no_server_errors(client):
    order = place_order(client)
    assert {poll(client, order, offset=bad).status_code for bad in ("x", -1, 2**31)} == {400}
    dbos.delete(order.workflow_id)
    assert poll(client, order).status_code == 404


@dbos.step
def chatter(count):
    for number in range(count):
        dbos.write_stream("log", number)


@dbos.workflow
def chatty(count):
    chatter(count)
    raise ValueError


@pytest.mark.django_db
def test_a_workflow_that_has_ended_is_not_done_until_its_last_page():
    handle = chatty.start(1001)
    testing.drain()
    first = handle.progress("log")
    assert (first.status, first.values, first.done) == ("ERROR", list(range(1000)), False)
    last = handle.progress("log", first.offset)
    assert (last.values, last.offset, last.done) == ([1000], 1001, True)


@pytest.fixture
def subscribe(worker, settings):
    """Serves the manual's view. The worker comes first, so that it is forked with no threads."""
    urls = ModuleType("urls")
    (example,) = [b for b in blocks(ROOT / "docs/progress.md") if "def order_journal" in b.text]
    exec(example.text, vars(urls))
    urls.urlpatterns = [path("journal/<int:pk>/", urls.order_journal), *shop_urls.urlpatterns]
    settings.ROOT_URLCONF = urls
    server = uvicorn.Server(uvicorn.Config(get_asgi_application(), lifespan="off", log_config=None))
    listener = socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=server.run, args=[[listener]])
    thread.start()
    opened = []

    def subscribe(client, order, last_id=""):
        http = HTTPConnection(*listener.getsockname(), timeout=30)
        cookies = "; ".join(f"{name}={cookie.value}" for name, cookie in client.cookies.items())
        headers = {"Cookie": cookies, "Last-Event-ID": last_id}
        http.request("GET", f"/journal/{order.pk}/", headers=headers)
        opened.append(http)
        return http.getresponse()

    yield subscribe
    for http in opened:
        http.close()
    server.should_exit = True
    thread.join()


def next_event(response):
    lines = iter(lambda: response.readline().decode().strip(), "")
    event = dict(line.split(": ", 1) for line in lines)
    return next_event(response) if "retry" in event else event


def test_server_sent_events_arrive_live_and_go_on_after_a_reconnect(client, subscribe):
    order = place_order(client)
    live = subscribe(client, order)
    assert next_event(live) == {"id": "1", "data": '"Order received."'}
    assert [next_event(live)["id"] for _ in range(2)] == ["2", "3"]
    dbos.send(order.workflow_id, True, CONFIRMATION)
    assert "Payment confirmed" in next_event(live)["data"]
    again = subscribe(client, order, last_id="4")
    tracking_code = result(dbos.handle(order.workflow_id))
    for response in (live, again):
        assert tracking_code in next_event(response)["data"]
        assert next_event(response) == {"event": "end", "data": "done"}


def test_server_sent_events_check_access_and_tell_of_a_cancel(client, subscribe):
    order = place_order(client)
    assert subscribe(Client(), order).status == 404
    assert subscribe(client, order, last_id="x").status == 400
    wait_until(lambda: poll(client, order).json()["offset"] == 3)
    live = subscribe(client, order, last_id="3")
    dbos.cancel(order.workflow_id)
    assert next_event(live) == {"event": "end", "data": "stopped"}
