"""Decides how many threads an executor uses.

Steps that wait on the network want hundreds of threads. Steps that compute want one or two: they
share a GIL, and whatever this process claims is lost to other cores and other workers. So the
number grows while there is work waiting and the processor is idle, and shrinks when it is busy.
"""

import os
import time

from .. import processes
from ..conf import config
from ..db.step_sessions import pools
from . import machine
from .checkpoint_writer import CheckpointWriter
from .thread_pool import ThreadPool

MAX_THREADS = 768
#: Beyond this many threads, growth is careful.
_FEW = 32
#: On a busy core, this many threads are enough to go on working while some wait for the database.
_TO_OVERLAP = 6
#: Threads that mostly wait for their checkpoints share the commits, so this many are worth having.
_TO_SHARE_COMMITS = 128
#: With a far or a slow database each of them waits longer, so it takes more to keep a core busy.
_TO_SHARE_SLOW_COMMITS = 384
#: Threads that only wait for other workflows are added on top, up to this many.
_MAX_WAITING = 3000
_SAMPLE_SECONDS = 0.015
#: A process that uses more than this share of a core is busy.
_BUSY = 0.7
#: A step that takes more processor time than this is one that computes.
_HEAVY_SECONDS = 0.004
_MIN_FREE_MEMORY = 128 * 2**20


class Governor:
    """Sets the size of a thread pool, from samples and from the jobs that finish."""

    def __init__(
        self, pool: ThreadPool, checkpoints: CheckpointWriter, max_memory: int | None
    ) -> None:
        #: The executor's share of ``--concurrency``, if that was given.
        self.cap: int | None = None
        #: The threads that are waiting for other workflows, which do not count as working.
        self.waiting: set[object] = set()
        #: When a job last finished, and when one last finished or saved a checkpoint.
        self.finished_at = self.progressed_at = time.monotonic()
        #: When the process last used a good part of a core while there was more to do.
        self.loaded_at = time.monotonic()
        #: For how long the process has been unable to go faster while there was more to do.
        self._saturated_seconds = 0.0
        self._pool, self._checkpoints, self._max_memory = pool, checkpoints, max_memory
        self._wanted = 1.0
        self._floor = 1
        #: The share of a core that the process has used lately.
        self._use = 0.0
        #: How many of the machine's cores have been idle lately.
        self._idle_cores = 1.0
        #: The share of the busy threads that have lately had a session, or waited for one.
        self._querying = 0.0
        self._heavy_at = -3600.0
        self._grown_at = self._needed_at = self._checked_at = 0.0
        #: Threads beyond ``MAX_THREADS``, for queues that would otherwise starve.
        self._extra = 0
        self._memory_at_start = processes.memory_of(os.getpid())

    @property
    def working_limit(self) -> int:
        """How many threads may work at once, for now."""
        return min(max(int(self._wanted), _FEW), MAX_THREADS if self.cap is None else self.cap)

    @property
    def is_at_ceiling(self) -> bool:
        return self._pool.load >= self._ceiling > 0

    @property
    def needs_another_process(self) -> bool:
        """A burst of light work is over before a new process would have paid for itself."""
        now = time.monotonic()
        computes = now < self._heavy_at + 1 or now > self.finished_at + 0.05
        return self._saturated_seconds > (0.04 if computes else 0.2)

    @property
    def _ceiling(self) -> int:
        if self.cap is not None:
            return self.cap
        most = MAX_THREADS + self._extra + min(len(self.waiting), _MAX_WAITING)
        # Stay short of the system's limit, since the engine and the steps start threads too.
        return min(most, max((self._pool.system_limit or most * 2) * 3 // 4, 1))

    @property
    def _is_short_of_threads(self) -> bool:
        """Whether the process has nearly all that one may have, so that it will get no busier."""
        return self.cap is None and self._wanted > 0.75 * MAX_THREADS

    @property
    def _worth_having(self) -> int:
        """How many threads pay off even on a busy core."""
        if not self._mostly_commit or self._competes_with_database:
            return _TO_OVERLAP
        return _TO_SHARE_SLOW_COMMITS if self._checkpoints.is_slow else _TO_SHARE_COMMITS

    @property
    def _competes_with_database(self) -> bool:
        """Whether many threads are making queries on a full machine, where the database may be."""
        return self._idle_cores < 0.4 and self._querying > 0.15

    @property
    def _mostly_commit(self) -> bool:
        """Whether more than half of the threads that have a job are waiting for checkpoints."""
        return self._checkpoints.waiting * 2 > min(self._pool.load, self._pool.size)

    def apply(self) -> None:
        self._pool.resize(min(int(self._wanted) + len(self.waiting), self._ceiling))

    def job_finished(self, step_seconds: float) -> None:
        """Takes the processor time that each of the job's steps used."""
        self.finished_at = self.progressed_at = now = time.monotonic()
        if step_seconds > _HEAVY_SECONDS:
            # A second thread computes while the first commits. Long jobs gain nothing by that.
            self._heavy_at, self._floor = now, 2 if step_seconds < 1 else 1
            if self._saturated_seconds:
                self._wanted = max(self._wanted - 1, self._floor)
                self.apply()
        elif self._pool.load + 1 >= self._wanted and self._wanted < self._worth_having:
            # Starting a thread costs as much as several light jobs, so a burst gets only a few.
            self._wanted += 1 if self._wanted < _FEW else 0.5 if self._checkpoints.is_slow else 0.06
            self.apply()

    def sample(self) -> None:
        """Watches the process for a moment, while there is more work than it has taken."""
        began, used = time.monotonic(), time.process_time()
        # Each sample takes the GIL from a step, so a process that is known to compute has fewer.
        computes = self._saturated_seconds > 0.3 and began < self._heavy_at + 1
        time.sleep(pause := _SAMPLE_SECONDS * (4 if computes else 1))
        now = self._needed_at = time.monotonic()
        # On a crowded machine a computing process gets only part of a core. It still shows, because
        # this thread has to wait for the GIL when it wakes.
        lag = now - began - pause
        # These are smoothed, because one slow commit idles the process for a whole sample.
        self._use += ((time.process_time() - used) / (now - began) - self._use) / 3
        self._idle_cores += (machine.idle_cores() - self._idle_cores) / 6
        querying = pools[config().database].demand / max(min(self._pool.load, self._pool.size), 1)
        self._querying += (querying - self._querying) / 6
        is_busy = lag > 0.004 or self._use > (_BUSY / 2 if self._competes_with_database else _BUSY)
        is_loaded = is_busy or self._use > _BUSY / 2
        is_saturated = is_busy or (is_loaded and self._is_short_of_threads)
        self._saturated_seconds = self._saturated_seconds + now - began if is_saturated else 0
        if is_loaded:
            self.loaded_at = now
        is_full = self._pool.load >= 0.75 * self._pool.size
        if is_full and not is_busy:
            self._grow(now)
        elif is_full and now > max(self.finished_at, self._grown_at) + max(self._wanted / 2, 1):
            # Long computations must not keep everything else waiting.
            self._set(now, self._wanted + 1 if self._wanted < _FEW else self._wanted)
        elif is_busy and self._wanted > self._worth_having:
            self._wanted *= 0.99 if self._wanted > _TO_SHARE_COMMITS else 0.96
        self.apply()

    def rest(self) -> None:
        """Is called instead of ``sample`` while no work is waiting."""
        self._saturated_seconds = 0
        self._use *= 0.9
        if time.monotonic() > self._needed_at + 1:
            working = self._pool.load - len(self.waiting)
            self._wanted, self._extra = min(self._wanted, max(working, 0) + 1), 0
        self.apply()

    @property
    def is_at_standstill(self) -> bool:
        """Whether every thread is taken, and none has come free for a moment."""
        moved_at = max(self.finished_at, self._grown_at)
        return self._pool.load >= self._pool.size and time.monotonic() > moved_at + 0.25

    def admit_one(self) -> bool:
        """Makes room for one more job, unless a cap forbids it."""
        pool, now = self._pool, time.monotonic()
        if self._extra >= _FEW or (self.cap is not None and pool.load >= self.cap):
            return False
        self._extra += 1
        self._grown_at, self._wanted = now, pool.load + 1 - len(self.waiting)
        self.apply()
        return True

    def _grow(self, now: float) -> None:
        factor = 2 if self._use < _BUSY / 2 else 1.3
        if self._wanted < _FEW:
            computes = now < self._heavy_at + 10
            self._set(now, self._wanted + 1 if computes else self._wanted * factor)
            return
        if self._mostly_commit:
            return  # The threads are waiting for commits, and ``job_finished`` adds more.
        # A step may download first and compute afterwards. Until steps are seen to end without
        # computing, growth is slow.
        is_proven = now < self.progressed_at + 0.5 and now > self._heavy_at + 10
        if self._pool.size < self._ceiling and now > self._checked_at + (
            0.03 if is_proven else 0.2
        ):
            self._checked_at = now
            if self._machine_has_room():
                self._set(now, self._wanted * (factor if is_proven else 1.2))

    def _set(self, now: float, wanted: float) -> None:
        # Growth that the ceiling refuses must not hide a standstill.
        if self._pool.size < self._ceiling:
            self._grown_at, self._wanted = now, min(wanted, MAX_THREADS + self._extra)

    def _machine_has_room(self) -> bool:
        """Whether twice as many steps would fit, and would not just wait for something else."""
        if pools[config().database].waiting > _FEW:
            return False
        memory = processes.memory_of(os.getpid())
        growth = memory - self._memory_at_start
        if machine.free_memory() < _MIN_FREE_MEMORY + 2 * growth:
            return False
        if self._max_memory is not None and memory + growth > self._max_memory:
            return False
        # A step that waits for a subprocess looks idle, although the subprocess may be computing.
        return len(processes.descendants(os.getpid())) < _FEW // 2
