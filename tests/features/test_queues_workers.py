"""G10: limits hold among real workers that race, die and restart."""

import itertools
import signal
import time
from collections import Counter, defaultdict

import dbos_django as dbos
from dbos_django import queues
from dbos_django.models import WorkflowStatus
from tests.app.models import Effect
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    open_gate,
    result,
    wait_at_gate,
    wait_until,
)
from tests.support.workers import set_lease

shared = dbos.Queue("g10-shared", concurrency=5, worker_concurrency=2)
rated = dbos.Queue("g10-rated", rate_limit=(8, 0.25), partition_rate_limit=(3, 0.25))
locks = dbos.Queue("g10-locks", partition_concurrency=2, concurrency=4)
single = dbos.Queue("g10-single", concurrency=1)


@dbos.step
def occupy(label):
    mark("running", ["in", label])
    time.sleep(0.04)  # Long enough for a run too many to overlap.
    mark("running", ["out", label])


@dbos.workflow(queue=shared)
def runs(label):
    occupy(label)


@dbos.workflow(queue=locks)
def holds(key):
    book("held", [key, 1])
    dbos.sleep(0.05)
    book("held", [key, -1])


@dbos.workflow
def quick(label=None):
    book("quick", label)


@dbos.workflow
def gated(key):
    gate(key)


def most_at_once():
    """On all workers together, and on any one. A worker's runs end with its death."""
    inside, dead, overall, on_one = defaultdict(set), set(), 0, 0
    for effect in Effect.objects.filter(key="running").order_by("pk"):
        event, subject = effect.value
        if event == "killing":
            dead.add(subject)
            inside.pop(subject, None)
        elif effect.pid not in dead:
            (inside[effect.pid].add if event == "in" else inside[effect.pid].discard)(subject)
            overall = max(overall, sum(map(len, inside.values())))
            on_one = max(on_one, len(inside[effect.pid]))
    return overall, on_one


def most_starts_within(rows, period_ms):
    times = sorted(rows.values_list("started_at_epoch_ms", flat=True))
    return max(sum(start <= other < start + period_ms for other in times) for start in times)


def test_no_limit_is_exceeded_and_every_queue_drains(start_worker):
    def start():
        return start_worker("--concurrency=4")

    workers = {worker.pid: worker for worker in [start() for _ in range(8)]}
    labels = itertools.count()
    for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
        seen = len(marks("running"))
        runs.start_many([(next(labels),) for _ in range(35)])
        for key in "abcd":
            quick.using(queue=rated, partition=key).start_many([()] * 6)
            holds.using(partition=key).start_many([(key,)] * 5)
        wait_until(lambda seen=seen: len(marks("running")) > seen + 20, "progress")
        victim = workers.pop(Effect.objects.filter(key="running", pid__in=workers).latest("pk").pid)
        if ending == signal.SIGKILL:
            mark("running", ["killing", victim.pid])
            victim.kill()
            set_lease(victim, 0)
        else:
            victim.signal(ending)
        replacement = start()
        workers[replacement.pid] = replacement

    wait_until(lambda: not WorkflowStatus.objects.live().exists(), "the queues to drain", 60)
    assert Counter(WorkflowStatus.objects.values_list("status", flat=True)) == {"SUCCESS": 316}
    overall, on_one = most_at_once()
    assert overall <= 5
    assert on_one <= 2
    started = WorkflowStatus.objects.filter(queue_name=rated.name)
    assert most_starts_within(started, 250) <= 8
    for key in "abcd":
        assert most_starts_within(started.filter(queue_partition_key=key), 250) <= 3
        changes = [change for held, change in marks("held") if held == key]
        assert len(changes) == 40
        assert max(itertools.accumulate(changes)) <= 2


def test_workers_together_fill_each_limit(start_worker):
    for _ in range(3):
        start_worker("--concurrency=8")
    gated.using(queue=shared).start_many([("shared",)] * 9)
    gated.using(queue=locks, partition="a").start_many([("locks",)] * 3)
    wait_at_gate("shared", 5)
    wait_at_gate("locks", 2)
    places = Counter(Effect.objects.filter(key="reached shared").values_list("pid", flat=True))
    assert (sorted(places.values()), len(marks("reached locks"))) == ([1, 2, 2], 2)


def test_one_at_a_time_keeps_its_order_among_eight_workers(start_worker):
    queues.pause(single)
    for _ in range(8):
        start_worker("--concurrency=2")
    priorities = [label * 7 % 5 for label in range(40)]
    handles = [
        quick.using(queue=single, priority=priority).start(label)
        for label, priority in enumerate(priorities)
    ]
    queues.resume(single)
    dbos.gather(handles)
    assert marks("quick") == sorted(range(40), key=priorities.__getitem__)


def test_a_dead_workers_place_is_given_back(start_worker):
    first = start_worker()
    held, behind = gated.using(queue=single).start("g"), quick.using(queue=single).start()
    wait_at_gate("g")
    first.kill()
    set_lease(first, 0)
    start_worker()
    wait_at_gate("g", 2)
    assert "concurrency limit of 1" in behind.why()
    open_gate("g")
    assert [result(held), result(behind)] == [None, None]


def test_a_busy_queue_does_not_starve_a_quiet_one(start_worker):
    queues.create("busy")
    queues.create("quiet")
    runs.using(queue="busy").start_many([(label,) for label in range(2000)])
    start_worker("--concurrency=2")
    wait_until(lambda: marks("running"))
    handle = quick.using(queue="quiet").start()
    mark("asked")
    result(handle)
    asked, served = (Effect.objects.get(key=key).pk for key in ("asked", "quick"))
    assert served - asked < 400, "Two effects for each busy run that went first"


def test_an_operators_changes_apply_at_once_and_survive_a_restart(start_worker):
    worker = start_worker()
    gated.using(queue=single).start_many([("g",)] * 4)
    wait_at_gate("g")
    queues.update(single, concurrency=3)
    wait_at_gate("g", 3)
    queues.pause(single)
    result(quick.start())  # The worker has looked at its queues since.
    open_gate("g")
    wait_until(lambda: WorkflowStatus.objects.live().count() == 1)
    worker.stop()
    assert start_worker("--burst").wait() == 0
    info = queues.get(single)
    assert (info.concurrency, info.paused, len(marks("reached g"))) == (3, True, 3)
    start_worker()
    queues.resume(single)
    wait_at_gate("g", 4)


def test_burst_waits_for_what_a_limit_holds_back(start_worker):
    quick.using(queue=rated, partition="a").start_many([()] * 7)
    assert start_worker("--burst").wait() == 0
    assert len(marks("quick")) == 7
