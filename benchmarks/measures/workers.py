"""What workers cost at rest, how they add up, and how they share themselves out."""

import asyncio
import time
from statistics import median

from asgiref.sync import async_to_sync
from django.db import connections
from django.test.utils import CaptureQueriesContext

import dbos_django as dbos

from ..contenders.base import expect
from ..contenders.ours import Ours
from ..proxy import proxy
from ..rows import Figures
from . import numbers, pace

_WARM_UP = 2_000
#: By then a worker with nothing to do has let its spare threads and processes go.
_SETTLE_SECONDS = 15


def side_by_side(ours: Ours, size: int, count: int) -> Figures:
    """``size`` workflows for each worker, held back until all the workers are up.

    Each worker has a cap, or the first one would use the whole machine and leave nothing to add.
    """
    serving = "SELECT count(*) FROM dbos_workers WHERE processes > 0"
    dbos.queues.pause("default")
    ids = ours.start_many("three_waits", numbers(size * count))
    with ours.workers(count, options=["--concurrency=32"]):
        ours.wait_until(lambda: ours.value(serving) == count)
        dbos.queues.resume("default")
        ours.wait_until(ours.is_idle)
    expect("results", ours.results(ids), [number + 3 for number in range(len(ids))])
    return pace(len(ids), ours.seconds(ids))


def sleepers(ours: Ours, size: int) -> Figures:
    def put_to_sleep(count: int, label: str) -> Figures:
        ours.start_many("sleeper", [(0,)] * count)
        ours.wait_until(ours.is_idle)
        time.sleep(_SETTLE_SECONDS)
        usage = ours.usage()
        return {f"{label} thread count": usage.threads, f"{label} megabytes": usage.megabytes}

    with ours.workers():
        figures = put_to_sleep(_WARM_UP, "warm") | put_to_sleep(size, "loaded")
    expect("sleepers", ours.count("SUSPENDED"), _WARM_UP + size)
    return figures


def idle(ours: Ours, size: int, extra: int) -> Figures:
    """A worker's round trips in ``size`` seconds, with one queue or with all and ``extra`` more."""
    in_half_a_year = f"0 0 1 {(time.gmtime().tm_mon + 5) % 12 + 1} *"
    for number in range(extra):
        dbos.queues.create(f"queue-{number}", concurrency=10)
        dbos.schedules.create(f"schedule-{number}", ours.workflows["on_tick"], in_half_a_year)
    options = [] if extra else ["--queues=default"]
    with proxy(ours.db) as counter, ours.workers(via=counter.conninfo, options=options):
        ours.warm_up()
        time.sleep(1)
        before, began = counter.round_trips, time.perf_counter()
        time.sleep(size)
        rate = (counter.round_trips - before) / (time.perf_counter() - began)
        ours.warm_up()
    return {"queries": rate}


def waiters(ours: Ours, size: int, count: int) -> Figures:
    """A web process's queries in ``size`` seconds, while ``count`` of its tasks await results."""
    handles = map(dbos.handle, ours.start_many("three_steps", numbers(count)))

    async def wait() -> float:
        results = asyncio.gather(*[handle.aresult() for handle in handles])
        await asyncio.sleep(2)
        before = len(queries)
        await asyncio.sleep(size)
        made = len(queries) - before
        expect("a wait ended", results.done(), False)
        results.cancel()
        await asyncio.gather(results, return_exceptions=True)
        return made / size

    with CaptureQueriesContext(connections["default"]) as queries:
        return {"queries": async_to_sync(wait)()}


def neighbour(ours: Ours, size: int) -> Figures:
    """Start to result for a quiet tenant, while a busy one has ``size`` workflows waiting."""
    size = max(size, 1_000)  # The backlog must outlast the start of the worker at any scale.
    last = dbos.handle(ours.start_many("three_waits", numbers(size), "tenants", "busy")[-1])
    waits: list[float] = []
    with ours.workers():
        ours.wait_until(lambda: ours.count("PENDING"))
        while len(waits) < 11 and last.status() == dbos.Status.ENQUEUED:
            began = time.perf_counter()
            (id,) = ours.start_many("three_steps", [(0,)], "tenants", "quiet")
            expect("the result", ours.result(id), 3)
            waits.append(time.perf_counter() - began)
    expect("the busy tenant had a backlog", bool(waits), True)
    return {"milliseconds": 1000 * median(waits)}
