"""The operator's console, inside Django's admin."""

from django.contrib import admin

from ..models import QueueState, Schedule, Worker, WorkflowStatus
from .queues import QueueAdmin
from .schedules import ScheduleAdmin
from .subjects import WorkflowsMixin
from .workers import WorkerAdmin
from .workflows import WorkflowAdmin

__all__ = [
    "QueueAdmin",
    "ScheduleAdmin",
    "WorkerAdmin",
    "WorkflowAdmin",
    "WorkflowsMixin",
    "register",
]


def register(site: admin.AdminSite) -> None:
    """Adds the console to an admin site. The default site has it already."""
    site.register(WorkflowStatus, WorkflowAdmin)
    site.register(QueueState, QueueAdmin)
    site.register(Schedule, ScheduleAdmin)
    site.register(Worker, WorkerAdmin)


register(admin.site)
