"""Turns an exception into the result of a run. ``failures`` tells the kinds of exception apart."""

from .. import causes, failures
from ..db import thread_connections
from ..errors import CodeChanged, SerializationError, WorkflowRedacted
from ..serialization import clean_text
from ..serialization.tracebacks import is_printable
from .outcomes import Outcome
from .run import WorkflowRun
from .run_results import Blocked, Failed, Released

_MAX_OUTAGE_PAUSE_SECONDS = 30


def for_exception(run: WorkflowRun, error: BaseException) -> Failed:
    """Returns the result for an exception that the body did not catch.

    If it is a bug, the runner may still decide to block the workflow instead.
    """
    is_bug = failures.is_code_error(error, run.definition.pause_on)
    stored = Outcome.raising(error, builtin=False)
    return Failed(
        # The exception will be logged. If printing it could run a query or never finish, log the
        # stored copy instead.
        error=error if is_printable(error, chain=True) else stored.decode(),
        stored=stored,
        error_type=clean_text(type(error).__name__)[:255],
        step=run.failures.step_of(error),
        # A bug in an `except` block is no reason to repeat the step whose error was being handled.
        trace=run.failures.trace(error, through_causes=not is_bug),
        is_bug=is_bug,
    )


def for_unreadable(run: WorkflowRun, what: str, error: SerializationError) -> Blocked | Failed:
    """Returns the result for a stored value that cannot be read.

    A deploy can bring back a missing class or serializer, so that blocks the workflow. So does a
    redacted checkpoint, which is no reason to compensate. Any other problem fails it.
    """
    if isinstance(error, CodeChanged | WorkflowRedacted):
        return Blocked(causes.Unreadable(what, clean_text(str(error))))
    return for_exception(run, error)


def for_outage(run: WorkflowRun, error: BaseException) -> Released:
    """Returns the result that releases a workflow after an outage.

    The release itself commits only once the database is back. But some outages, such as a shortage
    of connections, let the engine write while the step still fails. So the delay doubles with each
    run in a row that makes no progress.
    """
    thread_connections.after_outage(error)
    cause = next(failures.engine_database_errors(error), None) or error
    return Released(
        causes.Outage(type(cause).__name__),
        seconds=min(0.2 * 2 ** min(run.outages_without_progress, 10), _MAX_OUTAGE_PAUSE_SECONDS),
        message=failures.first_line(cause),
    )
