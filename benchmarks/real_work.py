"""Work as users have it, beside each peer that can do it.

We run with every setting at its default: our worker's options only set limits. A peer runs twice,
at its defaults and with the best tuning that we found for the work, and the goal is for the faster.
Tuned, it has a process pinned to each core, DBOS polls every 10 ms, Celery waits on gevent, and
PgQueuer fetches large batches.

The sizes give trials of a few seconds each. To save time, only our trials and the tuned trials of
the peer that a goal names are repeated.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .contenders import (
    CELERY,
    CORES,
    DBOS,
    DBOS_SHOP,
    DEFAULT_DBOS,
    OUR_SHOP,
    OUR_TASKS,
    OURS,
    PGQUEUER,
    PROCRASTINATE,
    TASKS_DB,
    Entrant,
)
from .measures import backlogs, conditions, shop, single
from .rows import Figures, Group, Row, Trial, at_least

Measure = Callable[..., Figures]


class Peer(NamedTuple):
    default: Trial
    tuned: Trial
    #: How many times as fast we mean to be.
    goal: float | None = None


def _peer(
    tuned: Entrant, measure: Measure, sizes: tuple[int, int], goal: float | None = None
) -> Peer:
    default = Trial(tuned._replace(tuning=None), measure, sizes[0], once=True)
    return Peer(default, Trial(tuned, measure, sizes[1], once=goal is None), goal)


def _work(name: str, title: str, ours: Trial, *peers: Peer) -> Iterator[Row]:
    for default, tuned, goal in peers:
        yield Row(name, title, at_least(goal), ours["rate"], default["rate"], tuned["rate"])


def _chains(task: str, length: int = 3) -> Measure:
    return partial(backlogs.chains, task=task, length=length)


def _tasks(entrant: Entrant, size: int, *, once: bool = False) -> Trial:
    backlog = Trial(entrant, backlogs.enqueue, size)
    return Trial(entrant, backlogs.tasks, size, after=backlog, once=once)


def _slow_queue(tuned: Entrant, default_size: int, size: int) -> Peer:
    default = _tasks(tuned._replace(tuning=None), default_size, once=True)
    return Peer(default, _tasks(tuned, size, once=True))


def _rows() -> Iterator[Row]:
    waiting = partial(backlogs.drain, workflow="three_requests")
    yield from _work(
        "waiting",
        "3 steps that wait 100 ms and return 1 kB",
        Trial(OURS, waiting, 15_000),
        _peer(DEFAULT_DBOS.tuned(128), waiting, (800, 1_400), goal=5),
        _peer(CELERY.tuned(300), _chains("request"), (5 * CORES, 2_000)),
    )
    querying = partial(backlogs.insert, workflow="three_queries")
    yield from _work(
        "orm",
        "The same, with an ORM read and write in each",
        Trial(OURS, querying, 3_000),
        _peer(DEFAULT_DBOS.tuned(128), querying, (450, 650), goal=3),
        _peer(CELERY.tuned(100), _chains("query"), (5 * CORES, 900)),
    )
    computing = partial(backlogs.drain, workflow="three_computations")
    prefork = Trial(CELERY, _chains("compute"), 60 * CORES)
    yield from _work(
        "computing",
        "3 steps that compute",
        Trial(OURS, computing, 60 * CORES),
        Peer(prefork, prefork, goal=0.95),  # Its default, a process for each core, is its best.
        _peer(DEFAULT_DBOS.tuned(2), computing, (25, 25 * CORES)),
    )
    yield from _work(
        "checkout",
        "The shop's checkout, whole",
        Trial(OUR_SHOP, shop.checkouts, 600),
        _peer(DBOS_SHOP.tuned(64), shop.checkouts, (40, 200), goal=6),
    )
    yield from _work(
        "drain",
        "3 empty steps",
        Trial(OURS, backlogs.drain, 40_000),
        _peer(DEFAULT_DBOS.tuned(32), backlogs.drain, (1_000, 2_000), goal=22),
        _peer(CELERY.tuned(1), _chains("increment"), (1_000, 1_500)),
    )
    distant = partial(conditions.distant, measure=backlogs.drain)
    yield from _work(
        "distant",
        "The same, with 2 ms more for each round trip",
        Trial(OURS, distant, 30_000),
        _peer(DEFAULT_DBOS.tuned(64), distant, (700, 1_600), goal=20),
    )
    yield from _work(
        "tasks",
        "Empty tasks",
        _tasks(OUR_TASKS, 30_000),
        Peer(_tasks(PGQUEUER, 10_000, once=True), _tasks(PGQUEUER.tuned(100), 40_000), goal=1.5),
        _peer(CELERY.tuned(1), _chains("increment", length=1), (2_000, 3_000)),
        _slow_queue(PROCRASTINATE.tuned(32), 800, 2_000),
        _slow_queue(TASKS_DB.tuned(1), 400, 600),
    )
    children = partial(single.loop, workflow="call_children")
    inline = Trial(DBOS, children, 400)
    yield from _work(
        "child-calls",
        "Calling one-step children in a row",
        Trial(OURS, children, 2_000),
        Peer(inline, inline, goal=4),  # It calls a child on the parent's thread: nothing to tune.
    )


_HEADINGS = ("Work", "dbos_django", "Peer", "At its defaults", "Ratio", "Tuned")
GROUP = Group("real", _HEADINGS, tuple(_rows()), layout="peers")
