"""Queues on the test clock: order, limits, deduplication, fairness and the run-time calls."""

from collections import Counter
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction

import dbos_django as dbos
from dbos_django import queues, testing
from dbos_django.db import clock
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.engine.claim import Claimant
from dbos_django.features.queues import snapshots
from dbos_django.features.queues.claiming import Claimer
from dbos_django.models import WorkflowStatus
from tests.support.common import book, marks, row

pytestmark = pytest.mark.django_db

declared = dbos.Queue("queues-declared", concurrency=3, rate_limit=(5, timedelta(minutes=1)))
locks = dbos.Queue("queues-locks", partition_concurrency=1)


@dbos.workflow
def job(label=None, seconds=0):
    book("began", label)
    if seconds:
        dbos.sleep(seconds)
    book("ended", label)
    return label


@dbos.workflow
def awaits_own_partition():
    return job.using(queue=locks, partition="a")()


def on(**limits):
    queues.create("q", **limits)
    return job.using(queue="q")


def claim(claimer, room, queue="q", running_here=0):
    """Asks as a worker does, until the claimer has something or has nothing more to try."""
    db = DjangoConnection()
    while True:
        backlog = next(each for each in snapshots.snapshot(db).backlogs if each.queue == queue)
        result = claimer.claim(db, backlog, [job.name], room, running_here)
        if result.claims or not result.more:
            return result


def fill(count, partition, status="ENQUEUED"):
    """``partition`` is SQL, in which n counts from 1."""
    connection.cursor().execute(
        f"""
        INSERT INTO dbos_workflow_status (
            workflow_uuid, name, queue_name, status, queue_partition_key, started_at_epoch_ms
        )
        SELECT gen_random_uuid(), %s, 'q', %s, {partition}, %s FROM generate_series(1, %s) n
        """,
        [job.name, status, None if status == "ENQUEUED" else 1, count],
    )


NUMBERED = "to_char(n, 'FM00000')"


def test_lower_priority_runs_first_and_equals_keep_their_order():
    for label, priority in enumerate([5, 0, -1, 0, 5, -1]):
        job.using(priority=priority).start(label)
    job.start_many([(6,), (7,), (8,)])
    testing.drain()
    assert marks("began") == [2, 5, 1, 3, 6, 7, 8, 0, 4]


def test_delay_and_set_delay():
    late = job.using(delay=timedelta(hours=1)).start("late")
    moved = job.using(delay=testing.now() + timedelta(hours=2)).start("moved")
    assert (late.status(), testing.drain()) == ("DELAYED", 0)
    assert dbos.set_delay(moved.id, 60)
    testing.advance(61)
    assert marks("began") == ["moved"]
    assert not dbos.set_delay(moved.id, 60)
    assert dbos.set_delay(late.id, testing.now() + timedelta(days=1))
    testing.advance(timedelta(hours=23))
    assert marks("began") == ["moved"]
    testing.advance(timedelta(hours=1))
    assert marks("began") == ["moved", "late"]


def test_concurrency_counts_every_workers_runs_and_no_parked_one():
    on(concurrency=3).start_many([()] * 9)
    fill(5, "NULL", "SUSPENDED")
    assert [len(claim(Claimer(Claimant(worker, "code")), 2).claims) for worker in "abc"] == [
        2,
        1,
        0,
    ]


def test_worker_concurrency_counts_the_runs_of_all_of_a_workers_processes():
    on(worker_concurrency=3).start_many([()] * 9)
    taken = [
        len(claim(Claimer(Claimant(worker, "code")), room, running_here=here).claims)
        for worker, room, here in [("w", 2, 0), ("w", 5, 0), ("w", 5, 0), ("other", 5, 2)]
    ]
    # The last still runs two that were taken from it, such as cancelled ones.
    assert taken == [2, 1, 0, 1]


def test_a_rate_limit_is_a_sliding_window():
    limited = on(rate_limit=(3, 6000))
    limited.start()
    testing.advance(4000)
    limited.start_many([()] * 6)
    began = []
    for _ in range(4):
        testing.advance(1600)  # Never at the very moment that a start expires.
        began.append(len(marks("began")))
    assert began == [3, 4, 4, 6]


def test_a_wake_up_uses_no_rate_and_a_deletion_refunds_none():
    limited = on(rate_limit=(1, 3600))
    first, _ = limited.start("first", 60), limited.start("second")
    testing.advance(120)
    assert marks("ended") == ["first"]
    dbos.delete(first.id)
    assert testing.drain() == 0


@pytest.mark.parametrize("limit", ["rate_limit", "partition_rate_limit"])
def test_a_shorter_period_frees_what_was_spent_under_the_longer(limit):
    on(**{limit: (1, timedelta(days=1))}).using(partition="a").start_many([()] * 3)
    testing.drain()
    queues.update("q", **{limit: (1, 10)})
    testing.advance(120)
    assert len(marks("began")) == 3


def test_partition_concurrency_is_a_lock_that_is_held_through_waits():
    for label in ("a1", "a2", "b1"):
        job.using(queue=locks, partition=label[0]).start(label, 60)
    testing.drain()
    assert sorted(marks("began")) == ["a1", "b1"]
    testing.advance(61)
    assert (sorted(marks("ended")), marks("began")[-1]) == (["a1", "b1"], "a2")


def test_a_resumed_workflow_waits_for_its_partition_again():
    locked = job.using(queue=locks, partition="a")
    first, _ = locked.start(1, 60), locked.start(2, 600)
    testing.drain()
    dbos.cancel(first.id)
    testing.drain()
    dbos.resume(first.id)
    testing.advance(120)
    assert (first.status(), marks("ended")) == ("ENQUEUED", [])
    testing.advance(600)
    assert marks("ended") == [2, 1]


def test_awaiting_a_child_in_ones_own_partition_raises():
    with pytest.raises(dbos.WorkflowError, match="partition"):
        testing.run(awaits_own_partition.using(queue=locks, partition="a"))


def test_a_partitions_rate_and_the_queues_both_hold():
    limited = on(rate_limit=(5, 60), partition_rate_limit=(2, 60))
    for key in "abc":
        limited.using(partition=key).start_many([(key,)] * 4)
    testing.drain()
    assert sorted(Counter(marks("began")).values()) == [1, 2, 2]
    testing.advance(240)
    assert Counter(marks("began")) == dict.fromkeys("abc", 4)


@pytest.mark.parametrize("key", ["00001a", "00120a", "00200a"])
def test_the_next_start_is_known_whichever_page_its_partition_is_on(key):
    limited = on(partition_concurrency=1, partition_rate_limit=(1, 60))
    for status in ("SUSPENDED", "ENQUEUED"):
        fill(200, NUMBERED, status)
    limited.using(partition=key).start()
    assert testing.run(limited.using(partition=key), key) == key


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delay": 60},
        {"priority": 3},
        {"timeout": 600},
        {"queue": locks, "partition": "a"},
        {"queue": declared, "attributes": {"a": 1}, "delay": 60, "priority": -1},
    ],
)
def test_deduplication_combines_with_other_options(options):
    keyed = job.using(dedup_key="k", **options)
    first = keyed.using(id="first").start(1, 10)
    for _ in range(2):  # Before it has begun, and while it is suspended or delayed.
        second = keyed.using(id="second").start(2)
        assert (second.id, second.created) == (first.id, False)
        with pytest.raises(dbos.WorkflowExists, match="dedup_key 'k'"):
            keyed.using(on_duplicate="reject").start(3)
        testing.drain()
    testing.advance(100)
    assert keyed.start(4).created
    testing.advance(100)
    assert marks("ended") == [1, 4]


def test_a_dedup_key_belongs_to_one_queue_and_is_freed_by_a_cancel():
    first = job.using(dedup_key="k").start()
    assert job.using(dedup_key="k", queue=declared).start().created
    dbos.cancel(first.id)
    assert job.using(dedup_key="k").start().created


def test_a_tenant_with_100_000_waiting_does_not_hold_up_anothers_one():
    limited, claimer = on(concurrency=10), Claimer(Claimant("w", "code"))
    fill(100_000, "'big'")
    claim(claimer, 4)
    small = limited.using(partition="small").start()
    assert small.id in [each.id for _ in range(2) for each in claim(claimer, 1).claims]


def test_partitions_take_turns_under_a_tight_rate():
    on(rate_limit=(4, 60))
    for _ in range(3):
        fill(40, NUMBERED)
    claimer, served, db = Claimer(Claimant("w", "code")), [], DjangoConnection()
    for _ in range(10):
        while taken := claim(claimer, 4).claims:
            served += [each.partition for each in taken]
        clock.move_to(db, clock.now(db) + 60_000)
    assert len(set(served)) == len(served) == 40


def rows_read():
    cursor = connection.cursor()
    cursor.execute(
        """
        SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
        WHERE oid = %(table)s::regclass
            OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = %(table)s::regclass)
        """,
        {"table": "dbos_workflow_status"},
    )
    return cursor.fetchone()[0]


def test_a_claim_among_10_000_partitions_reads_few_rows():
    # Rows that other tests have rolled back stay in the indexes, and would count.
    connection.cursor().execute("TRUNCATE dbos_workflow_status CASCADE")
    on(partition_concurrency=1)
    for _ in range(2):
        fill(10_000, NUMBERED)
    connection.cursor().execute("ANALYZE dbos_workflow_status")
    before, claimer = rows_read(), Claimer(Claimant("w", "code"))
    taken = [each.partition for _ in range(3) for each in claim(claimer, 8).claims]
    assert len(set(taken)) == 24
    assert 0 < rows_read() - before < 1000


def test_the_one_free_partition_among_10_000_held_ones_is_found():
    limited = on(partition_concurrency=1)
    for status in ("SUSPENDED", "ENQUEUED"):
        fill(10_000, NUMBERED, status)
    connection.cursor().execute("ANALYZE dbos_workflow_status")
    free = limited.using(partition="09000a").start()
    assert [each.id for each in claim(Claimer(Claimant("w", "code")), 8).claims] == [free.id]


def test_a_mistyped_queue_or_a_missing_key_is_refused_at_the_start():
    made = on(partition_rate_limit=(1, 1))
    with transaction.atomic():
        with pytest.raises(dbos.UnknownQueue, match="Did you mean 'queues-locks'"):
            job.using(queue="queues-lock").start()
        for keyless in (made, job.using(queue=locks)):
            with pytest.raises(dbos.InvalidArgument, match="need a key"):
                keyless.start()
            with pytest.raises(dbos.InvalidArgument, match="need a key"):
                keyless.start_many([()])
        assert not WorkflowStatus.objects.exists()


def test_a_partition_limit_that_is_added_later_demands_no_key():
    dbos.queues.create("plain"), dbos.queues.create("keyed", partition_concurrency=1)
    for name in ("plain", "keyed", "default"):
        for limit in (2, 3):
            dbos.queues.update(name, partition_concurrency=limit)
    assert job.using(queue="plain").start().created
    assert job.using(queue="default").start().created
    with pytest.raises(dbos.InvalidArgument, match="need a key"):
        job.using(queue="keyed").start()


@pytest.mark.parametrize(
    "limits",
    [
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"worker_concurrency": True},
        {"rate_limit": 10},
        {"rate_limit": (0, 60)},
        {"rate_limit": (1, 0)},
        {"rate_limit": (1, -5)},
        {"partition_rate_limit": (1, "minute")},
        {"concurency": 1},
    ],
)
def test_a_bad_limit_is_named(limits):
    for call in (dbos.Queue, queues.create, queues.update):
        with pytest.raises(dbos.InvalidArgument, match=next(iter(limits))):
            call("queues-bad", **limits)


def test_a_second_declaration_must_agree():
    dbos.Queue("queues-locks", partition_concurrency=1)
    with pytest.raises(dbos.InvalidArgument, match="declared twice"):
        dbos.Queue("queues-locks", partition_concurrency=2)


def test_overrides_lie_on_top_of_the_code_until_they_are_reset():
    assert queues.get(declared).rate_limit == (5, 60)
    queues.update(declared, concurrency=7)
    info = queues.update(declared, rate_limit=None)
    assert (info.concurrency, info.rate_limit, info.declared) == (7, None, True)
    assert info.overridden == ("concurrency", "rate_limit")
    info = queues.reset(declared)
    assert (info.concurrency, info.rate_limit, info.overridden) == (3, (5, 60), ())


def test_a_paused_queue_takes_starts_and_says_why_they_wait():
    queues.pause("default")
    handle = job.start()
    assert testing.drain() == 0
    assert "paused" in handle.why()
    queues.resume("default")
    assert "no worker is running" in handle.why()
    assert testing.drain() == 1


def test_creating_and_deleting():
    handle = on().start()
    for name in ("q", declared.name, "default"):
        with pytest.raises(dbos.InvalidArgument, match="exists"):
            queues.create(name)
    assert {"q", "default", declared.name} <= {info.name for info in queues.list()}
    with pytest.raises(dbos.WrongState, match="1 live"):
        queues.delete("q")
    with pytest.raises(dbos.InvalidArgument, match="declared in the code"):
        queues.delete(declared)
    testing.drain()
    assert (queues.delete("q"), queues.delete("q"), row(handle).status) == (True, False, "SUCCESS")
    for call in (queues.get, queues.pause, queues.update):
        with pytest.raises(dbos.UnknownQueue):
            call("q")


def test_the_async_twins():
    async def use():
        await queues.acreate("q", concurrency=1)
        await queues.aupdate("q", concurrency=2)
        assert (await queues.apause("q")).concurrency == 2
        assert not (await queues.aresume("q")).paused
        assert await queues.areset("q") == await queues.aget("q")
        assert await queues.aget("q") in await queues.alist()
        return await queues.adelete("q")

    assert async_to_sync(use)()
