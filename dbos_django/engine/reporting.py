"""Writes the log lines and sends the signals for events in a workflow's life.

Each function is called after the change that it reports has committed.
"""

import logging
import time
from collections import Counter

from django.dispatch import Signal

from .. import forks, signals
from ..causes import Cause
from ..errors import TooManyRecoveries
from . import definitions
from .claim import Claim

logger = logging.getLogger("dbos_django")

#: The limit on routine log lines, since nobody could read more. Failures are always logged.
_LINES_PER_SECOND = 40


class _RoutineLogLimit:
    """A rate limit on routine log lines. It counts the lines that it drops, and logs a summary."""

    def __init__(self) -> None:
        self._until = 0.0
        self._lines = 0
        self._left_out: Counter[str] = Counter()

    def admits(self, what: str) -> bool:
        """Returns whether to log a line about this event. At DEBUG level none is dropped."""
        if time.monotonic() > self._until:
            self.flush()
        self._lines += 1
        if self._lines <= _LINES_PER_SECOND:
            return logger.isEnabledFor(logging.INFO)
        self._left_out[what] += 1
        return logger.isEnabledFor(logging.DEBUG)

    def flush(self) -> None:
        """Logs how many lines were dropped, and starts a new second."""
        left_out, self._left_out = self._left_out, Counter()
        self._until, self._lines = time.monotonic() + 1, 0
        if left_out and not logger.isEnabledFor(logging.DEBUG):
            counts = ", ".join(f"{n:,} {what}" for what, n in dict(left_out).items())
            logger.info("... and more workflows: %s", counts)


routine = _RoutineLogLimit()
forks.on_fork(lambda: _RoutineLogLimit.__init__(routine))


def _log(
    level: int,
    id: str,
    name: str,
    text: str,
    error: BaseException | None = None,
    step: str | None = None,
) -> None:
    place = {"workflow_id": id, "workflow_name": name, "step_id": None, "step_name": step}
    logger.log(level, "%s %r %s", name, id, text, exc_info=error, extra=place)


def send(signal: Signal, id: str, name: str, **more: object) -> None:
    """Sends a signal about a workflow. An exception from a receiver is logged and not raised."""
    if not signal.receivers:
        return
    if definition := definitions.workflows.get(name):
        # The name in the workflow's row may be an alias.
        name = definition.name
    sender = signals.sender_of(name)
    for _, answer in signal.send_robust(sender, workflow_id=id, name=name, **more):
        # Django logs this too, but its default configuration only emails it to the admins.
        if isinstance(answer, Exception):
            _log(logging.WARNING, id, name, "has a signal receiver that failed", answer)


def started(claim: Claim) -> None:
    if routine.admits("started"):
        _log(logging.INFO, claim.id, claim.name, "started")
    send(signals.workflow_started, claim.id, claim.name)


def recovered(claim: Claim) -> None:
    if routine.admits("recovered"):
        _log(logging.INFO, claim.id, claim.name, f"continues after crash {claim.crashes}")
    send(signals.workflow_recovered, claim.id, claim.name, crashes=claim.crashes)


def suspended(claim: Claim, cause: Cause) -> None:
    if routine.admits("suspended"):
        _log(logging.INFO, claim.id, claim.name, f"waits for {cause}")


def succeeded(claim: Claim) -> None:
    if routine.admits("succeeded"):
        _log(logging.INFO, claim.id, claim.name, "succeeded")
    send(signals.workflow_succeeded, claim.id, claim.name)


def cancelled(id: str, name: str) -> None:
    if routine.admits("cancelled"):
        _log(logging.INFO, id, name, "was cancelled")
    send(signals.workflow_cancelled, id, name)


def failed(claim: Claim, error: BaseException, step: str | None = None) -> None:
    text = f"failed with {type(error).__name__}" + (f" in step {step}" if step else "")
    _log(logging.ERROR, claim.id, claim.name, text, error, step)
    send(signals.workflow_failed, claim.id, claim.name, exception=error)


def failed_unclaimed(id: str, name: str, error: BaseException) -> None:
    _log(logging.ERROR, id, name, f"failed with {type(error).__name__}", error)
    send(signals.workflow_failed, id, name, exception=error)


def crashed_too_often(claim: Claim) -> None:
    failed(
        claim, TooManyRecoveries(f"Workers died {claim.crashes} times while running this workflow.")
    )


def blocked(claim: Claim, cause: Cause, error: BaseException | None, step: str | None) -> None:
    _log(logging.ERROR, claim.id, claim.name, f"is blocked: {cause}", error, step)
    send(signals.workflow_blocked, claim.id, claim.name, reason=str(cause), exception=error)


def outage(claim: Claim, message: str) -> None:
    text = f"was stopped by a database error, and will continue from its last checkpoint: {message}"
    _log(logging.WARNING, claim.id, claim.name, text)


def retrying(claim: Claim, step: str, attempt: int, error: BaseException, seconds: float) -> None:
    text = f"step {step}, attempt {attempt}, raised {type(error).__name__}; retry in {seconds:g} s"
    _log(logging.WARNING, claim.id, claim.name, text, step=step)
