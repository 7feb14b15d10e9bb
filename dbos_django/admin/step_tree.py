"""Joins a workflow's timeline and those of its opened children into one list, on one time axis.

The page's address says which children are open, as in ``?open=4,4-2``: the child of step 4, and
that child's child of step 2. So a refresh keeps them open, and so does a link to the page.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from django.utils.http import urlencode
from django.utils.translation import gettext as _

from ..inspection import clock, maps
from ..inspection.failure_path import Hop
from ..models import OperationOutput, WorkflowStatus
from ..status import BUILT_IN, BUILT_IN_WORKFLOW, LIVE
from . import display, timeline
from .access import Access
from .timeline import Step, Timeline

#: Each open child costs a few queries, so only this many are shown.
MAX_OPEN = 20
#: A map's items, and the children that steps have started, have no row in the history. This many
#: of each are shown. The latter are looked for among this many children.
_EXTRA_ROWS, _CHILDREN_SEARCHED = 10, 200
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
    #: The status of its child, on the row at which that can be opened.
    badge: display.Badge | None = None
    can_open: bool = False
    is_open: bool = False
    #: The query string that opens or closes it.
    toggle: str = ""
    #: The timeline of the step's child, if that is open.
    opened: Timeline | None = None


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
        steps = {str(step.id or "running"): step for step in parent.steps}
        if parent.page == parent.pages:
            steps |= self._started_by_steps(parent.row) | self._undo(parent.row)
        return self._expanded(steps, parent, path)

    def _expanded(self, steps: dict[str, Step], owner: Timeline, path: list[str]) -> Iterator[Row]:
        """Yields a row for each step, followed by the rows that are open under it."""
        seen = set()
        for key, step in steps.items():
            own, child = [*path, key], step.child
            yield (row := Row(step, owner, "-".join(own), len(path)))
            # A child has a row for its start and one for its result. It opens under the first.
            if child and child.pk not in seen and self._access.can_view(child):
                seen.add(child.pk)
                row.badge = display.undo_badge(child) if key == "undo" else display.badge(child)
                if self._opens(row):
                    row.opened = self._timeline(child)
                    yield from self._rows(row.opened, own)
            elif step.map and step.map.total and self._opens(row):
                ids = maps.first_items(step.map.id, _EXTRA_ROWS)
                items = self._access.workflows.in_bulk(ids)
                yield from self._expanded(self._as_steps(map(items.get, ids)), owner, own)

    def _opens(self, row: Row) -> bool:
        """Makes a row one that can be opened, and returns whether it is."""
        row.can_open = True
        if row.key in self._asked if self._asked is not None else self._leads_to_trouble(row):
            row.is_open = len(self._open) < MAX_OPEN
            self.is_cut_short |= not row.is_open
            self._open += [row.key] * row.is_open
        return row.is_open

    def _leads_to_trouble(self, row: Row) -> bool:
        step, owner = row.step, row.timeline.row
        if step.map:
            return step.map.failed > 0 and (step.failed or step.waiting)
        if step.child_id == owner.undo_id:
            return step.failed
        hop = self._failure.get(owner.pk)
        return hop is not None and hop.child_id == step.child_id and hop.child_id in self._failure

    def _as_steps(self, children: Iterable[WorkflowStatus | None]) -> dict[str, Step]:
        """Makes a row for each child that has no place in the history, under a lasting key."""
        return {
            f"c{child.position}": self._step_for(child, child.name or "")
            for child in children
            if child and self._access.can_view(child)
        }

    def _step_for(self, child: WorkflowStatus, name: str) -> Step:
        bars = [timeline.workflow_bar(child, self._now)]
        return Step(None, name, bars, child_id=child.pk, child=child)

    def _started_by_steps(self, row: WorkflowStatus) -> dict[str, Step]:
        children = WorkflowStatus.objects.filter(parent_workflow_id=row.pk)
        # With any other order, Postgres would read every child of a huge fan-out.
        some = children.order_by("parent_workflow_id").values_list("pk", "call_id")
        ids = {id for id, call_id in some[:_CHILDREN_SEARCHED] if not call_id} - {row.undo_id}
        starts = OperationOutput.objects.filter(child_workflow_id__in=ids).order_by()
        starts = starts.exclude(function_name__startswith=BUILT_IN)
        ids -= {
            id
            for id, by in starts.values_list("child_workflow_id", "workflow_uuid")
            if by == row.pk
        }
        found = self._access.workflows.filter(pk__in=ids).exclude(
            name__startswith=BUILT_IN_WORKFLOW
        )
        return self._as_steps(found.order_by("position")[:_EXTRA_ROWS])

    def _undo(self, row: WorkflowStatus) -> dict[str, Step]:
        """Returns a row for the workflow that runs the compensations, if there is one."""
        if (undo := self._access.undo_of(row)) is None:
            return {}
        step = self._step_for(undo, _("Compensations"))
        step.failed = display.undo_badge(undo).tone == "bad"
        return {"undo": step}

    def _add_toggles(self, page: int | None) -> None:
        for row in self.rows:
            if row.can_open:
                others = [key for key in self._open if not f"{key}-".startswith(f"{row.key}-")]
                keys = others if row.is_open else [*others, row.key]
                row.toggle = urlencode({"open": ",".join(keys)} | ({"page": page} if page else {}))

    def _lay_out_bars(self) -> None:
        bars = [bar for row in self.rows for bar in row.step.bars]
        self.start = min((bar.start for bar in bars), default=self._now)
        self.length = max((bar.end for bar in bars), default=self._now) - self.start
        scale = _WIDTH / max(self.length, 1)
        for bar in bars:
            bar.width = max(round((bar.end - bar.start) * scale), _MIN_BAR_WIDTH)
            bar.x = min(round((bar.start - self.start) * scale), _WIDTH - bar.width)
