"""Deletes the workflows that have ended and are older than ``DBOS["RETENTION"]``."""

import math
import time
from datetime import timedelta

from ..conf import config
from ..db import clock
from ..db.worker_connection import WorkerConnection
from ..features.chores import Chore, chores
from ..features.retention import PrunePass
from .service import Service

#: Nothing announces that a handle has been read or a lock released, so now and then a pass starts
#: over. The more the last one had to leave behind, the later that is.
_RESTART_SECONDS = 60
_RESTART_SECONDS_PER_KEPT = 0.005
#: A slow chore is done up to ten times less often, so that it takes about 1% of the time.
_REST_PER_WORK = 100
#: Chores leave a new process alone while it opens its connections and claims its first work.
_FIRST_CHORES_SECONDS = 3


class Pruner(Service):
    """A service that prunes a little at each turn, if the project has set a retention.

    It also does the chores of optional apps.
    """

    vital = False

    def __init__(self) -> None:
        super().__init__("retention")
        self._db = WorkerConnection("retention")
        self._pass = PrunePass(self._db)
        self._restart_at = math.inf
        self._chores_due = dict.fromkeys(chores, time.monotonic() + _FIRST_CHORES_SECONDS)

    def turn(self) -> float:
        pause = self._prune()
        try:
            for chore, due in self._chores_due.items():
                if time.monotonic() >= due:
                    self._do(chore)
        finally:
            if config().retention is None:
                self._db.close()  # Chores are too rare to keep a connection for.
        return pause

    def _do(self, chore: Chore) -> None:
        began, has_more = time.monotonic(), False
        try:
            has_more = chore.work(self._db)
        finally:
            now = time.monotonic()
            rest = 0 if has_more else max(chore.seconds, (now - began) * _REST_PER_WORK)
            self._chores_due[chore] = now + min(rest, 10 * chore.seconds)
            self._db.take_effects()  # Workers find what it has woken at their next poll.

    def _prune(self) -> float:
        if (retention := config().retention) is None:
            return 1
        if time.monotonic() >= self._restart_at:
            self._pass, self._restart_at = PrunePass(self._db), math.inf
        if self._pass.advance(clock.now(self._db) - retention // timedelta(milliseconds=1)):
            return 0
        if self._restart_at == math.inf:
            kept = self._pass.seen - self._pass.deleted
            pause = max(_RESTART_SECONDS, kept * _RESTART_SECONDS_PER_KEPT)
            self._restart_at = time.monotonic() + pause
        return 1

    def close(self) -> None:
        self._db.close()
