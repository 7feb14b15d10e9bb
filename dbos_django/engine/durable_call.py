"""Represents one call of the public API, and builds the sync and async versions of each function.

A function such as ``dbos.send`` is written once, as a coroutine whose first argument is a
``DurableCall``. ``async_form`` turns it into the async version. ``sync_form`` turns it into the
sync version, which runs the coroutine without an event loop. That works because, for a sync call,
everything that the coroutine awaits blocks the thread instead of yielding.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from asgiref.sync import markcoroutinefunction, sync_to_async

from ..db.borrowing import this_thread
from ..db.ownership import BatchWriter, Write
from ..db.wake_events import LoopWakeEvent, ThreadWakeEvent, WakeEvent
from ..errors import LimitExceeded, SerializationError, UsageError
from ..serialization.formats import unwrap
from . import checkpoints, error_results, fingerprints, references, thread_origins
from .failure_log import Failure
from .outcomes import Outcome, Outcomes
from .pending_calls import PendingCall
from .run import MAX_STEPS, WorkflowRun
from .scope import RunningStep, current

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
Work: TypeAlias = Coroutine[Any, Any, T]
Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


class DurableCall:
    """One call of a step or of the public API, together with the place that it was made from.

    In a workflow's body, ``run`` is set and the call takes the next step id, under which its result
    is checkpointed. In a step, ``scope`` is set. Anywhere else, neither is.
    """

    #: The run whose body made the call, and the call's first step id.
    run: WorkflowRun | None = None
    id = 0
    #: How many step ids the call uses, and the fingerprint of its arguments for each.
    count = 1
    fingerprints: Sequence[int] = ()
    #: The running step that made the call, if a step did.
    scope: RunningStep | None = None
    #: In an async body, what its scheduler knows about the call.
    pending: PendingCall | None = None
    #: No later call may start until this one is saved.
    is_barrier = False
    _replayed: Outcomes | None = None

    def __init__(
        self,
        what: str,
        *,
        is_async: bool,
        arguments: Arguments | None = None,
    ) -> None:
        self.what = what
        self.is_async = is_async
        where = current.get()
        if not isinstance(where, WorkflowRun):
            self.scope = where or thread_origins.step_or_refuse(what)
            return
        self._check_allowed(where)
        self.run, self.id = where, where.next_id
        self.reserve_ids(1)
        if arguments is not None:
            self.fingerprints = (fingerprints.of_call(*arguments),)
        if (handled := sys.exception()) is not None:
            where.failures.add_reaction(handled, self)

    @classmethod
    def for_engine(cls, run: WorkflowRun) -> "DurableCall":
        """Returns a call for the engine's own queries about a run, made outside the body."""
        call = cls(run.claim.name, is_async=run.definition.is_async)
        call.run, call.id = run, 1
        return call

    def _check_allowed(self, run: WorkflowRun) -> None:
        """Raises unless the body is allowed to make a durable call here and now."""
        concurrent = run.concurrent
        if threading.get_ident() != run.thread:
            raise thread_origins.refusal(self.what)
        if run.result is not None:
            run.refuse_call_after_end()
        if self.is_async != (concurrent is not None):
            kind, correct_form = (
                ("sync", self.what[1:]) if self.is_async else ("async", f"await a{self.what}")
            )
            raise UsageError(
                f"{run.claim.name} is {kind}, so write {correct_form}() for {self.what}()."
            )
        for connection in this_thread.connections:
            if connection.in_atomic_block and not run.host.in_test_transaction:
                raise UsageError(
                    f"{self.what} is called inside atomic() in the body of {run.claim.name}, where "
                    "its checkpoint could roll back. Make that block a @dbos.transaction function."
                )

    def reserve_ids(self, count: int) -> None:
        """Sets how many step ids the call uses. Call it before anything is awaited."""
        self.count = count
        if (run := self.run) is not None:
            # Skip the step ids of superseded checkpoints. They come in ascending order.
            for position in run.history.superseded:
                if self.id <= position < self.id + count:
                    self.id = position + 1
            if self.id + count > MAX_STEPS + 1:
                raise LimitExceeded(
                    f"{run.claim.name} has reached the limit of {MAX_STEPS:,} steps in one run. "
                    "Call dbos.continue_as_new() now and then, or share the work among children."
                )
            run.next_id = self.id + count

    def part(self, offset: int) -> "DurableCall":
        """Returns a copy of this call that covers only one of its step ids."""
        part = object.__new__(DurableCall)  # copy.copy() takes five times as long.
        part.__dict__.update(self.__dict__)
        part.id, part.count = self.id + offset, 1
        return part

    def fingerprint(self, offset: int = 0) -> int | None:
        return self.fingerprints[offset] if offset < len(self.fingerprints) else None

    async def replay(self, name: str) -> Outcomes:
        """Returns the outcomes that earlier runs recorded at this call's step ids.

        If they were recorded by a different call, this ends the run, usually as ``Blocked``.
        """
        outcomes = self._recorded(name)
        if outcomes and (fill := self.body.fill_outcomes) is not None:
            await fill(self, outcomes)
        return outcomes

    def _recorded(self, name: str) -> Outcomes:
        """Does the same as ``replay``, except that the text of a large outcome may be missing."""
        if (run := self.run) is None or not run.furthest_recorded:
            return {}
        if self._replayed is None:
            self._replayed = found = {}
            for offset in range(self.count):
                outcome = run.recorded(self.id + offset, name, self.fingerprint(offset))
                if outcome is not None:
                    found[offset] = outcome
        return self._replayed

    def unrecorded(self, name: str) -> Sequence[int]:
        """Returns the offsets, from the first step id, that have no checkpoint yet.

        A recorded error counts for the whole call, so after one nothing is left to do.
        """
        if not (recorded := self._recorded(name)):
            return range(self.count)
        if any(outcome.error is not None for outcome in recorded.values()):
            return ()
        return [offset for offset in range(self.count) if offset not in recorded]

    @property
    def body(self) -> WorkflowRun:
        """The run whose body made the call. It raises ``UsageError`` if no body did."""
        if self.run is None:
            place = "in a step" if self.scope else "outside a workflow"
            raise UsageError(f"dbos.{self.what}() belongs in a workflow's body, not {place}.")
        return self.run

    @property
    def caller(self) -> WorkflowRun | None:
        """The run whose body or step made the call, or None outside a workflow."""
        return self.run or (self.scope.run if self.scope else None)

    def wake_event(self) -> WakeEvent:
        return LoopWakeEvent() if self.is_async else ThreadWakeEvent()

    async def offload(self, fn: Callable[[], T]) -> T:
        """Runs blocking database work on the thread that holds the caller's transaction."""
        return await sync_to_async(fn)() if self.is_async else fn()

    async def save(self, writer: BatchWriter, row: Write) -> None:
        """Commits a write, possibly in a batch. It ends the run if the ownership check fails."""
        run = self.body
        host, row = run.host, run.with_owner(row)
        if not (await host.asave(writer, row) if self.is_async else host.save(writer, row)):
            raise run.lose()

    def checkpoint(self, name: str, outcome: Outcome, started: int, ended: int = 0) -> Work[None]:
        """Saves the call's outcome as its checkpoint."""
        ended = ended or self.body.now()
        row = checkpoints.checkpoint(self.id, name, outcome, started, ended, self.fingerprint())
        return self.save(checkpoints.write_steps, row)

    def decode(self, outcome: Outcome) -> Any:
        """Returns the stored value or exception.

        If it cannot be decoded, a body must not continue without it, so the run ends.
        """
        try:
            if self.run is not None and outcome.error is not None:
                # Raise now if the serializer cannot read it. ``decode()`` would return that error
                # as if the step had raised it.
                unwrap(outcome.error, outcome.format)
            return outcome.decode()
        except SerializationError as error:
            if self.run is None:
                raise
            raise self.run.halt(
                error_results.for_unreadable(self.run, f"step {self.id}", error)
            ) from error

    def deliver(self, name: str, outcome: Outcome, awaited: list[str] | None = None) -> Any:
        """Returns the stored value, or raises the stored exception."""
        if outcome.error is None:
            return self.decode(outcome)
        raise self.exception(name, outcome, awaited=awaited)

    def exception(
        self, name: str, outcome: Outcome, offset: int = 0, awaited: list[str] | None = None
    ) -> BaseException:
        """Returns a stored exception, and notes its origin in case it fails the workflow."""
        error: BaseException = self.decode(outcome)
        if self.run is not None:
            awaited = awaited or ([outcome.child] if outcome.child else [])
            self.run.failures.add(Failure(error, self.id + offset, name, self.id, awaited))
        return error

    def result(self, work: Work[T]) -> Work[T]:
        """Returns the coroutine that an async call hands to its caller, and a sync one drives."""
        if self.run is None:
            return references.with_instances(work, self.offload)
        # A call that uses no step id cannot wait and has no place in the order.
        if (concurrent := self.run.concurrent) is None or self.id >= self.run.next_id:
            return work
        self.pending = PendingCall(self.id, self.what, work, self.is_barrier)
        return concurrent.track(self.pending)

    def took_message(self) -> None:
        """Notes that the call's result is a message, which the body must get before any other."""
        if self.pending is not None:
            self.pending.has_message = True


def drive(work: Work[T]) -> T:
    """Runs the coroutine of a sync call to its end, without an event loop."""
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    except RuntimeError as error:
        # When a step raises StopIteration, Python turns it into a RuntimeError as it passes through
        # a coroutine. Restore the original.
        if isinstance(error.__cause__, StopIteration) and error.args == (_STOP_ITERATION_MESSAGE,):
            raise error.__cause__ from None
        raise
    raise AssertionError("A sync call suspended.")


_STOP_ITERATION_MESSAGE = "coroutine raised StopIteration"


def _without_timeout(
    fn: Callable[..., Any],
) -> Callable[[tuple[Any, ...], dict[str, Any]], Arguments]:
    """Returns a function that picks the arguments for a call's fingerprint: all but ``timeout``.

    Fingerprints detect calls that would get each other's results. That cannot harm two waits for
    the same thing, so a deploy is free to change their timeouts.
    """
    code = fn.__code__
    positional = [name for name in code.co_varnames[: code.co_argcount] if name != "call"]
    if "timeout" not in positional:
        return lambda args, kwargs: (args, kwargs)
    at = positional.index("timeout")
    return lambda args, kwargs: (
        args[:at] + args[at + 1 :],
        {key: value for key, value in kwargs.items() if key != "timeout"},
    )


def sync_form(fn: Callable[Concatenate[DurableCall, P], Work[T]]) -> Callable[P, T]:
    """Returns the sync version of a public function."""
    name, pick_arguments = fn.__name__.lstrip("_"), _without_timeout(fn)

    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        call = DurableCall(name, is_async=False, arguments=pick_arguments(args, kwargs))
        return drive(call.result(fn(call, *args, **kwargs)))

    return _copy_metadata(wrapper, fn, name, 0)


def async_form(fn: Callable[Concatenate[DurableCall, P], Work[T]]) -> Callable[P, Work[T]]:
    """Returns the async version of a public function.

    The result is not an ``async def``, because it must take its step id when it is called and not
    when it is awaited. That keeps the ids in the order in which the calls are written.
    """
    name, pick_arguments = "a" + fn.__name__.lstrip("_"), _without_timeout(fn)

    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Work[T]:
        call = DurableCall(name, is_async=True, arguments=pick_arguments(args, kwargs))
        return call.result(fn(call, *args, **kwargs))

    return markcoroutinefunction(_copy_metadata(wrapper, fn, name, 0))


def sync_method(
    fn: Callable[Concatenate[S, DurableCall, P], Work[T]],
) -> Callable[Concatenate[S, P], T]:
    """Does the same as ``sync_form``, for a method."""
    name, pick_arguments = fn.__name__.lstrip("_"), _without_timeout(fn)

    def wrapper(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = DurableCall(name, is_async=False, arguments=pick_arguments((self, *args), kwargs))
        return drive(call.result(fn(self, call, *args, **kwargs)))

    return _copy_metadata(wrapper, fn, name, 1)


def async_method(
    fn: Callable[Concatenate[S, DurableCall, P], Work[T]],
) -> Callable[Concatenate[S, P], Work[T]]:
    """Does the same as ``async_form``, for a method."""
    name, pick_arguments = "a" + fn.__name__.lstrip("_"), _without_timeout(fn)

    def wrapper(self: S, /, *args: P.args, **kwargs: P.kwargs) -> Work[T]:
        call = DurableCall(name, is_async=True, arguments=pick_arguments((self, *args), kwargs))
        return call.result(fn(self, call, *args, **kwargs))

    return markcoroutinefunction(_copy_metadata(wrapper, fn, name, 1))


def _copy_metadata(wrapper: S, fn: Callable[..., Any], name: str, call_index: int) -> S:
    """Gives a wrapper the name, the docstring and the signature that ``help()`` should show."""
    signature = inspect.signature(fn)
    parameters = list(signature.parameters.values())
    del parameters[call_index]
    for attribute, value in {
        "__name__": name,
        "__qualname__": name,
        "__module__": fn.__module__,
        "__doc__": fn.__doc__,
        "__signature__": signature.replace(parameters=parameters),
    }.items():
        setattr(wrapper, attribute, value)
    return wrapper
