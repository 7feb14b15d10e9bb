"""The ``@workflow`` decorator, and the ``Workflow`` object that it returns.

This module checks options and provides the methods that users call, such as ``start`` and
``using``. The start itself is done in ``features/start/``.
"""

import copy
import inspect
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial, update_wrapper
from itertools import islice
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from asgiref.sync import markcoroutinefunction
from django.db.models import Model, QuerySet

from .. import arguments, signatures
from ..arguments import Duration, Key, When
from ..engine import definitions
from ..engine.definitions import WorkflowDefinition
from ..engine.durable_call import DurableCall, Work, drive
from ..engine.run import MAX_STEPS, WorkflowRun
from ..engine.scope import current
from ..errors import InvalidArgument, UsageError
from ..failures import CODE_ERRORS
from ..serialization.plain import stored_attributes
from . import exclusive as locks
from .handles import Handle
from .queues.limits import Queue, optional_queue_name
from .results import Results, results_of
from .start.local_start import LocalResult, LocalStart
from .start.starter import Options, Starter

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
ExceptionTypes: TypeAlias = type[BaseException] | Iterable[type[BaseException]]


class StartOptions(TypedDict, total=False):
    """The keyword arguments of ``Workflow.using()``."""

    id: Key | None
    #: What a start does if a workflow of the same function already has the id.
    id_reuse: Literal["return", "reject"]
    queue: Queue | str | None
    partition: Key | None
    #: Workflows with lower numbers run first.
    priority: int | None
    delay: When | None
    #: A duration counts from the first run. None detaches a child from its parent's deadline.
    timeout: When | None
    #: At most one live workflow on a queue has this key.
    dedup_key: Key | None
    on_duplicate: Literal["return", "reject"]
    attributes: Mapping[str, Any] | None
    #: The model instance, or instances, that the workflow is about.
    subject: Model | Iterable[Model] | None


#: For each start option, the function that checks it and converts it to its stored form.
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "id": lambda v: arguments.optional_name(v, "workflow id"),
    "id_reuse": lambda v: arguments.choice(v, "id_reuse", "return", "reject"),
    "queue": optional_queue_name,
    "partition": lambda v: arguments.optional_name(v, "partition key"),
    "priority": lambda v: None if v is None else arguments.integer(v, "priority", -(2**31)),
    "delay": lambda v: arguments.span_or_moment(v, "delay"),
    "timeout": lambda v: arguments.span_or_moment(v, "timeout"),
    "dedup_key": lambda v: arguments.optional_name(v, "dedup_key"),
    "on_duplicate": lambda v: arguments.choice(v, "on_duplicate", "return", "reject"),
    "attributes": stored_attributes,
    "subject": arguments.subject_keys,
}


class Workflow(Generic[P, R]):
    """A workflow object wraps a ``@workflow`` function, and holds the options for starting it.

    ``using()`` and ``debounce()`` return copies, so the original's options never change.
    """

    def __init__(self, name: str, definition: WorkflowDefinition | None = None) -> None:
        if definition is not None:
            update_wrapper(self, definition.fn, updated=())
        self.name = name
        #: This is None for a workflow from ``named()``, whose code may be elsewhere.
        self.definition = definition
        self.options = Options()

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    @overload
    def __get__(
        self: "Workflow[Concatenate[Any, Q], R]", instance: Model, owner: type
    ) -> "Workflow[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> Self: ...
    def __get__(self, instance: object, owner: type) -> Any:
        """Binds ``self`` when the workflow is a method, as the first of the stored arguments."""
        if instance is None or not (self.definition and self.definition.is_method):
            return self
        if not isinstance(instance, Model):
            raise InvalidArgument(
                f"{self.name} is a method of a class that is not a model, so a worker would have "
                "no self to call it on. Make the workflow a function or a @staticmethod."
            )
        return self.with_options(bound=(instance,))

    def using(self, **options: Unpack[StartOptions]) -> Self:
        """Returns a copy that starts with these options.

        They are given here, not to ``start()``, so that they cannot clash with the workflow's own
        arguments.
        """
        if unknown := options.keys() - _CHECKS.keys():
            raise InvalidArgument(
                f"using() has no option {min(unknown)!r}. Its options are {', '.join(_CHECKS)}."
            )
        return self.with_options(**{key: _CHECKS[key](value) for key, value in options.items()})

    def debounce(self, key: Key, period: Duration, max_wait: Duration | None = None) -> Self:
        """Returns a copy that merges starts with the same key into one workflow.

        That workflow runs once ``period`` has passed with no further start, or ``max_wait`` after
        the first.
        """
        longest = None if max_wait is None else arguments.milliseconds(max_wait, "max_wait")
        key = arguments.name(key, "debounce key")
        return self.with_options(debounce=(key, arguments.milliseconds(period, "period"), longest))

    def with_options(self, **checked: Any) -> Self:
        """Returns a copy with these fields of ``Options``, already checked. For internal use."""
        other = copy.copy(self)
        other.options = options = replace(self.options, **checked)
        if options.debounce and (options.id or options.dedup_key or any(options.delay)):
            raise InvalidArgument(
                "debounce() chooses the id, the dedup_key and the delay itself, so leave them out."
            )
        return other

    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """Starts the workflow, as part of the caller's transaction if one is open."""
        return drive(self._starter(DurableCall("start", is_async=False)).one(args, kwargs))

    @markcoroutinefunction
    def astart(self, /, *args: P.args, **kwargs: P.kwargs) -> Work[Handle[R]]:
        call = DurableCall("astart", is_async=True)
        return call.result(self._starter(call).one(args, kwargs))

    def start_many(self, batch: Iterable[Sequence[Any]]) -> list[Handle[R]]:
        """Starts one workflow for each tuple of arguments. Either all start or none does."""
        return drive(self._start_many(batch, "start_many", is_async=False))

    @markcoroutinefunction
    def astart_many(self, batch: Iterable[Sequence[Any]]) -> Work[list[Handle[R]]]:
        if isinstance(batch, QuerySet) and not isinstance(current.get(), WorkflowRun):
            return self._start_rows(batch)
        return self._start_many(batch, "astart_many", is_async=True)

    async def _start_rows(self, rows: QuerySet[Any, Any]) -> list[Handle[R]]:
        return await self.astart_many([row async for row in rows])

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Starts the workflow as a child and waits for its result. Only a body can do this."""
        run = current.get()
        if not isinstance(run, WorkflowRun):
            raise UsageError(
                f"{self.name} is a workflow, and only another workflow's body can call it. "
                "Here, use .start(...), and .result() on the handle if you need to wait."
            )
        is_async = run.concurrent is not None
        definition = self.definition or definitions.workflows.get(self.name)
        lends = locks.needs_callers_lock(run, definition, self.options.bound + args, kwargs)
        call = DurableCall(self.name, is_async=is_async)
        call.reserve_ids(2)  # One step id is for the start, and one for the result.
        work = call.result(self._call_child(call, args, kwargs, lends))
        return work if is_async else drive(work)  # type: ignore[return-value]

    @markcoroutinefunction
    def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Work[R]:
        """Calls a child from an async workflow. Type checkers see the result as awaitable."""
        return self(*args, **kwargs)  # type: ignore[return-value]

    async def _call_child(
        self, call: DurableCall, args: tuple[Any, ...], kwargs: dict[str, Any], lends: bool
    ) -> R:
        with closing(LocalStart(call)) as local:
            handle = await self._starter(call.part(0)).one(args, kwargs, local)
            kind: Callable[..., Results] = locks.Loan if lends else Results
            if local.claim is not None:
                kind = partial(LocalResult, local)
            result: R = (await results_of(call.part(1), [handle.id], kind=kind))[0]
        return result

    def _start_many(
        self, batch: Iterable[Any], what: str, *, is_async: bool
    ) -> Work[list[Handle[R]]]:
        if isinstance(current.get(), WorkflowRun):
            # A generator may make durable calls, so it is read before this call takes its step ids.
            # One item too many is enough for the call to be refused.
            batch = list(islice(batch, MAX_STEPS + 1))
            call = DurableCall(what, is_async=is_async)
            call.reserve_ids(len(batch))
        else:
            # The caller may change its list before it awaits the call.
            batch = batch.copy() if isinstance(batch, list) else iter(batch)
            call = DurableCall(what, is_async=is_async)
        return call.result(self._starter(call).many(batch))

    def _starter(self, call: DurableCall) -> Starter:
        return Starter(call, self.name, self.definition, self.options)


class AsyncWorkflow(Workflow[P, R]):
    """An async workflow differs only for type checkers: a call to it must be awaited."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Work[R]:  # type: ignore[override]
        return super().__call__(*args, **kwargs)  # type: ignore[return-value]

    @overload
    def __get__(
        self: "AsyncWorkflow[Concatenate[Any, Q], R]", instance: Model, owner: type
    ) -> "AsyncWorkflow[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> Self: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return super().__get__(instance, owner)


class WorkflowOptions(TypedDict, total=False):
    """The keyword arguments of ``@workflow``."""

    #: Defaults to ``module.qualname``.
    name: str | None
    #: Former names, under which workflows may still be stored.
    aliases: Iterable[str]
    queue: Queue | str | None
    timeout: When | None
    #: How many times in a row the workflow is run again after its worker has crashed.
    max_recoveries: int
    #: The exceptions that indicate a bug in the code. They do not trigger compensations.
    pause_on: ExceptionTypes
    #: Runs one at a time, and in order, for each model instance: ``self``, or the first argument.
    exclusive: bool


class Decorator(Protocol):
    """This is the type of ``workflow(**options)``, for type checkers."""

    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncWorkflow[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Workflow[P, R]: ...


@overload
def workflow(
    fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[WorkflowOptions]
) -> AsyncWorkflow[P, R]: ...
@overload
def workflow(fn: Callable[P, R], /, **options: Unpack[WorkflowOptions]) -> Workflow[P, R]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> Decorator: ...
def workflow(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Makes a function a workflow. Its body must make the same calls each time it is replayed."""
    return partial(_define, **options) if fn is None else _define(fn, **options)


def _define(
    fn: Callable[..., Any],
    *,
    name: str | None = None,
    aliases: Iterable[str] = (),
    queue: Queue | str | None = None,
    timeout: When | None = None,
    max_recoveries: int = WorkflowDefinition.max_recoveries,
    pause_on: ExceptionTypes = CODE_ERRORS,
    exclusive: bool = False,
) -> Workflow[..., Any]:
    check_function(fn, "workflow")
    name = f"{fn.__module__}.{fn.__qualname__}" if name is None else name
    definition = WorkflowDefinition(
        fn=fn,
        name=arguments.name(name, "workflow name"),
        is_async=signatures.wraps_async(fn),
        is_method=_is_method(fn),
        aliases=checked_aliases(aliases),
        queue=optional_queue_name(queue),
        timeout=arguments.span_or_moment(timeout, "timeout"),
        max_recoveries=arguments.integer(max_recoveries, "max_recoveries"),
        pause_on=_exception_types(pause_on),
        exclusive=arguments.flag(exclusive, "exclusive"),
    )
    if exclusive:
        locks.declare(definition)
    definitions.add_workflow(definition)
    return (AsyncWorkflow if definition.is_async else Workflow)(definition.name, definition)


def check_function(fn: object, decorator: str) -> None:
    """Raises ``InvalidArgument`` if ``fn`` cannot be made a step or a workflow."""
    if isinstance(fn, staticmethod | classmethod):
        raise InvalidArgument(f"Put @{type(fn).__name__} above @{decorator}, not below it.")
    if not callable(fn):
        raise InvalidArgument(
            f"@{decorator} needs a function, not {arguments.shown(fn)}. Options are keywords: "
            f"@{decorator}(name=...)."
        )
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise InvalidArgument(
            f"@{decorator} cannot record the generator {fn!r}. Return a list, or "
            "publish values with dbos.write_stream()."
        )


def checked_aliases(aliases: Iterable[str]) -> tuple[str, ...]:
    former = [aliases] if isinstance(aliases, str) else aliases
    return tuple(arguments.name(alias, "alias") for alias in former)


def _exception_types(given: object) -> tuple[type[BaseException], ...]:
    types = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
    for kind in types:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise InvalidArgument(
                f"pause_on takes exception types, not {arguments.shown(kind)}. Pass () for none."
            )
    return types


def _is_method(fn: Callable[..., Any]) -> bool:
    """The class does not exist yet, so ``Workflow.__get__`` checks that it is a model."""
    owner = getattr(fn, "__qualname__", "").rpartition(".")[0]
    first = next(iter(signatures.signature(fn).parameters), None)
    in_class = bool(owner) and not owner.endswith("<locals>")
    if in_class and first == "cls":
        raise InvalidArgument(
            f"{fn.__qualname__} is a class method, and a worker would have no cls to call it on. "
            "Make the workflow a function, a @staticmethod or a method of a model."
        )
    return in_class and first == "self"


def named(name: str) -> Workflow[..., Any]:
    """Returns a ``Workflow`` that starts workflows by name, without importing their code."""
    return Workflow(arguments.name(name, "workflow name"))
