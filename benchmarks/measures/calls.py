"""What a caller waits for, timed in the caller's process, which is not the worker's."""

import random
import time
from statistics import median

from ..contenders.base import Engine, expect
from ..rows import Figures
from . import numbers, pace

#: This also makes a list of 50 full at any scale.
_FRESH_CALLS = 50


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


def end_workflows(engine: Engine, size: int) -> Figures:
    """Leaves the ended workflows that ``read`` and ``change`` work on."""
    engine.start_many("publish", [(3,)] * _with_fresh(size))
    with engine.workers():
        engine.wait_until(engine.is_idle)
    return {}


def read(engine: Engine, size: int, call: str, answer: object) -> Figures:
    figures, answers = _time(engine, call, _ended(engine))
    expect("the answers", answers, [answer] * _with_fresh(size))
    return figures


def change(engine: Engine, size: int, call: str, on: str, counted: str, each: int) -> Figures:
    """Each call adds ``each`` to the rows that are ``counted``: a table, and maybe a condition."""
    size = _with_fresh(size)
    ids = _ended(engine) if on == "ended" else engine.start_many("three_steps", numbers(size))
    if on == "cancelled":
        for id in ids:
            engine.calls["cancel"](id)
    count = f"SELECT count(*) FROM {engine.prefix}{counted}"
    before = engine.value(count)
    figures, _ = _time(engine, call, ids)
    expect("the rows changed", engine.value(count) - before, each * size)
    return figures


def _with_fresh(size: int) -> int:
    return size + _FRESH_CALLS


def _ended(engine: Engine) -> list[str]:
    query = f"SELECT array_agg(workflow_uuid) FROM {engine.prefix}workflow_status"
    return list(engine.value(query))


def _time(engine: Engine, name: str, ids: list[str]) -> tuple[Figures, list[object]]:
    """Makes most calls on one open connection, and the rest each on a new one.

    Connecting is not timed: it costs both engines the same, and a view pays for it anyway. What is
    timed is a first call, for which Postgres has cached no table, function or plan.
    """
    call = engine.calls[name]
    engine.calls["status"](ids[0])  # Connects.
    began = time.perf_counter()
    answers = [call(id) for id in ids[:-_FRESH_CALLS]]
    figures = pace(len(answers), time.perf_counter() - began)
    waits = []
    for id in ids[-_FRESH_CALLS:]:
        engine.reconnect()
        call = engine.calls[name]
        began = time.perf_counter()
        answers.append(call(id))
        waits.append(time.perf_counter() - began)
    return figures | {"first milliseconds": 1000 * median(waits)}, answers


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
