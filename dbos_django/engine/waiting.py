"""Waits for something in the database, on behalf of a body, a step or code outside a workflow.

Each kind of wait is a subclass of ``Wait``. ``watch`` checks it repeatedly. Between checks, a body
may be suspended (see ``suspending``), and any other caller sleeps.
"""

import math
import time
from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Protocol

from .. import arguments
from ..db.django_connection import engine_connection, in_transaction
from ..db.notifications import notifier
from ..db.statements import Database
from ..db.wake_events import WakeEvent
from ..errors import StepTimeout, UsageError, WaitTimeout
from . import suspending
from .durable_call import DurableCall
from .outcomes import Outcome, Outcomes
from .releases import UnfinishedWait, WaitTarget
from .run_results import WaitCondition
from .run_transactions import commit_unrecorded, commit_with_checkpoints
from .shared_poller import POLL_SECONDS_WITHOUT_LISTENER, poller

#: The pause between probes, for each workflow that is still awaited. It is a few times what one
#: workflow adds to the cost of a probe.
_THROTTLE_SECONDS = 0.00004


class OutsideSource(Protocol):
    """Something beyond the engine's tables that a wait depends on, such as another database."""

    #: True if the latest look has failed.
    is_down: bool

    async def refresh(self) -> None:
        """Looks there. It runs before each probe, while no transaction of the engine's is open."""

    async def pause(self, wake_event: WakeEvent, waits: list[WaitTarget], until: float) -> None:
        """Outside a body: returns when the wait may be over, or at ``until`` (monotonic)."""


class Wait(ABC):
    """The base class for a kind of wait, such as for a message or for a workflow's result.

    To add a kind, follow the checklist "Adding a kind of wait" in CONTRIBUTING.md.
    """

    #: The name under which its checkpoint is saved.
    name: str
    #: The ids of the workflows whose changes could end the wait.
    ids: list[str]
    #: In a body, the time at which the wait first began, on the database's clock.
    began = 0
    #: True once a probe has found nothing.
    has_waited = False
    #: True if a probe may take a message, so that nobody else can have it.
    takes_message = False
    #: An event to use, if other code in this process can also end the wait by setting it.
    wake_event: WakeEvent | None = None
    outside: OutsideSource | None = None

    @property
    def may_time_out(self) -> bool:
        """It may not while it cannot look, since what it waits for may have happened in time."""
        return self.outside is None or not self.outside.is_down

    def is_answered(self, recorded: Outcomes) -> bool:
        """Returns whether the checkpoints from earlier runs leave nothing to wait for."""
        return bool(recorded)

    @abstractmethod
    def probe(self, db: Database) -> Outcomes:
        """Checks the database once. Returns the wait's outcomes, or an empty dict to keep waiting.

        Outcomes are keyed by their offset from the call's first step id, so a wait with one result
        returns ``{0: outcome}``. In a body, whatever it writes commits together with their
        checkpoints. It must query through ``db``, not the ORM, whose connection may be another.
        """

    async def probe_in_memory(self) -> Outcomes | None:
        """In a body, it may stand in for a ``probe``, and must then save the checkpoints itself."""
        return None

    @abstractmethod
    def condition(self) -> WaitCondition:
        """Returns what is still being waited for, after a probe has found nothing.

        Each target must be a workflow's id. Any other target counts as a deleted workflow, so the
        waiter would be woken at once, again and again.
        """

    def timed_out(self) -> Outcomes:
        """Returns the outcomes to use when the timeout has passed."""
        return {0: Outcome.raising(timeout_error(self.condition().cause))}


def timeout_error(cause: object) -> WaitTimeout:
    return WaitTimeout(f"The time ran out while waiting for {cause}.")


def next_try(since: int, now: int) -> int:
    """Returns when to look at an outside source again. The longer it is down, the later that is."""
    return now + min(max((now - since) // 4, 500), 60_000)


def seconds_of(timeout: arguments.When | None) -> float:
    """Returns how long a wait outside a body may take, from now."""
    span, moment = arguments.wait_span_or_moment(timeout, "timeout")
    if moment is not None:
        return moment / 1000 - time.time()
    return math.inf if span is None else span / 1000


async def watch(call: DurableCall, watched: Wait, timeout: arguments.When | None) -> Outcomes:
    """Probes until the wait ends or times out, and returns its outcomes."""
    wake_event = watched.wake_event or call.wake_event()
    # Subscribe before the first probe, so that a change just after the probe is not missed.
    with notifier.watch(watched.ids, wake_event):
        if call.run is not None:
            span, due = arguments.wait_span_or_moment(timeout, "timeout")
            return await _in_body(call, watched, wake_event, span, due)
        if call.scope is not None:
            call.scope.on_abort(wake_event.set)
        try:
            return await _in_memory(call, watched, wake_event, seconds_of(timeout))
        finally:
            if call.scope is not None:
                call.scope.forget(wake_event.set)


async def _in_body(
    call: DurableCall, watched: Wait, wake_event: WakeEvent, span: int | None, due: int | None
) -> Outcomes:
    """Waits in a body. The timeout counts from the first run that reached this wait."""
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
        overdue = due is not None and run.now() >= due and watched.may_time_out
        return watched.probe(db) or (watched.timed_out() if overdue else {})

    lingers_until = suspending.linger_until(run)
    pending = call.pending
    scheduler = run.scheduler if watched.takes_message else None
    while True:
        if watched.outside is not None:
            await watched.outside.refresh()
        if pending is not None and scheduler is not None:
            await scheduler.hold(pending)
            suspending.raise_if_unwanted(call)
        if (found := await watched.probe_in_memory()) is None:
            found = await commit_with_checkpoints(call, name, probe, watched.began)
        if found:
            return found
        if pending is not None and scheduler is not None:
            scheduler.release(pending)
        watched.has_waited = True
        condition = watched.condition()
        await _throttle(call, condition, lingers_until)
        condition.unfinished = unfinished
        if due is not None:
            at = due if watched.may_time_out else max(due, next_try(due, run.now()))
            condition.wake_at = min(at, condition.wake_at or at)
        await suspending.pause(call, condition, wake_event, lingers_until)


async def _in_memory(
    call: DurableCall, watched: Wait, wake_event: WakeEvent, seconds: float
) -> Outcomes:
    """Waits outside a body, where nothing can be suspended, on the caller's thread or task."""
    began = time.monotonic()
    due = began + seconds
    scope = call.scope

    def probe(db: Database) -> Outcomes:
        overdue = time.monotonic() >= due and watched.may_time_out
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
        if watched.outside is not None:
            await watched.outside.refresh()
        if found := await commit_unrecorded(
            call, probe, writes=False, single=True, repeatable=True
        ):
            return found
        watched.has_waited = True
        if watched.outside is None:
            notifier.listen()
        condition = watched.condition()
        await _throttle(call, condition, due)
        now = time.monotonic()
        # Most waits are short. So without notifications, a wait starts by polling often on its own,
        # and slows down until the shared poller is as fast.
        own_poll = 0.002 + (now - began) / 4
        with nullcontext() if scope is None or call.is_async else scope.run.host.step_waits():
            if watched.outside is not None:
                await watched.outside.pause(wake_event, condition.waits, due)
            elif notifier.listening or own_poll >= POLL_SECONDS_WITHOUT_LISTENER:
                await poller.wait(call, wake_event, condition.waits, due)
            else:
                await wake_event.wait(min(own_poll, due - now))
        if scope is not None and scope.is_aborted:
            if scope.run.lost:
                raise scope.run.lose()
            raise StepTimeout(f"The step {scope.name} was stopped while it waited.")


async def _throttle(call: DurableCall, condition: WaitCondition, due: float) -> None:
    """Pauses a wait for many workflows, so that it does not probe them all each time one ends."""
    if len(condition.waits) > 20:
        await call.wake_event().wait(
            min(len(condition.waits) * _THROTTLE_SECONDS, due - time.monotonic(), 0.5)
        )
