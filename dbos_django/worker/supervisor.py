"""The supervisor is the worker's first process. It starts, watches and replaces the executors."""

import os
import re
import socket
import time

from django.db import connections

from .. import forks, processes
from ..conf import config
from ..db.django_connection import DjangoConnection
from ..engine import definitions
from ..engine.claim import Claimant
from ..engine.code_digest import code_digest
from ..features import blocking
from ..features.queues import queue_rows
from . import pinning
from .board import Board
from .child import Child
from .connection_budget import MINIMUM, PER_EXECUTOR
from .executor import Executor
from .governor import MAX_THREADS
from .heartbeat import Heartbeat, Usage
from .options import WorkerOptions
from .service import logger
from .watchdog import Stopwatch, Watchdog

_TICK_SECONDS = 0.02
_MAX_SOLOS = 8
#: How many executors may be retiring or stalled at once, beside those that serve.
_MAX_LEAVING = 4
#: An executor beyond the first is retired once the work has not needed it for this long.
_SURPLUS_SECONDS = 10
#: How long a new worker waits for the others to give up connections before it takes its minimum.
_PATIENCE_SECONDS = 3
#: How long after the end of the grace period an executor is killed.
_EXIT_SECONDS = 6


class Supervisor:
    """A worker's first process. It runs no project code, so no step can cost it its lease."""

    def __init__(self, options: WorkerOptions) -> None:
        self.options = options
        # The id goes into SET LOCAL, which takes no parameters.
        host = re.sub(r"[^\w.-]", "", socket.gethostname(), flags=re.ASCII)[:30]
        self.id = f"{host}-{os.getpid()}-{os.urandom(3).hex()}"
        self._code = code_digest()
        self._board = Board(options.processes + _MAX_SOLOS + _MAX_LEAVING)
        #: The heartbeat's thread reads this list, so it is replaced and never changed.
        self._children: list[Child] = []
        self._heartbeat = Heartbeat(self.id, self._board.worker, self._describe(), self._usage)
        self._watchdog = Watchdog([self._heartbeat])
        self._solos_wanted = 0
        self._is_at_standstill = False
        self._started_at = self._served_at = self._needed_at = time.monotonic()
        self._measured_at = self._next_fork_at = 0.0

    def stop(self, grace: float | None = None) -> None:
        """Asks ``run`` to return. A signal handler or an executor can call it."""
        self._board.stop(self.options.grace if grace is None else grace)

    def run(self) -> bool:
        """Returns once the worker has stopped. False means that its heartbeat hung."""
        self._begin()
        stopwatch, board = Stopwatch(), self._board
        has_announced_stop = False
        while self._children or not board.is_stopping:
            if not self._watchdog.check():
                for child in self._children:
                    child.kill()
                logger.flush()
                return False
            self._watch(stopwatch.lap())
            if not board.is_stopping:
                self._retire_or_start()
            elif not has_announced_stop:
                has_announced_stop = True
                self._announce_stop()
            self._publish()
            pinning.update(self._children)
            self._report_standstill()
            time.sleep(_TICK_SECONDS)
        self._heartbeat.finish()
        logger.info("Worker %s has stopped", self.id)
        if not logger.flush() and self.options.owns_process:
            forks.exit_now(0)  # An ordinary exit would wait for the log handler that hangs.
        return True

    def _begin(self) -> None:
        db = DjangoConnection()
        queue_rows.declare(db, definitions.declared_queues())
        # A restart may follow a fix that the digest cannot see, such as a new secret.
        names = list(definitions.workflows)
        blocking.forget_failed_replays(db, self._code, names, self.options.queues)
        for connection in connections.all(initialized_only=True):
            connection.close()
            if hasattr(connection, "close_pool"):
                connection.close_pool()
        forks.handles_signals = True
        served = ", ".join(self.options.queues) if self.options.queues else "all queues"
        logger.info(
            "Worker %s serves %s with up to %d processes", self.id, served, self.options.processes
        )

    def _announce_stop(self) -> None:
        if running := sum(child.state.running for child in self._children):
            logger.info("Stopping: %d workflows finish their steps first", running)
        self._heartbeat.wake()

    # Watching

    def _watch(self, elapsed: float) -> None:
        now = time.monotonic()
        if measure := now > self._measured_at + 0.25:
            self._measured_at = now
        for child in self._children:
            if (code := processes.poll(child.pid)) is not None:
                self._ended(child, code)
                continue
            child.observe(elapsed)
            if measure:
                child.memory = processes.memory_of(child.pid)
            if reason := child.reason_to_kill():
                logger.error("The process %d %s, and is killed", child.pid, reason)
                child.kill()
            elif now > self._board.worker.stop_by + _EXIT_SECONDS and not child.was_killed:
                child.kill()
            suspects = child.state.suspects
            self._solos_wanted += suspects - child.suspects_seen
            child.suspects_seen = suspects

    def _report_standstill(self) -> None:
        was, stalled_ms = self._is_at_standstill, self._stalled_ms()
        self._is_at_standstill = stalled_ms > config().lease_ms
        if self._is_at_standstill and not was:
            hint = " Its steps may need a higher --concurrency." if self.options.concurrency else ""
            logger.error("The worker has made no progress for %d s.%s", stalled_ms // 1000, hint)

    def _stalled_ms(self) -> int:
        """For how long the worker has been unable to do its work. ``health`` judges this."""
        children = self._children
        serving = [child.state for child in children if child.is_serving]
        stalls = [round((time.monotonic() - self._served_at) * 1000)]
        stalls += [state.stalled_ms for state in serving]
        if self.options.concurrency and not any(state.thread_places for state in serving):
            # A stalled executor cannot give up its share of the cap.
            stalls += [child.silent_ms for child in children]
        return max(stalls)

    def _ended(self, child: Child, code: int) -> None:
        if code != 0 and not child.was_killed:
            logger.error("The process %d %s", child.pid, processes.describe_exit(code))
        if code != 0 and not child.state.ticks:
            self._next_fork_at = time.monotonic() + 1  # It could not even start.
        self._heartbeat.process_ended()
        self._children = [other for other in self._children if other is not child]
        self._board.clear(child.state)
        self._heartbeat.wake()

    # Starting and retiring

    def _retire_or_start(self) -> None:
        now, budget = time.monotonic(), self._heartbeat.budget
        if budget is None:
            return
        serving = [child for child in self._children if child.is_serving]
        # Even a crowded server gives a new process its connections if the old one will go at once.
        can_afford = budget.spare >= PER_EXECUTOR
        leaving = len(self._children) - len(serving) - self._solos
        for child in serving:
            reason = self._reason_to_replace(child)
            if reason and leaving < _MAX_LEAVING and (can_afford or not leaving):
                logger.warning("The process %d %s, and is replaced", child.pid, reason)
                child.state.must_retire = True
                return
        if any(child.is_saturated for child in serving):
            self._needed_at = now
        affordable = (budget.connections - 1) // PER_EXECUTOR
        if not serving:
            if budget.connections >= MINIMUM or now > self._started_at + _PATIENCE_SECONDS:
                self._start(is_solo=False)
        elif self._solos_wanted:
            most = min(_MAX_SOLOS, max((self.options.concurrency or MAX_THREADS) // 2, 1))
            if self._solos >= most or (self._solos and budget.spare < PER_EXECUTOR * self._solos):
                self._solos_wanted = 0  # Those that are left are found again in a moment.
            elif self._start(is_solo=True):
                self._solos_wanted -= 1
        elif len(serving) > 1 and (len(serving) > affordable or self._has_surplus(serving)):
            min(reversed(serving), key=lambda child: child.state.running).state.must_retire = True
        elif len(serving) < min(self._most_serving, affordable) and all(
            child.is_saturated for child in serving
        ):
            self._start(is_solo=False)

    @property
    def _solos(self) -> int:
        return sum(child.state.is_solo for child in self._children)

    @property
    def _most_serving(self) -> int:
        return min(self.options.processes, self.options.concurrency or self.options.processes)

    def _reason_to_replace(self, child: Child) -> str | None:
        if child.state.wants_replacing:
            return "has threads that do not return"
        if self.options.max_memory is not None and child.memory > self.options.max_memory:
            return f"uses {child.memory // 2**20} MB, more than --max-memory"
        return None

    def _has_surplus(self, serving: list[Child]) -> bool:
        if len(serving) > self._most_serving:  # One that was stalled has come back.
            return True
        # With --burst, the last executor decides that the work is done.
        patience = 0.3 if self.options.burst else _SURPLUS_SECONDS
        is_unneeded = time.monotonic() > max(self._needed_at, serving[-1].started_at) + patience
        return is_unneeded and any(not child.state.running for child in serving)

    def _start(self, *, is_solo: bool) -> bool:
        """Forks an executor, unless that has to wait. In the executor, it never returns."""
        taken = {id(child.state) for child in self._children}
        state = next((slot for slot in self._board.slots if id(slot) not in taken), None)
        if state is None or time.monotonic() < self._next_fork_at:
            return False
        # During a beat, that thread may hold a lock inside libpq that the child would inherit. And
        # a beat must know of every executor that can have claimed anything.
        if not self.options.no_fork.acquire(timeout=0.1):
            return False
        if not self._heartbeat.beating.acquire(blocking=False):
            self.options.no_fork.release()
            return False
        self._board.clear(state)
        state.is_solo, tag = is_solo, os.urandom(4).hex()
        self._children = [*self._children, child := Child(0, tag, state)]
        self._publish()
        try:
            child.pid = processes.fork()
        except OSError as error:
            logger.error("No process can be started: %s", error)
            self._children, self._next_fork_at = self._children[:-1], time.monotonic() + 1
            return False
        finally:
            self._heartbeat.beating.release()
            self.options.no_fork.release()
        if child.pid == 0:
            self._become_executor(child)
        return True

    def _become_executor(self, child: Child) -> None:
        try:
            claimant = Claimant(self.id, self._code, child.tag)
            Executor(claimant, self.options, self._board, child.state).run()
        except BaseException as error:
            if isinstance(error, SystemExit) and self.options.owns_process:
                raise
            logger.exception("An executor failed")
            logger.flush()
            forks.exit_now(1)

    # Telling the executors and the database

    def _publish(self) -> None:
        worker, budget, children = self._board.worker, self._heartbeat.budget, self._children
        serving = [child for child in children if child.is_serving]
        worker.executors, worker.serving, worker.solos = len(children), len(serving), self._solos
        if serving or self._board.is_stopping:
            self._served_at = time.monotonic()
        if budget is None:
            return
        worker.has_spare_connections = budget.spare > 0
        # One that is leaving keeps what its steps are using, within an equal share.
        left = budget.connections - 1
        for child in children:
            if not child.is_serving:
                share = left // len(children) if child.state.must_retire else 0
                child.state.connection_limit = max(share, PER_EXECUTOR)
                left -= max(child.state.connections, PER_EXECUTOR)
        for child in serving:
            child.state.connection_limit = max(left // len(serving), PER_EXECUTOR)

    def _describe(self) -> dict[str, object]:
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "queues": self.options.queues,
            "names": sorted(definitions.workflows),
            "concurrency": self.options.concurrency or MAX_THREADS * self.options.processes,
        }

    def _usage(self) -> Usage:
        children = self._children
        states = [child.state for child in children]
        return Usage(
            tags=[child.tag for child in children],
            has_stalled_process=any(child.is_stalled for child in children),
            running=sum(state.running for state in states),
            stalled_ms=self._stalled_ms(),
            threads=sum(state.threads for state in states),
            memory=processes.memory_of(os.getpid()) + sum(child.memory for child in children),
            connections=1 + sum(state.connections for state in states),
        )
