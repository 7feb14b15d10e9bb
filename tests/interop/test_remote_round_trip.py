"""A Django workflow calls a real DBOS application, which calls back, and each side is killed."""

import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django.interop import remote, schema
from tests.support.common import book, marks, result, wait_until
from tests.support.interop import wait_until_parked
from tests.support.remote import Application


@dbos.workflow(name="remote.checkout")
def checkout(place, amount):
    charge = remote("charge", "billing", *place).start(amount)
    book("stage", dbos.get_event(charge, "stage"))
    dbos.send(charge, "visa", "card")
    return charge.result()


@dbos.workflow(name="remote.approve")
def approve(amount):
    book("asked", amount)
    return dbos.recv("decision")


@pytest.fixture
def views(transactional_db, settings):
    """Our views take another name, since the application's own schema is called dbos."""
    settings.DBOS = {**getattr(settings, "DBOS", {}), "INTEROP_SCHEMA": "django"}
    with connection.schema_editor() as editor:
        schema.create(editor)
    yield
    with connection.schema_editor() as editor:
        schema.drop(editor)


def check_the_other_calls_on_typescript(app):
    started = [app.workflow("add").start(2, 3), app.workflow("double", class_name="Maths").start(4)]
    failed, (chat, doomed) = app.workflow("fail").start(), app.workflow("chat").start_many([(), ()])
    assert dbos.gather(started, timeout=30) == [5, 8]
    with pytest.raises(dbos.RemoteError, match="RangeError: no such account"):
        result(failed)
    assert dbos.get_event(chat, "plain", timeout=30) == {"a": [1]}
    with pytest.raises(dbos.SerializationError, match="js_superjson"):
        dbos.get_event(chat, "secret", timeout=30)
    dbos.send(chat, "hello", "in")
    assert list(dbos.read_stream(chat, "log", timeout=30)) == ["first", "hello"]
    assert dbos.cancel(doomed, children=True) == [doomed.id]
    assert doomed.status() == "CANCELLED"


@pytest.mark.parametrize(("language", "database"), [("python", "billing"), ("typescript", None)])
def test_there_and_back_with_each_side_killed(
    views, start_worker, django_db_blocker, language, database
):
    app = Application(language, database, "dbos")
    with app.running(), app.in_settings(django_db_blocker):
        if language == "typescript":
            check_the_other_calls_on_typescript(app)
        worker = start_worker()
        order = checkout.start(app.place, 7)
        wait_until(lambda: marks("asked"), "the application to call back")
        wait_until_parked(order.id)
        wait_until_parked("approval")
        app.kill()  # It is in the step that waits for Django.
        worker.kill()
        app.start()
        start_worker()
        dbos.send("approval", "approved", "decision")
        assert result(order) == ["visa", "approved"]
        assert (marks("stage"), marks("asked"), app.count("charge")) == (["charging"], [7], 1)
