"""Works out what a fork or a rewind would do, without changing anything.

The admin and the command show this before they ask for confirmation.
"""

from typing import NamedTuple

from ...causes import CallMoved, Diverged
from ...db.django_connection import DjangoConnection
from ...inspection.stuck import is_blocked
from ...models import WorkflowStatus
from ..lifecycle.targets import Target
from . import restart_points, rewinding
from .restart_points import LAST_FAILURE, FromStep


class RepeatedWork(NamedTuple):
    """The finished steps and children that a rewind would run again."""

    total: int
    #: Empty if nothing is repeated.
    warning: str


def _target(row: WorkflowStatus) -> Target:
    return Target(row.pk, row.name or "", row.status or "", None, None, row.undo_id)


def resolve_points(rows: list[WorkflowStatus], from_step: FromStep) -> list[int]:
    """Returns each workflow's restart point, and raises what the fork or the rewind would."""
    step = restart_points.checked_step(from_step)
    return restart_points.resolve_steps(DjangoConnection(), list(map(_target, rows)), step)


def suggest_points(rows: list[WorkflowStatus]) -> list[int]:
    """Returns the step at which each workflow went wrong, as a restart point that is allowed."""
    # Without their undo ids, a point that is too late is not refused, and can be moved below.
    targets = [_target(row)._replace(undo_id=None) for row in rows]
    failures = restart_points.resolve_steps(DjangoConnection(), targets, LAST_FAILURE)
    latest = latest_allowed_points(rows)
    points = []
    for row, failure in zip(rows, failures, strict=True):
        point = failure
        if is_blocked(row) and isinstance(cause := row.current_cause, Diverged | CallMoved):
            point = cause.position
        points.append(min(point, latest.get(row.pk, point)))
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


def repeated_work(ids: list[str], points: list[int]) -> RepeatedWork:
    return RepeatedWork(*rewinding.repeated_work(DjangoConnection(), ids, points))


def children_to_cancel(id: str, point: int) -> list[str]:
    """Returns the live children that a rewind to this restart point would cancel."""
    points = restart_points.restart_points([id], [id], [point])
    started = rewinding.children_started_from(DjangoConnection(), points)
    live = WorkflowStatus.objects.live().filter(pk__in=started).order_by("position")
    return list(live.values_list("pk", flat=True))
