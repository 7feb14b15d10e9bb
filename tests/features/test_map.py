"""``dbos.map``: its order, its concurrency, its three ways with errors, and its progress."""

import asyncio

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

import dbos_django as dbos
from dbos_django import MapProgress, testing
from dbos_django.features.fork import previews
from dbos_django.features.maps import mapping
from dbos_django.models import MapCall, WakeUp, WorkflowStatus
from tests.app.models import Account
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    note,
    open_gate,
    result,
    row,
    step_names,
    wait_at_gate,
    wait_until,
)

pytestmark = pytest.mark.django_db


@dbos.step
def load(n):
    """An item that is negative fails, until it has been mended."""
    mark("loaded", n)
    if n < 0 and not marks("mended"):
        raise ValueError(n)
    return (n, "ok")


@dbos.workflow
def nap(seconds):
    note("began", seconds)
    dbos.sleep(abs(seconds))
    return load(seconds)[0]


@dbos.workflow
def each(what, items, **options):
    results = dbos.map({"load": load, "nap": nap}[what], items, **options)
    return [repr(value) if isinstance(value, Exception) else value for value in results]


def items_of(handle, status):
    return [item.id for item in dbos.list_workflows(parent=handle.id, status=status)]


def counts(handle):
    progress = handle.progress().map
    return progress.done, progress.failed, progress.total


@pytest.mark.parametrize("concurrency", [None, 1, 3, 50])
@pytest.mark.parametrize("count", [0, 1, 7])
def test_results_come_in_order_in_one_checkpoint(concurrency, count):
    handle = each.start("load", list(range(count)), concurrency=concurrency)
    assert handle.progress().map is None
    testing.drain()
    assert handle.result() == [(n, "ok") for n in range(count)]
    assert (marks("loaded"), step_names(handle)) == (list(range(count)), ["DBOS.map"])
    assert handle.progress().map == MapProgress(done=count, failed=0, total=count)
    assert row(handle).claims <= 2
    testing.assert_replays(handle)


def test_the_next_item_begins_whenever_any_has_ended():
    handle = each.start("nap", [1000, 100, 101, 102, 103], concurrency=2)
    testing.advance(150)
    assert (marks("began"), counts(handle)) == ([1000, 100, 101], (1, 0, 5))
    assert "nap over 5 items" in handle.why()
    waiting = dbos.handle(items_of(handle, "DELAYED")[0])
    assert "its turn" in waiting.why()
    assert not dbos.set_delay(waiting, 0)
    testing.advance(1000)
    assert handle.result() == [1000, 100, 101, 102, 103]


def test_items_happen_once_wherever_a_crash_comes():
    @dbos.workflow
    def booking():
        return dbos.map(book, ["a", "a", "a"], concurrency=2)

    testing.assert_crash_safe(booking, observe=lambda: marks("a"))


def test_an_async_body_maps_instances_under_a_queues_limits():
    slow = dbos.Queue("map.slow", partition_rate_limit=(1, 100))

    @dbos.step
    async def name_of(account):
        return account.name, account

    @dbos.workflow
    async def names(accounts):
        limited = name_of.using(queue=slow, partition="acme")
        return await asyncio.gather(dbos.amap(limited, accounts), dbos.amap(nap, [1], 1))

    accounts = [Account.objects.create(name=name) for name in "ab"]
    handle = names.start(accounts)
    testing.advance(50)
    assert counts(handle) == (2, 0, 3)
    Account.objects.filter(name="b").update(name="new")
    testing.advance(100)
    assert handle.result() == [[("a", accounts[0]), ("new", accounts[1])], [1]]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: dbos.map(print, [1]), "takes a @step or @workflow"),
        (lambda: dbos.map(load, 5), "list of items"),
        (lambda: dbos.map(load, [1], concurrency=0), "concurrency must"),
        (lambda: dbos.map(load, [1], on_error="skip"), "on_error must"),
        (lambda: dbos.map(load.using(id="a"), [1]), "the option id"),
        (lambda: dbos.map(load, [*range(2001), object()]), "object"),
    ],
)
def test_a_bad_call_starts_nothing(call, error):
    with pytest.raises(dbos.InvalidArgument, match=error):
        testing.run(dbos.workflow(lambda: call(), name="map.bad"))  # noqa: PLW0108
    assert (WorkflowStatus.objects.count(), MapCall.objects.count()) == (1, 0)


def test_items_that_need_their_parents_partition_are_refused():
    lock = dbos.Queue("map.lock", partition_concurrency=1)
    parent = dbos.workflow(lambda: dbos.map(load.using(queue=lock), [1]), name="map.locking")
    with pytest.raises(dbos.InvalidArgument, match="could deadlock"):
        testing.run(parent.using(queue=lock, partition="a"))
    assert WorkflowStatus.objects.count() == 1


def test_it_belongs_in_a_body_and_its_results_have_a_limit(monkeypatch):
    with pytest.raises(dbos.UsageError, match="belongs in a workflow's body"):
        dbos.map(load, [1])
    monkeypatch.setattr(mapping, "MAX_RESULTS_BYTES", 10)
    with pytest.raises(dbos.LimitExceeded, match="return keys or paths"):
        testing.run(each, "load", [1, 2, 3])


# Errors


def test_return_puts_exceptions_in_the_list():
    results = testing.run(each, "load", [1, -2, 3], concurrency=1, on_error="return")
    assert results == [(1, "ok"), "ValueError(-2)", (3, "ok")]


@pytest.mark.parametrize("retried", [lambda h: h.id, lambda h: items_of(h, "ERROR")[0]])
def test_raise_begins_no_more_and_a_retry_runs_only_what_has_not_succeeded(retried):
    handle = each.start("nap", [-300, 200, -100, 4, 5], concurrency=3)
    testing.advance(250)
    assert handle.status() == "SUSPENDED"
    testing.advance(100)
    with pytest.raises(ValueError, match="-300"):
        handle.result()
    assert (marks("began"), counts(handle)) == ([-300, 200, -100], (1, 2, 5))
    mark("mended")
    dbos.retry(retried(handle))
    testing.advance(100)
    assert handle.result() == [-300, 200, -100, 4, 5]
    assert sorted(marks("loaded")) == [-300, -300, -100, -100, 4, 5, 200]


def test_hold_finishes_the_rest_and_goes_on_once_an_operator_has_dealt_with_each_failure():
    handle = each.start("load", [-1, 2, -3, 4], concurrency=2, on_error="hold")
    testing.advance(1000)
    assert (handle.status(), counts(handle)) == ("SUSPENDED", (2, 2, 4))
    assert "must be retried or cancelled" in handle.why()
    first, second = items_of(handle, "ERROR")
    dbos.retry(first)
    testing.drain()
    assert (marks("loaded").count(-1), counts(handle)) == (2, (2, 2, 4))
    mark("mended")
    dbos.retry(first)
    testing.drain()
    assert (handle.status(), counts(handle)) == ("SUSPENDED", (3, 1, 4))
    assert dbos.cancel(second) == [second]
    testing.drain()
    *done, cancelled, last = handle.result()
    assert [*done, last] == [(-1, "ok"), (2, "ok"), (4, "ok")]
    assert cancelled.startswith("WorkflowCancelled(")


def test_items_that_are_retried_together_keep_to_the_concurrency():
    @dbos.workflow
    def fails_first(n):
        load(n)
        dbos.sleep(100)

    @dbos.workflow
    def importing():
        dbos.map(fails_first, [-1, -2, -3], concurrency=1, on_error="hold")

    handle = importing.start()
    testing.drain()
    mark("mended")
    dbos.retry_many(items_of(handle, "ERROR"))
    testing.advance(150)
    assert counts(handle) == (1, 0, 3)
    testing.advance(200)
    assert handle.status() == "SUCCESS"


def test_a_bug_in_an_item_blocks_a_parent_that_has_compensations_until_a_deploy(monkeypatch):
    @dbos.workflow
    def saga():
        dbos.compensate(note, "undone")
        return dbos.map(load, [1, 2], concurrency=1)

    with testing.mock_step(load, side_effect=KeyError):
        handle = saga.start()
        testing.drain(raise_bugs=False)
    assert "Blocked: it raised KeyError" in handle.why()
    monkeypatch.setenv("MAP_FIXED", "1")
    testing.drain()
    assert (handle.result(), marks("undone")) == ([(1, "ok"), (2, "ok")], [])


# Managing the parent


@pytest.mark.parametrize("by", ["cancel", "tree", "timeout"])
def test_a_cancel_stops_the_items_and_a_resume_continues_within_the_concurrency(by):
    handle = each.using(timeout=150).start("nap", [100, 101, 20, 21], concurrency=1)
    testing.advance(140)
    if by != "timeout":
        dbos.cancel(handle, children=by == "tree")
    testing.advance(1000)
    assert (marks("loaded"), WorkflowStatus.objects.live().count()) == ([100], 0)
    dbos.resume(handle)
    testing.advance(10)
    assert marks("began") == [100, 101, 20]
    testing.advance(50)
    assert handle.result() == [100, 101, 20, 21]


def test_a_delete_stops_the_items_and_leaves_no_map():
    handle = each.start("nap", [100, 101], concurrency=1)
    testing.drain()
    dbos.delete(handle)
    assert (WorkflowStatus.objects.live().count(), MapCall.objects.count()) == (0, 0)


def test_a_fork_after_the_map_needs_none_of_its_items_and_one_before_it_has_its_own():
    handle = each.start("load", [1, 2])
    testing.drain()
    later, earlier = dbos.fork(handle, 2), dbos.fork(handle, 1)
    dbos.delete(handle, children=True)
    testing.drain()
    assert later.result() == earlier.result() == [(1, "ok"), (2, "ok")]
    assert marks("loaded") == [1, 2, 1, 2]


def test_starting_a_failed_map_over_is_known_to_repeat_the_items_that_succeeded():
    handle = each.start("load", [1, 2, -3], concurrency=1)
    testing.drain()
    assert previews.repeated_work([handle.id], [1])[:3] == (0, 2, 2)


@pytest.mark.parametrize(("by", "loaded"), [("timeout", []), ("failure", [100])])
def test_an_async_body_that_stops_waiting_begins_no_more_items(by, loaded):
    async def fail():
        await dbos.asleep(95)
        raise TimeoutError

    @dbos.workflow
    async def impatient():
        await dbos.acompensate(load, 0)
        items = dbos.amap(nap, [100, 101], concurrency=1)
        await (asyncio.wait_for(items, 10) if by == "timeout" else asyncio.gather(items, fail()))

    impatient.start()
    testing.advance(300)
    assert (marks("began"), marks("loaded")) == ([100], [*loaded, 0])


def test_a_deploy_that_changes_the_items_blocks_the_workflow():
    items = [100, 101]
    handle = dbos.workflow(lambda: dbos.map(nap, items), name="map.changing").start()
    testing.drain()
    items.append(102)
    testing.advance(200)
    assert "recorded a map of 2 items, now a map of 3 items" in handle.why()


def test_a_map_goes_on_after_a_worker_without_maps_has_taken_its_wake_up():
    handle = each.start("nap", [100, 1], concurrency=1, on_error="return")
    testing.drain()
    dbos.cancel_many(items_of(handle, "SUSPENDED"))
    WakeUp.objects.all().delete()
    testing.advance(10)
    assert handle.result()[1] == 1


def test_the_queries_for_an_item_do_not_grow_with_the_map():
    def queries(count):
        with CaptureQueriesContext(connection) as captured:
            testing.run(each, "load", list(range(count)), concurrency=1)
        return len(captured)

    few, more, most = queries(5), queries(10), queries(15)
    assert most - more == more - few


# Real workers


@dbos.workflow
def gated():
    return dbos.map(gate, "abcd", concurrency=2), len(dbos.map(note, ["n"] * 200, 5))


def test_workers_keep_the_concurrency_through_a_crash(start_worker):
    worker = start_worker()
    handle = gated.start()
    wait_at_gate("a")
    wait_at_gate("b")
    open_gate("b")
    wait_at_gate("c")
    for executor in worker.executors:
        executor.kill()
    wait_at_gate("a", 2)
    wait_until(lambda: counts(handle) == (1, 0, 4))
    assert marks("reached d") == []
    for key in "acd":
        open_gate(key)
    assert result(handle) == ([None] * 4, 200)
    assert (len(marks("reached b")), len(marks("n"))) == (1, 200)
