"""What running code can learn about its own place."""

import threading
from collections.abc import Callable
from typing import Any

from ..arguments import new_id
from ..engine import idempotency, thread_origins
from ..engine.scope import RunningStep
from ..errors import UsageError


class Current:
    """Outside a workflow, where a step is a plain call, it has no ids and is never aborted."""

    def __init__(self) -> None:
        where = thread_origins.where()
        self._step = step = where if isinstance(where, RunningStep) else None
        self._run = run = where.run if isinstance(where, RunningStep) else where
        self._keys = None if step is None else idempotency.source(step)
        #: None outside a workflow.
        self.workflow_id: str | Any = run and run.id
        self.workflow_name: str | Any = run and run.claim.name
        #: None outside a step.
        self.step_id: int | Any = step and step.step_id
        self.step_name: str | Any = step and step.name
        #: Counts from 1.
        self.attempt = step.attempt if step else 1

    @property
    def idempotency_key(self) -> str:
        """The same for each attempt of a step, across crashes and resumes too."""
        if self._keys is not None:
            return self._keys.key
        if self._run is not None:
            raise UsageError(
                "An idempotency key belongs to one step, and a body has many. Read it inside the "
                "step, or make a key with dbos.uuid()."
            )
        if thread_origins.in_worker:
            raise UsageError(
                "This thread belongs to no step, so its idempotency key would differ on a retry. "
                "Read the key in the step and pass it on, or use a ThreadPoolExecutor."
            )
        return f"{new_id()}:0"

    @property
    def replaying(self) -> bool:
        """True in a body while it repeats what an earlier execution did."""
        return self._step is None and self._run is not None and self._run.replaying

    @property
    def aborted(self) -> threading.Event:
        """Set when the step has timed out, or its workflow is cancelled, deleted or taken over."""
        return self._step.aborted if self._step else threading.Event()

    def on_abort(self, callback: Callable[[], object]) -> None:
        """Calls back, on another thread, when ``aborted`` is set; at once if it already is."""
        if self._step is not None:
            self._step.on_abort(callback)


def current() -> Current:
    """The workflow and the step that the caller is in."""
    return Current()
