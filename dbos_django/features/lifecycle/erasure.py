"""Erases a subject: deletes the workflows and the schedules that are about it.

A *subject* is what a workflow was started about, such as a user.
"""

from typing import TYPE_CHECKING

from ...db.planner import FEW, force_indexes
from ...db.statements import Database
from ...engine import operations
from ...engine.durable_call import DurableCall, sync_form
from ...status import StepName
from . import deleting
from .deleting import delete_many
from .targets import Targets

if TYPE_CHECKING:
    from ...models import ScheduleQuerySet, WorkflowQuerySet


async def _erase(
    call: DurableCall, workflows: "WorkflowQuerySet", schedules: "ScheduleQuerySet"
) -> tuple[int, int]:
    """Deletes both in one transaction. Returns the numbers of workflows and of schedules."""
    targets = Targets(call, "delete", workflows)

    def work(db: Database) -> int | tuple[int, int]:
        # The schedules go first. Deleting one waits for a tick that is firing, so the workflow
        # which that tick starts is found below.
        stopped = schedules.all().delete()[0]
        ids = targets.ids()
        with force_indexes(db, len(ids) > FEW):
            if found := targets.lock_to_delete(db, ids, children=False):
                deleting.delete_locked(db, found)
        # An ordinary delete records a single count under the same step name. A replay may find
        # either form here, so both are accepted below.
        return (len(found), stopped) if stopped else len(found)

    counts = await operations.write(call, StepName.DELETE, work)
    return (counts, 0) if isinstance(counts, int) else counts


erase = sync_form(_erase)


def delete_queryset(workflows: "WorkflowQuerySet") -> tuple[int, int]:
    """Implements a workflow queryset's ``delete()``. Returns the same two counts as ``erase``."""
    schedules = workflows.schedules_to_erase()
    return (delete_many(workflows), 0) if schedules is None else erase(workflows, schedules)
