"""Runs a step: replays its checkpoint, or makes attempts until one is final and saves that."""

import asyncio
from functools import partial
from typing import Any, NamedTuple

from .. import causes
from ..db.ownership import BatchWriter, Write
from ..errors import TransactionConflict
from . import (
    checkpoints,
    draft_writes,
    error_results,
    references,
    reporting,
    suspending,
    wrapped_async,
)
from .attempts import Attempt
from .definitions import StepDefinition
from .durable_call import DurableCall
from .outcomes import Outcome
from .run_results import Interrupt, Suspended


async def run_step(
    call: DurableCall, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    run, name = call.body, step.name
    number, due, has_tried = 1, None, False
    if run.furthest_recorded:
        if (recorded := (await call.replay(name)).get(0)) is not None:
            return call.deliver(name, recorded)
        earlier = run.history.unfinished.get(call.id)
        if earlier is not None and earlier.name == name:
            number, due = earlier.number + 1, earlier.due
    if run.has_references:
        step = references.loading(step)
    if step.wraps_async:
        step = wrapped_async.as_async(step)
    has_drafts = call.id in run.history.drafted
    while True:
        if has_drafts:
            await _discard_drafts(call)
        if due is not None:
            await _back_off(call, causes.NextAttempt(name, number), due, has_tried=has_tried)
        if not run.may_work():
            await suspending.until_allowed(call)
        attempt = Attempt(call, step, args, kwargs, number)
        if (pending := call.pending) is not None:
            if pending.is_cancelled:
                raise asyncio.CancelledError
            pending.attempt = attempt
        if step.timeout is not None:
            attempt.save_timeout = partial(_save_timeout, call, step)
        await attempt.make()
        if not (attempt.over or attempt.is_abandoned):
            continue
        has_drafts = attempt.drafts is not None or attempt.is_isolated
        if attempt.drafts is not None:
            await _commit_drafts(call, attempt)
        if attempt.error is None and not attempt.timed_out and not attempt.is_abandoned:
            if step.isolation is None:
                await call.checkpoint(name, attempt.outcome, attempt.started)
            return attempt.value
        failed = _failed_attempt(call, step, attempt)
        await call.save(failed.writer, failed.row)
        if (due := failed.retry_at) is None:
            return call.deliver(name, failed.outcome)
        number, has_tried = number + 1, True


async def _back_off(call: DurableCall, cause: causes.Cause, due: int, *, has_tried: bool) -> None:
    """Waits for the next attempt. A job waits outside its queue, and then queues like a new one."""
    run, claim = call.body, call.body.claim
    if run.definition.step is None or run.host.dry:
        await suspending.until(call, due, cause)
    # After a crash the job keeps its place, because suspending would reset its count of crashes.
    elif has_tried or due > run.now() or not (claim.fresh or claim.crashes):
        raise run.halt(Suspended.outside_queue(cause, due))


async def _commit_drafts(call: DurableCall, attempt: Attempt) -> None:
    """Commits the attempt's last stream values, so that all of them precede its checkpoint."""
    drafts = attempt.drafts
    if drafts.has_pending:
        await call.save(draft_writes.write_drafts, drafts.row())
    if attempt.error is None and not attempt.is_committing:
        attempt.error = drafts.error
    if drafts.is_withdrawn:
        await _discard_drafts(call)


async def _discard_drafts(call: DurableCall) -> None:
    """Tells readers to forget the stream values of the step's earlier attempts."""
    if not call.body.may_work():
        await suspending.until_allowed(call)
    await call.save(draft_writes.discard_drafts, {"step": call.id})


class _FailedAttempt(NamedTuple):
    """A failed attempt is saved as the step's checkpoint or, if a retry follows, beside it."""

    outcome: Outcome
    writer: BatchWriter
    row: Write
    retry_at: int | None = None


def _failed_attempt(call: DurableCall, step: StepDefinition, attempt: Attempt) -> _FailedAttempt:
    """Raises ``Interrupt`` if the failure is not the step's, and so must not be saved."""
    run = call.body
    try:
        error = attempt.timeout_error() if attempt.timed_out else attempt.error
        if call.pending is not None and call.pending.is_cancelled and not run.lost:
            raise asyncio.CancelledError  # The body has stopped the step, so this is no failure.
        if run.lost or error is None or isinstance(error, Interrupt):
            raise run.lose() if run.result is None else Interrupt
        if attempt.error is not None and not attempt.is_abandoned and attempt.is_outage:
            raise run.halt(error_results.for_outage(run, attempt.error))
        now = run.now()
        error, delay = step.retry.next_delay(attempt.attempt, error, now)
        # Under a custom serializer too, the engine's own errors keep their types.
        outcome = Outcome.raising(error, builtin=isinstance(error, TransactionConflict))
        if delay is None:
            row = checkpoints.checkpoint(
                call.id, step.name, outcome, attempt.started, now, call.fingerprint()
            )
            return _FailedAttempt(outcome, checkpoints.write_steps, row)
        row = retry_row(attempt, attempt.attempt, error, outcome, delay)
        return _FailedAttempt(outcome, checkpoints.write_attempts, row, row["due"])
    finally:
        attempt.let_go()
        error = None


def retry_row(
    attempt: Attempt, number: int, error: BaseException, outcome: Outcome, delay: float
) -> Write:
    """Logs that another attempt follows, and returns this one's row for ``write_attempts``."""
    run, now = attempt.run, attempt.run.now()
    run.host.report(partial(reporting.retrying, run.claim, attempt.name, number, error, delay))
    row = checkpoints.checkpoint(attempt.step_id, attempt.name, outcome, attempt.started, now, None)
    return row | {"attempt": number, "due": now + round(delay * 1000)}


def _save_timeout(call: DurableCall, step: StepDefinition, attempt: Attempt) -> None:
    """Saves the timeout of an abandoned attempt, for a body that is stuck and cannot."""
    run = call.body
    try:
        failed = _failed_attempt(call, step, attempt)
    except (Interrupt, asyncio.CancelledError):
        return
    run.host.save(failed.writer, run.with_owner(failed.row))
