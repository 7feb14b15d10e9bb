"""Builds Django's ``TaskResult`` from what is stored about a task's workflow."""

from __future__ import annotations

from dataclasses import fields
from datetime import datetime
from typing import Any, ParamSpec, TypeVar

import orjson
from django.conf import settings
from django.utils import timezone

from .. import arguments, serialization
from ..engine.outcomes import Outcome
from ..errors import RemoteError
from ..features.results import WorkflowResult
from ..inspection.task_rows import Stored
from ..serialization import classes
from ..status import LIVE, Status
from .framework import Task, TaskError, TaskResult, TaskResultStatus

P = ParamSpec("P")
T = TypeVar("T")

_DEFAULT_BACKEND = "default"
# A row names only the last worker that claimed it, so earlier attempts get this id.
_EARLIER_WORKER = "unknown"


class StoredError(TaskError):
    """A stored error is a ``TaskError`` that finds its exception class without importing."""

    @property
    def exception_class(self) -> type[BaseException]:
        """Overrides Django's version, which would import any module that the stored text names."""
        module, _, name = self.exception_class_path.rpartition(".")
        while module:
            found = classes.find(f"{module}:{name}")
            if found is not None and issubclass(found, BaseException):
                return found
            module, _, outer = module.rpartition(".")
            name = f"{outer}.{name}"
        return RemoteError


def error_of(text: str | None, format: str | None) -> TaskError:
    record = serialization.describe_error(text, format)
    traceback = record.traceback or f"{record.name}: {record.message}\n"
    return StoredError(exception_class_path=record.path, traceback=traceback)


def moment(epoch_ms: int | None) -> datetime | None:
    """Converts a stored time to a datetime, which is naive if ``USE_TZ`` is off."""
    if epoch_ms is None:
        return None
    aware = arguments.from_epoch_ms(epoch_ms)
    return aware if settings.USE_TZ else timezone.make_naive(aware, timezone.get_default_timezone())


def worker_ids(attempts: int, last: str | None) -> list[str]:
    """Returns one worker id for each attempt, which is how Django counts attempts."""
    return [*[_EARLIER_WORKER] * (attempts - 1), last or _EARLIER_WORKER] if attempts else []


def attributes_of(task: Task[..., Any], backend: str) -> str | None:
    """Returns, as JSON, the task's options that have no column. Most tasks have none."""
    kept = {}
    if backend != _DEFAULT_BACKEND:
        kept["backend"] = backend
    if task.run_after is not None:
        kept["run_after"] = task.run_after.isoformat()
    return orjson.dumps(kept).decode() if kept else None


def as_enqueued(
    task: Task[..., Any], queue: str, priority: int, attributes: str | None
) -> Task[..., Any]:
    """Returns the task with the options that it was enqueued with."""
    kept = orjson.loads(attributes) if attributes else {}
    try:
        run_after = datetime.fromisoformat(kept["run_after"]) if "run_after" in kept else None
    except (TypeError, ValueError):  # set_attributes() can put anything there.
        run_after = None
    backend = kept.get("backend", _DEFAULT_BACKEND)
    if not isinstance(backend, str) or backend not in settings.TASKS:
        backend = task.backend
    options = {
        "queue_name": queue,
        "priority": -priority,
        "run_after": run_after,
        "backend": backend,
    }
    if all(getattr(task, name) == value for name, value in options.items()):
        return task
    # Copy the task without using(). That would raise an error if the queue has since been removed
    # from the settings, and the task's result could then not be read.
    other = object.__new__(type(task))
    return change(other, **{f.name: getattr(task, f.name) for f in fields(task)} | options)


def change(frozen: T, **values: object) -> T:
    """Sets fields on one of Django's frozen dataclasses, and returns it."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
    return frozen


def new_result(
    task: Task[P, T], id: str, args: Any, kwargs: Any, enqueued_at: datetime | None
) -> TaskResult[P, T]:
    """Builds the result of a task that has not started."""
    return TaskResult(
        task=task,
        id=id,
        status=TaskResultStatus.READY,
        enqueued_at=enqueued_at,
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def finish(result: TaskResult[..., Any], outcome: Outcome, ended_at: int | None) -> None:
    """Fills in a result with the return value or the error of a task that has ended."""
    change(result, finished_at=moment(ended_at))
    if outcome.error is None:
        change(result, status=TaskResultStatus.SUCCESSFUL, _return_value=outcome.decode())
    else:
        errors = [error_of(outcome.error, outcome.format)]
        change(result, status=TaskResultStatus.FAILED, errors=errors)


def stored_result(task: Task[..., Any], id: str, row: Stored) -> TaskResult[..., Any]:
    """Builds a task's result from its workflow's row."""
    args, kwargs = serialization.load_arguments(row.inputs, row.input_format)
    task = as_enqueued(task, row.queue, row.priority, row.attributes)
    result = new_result(task, id, args, kwargs, moment(row.created_at))
    running = row.status == Status.PENDING
    change(
        result,
        status=TaskResultStatus.RUNNING if running else TaskResultStatus.READY,
        started_at=moment(row.started_at),
        last_attempted_at=moment(row.updated_at if running and row.claims > 1 else row.started_at),
        worker_ids=worker_ids(row.claims, row.worker),
    )
    if row.status not in LIVE:
        ending = row.status, row.reason, row.ended_at, None, row.output, row.error, row.format
        finish(result, WorkflowResult(id, *ending).outcome(), row.ended_at)
    return result
