"""The ways in which an execution can end, each as the write that says so."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from .. import failures
from ..errors import CodeChanged, SerializationError
from ..serialization import Payload, clean_text
from ..serialization.tracebacks import is_printable
from ..status import Reason, Status
from ..store import blocking, endings, parking
from ..store.claims import Claim
from ..store.fence import BatchWriter, Write
from ..store.outcomes import Outcome
from ..store.parking import Wait
from . import manners, report

if TYPE_CHECKING:
    from .run import Run

_MAX_OUTAGE_PAUSE_SECONDS = 30


class Interrupt(BaseException):
    """Unwinds the stack of an execution that is over, usually because its workflow has parked.

    Catching it gains nothing: every durable call raises it again, and the outcome is discarded.
    """


class Stop(NamedTuple):
    writer: BatchWriter
    row: Write
    #: To be called once the write has committed.
    report: Callable[[Claim], None] | None = None

    @property
    def blocks(self) -> bool:
        """The code cannot go on with this history."""
        return self.row.get("reason") in (Reason.BLOCKED, Reason.PASSED_ON)


@dataclass(slots=True, kw_only=True)
class Need:
    """What one durable call waits for."""

    #: Completes "waiting for ...".
    detail: str
    waits: list[Wait] = field(default_factory=list)
    wake_at: int | None = None
    #: The call's id, name, start and timeout, if no checkpoint or attempt holds them already.
    unfinished: Write | None = None
    #: The ``asyncio.gather`` that awaits the call.
    gathering: object = None


def parked(needs: list[Need]) -> Stop:
    details = list(dict.fromkeys(need.detail for need in needs))
    detail = ", and ".join(details[:2]) + (f", and {len(details) - 2:,} more" * (len(details) > 2))
    waits = [wait for need in needs for wait in need.waits]
    row = {
        "reason": Reason.WAITING,
        "detail": detail,
        "wake_at": min((need.wake_at for need in needs if need.wake_at is not None), default=None),
        "topic": next((wait["key"] for wait in waits if wait["kind"] == "message"), None),
        "waits": waits,
        "unfinished": [need.unfinished for need in needs if need.unfinished],
    }
    return Stop(parking.write_parks, row, partial(report.parked, detail))


def blocked(run: "Run", why: str) -> Stop:
    """This code does not fit the history."""
    row = _block(run, why)
    return Stop(
        blocking.write_blocks, row | {"reason": Reason.BLOCKED}, partial(report.blocked, why)
    )


def _block(run: "Run", why: str) -> Write:
    return {"detail": clean_text(why), "code": run.host.code}


def unreadable(run: "Run", what: str, error: SerializationError) -> Stop:
    """A deploy can mend a missing class or serializer, so that always blocks."""
    if isinstance(error, CodeChanged):
        return blocked(run, f"cannot read {what}: {error}")
    return raised(run, error)


def after_outage(run: "Run", error: BaseException) -> Stop:
    """Hands the workflow back. That write commits only once the database is back.

    Some trouble, such as a lack of connections, lets the engine write and not the step. So each
    execution in a row that gets no further waits twice as long.
    """
    manners.after_outage(error)
    cause = next(failures.engine_database_errors(error), None) or error
    outages = 1 + (run.claim.outages if run.witnesses.first is None else 0)
    seconds = min(0.1 * 2 ** min(outages, 10), _MAX_OUTAGE_PAUSE_SECONDS)
    stop = passed_on(f"met trouble with the database ({type(cause).__name__})", run.now(), seconds)
    first_line = str(cause).strip().partition("\n")[0]
    return Stop(stop.writer, stop.row | {"outages": outages}, partial(report.outage, first_line))


def passed_on(why: str, now: int, seconds: float = 1) -> Stop:
    """Leaves the workflow for whichever worker claims it a little later."""
    wake_at = now + round(seconds * 1000 * random.uniform(0.25, 1))
    return Stop(
        parking.write_parks, {"reason": Reason.PASSED_ON, "detail": why, "wake_at": wake_at}
    )


def released(*, unclaim: bool = False) -> Stop:
    """Back to the queue. If the workflow has been lost, the fence makes this a no-op.

    It names no witnesses, since it is also how an execution with a lost checkpoint gives way.
    """
    return Stop(parking.write_releases, {"unclaim": unclaim, "after": []})


def restarted(inputs: Payload) -> Stop:
    return Stop(endings.write_restarts, {"inputs": inputs.text, "format": inputs.format})


def succeeded(result: Payload) -> Stop:
    row = {"status": "SUCCESS", "output": result.text, "format": result.format}
    return Stop(endings.write_endings, row, report.succeeded)


def raised(run: "Run", error: BaseException) -> Stop:
    """An exception has left the body. It fails the workflow, unless that would refund for a bug."""
    is_code_error = failures.is_code_error(error, run.definition.pause_on)
    # A typo in an `except` block is no reason to repeat the step whose error it was handling.
    trace = run.failures.trace(error, through_causes=not is_code_error)
    step, kind = run.failures.step_of(error), clean_text(type(error).__name__)[:255]
    outcome = Outcome.raising(error, builtin=False)
    row: Write = {
        "error": outcome.error,
        "format": outcome.format,
        "error_type": kind,
        "failed_step": step,
        "failure": trace,
    }
    if not is_printable(error, chain=True):
        error = outcome.decode()  # The log would print it.
    report_failure = partial(report.failed, error, step=step)
    if not (is_code_error and (run.has_compensations or run.claim.has_parent)):
        writer = endings.write_failures if run.has_compensations else endings.write_endings
        return Stop(writer, row | {"status": Status.ERROR}, report_failure)

    why = f"raised {kind} in " + (f"the step {step}" if step else "its body")
    row |= _block(run, why)
    row["replayed"] = not run.replayed_failures.isdisjoint(trace["steps"])
    report_block = partial(report.blocked, why, error=error, step=step)
    if run.has_compensations:
        return Stop(blocking.write_blocks, row | {"reason": Reason.BLOCKED}, report_block)
    row["status"] = Status.ERROR

    def report_either(claim: Claim) -> None:
        (report_block if row["blocks"] else report_failure)(claim)

    return Stop(blocking.write_childrens_code_errors, row, report_either)


def expired() -> Stop:
    row = {"status": Status.CANCELLED, "reason": Reason.DEADLINE}
    return Stop(endings.write_failures, row, lambda claim: report.cancelled(claim.id, claim.name))


def crashed_too_often() -> Stop:
    row = {"status": Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED}
    return Stop(endings.write_endings, row, report.crashed_too_often)
