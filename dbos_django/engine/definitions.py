"""The workflows, steps and queues that this process's code defines."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, TypeAlias

from ..errors import BadSignature, InvalidArgument
from ..status import DEFAULT_QUEUE

RetryOn: TypeAlias = (
    type[BaseException] | tuple[type[BaseException], ...] | Callable[[Exception], bool]
)


@dataclass(kw_only=True, eq=False)
class Function:
    fn: Callable[..., Any]
    name: str
    is_async: bool
    _fitting: set[tuple[object, ...]] = field(default_factory=set, repr=False)

    @cached_property
    def origin(self) -> str:
        return f"{getattr(self.fn, '__module__', '')}.{getattr(self.fn, '__qualname__', self.name)}"

    def check_arguments(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> None:
        shape = (len(args), *kwargs)
        if shape in self._fitting:
            return
        signature = inspect.signature(self.fn)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BadSignature(
                f"The arguments do not fit {self.name}{signature}: {error}."
            ) from None
        if len(self._fitting) < 100:
            self._fitting.add(shape)


@dataclass(kw_only=True, eq=False)
class WorkflowDefinition(Function):
    aliases: tuple[str, ...] = ()
    queue: str | None = None
    #: Milliseconds from the first run, or else since the epoch.
    timeout: tuple[int | None, int | None] = (None, None)
    max_recoveries: int = 10
    #: The exceptions that mean that the code is wrong.
    pause_on: tuple[type[BaseException], ...] = ()
    #: The workflows that it starts become its children.
    has_children: bool = True


@dataclass(kw_only=True, eq=False)
class StepDefinition(Function):
    retries: int = 0
    retry_delay: float = 1
    backoff: float = 2
    max_retry_delay: float = 3600
    retry_on: RetryOn = Exception
    timeout: float | datetime | None = None
    #: The isolation level of a ``@transaction`` step. None for any other step.
    isolation: str | None = None


#: By name, and by each alias.
workflows: dict[str, WorkflowDefinition] = {}
#: By name, then by origin. Compensations are looked up here.
steps: dict[str, dict[str, StepDefinition]] = {}
#: Each declared queue's limits, as they are stored.
queues: dict[str, dict[str, Any]] = {}


def add_workflow(definition: WorkflowDefinition) -> None:
    names = (definition.name, *definition.aliases)
    for name in names:
        # The same origin again is a module that was reloaded.
        if (other := workflows.get(name)) and other.origin != definition.origin:
            raise InvalidArgument(
                f"{other.origin} and {definition.origin} both use the workflow name {name!r}. "
                "Give one of them another name=."
            )
    workflows.update(dict.fromkeys(names, definition))


def add_step(definition: StepDefinition) -> None:
    steps.setdefault(definition.name, {})[definition.origin] = definition


def find_step(name: str, origin: str) -> StepDefinition | None:
    """A step that has moved to another module is still found, if its name is unique."""
    named = steps.get(name, {})
    return named.get(origin) or (next(iter(named.values())) if len(named) == 1 else None)


#: Queues that exist with no ``Queue``, which can still give them limits. ``TASKS`` adds its own.
implied_queues = {DEFAULT_QUEUE}


def declared_queues() -> dict[str, dict[str, Any]]:
    return {name: {} for name in implied_queues.copy()} | queues
