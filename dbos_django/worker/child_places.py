"""Keeps track of an executor's local children, which ``engine/local_children.py`` describes."""

import os
import threading
import time
from typing import Protocol

from ..db.ownership import Write
from ..db.wake_events import Wakeable
from ..engine.claim import Claim
from ..engine.definitions import WorkflowDefinition
from ..engine.run import WorkflowRun
from ..engine.run_results import RunResult, Succeeded
from . import saving

#: A parent whose event loop is blocked must not keep its child from ending for longer than this.
_UNSAVED_SECONDS = 0.5


class Pool(Protocol):
    """What local children need from the ``RunPool``."""

    process: str

    def start_child(self, claim: Claim, definition: WorkflowDefinition) -> None: ...
    def save_result(self, run: WorkflowRun, result: RunResult) -> None: ...
    def forget_saved(self, run: WorkflowRun, result: RunResult) -> None: ...


class ChildPlaces:
    """An executor's local children. It passes each one's result to the waiting parent."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.lock = threading.Lock()
        #: The owner tokens of children whose claims may have committed, and that have no run yet.
        self.claiming: set[str] = set()
        #: The places whose parents are waiting, by owner token.
        self.awaited: dict[str, Place] = {}
        #: The results that parents are to save. Whoever removes one must see to it.
        self.unsaved: dict[Place, tuple[WorkflowRun, Succeeded, float]] = {}

    def hand_over(self, run: WorkflowRun, result: RunResult) -> bool:
        """Returns True if the run is a local child whose parent will save this result."""
        if run.claim.owner not in self.awaited or not isinstance(result, Succeeded):
            return False
        with self.lock:
            if (place := self.awaited.pop(run.claim.owner, None)) is None:
                return False
            self.unsaved[place] = run, result, time.monotonic()
        place.on_success.set()
        return True

    def save_overdue(self) -> None:
        """If the parent's write still follows, one of the two finds the child ended already."""
        for place, (_, _, since) in self.unsaved.copy().items():
            if time.monotonic() > since + _UNSAVED_SECONDS:
                place.close(has_saved_ending=False)


class Place:
    """This is an executor's ``ChildPlace``."""

    on_success: Wakeable

    def __init__(self, places: ChildPlaces, definition: WorkflowDefinition) -> None:
        self._places, self._definition = places, definition
        self.owner = f"{places.pool.process}.{os.urandom(8).hex()}"
        places.claiming.add(self.owner)

    def start(self, claim: Claim, on_success: Wakeable) -> None:
        places, self.on_success = self._places, on_success
        places.awaited[self.owner] = self
        places.pool.start_child(claim, self._definition)
        places.claiming.discard(self.owner)

    def take_ending(self) -> Write | None:
        places = self._places
        with places.lock:
            places.awaited.pop(self.owner, None)
            ended = places.unsaved.get(self)
        return None if ended is None else saving.as_write(ended[0], ended[1])[1]

    def close(self, *, has_saved_ending: bool) -> None:
        places = self._places
        # If the claim has committed and the child never started, the poller's audit releases it.
        places.claiming.discard(self.owner)
        with places.lock:
            places.awaited.pop(self.owner, None)
            ended = places.unsaved.pop(self, None)
        if ended is not None:
            finish = places.pool.forget_saved if has_saved_ending else places.pool.save_result
            finish(ended[0], ended[1])
