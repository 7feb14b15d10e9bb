"""Keeps each executor on a core of its own, while the worker needs every core.

An executor's threads take turns with one GIL, and hand it over at each query. Linux wakes the next
thread on whichever core suits it, so a hand-over often interrupts another core and finds its caches
cold. On one core it is much cheaper. But a *pinned* process cannot move away from a busy core, so
executors are pinned only while there is one for each core, and all are under load.

Threads and processes inherit a pin from the thread that starts them. They must not keep it.
"""

import os
import sys
import time
from contextlib import suppress
from importlib.abc import MetaPathFinder
from pathlib import Path

from .. import forks, processes
from .board import ExecutorState
from .child import Child

#: An executor keeps its core for this long after it was last under load.
_CALM_SECONDS = 0.5
_MAX_PASSES = 5


def update(children: list[Child]) -> None:
    """Pins or unpins the executors. The supervisor calls this, and is never pinned itself."""
    serving, now = [child for child in children if child.is_serving], time.monotonic()
    cores = _cores_of(os.getpid())
    are_all_needed = 1 < len(serving) == len(cores) and all(
        now < child.state.loaded_at + _CALM_SECONDS for child in serving
    )
    wanted = dict(zip(serving, sorted(cores), strict=True)) if are_all_needed else {}
    for child in children:
        state = child.state
        if state.is_pinned and wanted.get(child) != state.core:
            # The executor goes first, so that it starts no more pinned processes.
            _move(child.pid, {state.core}, cores)
            for process in processes.descendants(child.pid):
                _move(process.pid, {state.core}, cores)
            state.is_pinned = False
        if child in wanted and not state.is_pinned:
            state.core, state.is_pinned = wanted[child], True
            _move(child.pid, cores, {state.core})


def _cores_of(thread: int) -> set[int]:
    """Returns the cores that a thread may run on. Only Linux can say, and has a way to pin."""
    if sys.platform == "linux":
        with suppress(OSError):  # The thread has ended, or a sandbox forbids it.
            return os.sched_getaffinity(thread)
    return set()


def _move_thread(thread: int, old: set[int], new: set[int]) -> bool:
    """A thread with any other cores than ``old`` is left alone, since the project chose those."""
    if sys.platform == "linux" and _cores_of(thread) == old != new:
        with suppress(OSError):
            os.sched_setaffinity(thread, new)
            return True
    return False


def _move(pid: int, old: set[int], new: set[int]) -> None:
    """Moves all of a process's threads. A later pass finds those that began during an earlier."""
    threads = Path(f"/proc/{pid}/task")
    with suppress(OSError):  # The process has ended.
        for _ in range(_MAX_PASSES):
            if not sum(_move_thread(int(each.name), old, new) for each in threads.iterdir()):
                return


class _Unpinner(MetaPathFinder):
    """An import hook that finds no module, but unpins the thread that imports one.

    A library such as numpy counts the cores as it loads, and sizes its own threads for good.
    """

    def __init__(self, state: ExecutorState) -> None:
        self._state, self._supervisor = state, os.getppid()

    def unpin(self) -> None:
        if self._state.is_pinned:
            _move_thread(0, {self._state.core}, _cores_of(self._supervisor))

    def find_spec(self, *args: object, **kwargs: object) -> None:
        self.unpin()


def exempt_imports_and_forks(state: ExecutorState) -> None:
    """Each executor calls this once. A new library and an isolated step then see every core."""
    unpinner = _Unpinner(state)
    sys.meta_path.insert(0, unpinner)
    forks.on_fork(unpinner.unpin)
