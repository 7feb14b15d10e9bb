"""``DurableBackend``: enqueues Django tasks as workflows, and looks up their results."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, ParamSpec, TypeVar

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone
from django.utils.module_loading import autodiscover_modules

from .. import arguments
from ..engine import definitions, operations
from ..engine.backoff import retry_policy
from ..engine.durable_call import DurableCall, drive
from ..errors import InvalidArgument
from ..features.queues import limits
from ..features.start.starter import Options, Starter
from ..inspection import task_rows
from ..status import StepName
from . import results
from .framework import (
    BaseTaskBackend,
    Task,
    TaskResult,
    TaskResultDoesNotExist,
    normalize_json,
    signals,
)
from .running import TaskDefinition, register

P = ParamSpec("P")
R = TypeVar("R")


class DurableBackend(BaseTaskBackend):
    """This task backend stores each task as a workflow, which ``runworkflows`` then runs."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        definitions.implied_queues.update(map(limits.queue_name, self.queues))
        try:
            # The options are those of a step. Settings are often written in capitals.
            options = {str(key).lower(): value for key, value in self.options.items()}
            self.retry_policy = retry_policy(**options)
        except InvalidArgument as error:
            raise ImproperlyConfigured(f"TASKS[{alias!r}]['OPTIONS']: {error}") from None

    @classmethod
    def discover(cls) -> None:
        """Imports each app's ``tasks.py`` and registers the tasks in it.

        A worker must know its tasks in advance, because it never imports a module that a database
        row names.
        """
        autodiscover_modules("tasks")
        for app in apps.get_app_configs():
            # Register other backends' tasks too, because using(backend=...) can send them here.
            module = sys.modules.get(f"{app.name}.tasks")
            for value in list(vars(module).values()) if module else ():
                if issubclass(type(value), Task):
                    register(value, cls)

    def validate_task(self, task: Task[..., Any]) -> None:
        """Checks a task and registers it. Django calls this whenever a task is defined."""
        super().validate_task(task)
        register(task, type(self))
        if not self.queues:  # QUEUES = [] allows every name.
            definitions.implied_queues.add(limits.queue_name(task.queue_name))

    def enqueue(self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        return drive(self._enqueue(DurableCall("enqueue", is_async=False), task, args, kwargs))

    async def aenqueue(self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        call = DurableCall("aenqueue", is_async=True)
        return await call.result(self._enqueue(call, task, args, kwargs))

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        return drive(self._get_result(DurableCall("get_result", is_async=False), result_id))

    async def aget_result(self, result_id: str) -> TaskResult[..., Any]:
        call = DurableCall("aget_result", is_async=True)
        return await call.result(self._get_result(call, result_id))

    async def _enqueue(
        self, call: DurableCall, task: Task[P, R], args: Any, kwargs: Any
    ) -> TaskResult[P, R]:
        self.validate_task(task)
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        options = Options(
            queue=task.queue_name,
            # In Django a larger priority runs first, while in a queue a smaller one does.
            priority=-int(task.priority) or None,
            delay=arguments.span_or_moment(task.run_after, "run_after"),
            attributes=results.attributes_of(task, self.alias),
        )
        run = call.run
        is_replay = run is not None and call.id in run.history.steps
        handle = await Starter(call, task.module_path, None, options).one(tuple(args), kwargs)
        result = results.new_result(task, handle.id, args, kwargs, timezone.now())
        enqueued, sender = signals.task_enqueued, type(self)
        if run is not None:
            # In a body, the signal is sent only the first time, and not on each replay.
            if not is_replay:
                run.host.report(partial(_send_enqueued_signal, sender, result))
        elif call.is_async:
            await enqueued.asend(sender, task_result=result)
        else:
            enqueued.send(sender, task_result=result)
        return result

    async def _get_result(self, call: DurableCall, result_id: str) -> TaskResult[..., Any]:
        try:
            id = arguments.workflow_id(result_id)
        except InvalidArgument as error:
            raise TaskResultDoesNotExist(str(error)) from None
        found = await operations.read(call, StepName.STATUS, lambda db: task_rows.read(db, id))
        if found is None:
            raise TaskResultDoesNotExist(f"There is no task with the id {id!r}.")
        row = task_rows.Stored(*found)
        if not isinstance(definition := definitions.workflows.get(row.name), TaskDefinition):
            raise TaskResultDoesNotExist(
                f"The id {id!r} belongs to {row.name}, which is not a task that this process has "
                "imported. Define tasks in an app's tasks.py."
            )
        return results.stored_result(definition.task, id, row)


def _send_enqueued_signal(sender: type, result: TaskResult[..., Any]) -> None:
    signals.task_enqueued.send_robust(sender, task_result=result)
