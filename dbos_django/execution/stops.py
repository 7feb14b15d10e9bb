"""The ways in which an execution can end, each as the write that says so."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..serialization import Payload, clean_text
from ..serialization.tracebacks import is_printable
from ..status import Reason, Status
from ..store import endings, parking
from ..store.claims import Claim
from ..store.fence import BatchWriter, Write
from ..store.outcomes import Outcome
from ..store.parking import Wait
from . import report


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


def blocked(why: str) -> Stop:
    row = {"reason": Reason.BLOCKED, "detail": clean_text(why)}
    return Stop(parking.write_parks, row, partial(report.blocked, why))


def passed_on(why: str, now: int, seconds: float = 1) -> Stop:
    """Leaves the workflow for whichever worker claims it a little later."""
    wake_at = now + round(seconds * 1000 * random.uniform(0.25, 1))
    return Stop(
        parking.write_parks, {"reason": Reason.PASSED_ON, "detail": why, "wake_at": wake_at}
    )


def released(*, unclaim: bool = False) -> Stop:
    """Back to the queue. If the workflow has been lost, the fence makes this a no-op."""
    return Stop(parking.write_releases, {"unclaim": unclaim})


def restarted(inputs: Payload) -> Stop:
    return Stop(endings.write_restarts, {"inputs": inputs.text, "format": inputs.format})


def succeeded(result: Payload) -> Stop:
    row = {"status": "SUCCESS", "output": result.text, "format": result.format}
    return Stop(endings.write_endings, row, report.succeeded)


def failed(error: BaseException, *, step: str | None = None, compensate: bool = True) -> Stop:
    outcome = Outcome.raising(error, builtin=False)
    row = {
        "status": Status.ERROR,
        "error": outcome.error,
        "format": outcome.format,
        "error_type": clean_text(type(error).__name__)[:255],
        "failed_step": step,
    }
    if not is_printable(error, chain=True):
        error = outcome.decode()  # The log would print it.
    writer = endings.write_failures if compensate else endings.write_endings
    return Stop(writer, row, partial(report.failed, error, step=step))


def expired() -> Stop:
    row = {"status": Status.CANCELLED, "reason": Reason.DEADLINE}
    return Stop(endings.write_failures, row, lambda claim: report.cancelled(claim.id, claim.name))


def crashed_too_often() -> Stop:
    row = {"status": Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED}
    return Stop(endings.write_endings, row, report.crashed_too_often)
