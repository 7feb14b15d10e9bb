"""Reads one page of a workflow's history as rows, each with bars for its work and its waits.

``step_tree`` puts the timelines of a workflow and of its opened children together.
"""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from django.db.models import Case, F, Max, Q, QuerySet, TextField, Value, When, Window
from django.db.models.functions import RowNumber
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from .. import causes
from ..errors import WaitTimeout
from ..inspection import maps
from ..inspection.maps import MapSummary
from ..models import (
    Notification,
    OperationOutput,
    StepAttempt,
    WorkflowEventHistory,
    WorkflowStatus,
)
from ..serialization import ErrorRecord
from ..status import BUILT_IN, LIVE, Status, StepName
from . import display, payloads, step_words
from .step_words import Kind

PAGE_SIZE = 100
#: How many of a step's latest failed attempts are shown.
_ATTEMPTS_SHOWN = 5
#: A wait that timed out took no message, so only its error still says what the topic was.
_TOPIC_OF_TIMEOUT = re.compile(r"for a message on the topic '([^']*)'\.$")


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
        return _("%(what)s: %(duration)s, from %(time)s") % {
            "what": self.what,
            "duration": display.format_duration(self.end - self.start),
            "time": display.format_time(self.start),
        }


class FailedAttempt(NamedTuple):
    """A failed attempt is one try of a step that raised an exception."""

    number: int
    ended: int | None
    error: ErrorRecord | None


@dataclass
class Step:
    """A step is one row of the timeline."""

    #: None for a row that has no place in the history, such as the work in progress.
    id: int | None
    #: The checkpoint's stored name. Without an id, it is the text to show.
    name: str
    bars: list[Bar] = field(default_factory=list)
    attempts: list[FailedAttempt] = field(default_factory=list)
    #: The topic, key or name that a built-in call was about.
    subject: str | None = None
    note: str = ""
    failed: bool = False
    finished: bool = False
    waiting: bool = False
    #: This workflow is a fork, and copied the step from the original.
    reused: bool = False
    #: It ran in an ``except`` or ``finally`` block, for a failure that has since been retried.
    superseded: bool = False
    #: It tells the user little, and is hidden until they ask for it.
    folded: bool = False
    output: payloads.Preview | None = None
    error: ErrorRecord | None = None
    child_id: str | None = None
    child: WorkflowStatus | None = None
    #: For a map or a step on a queue, the ``call_id`` of the children that do its work.
    call_id: str | None = None
    map: MapSummary | None = None

    @property
    def is_built_in(self) -> bool:
        return self.name.startswith(BUILT_IN)

    @property
    def starts_child(self) -> bool:
        return bool(self.id and self.child_id and not self.call_id and not self.is_built_in)

    @property
    def title(self) -> SafeString:
        if self.starts_child:
            return step_words.sentence(_("Started %(name)s"), name=step_words.bold(self.name))
        return step_words.title(self.name, self.subject, waiting=self.waiting)

    @property
    def started(self) -> int | None:
        return min((bar.start for bar in self.bars), default=None)

    @property
    def took(self) -> int | None:
        return max(bar.end for bar in self.bars) - (self.started or 0) if self.bars else None


class Timeline:
    """A timeline is one page of a workflow's steps.

    Pages are ranges of step numbers, so that each is read as one range of the primary key.
    ``visible`` holds the workflows that the user may see.
    """

    def __init__(
        self,
        row: WorkflowStatus,
        visible: QuerySet[WorkflowStatus],
        *,
        page: int | None,
        now: int,
        can_view_payloads: bool,
    ) -> None:
        self.row, self.can_view_payloads = row, can_view_payloads
        self._visible, self._now = visible, now
        self._end = now if row.status in LIVE else row.completed_at or row.updated_at
        self._checkpoints = OperationOutput.objects.filter(workflow_uuid=row.pk)
        self._attempts = StepAttempt.objects.filter(workflow_uuid=row.pk)
        last = Max("function_id", default=0)
        self.last = max(t.aggregate(id=last)["id"] for t in (self._checkpoints, self._attempts))
        self.pages = max(page_of(self.last), 1)
        # Unless it succeeded, open on the last page, where the current step is.
        page = page or (1 if row.status == Status.SUCCESS else self.pages)
        self.page = min(page, self.pages)
        self.first_id = (self.page - 1) * PAGE_SIZE + 1
        self.last_id = min(self.page * PAGE_SIZE, self.last)
        self.steps = self._read()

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
        # A gather's wait is recorded at its first step id, and its failure at that of the child.
        for step, following in pairwise(sorted(steps.values(), key=lambda step: step.id or 0)):
            if (
                step.name == following.name == StepName.RESULT
                and following.failed
                and not step.finished
            ):
                del steps[step.id]
        ordered = [steps[id] for id in sorted(steps)]
        self._add_subjects(steps)
        self._add_maps(steps)
        self._add_children(ordered)
        if self.row.status == Status.PENDING and self.page == self.pages:
            self._add_running(ordered)
        return ordered

    def _checkpoint_rows(self, on_page: Q) -> Any:
        output: Any = Value("")
        if self.can_view_payloads:
            output = payloads.truncated_column("output", payloads.SHORT)
        undo = When(function_name=StepName.COMPENSATE, then=F("output"))
        return self._checkpoints.filter(on_page).values(
            *("function_id", "function_name", "serialization", "child_workflow_id"),
            *("started_at_epoch_ms", "completed_at_epoch_ms", "superseded"),
            text=Case(undo, default=output, output_field=TextField()),
            error_text=payloads.truncated_error(),
        )

    def _attempt_rows(self, on_page: Q) -> Any:
        rank = Window(RowNumber(), partition_by="function_id", order_by="-attempt")
        latest = (
            self._attempts.filter(on_page).annotate(rank=rank).filter(rank__lte=_ATTEMPTS_SHOWN)
        )
        return latest.values(
            *("function_id", "function_name", "attempt", "serialization"),
            *("started_at_epoch_ms", "completed_at_epoch_ms", "due_at_epoch_ms", "call_id"),
            error_text=payloads.truncated_error() if self.can_view_payloads else Value(""),
        )

    def _step(self, found: dict[str, Any]) -> Step:
        name, format = found["function_name"], found["serialization"]
        kind = step_words.kind_of(name)
        error = payloads.error_preview(found["error_text"], format, payloads.SHORT)
        step = Step(found["function_id"], name, failed=error is not None, finished=True)
        step.child_id, step.superseded = found["child_workflow_id"], bool(found["superseded"])
        step.folded = kind == Kind.BOOKKEEPING and not step.failed
        if name == StepName.COMPENSATE:
            step.subject = payloads.compensation_name(found["text"], format)
        if error and kind == Kind.WAIT and error.name.endswith(WaitTimeout.__name__):
            self._note_timeout(step, error)
        if self.can_view_payloads:
            step.output = payloads.value_preview(found["text"], format, payloads.SHORT)
            step.error = error if step.failed else None
        start, end = found["started_at_epoch_ms"], found["completed_at_epoch_ms"]
        if start is None or end is None:
            return step
        # Allow 5 ms, because a worker's clock can be slightly behind the database's.
        step.reused = self.row.forked_from is not None and start < self.row.created_at - 5
        if name == StepName.SLEEP:
            step.note = _("until %(time)s") % {"time": display.format_time(end)}
            step.waiting = self.row.status in LIVE and end > self._now
            end = max(min(end, self._end), start)
        if not step.reused:
            tone, what = ("wait", _("Waited")) if kind == Kind.WAIT else ("good", _("Ran"))
            step.bars.append(Bar(start, end, "bad" if step.failed else tone, what))
        return step

    def _note_timeout(self, step: Step, error: ErrorRecord) -> None:
        """A timeout is an ordinary end of a wait, unless the workflow failed because of it."""
        step.note = _("timed out")
        step.failed = step.id in (self.row.failure or {}).get("steps", ())
        step.failed &= self.row.status == Status.ERROR
        if not step.child_id and (topic := _TOPIC_OF_TIMEOUT.search(error.message)):
            step.subject = topic[1]

    def _add_attempt(self, step: Step, found: dict[str, Any]) -> None:
        number, start = found["attempt"], found["started_at_epoch_ms"]
        end, due = found["completed_at_epoch_ms"] or start, found["due_at_epoch_ms"]
        if number == 0:  # Attempt 0 records a wait, not a try of a step.
            step.call_id = found["call_id"]
            if step.call_id and step.name != StepName.MAP:
                step.child_id = step.call_id
            if not step.finished:
                self._add_wait(step, start, due)
            return
        error = None
        if self.can_view_payloads:
            error = payloads.error_preview(
                found["error_text"], found["serialization"], payloads.SHORT
            )
        step.attempts.append(FailedAttempt(number, end, error))
        if due is not None:
            step.bars.insert(0, Bar(end, max(min(due, self._end), end), "idle", _("Backed off")))
        attempt = Bar(start, end, "bad", _("Attempt %(number)s") % {"number": number})
        step.bars.insert(len(step.bars) - step.finished, attempt)
        following = {"number": number + 1, "time": display.format_time(due)}
        if step.finished:
            step.note = _("attempt %(number)s") % following
        elif self.row.status in LIVE:
            step.note = _("attempt %(number)s is due at %(time)s") % following

    def _add_wait(self, step: Step, start: int, due: int | None) -> None:
        """Describes a wait that has not ended."""
        step.waiting = self.row.status in LIVE
        step.bars.append(Bar(start, self._end, "wait", _("Waited")))
        if not step.waiting:
            step.note = _("interrupted")
        elif due:
            step.note = _("until %(time)s at the latest") % {"time": display.format_time(due)}

    def _add_subjects(self, steps: dict[int, Step]) -> None:
        """Looks up the topics and keys, which checkpoints do not hold."""
        names, id = {step.name for step in steps.values()}, self.row.pk
        found: list[Any] = []
        if names & {StepName.RECV, StepName.SELECT}:
            taken = Notification.objects.filter(
                destination_uuid=id, consumed_by_function_id__in=list(steps)
            )
            found += taken.values_list("consumed_by_function_id", "topic")
        if StepName.SET_EVENT in names:
            events = WorkflowEventHistory.objects.filter(
                workflow_uuid=id, function_id__in=list(steps)
            )
            found += events.values_list("function_id", "key")
        for position, subject in found:
            steps[position].subject = subject
        # The row's cause describes all of its waits together, so it can name only a single one.
        waits = [step for step in steps.values() if step.waiting and not step.finished]
        if len(waits) == 1 and not waits[0].call_id and (cause := self.row.current_cause):
            fields = vars(cause)
            waits[0].subject = fields.get("topic") or fields.get("key")
            if isinstance(cause, causes.Several) or fields.get("count", 1) > 1:
                waits[0].note = " · ".join(filter(None, [str(cause), waits[0].note]))
            else:
                waits[0].child_id = fields.get("workflow")

    def _add_maps(self, steps: dict[int, Step]) -> None:
        if not any(step.name == StepName.MAP for step in steps.values()):
            return
        for summary in maps.summaries(self.row.pk):
            if step := steps.get(summary.step):
                counts = {
                    key: display.number(getattr(summary, key))
                    for key in ("done", "failed", "total")
                }
                step.map, step.subject = summary, summary.name
                step.note = _("%(done)s of %(total)s done, %(failed)s failed") % counts

    def _add_children(self, steps: list[Step]) -> None:
        children = self._visible.in_bulk([step.child_id for step in steps if step.child_id])
        starts: dict[str, Step] = {}
        for step in steps:
            if step.child_id is None:
                continue
            step.child = child = children.get(step.child_id)
            if step.starts_child:
                starts[step.child_id] = step
                if child and not step.reused:
                    step.bars = [workflow_bar(child, self._now)]
            elif step.name == StepName.RESULT:
                step.subject = child.name if child else step.child_id
                # The row that started the child already shows how long it took, and its result.
                start = starts.get(step.child_id)
                if start and step.finished and not step.failed and not step.note:
                    step.folded, start.output = True, step.output

    def _add_running(self, steps: list[Step]) -> None:
        """Adds a row for the work in progress, which has no checkpoint yet."""
        if not steps or steps[-1].finished:
            ends = [bar.end for step in steps[-1:] if not step.child for bar in step.bars]
            start = min(max([self.row.updated_at, *ends]), self._end)
            steps.append(Step(None, _("Running"), [Bar(start, self._end, "busy", _("Running"))]))


def page_of(step_id: int) -> int:
    return -(-step_id // PAGE_SIZE)


def workflow_bar(row: WorkflowStatus, now: int) -> Bar:
    """Returns a bar for the whole life of a child or an undo workflow."""
    badge = display.badge(row)
    return Bar(row.created_at, row.completed_at or now, badge.tone, badge.label)
