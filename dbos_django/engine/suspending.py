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
from .run import WorkflowRun
from .run_results import Interrupt, Suspended, WaitCondition

_LINGER_SECONDS = 0.05
_MAX_LINGER_SECONDS = 0.5
#: How often a wait checks again when it cannot be suspended, because a step of the same workflow is
#: still running.
_POLL_SECONDS = 0.5


def linger_until(run: WorkflowRun) -> float:
    """Returns when to stop lingering. It is later if a long history makes a replay expensive."""
    return time.monotonic() + min(_LINGER_SECONDS + run.next_id / 2000, _MAX_LINGER_SECONDS)


async def pause(
    call: DurableCall, condition: WaitCondition, wake_event: WakeEvent, lingers_until: float
) -> None:
    """Returns when the caller should check its wait again, or else suspends the workflow.

    In the second case it raises ``Interrupt``.
    """
    run = call.body
    run.waiting[call.id] = condition, wake_event
    condition.gathering = call.gathering
    try:
        _raise_if_run_is_over(run)
        linger = lingers_until - time.monotonic()
        only_time_helps = not condition.waits and _seconds_left(run, condition) > linger
        if not (linger <= 0 or only_time_helps):
            try:
                if run.host.may_linger(run.claim) and await _wait_for_change(
                    run, condition, wake_event, linger
                ):
                    return
            finally:
                run.host.done_lingering(run.claim)
        if (concurrent := run.concurrent) is not None:
            # Let the other calls of a gather start.
            await asyncio.sleep(0)
            while not await concurrent.is_stuck(run.waiting):
                _raise_if_run_is_over(run)
                # If all calls are waiting, the body must be busy with something else. Nothing tells
                # us when that ends, so check again soon.
                soon = concurrent.all_wait(len(run.waiting))
                if await _wait_for_change(
                    run, condition, wake_event, 0.01 if soon else _POLL_SECONDS
                ):
                    return
                if run.attempts:
                    return
        _raise_if_run_is_over(run)
        if _seconds_left(run, condition) > 0:
            raise run.halt(Suspended(_all_conditions(run)))
    finally:
        del run.waiting[call.id]


def _raise_if_run_is_over(run: WorkflowRun) -> None:
    """Raises if the run has ended or the body has returned, since nobody needs the wait then."""
    if run.result is not None:
        raise Interrupt
    if run.concurrent is not None and run.concurrent.closing:
        raise asyncio.CancelledError


def _seconds_left(run: WorkflowRun, condition: WaitCondition) -> float:
    return math.inf if condition.wake_at is None else (condition.wake_at - run.now()) / 1000


async def _wait_for_change(
    run: WorkflowRun, condition: WaitCondition, wake_event: WakeEvent, seconds: float
) -> bool:
    """Waits in memory. Returns whether something has changed or the wait's time has come."""
    was_set = await wake_event.wait(min(seconds, _seconds_left(run, condition)))
    _raise_if_run_is_over(run)
    return was_set or _seconds_left(run, condition) <= 0


def _all_conditions(run: WorkflowRun) -> list[WaitCondition]:
    """Returns the conditions of all of the run's waiting calls.

    The results that one ``asyncio.gather`` awaits are put in one batch, so that the workflow is
    woken once and not for each of them.
    """
    batches: dict[object, int] = {}
    for id, (condition, _) in run.waiting.items():
        for wait in condition.waits:
            if condition.gathering and "batch" in wait:
                wait["batch"] = batches.setdefault(condition.gathering, id)
    return [condition for condition, _ in run.waiting.values()]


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
