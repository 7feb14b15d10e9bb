"""Replays the commonest kind of call without making a ``DurableCall``, which is most of its cost.

That is a sync body's step that has succeeded, with the same name and arguments as before. Whatever
needs a decision or an error message is left to the ordinary path, which finds nothing changed.
"""

import sys
from threading import get_ident
from typing import Any

from ..db.borrowing import this_thread
from ..errors import SerializationError
from ..serialization import load
from .fingerprints import of_call
from .run import WorkflowRun

#: What ``replay_step`` returns if the call has to be made in the ordinary way.
NOT_REPLAYED: Any = object()


def replay_step(run: WorkflowRun, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the value of the checkpoint at the run's next step id, and moves past it."""
    position, history = run.next_id, run.history
    if (found := history.steps.get(position)) is None or found[0] != name:
        return NOT_REPLAYED
    output, error, format, _ = found[1]
    # An empty output stands for a large one, which has not been read yet. A job has checks of
    # its own.
    if not output or error is not None or run.definition.step is not None:
        return NOT_REPLAYED
    if run.result is not None or get_ident() != run.thread or sys.exception() is not None:
        return NOT_REPLAYED
    for connection in this_thread.connections:
        if connection.in_atomic_block and not run.host.in_test_transaction:
            return NOT_REPLAYED
    recorded = history.fingerprints.get(position)
    if recorded is not None and recorded != of_call(args, kwargs):
        return NOT_REPLAYED
    try:
        value = load(output, format)
    except SerializationError:
        return NOT_REPLAYED
    del history.steps[position]
    run.next_id = position + 1
    return value
