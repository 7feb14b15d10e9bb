"""A worker's life: start, watch its own loops, and stop without losing anything."""

import gc
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..db.django_connection import DjangoConnection
from ..db.notifications import Notice, notifier
from ..db.statements import PostCommitEffects
from ..engine import definitions, guards, thread_origins
from ..engine.definitions import declared_queues
from ..features import blocking
from ..features.queues import queue_rows
from .heartbeat import Heartbeat
from .pruner import Retention
from .queue_poller import QueuePoller
from .run_pool import RunPool
from .scheduler import Scheduler
from .service import Service, logger
from .watchdog import Watchdog


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    #: None serves every queue.
    queues: list[str] | None = None
    concurrency: int = 32
    async_concurrency: int = 500
    grace: float = 25
    burst: bool = False


class Worker:
    def __init__(self, options: WorkerOptions) -> None:
        self.options = options
        # The id goes into SET LOCAL, which takes no parameters.
        host = re.sub(r"[^\w.-]", "", socket.gethostname(), flags=re.ASCII)[:30]
        self.id = f"{host}-{os.getpid()}-{os.urandom(3).hex()}"
        self.executor = executor = RunPool(self.id, options.concurrency, options.async_concurrency)
        self._dispatcher = QueuePoller(executor, options.queues)
        self._heartbeat = Heartbeat(executor, self._describe)
        self._scheduler = Scheduler(executor)
        #: In the order in which they stop.
        self._services: list[Service] = [
            self._scheduler,
            Retention(),
            self._dispatcher,
            executor.checkpoints,
            executor.outbox,
            executor.reporter,
            self._heartbeat,
        ]
        self._stop_by: float | None = None
        self._busy_at = 0.0

    def stop(self, grace: float | None = None) -> None:
        """Asks ``run`` to return. It only sets flags, so a signal handler can call it."""
        deadline = time.monotonic() + (self.options.grace if grace is None else grace)
        self._stop_by = min(deadline, self._stop_by or deadline)
        self.executor.stopping = True

    def run(self) -> bool:
        """Returns once it has stopped: False if that was because one of its loops hung."""
        self._begin()
        watchdog = Watchdog([*self._services, self.executor.loop])
        while self._stop_by is None:
            if not watchdog.tick():
                # Nothing is handed back. One of its workflows may be the cause, and only what
                # counts as a crash can ever stop that one.
                self.executor.lease_until = 0
                self._heartbeat.finish()
                return False
            self._heartbeat.stalled_ms = watchdog.stalled_ms
            if self.options.burst and self._is_drained():
                self.stop()
        self._wind_down()
        return True

    def _begin(self) -> None:
        guards.install()
        db = DjangoConnection()
        queue_rows.declare(db, declared_queues())
        # A restart may follow a fix that the digest cannot see, such as a new secret.
        names = list(definitions.workflows)
        blocking.forget_failed_replays(db, self.executor.code, names, self.options.queues)
        db.connection.close()
        notifier.relay, notifier.on_notice = self._relay, self._hear
        notifier.listen()
        thread_origins.in_worker = True
        # The project's modules live for good, and each full collection would walk them again.
        gc.freeze()
        served = ", ".join(self.options.queues) if self.options.queues else "all queues"
        logger.info(
            "Worker %s serves %s with %d threads", self.id, served, self.options.concurrency
        )

    def _describe(self) -> dict[str, object]:
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "queues": self.options.queues,
            "names": sorted(definitions.workflows),
            "concurrency": self.options.concurrency,
        }

    def _relay(self, effects: PostCommitEffects) -> None:
        if effects.work or effects.aborted:
            self._dispatcher.nudge(audit=effects.aborted)
        self.executor.outbox.announce(effects)
        for report in effects.reports:
            self.executor.report(report)

    def _hear(self, notice: Notice) -> None:
        if notice.work or notice.aborted:
            self._dispatcher.nudge(audit=notice.aborted, follow_up=True)

    def _is_drained(self) -> bool:
        """Nothing runs, and a survey that began after the last run ended found nothing due."""
        now = time.monotonic()
        if (
            self.executor.runs
            or not self.executor.outbox.is_empty
            or self._heartbeat.calm_at is None
        ):
            self._busy_at = now
            return False
        if (self._scheduler.idle_at or 0) <= self._busy_at:
            self._scheduler.wake()
            return False
        self._busy_at = max(self._busy_at, self._scheduler.busy_at)
        idle_at = self._dispatcher.idle_at
        if idle_at is not None and idle_at <= max(self._busy_at, self.executor.passed_on_until):
            self._dispatcher.nudge()
            return False
        return idle_at is not None and not self.executor.runs

    def _wind_down(self) -> None:
        executor = self.executor
        if executor.runs:
            logger.info("Stopping: %d workflows finish their steps first", len(executor.runs))
        self._heartbeat.wake()
        self._dispatcher.wake()
        for run in executor.runs.copy().values():
            run.wake_waits()
        # A claim that was under way when the flag was set has landed once the loop has turned.
        turns = self._dispatcher.turns + 1
        self._wait(lambda: self._dispatcher.turns >= turns, 2)
        self._wait(
            lambda: (
                (not executor.runs and self._has_told_all())
                or time.monotonic() >= (self._stop_by or 0)
            )
        )
        if executor.runs:
            logger.warning("Handing back %d workflows whose steps still run", len(executor.runs))
            executor.give_up(hand_back=True)
        self._wait(self._has_told_all, 3)
        for service in self._services:
            service.finish()
        notifier.relay = notifier.on_notice = None
        thread_origins.in_worker = False
        logger.info("Worker %s has stopped", self.id)

    def _has_told_all(self) -> bool:
        return self.executor.outbox.is_empty and not self.executor.reporter.backlog

    @staticmethod
    def _wait(condition: Callable[[], bool], seconds: float = threading.TIMEOUT_MAX) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.01)
