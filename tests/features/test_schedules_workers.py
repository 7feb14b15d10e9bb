"""Schedules under real workers: races, kills, deploys and idleness."""

from itertools import pairwise

import pytest
from django.conf import settings
from django.db.models import F

import dbos_django as dbos
from dbos_django import schedules, testing
from dbos_django.conf import config
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.db.worker_connection import WorkerConnection
from dbos_django.engine.claim import Claimant
from dbos_django.features.schedules import schedule_rows, ticks
from dbos_django.models import Schedule, Worker, WorkflowStatus
from dbos_django.worker.board import Board
from dbos_django.worker.options import WorkerOptions
from dbos_django.worker.run_pool import RunPool
from dbos_django.worker.scheduler import Scheduler
from tests.support.common import book, marks, wait_until
from tests.support.workers import freeze_own_worker, set_lease, wait_until_frozen

EVERY_SECOND = "* * * * * *"
dbos.Queue("schedules-elsewhere")


@dbos.workflow
def beat(tick, key="beat"):
    book(key, tick.timestamp())


@pytest.fixture
def short_lease(settings):
    """Only where it does no harm if a worker that stalls is taken for dead."""
    settings.DBOS = {"LEASE_SECONDS": 2}


def declaring(cron, **options):
    """The code of one release."""
    return lambda: dbos.schedule(cron, name="s", **options)(beat)


def wait_for_beats(count, key="beat"):
    target = len(marks(key)) + count
    wait_until(lambda: len(marks(key)) >= target, f"{count} more of {key}")


def stored():
    return wait_until(Schedule.objects.filter(pk="s").first, "the schedule's row")


def owe(hours):
    """As if no worker had run for that long."""
    Schedule.objects.update(next_tick_at=F("next_tick_at") - hours * 3_600_000)


def test_each_tick_fires_once_among_eight_workers_that_get_killed(start_worker, short_lease):
    schedules.create("made", beat, EVERY_SECOND, ("made",), catch_up="all")
    code = declaring(EVERY_SECOND, catch_up="all")
    workers = [start_worker("--concurrency=2", prepare=code) for _ in range(8)]
    for _ in range(2):
        wait_for_beats(1)
        for worker in workers[:4]:
            worker.kill()
        workers = workers[4:] + [start_worker("--concurrency=2", prepare=code) for _ in range(4)]
    wait_for_beats(1)
    schedules.pause("s")
    schedules.pause("made")
    wait_until(lambda: not WorkflowStatus.objects.live().exists(), "the last runs")
    for key in ("beat", "made"):
        assert {b - a for a, b in pairwise(sorted(marks(key)))} == {1}


def test_the_row_lock_alone_lets_one_worker_have_a_due_schedule(transactional_db):
    schedules.create("s", beat, EVERY_SECOND)
    code, other, db = (
        schedule_rows.Code({}, [beat.name]),
        WorkerConnection("test"),
        DjangoConnection(),
    )
    with db.transaction():
        assert list(schedule_rows.lock_due(db, code, 2**60, 10)) == ["s"]
        assert schedule_rows.lock_due(other, code, 2**60, 10) == {}
    other.close()


def test_a_worker_frozen_while_it_fires_does_not_stop_the_schedule(start_worker, short_lease):
    def freeze_with_the_lock():
        ticks.start = lambda *args, **kwargs: freeze_own_worker()

    schedules.create("s", beat, EVERY_SECOND, catch_up="all")
    first = stored().next_tick_at / 1000
    wait_until_frozen(start_worker(prepare=freeze_with_the_lock))
    start_worker()
    wait_until(lambda: first in marks("beat"), "the tick that was held")


@pytest.mark.parametrize(("catch_up", "runs"), [("all", 3), ("latest", 1), ("none", 0)])
def test_burst_fires_what_came_due_while_all_workers_were_down(start_worker, catch_up, runs):
    # Half an hour from now, so that no tick is on time.
    minute = (testing.now().minute + 30) % 60
    code = declaring(f"{minute} * * * *", catch_up=catch_up, timezone="UTC")
    assert start_worker("--burst", prepare=code).wait() == 0
    owe(hours=3)
    assert start_worker("--burst", prepare=code).wait() == 0
    assert len(marks("beat")) == runs
    assert stored().removed_at is None


def test_a_removed_schedule_stops_with_the_last_old_worker(start_worker):
    old = start_worker(prepare=declaring(EVERY_SECOND))
    stored()
    new = start_worker()
    wait_for_beats(2)
    assert stored().removed_at is None
    old.stop()
    wait_until(lambda: schedules.get("s").removed, "the removal")
    last = stored().last_tick_at
    schedules.create("clock", beat, EVERY_SECOND, ("clock",))
    wait_for_beats(2, "clock")
    assert stored().last_tick_at == last
    assert wait_until(lambda: new.log.count("no longer in the code")) == 1
    assert schedules.delete("s")


def test_a_changed_schedule_switches_once_though_an_old_worker_restarts(start_worker):
    old = [start_worker(prepare=declaring(EVERY_SECOND))]
    stored()
    start_worker(prepare=declaring("@yearly"))
    old.append(start_worker(prepare=declaring(EVERY_SECOND)))
    wait_until(lambda: len(stored().declared_by) == 2, "both old workers")
    old[0].stop()
    wait_for_beats(2)
    assert stored().cron == EVERY_SECOND
    old[1].kill()
    set_lease(old[1], 0)
    wait_until(lambda: stored().cron == "@yearly", "the new declaration")
    assert start_worker("--burst", prepare=declaring(EVERY_SECOND)).wait() == 0
    assert (stored().cron, stored().removed_at) == ("@yearly", None)


def test_a_pause_survives_restarts_and_a_new_declaration(start_worker):
    start_worker("--burst", prepare=declaring("@yearly")).wait()
    schedules.pause("s")
    owe(hours=20_000)
    for cron in ("@yearly", EVERY_SECOND):
        assert start_worker("--burst", prepare=declaring(cron)).wait() == 0
    assert (stored().paused, stored().cron, marks("beat")) == (True, EVERY_SECOND, [])


def test_a_worker_of_some_queues_fires_schedules_for_the_others(start_worker):
    start_worker("--queues=schedules-elsewhere", prepare=declaring(EVERY_SECOND))
    run = wait_until(WorkflowStatus.objects.first, "a tick")
    assert (run.status, run.queue_name, stored().removed_at) == ("ENQUEUED", "default", None)


def test_another_apps_worker_leaves_a_schedule_alone(start_worker):
    def as_app(name, code=lambda: None):
        def prepare():
            settings.DBOS = {"APP_NAME": name}
            config.cache_clear()
            code()

        return prepare

    start_worker("--burst", prepare=as_app("shop", declaring("@yearly"))).wait()
    owe(hours=9_000)
    before = Schedule.objects.values().get()
    for name in ("billing", None):
        assert start_worker("--burst", prepare=as_app(name)).wait() == 0
    assert Schedule.objects.values().get() == before
    start_worker(prepare=as_app("shop", declaring("@yearly")))
    wait_until(lambda: marks("beat"), "the tick that was owed")
    clashing = start_worker(prepare=as_app("billing", declaring("@yearly")))
    wait_until(lambda: "has a schedule named 's' too" in clashing.log, "a warning")


@pytest.mark.parametrize("count", [0, 50])
def test_an_idle_turn_is_one_query_and_a_seconds_rest(transactional_db, count):
    for index in range(count):
        dbos.schedule("@yearly", name=f"declared {index}")(beat)
        schedules.create(f"made {index}", beat, "@yearly")
    Worker.objects.create(id="w", host="h", pid=1, workflow_names=[], concurrency=1, lease_ms=1)
    board = Board(1)
    host = RunPool(Claimant("w", ""), WorkerOptions(), board, board.slots[0])
    host.lease_until = float("inf")
    scheduler = Scheduler(host)
    scheduler.turn()
    queries = []
    with DjangoConnection().connection.execute_wrapper(
        lambda run, *a: queries.append(a[0]) or run(*a)
    ):
        assert scheduler.turn() >= 1
    assert (len(queries), Schedule.objects.count()) == (1, 2 * count)
