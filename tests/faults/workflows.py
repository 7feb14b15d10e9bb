"""The mix. Each workflow asserts what it is given, and returns its number if all was well."""

import asyncio
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from django.db import connection
from django.db.models import F

import dbos_django as dbos
from dbos_django.engine.scope import current

from .models import Account, Entry, Sighting, Touch

ACCOUNTS = 8
CONCURRENCY, WORKER_CONCURRENCY = 3, 2
RATE = (5, 0.2)
LETTERS = 3

limited_queue = dbos.Queue(
    "limited", concurrency=CONCURRENCY, worker_concurrency=WORKER_CONCURRENCY
)
rated_queue = dbos.Queue("rated", rate_limit=RATE)
locked_queue = dbos.Queue("locked", partition_concurrency=1)


def entry(label, saw=None, *, exactly_once):
    """The token begins with the owner's, so that a trigger can tell who wrote a checkpoint."""
    claim = current.get().run.claim
    run_key, step = dbos.current().idempotency_key.split(":")
    return Entry(
        token=f"{claim.owner}/{os.urandom(6).hex()}",
        exactly_once=exactly_once,
        workflow=claim.id,
        run_key=run_key,
        step=step,
        claim=claim.number,
        label=label,
        saw=saw,
    )


def write(line):
    line.save(force_insert=True)
    return line.token


@dbos.step(name="attempt")
def attempt(label, seconds=0):
    token = write(entry(label, exactly_once=False))
    time.sleep(seconds)
    return token


@dbos.step(name="attempt_async")
async def attempt_async(label, seconds=0):
    line = entry(label, exactly_once=False)
    await line.asave(force_insert=True)
    await asyncio.sleep(seconds)
    return line.token


@dbos.transaction(name="book")
def book(label, saw=None, seconds=0):
    token = write(entry(label, saw, exactly_once=True))
    time.sleep(seconds)
    return token


@dbos.transaction(
    name="book_transfer",
    isolation="serializable",
    retries=1000,
    retry_on=dbos.TransactionConflict,
    retry_delay=0.05,
    max_retry_delay=0.5,
)
def book_transfer(n):
    """Takes its locks in any order, so that it deadlocks and conflicts."""
    for account in (n % ACCOUNTS, n * 5 // 3 % ACCOUNTS):
        Account.objects.filter(pk=account).update(balance=F("balance") + 1)
    return write(entry("transfer", exactly_once=True))


@dbos.step
def add(a, b):
    return a + b


@dbos.step(retries=2, retry_delay=0.01, backoff=30)
def third_time():
    """Its second back-off is long enough to suspend it."""
    if (number := dbos.current().attempt) < 3:
        raise ConnectionError(number)
    return number


@dbos.step(timeout=0.05)
def dawdle():
    dbos.current().aborted.wait(60)
    raise InterruptedError


_places = threading.Semaphore(WORKER_CONCURRENCY)


@dbos.step
def take_a_place():
    if not _places.acquire(blocking=False):
        Sighting.objects.create(
            violation=True, what="worker_concurrency exceeded", workflow=dbos.current().workflow_id
        )
        return
    time.sleep(0.01)
    _places.release()


@dbos.step
def query_slowly():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(0.05)")
    dbos.set_event("queried", True)


def gate_file(name):
    return Path(os.environ["FAULTS_DIRECTORY"], f"{name}.gate")


@dbos.step
def pass_gate(name):
    """Lasts for as long as a fault wants it to, and makes no query."""
    while gate_file(name).exists():
        time.sleep(0.02)


@dbos.workflow
def quick(n):
    return add(add(n, 1), -1)


@dbos.workflow
def purchase(n):
    book("paid", attempt("charge"))
    return n


@dbos.workflow
def slow(n):
    book("paid", attempt("charge", 0.3), 0.05)
    query_slowly()
    return n


@dbos.workflow
def marathon(n):
    """Its step outlasts the lease."""
    book("paid", attempt("charge", 2.5))
    return n


@dbos.workflow
def payout(n):
    """A failover loses its debit while it is at the second gate."""
    pass_gate("debit")
    debit = book("debit")
    pass_gate("credit")
    book("credit", debit)
    return n


@dbos.workflow
def transfer(n):
    book_transfer(n)
    return n


@dbos.workflow
def flaky(n):
    assert third_time() == 3
    try:
        dawdle()
    except dbos.StepTimeout:
        book("timed out")
    return n


@dbos.workflow
def saga(n):
    dbos.compensate(book, "refunded")
    book("paid")
    dbos.compensate(book, "released")
    attempt("reserve", 0.02)
    raise LookupError(n)


@dbos.step
def call_courier():
    """Fails until an operator has retried it."""
    if not Touch.objects.filter(family=dbos.current().workflow_id[:8], action="retry").exists():
        raise ConnectionRefusedError


@dbos.workflow
def courier():
    book("packed")
    call_courier()


@dbos.workflow
def shipment(n):
    book("paid")
    try:
        courier.start().result()
    except ConnectionRefusedError:
        book("alerted")
        raise
    book("shipped")
    return n


@dbos.workflow
def sleeper(n):
    before = dbos.now()
    dbos.sleep(0.4)
    assert (dbos.now() - before).total_seconds() >= 0.39
    if dbos.patch("booked"):
        book("woke")
    return n


@dbos.workflow(timeout=0.5)
def overdue(n):
    dbos.compensate(book, "refunded")
    dbos.recv("never")


@dbos.workflow
def mailbox(n):
    for letter in range(LETTERS):
        assert dbos.recv("letter") == letter
    assert dbos.recv("letter", timeout=0.1, default=None) is None
    book("read")
    return n


@dbos.workflow
def echo(parent):
    dbos.set_event("ready", True)
    for _ in range(LETTERS):
        dbos.send(parent, dbos.recv())
    assert dbos.recv(timeout=0, default=None) is None


@dbos.workflow
def conversation(n):
    child = echo.start(dbos.current().workflow_id)
    assert dbos.get_event(child.id, "ready")
    for letter in range(LETTERS):
        dbos.send(child.id, letter)
        assert dbos.recv() == letter
    child.result()
    return n


@dbos.workflow
def runner(parent, seconds):
    dbos.sleep(seconds)
    dbos.send(parent, "here", "race")


@dbos.workflow
def racer(n):
    """A replay that saw another winner would diverge, or wait for a message that it has had."""
    child = runner.start(dbos.current().workflow_id, n % 4 * 0.03)
    winner, value = dbos.select(dbos.message("race"), dbos.timer(0.06), child)
    assert (value if winner == 0 else dbos.recv("race")) == "here"
    dbos.sleep(0.1)
    child.result()
    return n


@dbos.workflow
def family(n):
    children = quick.start_many([(i,) for i in range(8)])
    assert dbos.gather(children) == list(range(8))
    return purchase(n)


@dbos.workflow
def speaker():
    for word in range(4):
        dbos.write_stream("words", word)
    dbos.close_stream("words")


@dbos.workflow
def listener(n):
    child = speaker.start()
    assert list(dbos.read_stream(child.id, "words")) == [0, 1, 2, 3]
    child.result()
    return n


@dbos.workflow
def looper(n, rounds=3):
    book(f"round {rounds}")
    if rounds > 1:
        dbos.continue_as_new(n, rounds - 1)
    return n


@dbos.workflow
def merger(n):
    """Calls that fold into one workflow, unless a fault parts them."""
    id = dbos.current().workflow_id
    bounced = [quick.debounce(id, 0.2).start(i) for i in range(2)]
    twins = [quick.using(dedup_key=id, delay=0.1).start(n) for _ in range(2)]
    assert dbos.gather([*bounced, *twins])[1:] == [1, n, n]
    return n


@dbos.workflow
def victim():
    dbos.recv("never")


@dbos.workflow
def manager(n):
    child = victim.start()
    dbos.set_attributes(child.id, {"n": n})
    assert dbos.cancel(child.id) == [child.id]
    assert dbos.delete(child.id) == 1
    return n


@dbos.workflow
async def concurrent(n):
    first, _, total = await asyncio.gather(
        attempt_async("left", 0.05), attempt_async("right"), add(n, 0)
    )
    await dbos.asleep(n % 2 * 0.1)
    await book("joined", first)
    return await quick(total)


@dbos.workflow(queue=limited_queue)
def limited(n):
    take_a_place()
    return n


@dbos.workflow(queue=rated_queue)
def rated(n):
    return n


@dbos.workflow(queue=locked_queue)
def locked(n):
    book("enter")
    dbos.sleep(n % 2 * 0.08)
    book("leave")
    return n


@dbos.schedule("* * * * * *", name="beat", catch_up="all")
@dbos.workflow
def beat(tick):
    book(str(int(tick.timestamp())))


class Kind(NamedTuple):
    workflow: dbos.Workflow
    weight: float
    #: What it books, sorted.
    labels: str | None = ""
    #: How many workflows one start makes, at least.
    size: int = 1
    status: str = "SUCCESS"
    #: It depends on messages or on a live parent, so it is neither paused nor forked while live.
    talks: bool = False
    #: A fork or a rewind of it would meet what the first run has left behind.
    once: bool = False
    #: The operator leaves it alone, because a fault counts on it.
    spared: bool = False
    #: How many are started when a fault asks for it.
    burst: int = 8


MAILBOX = Kind(mailbox, 3, "read", talks=True)
PAYOUT = Kind(payout, 0.5, "credit,debit")
KINDS = [
    PAYOUT,
    Kind(quick, 25),
    Kind(purchase, 15, "paid"),
    Kind(slow, 4, "paid"),
    Kind(marathon, 0.3, "paid"),
    Kind(transfer, 3, "transfer"),
    Kind(flaky, 2, "timed out"),
    Kind(saga, 3, "paid", 2, "ERROR"),
    Kind(shipment, 2, "alerted,paid,shipped", 2, once=True),
    Kind(sleeper, 3, "woke"),
    Kind(overdue, 2, None, status="CANCELLED", once=True),
    MAILBOX,
    Kind(conversation, 2, size=2, talks=True),
    Kind(racer, 2, size=2, talks=True),
    Kind(family, 3, size=10),
    Kind(listener, 2, size=2),
    Kind(looper, 2, "round 1,round 2,round 3"),
    Kind(merger, 2, size=3, once=True),
    Kind(manager, 2, size=2, once=True),
    Kind(concurrent, 4, "joined", 2),
    Kind(limited, 3),
    Kind(rated, 2),
    Kind(locked, 2, "enter,leave"),
]
