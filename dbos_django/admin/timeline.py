"""Builds the timeline on a workflow's page, with bars for its steps, waits and children."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import Case, F, Max, Q, TextField, Value, When, Window
from django.db.models.functions import RowNumber

from ..models import OperationOutput, StepAttempt, WorkflowStatus
from ..serialization import ErrorRecord
from ..status import LIVE, Status, StepName
from . import display, payloads
from .workflow_list import LIST_COLUMNS

PAGE_SIZE = 100
#: How many of a step's latest failed attempts are shown.
_ATTEMPTS_SHOWN = 5
_WAITS = {
    StepName.SLEEP, StepName.RECV, StepName.RESULT, StepName.SELECT, StepName.GET_EVENT,
    StepName.READ_STREAM, StepName.ASK,
}  # fmt: skip
# The width of the SVG drawing, and the least width that keeps a very short bar visible.
_WIDTH, _MIN_BAR_WIDTH = 1000, 7


@dataclass
class Bar:
    """A bar is one stretch of time in the row of a step."""

    start: int
    end: int
    tone: str
    what: str
    x: int = 0
    width: int = 0

    @property
    def title(self) -> str:
        took = display.format_duration(self.end - self.start)
        return f"{self.what}: {took}, from {display.format_time(self.start)}"


class FailedAttempt(NamedTuple):
    """A failed attempt is one try of a step that raised an exception."""

    number: int
    ended: int | None
    error: ErrorRecord | None


@dataclass
class Step:
    """A step is one row of the timeline."""

    #: None for work that has no checkpoint yet, and so no known name.
    id: int | None
    name: str
    bars: list[Bar] = field(default_factory=list)
    attempts: list[FailedAttempt] = field(default_factory=list)
    note: str = ""
    failed: bool = False
    finished: bool = False
    #: This workflow is a fork, and copied the step from the original.
    reused: bool = False
    #: It ran in an ``except`` or ``finally`` block, for a failure that has since been retried.
    superseded: bool = False
    output: payloads.Preview | None = None
    error: ErrorRecord | None = None
    child_id: str | None = None
    child: WorkflowStatus | None = None

    @property
    def is_internal(self) -> bool:
        return self.name.startswith("DBOS.")

    @property
    def started(self) -> int | None:
        return min((bar.start for bar in self.bars), default=None)

    @property
    def took(self) -> int | None:
        return max(bar.end for bar in self.bars) - (self.started or 0) if self.bars else None


class Timeline:
    """A timeline is one page of a workflow's steps.

    Pages are ranges of step numbers, so that each is read as one range of the primary key.
    """

    def __init__(
        self, row: WorkflowStatus, page: int | None, now: int, can_view_payloads: bool
    ) -> None:
        self.row, self._can_view_payloads = row, can_view_payloads
        self._end = now if row.status in LIVE else row.completed_at or row.updated_at
        self._checkpoints = OperationOutput.objects.filter(workflow_uuid=row.pk)
        self._attempts = StepAttempt.objects.filter(workflow_uuid=row.pk)
        last = Max("function_id", default=0)
        self.last = max(t.aggregate(id=last)["id"] for t in (self._checkpoints, self._attempts))
        self.pages = max(-(-self.last // PAGE_SIZE), 1)
        # Unless it succeeded, open on the last page, where the failure or the current step is.
        page = page or (1 if row.status == Status.SUCCESS else self.pages)
        self.page = min(page, self.pages)
        self.first_id, self.last_id = (
            (self.page - 1) * PAGE_SIZE + 1,
            min(self.page * PAGE_SIZE, self.last),
        )
        self.steps = self._read()
        self._lay_out_bars()

    def _read(self) -> list[Step]:
        on_page = Q(function_id__range=(self.first_id, self.last_id))
        steps = {
            found["function_id"]: self._step(found) for found in self._checkpoint_rows(on_page)
        }
        for found in self._attempt_rows(on_page):
            step = steps.setdefault(
                found["function_id"], Step(found["function_id"], found["function_name"])
            )
            self._add_attempt(step, found)
        ids = [step.child_id for step in steps.values() if step.child_id]
        children = WorkflowStatus.objects.only(*LIST_COLUMNS).in_bulk(ids)
        for step in steps.values():
            step.child = children.get(step.child_id)
            if step.child and not step.is_internal and not step.reused:
                end = step.child.completed_at or self._end
                tone = display.badge(step.child).tone
                step.bars = [Bar(step.child.created_at, end, tone, "The child workflow")]
        ordered = [steps[id] for id in sorted(steps)]
        if self.row.status == Status.PENDING and self.page == self.pages:
            self._add_running(ordered)
        return ordered

    def _checkpoint_rows(self, on_page: Q) -> Any:
        output: Any = (
            payloads.truncated_column("output", payloads.SHORT)
            if self._can_view_payloads
            else Value("")
        )
        undo = When(function_name=StepName.COMPENSATE, then=F("output"))
        return self._checkpoints.filter(on_page).values(
            *("function_id", "function_name", "serialization", "child_workflow_id"),
            *("started_at_epoch_ms", "completed_at_epoch_ms", "superseded"),
            failed=Q(error__isnull=False),
            text=Case(undo, default=output, output_field=TextField()),
            error_text=payloads.truncated_error() if self._can_view_payloads else Value(""),
        )

    def _attempt_rows(self, on_page: Q) -> Any:
        rank = Window(RowNumber(), partition_by="function_id", order_by="-attempt")
        latest = (
            self._attempts.filter(on_page).annotate(rank=rank).filter(rank__lte=_ATTEMPTS_SHOWN)
        )
        return latest.values(
            *("function_id", "function_name", "attempt", "serialization"),
            *("started_at_epoch_ms", "completed_at_epoch_ms", "due_at_epoch_ms"),
            error_text=payloads.truncated_error() if self._can_view_payloads else Value(""),
        )

    def _step(self, found: dict[str, Any]) -> Step:
        name, format = found["function_name"], found["serialization"]
        step = Step(found["function_id"], name, failed=found["failed"], finished=True)
        step.child_id, step.superseded = found["child_workflow_id"], bool(found["superseded"])
        if name == StepName.COMPENSATE:
            step.note = f"undo with {payloads.compensation_name(found['text'], format)}"
        if self._can_view_payloads:
            step.output = payloads.value_preview(found["text"], format, payloads.SHORT)
            step.error = payloads.error_preview(found["error_text"], format, payloads.SHORT)
        start, end = found["started_at_epoch_ms"], found["completed_at_epoch_ms"]
        if start is None or end is None:
            return step
        # Allow 5 ms, because a worker's clock can be slightly behind the database's.
        step.reused = self.row.forked_from is not None and start < self.row.created_at - 5
        if name == StepName.SLEEP:
            step.note = f"until {display.format_time(end)}"
            end = max(min(end, self._end), start)
        if not step.reused:
            tone = "bad" if step.failed else "wait" if name in _WAITS else "good"
            step.bars.append(Bar(start, end, tone, "Waited" if name in _WAITS else "Ran"))
        return step

    def _add_attempt(self, step: Step, found: dict[str, Any]) -> None:
        number, start = found["attempt"], found["started_at_epoch_ms"]
        end, due = found["completed_at_epoch_ms"] or start, found["due_at_epoch_ms"]
        if number == 0:  # Attempt 0 records a wait, not a try of a step.
            if not step.finished:
                step.bars.append(Bar(start, self._end, "wait", "Waiting"))
                step.note = f"until {display.format_time(due)} at the latest" if due else "waiting"
            return
        error = None
        if self._can_view_payloads:
            error = payloads.error_preview(
                found["error_text"], found["serialization"], payloads.SHORT
            )
        step.attempts.append(FailedAttempt(number, end, error))
        if due is not None:
            step.bars.insert(0, Bar(end, max(min(due, self._end), end), "idle", "Backed off"))
        step.bars.insert(
            len(step.bars) - step.finished, Bar(start, end, "bad", f"Attempt {number}")
        )
        if step.finished:
            step.note = f"attempt {number + 1}"
        elif self.row.status in LIVE:
            step.note = f"attempt {number + 1} is due at {display.format_time(due)}"

    def _add_running(self, steps: list[Step]) -> None:
        """Adds a row for the work in progress, which has no checkpoint yet."""
        if not steps or steps[-1].finished:
            ends = [bar.end for step in steps[-1:] if not step.child for bar in step.bars]
            start = min(max([self.row.updated_at, *ends]), self._end)
            steps.append(Step(None, "Running", [Bar(start, self._end, "busy", "Running")]))

    def _lay_out_bars(self) -> None:
        bars = [bar for step in self.steps for bar in step.bars]
        self.start = min((bar.start for bar in bars), default=self._end)
        self.length = max((bar.end for bar in bars), default=self._end) - self.start
        scale = _WIDTH / max(self.length, 1)
        for bar in bars:
            bar.width = max(round((bar.end - bar.start) * scale), _MIN_BAR_WIDTH)
            bar.x = min(round((bar.start - self.start) * scale), _WIDTH - bar.width)
