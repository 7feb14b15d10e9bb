"""Provides the three operations that features are built from: ``read``, ``write`` and ``wait``.

What an operation does depends on where it is called from.

| Called from | It does                                                                          |
|-------------|----------------------------------------------------------------------------------|
| A body      | Returns the recorded answer, or else commits the work together with a checkpoint |
| A step      | Records nothing, and commits only while the step's run owns the workflow         |
| Elsewhere   | Uses the caller's open transaction, or a plain one                               |

For ``read`` and ``write``, a feature passes the name that its checkpoints get, and a function that
runs its SQL. For ``wait`` it passes a ``Wait``, which has the name and says what to check.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from ..arguments import When
from ..db.statements import Database
from ..errors import SerializationError, WaitTimeout
from . import error_results, suspending, waiting
from .batched_calls import BatchedCall, try_batched
from .durable_call import DurableCall
from .outcomes import Outcome, Outcomes
from .run_transactions import (
    Shortcut,
    commit_unrecorded,
    commit_with_checkpoints,
    look_up,
    try_shortcut,
)
from .waiting import Wait

T = TypeVar("T")


async def read(call: DurableCall, name: str, query: Callable[[Database], T]) -> T:
    """Runs queries that change nothing. In a body, the result is checkpointed for replays."""
    if call.run is None:
        return await commit_unrecorded(call, query, writes=False, single=True, repeatable=True)
    return await write(call, name, query)


async def reread(call: DurableCall, name: str, query: Callable[[Database], T]) -> T:
    """Reads rows that never change. A body saves no copy, so each replay reads them again."""
    if (run := call.run) is None:
        return await read(call, name, query)
    found: list[T] = []
    await write(call, name, lambda db: found.append(query(db)))
    if found:
        return found[-1]
    try:
        return await look_up(call, query)
    except Exception as error:  # The first run had no error here, so the body must not see one.
        problem = SerializationError(str(error))
        raise run.halt(error_results.for_unreadable(run, f"step {call.id}", problem)) from error


async def write(
    call: DurableCall,
    name: str,
    work: Callable[[Database], T],
    *,
    single: bool = False,
    repeatable: bool = False,
    batched: BatchedCall | None = None,
) -> T:
    """Runs work that changes something, and returns its value. In a body it happens exactly once.

    ``single`` means that the work needs no transaction around it. ``repeatable`` means that it is
    safe to run again if the connection breaks during the commit. A body first tries the
    ``batched`` call, which does the same without a transaction of its own.
    """
    if call.run is None:
        return await commit_unrecorded(
            call, work, writes=True, single=single, repeatable=repeatable
        )
    outcome = await try_batched(call, name, batched) if batched and call.unrecorded(name) else None
    if outcome is None:
        outcome = (await write_outcomes(call, name, lambda db: {0: Outcome.of(work(db))}))[0]
    value: T = call.deliver(name, outcome)
    return value


async def write_outcomes(
    call: DurableCall,
    name: str,
    work: Callable[[Database], Outcomes],
    *,
    single: bool = False,
    repeatable: bool = False,
    shortcut: Shortcut | None = None,
) -> Outcomes:
    """Does the same as ``write``, for work that builds its own checkpoints.

    The work returns one outcome for each offset in ``call.unrecorded()``. Starting workflows needs
    this, because each checkpoint names the child. A body first tries the ``shortcut``, a single
    statement that does the same in fewer round trips.
    """
    if call.run is None:
        return await commit_unrecorded(
            call, work, writes=True, single=single, repeatable=repeatable
        )
    recorded = await call.replay(name)
    if not call.unrecorded(name):
        return recorded
    if shortcut is not None and (outcome := await try_shortcut(call, name, shortcut)) is not None:
        return {0: outcome}
    return recorded | await commit_with_checkpoints(call, name, work)


async def wait(call: DurableCall, watched: Wait, timeout: When | None) -> Outcomes:
    """Waits for something in the database. If a body has to wait long, its workflow is suspended.

    CONTRIBUTING.md has the checklist for adding a kind of wait.
    """
    recorded = await call.replay(watched.name)
    if watched.is_answered(recorded):
        return recorded
    return recorded | await waiting.watch(call, watched, timeout)


async def remember(call: DurableCall, name: str, choose: Callable[[], T], ends_at: int = 0) -> T:
    """Checkpoints a value that needs no query, such as a random number. Only a body can call it.

    ``ends_at`` is stored as the checkpoint's completion time, if it lies in the future.
    """
    run = call.body
    if (outcome := (await call.replay(name)).get(0)) is None:
        outcome = Outcome.of(choose())
        await suspending.until_allowed(call)
        now = run.now()
        await call.checkpoint(name, outcome, now, max(ends_at, now))
    value: T = call.deliver(name, outcome)
    return value


NO_DEFAULT: Any = object()


def or_default(call: DurableCall, name: str, outcome: Outcome, default: Any) -> Any:
    """Returns or raises a wait's outcome, except that a timeout returns ``default`` if it is set.

    Only this wait's own timeout counts, not a ``WaitTimeout`` that another workflow failed with.
    """
    wants_default = default is not NO_DEFAULT and outcome.error and outcome.child is None
    if wants_default and isinstance(call.decode(outcome), WaitTimeout):
        return default
    return call.deliver(name, outcome)
