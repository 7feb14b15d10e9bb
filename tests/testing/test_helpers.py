"""The helpers in ``dbos_django.testing``, and each feature crashed at every boundary with them."""

import asyncio
import itertools
import json
import time
from datetime import timedelta

import pytest
from django.db import transaction
from django.test import TestCase
from django.utils import timezone

import dbos_django as dbos
from dbos_django import testing
from dbos_django.inspection.export import export
from dbos_django.models import Notification, WorkflowStatus
from tests.app.models import Account, Effect
from tests.support.common import book, mark, marks, note

DAY = timedelta(days=1)
SENT = []


@dbos.step(retries=2, retry_delay=DAY)
def flaky():
    if dbos.current().attempt < 3:
        raise ConnectionError
    return dbos.current().attempt


@dbos.step
async def instant(value):
    return value


class Mailer:
    @dbos.step
    def send(self):
        SENT.append("mail")
        mark("sent")

    @classmethod
    @dbos.transaction
    def count(cls):
        return "real"


class BulkMailer(Mailer):
    pass


@dbos.workflow
def sending():
    return Mailer().send(), Mailer.count()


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
    raise LookupError("after all")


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


@pytest.mark.parametrize(
    "observe",
    [Effect.objects.all, lambda: {"keys": Effect.objects.values_list("key")}, lambda: SENT],
    ids=["instances", "nested queryset", "a fake's list"],
)
def test_an_observation_is_taken_as_it_is_at_the_end_of_each_run(db, observe):
    with pytest.raises(AssertionError, match=r"observation of .* differs after a crash between"):
        testing.assert_crash_safe(sending, after_start=lambda _: SENT.clear(), observe=observe)


def test_an_observation_that_could_show_nothing_fails(db):
    with pytest.raises(AssertionError, match="with no crash at all"):
        testing.assert_crash_safe(sending, observe=lambda: len(SENT))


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


def test_the_time_that_steps_take_does_not_count_against_an_advance(db):
    @dbos.workflow
    def slow():
        for _ in range(2):
            dbos.step(time.sleep, name="work")(0.02)
            dbos.sleep(DAY)
        book("woke")
        dbos.sleep(DAY)

    handle = slow.start()
    testing.advance(2 * DAY)
    assert (len(marks("woke")), handle.status()) == (1, "SUSPENDED")


@pytest.mark.parametrize("owner", [Mailer(), BulkMailer, BulkMailer()], ids=["own", "class", "sub"])
def test_a_method_is_mocked_however_it_is_looked_up(db, owner):
    with (
        testing.mock_step(owner.send, return_value="mocked"),
        testing.mock_step(owner.count, wraps=lambda cls: cls.__name__),
    ):
        assert testing.run(sending) == ("mocked", "Mailer")
    assert marks("sent") == []
    assert testing.run(sending) == (None, "real")


def test_the_helpers_refuse_the_wrong_kind_of_function():
    for wrong in (echo, "tests.support.common.note", mark):
        with pytest.raises(dbos.InvalidArgument, match="takes a @step"), testing.mock_step(wrong):
            pass
    for helper in (testing.run, testing.assert_crash_safe):
        with pytest.raises(dbos.InvalidArgument, match="takes a @workflow"):
            helper(mark)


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
    for form in (handle, text, "\ufeff" + text, json.loads(text), str(path)):
        testing.assert_replays(form)
    assert len(marks("second")) == 1

    define(book)
    with pytest.raises(AssertionError, match="diverges at step 2: recorded note, now book"):
        testing.assert_replays(path)
    for junk, message in (
        ("{", "not JSON"),
        ("{}", "not a workflow history"),
        (None, "not a workflow history"),
        (handle.id, "pass dbos.handle"),
        (tmp_path, "cannot be read"),
    ):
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

    def test_a_rollback_moves_the_clock_back(self):
        with transaction.atomic():
            testing.advance(2 * DAY)
            assert testing.now() - timezone.now() > DAY
            transaction.set_rollback(True)
        assert abs(testing.now() - timezone.now()) < DAY

    async def test_an_async_test_uses_the_twins(self):
        assert (await testing.arun(overlapping))[1] == (0, "won")
        handle = await echo.astart(0)
        assert (await testing.adrain(), await handle.aresult()) == (1, [])
