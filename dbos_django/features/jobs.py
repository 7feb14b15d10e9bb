"""Lets a step be started by itself, as a *job*: a workflow whose body is that one step.

Every step that is defined outside a running workflow is registered as a job too, so any worker that
has its code can run it. The methods here only forward to that ``Workflow``.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from asgiref.sync import markcoroutinefunction

from ..arguments import Duration, Key
from ..engine import definitions
from ..engine.definitions import StepDefinition, WorkflowDefinition
from ..engine.durable_call import Work
from ..errors import InvalidArgument
from ..failures import CODE_ERRORS
from .handles import Handle
from .start.starter import Options
from .workflows import StartOptions, Workflow

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Startable(Generic[P, R]):
    """This is the part of a ``Step`` that starts it as a job."""

    definition: StepDefinition
    #: What ``using()`` and ``debounce()`` have set.
    options = Options()

    def register(self, body: Callable[..., Any], name: str | None, aliases: Sequence[str]) -> None:
        """Makes the step known to workers. Like a workflow, it is named by its dotted path."""
        step = self.definition
        step.job = WorkflowDefinition(
            fn=body,
            name=step.origin if name is None else step.name,
            is_async=step.is_async,
            aliases=tuple(aliases),
            queue=step.queue,
            pause_on=CODE_ERRORS,
            # A job that starts its successor would otherwise grow one endless tree, which retention
            # could never delete.
            has_children=False,
            step=step,
        )
        definitions.add_step(step)
        definitions.add_job(step.job)

    @property
    def job(self) -> Workflow[..., Any]:
        """The workflow that runs this step by itself, with the options of ``using()``."""
        if (job := self.definition.job) is None:
            raise InvalidArgument(
                f"The step {self.definition.name} is defined inside a workflow, where no other "
                "process can find it. To start it or put it on a queue, define it at the top of a "
                "module."
            )
        if definitions.workflows.get(job.name) is not job:
            raise InvalidArgument(
                f"Another step or a workflow has the name {job.name!r} too, so a worker could not "
                "tell which to run. Give this step a name= of its own."
            )
        workflow: Workflow[..., Any] = Workflow(job.name, job)
        workflow.options = self.options
        return workflow

    def using(self, **options: Unpack[StartOptions]) -> Self:
        """Returns a copy that starts with these options.

        If a body calls the copy, its attempts wait on that ``queue``, in that ``partition``.
        """
        return self._like(self.job.using(**options))

    def debounce(self, key: Key, period: Duration, max_wait: Duration | None = None) -> Self:
        """Returns a copy that merges starts with the same key into one job."""
        return self._like(self.job.debounce(key, period, max_wait))

    def _like(self, job: Workflow[..., Any]) -> Self:
        other = copy.copy(self)
        other.options = job.options
        return other

    # The first overload of each method is for an async step, whose job gives the awaited value.

    @overload
    def start(self: "Startable[P, Work[T]]", /, *args: P.args, **kwargs: P.kwargs) -> Handle[T]: ...
    @overload
    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]: ...
    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[Any]:
        """Starts a workflow of this one step, in the caller's transaction if one is open."""
        return self.job.start(*args, **kwargs)

    @overload
    def astart(
        self: "Startable[P, Work[T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> Work[Handle[T]]: ...
    @overload
    def astart(self, /, *args: P.args, **kwargs: P.kwargs) -> Work[Handle[R]]: ...
    @markcoroutinefunction
    def astart(self, /, *args: P.args, **kwargs: P.kwargs) -> Work[Handle[Any]]:
        return self.job.astart(*args, **kwargs)

    @overload
    def start_many(
        self: "Startable[P, Work[T]]", batch: Iterable[Sequence[Any]]
    ) -> list[Handle[T]]: ...
    @overload
    def start_many(self, batch: Iterable[Sequence[Any]]) -> list[Handle[R]]: ...
    def start_many(self, batch: Iterable[Sequence[Any]]) -> list[Handle[Any]]:
        """Starts one job for each tuple of arguments. Either all start or none does."""
        return self.job.start_many(batch)

    @overload
    def astart_many(
        self: "Startable[P, Work[T]]", batch: Iterable[Sequence[Any]]
    ) -> Work[list[Handle[T]]]: ...
    @overload
    def astart_many(self, batch: Iterable[Sequence[Any]]) -> Work[list[Handle[R]]]: ...
    @markcoroutinefunction
    def astart_many(self, batch: Iterable[Sequence[Any]]) -> Work[list[Handle[Any]]]:
        return self.job.astart_many(batch)


def as_workflow(given: object) -> Workflow[..., Any] | None:
    """Returns a workflow itself, the job of a step, or None for anything else."""
    if isinstance(given, Startable):
        return given.job
    return given if isinstance(given, Workflow) else None
