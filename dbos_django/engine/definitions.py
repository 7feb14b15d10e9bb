"""Holds the registry of the workflows, steps and queues that this process's code defines."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from .. import signatures
from ..errors import BadSignature, InvalidArgument
from ..status import DEFAULT_QUEUE
from .backoff import RetryPolicy


@dataclass(kw_only=True, eq=False)
class Function:
    """A function that has been decorated as a workflow or a step."""

    fn: Callable[..., Any]
    name: str
    is_async: bool
    #: A cache for ``check_arguments``. A shape is the count of positional arguments and the
    #: keywords.
    _valid_shapes: set[tuple[object, ...]] = field(default_factory=set, repr=False)

    @cached_property
    def origin(self) -> str:
        """The function's dotted path, which can differ from the ``name`` that is stored."""
        return f"{getattr(self.fn, '__module__', '')}.{getattr(self.fn, '__qualname__', self.name)}"

    @cached_property
    def first_parameter(self) -> str | None:
        return next(iter(signatures.signature(self.fn).parameters), None)

    def first_argument(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> object:
        """Returns the value of the function's first parameter in a call, or None."""
        return args[0] if args else kwargs.get(self.first_parameter or "")

    @property
    def supplied_parameters(self) -> int:
        """How many of its first parameters get their values from the engine, not from a caller."""
        return 0

    def check_arguments(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> None:
        """Raises ``BadSignature`` if the function cannot be called with these arguments."""
        shape = (len(args), *kwargs)
        if shape in self._valid_shapes:
            return
        signature = signatures.signature(self.fn)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BadSignature(
                f"The arguments do not fit {self.name}{signature}: {error}."
            ) from None
        if len(self._valid_shapes) < 100:
            self._valid_shapes.add(shape)


@dataclass(kw_only=True, eq=False)
class WorkflowDefinition(Function):
    """A function with the options of its ``@workflow`` decorator."""

    aliases: tuple[str, ...] = ()
    queue: str | None = None
    #: Either a duration from the first run or a time since the epoch, both in milliseconds.
    timeout: tuple[int | None, int | None] = (None, None)
    max_recoveries: int = 10
    #: The exception types that indicate a bug in the code.
    pause_on: tuple[type[BaseException], ...] = ()
    #: True if it is defined in a class and takes ``self``.
    is_method: bool = False
    #: True if it runs one at a time for each model instance, which is its first argument.
    exclusive: bool = False
    #: True if the workflows that it starts become its children.
    has_children: bool = True
    #: Set if it is a job, whose whole body is this step.
    step: "StepDefinition | None" = None


@dataclass(kw_only=True, eq=False)
class StepDefinition(Function):
    """A function with the options of its ``@step`` or ``@transaction`` decorator."""

    retry: RetryPolicy = field(default_factory=RetryPolicy)
    queue: str | None = None
    #: The workflow that runs it by itself. None if it is defined inside a running workflow.
    job: WorkflowDefinition | None = field(default=None, repr=False)
    timeout: float | datetime | None = None
    #: The isolation level of a ``@transaction`` step. None for any other step.
    isolation: str | None = None
    #: Each attempt runs in a process of its own, which may grow by ``max_memory`` bytes.
    isolate: bool = False
    max_memory: int | None = None
    #: True if the function is sync but wraps an async one. See ``wrapped_async``.
    wraps_async: bool = False

    @property
    def may_isolate(self) -> bool:
        return self.isolate or (self.timeout is not None and self.isolation is None)


#: Every workflow and job, under its name and under each of its aliases.
workflows: dict[str, WorkflowDefinition] = {}
#: The names that several steps share, which therefore stand for no job.
_ambiguous: set[str] = set()
#: Every step, by name and then by origin. Compensations are looked up here.
steps: dict[str, dict[str, StepDefinition]] = {}
#: Each declared queue's limits, as they are stored.
queues: dict[str, dict[str, Any]] = {}


def add_workflow(definition: WorkflowDefinition) -> None:
    names = (definition.name, *definition.aliases)
    for name in names:
        # A second definition with the same origin only means that its module was reloaded.
        other = workflows.get(name)
        if other and other.step is None and other.origin != definition.origin:
            raise InvalidArgument(
                f"{other.origin} and {definition.origin} both use the workflow name {name!r}. "
                "Give one of them another name=."
            )
    workflows.update(dict.fromkeys(names, definition))


def add_job(job: WorkflowDefinition) -> None:
    """Registers a step's job under each of its names that is free.

    Steps that are never started may share a name with each other or with a workflow, so a clash is
    reported only by a start. Whatever the order of imports, a workflow keeps its name, and a name
    that two steps have belongs to neither.
    """
    for name in (job.name, *job.aliases):
        other = workflows.get(name)
        if name in _ambiguous or (other and other.step is None):
            continue
        if other and other.origin != job.origin:
            _ambiguous.add(name)
            del workflows[name]
        else:
            workflows[name] = job


def job_names() -> set[str]:
    """Returns the names in ``workflows`` that stand for a step."""
    return {name for name, definition in workflows.items() if definition.step}


def add_step(definition: StepDefinition) -> None:
    steps.setdefault(definition.name, {})[definition.origin] = definition


def find_step(name: str, origin: str) -> StepDefinition | None:
    """Returns a step's definition. If its name is unique, it is found even after it has moved."""
    named = steps.get(name, {})
    return named.get(origin) or (next(iter(named.values())) if len(named) == 1 else None)


#: The queues that exist without being declared: the default one, and those of the ``TASKS``
#: setting. A ``Queue`` of the same name can still give them limits.
implied_queues = {DEFAULT_QUEUE}


def declared_queues() -> dict[str, dict[str, Any]]:
    """Returns the limits of every queue that the code declares or implies."""
    return {name: {} for name in implied_queues.copy()} | queues
