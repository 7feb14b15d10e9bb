"""This package defines the engine's tables as Django models.

You can query them freely. To change a workflow, use the functions in ``dbos_django``.

Start with ``workflows``, which has the row for each workflow, and ``history``, which has its
checkpoints. ``messaging``, ``queues`` and ``schedules`` hold those features' tables, and ``engine``
holds the tables of workers and waits. Many tables and columns have the same names as in DBOS
Transact, so that its clients can use them.
"""

# Import this first. dumpdata writes the models in the order of their definition, and foreign keys
# to WorkflowStatus are checked immediately, so loaddata needs its rows before the others.
from .workflows import WorkflowInput, WorkflowOutput, WorkflowQuerySet, WorkflowStatus

# isort: split

from .engine import AbandonedAttempt, Waiter, WakeUp, Worker
from .history import JournalRow, OperationOutput, StepAttempt
from .maps import MapCall
from .messaging import Notification, StreamDraft, StreamValue, WorkflowEvent, WorkflowEventHistory
from .queues import QueueState, RateUse
from .receipts import Receipt
from .schedules import Schedule, ScheduleQuerySet

__all__ = [
    "AbandonedAttempt",
    "JournalRow",
    "MapCall",
    "Notification",
    "OperationOutput",
    "QueueState",
    "RateUse",
    "Receipt",
    "Schedule",
    "ScheduleQuerySet",
    "StepAttempt",
    "StreamDraft",
    "StreamValue",
    "Waiter",
    "WakeUp",
    "Worker",
    "WorkflowEvent",
    "WorkflowEventHistory",
    "WorkflowInput",
    "WorkflowOutput",
    "WorkflowQuerySet",
    "WorkflowStatus",
]
