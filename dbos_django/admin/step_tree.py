"""Joins a workflow's timeline and those of its opened children into one list, on one time axis.

The page's address says which children are open, as in ``?open=4,4-2``: the child of step 4, and
that child's child of step 2. So a refresh keeps them open, and so does a link to the page.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from django.utils.http import urlencode
from django.utils.translation import gettext as _

from ..inspection import clock
from ..inspection.failure_path import Hop
from ..models import WorkflowStatus
from ..status import LIVE, Status
from . import display, timeline
from .access import Access
from .timeline import Step, Timeline

#: Each open child costs a few queries, so only this many are shown.
MAX_OPEN = 20
#: The key of the row for a workflow's compensations, which has no step id.
_UNDO = "undo"
# The width of the SVG drawing, and the least width that keeps a very short bar visible.
_WIDTH, _MIN_BAR_WIDTH = 1000, 7


@dataclass
class Row:
    """A row is a step, with its place in the tree."""

    step: Step
    timeline: Timeline
    #: The step ids that lead to it from the page's workflow, joined with hyphens.
    key: str
    depth: int
    #: The timeline of the step's child, if that is open.
    opened: Timeline | None = None
    #: The query string that opens or closes the child. It is empty if there is none to open.
    toggle: str = ""


class StepTree:
    """A step tree holds the rows of the card "Steps"."""

    def __init__(
        self,
        access: Access,
        row: WorkflowStatus,
        failure: list[Hop],
        page: int | None,
        opened: str | None,
    ) -> None:
        """With ``opened`` None, the way to a failure or to a failed compensation is open."""
        self._access, self._now = access, clock.now()
        self._asked = None if opened is None else set(opened.split(","))
        self._failure = {hop.row.pk: hop for hop in failure}
        #: The keys of the rows that are open.
        self._open: list[str] = []
        self.is_cut_short = False
        self.root = self._timeline(row, page)
        self.rows = list(self._rows(self.root, []))
        self.folded = sum(row.step.folded for row in self.rows)
        self.is_live = any(
            workflow and workflow.status in LIVE
            for workflow in (row, *(row.step.child for row in self.rows))
        )
        self._add_toggles(page)
        self._lay_out_bars()

    def _timeline(self, row: WorkflowStatus, page: int | None = None) -> Timeline:
        if page is None and (hop := self._failure.get(row.pk)) and hop.step_id:
            page = timeline.page_of(hop.step_id)
        return Timeline(
            row,
            self._access.workflows,
            page=page,
            now=self._now,
            can_view_payloads=self._access.can_view_payloads(row),
        )

    def _rows(self, parent: Timeline, path: list[str]) -> Iterator[Row]:
        seen = set()
        for step in [*parent.steps, *self._undo_step(parent)]:
            own = [*path, str(step.id or (_UNDO if step.child else "running"))]
            row = Row(step, parent, "-".join(own), len(path))
            yield row
            # A child has a row for its start and one for its result. It opens under the first.
            child = step.child
            if child is None or child.pk in seen or not self._access.can_view(child):
                continue
            seen.add(child.pk)
            row.toggle = row.key
            if not self._should_open(row, child):
                continue
            if len(self._open) == MAX_OPEN:
                self.is_cut_short = True
                continue
            self._open.append(row.key)
            row.opened = self._timeline(child)
            yield from self._rows(row.opened, own)

    def _should_open(self, row: Row, child: WorkflowStatus) -> bool:
        if self._asked is not None:
            return row.key in self._asked
        if row.step.id is None:
            return display.undo_badge(child).tone == "bad"
        hop = self._failure.get(row.timeline.row.pk)
        return hop is not None and hop.child_id == child.pk and child.status != Status.SUCCESS

    def _undo_step(self, parent: Timeline) -> list[Step]:
        """Returns a row for the workflow that runs the compensations, if there is one."""
        undo = self._access.undo_of(parent.row) if parent.page == parent.pages else None
        if undo is None:
            return []
        badge = display.undo_badge(undo)
        step = Step(None, _("Compensations"), [timeline.workflow_bar(undo, self._now)])
        step.child_id, step.child, step.failed = undo.pk, undo, badge.tone == "bad"
        return [step]

    def _add_toggles(self, page: int | None) -> None:
        for row in self.rows:
            if row.toggle:
                others = [key for key in self._open if not f"{key}-".startswith(f"{row.key}-")]
                keys = others if row.opened else [*others, row.key]
                row.toggle = urlencode({"open": ",".join(keys)} | ({"page": page} if page else {}))

    def _lay_out_bars(self) -> None:
        bars = [bar for row in self.rows for bar in row.step.bars]
        self.start = min((bar.start for bar in bars), default=self._now)
        self.length = max((bar.end for bar in bars), default=self._now) - self.start
        scale = _WIDTH / max(self.length, 1)
        for bar in bars:
            bar.width = max(round((bar.end - bar.start) * scale), _MIN_BAR_WIDTH)
            bar.x = min(round((bar.start - self.start) * scale), _WIDTH - bar.width)
