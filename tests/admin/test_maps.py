"""What an operator sees of a map, and does about it."""

import pytest

import dbos_django as dbos
from dbos_django import testing
from tests.support.admin import act, link, listed, pay, ran, text, url, waiter
from tests.support.common import mark

pytestmark = pytest.mark.django_db


@dbos.step(name="console.chunk")
def chunk(key):
    return pay(key) if key.startswith("bad") else key


@dbos.workflow(name="console.import")
def import_all():
    return len(dbos.map(chunk, ["a", "bad1", "b", "bad2", "c"], concurrency=2, on_error="hold"))


def test_an_operator_finds_the_failed_items_and_lets_the_import_go_on(admin_client):
    handle = ran(import_all, "import")
    page = admin_client.get(url("import"))
    assert "3 done, 2 failed, 5 in total. The workflow goes on once" in text(page, "dbos-map-1")

    failed = link(page, "List the failed items")
    first, second = listed(admin_client, failed)
    mark("mended")
    act(admin_client, "retry", [first], failed)
    act(admin_client, "cancel", [second], failed)
    testing.drain()
    assert handle.result() == 5
    card = text(admin_client.get(url("import")), "dbos-map-1")
    assert card.endswith("4 done, 1 failed, 5 in total.")


def test_a_cancel_says_that_it_stops_the_items(admin_client):
    ran(dbos.workflow(lambda: dbos.map(waiter, "abc", 2), name="console.mapping"), "mapping")
    page = text(admin_client.get(url("mapping", "cancel")))
    assert "Descendants, cancelled too 3" in page
    assert "keep running" not in page
