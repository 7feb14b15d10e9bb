"""The ``@step`` and ``@transaction`` decorators.

A step is a function whose result is saved as a checkpoint when a workflow's body calls it. A replay
returns the saved result and does not call the function again. This module checks the decorators'
options and decides how each call is made. ``engine/step_runner.py`` runs the attempts.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import replace
from datetime import datetime
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Concatenate, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.db.transaction import atomic

from .. import arguments, signatures
from ..arguments import Duration, When
from ..conf import config
from ..engine import idempotency, thread_origins, wrapped_async
from ..engine.backoff import RetryOn, retry_policy
from ..engine.definitions import StepDefinition
from ..engine.durable_call import DurableCall, Work, drive
from ..engine.quick_replay import NOT_REPLAYED, replay_step
from ..engine.run import WorkflowRun
from ..engine.scope import current
from ..engine.step_runner import run_step
from ..errors import InvalidArgument
from . import call_children, queued_steps
from .jobs import Startable
from .queues.limits import Queue, optional_queue_name
from .workflows import check_function, checked_aliases

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")

_NO_OPTIONS = Startable.options
_ISOLATION_LEVELS = ("READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE")


class StepOptions(TypedDict, total=False):
    """The keyword arguments that ``@step`` and ``@transaction`` accept."""

    #: Defaults to the function's ``__qualname__``.
    name: str | None
    #: Former names of its job, under which jobs may still be stored.
    aliases: Iterable[str]
    #: Each attempt waits for a place on this queue, and runs on a worker that serves it.
    queue: Queue | str | None
    #: How many further attempts follow a failed first one.
    retries: int
    retry_delay: Duration
    #: Multiplies the delay after each attempt.
    backoff: float
    max_retry_delay: Duration
    #: Shortens each delay by a random amount, of up to half.
    jitter: bool
    #: Which errors are retried: exception types, or a function that is given the exception.
    retry_on: RetryOn | list[type[BaseException]] | None
    #: The time limit for each attempt.
    timeout: When | None


class PlainStepOptions(StepOptions, total=False):
    """The keyword arguments that only ``@step`` accepts."""

    #: Runs each attempt in a process of its own, which is killed at a timeout or a cancel.
    isolate: bool
    #: How many bytes that process may add to its memory before it is killed.
    max_memory: int | None


class Step(Startable[P, R]):
    """A step wraps a function that is decorated with ``@step`` or ``@transaction``.

    When a workflow's body calls it, the result is saved as a checkpoint. Anywhere else, including
    inside another step, it is an ordinary function call. ``start()`` runs it on a worker by itself.
    """

    _method: "tuple[Step[..., Any], tuple[Any, ...]] | None" = None

    def __init__(self, definition: StepDefinition) -> None:
        update_wrapper(self, definition.fn, updated=())
        self.definition = definition
        #: It has no queue, and no bound arguments that would be part of a fingerprint.
        self._is_plain = not definition.queue and type(definition.fn) not in (MethodType, partial)
        if definition.is_async:
            markcoroutinefunction(self)

    def __repr__(self) -> str:
        return f"<step {self.definition.name}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        step, run = self.definition, current.get()
        result: Any
        if not isinstance(run, WorkflowRun):
            attempt = run or thread_origins.step_or_refuse(step.name)
            if attempt is None:
                result = self._call_plainly(args, kwargs)
            else:
                # A step inside a step has no checkpoint, but it gets its own idempotency key.
                source = idempotency.source(attempt).for_nested(
                    step.name, self._arguments(args, kwargs)
                )
                result = source.call(self._call_plainly, args, kwargs)
                if step.is_async or (step.wraps_async and inspect.isawaitable(result)):
                    result = source.around(result)
        elif run.concurrent is None:  # The caller is a sync body.
            if run.furthest_recorded and self._is_plain and self.options is _NO_OPTIONS:
                result = replay_step(run, step.name, args, kwargs)
                if result is not NOT_REPLAYED:
                    return result  # type: ignore[no-any-return]
            call = DurableCall(step.name, is_async=False, arguments=self._arguments(args, kwargs))
            result = drive(self._work(call, run, args, kwargs))
        else:  # The caller is an async body, which awaits every step.
            call = DurableCall(step.name, is_async=True, arguments=self._arguments(args, kwargs))
            result = call.result(self._work(call, run, args, kwargs))
            assert call.pending is not None
            call.pending.is_step = True
        return result  # type: ignore[no-any-return]

    def _work(
        self, call: DurableCall, run: WorkflowRun, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Work[Any]:
        """Decides where the attempts of a body's call run: here, or on a queue."""
        step, options = self.definition, self.options
        if run.definition.step is not None:  # The body is this step's job.
            if run.claim.call_id == run.id:
                return queued_steps.run_for_caller(call, step, args, kwargs)
        # A call that is already on a queue stays there, even if a deploy has removed queue=.
        elif (
            step.queue
            or options.queue
            or (run.furthest_recorded and call_children.begun(call, step.name))
        ):
            return queued_steps.call_on_queue(call, step, lambda: self.job, args, kwargs)
        elif options is not Startable.options:
            queued_steps.check_options(step.name, options)
        return run_step(call, step, args, kwargs)

    def _call_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function with no checkpoint. A ``@transaction`` is still atomic."""
        if self.definition.isolation is None:
            return self.definition.fn(*args, **kwargs)
        with atomic(config().database):
            return self.definition.fn(*args, **kwargs)

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns a call's arguments, including those that a method or a partial has bound.

        The bound ones also tell one call of the step from another.
        """
        fn = self.definition.fn
        if type(fn) is MethodType:
            return (fn.__self__, *args), kwargs
        if type(fn) is partial:
            return (*fn.args, *args), fn.keywords | kwargs
        return args, kwargs

    @overload
    def acall(
        self: "Step[P, Coroutine[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...
    @markcoroutinefunction
    def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Any]:
        """Calls the step from async code. The result can be awaited even if the step is sync."""
        if self.definition.is_async or isinstance(current.get(), WorkflowRun):
            return self(*args, **kwargs)  # type: ignore[return-value]
        if self.definition.wraps_async:
            return wrapped_async.call(self, *args, **kwargs)
        return sync_to_async(partial(self, *args, **kwargs))()

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(
        self: "Step[Concatenate[Any, Q], R]", instance: object, owner: type
    ) -> "Step[Q, R]": ...
    def __get__(self, instance: object, owner: type) -> Any:
        """Binds ``self`` when the step is a method."""
        if instance is None:
            return self
        method = MethodType(self.definition.fn, instance)
        bound: Step[..., Any] = Step(replace(self.definition, fn=method, _valid_shapes=set()))
        bound._method = self, (instance,)
        bound.options = replace(self.options, bound=(instance,))
        return bound

    def unbound(self) -> "tuple[Step[..., Any], tuple[Any, ...]]":
        """Returns the step as it was defined, and the instance that it is bound to, if any."""
        return self._method or (self, ())


@overload
def step(fn: Callable[P, R], /, **options: Unpack[PlainStepOptions]) -> Step[P, R]: ...
@overload
def step(**options: Unpack[PlainStepOptions]) -> Callable[[Callable[P, R]], Step[P, R]]: ...
def step(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Makes a function a step. It runs at least once, and never again after its checkpoint."""
    return partial(_define, None, **options) if fn is None else _define(None, fn, **options)


@overload
def transaction(
    fn: Callable[P, R], /, *, isolation: str = ..., **options: Unpack[StepOptions]
) -> Step[P, R]: ...
@overload
def transaction(
    *, isolation: str = ..., **options: Unpack[StepOptions]
) -> Callable[[Callable[P, R]], Step[P, R]]: ...
def transaction(
    fn: Callable[..., Any] | None = None, /, *, isolation: str = "read committed", **options: Any
) -> Any:
    """Makes a function a step that runs in a database transaction.

    Its ORM writes commit together with its checkpoint, so they happen exactly once.
    """
    level = str(getattr(isolation, "name", isolation)).upper().replace("_", " ")
    arguments.choice(level, "isolation", *_ISOLATION_LEVELS)
    return partial(_define, level, **options) if fn is None else _define(level, fn, **options)


def _define(
    isolation: str | None,
    fn: Callable[..., Any],
    *,
    name: str | None = None,
    aliases: Iterable[str] = (),
    queue: Queue | str | None = None,
    timeout: When | None = None,
    isolate: bool = False,
    max_memory: int | None = None,
    **retry_options: Any,
) -> Step[..., Any]:
    """Checks the options and builds the step. ``isolation`` is None for a plain ``@step``."""
    check_function(fn, "step" if isolation is None else "transaction")
    is_async = iscoroutinefunction(fn)
    if is_async and isolation is not None:
        raise InvalidArgument(
            "Django has no async transactions, so a @transaction function must be a plain def. "
            "An async workflow can still await it."
        )
    _check_isolate(isolate, max_memory, is_transaction=isolation is not None)
    default_name = getattr(getattr(fn, "func", fn), "__qualname__", type(fn).__qualname__)
    definition = StepDefinition(
        fn=fn,
        name=arguments.name(default_name if name is None else name, "step name"),
        is_async=is_async,
        wraps_async=not is_async and isolation is None and signatures.wraps_async(fn),
        queue=optional_queue_name(queue),
        retry=retry_policy(**retry_options),
        timeout=_checked_timeout(timeout),
        isolation=isolation,
        isolate=isolate,
        max_memory=max_memory,
    )
    made: Step[..., Any] = Step(definition)
    # A step that is defined inside a running workflow is not registered: it ends with the run.
    if current.get() is None:
        made.register(made, name, checked_aliases(aliases))
    return made


def _check_isolate(isolate: object, max_memory: object, *, is_transaction: bool) -> None:
    if arguments.flag(isolate, "isolate") and is_transaction:
        raise InvalidArgument(
            "A @transaction commits together with its checkpoint, so it cannot run in another "
            "process. Do the risky work in a @step(isolate=True), and pass its result on."
        )
    if max_memory is not None and not isolate:
        raise InvalidArgument("max_memory needs isolate=True: only a process has its own memory.")
    if max_memory is not None and (type(max_memory) is not int or max_memory < 1):
        raise InvalidArgument(
            f"max_memory must be a positive number of bytes, not {arguments.shown(max_memory)}."
        )


def _checked_timeout(timeout: When | None) -> float | datetime | None:
    if isinstance(timeout, datetime):
        return arguments.from_epoch_ms(arguments.epoch_ms(timeout, "timeout"))
    return None if timeout is None else arguments.seconds(timeout, "timeout")
