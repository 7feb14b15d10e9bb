"""Deletes the workflows that have ended and are older than ``DBOS["RETENTION"]``."""

import math
import time
from datetime import timedelta

from ..conf import config
from ..db import clock
from ..db.worker_connection import WorkerConnection
from ..features.retention import PrunePass
from .service import Service

#: Nothing announces that a handle has been read or a lock released, so now and then a pass starts
#: over. The more the last one had to leave behind, the later that is.
_RESTART_SECONDS = 60
_RESTART_SECONDS_PER_KEPT = 0.005


class Pruner(Service):
    """It prunes a little at each turn, if the project has set a retention."""

    vital = False

    def __init__(self) -> None:
        super().__init__("retention")
        self._db = WorkerConnection("retention")
        self._pass = PrunePass(self._db)
        self._restart_at = math.inf

    def turn(self) -> float:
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
