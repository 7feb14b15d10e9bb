"""Follows a failure down a tree of workflows, to the place where it began."""

from collections.abc import Callable
from typing import NamedTuple

from ..models import OperationOutput, StepAttempt, WorkflowStatus
from ..status import Status, StepName
from . import stuck

#: The search ends this far down.
_MAX_DEPTH = 50


class Hop(NamedTuple):
    """A hop is one workflow on a failure's way up, and the call in it that raised the exception."""

    row: WorkflowStatus
    #: These are None if no call raised it, as when the body did or the workflow was cancelled.
    step_id: int | None = None
    step_name: str | None = None
    #: The workflow whose result the call was waiting for.
    child_id: str | None = None


def failure_path(row: WorkflowStatus, find: Callable[[str], WorkflowStatus | None]) -> list[Hop]:
    """Returns the hops from this workflow down to the origin, or none if it has not failed.

    If several children failed together, it follows the first. ``find`` looks up a child.
    """
    path = [_hop(row)] if stuck.has_failed(row) else []
    while path and len(path) < _MAX_DEPTH and (id := path[-1].child_id):
        child = find(id)
        if child is None or not (stuck.has_failed(child) or child.status == Status.CANCELLED):
            break
        path.append(_hop(child))
    return path


def failed_steps(id: str, limit: int) -> list[str]:
    """Returns the names of a workflow's first failed steps."""
    failed = OperationOutput.objects.filter(workflow_uuid=id, error__isnull=False)
    return list(failed.values_list("function_name", flat=True)[:limit])


def _hop(row: WorkflowStatus) -> Hop:
    if row.error_type is None or row.status == Status.CANCELLED:
        return Hop(row)
    failed = OperationOutput.objects.filter(workflow_uuid=row.pk, error__isnull=False)
    failed = failed.exclude(superseded=True)
    columns = ("function_id", "function_name", "child_workflow_id")
    found = None
    if traced := (row.failure or {}).get("steps"):
        found = failed.filter(function_id__in=traced[:100]).values_list(*columns).first()
    if found is None and row.failed_step:  # A worker of the first release saves no trace.
        found = failed.filter(function_name=row.failed_step).values_list(*columns).last()
    if found is None:
        return Hop(row, step_name=row.failed_step)
    position, name, child = found
    if name not in (StepName.RESULT, StepName.SELECT):
        child = _child_that_did_the_work(row, position)
    return Hop(row, position, name, child)


def _child_that_did_the_work(row: WorkflowStatus, position: int) -> str | None:
    """Returns the job of a failed step on a queue, or the first failed item of a map."""
    if not (awaited := (row.failure or {}).get("awaited")):
        return None
    call = StepAttempt.objects.filter(workflow_uuid=row.pk, function_id=position, attempt=0)
    children = WorkflowStatus.objects.filter(
        pk__in=awaited[:100], call_id__in=call.values("call_id")
    )
    return children.order_by("position").values_list("pk", flat=True).first()
