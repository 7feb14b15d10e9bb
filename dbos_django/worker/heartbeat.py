"""Showing that this worker is alive, and taking over from those that are not."""

import secrets
import time
from collections.abc import Callable

from ..conf import config
from ..db import thread_connections
from ..db.libpq import LibpqConnection
from ..db.notifications import notifier
from ..db.worker_connection import WorkerConnection
from . import leases
from .run_pool import RunPool
from .service import Service, logger


class Heartbeat(Service):
    def __init__(self, executor: RunPool, describe: Callable[[], dict[str, object]]) -> None:
        super().__init__("heartbeat")
        self._executor, self._describe = executor, describe
        self._link = WorkerConnection("heartbeat")
        self._session: LibpqConnection | None = None
        self._session_lock: int | None = None
        self._beat_at: float | None = None
        self._judges_from = 0.0
        self._has_failed = False
        #: Set by the watchdog, for ``workflows health``.
        self.stalled_ms = 0
        #: When it last found no other worker dead or dying.
        self.calm_at: float | None = None

    def turn(self) -> float:
        executor, lease = self._executor, config().lease_seconds
        # A lost session shortens the lease to this, and a frozen process would not know of it.
        safe = min(lease, leases.SESSIONLESS_MS / 1000)
        sent = time.monotonic()
        try:
            pulse = self._beat()
        except BaseException:
            executor.lease_until = 0
            self._has_failed = True
            raise
        if not pulse.known:
            if self._beat_at is not None:
                logger.warning("This worker was taken for dead. It gives up its runs and rejoins.")
                executor.give_up(hand_back=False)
            leases.register(self._link, executor.id, **self._describe())
            return 0
        # After a failed beat, the others may be a beat further behind than this worker.
        patience = safe * (0.4 if self._has_failed else 0.75)
        self._has_failed = False
        if self._beat_at is not None and time.monotonic() > self._beat_at + patience:
            # Whatever kept this worker away may have kept the others away too.
            self._judges_from = time.monotonic() + min(lease, leases.GRACE_MS / 1000)
        had_lapsed = executor.lease_until <= time.monotonic()
        self._beat_at, executor.lease_until = sent, sent + safe * 0.9
        if had_lapsed:
            executor.on_change(True)

        interval = min(1, lease / 4)
        self.calm_at = None
        if sent >= self._judges_from:
            if pulse.next_death_ms is not None:
                if pulse.next_death_ms <= 0:
                    for dead in leases.remove_dead_workers(self._link, executor.id):
                        logger.warning("The worker %s is gone", dead)
                interval = min(interval, max(pulse.next_death_ms / 1000, 0.02))
            if taken := leases.take_over(self._link):
                logger.warning("Workflows requeued from dead workers: %d", len(taken))
                notifier.publish(self._link.take_effects())
            self.calm_at = None if pulse.dying else time.monotonic()
        return sent + interval - time.monotonic()

    def _beat(self) -> leases.HeartbeatResult:
        executor, wire = self._executor, self._link.wire
        if wire is not self._session:
            if self._session is not None:
                thread_connections.after_reconnect()
            # A new key each time, since the server may not yet know that the old session is gone.
            key = secrets.randbits(62)
            self._session_lock = (
                key if wire.direct and leases.hold_session(self._link, key) else None
            )
            self._session = wire
        return leases.beat(
            self._link,
            executor.id,
            running=len(executor.runs),
            stopping=executor.stopping,
            stalled_ms=self.stalled_ms,
            session_lock=self._session_lock,
        )

    def close(self) -> None:
        try:
            leases.unregister(self._link, self._executor.id)
        except Exception as error:
            self.complain(error)
        self._link.close()
