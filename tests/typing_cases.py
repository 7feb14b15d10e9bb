"""What a type checker makes of the public calls. mypy checks this file, and nothing runs it.

Each ``type: ignore[code]`` is an assertion: strict mypy fails if that error does not occur.
"""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, assert_type
from uuid import UUID

from django.contrib.auth.models import Group

import dbos_django as dbos
from dbos_django import Handle, testing


@dataclass
class Address:
    street: str


ADDRESS = dbos.Topic[Address]("address")


@dbos.step
def bare_step(n: int) -> str:
    return str(n)


@dbos.step(retries=3, retry_on=(OSError, KeyError), timeout=timedelta(seconds=5))
def tuned_step(n: int, *, unit: str = "g") -> Decimal:
    return Decimal(n)


@dbos.step
async def async_step(n: int) -> str:
    return str(n)


@dbos.step(retries=1, retry_on=lambda error: True)
async def tuned_async_step(n: int) -> bytes:
    return bytes(n)


@dbos.transaction
def bare_transaction(n: int) -> bool:
    return bool(n)


@dbos.transaction(isolation="serializable", retries=1)
def tuned_transaction(n: int) -> bool:
    return bool(n)


class Gateway:
    @dbos.step
    def charge(self, cents: int) -> str:
        return str(cents)


class Team(Group):
    class Meta:
        proxy = True

    @dbos.workflow
    def rename(self, name: str) -> int:
        return self.store(name)

    @dbos.workflow(exclusive=True)
    async def notify(self, *, loudly: bool) -> str:
        return await self.mail(1)

    @dbos.transaction
    def store(self, name: str) -> int:
        return len(name)

    @dbos.step
    async def mail(self, n: int) -> str:
        return str(n)


async def model_methods(team: Team) -> None:
    assert_type(team.rename.start("a"), Handle[int])
    assert_type(team.rename.using(id="a").debounce("key", 1).start(name="a"), Handle[int])
    assert_type(team.rename("a"), int)
    assert_type(Team.rename.start(team, "a"), Handle[int])
    assert_type(await team.notify(loudly=True), str)
    assert_type(await team.notify.astart(loudly=True), Handle[str])
    assert_type(await team.store.acall("a"), int)
    assert_type(testing.run(team.rename, "a"), int)
    assert_type(team.store.start("a"), Handle[int])
    assert_type(team.mail.using(priority=1).start(1), Handle[str])
    assert_type(dbos.map(team.rename, ["a"]), list[int])
    dbos.compensate(team.store, "a")
    team.rename.start(1)  # type: ignore[arg-type]
    team.rename.start(team, "a")  # type: ignore[call-arg,arg-type]
    Team.rename.start("a", "a")  # type: ignore[arg-type]
    team.notify(loudly=True)  # type: ignore[unused-coroutine]


@dbos.workflow
def bare(n: int, *, rush: bool = False) -> str:
    return str(n)


@dbos.workflow(name="tuned", queue=dbos.Queue("q", rate_limit=(1, 60)), timeout=60)
def tuned(n: int) -> Decimal:
    return Decimal(n)


@dbos.workflow
async def bare_async(n: int) -> str:
    return str(n)


@dbos.workflow(max_recoveries=1)
async def tuned_async(n: int) -> Decimal:
    return Decimal(n)


@dbos.schedule("@daily", overlap="skip")
@dbos.workflow
def nightly(tick: datetime) -> int:
    return tick.day


def right_starts() -> None:
    assert_type(bare.start(1, rush=True), Handle[str])
    assert_type(tuned.start(n=1).result(timeout=5), Decimal)
    assert_type(bare_async.start(1).result(), str)
    assert_type(tuned_async.start(1), Handle[Decimal])
    assert_type(bare.using(id=7, delay=timedelta(1), id_reuse="reject").start(1), Handle[str])
    assert_type(bare_async.using(priority=1).debounce("key", 5).start(1), Handle[str])
    assert_type(bare.start_many([(1,), (2,)]), list[Handle[str]])
    assert_type(nightly.start(dbos.now()), Handle[int])
    assert_type(dbos.named("elsewhere").start("anything", at=1), Handle[Any])
    assert_type(bare.start(1).status(), dbos.Status)
    assert_type(testing.run(tuned, 1), Decimal)
    assert_type(testing.run(bare_async.using(id="a"), 1), str)


@dbos.schedule("@hourly")
@dbos.step(retries=3)
def hourly(tick: datetime) -> int:
    return tick.hour


async def right_jobs() -> None:
    assert_type(tuned_step.start(1, unit="kg"), Handle[Decimal])
    assert_type(async_step.using(delay=5).start(1), Handle[str])
    assert_type(bare_transaction.debounce("key", 5).start(1), Handle[bool])
    assert_type(async_step.start_many([(1,)]), list[Handle[str]])
    assert_type(await bare_step.astart(1), Handle[str])
    assert_type(await async_step.astart(1), Handle[str])
    assert_type(await bare_step.astart_many([(1,)]), list[Handle[str]])
    assert_type(hourly.start(dbos.now()), Handle[int])
    assert_type(testing.run(async_step, 1), str)
    assert_type(testing.run(bare_step, 1), str)
    assert_type(bare_step.using(queue="q", partition=7)(1), str)
    assert_type(await async_step.using(queue="q")(1), str)
    bare_step.start("1")  # type: ignore[arg-type]
    async_step.using(queue="q").start()  # type: ignore[call-overload]
    bare_step.using(retries=3)  # type: ignore[call-arg]


async def right_maps() -> None:
    assert_type(dbos.map(bare_step, range(9), concurrency=5), list[str])
    assert_type(dbos.map(async_step.using(queue="q"), [1]), list[str])
    assert_type(dbos.map(bare, [1], 5, on_error="hold"), list[str | Exception])
    assert_type(dbos.map(tuned_step, [1], on_error="return"), list[Decimal | Exception])
    assert_type(await dbos.amap(tuned_async, [1]), list[Decimal])
    assert_type(await dbos.amap(async_step, [1], on_error="return"), list[str | Exception])
    assert_type(bare.start(1).progress().map, dbos.MapProgress | None)
    dbos.map(bare_step, ["1"])  # type: ignore[arg-type]
    dbos.map(bare_step, [1], on_error="skip")  # type: ignore[call-overload]
    dbos.amap(bare_step, [1])  # type: ignore[unused-coroutine]


def right_sync_body() -> None:
    assert_type(bare_step(1), str)
    assert_type(tuned_step(1, unit="kg"), Decimal)
    assert_type(bare_transaction(1), bool)
    assert_type(tuned_transaction(1), bool)
    assert_type(Gateway().charge(1), str)
    assert_type(dbos.step(lambda: 1, name="in place")(), int)
    assert_type(tuned.using(queue="q")(1), Decimal)
    assert_type(dbos.gather([bare.start(1)]), list[str])
    assert_type(dbos.gather([bare.start(1)], return_exceptions=True), list[str | Exception])
    assert_type(dbos.recv(ADDRESS), Address)
    assert_type(dbos.recv(ADDRESS, timeout=1, default=None), Address | None)
    assert_type(dbos.recv("untyped"), Any)
    assert_type(dbos.recv(), Any)
    assert_type(dbos.send("id", Address("High St"), ADDRESS), bool)
    assert_type(dbos.send("id", 1, "untyped"), bool)
    assert_type(dbos.select(bare.start(1), dbos.message(ADDRESS), dbos.timer(1)), tuple[int, Any])
    assert_type(dbos.uuid(), UUID)
    dbos.compensate(tuned_step, 1, unit="kg")


async def right_async_body() -> None:
    assert_type(await async_step(1), str)
    assert_type(await tuned_async_step(1), bytes)
    assert_type(await bare_transaction.acall(1), bool)
    assert_type(await bare_async(1), str)
    assert_type(await tuned_async.using(queue="q")(1), Decimal)
    assert_type(await bare.acall(1), str)
    assert_type(await (await tuned.using(id="a").astart(1)).aresult(), Decimal)
    assert_type(await dbos.agather(await bare_async.astart_many([(1,)])), list[str])
    assert_type(await asyncio.gather(async_step(1), tuned_async(1)), tuple[str, Decimal])
    assert_type(await dbos.arecv(ADDRESS, timeout=1, default=None), Address | None)
    assert_type(await dbos.aselect(async_step(1), dbos.timer(1)), tuple[int, Any])
    assert_type(await dbos.handle("id").astatus(), dbos.Status)
    await dbos.acompensate(async_step, 1)


async def wrong_arguments() -> None:
    bare.start("1")  # type: ignore[arg-type]
    bare.start()  # type: ignore[call-arg]
    bare.start(1, hurry=True)  # type: ignore[call-arg]
    tuned.using(id="a").start("1")  # type: ignore[arg-type]
    bare_async.debounce("key", 5).start("1")  # type: ignore[arg-type]
    nightly.start(1)  # type: ignore[arg-type]
    await tuned_async.astart("1")  # type: ignore[arg-type]
    bare("1")  # type: ignore[arg-type]
    await bare_async("1")  # type: ignore[arg-type]
    bare_step("1")  # type: ignore[arg-type]
    tuned_step(1, unit=2)  # type: ignore[arg-type]
    tuned_transaction()  # type: ignore[call-arg]
    Gateway().charge("1")  # type: ignore[arg-type]
    await async_step("1")  # type: ignore[arg-type]
    await bare_step.acall("1")  # type: ignore[arg-type]
    dbos.compensate(bare_step, "1")  # type: ignore[arg-type]
    testing.run(bare, "1")  # type: ignore[call-overload]


def wrong_options() -> None:
    bare.using(queu="q")  # type: ignore[call-arg]
    bare.using(id_reuse="replace")  # type: ignore[arg-type]
    dbos.step(retries="3")  # type: ignore[call-overload]
    dbos.workflow(retries=3)  # type: ignore[call-overload]
    dbos.Queue("q", rate_limit=100)  # type: ignore[arg-type]
    dbos.sleep("1h")  # type: ignore[arg-type]


async def wrong_uses_of_results() -> None:
    _ = bare.start(1).result() + 1  # type: ignore[operator]
    bare.start(1).upper()  # type: ignore[attr-defined]
    (await tuned_async.start(1).aresult()).upper()  # type: ignore[attr-defined]
    tuned_step(1).upper()  # type: ignore[attr-defined]
    dbos.gather([tuned.start(1)])[0].upper()  # type: ignore[attr-defined]
    dbos.gather([bare.start(1)], return_exceptions=True)[0].upper()  # type: ignore[union-attr]
    dbos.gather([bare(1)])  # type: ignore[arg-type]


UPGRADE = dbos.Request[str, float]("upgrade")


async def requests() -> None:
    assert_type(dbos.ask("id", "gold", UPGRADE, timeout=3), float)
    assert_type(await dbos.aask("id", "gold", UPGRADE, idempotency_key="click"), float)
    request = dbos.recv(UPGRADE)
    assert_type(request, dbos.ReceivedRequest[str, float])
    assert_type(request.value, str)
    assert_type(request.reply(1.5), bool)
    assert_type(await request.areject(ValueError()), bool)
    dbos.select(UPGRADE, dbos.message(UPGRADE), dbos.timer(1))
    dbos.ask("id", 1, UPGRADE)  # type: ignore[misc]
    dbos.ask("id", Address("High St"), ADDRESS)  # type: ignore[arg-type]
    request.reply("free")  # type: ignore[arg-type]
    request.reject("no")  # type: ignore[arg-type]


async def wrong_messages() -> None:
    dbos.send("id", "High St", ADDRESS)  # type: ignore[misc]
    await dbos.asend("id", 1, topic=ADDRESS)  # type: ignore[misc]
    _ = dbos.recv(ADDRESS).town  # type: ignore[attr-defined]
    _ = dbos.recv(ADDRESS, timeout=1, default=None).street  # type: ignore[union-attr]


async def missing_awaits() -> None:
    async_step(1)  # type: ignore[unused-coroutine]
    tuned_async_step(1)  # type: ignore[unused-coroutine]
    bare_step.acall(1)  # type: ignore[unused-coroutine]
    bare_async(1)  # type: ignore[unused-coroutine]
    bare.astart(1)  # type: ignore[unused-coroutine]
    bare.start(1).aresult()  # type: ignore[unused-coroutine]
    dbos.asleep(1)  # type: ignore[unused-coroutine]
    dbos.asend("id", 1)  # type: ignore[unused-coroutine]
    dbos.agather([bare.start(1)])  # type: ignore[unused-coroutine]
    _ = dbos.arecv(ADDRESS).street  # type: ignore[attr-defined]
    await dbos.sleep(1)  # type: ignore[misc]
