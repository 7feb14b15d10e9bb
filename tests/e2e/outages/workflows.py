"""Sagas that stop at a gate, so that a test can break the database at a known point.

The database is the thing that breaks, so gates and the journal are files in the worker's folder.
"""

import asyncio
import json
import threading
from contextlib import contextmanager
from pathlib import Path

from django.db import connection, connections, transaction

import dbos_django as dbos
from tests.app.models import Effect

#: The advisory lock that a test holds to keep a step in the middle of a query.
LOCK = 12


def journal(event):
    now = dbos.current()
    with Path("journal").open("a") as file:
        file.write(json.dumps([now.workflow_id, event, now.attempt]) + "\n")


def wait_at(gate):
    journal(f"reached {gate}")
    while not Path(gate).exists():
        threading.Event().wait(0.02)
    journal(f"passed {gate}")


@contextmanager
def attempt():
    journal("attempt")
    try:
        yield
    except Exception as error:
        journal(f"raised {error}")
        raise


def record(key):
    Effect.objects.create(key=key, value=dbos.current().workflow_id, pid=0)


@dbos.transaction
def debit():
    record("debit")


@dbos.transaction
def credit():
    with attempt():
        record("credit")


@dbos.transaction
def refund():
    record("refund")


@dbos.workflow
def child():
    return "done"


def write():
    with attempt():
        record("write")


def write_in_atomic():
    with attempt(), transaction.atomic():
        record("write")


def write_and_wrap_errors():
    try:
        write()
    except Exception as error:
        raise RuntimeError("The order could not be saved.") from error


def publish():
    with attempt():
        dbos.set_event("progress", 1)


def pause_between_queries():
    with attempt():
        Effect.objects.exists()
        wait_at("outage")
        record("write")


def pause_in_a_query():
    with attempt(), connection.cursor() as cursor:
        journal("reached outage")
        cursor.execute("SELECT pg_advisory_xact_lock_shared(%s)", [LOCK])
        record("write")


def time_out():
    with attempt(), transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL statement_timeout = 20")
        cursor.execute("SELECT pg_sleep(60)")


def break_a_constraint():
    with attempt():
        Effect.objects.create(pk=Effect.objects.earliest("pk").pk, key="twin", pid=0)


def use_a_database_that_is_down():
    with attempt():
        Effect.objects.using("down").exists()


def write_to_a_replica():
    with attempt():
        Effect.objects.using("replica").create(key="write", pid=0)


def lose_another_connection():
    with attempt(), connections["replica"].cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")


ACTIONS = {
    "set_event": lambda: dbos.set_event("progress", 1),
    "write_stream": lambda: dbos.write_stream("lines", 1),
    "send": lambda: dbos.send(dbos.current().workflow_id, 1),
    "start a child": lambda: child.start().result(),
    "sleep": lambda: dbos.sleep(0.01),
}
for function in (
    write,
    write_in_atomic,
    write_and_wrap_errors,
    publish,
    pause_between_queries,
    pause_in_a_query,
    time_out,
    break_a_constraint,
    use_a_database_that_is_down,
    write_to_a_replica,
    lose_another_connection,
):
    for decorator in (dbos.step, dbos.transaction):
        name = f"{decorator.__name__} {function.__name__}"
        ACTIONS[name] = decorator(function, name=name)
        name = f"retried {name}"
        ACTIONS[name] = decorator(function, name=name, retries=1, retry_delay=0)


@dbos.workflow(name="saga")
def saga(action):
    dbos.compensate(refund)
    debit()
    if "pause" not in action:
        # In the body, and not in a step, whose checkpoint would be the first to meet the outage.
        wait_at("outage")
    ACTIONS[action]()
    credit()
    return "shipped"


@dbos.step
def slow_step(gate):
    wait_at(gate)


@dbos.step
async def slow_async_step(gate):
    journal(f"reached {gate}")
    while not Path(gate).exists():  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.02)


@dbos.workflow(name="transfer")
def transfer(_):
    dbos.compensate(refund)
    slow_step("debit")
    debit()
    slow_step("outage")
    credit()
    return "shipped"


@dbos.workflow(name="async transfer")
async def async_transfer(_):
    await dbos.acompensate(refund)
    await slow_async_step("debit")
    await debit.acall()
    await slow_async_step("outage")
    await credit.acall()
    return "shipped"
