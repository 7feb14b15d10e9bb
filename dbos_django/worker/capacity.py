"""Works out how many more workflows an executor can take, and of which names."""

import time
from bisect import bisect
from collections import deque
from typing import NamedTuple

from ..engine import definitions
from ..engine.run import WorkflowRun
from .thread_pool import ThreadPool

DEFAULT_ASYNC_RUNS = 500
#: An executor claims ahead only as much as it will start within this time, at its recent pace.
_AHEAD_SECONDS = 0.06
_MAX_AHEAD = 512


class Capacity(NamedTuple):
    """A capacity is how many workflows one claim may take, and which names they may have."""

    room: int
    names: list[str]
    #: For each kind of workflow that the names cover, whether it is async.
    kinds: tuple[bool, ...]
    #: The names are all that the worker knows.
    is_whole: bool


class Places:
    """A count of the places on the threads and on the event loop, which fill separately."""

    def __init__(self, threads: ThreadPool) -> None:
        self.async_runs: set[WorkflowRun] = set()
        self.async_limit = DEFAULT_ASYNC_RUNS
        #: The sync steps of async workflows, which use the threads too.
        self.steps_on_threads: set[object] = set()
        #: When the latest sync runs finished.
        self.finishes: deque[float] = deque(maxlen=_MAX_AHEAD)
        self._threads = threads
        self._ahead = 0
        self._offered_whole_at = 0.0
        self._names: dict[tuple[bool, ...], list[str]] = {}
        self._names_known = 0

    def capacity(self, *, loop_is_blocked: bool, async_streak: int) -> Capacity | None:
        """One claim takes both kinds, to keep the queue's order, so it must fit the smaller room.

        But if only async workflows have come from the queue lately (``async_streak`` of them), the
        next probably are too, and a pool with few threads must not hold them back.
        """
        now = time.monotonic()
        self._ahead = len(self.finishes) - bisect(self.finishes, now - _AHEAD_SECONDS)
        rooms = {False: self.thread_room(), True: 0 if loop_is_blocked else self._loop_room()}
        kinds = tuple(kind for kind in rooms if self._names_of((kind,)))
        open_kinds = tuple(kind for kind in kinds if rooms[kind])
        if is_whole := open_kinds == kinds:
            self._offered_whole_at = now
        elif not open_kinds or now < self._offered_whole_at + 0.05:
            # The other kind will probably have room in a moment, and one claim then serves both.
            return None
        if True in open_kinds:
            rooms[False] += min(async_streak, _MAX_AHEAD)
        room = min(rooms[kind] for kind in open_kinds)
        return Capacity(room, self._names_of(open_kinds), open_kinds, is_whole)

    def thread_room(self) -> int:
        """There is none until a batch fits that is worth a claim."""
        size = self._threads.size
        room = size + self._ahead - self._threads.load if size else 0
        return room if room > self._ahead // 2 else 0

    def _loop_room(self) -> int:
        """There is none while async workflows' sync steps crowd the threads."""
        threads = self._threads
        if threads.load >= threads.size and len(self.steps_on_threads) * 2 >= threads.size:
            return 0
        return max(self.async_limit - len(self.async_runs), 0)

    def _names_of(self, kinds: tuple[bool, ...]) -> list[str]:
        if self._names_known != len(definitions.workflows):
            self._names, self._names_known = {}, len(definitions.workflows)
        if kinds not in self._names:
            known = definitions.workflows.copy().items()
            self._names[kinds] = [name for name, known in known if known.is_async in kinds]
        return self._names[kinds]
