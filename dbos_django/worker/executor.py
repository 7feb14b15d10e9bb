"""An executor is a process that claims workflows and runs them."""

import gc
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from .. import forks, processes
from ..background import start_thread
from ..conf import config
from ..db import borrowing, worker_connection
from ..db.notifications import Notice, notifier
from ..db.session_pool import SessionPool
from ..db.statements import PostCommitEffects
from ..db.step_sessions import pools
from ..engine import guards, thread_origins
from ..engine.alarms import alarms
from ..engine.claim import Claimant
from . import connection_budget, machine, pinning
from .board import Board, ExecutorState
from .options import WorkerOptions
from .pruner import Pruner
from .queue_poller import QueuePoller
from .remote_poller import RemotePoller
from .run_pool import RunPool
from .scheduler import Scheduler
from .service import Service, logger
from .watchdog import Watchdog

_TICK_SECONDS = 0.05
#: An abandoned attempt gets this long to return, before its process is replaced to be rid of it.
_ABANDONED_SECONDS = 3
_SOLO_IDLE_SECONDS = 1
_EXIT_HOOK_SECONDS = 3
_PYTHONS_GC_THRESHOLD = 2000 if sys.version_info >= (3, 13) else 700


class Executor:
    """One executor. Its main thread follows the board, governs threads and watches services."""

    def __init__(
        self, claimant: Claimant, options: WorkerOptions, board: Board, state: ExecutorState
    ) -> None:
        self._options, self._board, self._state = options, board, state
        self._supervisor = os.getppid()
        # The services pick this pool up as they are made.
        self._engine_sessions = SessionPool[worker_connection.EngineSession](1)
        worker_connection.shared_pool = self._engine_sessions
        self._pool = pool = RunPool(claimant, options, board, state)
        self._has_work = threading.Event()
        self._poller = QueuePoller(pool, options.queues, on_backlog=self._has_work.set)
        self._scheduler = Scheduler(pool)
        #: In the order in which they stop.
        self._services: list[Service] = [
            *([] if state.is_solo else [self._scheduler, Pruner(), RemotePoller()]),
            self._poller,
            pool.checkpoints,
            pool.streams,
            pool.outcomes,
            pool.reporter,
        ]
        self._watchdog = Watchdog([*self._services, pool.loop])
        self._deaths, self._reconnects = board.worker.deaths, board.worker.reconnects
        self._busy_at = time.monotonic()

    def run(self) -> NoReturn:
        self._begin()
        while not self._pool.stopping:
            self._tick()
            if self._state.is_solo:
                self._leave_when_idle()
            elif self._options.burst and self._is_drained():
                self._board.stop(self._options.grace)
        self._wind_down()
        # An ordinary exit would wait for a log handler that hangs.
        is_logged = logger.flush()
        self._run_exit_hooks()
        if self._pool.runs or self._pool.abandoned:
            # Those steps belong to others now, and an ordinary exit would wait for their threads.
            processes.kill_descendants(os.getpid())
        elif self._options.owns_process and is_logged and not self._pool.reporter.backlog:
            raise SystemExit(0)
        forks.exit_now(0)

    def _begin(self) -> None:
        # A terminal and systemd signal every process of the worker, and not just the supervisor.
        for number in forks.STOP_SIGNALS:
            signal.signal(number, lambda number, frame: setattr(self._pool, "stopping", True))
        forks.handles_signals = forks.is_executor = thread_origins.in_worker = True
        machine.schedule_for_throughput()  # Before any thread starts, so that each inherits it.
        pinning.exempt_imports_and_forks(self._state)
        borrowing.install()
        guards.install()
        alarms.publish = lambda moment: setattr(self._state, "next_timeout", moment)
        notifier.relay, notifier.on_notice = self._relay, self._hear
        notifier.listen()
        for hook in self._options.on_executor_start:
            hook()
        # The project's modules live for good, and each full collection would walk them again.
        gc.freeze()
        # Hundreds of runs are alive at once, and frequent collections would keep walking them.
        if gc.get_threshold()[0] == _PYTHONS_GC_THRESHOLD:  # Any other is the project's choice.
            gc.set_threshold(10_000)

    def _relay(self, effects: PostCommitEffects) -> None:
        """Takes the effects of this process's own commits."""
        if effects.new_work or effects.aborted:
            self._poller.nudge(audit=effects.aborted)
        self._pool.outcomes.announce(effects)
        for report in effects.reports:
            self._pool.report(report)

    def _hear(self, notice: Notice) -> None:
        if notice.new_work or notice.aborted:
            self._poller.nudge(audit=notice.aborted, follow_up=True)

    # One turn of the main thread

    def _tick(self) -> None:
        pool = self._pool
        self._follow_board()
        # Workflows are not released here. One of them may be the cause, and only what counts as a
        # crash can ever stop that one.
        if not self._watchdog.check() or os.getppid() != self._supervisor:
            logger.flush()
            forks.exit_now(1)
        self._publish()
        size = pool.threads.size
        self._has_work.clear()
        if (self._poller.has_backlog and not pool.stopping) or pool.threads.load > size:
            pool.governor.sample()
        else:
            pool.governor.rest()
            self._has_work.wait(0.01 if pool.stopping else _TICK_SECONDS)
        if pool.threads.size > size:
            pool.on_room()

    def _follow_board(self) -> None:
        worker, state, pool = self._board.worker, self._state, self._pool
        # The lease is read first. If it is one from after a death, the death is then seen too.
        lease_until = worker.lease_until
        if self._deaths != (deaths := worker.deaths):
            self._deaths = deaths
            pool.give_up(release=False)
        had_lapsed, pool.lease_until = pool.lease_until <= time.monotonic(), lease_until
        if had_lapsed and lease_until > time.monotonic():
            self._poller.nudge(urgent=True)
        if self._reconnects != (reconnects := worker.reconnects):
            self._reconnects = reconnects
            pools[config().database].distrust()
        if pool.stopping and not self._board.is_stopping:
            state.must_retire = True  # It alone was signalled, so another must take its place.
        for_engine, for_steps = connection_budget.split(state.connection_limit)
        self._engine_sessions.resize(for_engine)
        pools.resize(for_steps, may_overdraw=worker.has_spare_connections)
        if (cap := self._options.concurrency) is not None:
            in_use = max(pool.threads.threads, min(pool.threads.size, pool.threads.load))
            pool.governor.cap = self._board.reserve(state, "thread_places", cap=cap, in_use=in_use)
        pool.governor.apply()

    def _publish(self) -> None:
        state, pool, now = self._state, self._pool, time.monotonic()
        state.ticks += 1
        state.running, state.threads = len(pool.runs), pool.threads.threads
        sessions = self._engine_sessions.size + pools[config().database].size
        state.connections = sessions + notifier.listening
        state.stalled_ms = max(self._watchdog.stalled_ms, round(self._stuck_seconds() * 1000))
        state.is_saturated = pool.governor.needs_another_process
        state.loaded_at = pool.governor.loaded_at
        state.is_blocked = pool.loop.blocked_seconds > 1
        state.abandoned = len(pool.abandoned)
        state.wants_replacing = pool.reporter.is_exhausted or any(
            attempt.blocks_loop or now > since + _ABANDONED_SECONDS
            for attempt, since in pool.abandoned.copy().items()
        )

    def _stuck_seconds(self) -> float:
        """For how long work has been waiting while every thread that it may have stood still."""
        governor = self._pool.governor
        if not (governor.is_at_ceiling and self._poller.has_backlog):
            return 0
        # Under a cap, a few long steps are nothing unusual, unless they wait for other workflows.
        if governor.cap is not None and len(governor.waiting) < governor.cap:
            return 0
        return time.monotonic() - governor.progressed_at

    # Stopping

    def _leave_when_idle(self) -> None:
        if self._pool.runs:
            self._busy_at = time.monotonic()
        elif time.monotonic() > self._busy_at + _SOLO_IDLE_SECONDS:
            self._pool.stopping = True

    def _is_drained(self) -> bool:
        """Nothing runs, and a look at the queues that began after the last run found nothing."""
        pool, worker, now = self._pool, self._board.worker, time.monotonic()
        # The board says infinity for as long as the heartbeat cannot tell. That must not stick.
        self._busy_at = max(self._busy_at, min(worker.busy_at, now))
        if pool.runs or not pool.outcomes.is_empty or worker.executors > 1:
            self._busy_at = now
        if self._busy_at >= now or pool.avoids_crashed_until > now:
            return False
        if (self._scheduler.idle_at or 0) <= self._busy_at:
            self._scheduler.wake()
            return False
        self._busy_at = max(self._busy_at, self._scheduler.busy_at)
        idle_at = self._poller.idle_at
        if idle_at is not None and idle_at <= max(self._busy_at, pool.avoids_crashed_until):
            self._poller.nudge()
            return False
        return idle_at is not None and not pool.runs

    def _wind_down(self) -> None:
        """Lets running steps finish. Each run releases its workflow at its next call."""
        pool = self._pool
        self._poller.wake()
        for run in pool.runs.copy().values():
            run.wake_waits()
        # A claim that was under way when the flag was set has landed once the loop has turned.
        turns = self._poller.turns + 1
        self._wait(lambda: self._poller.turns >= turns, 2)
        self._wait(self._is_done)
        if pool.runs:
            logger.warning("Releasing %d workflows whose steps still run", len(pool.runs))
            pool.give_up(release=True)
        self._wait(self._has_sent_all, 3)
        for service in self._services:
            service.finish()
        notifier.relay = notifier.on_notice = None

    def _run_exit_hooks(self) -> None:
        """They send data elsewhere, so they get threads and only a little time."""
        threads = [start_thread("exit", hook) for hook in self._options.on_executor_exit]
        deadline = time.monotonic() + _EXIT_HOOK_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _is_done(self) -> bool:
        pool = self._pool
        if pool.loop.blocked_seconds > _ABANDONED_SECONDS and any(
            attempt.blocks_loop for attempt in pool.abandoned.copy()
        ):
            pool.loop.vital = False  # The steps on threads may take as long as they need.
            pool.release_runs_on_loop()
        is_overdue = time.monotonic() >= self._board.worker.stop_by
        return is_overdue or (not pool.runs and self._has_sent_all())

    def _has_sent_all(self) -> bool:
        reporter = self._pool.reporter
        is_reported = not reporter.backlog or (reporter.is_stuck and not self._board.is_stopping)
        return self._pool.outcomes.is_empty and is_reported

    def _wait(self, condition: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._tick()
