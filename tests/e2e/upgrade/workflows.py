"""Workflows that can be left in any state. Files in the worker's folder stand for deploys."""

import asyncio
import os
import signal
import threading
from pathlib import Path

from django.utils import timezone, translation

import dbos_django as dbos
from tests.app.models import Effect
from tests.e2e.upgrade.values import ERRORS, VALUES, describe, tenant
from tests.support.common import worker_pid

#: Long enough for the release to be stopped first, and short enough to wait for.
SOON = 6

dbos.Queue("held", concurrency=5)
dbos.Queue("accounts", partition_concurrency=1)


def deployed(name):
    return Path(name).exists()


def wait_for_the_upgrade():
    while not deployed("upgraded"):
        threading.Event().wait(0.05)


def record(label):
    now = dbos.current()
    value = [label, now.idempotency_key]
    Effect.objects.create(key=now.workflow_id, value=value, pid=worker_pid())


@dbos.transaction
def book(label):
    record(label)


@dbos.step
def call(label):
    record(label)


@dbos.step
def slow(label):
    record(label)
    wait_for_the_upgrade()
    return "slow"


@dbos.transaction
def slow_transaction():
    record("slow")
    Path("in a transaction").touch()
    wait_for_the_upgrade()
    return "slow"


@dbos.step(retries=1, retry_delay=SOON)
def flaky():
    record("flaky")
    if dbos.current().attempt == 1:
        raise ConnectionError
    return dbos.current().attempt


@dbos.step
def crash():
    if not deployed("upgraded"):
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@dbos.step
def deliver():
    if not deployed("upgraded"):
        raise ConnectionError("The carrier is down.")
    record("deliver")
    return "delivered"


@dbos.step
def surroundings():
    return [translation.get_language(), timezone.get_current_timezone_name(), tenant.get()]


def receive():
    return dbos.recv("go")


def misfit():
    call("renamed") if not deployed("bad deploy") else book("renamed")
    return receive()


def patched():
    branch = "new" if deployed("patch") and dbos.patch("fraud-check") else "old"
    book(branch)
    receive()
    return branch


def recorded():
    values = repr([dbos.now(), dbos.random(), dbos.uuid()])
    dbos.set_event("recorded", values)
    receive()
    return values


def publish():
    dbos.write_stream("lines", 1)
    receive()
    dbos.write_stream("lines", 2)
    dbos.close_stream("lines")
    dbos.set_event("total", 3)
    return "published"


def undo_slowly():
    dbos.compensate(slow, "slow refund")
    dbos.compensate(book, "release")
    raise ValueError("no")


def loop():
    # The same step with other arguments, which today's code tells apart and a release may not.
    for label in "ab":
        book(label)
    receive()
    book("c")
    return "looped"


PLANS = {
    "plain": lambda: "done",
    "recv": receive,
    "recv timeout": lambda: dbos.recv("never", timeout=SOON, default="timed out"),
    "sleep": lambda: dbos.sleep(SOON),
    "select": lambda: dbos.select(dbos.timer(3600), dbos.message("go")),
    "select timer": lambda: dbos.select(dbos.message("never"), dbos.timer(SOON))[0],
    "child": lambda: order("recv"),
    "gather": lambda: dbos.gather([order.start("plain"), order.start("recv")]),
    "result": lambda: dbos.handle("recv").result(),
    "get_event": lambda: dbos.get_event("publish", "total"),
    "read_stream": lambda: list(dbos.read_stream("publish", "lines")),
    "publish": publish,
    "mid-step": lambda: slow("slow"),
    "mid-transaction": slow_transaction,
    "back-off": flaky,
    "misfit": misfit,
    "patch": patched,
    "recorded": recorded,
    "loop": loop,
    "context": lambda: [surroundings(), receive(), surroundings()],
    "fail": deliver,
    "undo slowly": undo_slowly,
}


@dbos.workflow(name="order")
def order(plan):
    dbos.compensate(book, "refund")
    book("before")
    result = PLANS[plan]()
    book("after")
    return result


@dbos.workflow(name="crasher", max_recoveries=0)
def crasher():
    book("before")
    return crash()


@dbos.workflow(name="echo")
def echo(value):
    book("echo")
    return value


@dbos.workflow(name="counter")
def counter(count):
    book(f"round {count}")
    if count == 1:
        receive()
    if count < 2:
        dbos.continue_as_new(count + 1)
    return count


@dbos.step
async def double(number):
    await asyncio.sleep(0)
    return 2 * number


@dbos.workflow(name="async order")
async def async_order(plan):
    await book.acall("before")
    wait = dbos.arecv("go") if plan == "recv" else slow.acall("slow")
    results = await asyncio.gather(double(1), wait, double(2))
    await book.acall("after")
    return results


@dbos.workflow(name="tree")
def tree():
    book("before")
    results = dbos.gather([echo.start("fine"), leaf.start()])
    book("after")
    return results


@dbos.workflow(name="leaf")
def leaf():
    book("before")
    return deliver()


@dbos.step
def produce():
    record("produce")
    return VALUES


@dbos.step
def throw(kind):
    make, _ = ERRORS[kind]
    raise make()


@dbos.workflow(name="failure")
def failure(kind):
    throw(kind)


def misread_errors():
    wrong = []
    for kind, (_, is_right) in ERRORS.items():
        try:
            throw(kind)
        except Exception as error:
            if is_right(error):
                continue
        wrong.append(kind)
    return wrong


@dbos.workflow(name="keeper")
def keeper(argument):
    produced, wrong = produce(), misread_errors()
    dbos.set_event("values", VALUES)
    dbos.write_stream("values", VALUES)
    receive()
    return [argument, produced, dbos.recv("values")], wrong


@dbos.workflow(name="traffic")
def traffic(number):
    """Parks half-way, so that one version's worker often replays what the other's has stored."""
    dbos.compensate(book, "refund")
    book("before")
    produced, wrong = produce(), misread_errors()
    child = echo.start(number)
    dbos.set_event("number", number)
    receive()
    book("after")
    if number % 5 == 0:
        raise ValueError("declined")
    return child.result(), describe(produced) == describe(VALUES), wrong


@dbos.schedule("* * * * * *", name="declared", catch_up="all")
@dbos.workflow(name="tick")
def tick(when, *args):
    book("tick")
    return when, *args
