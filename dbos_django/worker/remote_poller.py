"""Wakes the workflows that wait for a DBOS application, by polling that application's tables."""

import math
import time

from ..db.notifications import notifier
from ..db.worker_connection import WorkerConnection
from ..features.remote import polling, sessions
from ..features.remote.watching import POLL_SECONDS, RemoteWatch
from .service import Service, logger

#: How often a process that knows of no such wait looks for those that another process has left.
_IDLE_SECONDS = 5
#: With very many waits it polls less often, so that polling takes at most a fifth of the time.
_REST_PER_WORK = 4


class RemotePoller(Service):
    """A service with a thread of its own, so that an application that hangs delays nothing else."""

    vital = False

    def __init__(self) -> None:
        super().__init__("remote poller")
        self._db = WorkerConnection("remote poller")
        # A new process first opens its connections and claims its first work.
        self._due = time.monotonic() + 1
        self._has_waits = False
        self._eager_until = self._warned_at = -math.inf

    def turn(self) -> float:
        began = time.monotonic()
        if RemoteWatch.has_new_waits:
            # The workflow is suspended a moment after its wait begins, so one look is not enough.
            RemoteWatch.has_new_waits, self._eager_until = False, began + _IDLE_SECONDS
            self._due = self._due if self._has_waits else began
        if began >= self._due:
            sessions.close_idle()
            self._has_waits = bool(polling.poll(self._db, self._warn).systems)
            notifier.publish(self._db.take_effects())
            now = time.monotonic()
            rest = min(max(POLL_SECONDS, (now - began) * _REST_PER_WORK), _IDLE_SECONDS)
            self._due = now + (
                rest if self._has_waits or now < self._eager_until else _IDLE_SECONDS
            )
        return min(self._due - time.monotonic(), POLL_SECONDS)

    def _warn(self, error: Exception) -> None:
        if time.monotonic() >= self._warned_at + 60:
            self._warned_at = time.monotonic()
            logger.warning("Cannot check the waits for a DBOS application: %s", error)

    def close(self) -> None:
        self._db.close()
