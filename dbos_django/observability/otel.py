"""Provides ``Tracing``, a hook for ``DBOS["CONTEXT"]`` that traces workflows with OpenTelemetry.

The hook stores the caller's trace context when a workflow is started. On a worker it opens a span
for each run and for each attempt of a step, so that all of them belong to the caller's trace.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from ..engine.run import WorkflowRun
from ..engine.run_results import Blocked, Released, Suspended
from ..engine.scope import RunningStep, current

_tracer = trace.get_tracer("dbos_django")
#: The key under which an OpenTelemetry context holds the run or the step that it belongs to.
_SCOPE = context.create_key("dbos_scope")


class Tracing:
    """The hook. ``capture`` stores the trace context, and ``restore`` opens the spans."""

    def __init__(self) -> None:
        self._run_spans: WeakKeyDictionary[WorkflowRun, trace.Span] = WeakKeyDictionary()

    def capture(self) -> dict[str, str] | None:
        carrier: dict[str, str] = {}
        if trace.get_current_span().get_span_context().is_valid:
            propagate.inject(carrier)
        else:
            # There is no current span. Make one, or each run would begin a separate trace.
            with _tracer.start_as_current_span("start workflow", kind=SpanKind.PRODUCER):
                propagate.inject(carrier)
        return carrier or None

    def restore(self, value: dict[str, str]) -> AbstractContextManager[object]:
        """Opens a span for the run or the step that is beginning on this thread.

        Hooks are also restored when a schedule starts a tick's workflow. That gets no span, since a
        tick does not belong to the trace of whoever created the schedule.
        """
        running = current.get()
        if running is None or context.get_value(_SCOPE) is running:
            # A tick is being started: by the scheduler, or by code that is already in its span.
            return nullcontext()
        if isinstance(running, WorkflowRun):
            return self._run_span(running, value)
        if running.run in self._run_spans:
            return self._step_span(running, value)
        return nullcontext()  # A step of a workflow that is not traced is starting a tick.

    @contextmanager
    def _run_span(self, run: WorkflowRun, carrier: dict[str, str]) -> Iterator[None]:
        claim = run.claim
        attributes: dict[str, Any] = _describe(run) | {
            "dbos.queue": claim.queue,
            "dbos.execution": claim.number,
            "dbos.crashes": claim.crashes,
        }
        with (
            _attached(context.set_value(_SCOPE, run, propagate.extract(carrier))),
            _tracer.start_as_current_span(
                claim.name, kind=SpanKind.CONSUMER, attributes=attributes
            ) as span,
        ):
            self._run_spans[run] = span
            try:
                yield
            finally:
                if isinstance(run.result, Suspended | Blocked | Released) and run.result.cause:
                    span.set_attribute("dbos.suspended", str(run.result.cause))

    @contextmanager
    def _step_span(self, step: RunningStep, carrier: dict[str, str]) -> Iterator[None]:
        run, parent = step.run, context.get_current()
        if context.get_value(_SCOPE) is not run:
            # The step runs on a different thread from the workflow's body, so it lacks that
            # context.
            parent = trace.set_span_in_context(self._run_spans[run], propagate.extract(carrier))
        attributes = _describe(run) | {
            "dbos.step.id": step.step_id,
            "dbos.step.attempt": step.attempt,
        }
        with (
            _attached(context.set_value(_SCOPE, step, parent)),
            _tracer.start_as_current_span(step.name, attributes=attributes),
        ):
            yield


def flush() -> None:
    """Exports the spans that are waiting. An executor may end without running exit handlers."""
    if force_flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        force_flush()


def _describe(run: WorkflowRun) -> dict[str, Any]:
    return {"dbos.workflow.id": run.id, "dbos.workflow.name": run.claim.name}


@contextmanager
def _attached(parent: Context) -> Iterator[None]:
    token = context.attach(parent)
    try:
        yield
    finally:
        context.detach(token)
