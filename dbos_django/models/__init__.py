"""The engine's tables. Read them freely; change them through the calls in ``dbos_django``."""

from .engine import Waiter, WakeUp, Worker
from .history import OperationOutput, StepAttempt
from .messaging import Notification, StreamValue, WorkflowEvent, WorkflowEventHistory
from .queues import QueueState, RateUse
from .schedules import Schedule, ScheduleQuerySet
from .workflows import WorkflowInput, WorkflowOutput, WorkflowQuerySet, WorkflowStatus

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
