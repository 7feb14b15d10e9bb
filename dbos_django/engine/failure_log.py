"""Records which call each exception in a body came from, so that a retry knows what to rerun."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypedDict

from ..failures import includes

#: Exception groups that are nested more deeply than this are not searched.
_MAX_DEPTH = 50


class FailureTrace(TypedDict):
    """A record of where a workflow's failure came from. It is stored in the ``failure`` column."""

    #: The step ids of the call that raised the exception, and of others that failed in the same
    #: gather.
    steps: list[int]
    #: The step ids of the calls that the body made in ``except`` and ``finally`` blocks for it.
    reactions: list[int]
    #: The ids of the workflows that the failed calls were waiting for.
    awaited: list[str]


class Positioned(Protocol):
    """A durable call, as this module sees it: its first step id, and how many it uses."""

    id: int
    count: int


@dataclass(slots=True)
class Failure:
    """One exception that was raised in a body, and what is known about its origin."""

    error: BaseException
    #: The step id and the name of the call that raised it. Both are None if the body raised it.
    position: int | None = None
    step: str | None = None
    #: Calls that the body awaits together have the same group, and are retried together.
    group: object = None
    #: The workflows that the call was waiting for.
    awaited: list[str] = field(default_factory=list)
    #: The calls that the body made while it handled the exception.
    reactions: list[Positioned] = field(default_factory=list)


class FailureLog:
    """The exceptions that one run's body has seen."""

    def __init__(self) -> None:
        # The key is id(), since an exception need not be hashable. Each entry keeps its exception
        # alive, so the id cannot be reused.
        self._failures: dict[int, Failure] = {}

    def add(self, failure: Failure) -> None:
        self._failures[id(failure.error)] = failure

    def add_reaction(self, handled: BaseException, call: Positioned) -> None:
        """Notes a call that the body made in an ``except`` or ``finally`` for this exception."""
        for error in _chain(handled):
            self._failures.setdefault(id(error), Failure(error)).reactions.append(call)

    def group(self, errors: list[BaseException]) -> None:
        """Groups these failures, so that a retry of any one reruns all of them."""
        group = object()
        for error in errors:
            self._failures.setdefault(id(error), Failure(error)).group = group

    def step_of(self, error: BaseException) -> str | None:
        """Returns the name of the call that raised this exception object, if a call did."""
        failure = self._failures.get(id(error))
        return failure.step if failure else None

    def trace(self, error: BaseException, *, through_causes: bool) -> FailureTrace:
        """Returns what a retry must rerun, for an exception that the body did not catch.

        With ``through_causes``, an exception that the body raised while handling a step's exception
        counts as a failure of that step.
        """
        passed = self._origins(error, through_causes, set())
        groups = {failure.group for failure in passed} - {None}
        passed += [other for other in self._failures.values() if other.group in groups]
        trace: FailureTrace = {"steps": [], "reactions": [], "awaited": []}
        _add_to_trace(trace, passed)
        return trace

    def _origins(
        self, error: BaseException, through_causes: bool, opened: set[int], depth: int = 0
    ) -> list[Failure]:
        """Returns the failures from an exception back to the calls that it came from.

        ``opened`` has the exception groups that have been searched, since one may be its own cause.
        """
        passed = []
        for link in _chain(error) if through_causes else [error]:
            passed.append(failure := self._failures.get(id(link)) or Failure(link))
            if failure.position is not None:
                return passed
            # A TaskGroup collects its tasks' failures in a group.
            if (
                isinstance(link, BaseExceptionGroup)
                and id(link) not in opened
                and depth < _MAX_DEPTH
            ):
                opened.add(id(link))
                inner = [
                    found
                    for member in link.exceptions
                    for found in self._origins(member, through_causes, opened, depth + 1)
                ]
                if any(failure.position is not None for failure in inner):
                    return passed + inner
        return passed[:1]

    def position_of(self, error: BaseException | None) -> int | None:
        failure = self._failures.get(id(error))
        return failure.position if failure else None

    def extend(
        self, trace: FailureTrace, errors: list[BaseException | None], cancelled_since: int
    ) -> None:
        """Adds to a trace what the body's other tasks did as the workflow failed.

        Those are the ``errors`` that nobody handled, and the calls from the step id
        ``cancelled_since`` on with which cancelled tasks have cleaned up.
        """
        found = [self._failures.get(id(error)) for error in errors]
        _add_to_trace(trace, [failure for failure in found if failure and not failure.reactions])
        cleanups = [
            call
            for failure in self._failures.values()
            if isinstance(failure.error, asyncio.CancelledError)
            for call in failure.reactions
            if call.id >= cancelled_since
        ]
        _add_to_trace(trace, [Failure(asyncio.CancelledError(), reactions=cleanups)])


def is_timeout(error: BaseException) -> bool:
    """Returns whether an exception is, or came from, a timeout such as ``asyncio.wait_for``'s."""
    return any(includes(link, (TimeoutError,)) for link in _chain(error))


def _add_to_trace(trace: FailureTrace, failures: list[Failure]) -> None:
    calls = {call.id: call for failure in failures for call in failure.reactions}.values()
    # The failures of one gather share one list of ids, so read each list only once.
    awaited = {id(failure.awaited): failure.awaited for failure in failures}.values()
    trace["steps"] = sorted({*trace["steps"], *(f.position for f in failures if f.position)})
    reactions = (at for call in calls for at in range(call.id, call.id + call.count))
    trace["reactions"] = sorted({*trace["reactions"], *reactions})
    trace["awaited"] = list(
        dict.fromkeys([*trace["awaited"], *(id for ids in awaited for id in ids)])
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an exception, the one that was being handled when it was raised, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        # Prefer the context, which is what the body was handling. The causes of an exception that
        # was rebuilt from a checkpoint are only the stored ones.
        error = error.__cause__ if error.__context__ is None else error.__context__
