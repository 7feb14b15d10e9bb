"""How fast a new worker empties a queue that was filled before it started.

The time runs from the start of the first piece of work to the end of the last. So no contender pays
for its imports or its first poll, and each pays for the threads and processes that it adds later.
"""

from typing import TYPE_CHECKING

from ..contenders.base import Engine, TaskQueue, expect
from ..rows import Figures
from . import numbers, pace

if TYPE_CHECKING:
    from ..contenders.prefork import Prefork


def drain(
    engine: Engine,
    size: int,
    workflow: str = "three_steps",
    queue: str = "default",
    partitions: int = 0,
    via: str = "",
    steps: int = 3,
) -> Figures:
    batch, ids = numbers(size), [""] * size
    shares = min(partitions, size) or 1
    for share in range(shares):
        key = f"tenant-{share}" if partitions else None
        ids[share::shares] = engine.start_many(workflow, batch[share::shares], queue, key)
    with engine.workers(queue=queue, via=via):
        engine.wait_until(engine.is_idle)
        megabytes = engine.usage().megabytes
    expect("results", engine.results(ids), [number + steps for number in range(size)])
    expect("checkpoints", engine.checkpoints(ids), steps * size)
    return pace(size, engine.seconds(ids)) | {"megabytes": megabytes}


def transact(engine: Engine, size: int, via: str = "") -> Figures:
    figures = drain(engine, size, "three_transactions", via=via)
    expect("inserted rows", engine.value("SELECT count(*) FROM entries"), 3 * size)
    return figures


def celery_tasks(celery: "Prefork", size: int) -> Figures:
    results, seconds = celery.drain(size)
    expect("results", results, [number + 1 for number in range(size)])
    return pace(size, seconds)


def tasks(queue: TaskQueue, size: int) -> Figures:
    queue.enqueue(size)
    with queue.workers():
        queue.wait_until(lambda: not queue.value(queue.busy))
    expect("tasks that succeeded", queue.value(queue.succeeded), size)
    return pace(size, float(queue.value(queue.seconds)))
