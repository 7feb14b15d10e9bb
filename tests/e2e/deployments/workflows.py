import asyncio
import time

from django.db import connection, connections
from django.db.models import F
from django.dispatch import receiver
from django.utils import timezone

import dbos_django as dbos
from dbos_django import signals
from dbos_django.conf import config
from tests.app.models import Account, Effect
from tests.support.common import gate, worker_pid

narrow = dbos.Queue("deployed", concurrency=4, rate_limit=(1000, 1), partition_concurrency=2)


def effects():
    return Effect.objects.using(config().database)


@dbos.transaction(name="deployed.pay")
def pay(key):
    effects().create(key=key, pid=worker_pid())
    Account.objects.using(config().database).filter(name="till").update(balance=F("balance") + 1)
    with connections[config().database].cursor() as cursor:
        cursor.execute("SHOW transaction_isolation")
        return cursor.fetchone()[0]


@dbos.step(name="deployed.count")
async def count(key):
    await dbos.aset_event("counting", key)
    return await effects().filter(key=key).acount()


@dbos.workflow(queue=narrow)
async def checked_payment(key):
    isolation, _ = await asyncio.gather(pay(key), dbos.asleep(0.06))
    return isolation, await count(key)


@dbos.workflow
def everything(key):
    """Its texts hold what a driver or a pooler could take for syntax."""
    dbos.compensate(pay, f"{key} undone")
    dbos.set_event("began", dbos.now())
    letter = dbos.recv("100% $1 '%s'")
    dbos.write_stream("letters", letter)
    dbos.sleep_until(dbos.now())
    children = [checked_payment.using(partition=n % 3).start(f"{key} {n}") for n in range(6)]
    dbos.select(dbos.timer(30), *children)
    return dbos.gather(children), len(dbos.list_workflows(ids=[child.id for child in children]))


@dbos.workflow
def held(key):
    pay(key)
    gate(key)
    return worker_pid()


@dbos.workflow
def double(n):
    return n * 2


@dbos.step(name="deployed.query_log")
def query_log():
    before = len(connection.queries_log)
    effects().count()
    return before, len(connection.queries_log)


@dbos.workflow
def logged():
    return [query_log() for _ in range(3)]


@dbos.workflow
def clock(moment):
    dbos.sleep_until(moment)
    return moment, dbos.now(), dbos.step(timezone.now, name="deployed.now")()


@dbos.step(name="deployed.busy")
def busy():
    effects().create(key="busy")
    time.sleep(0.2)


@dbos.step(name="deployed.busy_async")
async def busy_async():
    for _ in range(3):
        await effects().acreate(key="busy")


@dbos.workflow
def heavy():
    busy()
    pay("heavy")


@dbos.workflow
async def heavy_async():
    await asyncio.gather(busy_async(), busy(), pay("heavy"))


@receiver(signals.workflow_succeeded, sender=None)
def after_heavy_work(name, **kwargs):
    if name == heavy.name:
        effects().exists()


@dbos.transaction(name="deployed.stray")
def stray(statement):
    effects().create(key="stray")
    with connections["other"].cursor() as cursor:
        cursor.execute(statement)


@dbos.step(name="deployed.elsewhere")
def elsewhere(statement):
    with connections["other"].cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


@dbos.workflow
def on_other_alias(statement, transactional):
    return (stray if transactional else elsewhere)(statement)


def add_request():
    """It is made on demand, since the upgrade tests import this module with an older release."""
    return dbos.Request[int, int]("add")


@dbos.workflow
def counter():
    """It adds up the numbers that it is asked to, until one is 0."""
    total, n = 0, None
    while n != 0:
        request = dbos.recv(add_request())
        total += (n := request.value)
        dbos.write_stream("totals", total)
        request.reply(total)
    return total
