"""What the supervisor knows about one of its executors."""

import time

from .. import processes
from ..conf import config
from .board import ExecutorState

#: An executor whose main thread has not run for this long is stalled: something holds its GIL.
_STALL_SECONDS = 1
#: A stalled executor with several workflows, or with none, is killed after this many leases.
_MAX_STALLED_LEASES = 10


class Child:
    """A child is an executor process, as the supervisor sees it from outside."""

    def __init__(self, pid: int, tag: str, state: ExecutorState) -> None:
        self.pid = pid
        #: The start of the owner token of each workflow that it claims.
        self.tag = tag
        self.state = state
        self.started_at = time.monotonic()
        self.memory = 0
        #: How many of its ``suspects`` the supervisor has acted on.
        self.suspects_seen = 0
        self.was_killed = False
        self._ticks = 0
        self._silent_seconds = self._blocked_seconds = 0.0

    def observe(self, elapsed: float) -> None:
        ticks = self.state.ticks
        self._silent_seconds = self._silent_seconds + elapsed if ticks == self._ticks else 0
        self._blocked_seconds = self._blocked_seconds + elapsed if self.state.is_blocked else 0
        self._ticks = ticks

    @property
    def is_stalled(self) -> bool:
        return self._silent_seconds > _STALL_SECONDS

    @property
    def silent_ms(self) -> int:
        return round(self._silent_seconds * 1000)

    @property
    def is_serving(self) -> bool:
        """Whether it can be counted on for new work, now or soon."""
        is_out = max(self._silent_seconds, self._blocked_seconds) > config().lease_seconds
        return not (self.state.is_solo or self.state.must_retire or is_out)

    @property
    def is_saturated(self) -> bool:
        return self.state.is_saturated or self.state.is_blocked or self.is_stalled

    def reason_to_kill(self) -> str | None:
        """A stalled executor cannot enforce timeouts or release workflows, so it may have to die.

        Its workflows then count a crash, and after two the culprit runs in a process by itself.
        """
        if not self.is_stalled or self.was_killed:
            return None
        lease, is_alone = config().lease_seconds, self.state.running <= 1
        is_overdue = time.monotonic() > self.state.next_timeout + _STALL_SECONDS
        if is_overdue and (is_alone or self._silent_seconds > lease):
            return "has kept the GIL past the timeout of a step"
        if self.state.abandoned and (not self.state.running or self._silent_seconds > lease):
            return "has stalled with a step that is past its timeout"
        # A workflow that has the process to itself may keep the GIL for as long as it likes.
        if self.state.running != 1 and self._silent_seconds > _MAX_STALLED_LEASES * lease:
            return f"has been stalled for {self._silent_seconds:.0f} s"
        return None

    def kill(self) -> None:
        self.was_killed = True
        processes.kill_tree(self.pid)
