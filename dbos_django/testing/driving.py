"""The test helpers that run due workflows and move the engine's clock."""

import math
import time
from datetime import datetime
from typing import Any, ParamSpec, TypeVar, overload

from .. import arguments, serialization
from ..arguments import Duration
from ..db import clock
from ..db.django_connection import DjangoConnection
from ..engine import definitions
from ..engine.definitions import declared_queues
from ..engine.durable_call import Work
from ..errors import InvalidArgument
from ..features import chores, deadlocks, results
from ..features.blocking import requeue_blocked
from ..features.handles import Handle
from ..features.jobs import Startable, as_workflow
from ..features.maps import pacing
from ..features.queues import queue_rows
from ..features.queues.claiming import Claimer
from ..features.remote import polling
from ..features.remote.addresses import System
from ..features.remote.sessions import is_in_transaction
from ..features.remote.tables import stand_ins
from ..features.schedules import declaring, schedule_rows
from ..features.workflows import Workflow
from ..inspection import rows
from ..status import EXCLUSIVE_QUEUE, Reason
from ..worker.due_work import move_due_work
from ..worker.scheduler import Ticker
from .host import InlineHost

P = ParamSpec("P")
R = TypeVar("R")

_MAX_RUNS = 50_000
_REMOTE_SECONDS = 10


@overload
def run(step: Startable[P, Work[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
@overload
def run(workflow: Workflow[P, R] | Startable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
def run(workflow: object, /, *args: Any, **kwargs: Any) -> Any:
    """Starts a workflow or a step, skips time until it has ended, and returns its result.

    It fails if the workflow can never end. Schedules do not fire in the skipped time.
    """
    handle = check_workflow(workflow, "run").start(*args, **kwargs)
    Driver().finish(handle)
    return handle.result()


def drain(*, raise_bugs: bool = True) -> int:
    """Runs workflows until none is due. Returns how many runs that took.

    If a workflow's body had a programming error, it then raises that, unless told not to.
    """
    driver = Driver(ticking=True)
    driver.drain()
    if raise_bugs:
        driver.raise_first_bug()
    return driver.runs


def advance(duration: Duration, *, raise_bugs: bool = True) -> None:
    """Moves the engine's clock, firing timers, retries and schedules in order on the way.

    It treats programming errors as ``drain`` does.
    """
    driver = Driver(ticking=True)
    driver.advance(arguments.milliseconds(duration, "duration"))
    if raise_bugs:
        driver.raise_first_bug()


def now() -> datetime:
    """Returns the engine's time, which ``advance`` and ``run`` move."""
    return arguments.from_epoch_ms(clock.now(DjangoConnection()))


def check_workflow(workflow: object, helper: str) -> Workflow[..., Any]:
    if (found := as_workflow(workflow)) is None:
        raise InvalidArgument(
            f"{helper}() takes a @workflow or @step function and its arguments, not {workflow!r}. "
            "For a task or a started workflow, call drain() or advance()."
        )
    return found


class Driver:
    """A driver does a worker's job in the test's thread, one workflow at a time.

    It fires timers, claims workflows and runs them. With ``ticking`` it also fires schedules.
    """

    def __init__(self, host: InlineHost | None = None, *, ticking: bool = False) -> None:
        self.host = host or InlineHost()
        self.db = self.host.db
        self.runs = 0
        #: When something is next due, as of the last drain.
        self.next_due: int | None = None
        self._next_timer: int | None = None
        #: The DBOS applications that workflows wait for, and the errors in asking them.
        self._remote_systems: set[System] = set()
        self._given_up_on: set[System] = set()
        self._remote_errors: list[Exception] = []
        self._claimers: dict[str, Claimer] = {}
        self._ticker = Ticker(self.host) if ticking else None
        queue_rows.declare(self.db, declared_queues())
        pacing.nudge_idle(self.db)
        chores.do_all(self.db)
        while requeue_blocked(self.db, self.host.code, None):
            pass

    def drain(self) -> None:
        """Runs workflows until nothing is due."""
        while self._turn():
            if self.runs > _MAX_RUNS:
                raise AssertionError(
                    f"Workflows have run {_MAX_RUNS:,} times and there is still more to do. Does "
                    "one loop for ever? Use advance() to let it run for a limited time."
                )

    def raise_first_bug(self) -> None:
        for id, bug in self.host.bugs[:1]:
            note = f"It has stopped the workflow {id!r}. To carry on, pass raise_bugs=False."
            bug.error.add_note(note)
            raise bug.error

    def _turn(self) -> bool:
        """Does one round of whatever is due. Returns whether there may be more."""
        snapshot, moved = move_due_work(self.db)
        self.host.flush()
        self._next_timer = _earliest([snapshot.next_timer, snapshot.next_deadline])
        dues = [self._next_timer]
        for backlog in snapshot.backlogs:
            claimer = self._claimers.setdefault(backlog.queue, Claimer(self.host.claimant))
            claimed = claimer.claim(self.db, backlog, list(definitions.workflows), 1, 0)
            for claim in claimed.claims:
                self.runs += 1
                self.host.run(claim)
            moved |= claimed.more
            dues.append(claimed.retry_at)
        if not moved and any(backlog.queue == EXCLUSIVE_QUEUE for backlog in snapshot.backlogs):
            moved = deadlocks.break_circles(self.db)
        # Queued work goes first, so that the previous tick's workflow has ended by the next tick.
        if self._ticker and not (moved or snapshot.wakeups):
            dues.append(due := self._ticker.snapshot(self.db).next_due)
            if due is not None and due <= snapshot.now:
                with self.db.transaction():
                    moved = self._ticker.fire(self.db, snapshot.now)
        if not (moved or snapshot.wakeups):
            self._remote_errors.clear()
            self._remote_systems, finished = polling.poll(self.db, self._remote_errors.append)
            moved = finished > 0
        self.next_due = _earliest(dues)
        return moved or snapshot.wakeups

    def advance(self, milliseconds: int) -> None:
        """Moves the clock forward, stopping to drain at each time when something is due."""
        # On Windows, time.monotonic() may move in steps of 16 ms, which is too coarse for this.
        began, moment = time.perf_counter(), clock.now(self.db) + milliseconds
        if self._ticker and (found := self._ticker.snapshot(self.db)).outdated:
            with self.db.transaction():
                self._ticker.update_declared(self.db, found.outdated, found.now)
        self.drain()
        while self.next_due is not None and self.next_due < moment:
            clock.move_to(self.db, self.next_due)
            self.drain()
        # The clock also runs while workflows do, so a timer that was set on the way is late by up
        # to that long. Without this, whether advance(60) ends a sleep(60) would depend on the load.
        latest = moment + math.ceil((time.perf_counter() - began) * 1000) + 1
        clock.move_to(self.db, moment)
        self.drain()
        while self._next_timer is not None and self._next_timer <= latest:
            clock.move_to(self.db, self._next_timer)
            self.drain()

    def finish(self, handle: Handle[object]) -> None:
        """Moves the clock until the workflow has ended, and runs whatever is due by then."""
        self.drain()
        while not handle.status().ended:
            if self._wait_for_applications():
                continue
            if self.next_due is None:
                _raise_blocking_bug()
                live = rows.all_workflows().live().order_by("position").values_list("pk", flat=True)
                waits = [
                    f"{id}: {Handle(id).why()}" for id in dict.fromkeys([handle.id, *live[:10]])
                ]
                if declaring.declared or schedule_rows.rows().exists():
                    waits.append("Schedules do not fire here. If it needs one, use advance().")
                raise AssertionError("The workflow can never finish.\n" + "\n".join(waits))
            clock.move_to(self.db, self.next_due)
            self.drain()
        self._drop_skipped_ticks()

    def _wait_for_applications(self) -> bool:
        """Gives real DBOS applications, whose time cannot be skipped, a while to end a wait.

        Returns whether a workflow has run meanwhile.
        """
        runs, give_up_at = self.runs, time.monotonic() + _REMOTE_SECONDS
        while self._remote_systems - self._given_up_on - stand_ins.keys() and self.runs == runs:
            if self._remote_errors:
                raise self._remote_errors[-1]
            # An application cannot see what was started in the test's open transaction.
            if time.monotonic() > give_up_at or all(map(is_in_transaction, self._remote_systems)):
                self._given_up_on |= self._remote_systems
            time.sleep(0.02)
            self.drain()
        return self.runs > runs

    def _drop_skipped_ticks(self) -> None:
        """Drops the schedule ticks in the skipped time, so that no later drain fires them."""
        now = clock.now(self.db)
        for row in schedule_rows.rows().filter(next_tick_at__lte=now):
            schedule_rows.rows().filter(pk=row.pk).update(next_tick_at=row.ticks.next(now))


def _raise_blocking_bug() -> None:
    """Raises the error of a workflow that a bug has blocked, since no deploy will fix it here."""
    blocked = rows.all_workflows().live().filter(reason=Reason.BLOCKED, error_type__isnull=False)
    for id in blocked.order_by("position").values_list("pk", flat=True)[:1]:
        (result,) = results.read_results(DjangoConnection(), [id])
        error = serialization.load_error(result.error, result.format)
        error.add_note(f"It has blocked the workflow {id!r}, and nothing was compensated.")
        raise error


def _earliest(moments: list[int | None]) -> int | None:
    return min((moment for moment in moments if moment is not None), default=None)
