"""Adds workflow details to log records, and sets up a worker's log handlers."""

import logging
import time
from collections import Counter
from collections.abc import Iterator

from django.utils.log import AdminEmailHandler

from ..engine import thread_origins
from ..engine.run_results import Suspended
from ..engine.scope import RunningStep

logger = logging.getLogger("dbos_django")

#: The limit for each workflow name. One outage can fail thousands of workflows, and a worker stops
#: claiming while it is far behind with reporting failures.
MAILS_PER_MINUTE = 10


class WorkflowFilter(logging.Filter):
    """This filter adds the workflow and step to each record, and drops those that a replay repeats.

    Attach it to handlers, because a logger's filters do not see the records of its child loggers.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        where = thread_origins.where()
        step, run = (where, where.run) if isinstance(where, RunningStep) else (None, where)
        fields = record.__dict__
        fields.setdefault("workflow_id", run and run.id)
        fields.setdefault("workflow_name", run and run.claim.name)
        fields.setdefault("step_id", step and step.step_id)
        fields.setdefault("step_name", step and step.name)
        if run is None or step is not None or record.name == logger.name:
            return True
        # A `finally:` block also runs when the workflow suspends. Drop those records, since the
        # block runs again when the code really leaves it.
        suspending = isinstance(run.result, Suspended)
        return not (run.replaying or suspending)


class _MailAdmins(logging.Handler):
    """A handler that passes the engine's records to ``AdminEmailHandler``, up to a rate limit.

    By default that handler only receives the records of the ``django`` loggers.
    """

    def __init__(self, target: logging.Handler) -> None:
        super().__init__(target.level)
        self._target = target
        self._sent: Counter[str | None] = Counter()
        self._until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) > self._until:
            self._sent, self._until = Counter(), now + 60
        name = getattr(record, "workflow_name", None)
        self._sent[name] += 1
        if self._sent[name] <= MAILS_PER_MINUTE:
            self._target.handle(record)


def set_up_worker(verbosity: int) -> None:
    """Gives a worker a log level, console output and error mails, unless ``LOGGING`` does."""
    if logger.level == logging.NOTSET:
        logger.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))
    is_configured = bool(logger.handlers)
    handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
    if not any(isinstance(handler, logging.StreamHandler) for handler in handlers):
        console = logging.StreamHandler()
        console.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%F %T"))
        logger.addHandler(console)
    if not is_configured and not any(isinstance(h, AdminEmailHandler) for h in handlers):
        for handler in logging.getLogger("django").handlers:
            if isinstance(handler, AdminEmailHandler):
                logger.addHandler(_MailAdmins(handler))
    for handler in _all_handlers():
        if not any(isinstance(known, WorkflowFilter) for known in handler.filters):
            # First, so that the project's own filters can read the fields.
            handler.filters.insert(0, WorkflowFilter())


def _all_handlers() -> Iterator[logging.Handler]:
    for known in [logging.root, *logging.root.manager.loggerDict.values()]:
        if isinstance(known, logging.Logger):
            yield from known.handlers
    if logging.lastResort is not None:
        yield logging.lastResort
