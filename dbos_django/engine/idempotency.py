"""Makes the idempotency keys of steps, including steps that are called from other steps.

A key is the same on every attempt, so an outside service can use it to ignore a repeated request.
"""

import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any, TypeVar

from .fingerprints import sketch
from .scope import RunningStep

T = TypeVar("T")

_lock = threading.Lock()


class KeySource:
    """The idempotency key of one step call, from which the steps that it calls derive theirs.

    A nested step's key depends on its name, its arguments and the number of identical calls before
    it. Simply numbering the calls would give one call another's key when a retry skips work that is
    already done, or when threads run in a different order.
    """

    def __init__(self, attempt: RunningStep, path: str = "") -> None:
        self.attempt = attempt
        self._path = path
        self._calls: Counter[str] = Counter()

    @property
    def key(self) -> str:
        run = self.attempt.run
        step_id = self.attempt.step_id if run.acts_for is None else run.acts_for.step_id
        own = f"{run.claim.run_key}:{step_id}"
        return f"{own}:{self._path}" if self._path else own

    def for_nested(self, name: str, arguments: object) -> "KeySource":
        """Returns the key source for a step that this one is about to call."""
        call = sketch((name, arguments))
        with _lock:
            self._calls[call] += 1
            path = f"{self._path} {call} {self._calls[call]}"
        return KeySource(self.attempt, blake2b(path.encode(), digest_size=10).hexdigest())

    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls ``fn`` with this as the current key source."""
        token = _innermost.set(self)
        try:
            return fn(*args, **kwargs)
        finally:
            _innermost.reset(token)

    async def around(self, work: Awaitable[T]) -> T:
        """Awaits ``work`` with this as the current key source."""
        token = _innermost.set(self)
        try:
            return await work
        finally:
            _innermost.reset(token)


_innermost: ContextVar[KeySource | None] = ContextVar("dbos_key_source", default=None)


def source(attempt: RunningStep) -> KeySource:
    """Returns the key source of the innermost step that is running within this attempt."""
    if (nested := _innermost.get()) is not None and nested.attempt is attempt:
        return nested
    with _lock:
        if attempt.keys is None:
            attempt.keys = KeySource(attempt)
        own: KeySource = attempt.keys
        return own
