"""Large cases beside small ones. Only the distant database involves DBOS."""

from collections.abc import Callable, Iterator
from functools import partial

from .contenders import DBOS, OURS
from .measures import backlogs, conditions, extremes, single, sizes, workers
from .rows import Figures, Group, Row, Trial, adds_at_most, at_least, at_most

_WITHIN_A_FIFTH = at_least(0.8)
_NEARLY_LINEAR = at_most(12)


def _tables() -> Iterator[Row]:
    few, many = (
        Trial(OURS, backlogs.drain, 15_000, after=Trial(OURS, conditions.load_history, ended))
        for ended in (10_000, 1_000_000)
    )
    title = "Drain beside 1,000,000 ended and 100,000 suspended workflows / a hundredth of those"
    yield Row("history", title, _WITHIN_A_FIFTH, many["rate"], few["rate"])
    new = Trial(OURS, conditions.without_statistics, 15_000)
    title = "Drain on a new database with no statistics / on the small, analyzed one"
    yield Row("no-statistics", title, _WITHIN_A_FIFTH, new["rate"], few["rate"])


def _tenfold(measure: Callable[..., Figures], size: int) -> tuple[Trial, Trial]:
    return Trial(OURS, measure, size), Trial(OURS, measure, size // 10)


def _sizes() -> Iterator[Row]:
    backlog = _tenfold(backlogs.drain, 40_000)
    for name, title, (large, small) in (
        ("payload", "Payloads of 1 MB / 100 kB", _tenfold(sizes.payload, 1_000_000)),
        ("long-history", "10,000 steps / 1,000", _tenfold(single.steps, 10_000)),
        ("children", "Fan-out of 10,000 children / 1,000", _tenfold(single.fan_out, 10_000)),
        ("mailbox", "Receiving 3,000 waiting messages / 300", _tenfold(sizes.mailbox, 3_000)),
        ("backlog", "Backlog of 40,000 / 4,000", backlog),
    ):
        yield Row(name, title, _NEARLY_LINEAR, large["seconds"], small["seconds"])
    large, small = backlog
    title = "The worker's memory after those backlogs"
    yield Row("backlog", title, at_most(1.1), large["megabytes"], small["megabytes"])


def _extremes() -> Iterator[Row]:
    trial = Trial(OURS, extremes.start_from_generator, 1_000_000, once=True)
    title = "Memory that `start_many` of 1,000,000 from a generator adds / its handles alone"
    yield Row("start-memory", title, at_most(1.2), trial["megabytes"], trial["handles megabytes"])
    trial = Trial(OURS, extremes.message_after_steps, 5_000)
    title = "A message to a suspended workflow with 5,000 steps behind it / with none"
    yield Row("late-message", title, at_most(2), trial["milliseconds"], trial["first milliseconds"])
    trial = Trial(OURS, extremes.drain_beside_old_snapshot, 200_000, once=True)
    title = "Drain while an old snapshot is open, after 200,000 workflows / at first"
    yield Row("old-snapshot", title, _WITHIN_A_FIFTH, trial["rate"], trial["first rate"])


def _management() -> Iterator[Row]:
    for name, what in (("manage", "10,000 workflows"), ("manage-tree", "a tree of 10,000")):
        large, small = _tenfold(partial(sizes.manage, tree=name == "manage-tree"), 10_000)
        for verb in ("cancel", "delete", "fork"):
            title, figure = f"{verb.title()} {what} / 1,000", f"{verb} seconds"
            yield Row(name, title, _NEARLY_LINEAR, large[figure], small[figure])


def _workers() -> Iterator[Row]:
    trials = {n: Trial(OURS, partial(workers.side_by_side, count=n), 480) for n in (1, 2, 4)}
    for count in (2, 4):
        title = f"Steps that wait 50 ms: {count} workers of 32 threads / 1"
        yield Row(
            "workers", title, at_least(0.85 * count), trials[count]["rate"], trials[1]["rate"]
        )

    trial = Trial(OURS, workers.sleepers, 100_000, once=True)
    for what, unit, most in (("Threads", "thread count", 0), ("Memory", "megabytes", 20)):
        title = f"{what} with 100,000 sleeping workflows / before them"
        yield Row(
            "sleepers", title, adds_at_most(most), trial[f"loaded {unit}"], trial[f"warm {unit}"]
        )

    many, one = (Trial(OURS, partial(workers.idle, extra=n), 10, once=True) for n in (50, 0))
    title = "Idle queries with 50 more queues and 50 schedules / with 1 queue"
    # Each of the worker's loops may turn once more in one window than in the other.
    yield Row("idle", title, at_most(1.1), many["queries"], one["queries"])
    many, one = (Trial(OURS, partial(workers.waiters, count=n), 10, once=True) for n in (500, 1))
    title = "Idle queries of a process with 500 result waiters / with 1"
    yield Row("waiters", title, at_most(1.1), many["queries"], one["queries"])


def _tenants() -> Iterator[Row]:
    many, few = (
        Trial(OURS, partial(backlogs.drain, queue="tenants", partitions=count), 10_000)
        for count in (10_000, 10)
    )
    title = "Drain of 10,000 partitions / 10"
    yield Row("partitions", title, _WITHIN_A_FIFTH, many["rate"], few["rate"])
    long, short = (Trial(OURS, workers.neighbour, size) for size in (100_000, 2_000))
    title = "One tenant's wait behind another's 100,000 / 2,000"
    yield Row("fairness", title, at_most(2), long["milliseconds"], short["milliseconds"])


def _distance() -> Iterator[Row]:
    distant = partial(conditions.distant, measure=single.steps)
    subject, baseline = Trial(OURS, distant, 800), Trial(DBOS, distant, 150)
    title = "Steps in a row with 2 ms more for each round trip / DBOS with the same"
    yield Row("distance", title, at_least(3), subject["rate"], baseline["rate"])


GROUP = Group(
    "growth",
    ("Case / baseline", "Case", "Baseline"),
    (*_tables(), *_sizes(), *_extremes(), *_management(), *_workers(), *_tenants(), *_distance()),
)
