"""Decides what a stored reference to a model instance is, according to where the code is.

| In        | It is                                                                        |
|-----------|------------------------------------------------------------------------------|
| A body    | A ``ModelReference``, which has no fields                                    |
| A step    | An instance that is loaded for that attempt, and locked in a ``@transaction`` |
| Elsewhere | An instance that is loaded when the value is read                            |
"""

import dataclasses
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db.models import Model

from ..conf import config
from ..serialization import instances
from ..serialization.references import Engine, ModelReference, Row
from .definitions import StepDefinition
from .run import WorkflowRun
from .scope import RunningStep
from .thread_origins import where

T = TypeVar("T")

#: This changes whenever the process reads a stored reference. Code that finds it unchanged after
#: reading a value need not search that value for references.
latest_read = object()


def _note_reference() -> None:
    global latest_read  # noqa: PLW0603
    latest_read = object()
    if (scope := where()) is not None:
        (scope if isinstance(scope, WorkflowRun) else scope.run).has_references = True


def _instance_for(reference: ModelReference) -> Model | None:
    scope, row = where(), reference._dbos_row
    if isinstance(scope, WorkflowRun):
        return None
    if scope is not None:
        if scope.instances is None:
            scope.instances = {}
        if row not in scope.instances:
            scope.instances.update(_load_for(scope, {row}))
        return scope.instances[row]
    if reference._dbos_instance is None:
        loaded = instances.load([row], must_exist=False)[row]
        object.__setattr__(reference, "_dbos_instance", loaded)
    return reference._dbos_instance


Engine.note_reference, Engine.instance_for = _note_reference, _instance_for


def _load_for(attempt: RunningStep, rows: set[Row]) -> dict[Row, Model]:
    # Without the lock, two transactions could load one row, and the second to save it would undo
    # the changes of the first.
    lock_on = config().database if attempt.transactional else None
    return instances.load(rows, must_exist=True, lock_on=lock_on)


def loading(step: StepDefinition) -> StepDefinition:
    """Returns a copy of a step that loads its arguments' references each time that it is called.

    The function is searched too, since it may be a method that is bound to a reference.
    """

    def bind(parts: tuple[Any, ...], rows: set[Row]) -> Callable[[], Any]:
        if isinstance(attempt := where(), RunningStep):
            # A transaction that runs again after a conflict must not keep the earlier instances.
            attempt.instances = _load_for(attempt, rows)
            parts = instances.replace(parts, attempt.instances) if rows else parts
        fn, args, kwargs = parts
        return partial(fn, *args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        parts = step.fn, args, kwargs
        return bind(parts, instances.rows_in(parts))()

    async def acall(*args: Any, **kwargs: Any) -> Any:
        parts = step.fn, args, kwargs
        rows = instances.rows_in(parts)
        return await (await sync_to_async(bind)(parts, rows) if rows else bind(parts, rows))()

    return dataclasses.replace(step, fn=acall if step.is_async else call)


async def with_instances(
    work: Awaitable[T], offload: Callable[[Callable[[], Any]], Awaitable[Any]]
) -> T:
    """Awaits a call that was not made by a body, and loads the references in its result."""
    before = latest_read
    value = await work
    if latest_read is not before and (rows := instances.rows_in(value)):
        value = instances.replace(
            value, await offload(partial(instances.load, rows, must_exist=False))
        )
    return value
