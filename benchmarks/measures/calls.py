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


def read(engine: Engine, size: int, call: str, answer: object) -> Figures:
    size = max(size, 50)  # The list must be full at any scale.
    figures, answers = _time(engine, call, _ended(engine, size))
    expect("the answers", answers, [answer] * size)
    return figures


def change(engine: Engine, size: int, call: str, on: str, counted: str, each: int) -> Figures:
    """Each call adds ``each`` to the rows that are ``counted``: a table, and maybe a condition."""
    ids = _ended(engine, size) if on == "ended" else engine.start_many("three_steps", numbers(size))
    if on == "cancelled":
        _time(engine, "cancel", ids)
    count = f"SELECT count(*) FROM {engine.prefix}{counted}"
    before = engine.value(count)
    figures, _ = _time(engine, call, ids)
    expect("the rows changed", engine.value(count) - before, each * size)
    return figures


def _ended(engine: Engine, size: int) -> list[str]:
    ids = engine.start_many("publish", [(3,)] * size)
    with engine.workers():
        engine.wait_until(engine.is_idle)
    return ids


def _time(engine: Engine, name: str, ids: list[str]) -> tuple[Figures, list[object]]:
    call = engine.calls[name]
    engine.calls["status"](ids[0])  # Connects.
    began = time.perf_counter()
    answers = [call(id) for id in ids]
    return pace(len(ids), time.perf_counter() - began), answers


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
