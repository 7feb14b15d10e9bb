"""Async workflows and steps."""

import asyncio
import contextlib
import signal
import threading
import time

import pytest
from asgiref.sync import sync_to_async
from django.db import connection
from django.utils import translation

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import Worker, WorkflowStatus
from tests.app.models import Effect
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
    wait_for_status,
    wait_until,
)


@dbos.step
async def after(seconds, value):
    await asyncio.sleep(seconds)
    await Effect.objects.acreate(key="after", value=value)
    if value in ("bad", "worse"):
        raise ValueError(value)
    return value


@dbos.step
async def behind(earlier, value):
    while not await Effect.objects.filter(key="after", value=earlier).aexists():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return await after(0, value)


@dbos.workflow
async def nap(seconds):
    await dbos.asleep(seconds)
    return seconds


@dbos.workflow
def once_suspended(id):
    while dbos.handle(id).status() != "SUSPENDED":
        dbos.sleep(0.05)


@dbos.workflow
def plain(value):
    return value


@pytest.fixture(
    params=[
        pytest.param("inline", marks=pytest.mark.django_db),
        pytest.param("worker", marks=pytest.mark.django_db(transaction=True)),
    ]
)
def run(request):
    """Runs a workflow with the test helpers, and again with a real worker."""

    def with_worker(workflow, *args):
        request.getfixturevalue("start_worker")()
        return result(workflow.start(*args))

    return testing.run if request.param == "inline" else with_worker


def test_sync_and_async_steps_and_children_mix(run):
    @dbos.workflow
    def sync_child():
        return after(0, "async step"), nap(0)

    @dbos.workflow
    async def mixer():
        values = [await after(0, 1), await note("n", 2), await book.acall("b", 3)]
        return [*values, await sync_child(), await dbos.agather(await plain.astart_many([(4,)]))]

    assert run(mixer) == [1, 2, 3, ("async step", 0), [4]]


def test_gathered_calls_take_ids_as_written_and_survive_a_suspension(run):
    @dbos.workflow
    async def together():
        first, second = behind("fast", "slow"), after(0, "fast")
        suspended = once_suspended(dbos.current().workflow_id)
        values = await asyncio.gather(suspended, second, first, nap(0.1), note("n", "sync"))
        steps = await dbos.handle(dbos.current().workflow_id).asteps(limit=2)
        return values, [step.output for step in steps]

    assert run(together) == ([None, "fast", "slow", 0.1, "sync"], ["slow", "fast"])
    assert marks("after") == ["fast", "slow"]
    assert WorkflowStatus.objects.get(name=together.name).claims > 1


def test_gather_raises_the_same_failure_on_every_replay(run):
    @dbos.workflow
    async def failing():
        first, second = behind("worse", "bad"), after(0, "worse")
        try:
            await asyncio.gather(second, first)
        except ValueError as error:
            seen = str(error)
        before = await note("seen", seen)
        await dbos.asleep(0.8)
        return before, seen

    # The two fail within a moment of each other, so either may be first. The replay must agree.
    assert run(failing) in [("worse", "worse"), ("bad", "bad")]


def test_return_exceptions_cannot_swallow_a_suspension(db):
    @dbos.workflow
    async def swallowing():
        return await asyncio.gather(dbos.arecv("a"), dbos.arecv("b"), return_exceptions=True)

    handle = swallowing.start()
    dbos.send(handle.id, 2, "b")
    testing.drain()
    assert handle.status() == "SUSPENDED"
    dbos.send(handle.id, 1, "a")
    testing.drain()
    assert handle.result() == [1, 2]


def test_overlapping_receives_keep_first_in_order(run):
    @dbos.workflow
    async def ordered():
        await dbos.asend_many([(dbos.current().workflow_id, n) for n in range(8)])
        return await asyncio.gather(*[dbos.arecv() for _ in range(8)])

    assert run(ordered) == list(range(8))


def test_overlapping_receives_do_not_time_out_on_messages_that_are_there(run):
    @dbos.workflow
    async def hasty():
        await dbos.asend_many([(dbos.current().workflow_id, n) for n in range(3)])
        return await asyncio.gather(*[dbos.arecv(timeout=0, default=None) for _ in range(4)])

    assert run(hasty) == [0, 1, 2, None]


def test_a_wait_left_over_from_a_failed_gather_holds_up_nothing(start_worker):
    @dbos.workflow
    async def leftovers():
        for _ in range(5):
            with pytest.raises(ValueError, match="bad"):
                await asyncio.gather(asyncio.gather(after(0, "bad")), dbos.arecv())
        return await asyncio.gather(asyncio.gather(after(0, 1)))

    start_worker()
    assert result(leftovers.start()) == [[1]]


def test_a_loop_that_swallows_everything_is_still_suspended(run):
    @dbos.workflow
    def sync_loop():
        while True:
            with contextlib.suppress(BaseException):
                return dbos.sleep(0.8)

    @dbos.workflow
    async def async_loop():
        while True:
            try:
                return await sync_loop(), await dbos.asleep(0.8)
            except:  # noqa: E722
                continue

    assert run(async_loop) == (None, None)


def test_a_language_that_a_step_activates_ends_with_it(run):
    @dbos.step
    async def activate():
        await sync_to_async(translation.activate)("fr")
        await asyncio.sleep(0)
        return translation.get_language()

    @dbos.workflow
    def sync_speaker():
        dbos.step(translation.activate)("de")
        return dbos.step(translation.get_language)()

    @dbos.workflow
    async def speaker():
        return await activate(), translation.get_language(), await sync_speaker()

    assert run(speaker) == ("fr", "en-us", "en-us")


def test_slow_steps_on_every_lane_hold_up_no_engine_call(start_worker):
    @dbos.step
    async def hog():
        await sync_to_async(gate)("hogs")

    @dbos.workflow
    async def hogging():
        await asyncio.gather(*[hog() for _ in range(20)])

    @dbos.workflow
    async def publishing():
        return await dbos.aset_event("k", 1)

    start_worker()
    hogging.start()
    wait_at_gate("hogs", times=20)
    assert result(publishing.start()) is None


def test_sync_steps_that_wait_for_a_thread_do_not_start_after_a_stop(start_worker):
    @dbos.workflow
    async def queued():
        await gate("thread")

    queued.start_many([()] * 4)
    worker = start_worker("--concurrency", "1", "--async-concurrency", "10")
    wait_at_gate("thread")
    worker.signal(signal.SIGTERM)
    wait_until(Worker.objects.filter(stopping=True).exists)
    open_gate("thread")
    assert (worker.wait(), len(marks("reached thread"))) == (0, 1)


def test_a_sync_workflow_gets_a_turn_among_async_ones_that_use_the_threads(start_worker):
    @dbos.workflow
    async def borrowing():
        for _ in range(4):
            await dbos.step(time.sleep)(0.01)

    borrowing.start_many([()] * 3000)
    start_worker("--concurrency", "2", "--async-concurrency", "10")
    wait_until(WorkflowStatus.objects.filter(status="SUCCESS").exists)
    assert result(plain.using(priority=-1).start(1)) == 1


def test_a_transaction_that_loses_a_race_commits_nothing(start_worker):
    @dbos.transaction
    def slow():
        mark("booked")
        assert dbos.current().aborted.wait(30)

    @dbos.workflow
    async def losing():
        return await dbos.aselect(slow.acall(), dbos.timer(0.2))

    start_worker()
    assert (result(losing.start()), marks("booked")) == ((1, None), [])


def test_a_stop_lets_a_step_in_a_race_finish(start_worker):
    @dbos.step
    async def raced():
        await sync_to_async(gate)("race")

    @dbos.workflow
    async def racing_at_stop():
        await dbos.aselect(raced(), dbos.timer(600))

    handle, worker = racing_at_stop.start(), start_worker()
    wait_at_gate("race")
    worker.signal(signal.SIGTERM)
    wait_until(Worker.objects.filter(stopping=True).exists)
    open_gate("race")
    assert (worker.wait(), len(handle.steps())) == (0, 1)


def test_gathered_children_replay_their_parent_a_bounded_number_of_times(db):
    @dbos.workflow
    async def many():
        return await asyncio.gather(*[nap(n * 100) for n in range(1, 21)])

    handle = many.start()
    testing.advance(3000)
    assert (handle.result(), row(handle).claims) == ([n * 100 for n in range(1, 21)], 2)


def test_a_background_wait_does_not_suspend_a_body_that_has_work(run):
    @dbos.workflow
    async def background():
        waiting = asyncio.create_task(dbos.arecv())
        await asyncio.sleep(0.15)
        await after(0, 1)
        await dbos.asend(dbos.current().workflow_id, "self")
        asyncio.create_task(dbos.arecv("never"))  # noqa: RUF006
        return await waiting

    assert run(background) == "self"


def test_aselect_records_the_winning_step_and_cancels_the_losers(run):
    @dbos.workflow
    async def racing():
        won = await dbos.aselect(after(60, "slow"), after(0, "fast"), dbos.timer(60))
        timed_out = await dbos.aselect(after(60, "slow"), dbos.timer(0.05))
        with pytest.raises(ValueError, match="bad"):
            await dbos.aselect(after(0, "bad"), dbos.message())
        await dbos.asleep(0.8)
        return won, timed_out

    assert run(racing) == ((1, "fast"), (1, None))
    assert marks("after") == ["fast", "bad"]


def test_async_steps_queries_overlap(start_worker):
    together = threading.Barrier(5, timeout=20)

    def meet():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            together.wait()
            return cursor.fetchone()[0]

    @dbos.step
    async def query():
        return await sync_to_async(meet)()

    @dbos.workflow
    async def overlapping():
        return set(await asyncio.gather(*[query() for _ in range(5)]))

    start_worker()
    assert len(result(overlapping.start())) == 5


def test_a_step_may_use_threads_and_asyncio_freely(run):
    @dbos.step
    async def free():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(asyncio.wait_for(asyncio.to_thread(abs, -1), 60))
        return task.result()

    @dbos.workflow
    async def calls_it():
        return await free()

    assert run(calls_it) == 1


def test_a_suspended_async_workflow_is_blocked_by_changed_code(start_worker):
    async def changing():
        await asyncio.gather(note("a"), dbos.arecv())

    handle = dbos.workflow(changing).start()
    old = start_worker()
    wait_for_status(handle, "SUSPENDED")
    old.stop()

    async def changing():
        await asyncio.gather(book("a"), dbos.arecv(), return_exceptions=True)

    dbos.workflow(changing)
    dbos.resume(handle.id)
    start_worker("--burst").wait()
    assert "diverges at step 1: recorded note, now book" in handle.why()
    assert step_names(handle) == ["note"]
