"""Waiting for something in the database, from a body, a step or anywhere else."""

import math
import time
from abc import ABC, abstractmethod

from .. import arguments
from ..db.django_connection import engine_connection, in_transaction
from ..db.notifications import notifier
from ..db.statements import Database
from ..db.wake_events import WakeEvent
from ..errors import StepTimeout, UsageError, WaitTimeout
from . import suspending
from .durable_call import DurableCall
from .outcomes import Outcome, Outcomes
from .releases import UnfinishedWait
from .run_results import WaitCondition
from .run_transactions import commit_unrecorded, commit_with_checkpoints
from .shared_poller import POLL_SECONDS_UNAIDED, poller

#: For each workflow that is still awaited: a few times what it adds to a probe.
_PACE_SECONDS = 0.00004


class Wait(ABC):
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
    wake_event: WakeEvent | None = None

    def is_answered(self, recorded: Outcomes) -> bool:
        """Whether what earlier runs recorded leaves nothing to wait for."""
        return bool(recorded)

    @abstractmethod
    def probe(self, db: Database) -> Outcomes:
        """What the wait ends with, or nothing. In a body it commits with those checkpoints."""

    @abstractmethod
    def condition(self) -> WaitCondition:
        """What it still waits for, after a probe that found nothing."""

    def timed_out(self) -> Outcomes:
        error = WaitTimeout(f"The time ran out while waiting for {self.condition().cause}.")
        return {0: Outcome.raising(error)}


async def watch(call: DurableCall, watched: Wait, timeout: arguments.When | None) -> Outcomes:
    span, moment = arguments.span_or_moment(
        0 if arguments.is_negative(timeout) else timeout, "timeout"
    )
    wake_event = watched.wake_event or call.wake_event()
    # Watching begins before the first probe, so that no change falls between the two.
    with notifier.watch(watched.ids, wake_event):
        if call.run is not None:
            return await _in_body(call, watched, wake_event, span, moment)
        if moment is not None:
            span = moment - round(time.time() * 1000)
        if call.scope is not None:
            call.scope.on_abort(wake_event.set)
        try:
            return await _in_memory(
                call, watched, wake_event, math.inf if span is None else span / 1000
            )
        finally:
            if call.scope is not None:
                call.scope.forget(wake_event.set)


async def _in_body(
    call: DurableCall, watched: Wait, wake_event: WakeEvent, span: int | None, due: int | None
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

    def probe(db: Database) -> Outcomes:
        overdue = due is not None and run.now() >= due
        return watched.probe(db) or (watched.timed_out() if overdue else {})

    lingers_until = suspending.linger_until(run)
    while True:
        if found := await commit_with_checkpoints(call, name, probe, watched.began):
            return found
        watched.has_waited = True
        need = watched.condition()
        await _pace(call, need, lingers_until)
        need.unfinished = unfinished
        if due is not None:
            need.wake_at = min(due, need.wake_at or due)
        await suspending.pause(call, need, wake_event, lingers_until)


async def _in_memory(
    call: DurableCall, watched: Wait, wake_event: WakeEvent, seconds: float
) -> Outcomes:
    """Outside a body there is nothing to park, so the caller's thread or task waits."""
    began = time.monotonic()
    due = began + seconds
    scope = call.scope

    def probe(db: Database) -> Outcomes:
        overdue = time.monotonic() >= due
        if found := watched.probe(db) or (watched.timed_out() if overdue else {}):
            return found
        if in_transaction(engine_connection()):
            raise UsageError(
                f"Waiting for {watched.condition().cause} inside an open transaction would hold "
                "its locks, and workers cannot see what it has not committed. Wait after the "
                "commit (under ATOMIC_REQUESTS, in a view marked non_atomic_requests), or pass "
                "timeout=0. In a TestCase, call dbos_django.testing.drain() first."
            )
        return {}

    while True:
        if found := await commit_unrecorded(
            call, probe, writes=False, single=True, repeatable=True
        ):
            return found
        watched.has_waited = True
        notifier.listen()
        need = watched.condition()
        await _pace(call, need, due)
        now = time.monotonic()
        # Most waits are short, so with no notifications a young one polls faster, on its own.
        own_poll = 0.002 + (now - began) / 4
        if notifier.listening or own_poll >= POLL_SECONDS_UNAIDED:
            await poller.wait(call, wake_event, need.waits, due)
        else:
            await wake_event.wait(min(own_poll, due - now))
        if scope is not None and scope.is_aborted:
            if scope.run.lost:
                raise scope.run.lose()
            raise StepTimeout(f"The step {scope.name} was stopped while it waited.")


async def _pace(call: DurableCall, need: WaitCondition, due: float) -> None:
    """A probe of thousands of workflows is not repeated for each one that ends."""
    if len(need.waits) > 20:
        await call.wake_event().wait(
            min(len(need.waits) * _PACE_SECONDS, due - time.monotonic(), 0.5)
        )
