"""The helpers in ``dbos_django.testing``, and each feature crashed at every boundary with them."""

import asyncio
import itertools
import json
from datetime import timedelta

import pytest
from django.db import transaction
from django.test import TestCase
from django.utils import timezone

import dbos_django as dbos
from dbos_django import testing
from dbos_django.calls.histories import export
from dbos_django.models import Notification, WorkflowStatus
from tests.app.models import Account
from tests.support import book, mark, marks, note

DAY = timedelta(days=1)


@dbos.step(retries=2, retry_delay=DAY)
def flaky():
    if dbos.current().attempt < 3:
        raise ConnectionError
    return dbos.current().attempt


@dbos.step
async def instant(value):
    return value


@dbos.workflow
def echo(times=1):
    return [book("echo", dbos.recv()) for _ in range(times)]


@dbos.workflow
def steps():
    return note("note", 1), book("book", 2), flaky(), instant(3), dbos.random() < 1


@dbos.workflow
def children():
    handles = echo.start_many([(1,), (2,)])
    dbos.send_many([(handles[0].id, "a"), (handles[1].id, "b"), (handles[1].id, "c")])
    return dbos.gather(handles), echo(0)


@dbos.workflow
def publishing():
    me = dbos.current().workflow_id
    dbos.set_event("k", 1)
    for value in "ab":
        dbos.write_stream("s", value)
    dbos.close_stream("s")
    return dbos.get_event(me, "k"), list(dbos.read_stream(me, "s"))


@dbos.workflow
def racing():
    dbos.send(dbos.current().workflow_id, "m")
    first = dbos.select(dbos.timer(DAY), dbos.message())
    return first, dbos.select(dbos.timer(DAY), dbos.message()), dbos.recv(timeout=DAY, default=0)


@dbos.workflow
def compensating():
    dbos.compensate(book, "book", "undone")
    book("book", "done")
    dbos.sleep(DAY)
    raise KeyError("after all")


@dbos.workflow(timeout=DAY)
def timing_out():
    dbos.compensate(book, "book", "undone")
    dbos.sleep_until(dbos.now() + 2 * DAY)


@dbos.workflow
def continuing(left=2):
    book("book", left)
    if left and dbos.patch("loop"):
        dbos.continue_as_new(left - 1)
    return left


@dbos.workflow
def managing():
    child = echo.start()
    moved = dbos.cancel(child.id)
    fork = dbos.fork(child.id)
    dbos.send(fork.id, "x")
    return len(moved), fork.result(), dbos.delete(child.id)


@dbos.workflow
async def overlapping():
    child = await echo.astart()
    values = await asyncio.gather(
        book("book", 1), dbos.asleep(DAY), dbos.asend(child.id, 2), child.aresult()
    )
    return values, await dbos.aselect(instant("won"), dbos.timer(DAY))


@pytest.mark.parametrize(
    "workflow",
    [
        steps,
        children,
        publishing,
        racing,
        compensating,
        timing_out,
        continuing,
        managing,
        overlapping,
    ],
    ids=lambda workflow: workflow.__name__,
)
def test_each_feature_gives_the_same_outcome_after_any_crash(db, workflow):
    observations = []

    def observe():
        counts = WorkflowStatus.objects.count(), Notification.objects.count()
        observations.append((marks("book"), sorted(marks("echo"), key=str), counts))
        return observations[-1]

    testing.assert_crash_safe(workflow, observe=observe)
    assert len(observations) > 6
    assert all(seen == observations[0] for seen in observations)
    assert not WorkflowStatus.objects.exists()


def test_a_step_that_is_not_idempotent_is_found(db):
    @dbos.workflow
    def sign_up():
        dbos.step(lambda: Account.objects.create(name="ann").name, name="create")()

    with pytest.raises(AssertionError, match="between the step create and its checkpoint"):
        testing.assert_crash_safe(sign_up)


def test_a_body_that_is_not_deterministic_is_found(db):
    counter = itertools.count()

    @dbos.workflow
    def branching():
        (note if next(counter) % 2 else book)("a")
        dbos.sleep(1)

    @dbos.workflow
    def returning():
        return next(counter)

    with pytest.raises(AssertionError, match="diverges at step 1"):
        testing.assert_crash_safe(branching)
    with pytest.raises(AssertionError, match="when it was replayed"):
        testing.assert_crash_safe(returning)


def test_crash_checks_can_send_messages_and_need_no_test_transaction(transactional_db):
    testing.assert_crash_safe(echo, after_start=lambda handle: dbos.send(handle.id, 1))
    assert testing.run(steps) == (1, 2, 3, 3, True)
    assert WorkflowStatus.objects.count() == 1


def test_a_workflow_that_can_never_finish_says_what_it_waits_for(db):
    @dbos.workflow
    def stuck():
        echo()

    with pytest.raises(
        AssertionError, match=r"(?s)never finish.*result of 's-1'.*s-1: Waiting for a message"
    ):
        testing.run(stuck.using(id="s"))


def test_advance_fires_timers_in_order(db):
    @dbos.workflow
    def alarm(days):
        for day in days:
            dbos.sleep(day * DAY)
            book("rang", days)

    alarm.start([1, 2]), alarm.start([2]), alarm.start([9])
    testing.advance(4 * DAY)
    assert marks("rang") == [[1, 2], [2], [1, 2]]


def test_a_mocked_step_is_still_recorded_and_retried(db):
    with (
        testing.mock_step(flaky, side_effect=[OSError(), "mocked"]) as double,
        testing.mock_step(instant, return_value="async mock"),
    ):
        assert testing.run(steps)[2:4] == ("mocked", "async mock")
    assert double.call_count == 2
    assert testing.run(steps)[2] == 3


def test_a_history_is_checked_against_todays_code(db, tmp_path):
    def define(second):
        def evolving():
            note("first")
            second("second")
            dbos.recv()

        return dbos.workflow(evolving)

    handle = define(note).start()
    testing.drain()
    text, path = json.dumps(export(handle.id), indent=2), tmp_path / "history.json"
    for data in (
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        path.write_bytes(data)
        testing.assert_replays(path)
    for form in (handle, text, json.loads(text), str(path)):
        testing.assert_replays(form)
    assert len(marks("second")) == 1

    define(book)
    with pytest.raises(AssertionError, match="diverges at step 2: recorded note, now book"):
        testing.assert_replays(path)
    for junk, message in (("{", "not JSON"), ("{}", "no workflow history")):
        with pytest.raises(ValueError, match=message):
            testing.assert_replays(junk)


class InAPlainTestCase(TestCase):
    def test_thirty_days_and_on_commit_hooks(self):
        @dbos.transaction
        def hooked():
            transaction.on_commit(lambda: mark("hook"))

        @dbos.workflow
        def month():
            began = dbos.now()
            dbos.sleep(30 * DAY)
            hooked()
            return (dbos.now() - began).days

        assert testing.run(month) == 30
        assert len(marks("hook")) == 1

    def test_zz_the_clock_is_back_for_the_next_test(self):
        assert abs(testing.now() - timezone.now()) < DAY

    async def test_an_async_test_uses_the_twins(self):
        assert (await testing.arun(overlapping))[1] == (0, "won")
        handle = await echo.astart(0)
        assert (await testing.adrain(), await handle.aresult()) == (1, [])
