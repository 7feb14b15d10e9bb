"""Running what is due, and moving the engine's clock."""

from collections.abc import Callable
from datetime import datetime
from typing import ParamSpec, TypeVar

from .. import arguments
from ..arguments import Duration
from ..calls.handles import Handle
from ..calls.limits import declared
from ..calls.workflows import Workflow
from ..execution import registry
from ..store import clock, listing, queues
from ..worker.claiming import Claimer
from ..worker.sweeping import sweep
from .host import InlineHost

P = ParamSpec("P")
R = TypeVar("R")

_MAX_RUNS = 50_000


class Driver:
    def __init__(self, host: InlineHost | None = None) -> None:
        self.host = host or InlineHost()
        self.db = self.host.db
        self.runs = 0
        #: When something is next due, as of the last drain.
        self.next_due: int | None = None
        self._claimers: dict[str, Claimer] = {}
        queues.declare(self.db, declared())

    def drain(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._turn() and not until():
            if self.runs > _MAX_RUNS:
                raise AssertionError(
                    f"Workflows have run {_MAX_RUNS:,} times and there is still more to do. Does "
                    "one loop for ever? Use advance() to let it run for a limited time."
                )

    def _turn(self) -> bool:
        survey, moved = sweep(self.db)
        self.host.flush()
        dues = [survey.next_timer, survey.next_deadline]
        for backlog in survey.backlogs:
            claimer = self._claimers.setdefault(backlog.queue, Claimer(self.host.id))
            haul = claimer.claim(self.db, backlog, list(registry.workflows), 1, 0)
            for claim in haul.claims:
                self.runs += 1
                self.host.run(claim)
            moved |= haul.more
            dues.append(haul.retry_at)
        self.next_due = min((due for due in dues if due is not None), default=None)
        return moved or survey.wakeups

    def advance_to(self, moment: int) -> None:
        self.drain()
        while self.next_due is not None and self.next_due < moment:
            clock.move_to(self.db, self.next_due)
            self.drain()
        clock.move_to(self.db, moment)
        self.drain()

    def finish(self, handle: Handle[object]) -> None:
        """Skips time until the workflow has ended, and then runs what that has made due."""
        self.drain()
        while not handle.status().ended:
            if self.next_due is None:
                live = listing.workflows().live().order_by("position").values_list("pk", flat=True)
                waits = [
                    f"{id}: {Handle(id).why()}" for id in dict.fromkeys([handle.id, *live[:10]])
                ]
                raise AssertionError("The workflow can never finish.\n" + "\n".join(waits))
            clock.move_to(self.db, self.next_due)
            self.drain()


def drain() -> int:
    """Runs workflows until none is due. Returns how many executions that took."""
    driver = Driver()
    driver.drain()
    return driver.runs


def advance(duration: Duration) -> None:
    """Moves the engine's clock, firing timers, retries and schedules in order on the way."""
    driver = Driver()
    driver.advance_to(clock.now(driver.db) + arguments.milliseconds(duration, "duration"))


def now() -> datetime:
    """The engine's time, which ``advance`` and ``run`` move."""
    return arguments.from_epoch_ms(clock.now(InlineHost().db))


def run(workflow: Workflow[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Starts a workflow and skips time until its result. Fails if it can never have one."""
    handle = workflow.start(*args, **kwargs)
    Driver().finish(handle)
    return handle.result()
