"""The errors that users' code can catch. Each message says what to do next."""

from django.db import OperationalError


class WorkflowError(Exception):
    """The base of every error that dbos_django raises."""


class InvalidArgument(WorkflowError, ValueError):
    """A call was refused because of its arguments, and changed nothing."""


class BadSignature(InvalidArgument, TypeError):
    """The arguments do not fit the workflow function's parameters."""


class SerializationError(InvalidArgument):
    """A value cannot be stored, or a stored one cannot be read."""


class CodeChanged(SerializationError):
    """A stored value needs a class or a serializer that this process's code does not have."""


class SelfTarget(InvalidArgument):
    """A workflow tried to cancel, resume, rewind or delete itself, or a tree that holds it."""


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
    """The id, or the deduplication key, is taken."""


class WrongState(WorkflowError):
    """The workflow is in a state that does not allow the call."""


class WorkflowCancelled(WorkflowError):
    """The workflow was cancelled."""


class DeadlineExceeded(WorkflowCancelled):
    """The workflow was cancelled because its timeout passed."""


class TooManyRecoveries(WorkflowError):
    """The workflow was stopped because workers kept dying while they ran it."""


class WaitTimeout(WorkflowError, TimeoutError):
    """A wait for a result, a message, an event or a stream value ran out of time."""


class StepTimeout(WorkflowError, TimeoutError):
    """One attempt of a step ran longer than the step's timeout."""


class StreamClosed(WorkflowError):
    """A stream has ended normally, so it takes no more values and has no further ones."""


class StreamAborted(WorkflowError):
    """A stream's writer ended without closing it or succeeding."""


class LimitExceeded(WorkflowError):
    """A workflow grew past a stated limit."""


class TransactionConflict(WorkflowError, OperationalError):
    """A deadlock, a serialization failure or a lock wait outlasted its retries."""


class OutcomeUnknown(WorkflowError):
    """The connection broke during a commit, so the call may or may not have happened."""


class RemoteError(WorkflowError):
    """A stored exception that cannot be rebuilt as any more specific class."""


def not_found(id: str) -> WorkflowNotFound:
    return WorkflowNotFound(
        f"There is no workflow with the id {id!r}. It may have been deleted, or the transaction "
        "that starts it may not have committed."
    )
