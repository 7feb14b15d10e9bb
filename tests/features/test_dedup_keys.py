"""What becomes of a deduplication key when its workflow ends and then goes on."""

import pytest

import dbos_django as dbos
from tests.support.common import row
from tests.support.lifecycle import elsewhere, held_open, wait_for_lock

other = dbos.Queue("dedup-other")


@dbos.workflow
def digest():
    pass


keyed = digest.using(dedup_key="k")


def paused(workflow=keyed):
    dbos.cancel(handle := workflow.start())
    return handle


@pytest.mark.parametrize("verb", [dbos.resume, dbos.rewind])
def test_it_takes_its_key_back(db, verb):
    handle = verb(paused())
    assert keyed.start() == handle


def test_of_several_that_had_the_key_one_gets_it(db):
    handles = dbos.resume_many([paused(), paused()])
    assert sorted(str(row(handle).deduplication_id) for handle in handles) == ["None", "k"]


def test_a_newer_holder_keeps_the_key(db):
    old, new = paused(), keyed.start()
    assert dbos.resume(old).status() == "ENQUEUED"
    assert keyed.start() == new
    dbos.cancel_many([old, new])
    assert dbos.resume(old) == keyed.start()


def test_so_does_one_that_commits_during_the_resume(transactional_db):
    old = paused()
    with held_open(keyed.using(id="new").start):
        resuming = elsewhere(lambda: dbos.resume(old))
        wait_for_lock()
    assert resuming.result().status() == "ENQUEUED"
    assert keyed.start().id == "new"


def test_a_move_or_a_debounce_leaves_the_key_behind(db):
    assert row(dbos.resume(paused(), queue=other)).deduplication_id is None
    assert row(dbos.resume(paused(digest.debounce("k", 60)))).deduplication_id is None
