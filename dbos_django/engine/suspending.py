"""How a body waits: it lingers in memory for a moment, and then it parks."""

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
#: A wait that cannot park, because a step of its workflow is running, looks again this often.
_POLL_SECONDS = 0.5


def linger_until(run: WorkflowRun) -> float:
    """A long history is dear to replay, so its workflow stays longer."""
    return time.monotonic() + min(_LINGER_SECONDS + run.next_id / 2000, _MAX_LINGER_SECONDS)


async def pause(
    call: DurableCall, need: WaitCondition, wake_event: WakeEvent, lingers_until: float
) -> None:
    """Returns when the caller should look again, or parks the workflow and does not return."""
    run = call.body
    run.waiting[call.id] = need, wake_event
    need.gathering = call.gathering
    try:
        _check_wanted(run)
        linger = lingers_until - time.monotonic()
        only_time_helps = not need.waits and _seconds_left(run, need) > linger
        if not (linger <= 0 or only_time_helps):
            try:
                if run.host.may_linger(run.claim) and await _doze(run, need, wake_event, linger):
                    return
            finally:
                run.host.done_lingering(run.claim)
        if (concurrent := run.concurrent) is not None:
            await asyncio.sleep(0)  # The other calls of a gather start.
            while not await concurrent.is_stuck(run.waiting):
                _check_wanted(run)
                # If all calls wait, the body is busy with something else and will not say when it
                # is done, so look again soon.
                soon = concurrent.all_wait(len(run.waiting))
                if await _doze(run, need, wake_event, 0.01 if soon else _POLL_SECONDS):
                    return
                if run.attempts:
                    return
        _check_wanted(run)
        if _seconds_left(run, need) > 0:
            raise run.halt(Suspended(_needs(run)))
    finally:
        del run.waiting[call.id]


def _check_wanted(run: WorkflowRun) -> None:
    if run.result is not None:
        raise Interrupt
    if run.concurrent is not None and run.concurrent.closing:
        raise asyncio.CancelledError


def _seconds_left(run: WorkflowRun, need: WaitCondition) -> float:
    return math.inf if need.wake_at is None else (need.wake_at - run.now()) / 1000


async def _doze(
    run: WorkflowRun, need: WaitCondition, wake_event: WakeEvent, seconds: float
) -> bool:
    """Whether there is news, or the wait's time has come."""
    was_set = await wake_event.wait(min(seconds, _seconds_left(run, need)))
    _check_wanted(run)
    return was_set or _seconds_left(run, need) <= 0


def _needs(run: WorkflowRun) -> list[WaitCondition]:
    """Results that one ``asyncio.gather`` awaits become a batch, which wakes the workflow once."""
    batches: dict[object, int] = {}
    for id, (need, _) in run.waiting.items():
        for wait in need.waits:
            if need.gathering and "batch" in wait:
                wait["batch"] = batches.setdefault(need.gathering, id)
    return [need for need, _ in run.waiting.values()]


async def until(call: DurableCall, moment: int, cause: causes.Cause) -> None:
    """Waits for a moment on the database's clock that is already on record."""
    run = call.body
    if run.host.dry or run.now() >= moment:
        return
    need, wake_event, lingers_until = (
        WaitCondition(cause=cause, wake_at=moment),
        call.wake_event(),
        linger_until(run),
    )
    while run.now() < moment:
        await pause(call, need, wake_event, lingers_until)


async def until_allowed(call: DurableCall) -> None:
    """Holds back new work while the worker cannot show that it is alive."""
    run = call.body
    while not run.may_work():
        wake_event = call.wake_event()
        if run.host.dry:
            # Calls that overlap this one may yet have checkpoints to be compared with.
            await pause(call, WaitCondition(cause=causes.EndOfHistory()), wake_event, 0)
        else:
            await wake_event.wait(0.02)
