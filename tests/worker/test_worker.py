"""Ownership, recovery and stopping, shown with real workers and real signals."""

import itertools
import random
import signal
import time
from pathlib import Path

import pytest
from django.db import connection, transaction
from django.db.models import F

import dbos_django as dbos
from dbos_django import testing
from dbos_django.db import clock
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.models import Worker, WorkflowStatus
from dbos_django.worker import leases
from tests.app.models import Account, Effect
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
from tests.support.workers import (
    freeze,
    freeze_own_worker,
    kill_own_worker,
    set_lease,
    wait_until_frozen,
)


@dbos.workflow
def gated(key):
    book(f"{key} first")
    gate(key)
    note(f"{key} last")
    return key


@dbos.transaction
def held_open(key):
    """Stops its own process between its write and its commit, the first time."""
    Account.objects.filter(name=key).update(balance=F("balance") + 1)
    flag = Path(key)
    if not flag.exists():
        flag.touch()
        freeze_own_worker()


@dbos.workflow
def freeze_in_transaction(key):
    held_open(key)


@dbos.workflow
def quick(value):
    return note("quick", value)


@pytest.fixture
def short_lease(settings):
    """Only where one worker lives at a time. Of two, one could take the other for dead."""
    settings.DBOS = {"LEASE_SECONDS": 1.5}


def seen_by_others():
    """What another worker's heartbeat would learn of the only worker."""
    usage = dict.fromkeys(["running", "stalled_ms", "processes", "threads", "memory"], 0)
    state = {"connections": 0, "stopping": False, "session_lock": None}
    [worker] = leases.beat(DjangoConnection(), "", **usage, **state).others
    return worker


def server_grace():
    """Until then nobody is taken for dead, since the server has only just started."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT (extract(epoch FROM pg_postmaster_start_time()) * 1000)::bigint")
        return cursor.fetchone()[0] + leases.GRACE_MS


def test_a_start_happens_if_and_only_if_its_transaction_commits(worker):
    with transaction.atomic():
        dropped = quick.start("dropped")
        transaction.set_rollback(True)
    with transaction.atomic():
        kept = quick.start("kept")
    assert result(kept) == "kept"
    assert marks("quick") == ["kept"]
    assert not WorkflowStatus.objects.filter(pk=dropped.id).exists()


def test_a_killed_workers_workflow_goes_on_elsewhere_within_five_seconds(start_worker, settings):
    settings.DBOS = {"LEASE_SECONDS": 600}
    first = start_worker()
    handle = gated.start("k")
    wait_at_gate("k")
    first.kill()
    wait_until(lambda: seen_by_others().left_ms <= 4000, "its session to end")
    last_beat = Worker.objects.get(pid=first.pid).heartbeat_at
    # The others take over at the moment that they are told. A stall here only lowers the sum.
    assert clock.now(DjangoConnection()) + seen_by_others().left_ms <= max(
        last_beat + 4000, server_grace()
    )
    second = start_worker()
    assert wait_at_gate("k", times=2) == second.pid
    assert row(handle).updated_at >= last_beat + 4000
    open_gate("k")
    assert result(handle) == "k"
    assert (len(marks("k first")), row(handle).recovery_attempts) == (1, 1)


def test_kills_at_any_point_never_repeat_a_transaction(start_worker, short_lease):
    chance, entries, fatal = random.Random(1), itertools.count(), None

    @dbos.workflow
    def ledger(number):
        """One thread kills the process, wherever the other seven are."""
        for entry in range(5):
            book("ledger", [number, entry])
            if next(entries) == fatal:
                kill_own_worker()

    handles = ledger.start_many((number,) for number in range(150))
    for _ in range(5):
        fatal = chance.randint(10, 100)
        assert start_worker("--concurrency", "8").wait() == -signal.SIGKILL
    fatal = None
    start_worker()
    dbos.gather(handles, timeout=60)
    assert sorted(marks("ledger")) == [[n, entry] for n in range(150) for entry in range(5)]
    assert WorkflowStatus.objects.filter(recovery_attempts__gt=0).exists()


def test_a_live_worker_keeps_its_workflow_through_many_leases(start_worker, short_lease):
    owner = start_worker()
    handle = gated.start("k")
    wait_at_gate("k")
    since = row(handle).updated_at
    wait_until(Worker.objects.filter(pid=owner.pid, heartbeat_at__gt=since + 4500).exists)
    # The rival judges by a lease that no stall uses up, and finds a claim that is far older.
    set_lease(owner, 60)
    hour_ago = since - 3_600_000
    WorkflowStatus.objects.update(updated_at=hour_ago, started_at_epoch_ms=hour_ago)
    assert start_worker("--burst").wait() == 0
    open_gate("k")
    result(handle)
    assert (len(marks("reached k")), row(handle).claims) == (1, 1)


def test_a_frozen_worker_commits_nothing_when_it_wakes(start_worker):
    frozen = start_worker()
    handle = gated.start("k")
    wait_at_gate("k")
    freeze(frozen)
    set_lease(frozen, 0)
    heir = start_worker()
    assert wait_at_gate("k", times=2) == heir.pid
    freeze(heir)  # So that only the old owner can write, if anybody can.
    set_lease(heir, 600)
    open_gate("k")
    frozen.signal(signal.SIGCONT)
    wait_until(lambda: "taken for dead" in frozen.log)
    wait_until(Worker.objects.filter(pid=frozen.pid, running=0).exists)
    assert result(quick.start(1)) == 1, "It has rejoined"
    assert (step_names(handle), marks("k last")) == (["book"], [])
    heir.signal(signal.SIGCONT)
    result(handle)
    assert list(Effect.objects.filter(key="k last").values_list("pid", flat=True)) == [heir.pid]


def test_a_worker_frozen_in_a_transaction_loses_it_and_its_locks(start_worker, tmp_path):
    key = str(tmp_path / "frozen")
    Account.objects.create(name=key)
    frozen = start_worker()
    handle = freeze_in_transaction.start(key)
    wait_until_frozen(frozen)
    set_lease(frozen, 0)
    start_worker()
    result(handle)
    frozen.signal(signal.SIGCONT)
    assert frozen.stop() == 0
    assert Account.objects.get().balance == 1


def test_resuming_a_running_workflow_fences_the_old_execution(worker):
    handle = gated.start("k")
    wait_at_gate("k")
    dbos.resume(handle.id)
    wait_at_gate("k", times=2)
    open_gate("k")
    result(handle)
    assert worker.stop() == 0
    assert len(marks("k last")) == 1


def test_code_goes_past_a_step_only_once_its_checkpoint_has_committed(worker):
    handle = gated.start("k")
    wait_at_gate("k")
    other = connection.copy()
    with other.cursor() as cursor:
        cursor.execute("BEGIN; SELECT FROM dbos_workflow_status FOR UPDATE")
        open_gate("k")
        for value in range(20):
            assert result(quick.start(value)) == value, "Others go on while the row is held"
        assert (step_names(handle), marks("k last")) == (["book"], [])
    other.close()
    assert result(handle) == "k"
    assert len(marks("reached k")) == 1


def test_a_stop_lets_the_step_finish_and_hands_the_rest_back(start_worker):
    worker = start_worker()
    handle = gated.start("k")
    wait_at_gate("k")
    worker.signal(signal.SIGTERM)
    wait_until(Worker.objects.filter(stopping=True).exists)
    unclaimed = quick.start(1)
    open_gate("k")
    assert worker.wait() == 0
    assert (handle.status(), step_names(handle)) == ("ENQUEUED", ["book", "gate"])
    assert (row(handle).recovery_attempts, row(unclaimed).claims) == (0, 0)
    assert not Worker.objects.exists()


def test_a_step_that_outlasts_the_grace_is_handed_back_as_no_crash(start_worker):
    worker = start_worker("--grace", "0.1")
    handle = gated.start("k")
    wait_at_gate("k")
    assert worker.stop() == 0
    assert (handle.status(), row(handle).recovery_attempts) == ("ENQUEUED", 0)


def test_burst_runs_what_is_due_and_exits(start_worker):
    @dbos.workflow
    def family():
        return dbos.gather(quick.start_many((n,) for n in range(50)))

    due, later = family.start(), quick.using(delay=3600).start(0)
    worker = start_worker("--burst", "--concurrency", "2")
    assert worker.wait() == 0
    assert (due.result(0), later.status()) == (list(range(50)), "DELAYED")
    assert f"{due.id!r} started" in worker.log


def test_burst_waits_to_take_over_from_a_worker_that_has_just_died(start_worker, short_lease):
    dead = start_worker()
    handle = gated.start("k")
    wait_at_gate("k")
    dead.kill()
    wait_until(lambda: seen_by_others().dying, "its session to end")
    open_gate("k")
    assert start_worker("--burst").wait() == 0
    assert handle.result(0) == "k"


def test_a_workflow_that_kills_its_whole_worker_stops_alone(start_worker, settings):
    settings.DBOS = {"LEASE_SECONDS": 1}

    @dbos.step
    def kill():
        if len(marks("deaths")) < 2:
            wait_until(lambda: len(marks("reached n")) >= 3 * (len(marks("deaths")) + 1))
        mark("deaths")
        if len(marks("deaths")) == 2:
            open_gate("n")
        kill_own_worker()

    @dbos.workflow(max_recoveries=2)
    def poison():
        kill()

    @dbos.workflow(max_recoveries=2)
    def neighbour():
        gate("n")

    bad, innocents = poison.start(), neighbour.start_many([()] * 3)
    for _ in range(3):
        assert start_worker().wait() == -signal.SIGKILL
    start_worker()
    with pytest.raises(dbos.TooManyRecoveries):
        result(bad)
    assert dbos.gather(innocents, timeout=30) == [None] * 3
    assert len(marks("deaths")) == 3


def worker_connections(since):
    """Older ones are left over from other tests."""
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
            "AND pid <> pg_backend_pid() AND backend_type = 'client backend' "
            "AND application_name NOT LIKE 'dbos %%' AND backend_start > %s",
            [since],
        )
        return cursor.fetchone()[0]


def test_waiting_workflows_hold_no_thread_and_ormless_steps_no_connection(start_worker):
    @dbos.workflow
    def sleeper():
        dbos.step(time.time, name="no orm")()
        dbos.sleep(3600)

    since = testing.now()
    start_worker("--concurrency", "8")
    sleeper.start_many([()] * 300)
    wait_until(lambda: WorkflowStatus.objects.filter(status="SUSPENDED").count() == 300)
    wait_until(lambda: worker_connections(since) <= 1, "only the scheduler's to be left")
    assert result(quick.start(1)) == 1


def test_without_notifications_every_wait_still_ends(start_worker, monkeypatch):
    monkeypatch.setattr("dbos_django.db.notifications.send_notice", lambda *args, **kwargs: None)

    @dbos.workflow
    def listener():
        return dbos.recv()

    start_worker()
    handle = listener.start()
    wait_for_status(handle, "SUSPENDED")
    dbos.send(handle.id, "hello")
    assert result(handle) == "hello"


def test_unknown_names_and_other_queues_are_left_alone(start_worker):
    dbos.queues.create("elsewhere")
    unknown, elsewhere = dbos.named("nobody.knows").start(), quick.using(queue="elsewhere").start(1)
    assert "no worker is running" in unknown.why()
    start_worker("--queues", "default")
    assert result(quick.start(2)) == 2
    assert "knows the name 'nobody.knows'" in unknown.why()
    assert "no worker serves this queue" in elsewhere.why()


def test_work_claimed_ahead_goes_back_when_the_threads_are_stuck(start_worker):
    @dbos.workflow
    def mixed(number):
        if number in (300, 301):
            gate("stuck")

    handles = mixed.start_many((n,) for n in range(600))
    start_worker("--concurrency", "2")
    wait_at_gate("stuck", times=2)
    wait_until(lambda: WorkflowStatus.objects.filter(status="PENDING").count() == 2)
    assert not WorkflowStatus.objects.filter(status="ENQUEUED").exclude(claims=0).exists()
    open_gate("stuck")
    dbos.gather(handles, timeout=30)


def test_a_worker_frozen_in_a_steps_own_transaction_is_taken_over(start_worker):
    @dbos.step
    def starter():
        mark("tries")
        with transaction.atomic():
            quick.start(1)
            if len(marks("tries")) == 1:
                freeze_own_worker()

    handle = dbos.workflow(lambda: starter(), name="starter").start()  # noqa: PLW0108
    wait_until_frozen(frozen := start_worker())
    set_lease(frozen, 0)
    start_worker()
    result(handle)
    assert WorkflowStatus.objects.count() == 2
