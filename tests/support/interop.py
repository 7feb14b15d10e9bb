"""The dbos schema for one test module, and workflows for its clients."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from dbos import DBOSClient, DBOSPortableJSONSerializer
from django.db import connection, transaction
from django.dispatch import receiver
from sqlalchemy import URL
from sqlalchemy.exc import DBAPIError

import dbos_django as dbos
from dbos_django import signals
from dbos_django.interop import schema as interop
from tests.support.common import book, gate, mark, note, row, wait_until

accounts = dbos.Queue("interop-accounts", partition_concurrency=1)
side = dbos.Queue("interop-side")


@pytest.fixture(scope="module")
def schema(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock(), connection.schema_editor() as editor:
        interop.create(editor)
    yield
    with django_db_blocker.unblock(), connection.schema_editor() as editor:
        interop.drop(editor)


def database_url(user=None, password=None):
    given = connection.settings_dict
    url = URL.create(
        "postgresql",
        username=user or given["USER"],
        password=password or given["PASSWORD"] or None,
        database=given["NAME"],
        query={key.lower(): str(given[key]) for key in ("HOST", "PORT") if given[key]},
    )
    return url.render_as_string(hide_password=False)


def sql(text, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(text, parameters or None)
        return cursor.fetchall() if cursor.description else None


def wait_until_parked(id):
    """Parked, with its own wake-up handled, so that only somebody else's can wake it."""
    wait_until(
        lambda: row(id).status == "SUSPENDED" and not sql("SELECT 1 FROM dbos_wakeups"),
        f"{id} to park",
    )


@pytest.fixture
def connect():
    clients = []

    def connect(url=None, **options):
        clients.append(DBOSClient(system_database_url=url or database_url(), **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.destroy()


@pytest.fixture
def client(connect):
    return connect(serializer=DBOSPortableJSONSerializer())


def enqueue(client, name, *args, **options):
    return client.enqueue({"workflow_name": name, "queue_name": "default"} | options, *args)


def answer(handle):
    """The client's wait has no timeout."""
    wait_until(lambda: dbos.handle(handle.workflow_id).status().ended)
    return handle.get_result()


def refused(text):
    return pytest.raises(DBAPIError, match=text)


def behind_a_lock(call, change):
    """Has the call read the rows before ``change`` commits, and write them after."""
    blocked = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    with ThreadPoolExecutor(1) as thread:
        with transaction.atomic():
            change()
            pending = thread.submit(call)
            wait_until(lambda: pending.done() or sql(blocked), "the client to wait for the row")
            assert not pending.done(), pending.result()
        return pending.result()


@dbos.workflow(name="interop.add")
def add(a, b=0):
    return note("sum", a + b)


@dbos.workflow(name="interop.fail")
def fail():
    raise ValueError("no such account")


@dbos.workflow(name="interop.listen")
def listen(count=1, topic="in"):
    return [dbos.recv(topic) for _ in range(count)]


@dbos.step(name="price")
def price():
    mark("price")
    return Decimal("1.50")


@dbos.workflow(name="interop.publish")
def publish(amount=1):
    total = price() * amount
    dbos.set_event("total", total)
    dbos.set_event("stage", "priced")
    dbos.write_stream("log", total)
    dbos.write_stream("log", "done")
    dbos.close_stream("log")
    note("types", [type(amount).__name__, type(total).__name__])
    return total


@dbos.workflow(name="interop.saga")
def saga(hold=False):
    dbos.compensate(book, "undone")
    book("done")
    if hold:
        gate("saga")
    return dbos.recv("in")


@dbos.workflow(name="interop.parent")
def parent():
    return saga.using(id="child").start().result()


@dbos.workflow(name="interop.watch")
def watch(id):
    try:
        return dbos.handle(id).result()
    except dbos.WorkflowError as error:
        return type(error).__name__


@receiver(signals.workflow_cancelled)
def mark_cancel(workflow_id, name, **kwargs):
    if name.startswith("interop."):
        mark("cancelled", workflow_id)
