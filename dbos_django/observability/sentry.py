"""Reports a worker's errors to Sentry, and gives each run a Sentry scope of its own.

A worker uses this module only if the project has called ``sentry_sdk.init``. It suits versions 2
and 3 of the SDK. Version 2 makes an event of every ``ERROR`` log record, and version 3 of none.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import sentry_sdk
from sentry_sdk.integrations.logging import EventHandler
from sentry_sdk.scope import use_isolation_scope
from sentry_sdk.transport import make_transport

from .. import forks
from ..engine.host import ErrorTracker
from ..engine.run import WorkflowRun
from .logs import WorkflowFilter, logger

if TYPE_CHECKING:
    from sentry_sdk.types import Event, Hint

#: The tag for each field of a log record. The names are those of the OpenTelemetry attributes.
_TAGS = {
    "workflow_id": "dbos.workflow.id",
    "workflow_name": "dbos.workflow.name",
    "step_name": "dbos.step.name",
}


class Sentry(ErrorTracker):
    """The tracker for Sentry. It keeps each run's scope: its breadcrumbs, tags and user.

    A run's code is spread over threads and tasks that start with no context, and its failure is
    logged on yet another thread. All of them enter the one scope.
    """

    def __init__(self) -> None:
        # Keep the tags that the project has set as it started, but not the queries that it made.
        self._template = sentry_sdk.get_isolation_scope().fork()
        self._template.clear_breadcrumbs()

    @contextmanager
    def watching(self, run: WorkflowRun, step: str | None = None) -> Iterator[None]:
        if (scope := run.tracker_scope) is None:
            scope = run.tracker_scope = self._new_scope(run)
        with use_isolation_scope(scope):
            # That has forked the current scope, so steps that overlap each have their own tag.
            if step is not None:
                sentry_sdk.get_current_scope().set_tag(_TAGS["step_name"], step)
            yield

    def _new_scope(self, run: WorkflowRun) -> sentry_sdk.Scope:
        scope: sentry_sdk.Scope = self._template.fork()
        scope.set_new_propagation_context()  # Otherwise all runs would share one trace.
        scope.set_transaction_name(run.claim.name, source="task")
        scope.set_tag(_TAGS["workflow_id"], run.id)
        scope.set_tag(_TAGS["workflow_name"], run.claim.name)
        return scope

    def flush(self) -> None:
        sentry_sdk.flush()


@cache
def install() -> Sentry:
    """Sets up the worker's first process, from which the others inherit it all."""
    logger.addHandler(EventHandler(logging.ERROR))
    everywhere = sentry_sdk.get_global_scope()
    everywhere.add_event_processor(_once_for_each_record)
    # The engine's threads start with empty scopes. Only an event shows which tags a scope has.
    blank = sentry_sdk.get_isolation_scope().apply_to_event({}, {}) or {}
    everywhere.set_tags(blank.get("tags", {}))
    forks.on_fork(_renew_transport)
    return Sentry()


def _once_for_each_record(event: "Event", hint: "Hint") -> "Event | None":
    """Drops an event that repeats another, and tags the engine's with their workflow and step."""
    if (record := hint.get("log_record")) is None:
        return event
    # The SDK's logging integration bypasses the handlers' filters, and so sees a body's replays.
    if not WorkflowFilter().filter(record):
        return None
    if record.name != logger.name:
        return event
    # That integration, or a handler in LOGGING, may make an event of this record too.
    if hasattr(record, "_is_in_sentry"):
        return None
    record._is_in_sentry = True
    tags = event.setdefault("tags", {})
    tags.update({tag: value for field, tag in _TAGS.items() if (value := getattr(record, field))})
    if record.workflow_name and "exception" not in event:
        # Sentry would group these by the message's template, which all workflows share.
        event.setdefault("fingerprint", ["{{ default }}", record.workflow_name])
    return event


def _renew_transport() -> None:
    """A fork would send its parent's unsent events again, and over its parent's connection."""
    if (client := sentry_sdk.get_client()).is_active():
        client.transport = make_transport(client.options)
