"""Streams that steps write: batches, discarded attempts and the root's stream."""

import asyncio
import threading
from contextlib import closing
from unittest.mock import Mock

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, transaction

import dbos_django as dbos
from dbos_django import testing
from dbos_django.db.worker_connection import WorkerConnection
from dbos_django.engine import draft_writes, drafts
from dbos_django.engine.claim import Claimant
from dbos_django.features.queues import waiting_work
from dbos_django.features.queues.claiming import Claimer
from dbos_django.models import JournalRow, StreamValue
from dbos_django.serialization import dump
from tests.support.common import PATIENCE, gate, mark, marks, open_gate, result, wait_at_gate

TOKENS = [f"t{number}" for number in range(100)]


@dbos.step(retries=1, retry_delay=60)
def flaky(root=False):
    attempt = dbos.current().attempt
    dbos.write_stream("log", f"attempt {attempt}", keep=True)
    for token in TOKENS[: 3 if attempt == 1 else 5]:
        dbos.write_stream("out", token, root=root)
    if attempt == 1:
        dbos.close_stream("out", root=root)
        raise ConnectionError


@dbos.workflow
def answer(root=False):
    dbos.write_stream("out", "question", root=root)
    flaky(root)


GOOD = ["question", *TOKENS[:5]]


def test_a_later_reader_gets_only_the_last_attempts_values(db):
    handle = answer.start()
    testing.advance(120)
    assert list(dbos.read_stream(handle.id, "out")) == GOOD
    assert list(dbos.follow_stream(handle.id, "out")) == [
        dbos.StreamUpdate(
            discarded=[], values=dict(zip([0, 4, 5, 6, 7, 8], GOOD, strict=True)), offset=9
        )
    ]
    progress = handle.progress("out")
    assert (progress.values, progress.offset, progress.done) == (GOOD, 9, True)
    assert list(dbos.read_stream(handle.id, "log")) == ["attempt 1", "attempt 2"]


def test_a_reader_that_counts_offsets_gets_one_value_for_each(db):
    handle = answer.start()
    testing.advance(120)
    everything = ["question", *TOKENS[:3], *TOKENS[:5]]
    for offset in range(len(everything)):
        assert list(dbos.read_stream(handle.id, "out", offset)) == everything[offset:]
        assert dbos.read_stream_value(handle.id, "out", offset) == everything[offset]


def test_a_reader_that_comes_back_is_told_what_to_discard(db):
    handle = answer.start()
    testing.drain()
    # The discard does not wait for the next attempt, and reopens the stream.
    assert handle.progress("out", 3).discarded == [1, 2]
    following = dbos.follow_stream(handle.id, "out", 4, timeout=0)
    assert next(following) == dbos.StreamUpdate(discarded=[1, 2, 3], values={}, offset=4)
    with pytest.raises(dbos.WaitTimeout):
        next(following)
    testing.advance(120)
    progress = handle.progress("out", 4)
    assert (progress.discarded, progress.offsets) == ([1, 2, 3], [4, 5, 6, 7, 8])
    assert handle.progress("out", progress.offset).discarded == []


def test_a_body_skips_discarded_values_and_waits_behind_them(db):
    @dbos.workflow
    def listen():
        id = answer.start().id
        dbos.sleep(1)
        values = list(dbos.read_stream(id, "out"))
        return values, [at for update in dbos.follow_stream(id, "out") for at in update.values]

    assert testing.run(listen) == (GOOD, [0, 4, 5, 6, 7, 8])


def test_a_crash_at_any_point_leaves_each_value_once(db):
    @dbos.step
    def speak(word):
        dbos.write_stream("out", word)
        dbos.write_stream("out", word.upper())

    @dbos.workflow
    def speech():
        speak("a")
        speak("b")
        dbos.close_stream("out")
        assert list(dbos.read_stream(dbos.current().workflow_id, "out")) == ["a", "A", "b", "B"]

    testing.assert_crash_safe(speech)


def test_retry_discards_the_failed_step_and_fork_and_continuation_keep_the_rest(db):
    @dbos.step
    def speak(word):
        dbos.write_stream("out", word)
        if word == "b" and not marks("fixed"):
            raise ConnectionError

    @dbos.workflow
    def speech(words):
        for word in words:
            speak(word)
        if words == "ab":
            dbos.continue_as_new("c")

    handle = speech.start("abd")
    testing.drain()
    assert handle.progress("out").values == ["a", "b"]  # No other attempt has replaced it yet.
    mark("fixed")
    dbos.retry(handle.id)
    testing.drain()
    fork, continued = dbos.fork(handle.id, 3), speech.start("ab")
    testing.drain()
    assert list(dbos.read_stream(handle.id, "out")) == ["a", "b", "d"]
    assert list(dbos.read_stream(fork.id, "out", 0)) == ["a", "b", "d"]
    assert list(dbos.read_stream(continued.id, "out")) == ["a", "b", "c"]


def test_a_reader_is_told_what_to_discard_after_a_continuation(db):
    @dbos.workflow
    def rounds(is_first):
        if is_first:
            flaky()
            dbos.continue_as_new(False)

    handle = rounds.start(True)
    testing.advance(120)
    assert handle.progress("out", 2).discarded == [0, 1]


def test_a_fork_does_not_copy_the_values_of_a_step_that_it_runs_again(db):
    @dbos.step
    async def speak():
        await dbos.awrite_stream("out", "a")
        if not await sync_to_async(marks)("fixed"):
            await asyncio.sleep(60)

    @dbos.workflow
    async def speech():
        await asyncio.wait_for(speak(), 0.2)

    source = speech.start()
    testing.drain()
    assert source.progress("out").values == ["a"]
    mark("fixed")
    fork = dbos.fork(source.id, 2)
    JournalRow.objects.all().delete()  # As if the source had been cancelled before the timeout.
    testing.drain()
    assert list(dbos.read_stream(fork.id, "out")) == ["a"]


@dbos.workflow
def delegate(depth):
    return (delegate.start(depth - 1) if depth else answer.start(root=True)).result()


def test_a_descendant_writes_to_its_roots_stream(db):
    handle, alone = delegate.start(2), answer.start(root=True)
    testing.advance(120)
    assert list(dbos.read_stream(handle.id, "out")) == GOOD
    assert list(dbos.read_stream(alone.id, "out")) == GOOD
    assert StreamValue.objects.filter(key="out").values("workflow_uuid").distinct().count() == 2


@dbos.step
def tell(word):
    dbos.write_stream("out", word, root=True)
    dbos.write_stream("own", word)


@dbos.workflow
def teller(word, depth=0):
    return teller.start(word, depth - 1).result() if depth else tell(word)


@dbos.workflow
def story():
    teller.start("before").result()
    teller.start("grandchild", 1).result()
    tell.using(queue="default")("queued")
    dbos.map(tell, ["item"])
    teller.using(id="named").start("named").result()


def test_a_rewind_discards_what_the_children_that_it_replaces_have_written(db):
    handle = story.using(id="story").start()
    testing.drain()
    [first] = dbos.follow_stream(handle.id, "out")
    assert list(first.values.values()) == ["before", "grandchild", "queued", "item", "named"]
    dbos.rewind(handle.id, 3)
    assert next(dbos.follow_stream(handle.id, "out", first.offset)).discarded == [1, 2, 3]
    testing.drain()
    values = list(dbos.read_stream(handle.id, "out"))
    assert values == ["before", "named", "grandchild", "queued", "item"]
    assert list(dbos.read_stream("story-3-1", "own")) == ["grandchild"]


def test_a_workflow_that_reuses_a_deleted_parents_id_is_not_the_root(db):
    @dbos.workflow
    def orphan():
        dbos.recv()
        dbos.write_stream("out", "private", root=True)

    parent = dbos.workflow(lambda: orphan.start().id, name="leaves").start()
    testing.advance(1)
    child = parent.result()
    dbos.delete(parent.id, children=False)
    stranger = orphan.using(id=parent.id).start()
    dbos.send(child, None)
    testing.drain()
    assert (stranger.progress("out").values, dbos.handle(child).progress("out").values) == (
        [],
        ["private"],
    )


# Under a worker


def commits_of(id):
    with connection.cursor() as cursor:
        query = "SELECT count(DISTINCT xmin::text) FROM dbos_streams WHERE workflow_uuid = %s"
        cursor.execute(query, [id])
        return cursor.fetchone()[0]


@dbos.step
def flood(count):
    for number in range(count):
        dbos.write_stream("out", number, root=True)


@dbos.step
async def aflood(count):
    for number in range(count):
        await dbos.awrite_stream("out", number, root=True)


@dbos.workflow
def flooding(count, is_async=False):
    (aflood if is_async else flood)(count)
    return dbos.step(lambda: StreamValue.objects.filter(value=str(count - 1)).count(), name="n")()


@dbos.step
def in_order():
    me = dbos.current().workflow_id
    for token in TOKENS[:3]:
        dbos.write_stream("out", token)
    with transaction.atomic():
        dbos.set_event("said", True)
        assert dbos.handle(me).progress("out").values == TOKENS[:3]
        # The transaction holds the workflow's row, so it must not wait for this value.
        other = threading.Thread(target=dbos.write_stream, args=("out", "aside"))
        other.start()
        other.join()
        dbos.write_stream("out", "rolled back")
        transaction.set_rollback(True)
    dbos.close_stream("out")
    with pytest.raises(dbos.StreamClosed):
        dbos.write_stream("out", "late")


@dbos.step(isolate=True, retries=1, retry_delay=0)
def isolated():
    dbos.write_stream("out", dbos.current().attempt)
    assert dbos.current().attempt == 2


@dbos.step(retries=1, retry_delay=0, timeout=0.5)
def overdue():
    here = dbos.current()
    dbos.write_stream("out", here.attempt)
    if here.attempt == 1:
        here.aborted.wait(PATIENCE)
        dbos.write_stream("out", "late")


@dbos.workflow
def running(step):
    {"in order": in_order, "isolated": isolated, "overdue": overdue}[step]()


@dbos.workflow
def flooding_children():
    return dbos.gather([flooding.start(500 + number) for number in range(4)])


@dbos.workflow
def too_late():
    dbos.close_stream("out")
    flood(1)


def test_values_are_batched_in_order_and_stored_before_the_checkpoint(worker):
    for count, is_async in [(5000, False), (5001, True)]:
        handle = flooding.start(count, is_async)
        assert result(handle) == 1
        assert list(dbos.read_stream(handle.id, "out")) == list(range(count))
        assert commits_of(handle.id) < count / 10

    result(handle := flooding_children.start())
    expected = [value for number in range(4) for value in range(500 + number)]
    assert sorted(dbos.read_stream(handle.id, "out")) == sorted(expected)

    result(handle := running.start("in order"))
    assert list(dbos.read_stream(handle.id, "out")) == [*TOKENS[:3], "aside"]
    for step in ("isolated", "overdue"):
        result(handle := running.start(step))
        assert list(dbos.read_stream(handle.id, "out")) == [2]
    with pytest.raises(dbos.StreamClosed):
        result(too_late.start())


@dbos.step
def interrupted():
    for token in TOKENS:
        if token == "t28":
            gate("t28")
        dbos.write_stream("out", token)


@dbos.workflow
def crashing():
    interrupted()


def test_a_crash_tells_a_live_reader_to_discard(start_worker):
    worker, handle, shown = start_worker(), crashing.start(), {}
    following = dbos.follow_stream(handle.id, "out", timeout=PATIENCE)
    while len(shown) < 28:  # They arrive while the step is still running.
        shown |= next(following).values
    wait_at_gate("t28")
    worker.executors[0].kill()
    wait_at_gate("t28", times=2)
    open_gate("t28")
    for update in following:
        for offset in update.discarded:
            del shown[offset]
        shown |= update.values
    assert list(shown.values()) == list(dbos.read_stream(handle.id, "out")) == TOKENS


def test_a_batch_is_stored_once_and_only_by_the_owner(transactional_db):
    handle = crashing.start()
    with closing(WorkerConnection("test")) as db:
        backlog = waiting_work.Backlog("default", False, {})
        [claim] = Claimer(Claimant("w", "c")).claim(db, backlog, [crashing.name], 1, 0).claims
        run = Mock(with_owner={"id": claim.id, "owner": claim.owner}.__or__, acts_for=None)
        unsaved = drafts.Drafts(Mock(step_id=1, latest_checkpoints=[], run=run))

        def write(value, times=1):
            unsaved.add(unsaved.draft("out", to_root=False), dump(value))
            missed = draft_writes.write_drafts(db, [unsaved.row()] * times)
            return [reason.value for reason in missed.values()]

        assert write("a", times=2) == []
        with transaction.atomic():
            dbos.set_attributes(handle.id, {"locked": True})
            assert write("b") == ["busy"]
        assert write("c") == []
        assert handle.progress("out").values == ["a", "b", "c"]
        with connection.cursor() as cursor:  # As after a failover.
            cursor.execute("UPDATE dbos_stream_drafts SET written = 1")
            assert write("d") == ["not_owner"]
            cursor.execute("UPDATE dbos_stream_drafts SET written = 3")
        dbos.cancel(handle.id)
        assert write("e") == ["not_owner"]
        assert handle.progress("out").values == ["a", "b", "c"]
