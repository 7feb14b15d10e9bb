"""Saves the result of a run, and reports it once that has committed."""

import random
from typing import Any, assert_never

from .. import causes
from ..db.ownership import BatchWriter, Write
from ..engine import endings, frames, releases, reporting
from ..engine.run import WorkflowRun
from ..engine.run_results import (
    Blocked,
    ContinuedAsNew,
    Failed,
    Released,
    RunResult,
    Stopped,
    Succeeded,
    Suspended,
    failure_of,
)
from ..features import blocking, compensation, continue_as_new
from ..status import EXCLUSIVE_QUEUE, UNLOCK_WORKFLOW, Reason, Status


def as_write(run: WorkflowRun, result: RunResult) -> tuple[BatchWriter, Write]:
    """The statement that saves this result, and the run's row for that statement's batch."""
    writer, row = _choose(run, result)
    if run.claim.queue == EXCLUSIVE_QUEUE and "status" in row:
        row["undoes"] = writer is compensation.write_failures
        row["is_unlock"] = run.claim.name == UNLOCK_WORKFLOW
        writer = compensation.write_exclusive_endings
    return writer, run.with_owner(row)


def _choose(run: WorkflowRun, result: RunResult) -> tuple[BatchWriter, Write]:
    match result:
        case Succeeded((text, format)):
            return endings.write_endings, {"status": "SUCCESS", "output": text, "format": format}
        case Suspended():
            return releases.write_suspensions, _suspension(result)
        case Failed():
            writer = compensation.write_failures if run.has_compensations else endings.write_endings
            return writer, {"status": Status.ERROR} | _failure(result)
        case Blocked():
            return blocking.write_blocks, _block(run, result)
        case Released(cause=causes.Cause() as cause):
            return releases.write_suspensions, _pause(run, cause, result.seconds)
        case Released():
            return releases.write_releases, releases.release_row(
                unclaim=result.unclaim, lock=result.lock
            )
        case ContinuedAsNew((text, format)):
            return continue_as_new.write_continuations, {"inputs": text, "format": format}
        case Stopped(by="deadline"):
            return compensation.write_failures, {
                "status": Status.CANCELLED,
                "reason": Reason.DEADLINE,
            }
        case Stopped(by="caller"):
            return endings.write_endings, {"status": Status.CANCELLED, "reason": Reason.WITHDRAWN}
        case Stopped():
            return endings.write_endings, {"status": Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED}
    assert_never(result)


def _cause(cause: causes.Cause) -> dict[str, Any]:
    return {"cause": cause.as_json(), "detail": str(cause)}


def _suspension(result: Suspended) -> Write:
    conditions = result.conditions
    waits = [wait for each in conditions for wait in each.waits]
    wake_times = [each.wake_at for each in conditions if each.wake_at is not None]
    return _cause(result.cause) | {
        "reason": Reason.WAITING,
        "wake_at": min(wake_times, default=None),
        "topic": next((wait["key"] for wait in waits if wait["kind"] == "message"), None),
        "waits": waits,
        "leaves_queue": result.leaves_queue,
        "unfinished": [each.unfinished for each in conditions if each.unfinished],
    }


def _failure(result: Failed) -> Write:
    return {
        "error": result.stored.error,
        "format": result.stored.format,
        "error_type": result.error_type,
        "failed_step": result.step,
        "failure": result.trace,
    }


def _block(run: WorkflowRun, result: Blocked) -> Write:
    row = _cause(result.cause) | {"code": run.host.code}
    if (bug := result.bug) is not None:
        row |= _failure(bug)
        row["replayed"] = not run.replayed_failures.isdisjoint(bug.trace["steps"])
    return row


def _pause(run: WorkflowRun, cause: causes.Cause, seconds: float) -> Write:
    # Spread out, so that workflows which were released together do not come back together.
    wake_at = run.now() + round(seconds * 1000 * random.uniform(0.25, 1))
    outages = run.outages_without_progress + 1 if isinstance(cause, causes.Outage) else None
    return _cause(cause) | {"reason": Reason.RELEASED, "wake_at": wake_at, "outages": outages}


def announce(run: WorkflowRun, result: RunResult) -> None:
    """Writes the log line and sends the signal."""
    claim = run.claim
    match result:
        case Succeeded():
            reporting.succeeded(claim)
        case Suspended():
            reporting.suspended(claim, result.cause)
        case Failed():
            reporting.failed(claim, result.error, result.step)
        case Blocked(cause, bug):
            reporting.blocked(claim, cause, bug.error if bug else None, bug.step if bug else None)
        case Released(cause=causes.Outage()):
            reporting.outage(claim, result.message)
        case Stopped(by="deadline"):
            reporting.cancelled(claim.id, claim.name)
        case Stopped(by="crashes"):
            reporting.crashed_too_often(claim)
    if run.after_saving is not None:
        run.after_saving()


def announce_and_let_go(run: WorkflowRun, result: RunResult, *, was_saved: bool) -> None:
    """Announces the result if it was saved, and then frees the frames that its traceback holds."""
    try:
        if was_saved and run.host.tracker is not None:
            with run.host.tracker.watching(run):
                announce(run, result)
        elif was_saved:
            announce(run, result)
    finally:
        if failed := failure_of(result):
            frames.let_go(failed.error)
