"""Workflows that write a group from each place where a step's code can run."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from django.contrib.auth.models import Group
from django.db import connection

import dbos_django as dbos

shared_pool = ThreadPoolExecutor(1)


def write(name):
    Group.objects.create(name=name)


@dbos.step
def plain(name):
    write(name)


@dbos.transaction
def transactional(name):
    dbos.set_event("writing", name)
    write(name)


@dbos.step
def in_thread(name):
    thread = threading.Thread(target=write, args=[name])
    thread.start()
    thread.join()


@dbos.step
def in_pool(name):
    shared_pool.submit(write, name).result()


@dbos.step
def in_fork(name):
    Group.objects.exists()
    process = multiprocessing.get_context("fork").Process(target=write, args=[name])
    process.start()
    process.join()


@dbos.step
def in_own_loop(name):
    asyncio.run(Group.objects.acreate(name=name))


@dbos.step
async def async_orm(name):
    await dbos.aset_event("writing", name)
    await Group.objects.acreate(name=name)


@dbos.step
async def to_thread(name):
    await asyncio.to_thread(write, name)


@dbos.step(isolate=True)
def isolated(name):
    write(name)


@dbos.step(isolate=True)
async def isolated_async(name):
    await Group.objects.acreate(name=name)


@dbos.step
def starts(name):
    child.using(id=name).start(name)


@dbos.step
async def starts_async(name):
    await child.using(id=name).astart(name)


@dbos.step
def wanders(name):
    """It moves to another schema and stays there."""
    Group.objects.exists()
    connection.set_schema("elsewhere")
    dbos.set_event("moved", True)
    write(name)


PLACES = {
    "plain": plain,
    "transactional": transactional,
    "in_thread": in_thread,
    "in_pool": in_pool,
    "in_fork": in_fork,
    "in_own_loop": in_own_loop,
    "async_orm": async_orm,
    "to_thread": to_thread,
    "isolated": isolated,
    "isolated_async": isolated_async,
    "starts": starts,
    "starts_async": starts_async,
}


@dbos.workflow
def child(name):
    plain(name)


@dbos.workflow
def saga(name):
    dbos.compensate(plain, name)
    raise ValueError("declined")


@dbos.workflow
def everywhere(key):
    wanders(f"{key} wanders")
    for place, step in PLACES.items():
        step(f"{key} {place}")
    child.start(f"{key} child").result()
    with suppress(ValueError):
        saga.start(f"{key} compensation").result()


@dbos.workflow
async def everywhere_async(key):
    await wanders(f"{key} wanders")
    await asyncio.gather(*(step(f"{key} {place}") for place, step in PLACES.items()))
    await (await child.astart(f"{key} child")).aresult()
    with suppress(ValueError):
        await (await saga.astart(f"{key} compensation")).aresult()
