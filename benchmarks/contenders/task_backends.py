"""Two backends of ``django.tasks``, running the same task."""

import os
import sys
from importlib import import_module

from django.db import transaction

from . import TASK_BACKEND
from .base import TaskQueue
from .ours import Site


class Backend(Site, TaskQueue):
    path: str

    def __init__(self) -> None:
        os.environ[TASK_BACKEND] = self.path
        super().__init__()

    def enqueue(self, count: int) -> None:
        task = import_module("benchmarks.site.tasks").nothing
        with transaction.atomic():
            for _ in range(count):
                task.enqueue()


class OurTasks(Backend):
    path = "dbos_django.tasks.DurableBackend"
    busy = """
        SELECT EXISTS (SELECT FROM dbos_workflow_status WHERE status = 'ENQUEUED')
            OR EXISTS (SELECT FROM dbos_workflow_status WHERE status = 'PENDING')
    """
    succeeded = "SELECT count(*) FROM dbos_workflow_status WHERE status = 'SUCCESS'"
    seconds = """
        SELECT (max(completed_at) - min(started_at_epoch_ms)) / 1000.0 FROM dbos_workflow_status
    """


class TasksDb(Backend):
    path = "django_tasks_db.DatabaseBackend"
    _table = "django_tasks_database_dbtaskresult"
    busy = f"SELECT EXISTS (SELECT FROM {_table} WHERE status IN ('READY', 'RUNNING'))"
    succeeded = f"SELECT count(*) FROM {_table} WHERE status = 'SUCCESSFUL'"
    seconds = f"SELECT extract(epoch FROM max(finished_at) - min(started_at)) FROM {_table}"

    def worker_command(self, queue: str) -> list[str]:
        tuning = ["--interval=0.01", "--no-startup-delay"] if self.tuning else []
        return [sys.executable, "-m", "django", "db_worker", *tuning]
