"""Ordinary asyncio in a body: tasks, timers and cancellation, and what else has to fit them."""

import asyncio
import contextvars
import gc
import logging
from contextlib import suppress

import anyio
import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django import testing
from dbos_django.db import clock
from dbos_django.engine import journal
from dbos_django.engine.run_results import Released
from dbos_django.inspection import export
from dbos_django.models import JournalRow, OperationOutput
from dbos_django.observability.logs import WorkflowFilter
from dbos_django.testing.driving import Driver
from dbos_django.testing.host import InlineHost
from tests.support.common import marks, note, row, step_names

pytestmark = pytest.mark.django_db

DAY = 86400
broken = set()


@pytest.fixture(autouse=True)
def _mended():
    broken.clear()


@dbos.step
async def work(name):
    """Hangs or fails while its name is in ``broken``."""
    if f"slow {name}" in broken:
        await asyncio.sleep(60)
    if name in broken:
        raise ValueError(name)
    return name


def test_a_body_that_awaits_one_call_at_a_time_has_no_journal():
    @dbos.workflow
    async def sequential():
        return await work("a"), await asyncio.create_task(work("b")), await dbos.asleep(DAY)

    assert testing.run(sequential) == ("a", "b", None)
    assert not JournalRow.objects.exists()


def test_timers_are_durable_and_suspend_the_workflow():
    @dbos.workflow
    async def patient():
        now = asyncio.get_running_loop().time
        began = now()
        await asyncio.sleep(DAY)
        with suppress(TimeoutError):
            await asyncio.wait_for(dbos.arecv(), DAY)
        return round((now() - began) / DAY)

    handle = patient.start()
    testing.advance(DAY - 60)
    assert (handle.status(), row(handle).detail) == ("SUSPENDED", "a timer")
    testing.advance(DAY)
    assert handle.status() == "SUSPENDED"
    testing.advance(120)
    assert (handle.result(0), row(handle).claims) == (2, 3)


def test_a_message_that_came_in_time_beats_a_timeout_that_passed_while_no_worker_ran():
    @dbos.workflow
    async def approving():
        async with asyncio.timeout(60):
            return await dbos.arecv()

    handle = approving.start()
    testing.drain()
    dbos.send(handle.id, "yes")
    clock.move_to(Driver().db, row(handle).delay_until_epoch_ms + 1000)
    testing.drain()
    assert handle.result(0) == "yes"


def test_a_cancelled_step_is_aborted_and_never_run_again():
    attempts = []

    @dbos.step(retries=3)
    def stubborn():
        attempts.append(dbos.current().aborted.wait(30))
        raise OSError

    @dbos.workflow
    async def hasty():
        with suppress(TimeoutError):
            await asyncio.wait_for(stubborn.acall(), 0.2)
        await dbos.asleep(DAY)
        return await work("after")

    assert (testing.run(hasty), attempts) == ("after", [True])


def test_a_cancelled_receive_leaves_its_message_for_the_next():
    @dbos.workflow
    async def fickle():
        waiting = asyncio.create_task(dbos.arecv())
        await work("a")
        waiting.cancel()
        await dbos.asend(dbos.current().workflow_id, "kept")
        return await dbos.arecv(timeout=DAY)

    assert testing.run(fickle) == "kept"


def test_tasks_that_are_left_are_cancelled_but_their_steps_finish():
    async def background():
        try:
            await dbos.arecv()
        finally:
            await note("cleaned up")

    @dbos.workflow
    async def leaving():
        tasks = [asyncio.create_task(background()), asyncio.create_task(note("forgotten"))]
        return len(tasks)

    assert testing.run(leaving) == 2
    assert (len(marks("forgotten")), len(marks("cleaned up"))) == (1, 1)


def test_a_suspension_makes_none_of_the_calls_that_clean_up():
    async def numbers():
        try:
            yield 1
        finally:
            await note("generator closed")

    async def sleeper():
        try:
            await asyncio.sleep(2 * DAY)
        except asyncio.CancelledError:
            await note("task cancelled")

    @dbos.workflow
    async def tidy():
        cycle = [numbers()]
        cycle.append(cycle)
        await anext(cycle[0])
        task = asyncio.create_task(sleeper())
        await dbos.arecv()
        task.cancel()

    handle = tidy.start()
    testing.drain()
    gc.collect()
    assert step_names(handle) == []
    dbos.send(handle.id, None)
    testing.drain()
    assert step_names(handle) == ["DBOS.recv", "note", "note"]
    assert (len(marks("task cancelled")), len(marks("generator closed"))) == (1, 1)


def test_a_task_that_swallows_every_cancel_is_still_suspended():
    async def stubborn():
        while True:
            with suppress(BaseException):
                return await asyncio.sleep(DAY, "slept")

    @dbos.workflow
    async def swallowing():
        return await asyncio.create_task(stubborn())

    assert testing.run(swallowing) == "slept"


def test_a_task_that_polls_lets_the_others_go_on():
    @dbos.workflow
    async def polling():
        for _ in range(3000):
            await asyncio.sleep(0)
        task = asyncio.create_task(work("done"))
        while not task.done():  # noqa: ASYNC110
            await asyncio.sleep(0)
        return task.result()

    assert testing.run(polling) == "done"


def test_sets_of_tasks_and_coroutines_keep_their_order():
    async def branch(started, name):
        started.append(name)
        return await work(name)

    @dbos.workflow
    async def ordered():
        listed, generated = [], []
        for one in asyncio.as_completed([branch(listed, n) for n in range(20)]):
            await one
        for one in asyncio.as_completed(map(branch, [generated] * 20, range(20))):
            await one
        done, _ = await asyncio.wait([asyncio.create_task(work(n)) for n in range(20)])
        return listed, generated, [task.result() for task in done]

    first = testing.run(ordered)
    assert first[0] == list(range(20))
    assert testing.run(ordered) == first


def test_coroutines_that_a_replay_could_not_tell_apart_are_refused():
    async def branch(thing):
        return await work("a")

    @dbos.workflow
    async def ambiguous():
        return [await one for one in asyncio.as_completed(map(branch, [object(), object()]))]

    with pytest.raises(dbos.UsageError, match=r"Give asyncio\.as_completed\(\) a list"):
        testing.run(ambiguous)


def test_each_task_and_its_steps_have_their_own_context_variables():
    tenant = contextvars.ContextVar("tenant", default="none")

    @dbos.step
    async def read():
        return tenant.get()

    async def branch(name):
        tenant.set(name)
        return await read()

    @dbos.workflow
    async def contexts():
        blank = asyncio.create_task(read(), context=contextvars.Context())
        return await asyncio.gather(branch("a"), branch("b"), blank), tenant.get()

    handle = contexts.start()
    testing.drain()
    assert (handle.result(0), len(handle.steps())) == ((["a", "b", "none"], "none"), 3)


def test_anyio_streams_and_cancel_scopes_survive_any_crash():
    @dbos.workflow
    async def piping():
        sender, receiver = anyio.create_memory_object_stream()

        async def produce():
            with sender:
                await sender.send(await work("a"))
                with anyio.move_on_after(DAY):
                    await dbos.arecv()
                await sender.send(await work("b"))

        async with anyio.create_task_group() as group:
            group.start_soon(produce)
            group.start_soon(anyio.sleep_forever)
            with receiver:
                got = [item async for item in receiver]
            group.cancel_scope.cancel()
        return got

    testing.assert_crash_safe(piping)
    assert testing.run(piping) == ["a", "b"]


def test_a_replay_past_a_timer_logs_nothing_twice(caplog, monkeypatch):
    @dbos.workflow
    async def chatty():
        for number in range(3):
            logging.getLogger("shop").warning("round %d", number)
            await asyncio.sleep(DAY)

    monkeypatch.setattr(caplog.handler, "filters", [WorkflowFilter()])
    testing.run(chatty)
    assert [r.message for r in caplog.records if r.name == "shop"] == [
        f"round {n}" for n in range(3)
    ]


# Retrying


def retried(handle):
    Driver().finish(handle)
    assert handle.status() == "ERROR"
    broken.clear()
    testing.advance(DAY)
    dbos.retry(handle.id)
    Driver().finish(handle)
    testing.assert_replays(handle)
    return handle.result(0)


def test_a_retry_continues_each_task_of_a_failed_group():
    async def failing():
        await asyncio.sleep(60)
        return await work("bad"), await note("after", 1)

    async def sibling():
        first = await note("sibling", 2)
        try:
            await dbos.asleep(3600)
        except asyncio.CancelledError:
            await note("cancelled")
            raise
        return first, await note("sibling", 3)

    @dbos.workflow
    async def grouped():
        async with asyncio.timeout(7200), asyncio.TaskGroup() as group:
            tasks = [group.create_task(failing()), group.create_task(sibling())]
        return [task.result() for task in tasks]

    broken.add("bad")
    assert retried(grouped.start()) == [("bad", 1), (2, 3)]
    assert (marks("sibling"), len(marks("cancelled"))) == ([2, 3], 1)


def test_a_retry_keeps_what_other_tasks_did_after_the_failure():
    async def failing():
        return await work("bad"), await note("after", 1)

    async def sibling():
        for number in range(3):
            await asyncio.sleep(60)
            await note("sibling", number)

    @dbos.workflow
    async def patient():
        task = asyncio.create_task(failing())
        await sibling()
        return await task

    broken.add("bad")
    assert retried(patient.start()) == ("bad", 1)
    assert marks("sibling") == [0, 1, 2]


def test_a_retry_continues_tasks_that_share_a_semaphore():
    async def item(semaphore, name):
        async with semaphore:
            return await work(f"{name} 1"), await work(f"{name} 2")

    @dbos.workflow
    async def limited():
        semaphore = asyncio.Semaphore(2)
        return await asyncio.gather(*(item(semaphore, name) for name in "abcd"))

    broken.add("b 1")
    assert retried(limited.start()) == [(f"{name} 1", f"{name} 2") for name in "abcd"]


def test_after_a_retry_no_task_gets_the_result_of_one_that_went_on_in_its_place():
    async def long(lock):
        async with lock:
            await work("bad")
            await note("got", await work(1))

    async def short(lock):
        async with lock:
            await work(2)

    @dbos.workflow
    async def locking():
        lock = asyncio.Lock()
        error, _ = await asyncio.gather(long(lock), short(lock), return_exceptions=True)
        if error:
            raise error

    broken.add("bad")
    handle = locking.start()
    testing.drain()
    broken.clear()
    dbos.retry(handle.id)
    testing.drain()
    assert "work with other arguments" in row(handle).detail
    assert marks("got") == []
    dbos.cancel(handle.id)
    Driver().finish(dbos.fork(handle.id, 2))
    assert marks("got") == [1]


def test_a_retry_gives_a_call_that_timed_out_its_time_again():
    @dbos.workflow
    async def limited():
        await note("before")
        try:
            return await asyncio.wait_for(work("late"), 0.3)
        finally:
            await note("finally")

    broken.add("slow late")
    assert retried(limited.start()) == "late"
    assert (len(marks("before")), len(marks("finally"))) == (1, 2)


def test_a_fork_restarts_the_timeout_around_its_first_step():
    @dbos.workflow
    async def limited():
        await note("before")
        async with asyncio.timeout(60):
            return await dbos.arecv()

    source = limited.start()
    testing.advance(DAY)
    fork = dbos.fork(source.id, 2)
    testing.advance(30)
    dbos.send(fork.id, "in time")
    testing.drain()
    assert (source.status(), fork.result(0)) == ("ERROR", "in time")


# Other features


def test_continuing_as_new_from_a_task_clears_the_journal():
    async def again(number):
        await asyncio.sleep(60)
        if number:
            dbos.continue_as_new(number - 1)

    @dbos.workflow
    async def looping(number):
        await asyncio.gather(again(number), note("round", number))

    handle = looping.start(1)
    testing.advance(90)
    assert [entry.kind for entry in entries(handle)] == ["clock", "call"]
    assert marks("round") == [1, 0]
    dbos.cancel(handle.id)
    dbos.delete(handle.id)
    assert not JournalRow.objects.exists()


def entries(handle):
    return export.read([handle.id])[0].history.journal


def test_the_compensations_of_every_task_run():
    async def booking(name):
        await dbos.acompensate(note, "undone", name)
        await work(name)

    @dbos.workflow
    async def trip():
        await asyncio.gather(booking("hotel"), booking("flight"))

    broken.add("flight")
    with pytest.raises(ValueError, match="flight"):
        testing.run(trip)
    assert marks("undone") == ["flight", "hotel"]


def test_no_later_call_is_saved_before_the_marker_of_a_patch():
    """A replay would take such a history for one that had passed the patch without it."""
    saved = []

    async def other():
        return await work("other")

    @dbos.workflow
    async def beside():
        return await asyncio.gather(other(), dbos.apatch("new"))

    class SlowMarkerHost(InlineHost):
        async def asave(self, writer, values):
            await asyncio.sleep(0.1 if values.get("step") == 1 else 0)
            saved.append(values.get("name"))
            return await super().asave(writer, values)

    Driver(SlowMarkerHost()).finish(beside.start())
    assert saved[:2] == ["DBOS.patch-new", "work"]
    testing.assert_crash_safe(beside)


def test_a_deploy_may_put_a_timeout_around_calls_that_are_recorded():
    async def changing():
        first = await asyncio.gather(note("a", 1), note("b", 2))
        return first, await dbos.arecv()

    handle = dbos.workflow(changing).start()
    testing.drain()

    async def changing():
        async with asyncio.timeout(DAY):
            first = await asyncio.gather(note("a", 1), note("b", 2))
            return first, await dbos.arecv()

    dbos.workflow(changing)
    testing.assert_replays(handle)
    dbos.send(handle.id, 3)
    testing.drain()
    assert (handle.result(0), marks("a")) == (([1, 2], 3), [1])


def test_a_history_without_a_journal_replays_as_in_the_first_release():
    @dbos.workflow
    async def old():
        try:
            await asyncio.gather(work("first"), work("second"))
        except ValueError as error:
            raised = await note("raised", str(error))
            await asyncio.sleep(DAY)
            await note("slept")
            return raised, str(error), await dbos.arecv()

    broken.update(["first", "second"])
    handle = old.start()
    testing.advance(2 * DAY)
    JournalRow.objects.all().delete()
    # The first release raised the failure that was written first, whenever each had ended.
    OperationOutput.objects.filter(function_id=1).update(completed_at_epoch_ms=2**42)
    testing.assert_replays(handle)
    dbos.send(handle.id, "went")
    testing.drain()
    assert handle.result(0) == ("first", "first", "went")


def test_no_call_is_saved_after_the_database_has_lost_part_of_the_journal():
    @dbos.workflow
    async def ordered():
        await asyncio.gather(work("a"), work("b"))
        return await work("c")

    class ForgetfulHost(InlineHost):
        results = ()

        def save(self, writer, values):
            saved = super().save(writer, values)
            if writer is journal.write_journals and not self.results:
                with connection.cursor() as cursor:
                    cursor.execute("DELETE FROM dbos_journal")
            return saved

        def conclude(self, run, result):
            self.results += ((type(result), step_names(handle)),)
            super().conclude(run, result)

    handle, host = ordered.start(), ForgetfulHost()
    Driver(host).finish(handle)
    assert (host.results[0], handle.result(0)) == ((Released, ["work", "work"]), "c")
