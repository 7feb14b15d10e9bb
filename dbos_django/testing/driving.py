"""Running what is due, and moving the engine's clock."""

import math
import time
from datetime import datetime
from typing import ParamSpec, TypeVar

from .. import arguments, serialization
from ..arguments import Duration
from ..db import clock
from ..db.django_connection import DjangoConnection
from ..engine import definitions
from ..engine.definitions import declared_queues
from ..errors import InvalidArgument
from ..features import results
from ..features.blocking import requeue_blocked
from ..features.handles import Handle
from ..features.queues import queue_rows
from ..features.queues.claiming import Claimer
from ..features.schedules import declaring, schedule_rows
from ..features.workflows import Workflow
from ..inspection import rows
from ..status import Reason
from ..worker.due_work import sweep
from ..worker.scheduler import Ticker
from .host import InlineHost

P = ParamSpec("P")
R = TypeVar("R")

_MAX_RUNS = 50_000


class Driver:
    def __init__(self, host: InlineHost | None = None, *, ticking: bool = False) -> None:
        self.host = host or InlineHost()
        self.db = self.host.db
        self.runs = 0
        #: When something is next due, as of the last drain.
        self.next_due: int | None = None
        self._next_timer: int | None = None
        self._claimers: dict[str, Claimer] = {}
        self._ticker = Ticker(self.host) if ticking else None
        queue_rows.declare(self.db, declared_queues())
        while requeue_blocked(self.db, self.host.code, None):
            pass

    def drain(self) -> None:
        while self._turn():
            if self.runs > _MAX_RUNS:
                raise AssertionError(
                    f"Workflows have run {_MAX_RUNS:,} times and there is still more to do. Does "
                    "one loop for ever? Use advance() to let it run for a limited time."
                )

    def _turn(self) -> bool:
        survey, moved = sweep(self.db)
        self.host.flush()
        self._next_timer = _earliest([survey.next_timer, survey.next_deadline])
        dues = [self._next_timer]
        for backlog in survey.backlogs:
            claimer = self._claimers.setdefault(backlog.queue, Claimer(self.host.claimant))
            haul = claimer.claim(self.db, backlog, list(definitions.workflows), 1, 0)
            for claim in haul.claims:
                self.runs += 1
                self.host.run(claim)
            moved |= haul.more
            dues.append(haul.retry_at)
        # What is queued goes first, so that a tick finds the run of the last one finished.
        if self._ticker and not (moved or survey.wakeups):
            dues.append(due := self._ticker.survey(self.db).next_due)
            if due is not None and due <= survey.now:
                with self.db.transaction():
                    moved = self._ticker.fire(self.db, survey.now)
        self.next_due = _earliest(dues)
        return moved or survey.wakeups

    def advance(self, milliseconds: int) -> None:
        began, moment = time.monotonic(), clock.now(self.db) + milliseconds
        if self._ticker and (found := self._ticker.survey(self.db)).outdated:
            with self.db.transaction():
                self._ticker.settle(self.db, found.outdated, found.now)
        self.drain()
        while self.next_due is not None and self.next_due < moment:
            clock.move_to(self.db, self.next_due)
            self.drain()
        # The clock also runs while workflows do, so a timer that was set on the way is late by up
        # to that long. Without this, whether advance(60) ends a sleep(60) would depend on the load.
        latest = moment + math.ceil((time.monotonic() - began) * 1000) + 1
        clock.move_to(self.db, moment)
        self.drain()
        while self._next_timer is not None and self._next_timer <= latest:
            clock.move_to(self.db, self._next_timer)
            self.drain()

    def finish(self, handle: Handle[object]) -> None:
        """Skips time until the workflow has ended, and then runs what that has made due."""
        self.drain()
        while not handle.status().ended:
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
        self._pass_over_ticks()

    def _pass_over_ticks(self) -> None:
        """The skipped time was the workflow's alone, so no later drain catches up on it."""
        now = clock.now(self.db)
        for row in schedule_rows.rows().filter(next_tick_at__lte=now):
            schedule_rows.rows().filter(pk=row.pk).update(next_tick_at=row.ticks.next(now))


def _raise_blocking_bug() -> None:
    """No deploy will come to mend a workflow that a bug has blocked, so the test gets the error."""
    blocked = rows.all_workflows().live().filter(reason=Reason.BLOCKED, error_type__isnull=False)
    for id in blocked.order_by("position").values_list("pk", flat=True)[:1]:
        (standing,) = results.read_results(DjangoConnection(), [id])
        error = serialization.load_error(standing.error, standing.format)
        error.add_note(f"It has blocked the workflow {id!r}, and nothing was compensated.")
        raise error


def _earliest(moments: list[int | None]) -> int | None:
    return min((moment for moment in moments if moment is not None), default=None)


def check_workflow(workflow: object, helper: str) -> None:
    if not isinstance(workflow, Workflow):
        raise InvalidArgument(
            f"{helper}() takes a @workflow function and its arguments, not {workflow!r}. To test "
            "a step, call it. For a task or a started workflow, call drain() or advance()."
        )


def drain() -> int:
    """Runs workflows until none is due. Returns how many executions that took."""
    driver = Driver(ticking=True)
    driver.drain()
    return driver.runs


def advance(duration: Duration) -> None:
    """Moves the engine's clock, firing timers, retries and schedules in order on the way."""
    Driver(ticking=True).advance(arguments.milliseconds(duration, "duration"))


def now() -> datetime:
    """The engine's time, which ``advance`` and ``run`` move."""
    return arguments.from_epoch_ms(clock.now(DjangoConnection()))


def run(workflow: Workflow[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Starts a workflow and skips time until its result. Fails if it can never have one.

    No schedule fires in the time that it skips.
    """
    check_workflow(workflow, "run")
    handle = workflow.start(*args, **kwargs)
    Driver().finish(handle)
    return handle.result()
