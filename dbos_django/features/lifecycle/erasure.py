"""Deleting everything that is about a subject: its schedules as well as its workflows."""

from typing import TYPE_CHECKING

from ...db.planner import FEW, by_index
from ...db.statements import Database
from ...engine import operations
from ...engine.durable_call import DurableCall, blocking
from ...status import StepName
from . import deleting
from .deleting import delete_many
from .targets import Targets

if TYPE_CHECKING:
    from ...models import ScheduleQuerySet, WorkflowQuerySet


async def _erase(
    call: DurableCall, workflows: "WorkflowQuerySet", schedules: "ScheduleQuerySet"
) -> tuple[int, int]:
    """Returns how many workflows and how many schedules it deleted, in one transaction."""
    targets = Targets(call, "delete", workflows)

    def work(db: Database) -> int | tuple[int, int]:
        # Schedules first. That waits for a tick that is firing, so its workflow is found below.
        stopped = schedules.all().delete()[0]
        ids = targets.ids()
        with by_index(db, len(ids) > FEW):
            if found := targets.lock_to_delete(db, ids, children=False):
                deleting.delete_locked(db, found)
        # A bare count is the checkpoint of any other delete, which a replay may meet here.
        return (len(found), stopped) if stopped else len(found)

    counts = await operations.write(call, StepName.DELETE, work)
    return (counts, 0) if isinstance(counts, int) else counts


erase = blocking(_erase)


def delete_queryset(workflows: "WorkflowQuerySet") -> tuple[int, int]:
    """What ``WorkflowStatus.objects.delete()`` does. Returns the two counts, as ``erase`` does."""
    schedules = workflows.schedules_to_erase()
    return (delete_many(workflows), 0) if schedules is None else erase(workflows, schedules)
