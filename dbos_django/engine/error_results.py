"""Turns an exception into the result of a run, according to its kind in ``failures``."""

from .. import causes, failures
from ..db import thread_connections
from ..errors import CodeChanged, SerializationError
from ..serialization import clean_text
from ..serialization.tracebacks import is_printable
from .outcomes import Outcome
from .run import WorkflowRun
from .run_results import Blocked, Failed, Released

_MAX_OUTAGE_PAUSE_SECONDS = 30


def for_exception(run: WorkflowRun, error: BaseException) -> Failed:
    """For one that has left the body. The runner decides whether a bug blocks instead."""
    is_bug = failures.is_code_error(error, run.definition.pause_on)
    stored = Outcome.raising(error, builtin=False)
    return Failed(
        # The log prints this one, which must not run a query or take for ever.
        error=error if is_printable(error, chain=True) else stored.decode(),
        stored=stored,
        error_type=clean_text(type(error).__name__)[:255],
        step=run.failures.step_of(error),
        # A typo in an `except` block is no reason to repeat the step whose error it was handling.
        trace=run.failures.trace(error, through_causes=not is_bug),
        is_bug=is_bug,
    )


def for_unreadable(run: WorkflowRun, what: str, error: SerializationError) -> Blocked | Failed:
    """For a stored value. A deploy can bring back a missing class or serializer, so that blocks."""
    if isinstance(error, CodeChanged):
        return Blocked(causes.Unreadable(what, clean_text(str(error))))
    return for_exception(run, error)


def for_outage(run: WorkflowRun, error: BaseException) -> Released:
    """Releases the workflow. That write itself commits only once the database is back.

    Some trouble, such as a lack of connections, lets the engine write and not the step. So each
    run in a row that gets no further waits twice as long.
    """
    thread_connections.after_outage(error)
    cause = next(failures.engine_database_errors(error), None) or error
    return Released(
        causes.Outage(type(cause).__name__),
        seconds=min(0.2 * 2 ** min(run.outages_without_progress, 10), _MAX_OUTAGE_PAUSE_SECONDS),
        message=str(cause).strip().partition("\n")[0],
    )
