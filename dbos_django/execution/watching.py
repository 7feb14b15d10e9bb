"""Waiting for something in the database, from a body, a step or anywhere else."""

import math
import time
from abc import ABC, abstractmethod

from .. import arguments
from ..errors import StepTimeout, UsageError, WaitTimeout
from ..store.db import Db
from ..store.outcomes import Outcome, Outcomes
from ..store.parking import UnfinishedWait
from ..store.session import engine_connection, in_transaction
from . import waits
from .call import Call
from .hub import hub
from .latches import Latch
from .lookout import POLL_SECONDS_UNAIDED, lookout
from .results import Need
from .run_transactions import commit_unrecorded, commit_with_checkpoints

#: For each workflow that is still awaited: a few times what it adds to a probe.
_PACE_SECONDS = 0.00004


class Watch(ABC):
    """One kind of wait."""

    #: The name of its step.
    name: str
    #: The workflows whose changes could end it.
    ids: list[str]
    #: In a body, when it first began, on the database's clock.
    began = 0
    #: An earlier probe found nothing yet.
    has_waited = False
    #: For a wait that something in this process can end too, by setting it.
    latch: Latch | None = None

    def is_answered(self, recorded: Outcomes) -> bool:
        """Whether what earlier runs recorded leaves nothing to wait for."""
        return bool(recorded)

    @abstractmethod
    def probe(self, db: Db) -> Outcomes:
        """What the wait ends with, or nothing. In a body it commits with those checkpoints."""

    @abstractmethod
    def need(self) -> Need:
        """What it still waits for, after a probe that found nothing."""

    def timed_out(self) -> Outcomes:
        error = WaitTimeout(f"The time ran out while waiting for {self.need().cause}.")
        return {0: Outcome.raising(error)}


async def watch(call: Call, watched: Watch, timeout: arguments.When | None) -> Outcomes:
    span, moment = arguments.span_or_moment(
        0 if arguments.is_negative(timeout) else timeout, "timeout"
    )
    latch = watched.latch or call.latch()
    # Watching begins before the first probe, so that no change falls between the two.
    with hub.watch(watched.ids, latch):
        if call.run is not None:
            return await _in_body(call, watched, latch, span, moment)
        if moment is not None:
            span = moment - round(time.time() * 1000)
        if call.scope is not None:
            call.scope.on_abort(latch.set)
        try:
            return await _in_memory(call, watched, latch, math.inf if span is None else span / 1000)
        finally:
            if call.scope is not None:
                call.scope.forget(latch.set)


async def _in_body(
    call: Call, watched: Watch, latch: Latch, span: int | None, due: int | None
) -> Outcomes:
    run, name = call.body, watched.name
    watched.began = run.now()
    if span is not None:
        due = watched.began + span
    earlier = run.history.unfinished.get(call.id)
    if earlier is not None and earlier.name == name:
        watched.began, watched.has_waited, due = earlier.started, True, earlier.due
    unfinished: UnfinishedWait = {
        "step": call.id,
        "name": name,
        "started": watched.began,
        "due": due,
    }

    def probe(db: Db) -> Outcomes:
        overdue = due is not None and run.now() >= due
        return watched.probe(db) or (watched.timed_out() if overdue else {})

    lingers_until = waits.linger_until(run)
    while True:
        if found := await commit_with_checkpoints(call, name, probe, watched.began):
            return found
        watched.has_waited = True
        need = watched.need()
        await _pace(call, need, lingers_until)
        need.unfinished = unfinished
        if due is not None:
            need.wake_at = min(due, need.wake_at or due)
        await waits.pause(call, need, latch, lingers_until)


async def _in_memory(call: Call, watched: Watch, latch: Latch, seconds: float) -> Outcomes:
    """Outside a body there is nothing to park, so the caller's thread or task waits."""
    began = time.monotonic()
    due = began + seconds
    scope = call.scope

    def probe(db: Db) -> Outcomes:
        overdue = time.monotonic() >= due
        if found := watched.probe(db) or (watched.timed_out() if overdue else {}):
            return found
        if in_transaction(engine_connection()):
            raise UsageError(
                f"Waiting for {watched.need().cause} inside an open transaction would hold its "
                "locks, and workers cannot see what it has not committed. Wait after the commit "
                "(under ATOMIC_REQUESTS, in a view marked non_atomic_requests), or pass timeout=0. "
                "In a TestCase, call dbos_django.testing.drain() first."
            )
        return {}

    while True:
        if found := await commit_unrecorded(
            call, probe, writes=False, single=True, repeatable=True
        ):
            return found
        watched.has_waited = True
        hub.listen()
        need = watched.need()
        await _pace(call, need, due)
        now = time.monotonic()
        # Most waits are short, so with no notifications a young one polls faster, on its own.
        own_poll = 0.002 + (now - began) / 4
        if hub.listening or own_poll >= POLL_SECONDS_UNAIDED:
            await lookout.wait(call, latch, need.waits, due)
        else:
            await latch.wait(min(own_poll, due - now))
        if scope is not None and scope.is_aborted:
            if scope.run.lost:
                raise scope.run.lose()
            raise StepTimeout(f"The step {scope.name} was stopped while it waited.")


async def _pace(call: Call, need: Need, due: float) -> None:
    """A probe of thousands of workflows is not repeated for each one that ends."""
    if len(need.waits) > 20:
        await call.latch().wait(min(len(need.waits) * _PACE_SECONDS, due - time.monotonic(), 0.5))
