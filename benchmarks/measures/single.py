"""One long workflow on a warm worker, timed from its claim to its completion."""

from ..contenders.base import Engine, expect
from ..rows import Figures
from . import pace


def _run(engine: Engine, workflow: str, size: int, result: object, via: str = "") -> str:
    with engine.workers(via=via):
        engine.warm_up()
        id = engine.start(workflow, size)
        expect("the result", engine.finish(id), result)
    return id


def steps(engine: Engine, size: int, via: str = "") -> Figures:
    id = _run(engine, "many_steps", size, size, via)
    expect("checkpoints", engine.checkpoints([id]), size)
    return pace(size, engine.seconds([id]))


def loop(engine: Engine, size: int, workflow: str) -> Figures:
    id = _run(engine, workflow, size, size)
    expect("a checkpoint for each call", engine.checkpoints([id]) >= size, True)
    return pace(size, engine.seconds([id]))


def fan_out(engine: Engine, size: int, workflow: str = "fan_out") -> Figures:
    id = _run(engine, workflow, size, [number + 1 for number in range(size)])
    expect("the children, their parent and the warm-up", engine.count("SUCCESS"), size + 2)
    return pace(size, engine.seconds([id]))


def stream(engine: Engine, size: int) -> Figures:
    id = _run(engine, "write_numbers", size, None)
    expect("the stream", engine.stream(id, "numbers"), list(range(size)))
    return pace(size, engine.seconds([id]))


def rally(engine: Engine, size: int) -> Figures:
    with engine.workers():
        engine.warm_up()
        partner = engine.start("answer", size)
        id = engine.start("serve", partner, size)
        expect("answers", engine.finish(id), size)
        engine.finish(partner)
    return pace(size, engine.seconds([id]))


def replay(engine: Engine, size: int) -> Figures:
    """A fork from past the last step. The steps draw random numbers, so a rerun would show."""
    with engine.workers():
        source = engine.start("many_draws", size)
        total = engine.finish(source)
        id = engine.fork(source, size + 1)
        expect("the replayed total", engine.finish(id), total)
    expect("checkpoints", engine.checkpoints([id]), size)
    return pace(size, engine.seconds([id]))
