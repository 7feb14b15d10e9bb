"""Works out what a fork or a rewind would do, without changing anything.

The admin and the command show this before they ask for confirmation.
"""

from typing import NamedTuple

from ...causes import CallMoved, Diverged
from ...db.django_connection import DjangoConnection
from ...db.statements import CALL_STATE, Statement
from ...formatting import counted
from ...inspection.stuck import is_blocked
from ...models import WorkflowStatus
from ...status import StepName
from ..lifecycle.targets import Target, read_trees
from . import restart_points, rewinding
from .restart_points import LAST_FAILURE, RESTART_POINTS, FromStep, source_rows


class RepeatedWork(NamedTuple):
    """The finished steps and children that a fork or a rewind would run again."""

    steps: int
    children: int
    #: How many of the children had succeeded.
    succeeded: int
    #: The names of a few of the steps.
    names: list[str]

    @property
    def total(self) -> int:
        return self.steps + self.children

    @property
    def warning(self) -> str:
        """What the command says before a rewind. It is empty if nothing is repeated."""
        parts = [f"runs {counted(self.steps, 'step')} that succeeded again"] * bool(self.steps)
        if self.children:
            started = counted(self.children, "child workflow")
            done = f", of which {self.succeeded:,} had succeeded" * bool(self.succeeded)
            parts.append(f"starts {started} anew from step 1{done}")
        warning = (
            f"This rewind repeats finished work: it {', and '.join(parts)}. To run only what "
            "failed, use retry."
        )
        return warning if parts else ""


def _target(row: WorkflowStatus) -> Target:
    return Target(row.pk, row.name or "", row.status or "", None, None, row.undo_id)


def resolve_points(rows: list[WorkflowStatus], from_step: FromStep) -> list[int]:
    """Returns each workflow's restart point, and raises what the fork or the rewind would."""
    step = restart_points.checked_step(from_step)
    return restart_points.resolve_steps(DjangoConnection(), list(map(_target, rows)), step)


def suggest_points(rows: list[WorkflowStatus]) -> list[int]:
    """Returns the step at which each workflow went wrong, as a restart point that is allowed."""
    landmarks = restart_points.read_landmarks(DjangoConnection(), [row.pk for row in rows], None)
    latest = latest_allowed_points(rows)
    points = []
    for row in rows:
        point = restart_points.step_for(landmarks[row.pk], LAST_FAILURE)
        if is_blocked(row) and isinstance(cause := row.current_cause, Diverged | CallMoved):
            point = cause.position
        points.append(
            min(point, latest.get(row.pk, point), landmarks[row.pk].first_redacted or point)
        )
    return points


def latest_allowed_points(rows: list[WorkflowStatus]) -> dict[str, int]:
    """Returns, by id, the first step that has been compensated. No later restart is allowed.

    A workflow that has had no step compensated is left out.
    """
    if not (ids := [row.pk for row in rows if row.undo_id]):
        return {}
    landmarks = restart_points.read_landmarks(DjangoConnection(), ids, None)
    return {
        id: marks.first_compensated for id, marks in landmarks.items() if marks.first_compensated
    }


# Of the engine's own calls, only those count that tell another workflow something. Nobody would
# notice the others repeating.
_REPEATED = Statement(
    "repeated_work",
    f"""
    WITH point AS (SELECT * FROM {RESTART_POINTS}),
    -- The items of a map are in no checkpoint, and many may have succeeded although the map failed.
    items AS (
        SELECT count(*) AS succeeded FROM dbos_workflow_status
        WHERE {CALL_STATE} = 'SUCCESS' AND call_id = ANY(ARRAY(
            SELECT call_id FROM {source_rows("dbos_step_attempts")}
            WHERE function_id >= point.step AND function_name = '{StepName.MAP}'
        ))
    )
    SELECT count(*) FILTER (WHERE child_workflow_id IS NULL),
        (SELECT succeeded FROM items) + count(child_workflow_id),
        (SELECT succeeded FROM items) + count(*) FILTER (WHERE (
            SELECT status = 'SUCCESS' FROM dbos_workflow_status
            WHERE workflow_uuid = child_workflow_id
        )),
        coalesce(to_json(
            (array_agg(DISTINCT function_name) FILTER (WHERE child_workflow_id IS NULL))[:10]
        ), '[]')
    FROM {source_rows("dbos_operation_outputs")}
    WHERE function_id >= point.step AND error IS NULL AND superseded IS NOT TRUE AND (
        NOT starts_with(function_name, 'DBOS.')
        OR function_name IN (
            '{StepName.SEND}', '{StepName.SEND_MANY}', '{StepName.ASK}', '{StepName.MAP}'
        )
    )
    """,
)


def repeated_work(ids: list[str], points: list[int]) -> RepeatedWork:
    restarts = restart_points.restart_points(ids, ids, points)
    return RepeatedWork(*DjangoConnection().run(_REPEATED, points=restarts)[0])


def trees_started_from(points: dict[str, int]) -> list[Target]:
    """Returns the children that were started from these restart points on, and their descendants.

    A fork or a rewind starts them anew, and a rewind also cancels those that are live.
    """
    db, ids = DjangoConnection(), list(points)
    restarts = restart_points.restart_points(ids, ids, list(points.values()))
    return read_trees(db, list(rewinding.children_started_from(db, restarts)), to_cancel=True)
