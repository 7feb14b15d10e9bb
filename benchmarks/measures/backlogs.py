"""How fast a new worker empties a queue that was filled before it started.

The time runs from the start of the first piece of work to the end of the last. So no contender pays
for its imports or its first poll, and each pays for the threads and processes that it adds later.
"""

from typing import TYPE_CHECKING

from ..contenders.base import Engine, TaskQueue, expect
from ..rows import Figures
from . import numbers, pace

if TYPE_CHECKING:
    from ..contenders.celery_on_redis import Celery


def drain(
    engine: Engine,
    size: int,
    workflow: str = "three_steps",
    queue: str = "default",
    partitions: int = 0,
    via: str = "",
) -> Figures:
    batch, ids = numbers(size), [""] * size
    shares = min(partitions, size) or 1
    for share in range(shares):
        key = f"tenant-{share}" if partitions else None
        ids[share::shares] = engine.start_many(workflow, batch[share::shares], queue, key)
    with engine.workers(queue=queue, via=via):
        engine.wait_until(engine.is_idle)
        megabytes = engine.usage().megabytes
    expect("results", engine.results(ids), [number + 3 for number in range(size)])
    expect("checkpoints", engine.checkpoints(ids), 3 * size)
    return pace(size, engine.seconds(ids)) | {"megabytes": megabytes}


def insert(engine: Engine, size: int, workflow: str) -> Figures:
    """A drain in which each step inserts a row."""
    figures = drain(engine, size, workflow)
    expect("inserted rows", engine.value("SELECT count(*) FROM entries"), 3 * size)
    return figures


def chains(celery: "Celery", size: int, task: str, length: int = 3) -> Figures:
    """Celery's nearest thing to a workflow is a chain, with a task for each step."""
    results, seconds = celery.drain(size, task, length)
    expect("results", results, [number + length for number in range(size)])
    rows = length * size if task == "query" else 0
    expect("inserted rows", celery.value("SELECT count(*) FROM entries"), rows)
    return pace(size, seconds)


def enqueue(queue: TaskQueue, size: int) -> Figures:
    queue.enqueue(size)
    return {}


def tasks(queue: TaskQueue, size: int) -> Figures:
    """Runs the tasks that ``enqueue`` has left."""
    with queue.workers():
        queue.wait_until(lambda: not queue.value(queue.busy))
    expect("tasks that succeeded", queue.value(queue.succeeded), size)
    return pace(size, float(queue.value(queue.seconds)))
