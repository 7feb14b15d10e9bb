"""Saves the result of a run, and reports it once that has committed."""

import random
from typing import Any, assert_never

from .. import causes
from ..execution import report
from ..execution.results import (
    Blocked,
    ContinuedAsNew,
    Failed,
    Released,
    RunResult,
    Stopped,
    Succeeded,
    Suspended,
)
from ..execution.run import Run
from ..status import Reason, Status
from ..store import blocking, endings, parking
from ..store.fence import BatchWriter, Write


def as_write(run: Run, result: RunResult) -> tuple[BatchWriter, Write]:
    """The statement that saves this result, and the run's row for that statement's batch."""
    writer, row = _choose(run, result)
    return writer, run.own(row)


def _choose(run: Run, result: RunResult) -> tuple[BatchWriter, Write]:
    match result:
        case Succeeded((text, format)):
            return endings.write_endings, {"status": "SUCCESS", "output": text, "format": format}
        case Suspended():
            return parking.write_parks, _suspension(result)
        case Failed():
            writer = endings.write_failures if run.has_compensations else endings.write_endings
            return writer, {"status": Status.ERROR} | _failure(result)
        case Blocked():
            return blocking.write_blocks, _block(run, result)
        case Released(cause=causes.Cause() as cause):
            return parking.write_parks, _pause(run, cause, result.seconds)
        case Released():
            return parking.write_releases, parking.release_row(unclaim=result.unclaim)
        case ContinuedAsNew((text, format)):
            return endings.write_restarts, {"inputs": text, "format": format}
        case Stopped(by="deadline"):
            return endings.write_failures, {"status": Status.CANCELLED, "reason": Reason.DEADLINE}
        case Stopped():
            return endings.write_endings, {"status": Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED}
    assert_never(result)


def _cause(cause: causes.Cause) -> dict[str, Any]:
    return {"cause": cause.as_json(), "detail": str(cause)}


def _suspension(result: Suspended) -> Write:
    needs = result.needs
    waits = [wait for need in needs for wait in need.waits]
    return _cause(result.cause) | {
        "reason": Reason.WAITING,
        "wake_at": min((need.wake_at for need in needs if need.wake_at is not None), default=None),
        "topic": next((wait["key"] for wait in waits if wait["kind"] == "message"), None),
        "waits": waits,
        "unfinished": [need.unfinished for need in needs if need.unfinished],
    }


def _failure(result: Failed) -> Write:
    return {
        "error": result.stored.error,
        "format": result.stored.format,
        "error_type": result.error_type,
        "failed_step": result.step,
        "failure": result.trace,
    }


def _block(run: Run, result: Blocked) -> Write:
    row = _cause(result.cause) | {"code": run.host.code}
    if (bug := result.bug) is not None:
        row |= _failure(bug)
        row["replayed"] = not run.replayed_failures.isdisjoint(bug.trace["steps"])
    return row


def _pause(run: Run, cause: causes.Cause, seconds: float) -> Write:
    # Spread out, so that workflows which were released together do not come back together.
    wake_at = run.now() + round(seconds * 1000 * random.uniform(0.25, 1))
    outages = run.outages_without_progress + 1 if isinstance(cause, causes.Outage) else None
    return _cause(cause) | {"reason": Reason.PASSED_ON, "wake_at": wake_at, "outages": outages}


def announce(run: Run, result: RunResult) -> None:
    """Writes the log line and sends the signal."""
    claim = run.claim
    match result:
        case Succeeded():
            report.succeeded(claim)
        case Suspended():
            report.parked(claim, result.cause)
        case Failed():
            report.failed(claim, result.error, result.step)
        case Blocked(cause, bug):
            report.blocked(claim, cause, bug.error if bug else None, bug.step if bug else None)
        case Released(cause=causes.Outage()):
            report.outage(claim, result.message)
        case Stopped(by="deadline"):
            report.cancelled(claim.id, claim.name)
        case Stopped():
            report.crashed_too_often(claim)
    if run.after_saving is not None:
        run.after_saving()
