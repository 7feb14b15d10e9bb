"""Limits how many runs with large arguments or large histories an executor has going at once."""

import time
from collections import Counter

from ..engine.run import WorkflowRun
from . import machine

#: This counts stored bytes. Decoding them takes a few times as much memory, for a moment.
BUDGET_BYTES = 48 * 2**20
#: A replay holds one piece of its history at a time, so a longer history counts as no more.
_MAX_HISTORY_BYTES = 16 * 2**20
#: The runs that fill the budget may be slow, or be waiting for those that it holds back. So after
#: this long one more may start, while they all come to a small share of the free memory.
PATIENCE_SECONDS = 5
_FREE_MEMORY_SHARE = 8
#: Nothing more is claimed from a queue while this many of its runs wait.
_MAX_WAITING = 32


class ByteBudget:
    """A waiting line for large runs, in the order they were claimed. Only the poller uses it.

    Arguments count until their run ends, and a history until it has been replayed. A run that waits
    has no thread, and has read nothing.
    """

    def __init__(self) -> None:
        self._waiting: dict[WorkflowRun, None] = {}
        self._waiting_on: Counter[str] = Counter()
        #: The runs that count, each with the size of its history.
        self._started: dict[WorkflowRun, int] = {}
        self._moved_at = 0.0

    @staticmethod
    def applies_to(run: WorkflowRun) -> bool:
        return bool(run.claim.left_out_bytes or run.history.left_out_bytes)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def is_crowded_by(self, queue: str) -> bool:
        return self._waiting_on[queue] >= _MAX_WAITING

    def add(self, run: WorkflowRun) -> None:
        if not self._waiting:
            self._moved_at = time.monotonic()
        self._waiting[run] = None
        self._waiting_on[run.claim.queue] += 1

    def take_ended(self, *, is_stopping: bool) -> list[WorkflowRun]:
        """Returns the waiting runs that will never start."""
        return [self._take(run) for run in list(self._waiting) if is_stopping or run.lost]

    def take_ready(self) -> list[WorkflowRun]:
        """Returns the waiting runs that may start now."""
        self._started = {run: n for run, n in self._started.items() if not run.is_saving_result}
        if not self._waiting:
            return []
        used = sum(
            run.claim.left_out_bytes + (n if run.history.left_out_bytes or run.replaying else 0)
            for run, n in self._started.items()
        )
        ready = []
        for run in list(self._waiting):
            history = min(run.history.left_out_bytes, _MAX_HISTORY_BYTES)
            needed = used + run.claim.left_out_bytes + history
            if used and needed > BUDGET_BYTES and not self._may_overdraw(needed):
                break
            used, self._started[run], self._moved_at = needed, history, time.monotonic()
            ready.append(self._take(run))
        return ready

    def _may_overdraw(self, needed: int) -> bool:
        is_overdue = time.monotonic() > self._moved_at + PATIENCE_SECONDS
        return is_overdue and needed * _FREE_MEMORY_SHARE < machine.free_memory()

    def _take(self, run: WorkflowRun) -> WorkflowRun:
        del self._waiting[run]
        self._waiting_on[run.claim.queue] -= 1
        return run
