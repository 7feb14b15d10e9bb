"""What a caller waits for, timed in the caller's process, which is not the worker's."""

import random
import time
from statistics import median

from ..contenders.base import Engine, expect
from ..rows import Figures
from . import numbers, pace


def start(engine: Engine, size: int) -> Figures:
    engine.start("three_steps", 0)  # Connects.
    began = time.perf_counter()
    for number in range(size):
        engine.start("three_steps", number)
    seconds = time.perf_counter() - began
    expect("enqueued workflows", engine.count("ENQUEUED"), size + 1)
    return pace(size, seconds)


def start_many(engine: Engine, size: int) -> Figures:
    engine.start_many("three_steps", numbers(1))  # Connects.
    batch = numbers(size)
    began = time.perf_counter()
    engine.start_many("three_steps", batch)
    seconds = time.perf_counter() - began
    expect("enqueued workflows", engine.count("ENQUEUED"), size + 1)
    return pace(size, seconds)


def latency(engine: Engine, size: int) -> Figures:
    waits = []
    pauses = random.Random(0)
    with engine.workers():
        engine.warm_up()
        for number in range(size):
            # Uneven, so that the starts do not fall into step with anybody's polling.
            time.sleep(pauses.uniform(0.03, 0.07))
            began = time.perf_counter()
            result = engine.result(engine.start("three_steps", number))
            waits.append(time.perf_counter() - began)
            expect("the result", result, number + 3)
    return {"milliseconds": 1000 * median(waits)}
