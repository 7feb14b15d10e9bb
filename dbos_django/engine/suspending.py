"""Decides when a waiting body is suspended.

A wait first lingers, which means that it stays in memory for a moment in case it ends quickly.
After that the workflow is suspended: its run ends, and it is replayed when it is woken.
"""

import asyncio
import math
import time

from .. import causes
from ..db.wake_events import WakeEvent
from .durable_call import DurableCall
from .pending_calls import PendingCall
from .run import WorkflowRun
from .run_results import Interrupt, Suspended, WaitCondition

_LINGER_SECONDS = 0.05
_MAX_LINGER_SECONDS = 0.5
#: How often a wait checks again when it cannot be suspended, because a step of the same workflow is
#: still running.
_POLL_SECONDS = 0.5
#: Many waits check less often. Otherwise some would always be checking, and the workflow could
#: never be suspended.
_MAX_POLLS_PER_SECOND = 100
_LONGEST_PAUSE_SECONDS = 3600


def linger_until(run: WorkflowRun) -> float:
    """Returns when to stop lingering. It is later if a long history makes a replay expensive."""
    return time.monotonic() + min(_LINGER_SECONDS + run.next_id / 2000, _MAX_LINGER_SECONDS)


async def pause(
    call: DurableCall, condition: WaitCondition, wake_event: WakeEvent, lingers_until: float
) -> None:
    """Returns when the caller should check its wait again, or else suspends the workflow.

    In the second case it raises ``Interrupt``.
    """
    run, pending = call.body, call.pending
    raise_if_unwanted(call)
    run.waiting[call.id] = condition, wake_event
    try:
        if pending is not None and (scheduler := run.scheduler) is not None:
            # The body may have other things to do, so its scheduler decides when to suspend it.
            _join_batch(condition, pending)
            pending.wake_event, pending.paused_at = wake_event, call.id
            scheduler.paused(pending, lingers_until)
            poll_seconds = max(_POLL_SECONDS, scheduler.active_calls / _MAX_POLLS_PER_SECOND)
            seconds = poll_seconds if condition.waits else _LONGEST_PAUSE_SECONDS
            await _wait_for_change(call, condition, wake_event, seconds)
            return
        try:
            linger = seconds_to_linger(run, [condition], lingers_until)
            if linger is not None and await _wait_for_change(call, condition, wake_event, linger):
                return
        finally:
            run.host.done_lingering(run.claim)
        if _seconds_left(run, condition) > 0:
            raise run.halt(Suspended([condition]))
    finally:
        run.waiting.pop(call.id, None)


def seconds_to_linger(
    run: WorkflowRun, conditions: list[WaitCondition], lingers_until: float
) -> float | None:
    """Returns how much longer waits may stay in memory, or None if it is time to suspend."""
    linger = lingers_until - time.monotonic()
    left = min((_seconds_left(run, condition) for condition in conditions), default=math.inf)
    if left <= 0 and not run.host.dry:
        return 0
    only_time_helps = left > linger and not any(condition.waits for condition in conditions)
    if linger <= 0 or only_time_helps or not run.host.may_linger(run.claim):
        return None
    return linger


def raise_if_unwanted(call: DurableCall) -> None:
    """Raises if the run has ended or the call has been cancelled, since nobody needs it then."""
    if call.body.result is not None:
        raise Interrupt
    if call.pending is not None and call.pending.is_abandoned:
        raise asyncio.CancelledError


def is_in_long_wait(run: WorkflowRun, call: PendingCall) -> bool:
    """Returns whether a call is waiting for more than a moment to pass."""
    condition, _ = run.waiting.get(call.paused_at, (None, None))
    return condition is not None and (bool(condition.waits) or _seconds_left(run, condition) > 1)


def _seconds_left(run: WorkflowRun, condition: WaitCondition) -> float:
    return math.inf if condition.wake_at is None else (condition.wake_at - run.now()) / 1000


async def _wait_for_change(
    call: DurableCall, condition: WaitCondition, wake_event: WakeEvent, seconds: float
) -> bool:
    """Waits in memory. Returns whether something has changed or the wait's time has come."""
    run = call.body
    raise_if_unwanted(call)
    was_set = await wake_event.wait(min(seconds, _seconds_left(run, condition)))
    raise_if_unwanted(call)
    return was_set or _seconds_left(run, condition) <= 0


def _join_batch(condition: WaitCondition, call: PendingCall) -> None:
    """Puts the results that one ``asyncio.gather`` awaits in one batch.

    The workflow is then woken once, and not for each of them.
    """
    if call.gathering is not None:
        for wait in condition.waits:
            if "batch" in wait:
                wait["batch"] = -call.gathering  # Other batches have the step id of their call.


async def until(call: DurableCall, moment: int, cause: causes.Cause) -> None:
    """Waits until a time on the database's clock. The caller must already have saved that time."""
    run = call.body
    if run.host.dry or run.now() >= moment:
        return
    condition, wake_event, lingers_until = (
        WaitCondition(cause=cause, wake_at=moment),
        call.wake_event(),
        linger_until(run),
    )
    while run.now() < moment:
        await pause(call, condition, wake_event, lingers_until)


async def until_allowed(call: DurableCall) -> None:
    """Waits until the run may start new work.

    It may not while the worker's lease is overdue, because another worker may have taken over.
    """
    run = call.body
    while not run.may_work():
        wake_event = call.wake_event()
        if run.host.dry:
            # A dry run stops here. It pauses like a wait, because concurrent calls may still have
            # checkpoints to be compared with.
            await pause(call, WaitCondition(cause=causes.EndOfHistory()), wake_event, 0)
        else:
            await wake_event.wait(0.02)
