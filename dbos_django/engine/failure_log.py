"""Remembers where a body's exceptions came from, so that a retry can go on from the failure."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypedDict


class FailureTrace(TypedDict):
    """Where the exception that ended an execution came from. It is the ``failure`` column."""

    #: The checkpoints that hold the exception, and those that failed beside it in one gather.
    steps: list[int]
    #: The calls that the body made in ``except`` and ``finally`` blocks as the exception passed.
    reactions: list[int]
    #: The workflows that the failed calls were waiting for.
    awaited: list[str]


class Positioned(Protocol):
    """A durable call: its first step id, and how many it took."""

    id: int
    count: int


@dataclass(slots=True)
class Failure:
    """One exception that the body has seen."""

    error: BaseException
    #: The checkpoint that holds it, and that call's name. None if the body raised it.
    position: int | None = None
    step: str | None = None
    #: Calls that the body awaits together share this, and are retried together.
    group: object = None
    #: The workflows that the call was waiting for.
    awaited: list[str] = field(default_factory=list)
    #: The calls that the body made while it handled the exception.
    reactions: list[Positioned] = field(default_factory=list)


class FailureLog:
    def __init__(self) -> None:
        # By id(), since an exception need not be hashable. The entry keeps its id from reuse.
        self._failures: dict[int, Failure] = {}

    def add(self, failure: Failure) -> None:
        self._failures[id(failure.error)] = failure

    def add_reaction(self, handled: BaseException, call: Positioned) -> None:
        """The body makes a call inside an ``except`` or a ``finally`` for this exception."""
        for error in _chain(handled):
            self._failures.setdefault(id(error), Failure(error)).reactions.append(call)

    def group(self, errors: list[BaseException]) -> None:
        """Has a retry of any of these failures take back all of them."""
        group = object()
        for error in errors:
            self._failures.setdefault(id(error), Failure(error)).group = group

    def step_of(self, error: BaseException) -> str | None:
        """The name of the call that raised this very exception."""
        failure = self._failures.get(id(error))
        return failure.step if failure else None

    def trace(self, error: BaseException, *, through_causes: bool) -> FailureTrace:
        """What a retry has to do about an exception that has left the body.

        With ``through_causes``, an exception that the body raised in answer to a step's counts as
        that step's failure.
        """
        passed = []
        for link in _chain(error) if through_causes else [error]:
            passed.append(failure := self._failures.get(id(link)) or Failure(link))
            if failure.position is not None:
                break
        else:
            del passed[1:]
        origin = passed[-1]
        if origin.group is not None:
            passed += [other for other in self._failures.values() if other.group == origin.group]
        calls = {call.id: call for failure in passed for call in failure.reactions}.values()
        # The failures of one gather share one list of ids.
        awaited = {id(failure.awaited): failure.awaited for failure in passed}.values()
        return {
            "steps": sorted({failure.position for failure in passed if failure.position}),
            "reactions": sorted(
                at for call in calls for at in range(call.id, call.id + call.count)
            ),
            "awaited": list(dict.fromkeys(id for ids in awaited for id in ids)),
        }


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, the one that it was raised in answer to, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        # A rebuilt exception has its stored causes, and its context is what the body was handling.
        error = error.__cause__ if error.__context__ is None else error.__context__
