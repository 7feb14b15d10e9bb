"""Work that is timed at two sizes, to see how its cost grows."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

import dbos_django as dbos

from ..contenders.base import expect
from ..contenders.ours import Ours
from ..rows import Figures
from . import pace

T = TypeVar("T")

_CARRIERS = 50


def payload(ours: Ours, size: int) -> Figures:
    """``size`` bytes that do not compress, as argument, as a step's result and as result."""
    text = random.Random(0).randbytes(size).hex()[:size]
    with ours.workers():
        ours.warm_up()
        began = time.perf_counter()
        results = ours.results(ours.start_many("carry", [(text,)] * _CARRIERS))
        seconds = time.perf_counter() - began
    expect("results", results, [text[::-1]] * _CARRIERS)
    return pace(_CARRIERS, seconds)


def mailbox(ours: Ours, size: int) -> Figures:
    """One workflow receives messages that are all waiting for it."""
    id = ours.start("read_mail", size)
    dbos.send_many([dbos.Message(id, number) for number in range(size)])
    with ours.workers():
        expect("messages", ours.finish(id), list(range(size)))
    return pace(size, ours.seconds([id]))


def manage(ours: Ours, size: int, *, tree: bool) -> Figures:
    """Forks, cancels and deletes sleeping workflows. A fork takes one node, so all are named."""
    roots = ours.start_many("sleeper", [(size - 1,)] if tree else [(0,)] * size)
    with ours.workers():
        ours.wait_until(ours.is_idle)
    expect("sleepers", ours.count("SUSPENDED"), size)
    ids = ours.value("SELECT array_agg(workflow_uuid) FROM dbos_workflow_status")
    figures: Figures = {}

    def timed(name: str, call: Callable[[], T]) -> T:
        began = time.perf_counter()
        result = call()
        figures[f"{name} seconds"] = time.perf_counter() - began
        return result

    forks = [fork.id for fork in timed("fork", lambda: dbos.fork_many(ids, dbos.LAST_STEP))]
    expect("forks", ours.count("ENQUEUED"), size)
    expect("copied checkpoints", ours.checkpoints(forks), ours.checkpoints(ids) - size)
    timed("cancel", lambda: dbos.cancel_many(roots, children=tree))
    expect("cancelled", ours.count("CANCELLED"), size)
    deleted = timed("delete", lambda: dbos.delete_many(roots, children=tree))
    expect("deleted and left", (deleted, ours.count("CANCELLED")), (size, 0))
    expect("checkpoints left", ours.checkpoints(ids), 0)
    return figures
