"""Shows that this worker is alive, and takes over from workers and executors that are not."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ..conf import config
from ..db import notifications
from ..db.libpq import LibpqConnection
from ..db.worker_connection import WorkerConnection
from ..engine import abandoned
from ..features import compensation
from . import connection_budget, leases
from .board import WorkerState
from .service import Service, logger

#: A worker is declared dead only once this one has itself seen it miss beats for so long.
_WITNESS_SECONDS = 2.5


class Usage(NamedTuple):
    """The usage is what the supervisor reports about its executors with each beat."""

    #: One for each executor that is alive.
    tags: list[str]
    has_stalled_process: bool
    running: int
    stalled_ms: int
    threads: int
    memory: int
    connections: int


class Heartbeat(Service):
    """The supervisor's only service. It renews the lease on a connection of its own."""

    def __init__(
        self, id: str, state: WorkerState, about: dict[str, object], usage: Callable[[], Usage]
    ) -> None:
        super().__init__("heartbeat")
        #: None until the worker has registered.
        self.budget: connection_budget.Budget | None = None
        #: Held for the length of each turn.
        self.beating = threading.Lock()
        self._id, self._state, self._about, self._usage = id, state, about, usage
        self._db = WorkerConnection("heartbeat")
        self._session: LibpqConnection | None = None
        self._session_lock: int | None = None
        self._beat_at: float | None = None
        self._has_failed = self._has_lost_process = False
        #: No other worker is declared dead before this.
        self._takes_over_from = 0.0
        #: For each other worker, its latest beat and when this one first saw that beat.
        self._seen: dict[str, tuple[int, float]] = {}
        state.busy_at = math.inf

    def process_ended(self) -> None:
        self._has_lost_process, self._state.busy_at = True, math.inf

    def turn(self) -> float:
        with self.beating:
            try:
                return self._turn()
            except BaseException:
                self._state.busy_at = math.inf
                raise

    def _turn(self) -> float:
        sent, usage = time.monotonic(), self._usage()
        try:
            beat = self._beat(usage)
        except BaseException:
            self._state.lease_until, self._has_failed = 0, True
            raise
        if not beat.known:
            if self._beat_at is not None:
                logger.warning("This worker was taken for dead. It gives up its runs and rejoins.")
                self._state.deaths += 1
            leases.register(self._db, self._id, **self._about)
            return 0
        self._renew_lease(sent)
        self.budget = connection_budget.measure(self._db, usage.connections)
        self._look_after_executors(usage)
        interval = min(1, config().lease_seconds / 4)
        next_death = self._take_over(beat.others, usage, sent)
        self._announce(
            is_calm=sent >= self._takes_over_from and not any(o.dying for o in beat.others)
        )
        return sent + min(interval, max(next_death, 0.02)) - time.monotonic()

    def _beat(self, usage: Usage) -> leases.HeartbeatResult:
        with self._db.session() as session:
            if session is not self._session:
                self._state.reconnects += self._session is not None
                # A new key each time, since the server may not know that the old session is gone.
                key = secrets.randbits(62)
                is_held = session.direct and leases.hold_session(self._db, key)
                self._session, self._session_lock = session, key if is_held else None
            return leases.beat(
                self._db,
                self._id,
                running=usage.running,
                stopping=self._state.stop_by < math.inf,
                stalled_ms=usage.stalled_ms,
                processes=len(usage.tags),
                threads=usage.threads,
                memory=usage.memory,
                connections=usage.connections,
                session_lock=self._session_lock,
            )

    def _renew_lease(self, sent: float) -> None:
        lease = config().lease_seconds
        # A lost session shortens the lease to this, and a frozen process would not know of it.
        safe = min(lease, leases.SESSIONLESS_MS / 1000)
        # After a failed beat, the others may be a beat further behind than this worker.
        patience = safe * (0.4 if self._has_failed else 0.75)
        if self._beat_at is not None and time.monotonic() > self._beat_at + patience:
            # Whatever kept this worker away may have kept the others away too.
            self._takes_over_from = time.monotonic() + min(lease, leases.GRACE_MS / 1000)
        self._beat_at, self._has_failed = sent, False
        self._state.lease_until = sent + safe * 0.9

    def _look_after_executors(self, usage: Usage) -> None:
        # Each beat repeats this, since a row may be locked or a dead process's claim commit late.
        if self._has_lost_process:
            if count := leases.requeue_crashed(self._db, self._id, usage.tags):
                logger.warning("Workflows requeued from a dead process: %d", count)
            abandoned.forget_dead(self._db, self._id, usage.tags)
        if usage.has_stalled_process:
            # It may have a cancelled step running, and cannot say so itself.
            compensation.delay_every_undo(self._db, self._id, config().lease_ms)

    def _take_over(self, others: list[leases.OtherWorker], usage: Usage, sent: float) -> float:
        """Returns in how many seconds another worker could be declared dead.

        The database's clock can jump, and then every lease looks expired. So a worker's silence is
        also timed on this machine's clock.
        """
        seen, now = self._seen, time.monotonic()
        self._seen = {
            other.id: known
            if (known := seen.get(other.id)) and known[0] == other.beat_at
            else (other.beat_at, now)
            for other in others
        }
        if sent < self._takes_over_from:
            return math.inf
        left = {
            other.id: max(
                other.left_ms / 1000,
                self._seen[other.id][1] + min(_WITNESS_SECONDS, other.lease_ms / 1000) - now,
            )
            for other in others
        }
        if overdue := [id for id, seconds in left.items() if seconds <= 0]:
            for dead in leases.remove_dead_workers(self._db, overdue):
                logger.warning("The worker %s is gone", dead)
            abandoned.forget_dead(self._db, self._id, usage.tags)
        if taken := leases.take_over(self._db):
            logger.warning("Workflows requeued from dead workers: %d", len(taken))
        return min(left.values(), default=math.inf)

    def _announce(self, *, is_calm: bool) -> None:
        """Tells every executor, this worker's too, of the workflows that have been requeued."""
        effects = self._db.take_effects()
        if effects.new_work:
            notifications.send_notice(
                self._db, "heartbeat", new_work=True, aborted=True, changed=()
            )
        if not is_calm:
            self._state.busy_at = math.inf
        elif effects.new_work or self._state.busy_at == math.inf:
            self._state.busy_at = time.monotonic()

    def close(self) -> None:
        try:
            leases.unregister(self._db, self._id)
            abandoned.forget_dead(self._db, self._id, [])
        except Exception as error:
            self.complain(error)
        self._db.close()
