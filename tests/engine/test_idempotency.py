"""Idempotency keys in nested steps and on threads, and the threads that libraries start."""

import asyncio
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django import testing
from dbos_django.engine import scope
from dbos_django.engine.pending_calls import current_body
from tests.support.common import (
    gate,
    mark,
    marks,
    note,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_until,
)


def key():
    return dbos.current().idempotency_key


@dbos.step
def charge(order):
    return key()


@dbos.step
async def charge_async(order):
    await asyncio.sleep(0)
    return key()


@dbos.step
def charge_twice(order):
    return [key(), charge(order), charge(order)]


def on_a_thread(fn, *args):
    answers = []
    thread = threading.Thread(target=lambda: answers.append(fn(*args)))
    thread.start()
    thread.join()
    return answers[0]


def in_a_pool(fn, *args):
    with ThreadPoolExecutor(2) as pool:
        return pool.submit(fn, *args).result()


def nested():
    return {"own": key(), "first": charge(1), "second": charge(1), "other": charge(2)}


def deeply_nested():
    return dict(enumerate([*charge_twice(1), *charge_twice(1), charge(1)]))


def reordered():
    orders = [1, 2, 3][:: 1 if dbos.current().attempt == 1 else -1]
    with ThreadPoolExecutor(3) as pool:
        return dict(zip(orders, pool.map(charge, orders), strict=True))


def threaded():
    assert in_a_pool(key) == on_a_thread(key) == on_a_thread(in_a_pool, key) == key()
    return {"own": key(), "pool": in_a_pool(charge, 1), "thread": on_a_thread(charge, 1)}


async def awaiting():
    loop = asyncio.get_running_loop()
    assert await loop.run_in_executor(None, key) == await asyncio.to_thread(key) == key()
    keys = await asyncio.gather(charge_async(1), charge_async(1), charge.acall(1))
    return dict(enumerate([key(), *keys]))


WAYS = {way.__name__: way for way in (nested, deeply_nested, reordered, threaded)}


def fail_once(keys):
    mark("keys", keys)
    if dbos.current().attempt == 1:
        raise ConnectionError


@dbos.step(retries=1, retry_delay=0)
def paying(way):
    fail_once(WAYS[way]())


@dbos.step(retries=1, retry_delay=0)
async def paying_async():
    await asyncio.to_thread(fail_once, await awaiting())


@dbos.workflow
def payment(way):
    return paying(way) if way in WAYS else paying_async()


@pytest.mark.parametrize("way", [*WAYS, "async"])
def test_each_call_has_a_key_of_its_own_and_the_same_on_every_attempt(worker, way):
    handle = payment.start(way)
    result(handle)
    first, second = marks("keys")
    assert first == second
    assert len(set(first.values())) == len(first) >= 3
    assert all(key.startswith(f"{row(handle).run_key}:1") for key in first.values())


def test_a_retry_that_skips_what_is_done_gives_no_call_anothers_key(db):
    @dbos.step(retries=1, retry_delay=0)
    def unpaid():
        fail_once({order: charge(order) for order in [1, 2][dbos.current().attempt - 1 :]})

    testing.run(dbos.workflow(lambda: unpaid(), name="unpaid"))  # noqa: PLW0108
    first, second = marks("keys")
    assert second == {"2": first["2"]}


def test_a_transaction_that_is_tried_again_gives_its_nested_steps_the_same_keys(start_worker):
    seen = []

    @dbos.transaction
    def conflicting():
        seen.append(charge(1))
        if len(seen) == 1:
            connection.cursor().execute("DO 'BEGIN RAISE serialization_failure; END'")
        return seen

    handle = dbos.workflow(lambda: conflicting(), name="conflicting").start()  # noqa: PLW0108
    start_worker()
    first, second = result(handle)
    assert first == second


@pytest.mark.parametrize("elsewhere", [in_a_pool, on_a_thread])
@pytest.mark.parametrize("kind", [dbos.step, dbos.transaction])
def test_a_steps_thread_can_set_an_event(start_worker, kind, elsewhere):
    publish = kind(lambda: elsewhere(dbos.set_event, "progress", 50), name="publish")
    handle = dbos.workflow(lambda: publish(), name="publishing").start()  # noqa: PLW0108
    start_worker()
    result(handle)
    assert dbos.get_event(handle.id, "progress") == 50


class Library:
    """It starts its thread when it is first used, as error trackers and exporters do."""

    def __init__(self):
        self._jobs, self._thread = queue.Queue(), None

    def submit(self, job):
        self._jobs.put(job)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()

    def _serve(self):
        while True:
            self._jobs.get()()


@dbos.workflow
def report(word):
    note("reported", word)


@pytest.mark.parametrize("place", ["body", "step"])
def test_a_librarys_thread_comes_to_no_harm_from_where_it_was_started(start_worker, place):
    library = Library()

    def use(word):
        library.submit(lambda: (mark("queried", word), report.using(id=word).start(word)))

    @dbos.workflow(name="library user")
    def user(word):
        use(word) if place == "body" else dbos.step(use)(word)
        gate(word)

    start_worker()
    first = user.start("first")
    wait_at_gate("first")
    wait_until(lambda: marks("reported") == ["first"])
    open_gate("first")
    result(first)
    open_gate("second")
    result(user.start("second"))
    wait_until(lambda: marks("reported") == ["first", "second"])
    assert row("second").parent_workflow_id is None


locale = ContextVar("locale", default="unset")


@pytest.mark.parametrize("place", ["body", "step", "async body", "async step"])
def test_a_thread_inherits_the_projects_context_at_most_and_never_a_scope(db, place):
    """Threads inherit with ``-X thread_inherit_context``, which CI sets on Python 3.14."""
    library, seen = Library(), queue.Queue()

    def use():
        locale.set("fr")
        library.submit(lambda: None)

    async def ause():
        use()

    function = ause if "async" in place else use
    decorator = dbos.workflow if "body" in place else dbos.step
    testing.run(decorator(name=f"inheriting {place}")(function))
    library.submit(lambda: seen.put((locale.get(), scope.current.get(), current_body.get())))
    inherits = getattr(sys.flags, "thread_inherit_context", False)
    assert seen.get(timeout=30) == ("fr" if inherits else "unset", None, None)


def test_a_thread_that_belongs_to_no_step_gets_no_random_key_in_a_worker(start_worker):
    library, answers = Library(), queue.Queue()

    def read():
        try:
            answers.put(key())
        except dbos.UsageError as error:
            answers.put(str(error))

    ask = dbos.step(lambda: library.submit(read) or answers.get(timeout=30), name="ask")
    asking = dbos.workflow(lambda: [ask(), ask()], name="asking")
    start_worker()
    handle = asking.start()
    first, second = result(handle)
    assert first == f"{row(handle).run_key}:1"
    assert "belongs to no step" in second


def test_a_body_that_joins_its_thread_late_is_still_refused(db):
    def body():
        thread = threading.Thread(target=charge, args=[1])
        thread.start()
        dbos.now()
        thread.join()

    with pytest.raises(dbos.UsageError, match="another thread"):
        testing.run(dbos.workflow(body, name="late join"))


def test_a_pools_job_that_outlives_its_step_is_outside_the_workflow(start_worker):
    pool = ThreadPoolExecutor(1)

    def later():
        gate("later")
        report.using(id="later").start("later")

    hand_over = dbos.step(lambda: bool(pool.submit(later)), name="hand over")
    handle = dbos.workflow(lambda: hand_over(), name="handing over").start()  # noqa: PLW0108
    start_worker()
    result(handle)
    open_gate("later")
    wait_until(lambda: marks("reported") == ["later"])
    assert row("later").parent_workflow_id is None
