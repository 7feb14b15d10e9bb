"""Defines the ways in which a run of a workflow can end.

These are plain values. The worker saves each kind with its own statement, and then reports it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ..causes import Cause, Several
from ..serialization import Payload
from .failure_log import FailureTrace
from .outcomes import Outcome
from .releases import UnfinishedWait, WaitTarget


class Interrupt(BaseException):
    """The exception that unwinds a body whose run has ended, usually to suspend the workflow.

    Catching it has no effect: every later durable call raises it again, and whatever the body
    returns is discarded.
    """


@dataclass(slots=True, kw_only=True)
class WaitCondition:
    """A description of what one durable call is waiting for."""

    cause: Cause
    #: The changes in the database that would end the wait, and the time at which it ends anyway.
    waits: list[WaitTarget] = field(default_factory=list)
    wake_at: int | None = None
    #: The wait's start and timeout, to be saved unless a checkpoint or an attempt already holds
    #: them.
    unfinished: UnfinishedWait | None = None


@dataclass(slots=True)
class Succeeded:
    """The body has returned."""

    output: Payload


@dataclass(slots=True, kw_only=True)
class Failed:
    """The body has raised an exception."""

    error: BaseException
    #: The exception as it is stored, and the name of its class.
    stored: Outcome
    error_type: str
    #: The name of the call that raised it. None if the body did.
    step: str | None
    trace: FailureTrace
    #: True if the exception's type is in the workflow's ``pause_on``.
    is_bug: bool


@dataclass(slots=True)
class Suspended:
    """Every call in progress is waiting, so the workflow leaves the worker until it is woken."""

    conditions: Sequence[WaitCondition]
    #: It gives up its place in its partition, and counts against the rate limits when it wakes.
    leaves_queue: bool = False

    @classmethod
    def outside_queue(cls, cause: Cause, until: int) -> "Suspended":
        """Returns the result for a job or a task that waits for its next attempt."""
        return cls([WaitCondition(cause=cause, wake_at=until)], leaves_queue=True)

    @property
    def cause(self) -> Cause:
        causes = list(dict.fromkeys(condition.cause for condition in self.conditions))
        if len(causes) == 1:
            return causes[0]
        return Several(tuple(causes[:2]), needs_all=True, more=len(causes) - 2)


@dataclass(slots=True)
class Blocked:
    """The current code cannot continue the workflow, so it waits for a deploy."""

    cause: Cause
    #: The failure, if an exception is what blocked the workflow.
    bug: Failed | None = None


@dataclass(slots=True)
class Released:
    """The workflow goes back to its queue unfinished, and the next claim replays it.

    If the run has lost the workflow to a cancel or a takeover, saving this changes nothing.
    """

    #: If there is a cause, the workflow cannot be claimed again for up to ``seconds``.
    cause: Cause | None = None
    seconds: float = 1
    #: The first line of the database's error, if the cause is an outage.
    message: str = ""
    #: True if this was its first claim and it never started, so the claim is undone.
    unclaim: bool = False
    #: The key of the lock that an exclusive workflow must wait for, if it does not hold it.
    lock: str | None = None


@dataclass(slots=True)
class ContinuedAsNew:
    """The body has called ``continue_as_new``."""

    inputs: Payload


@dataclass(slots=True)
class Stopped:
    """The engine ends the workflow: its timeout has passed, or it has crashed too often.

    Or it is the job of a queued step, and its caller is no longer waiting.
    """

    by: Literal["deadline", "crashes", "caller"]


RunResult: TypeAlias = (
    Succeeded | Failed | Suspended | Blocked | Released | ContinuedAsNew | Stopped
)


def failure_of(result: RunResult) -> Failed | None:
    """Returns the failure that has ended or blocked a workflow, if an exception did."""
    if isinstance(result, Blocked):
        return result.bug
    return result if isinstance(result, Failed) else None
