"""The engine's tables. Read them freely; change them through the calls in ``dbos_django``."""

# First, because dumpdata keeps this order and the foreign keys to it are immediate.
from .workflows import WorkflowInput, WorkflowOutput, WorkflowQuerySet, WorkflowStatus

# isort: split

from .engine import Waiter, WakeUp, Worker
from .history import OperationOutput, StepAttempt
from .messaging import Notification, StreamValue, WorkflowEvent, WorkflowEventHistory
from .queues import QueueState, RateUse
from .schedules import Schedule, ScheduleQuerySet

__all__ = [
    "Notification",
    "OperationOutput",
    "QueueState",
    "RateUse",
    "Schedule",
    "ScheduleQuerySet",
    "StepAttempt",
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
