"""``dbos.current()``: tells running code which workflow and step it is in."""

import threading
from collections.abc import Callable
from typing import Any

from ..arguments import new_id
from ..engine import idempotency, thread_origins
from ..engine.scope import RunningStep
from ..errors import UsageError


class Current:
    """This object describes the workflow and the step that the calling code is in.

    It also works outside a workflow, where a step is an ordinary call. There the ids are None, and
    ``aborted`` is never set.
    """

    def __init__(self) -> None:
        where = thread_origins.where()
        self._step = step = where if isinstance(where, RunningStep) else None
        self._run = run = where.run if isinstance(where, RunningStep) else where
        self._keys = None if step is None else idempotency.source(step)
        #: These two are None outside a workflow.
        self.workflow_id: str | Any = run and run.id
        self.workflow_name: str | Any = run and run.claim.name
        #: These two are None outside a step.
        self.step_id: int | Any = step and step.step_id
        self.step_name: str | Any = step and step.name
        if run is not None and run.acts_for is not None:
            self.workflow_id, self.workflow_name, self.step_id = run.acts_for
        #: The number of the step's attempt, counting from 1.
        self.attempt = step.attempt if step else 1

    @property
    def idempotency_key(self) -> str:
        """A key to send to other services, so that they can recognize a repeated request.

        It is the same for every attempt of a step, including those after a crash or a resume.
        """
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
        """Whether the caller is a body that is replaying what an earlier run did."""
        return self._step is None and self._run is not None and self._run.replaying

    @property
    def aborted(self) -> threading.Event:
        """An event that is set if the step times out, or its run loses the workflow.

        A run loses its workflow when that is cancelled, deleted or taken over by another worker.
        """
        return self._step.aborted if self._step else threading.Event()

    def on_abort(self, callback: Callable[[], object]) -> None:
        """Calls ``callback`` on another thread when ``aborted`` is set.

        If it is already set, the callback is called at once.
        """
        if self._step is not None:
            self._step.on_abort(callback)


def current() -> Current:
    """Returns a description of the workflow and the step that the caller is in."""
    return Current()
