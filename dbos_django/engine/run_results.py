"""The ways in which a run of a workflow can end.

These are plain values. The worker saves each with its own statement, and then reports it.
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
    """Unwinds the stack of a run that is over, usually because its workflow is being suspended.

    Catching it gains nothing: every durable call raises it again, and the outcome is discarded.
    """


@dataclass(slots=True, kw_only=True)
class WaitCondition:
    """What one durable call is waiting for."""

    cause: Cause
    #: The changes in the database that would end the wait, and the time at which it ends anyway.
    waits: list[WaitTarget] = field(default_factory=list)
    wake_at: int | None = None
    #: The wait's start and timeout, if no checkpoint or attempt holds them already.
    unfinished: UnfinishedWait | None = None
    #: The ``asyncio.gather`` that awaits the call.
    gathering: object = None


@dataclass(slots=True)
class Succeeded:
    """The body has returned."""

    output: Payload


@dataclass(slots=True, kw_only=True)
class Failed:
    """An exception has left the body."""

    error: BaseException
    #: The exception as it is stored, and the name of its class.
    stored: Outcome
    error_type: str
    #: The name of the call that raised it. None if the body did.
    step: str | None
    trace: FailureTrace
    #: It is of a type in the workflow's ``pause_on``.
    is_bug: bool


@dataclass(slots=True)
class Suspended:
    """Every call in progress is waiting, so the workflow gives up its thread until one can end."""

    conditions: Sequence[WaitCondition]

    @property
    def cause(self) -> Cause:
        causes = list(dict.fromkeys(need.cause for need in self.conditions))
        if len(causes) == 1:
            return causes[0]
        return Several(tuple(causes[:2]), needs_all=True, more=len(causes) - 2)


@dataclass(slots=True)
class Blocked:
    """This code cannot continue the workflow, which waits for other code."""

    cause: Cause
    #: Set if the cause is an exception.
    bug: Failed | None = None


@dataclass(slots=True)
class Released:
    """The workflow goes back to its queue unfinished, and the next claim replays it.

    If the run has lost the workflow to a cancel or a takeover, saving this changes nothing.
    """

    #: With a cause, it is held back for up to ``seconds`` first.
    cause: Cause | None = None
    seconds: float = 1
    #: The first line of the database's error, if the cause is an outage.
    message: str = ""
    #: It was claimed for the first time and never started, so the claim is taken back.
    unclaim: bool = False


@dataclass(slots=True)
class ContinuedAsNew:
    """The body has called ``continue_as_new``."""

    inputs: Payload


@dataclass(slots=True)
class Stopped:
    """The engine ends the workflow: its timeout has passed, or it has crashed too often."""

    by: Literal["deadline", "crashes"]


RunResult: TypeAlias = (
    Succeeded | Failed | Suspended | Blocked | Released | ContinuedAsNew | Stopped
)
