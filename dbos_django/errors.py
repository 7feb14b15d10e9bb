"""Defines the exceptions that a project's code can catch.

Exceptions are stored under their module and class name, so these must not be moved or renamed.
"""

from datetime import datetime, timedelta

from django.db import OperationalError


class WorkflowError(Exception):
    """The base class of every error that dbos_django raises."""


class InvalidArgument(WorkflowError, ValueError):
    """A call was refused because of its arguments, and changed nothing."""


class BadSignature(InvalidArgument, TypeError):
    """The arguments do not fit the workflow function's parameters."""


class SerializationError(InvalidArgument):
    """A value cannot be stored, or a stored one cannot be read."""


class CodeChanged(SerializationError):
    """A stored value needs a class or a serializer that this process's code does not have."""


class SelfTarget(InvalidArgument):
    """A workflow tried to cancel, resume, rewind or delete itself, or a tree that contains it."""


class UnknownQueue(InvalidArgument):
    """No queue of this name is declared in the code or stored in the database."""


class UnknownSchedule(InvalidArgument):
    """No schedule has this name."""


class SetupError(WorkflowError):
    """The settings or the database do not allow the engine to run."""


class UsageError(WorkflowError):
    """A call was made in a place where it could not be durable."""


class WorkflowNotFound(WorkflowError, LookupError):
    """No workflow has this id."""


class WorkflowExists(WorkflowError):
    """Another workflow already has this id or this deduplication key."""


class WrongState(WorkflowError):
    """The workflow is in a state that does not allow the call."""


class WorkflowRedacted(WrongState, SerializationError):
    """The call needs a payload that ``redact()`` has removed."""


class WorkflowCancelled(WorkflowError):
    """The workflow was cancelled."""


class DeadlineExceeded(WorkflowCancelled):
    """The workflow was cancelled because its timeout passed."""


class TooManyRecoveries(WorkflowError):
    """The workflow was stopped because workers kept dying while they ran it."""


class WaitTimeout(WorkflowError, TimeoutError):
    """A wait for a result, a message, an event or a stream value ran out of time."""


class WorkflowEnded(WaitTimeout, WrongState):
    """The workflow ended without taking a request, so waiting for its answer is no use."""


class StepTimeout(WorkflowError, TimeoutError):
    """One attempt of a step ran longer than the step's timeout."""


class StepCrashed(WorkflowError):
    """The process of an isolated step died, or was killed for using too much memory."""


class Retry(WorkflowError):
    """A step raises this to be tried again, after a duration or at a time.

    It uses one of the step's ``retries``, whatever ``retry_on`` says. With none left, it is the
    step's error. Without ``after``, the step's usual delay applies.
    """

    after: float | timedelta | datetime | None = None

    def __init__(self, after: float | timedelta | datetime | None = None) -> None:
        super().__init__(after)
        self.after = after

    def __str__(self) -> str:
        if self.after is None:
            return "The step asked to be tried again."
        when = "at" if isinstance(self.after, datetime) else "after"
        unit = " s" if isinstance(self.after, int | float) else ""
        return f"The step asked to be tried again {when} {self.after}{unit}."


class StreamClosed(WorkflowError):
    """The stream has ended normally. Nothing more can be written, and nothing follows to read."""


class StreamAborted(WorkflowError):
    """The workflow that writes a stream ended without success, and had not closed the stream."""


class LimitExceeded(WorkflowError):
    """A workflow has exceeded a documented limit, such as the number of steps."""


class TransactionConflict(WorkflowError, OperationalError):
    """A transaction failed on every retry, by deadlock, serialization failure or lock timeout."""


class Deadlock(WorkflowError):
    """An exclusive workflow did not run, because the holder of its lock was waiting for it."""


class OutcomeUnknown(WorkflowError):
    """A call may or may not have had its effect: a commit or a request went unanswered."""


class RemoteError(WorkflowError):
    """A stand-in for a stored exception that cannot be rebuilt as a more specific class."""


def not_found(id: str) -> WorkflowNotFound:
    return WorkflowNotFound(
        f"There is no workflow with the id {id!r}. It may have been deleted, or the transaction "
        "that starts it may not have committed."
    )


def redacted(id: str, consequence: str) -> WorkflowRedacted:
    return WorkflowRedacted(f"The workflow {id!r} has been redacted, so {consequence}.")
