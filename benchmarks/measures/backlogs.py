"""How fast a new worker empties a queue that was filled before it started."""

from ..contenders.base import Engine, TaskQueue, expect
from ..rows import Figures
from . import numbers, pace


def drain(
    engine: Engine,
    size: int,
    workflow: str = "three_steps",
    queue: str = "default",
    partitions: int = 0,
    via: str = "",
) -> Figures:
    batch, ids = numbers(size), [""] * size
    lanes = min(partitions, size) or 1
    for lane in range(lanes):
        key = f"tenant-{lane}" if partitions else None
        ids[lane::lanes] = engine.start_many(workflow, batch[lane::lanes], queue, key)
    with engine.workers(queue=queue, via=via):
        engine.wait_until(engine.is_idle)
        megabytes = engine.worker.memory_info().rss / 1e6
    expect("results", engine.results(ids), [number + 3 for number in range(size)])
    expect("checkpoints", engine.checkpoints(ids), 3 * size)
    return pace(size, engine.seconds(ids)) | {"megabytes": megabytes}


def transact(engine: Engine, size: int, via: str = "") -> Figures:
    figures = drain(engine, size, "three_transactions", via=via)
    expect("inserted rows", engine.value("SELECT count(*) FROM entries"), 3 * size)
    return figures


def tasks(queue: TaskQueue, size: int) -> Figures:
    queue.enqueue(size)
    with queue.workers():
        queue.wait_until(lambda: not queue.value(queue.busy))
    expect("tasks that succeeded", queue.value(queue.succeeded), size)
    return pace(size, float(queue.value(queue.seconds)))
