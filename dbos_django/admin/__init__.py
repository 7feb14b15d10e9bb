"""Adds the console to the Django admin: the pages for workflows, queues, schedules and workers.

Each ``*_admin`` module holds one model admin. They build on ``base``, and every change that they
offer is an ``actions.Action``, which ``confirmation`` carries out.
"""

from django.contrib import admin

from ..models import QueueState, Schedule, Worker, WorkflowStatus
from .queue_admin import QueueAdmin
from .schedule_admin import ScheduleAdmin
from .worker_admin import WorkerAdmin
from .workflow_admin import WorkflowAdmin
from .workflows_mixin import WorkflowsMixin

__all__ = [
    "QueueAdmin",
    "ScheduleAdmin",
    "WorkerAdmin",
    "WorkflowAdmin",
    "WorkflowsMixin",
    "register",
]


def register(site: admin.AdminSite) -> None:
    """Registers the console on a custom admin site. The default site has it already."""
    site.register(WorkflowStatus, WorkflowAdmin)
    site.register(QueueState, QueueAdmin)
    site.register(Schedule, ScheduleAdmin)
    site.register(Worker, WorkerAdmin)


register(admin.site)
