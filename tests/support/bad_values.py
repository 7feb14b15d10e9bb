"""Awkward values by name, since some could never be sent, and a worker to try them on."""

import math
import resource
import sys
import threading

import psutil

import dbos_django as dbos
from tests.support.common import result


def nested(depth, wrap=lambda inner: [inner]):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


def cycle():
    value = {"next": []}
    value["next"].append(value)
    return value


LIMIT = 16 * 1024 * 1024

#: These come back as they were.
KEPT = {
    "nul": lambda: {"a\0": "b\0c"},
    "surrogate": lambda: {"\ud800": "\udfff\ud800"},
    "nan": lambda: [math.nan, math.inf, -0.0],
    "huge integer": lambda: [2**64, -(10**5000)],
    "our tag": lambda: {"__dbos__": "decimal", "value": "1.5"},
    "our tag for a class": lambda: [{"__dbos__": "dataclass", "class": "os:system"}],
    "our envelope": lambda: {"positionalArgs": [1], "namedArgs": {"__dbos__": None}},
    "our end of stream": lambda: "__DBOS_STREAM_CLOSED__",
    "sql": lambda: "'); --%s %(id)s $1 \\u0000",
    "deepest": lambda: nested(95),
}

#: These are refused, each with words that the error must have.
REFUSED = {
    "lock": (threading.Lock, "lock is not supported"),
    "cycle": (cycle, "cycle"),
    "deep list": (lambda: nested(10_000), "nested more than 100"),
    "deep dict": (lambda: nested(10_000, lambda inner: {"a": inner}), "nested more than 100"),
    "too large": (lambda: "x" * (LIMIT + 1), "over the limit"),
}

#: Small in memory, and ruinous to whoever writes them out.
BOMBS = {
    "doubling list": lambda: nested(60, lambda inner: [inner, inner]),
    "doubling dict": lambda: nested(60, lambda inner: {"a": inner, "b": inner}),
    "doubling tuple": lambda: nested(60, lambda inner: (inner, inner)),
    "repeated text": lambda: ["x" * 2**20] * 100_000,
    "repeated bytes": lambda: [b"x" * 2**20] * 100_000,
    "repeated integer": lambda: [1 << 2**20] * 100_000,
    "giant integer": lambda: 1 << 2**28,
}

_MAKERS = KEPT | BOMBS | {kind: maker for kind, (maker, _) in REFUSED.items()}


def make(kind):
    return _MAKERS[kind]()


def spelled(value):
    """Equal for values that are the same, NaN and negative zero included."""
    if isinstance(value, dict):
        return {key: spelled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [spelled(item) for item in value]
    return type(value), repr(value) if isinstance(value, float) else value


@dbos.workflow
def identity(value):
    return value


@dbos.workflow
def awaiting(id):
    return dbos.handle(id).result()


def _cap_memory_and_time():
    """A runaway then ends in a MemoryError or a dead worker, however fast the machine is."""
    memory = psutil.Process().memory_info().data + 2**30
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (25, 25))
    sys.stderr.reconfigure(errors="backslashreplace")  # As the real one does.


def capped_worker(start_worker):
    """The body of a fixture, which afterwards checks that the worker still serves."""
    process = start_worker("--concurrency=4", prepare=_cap_memory_and_time)
    yield process
    assert process.poll() is None
    assert result(identity.start("alive")) == "alive"
    for trouble in ("MemoryError", "Logging error", "A log handler", "A job failed"):
        assert trouble not in process.log
