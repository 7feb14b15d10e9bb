"""The tasks and futures of an async body, which behave the same way in every process.

asyncio and anyio keep tasks in sets, and cancel, wake or return them in the order of the set. That
order normally follows their addresses in memory. Here it follows the order of their creation.
"""

import asyncio
import inspect
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from ..errors import UsageError
from .fingerprints import fingerprint
from .pending_calls import current_body


class _Numbered:
    """An object that hashes as its number within its run.

    A task gets the number only after asyncio has added it to the process's set of all tasks. In
    that set, the equal numbers of different runs would collide.
    """

    number: int | None = None

    def __hash__(self) -> int:
        return id(self) >> 4 if self.number is None else self.number


class BodyFuture(_Numbered, asyncio.Future[Any]):
    """A future that a body has created."""


class BodyTask(_Numbered, asyncio.Task[Any]):
    """A task that runs a body, or that a body has created."""

    #: The same for all tasks that one ``asyncio.gather`` has created, and otherwise None.
    gathering: int | None = None

    def cancel(self, msg: Any = None) -> bool:
        """Cancels the task. Tasks that are cancelled together wake in the order of their creation.

        anyio cancels them in the order of a set of its own objects.
        """
        if (body := current_body.get()) is None:
            return super().cancel(msg)
        with body.scheduled().ranked(hash(self)):
            return super().cancel(msg)


_GATHER, _AS_COMPLETED = asyncio.gather.__code__, asyncio.as_completed.__code__


def creating_function() -> FrameType | None:
    """Returns the frame of ``gather`` or ``as_completed``, if one of them is creating a task."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") in (__package__, "asyncio"):
        if frame.f_code is _GATHER or frame.f_code is _AS_COMPLETED:
            return frame
        frame = frame.f_back
    return None


def is_gather(frame: FrameType) -> bool:
    return frame.f_code is _GATHER


class StartOrder:
    """Gives the coroutines of one ``asyncio.as_completed`` a fixed order in which to start.

    That function starts them in the order of a set, and a coroutine's hash cannot be chosen. So
    they are ranked by their place in its argument or, if that was a generator, by their own
    arguments.
    """

    def __init__(self, frame: FrameType) -> None:
        given = frame.f_locals.get(frame.f_code.co_varnames[0])
        ordered: Any = given if isinstance(given, Sequence | dict | type({}.values())) else ()
        self._places = {id(awaitable): place for place, awaitable in enumerate(ordered)}
        self._arguments: dict[int, list[int]] = {}

    def rank(self, coroutine: Any) -> int:
        if (place := self._places.get(id(coroutine))) is not None:
            return place
        values = list(inspect.getcoroutinelocals(coroutine).values())
        rank = fingerprint(coroutine.__qualname__, *values)
        identities = [rank if type(v) in (int, float, str, bytes) else id(v) for v in values]
        if self._arguments.setdefault(rank, identities) != identities:
            coroutine.close()
            raise UsageError(
                f"A replay could not tell these calls of {coroutine.__qualname__} apart. Give "
                "asyncio.as_completed() a list, and not a generator or a set."
            )
        return rank
