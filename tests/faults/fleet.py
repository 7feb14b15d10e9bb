"""The workers. Each is restarted when it exits, and watched for how it exits and what it uses."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from .unruly import MAX_MEGABYTES, is_running

THREADS, ASYNC_RUNS = 12, 20
GRACE = 1
#: Besides its pool an executor has its own loops, 8 threads for the calls of async bodies, and a
#: thread for each async step's ORM calls.
MOST_THREADS = THREADS + 16 + 8 + 2 * ASYNC_RUNS
MOST_CONNECTIONS = THREADS + 24
_ALARMS = (
    "The engine failed",
    "failed and will try again",
    "A job failed",
    "has hung",
    "An executor failed",
)


class Usage(NamedTuple):
    """What a supervisor and its largest executor use. Further executors come and go."""

    megabytes: int
    threads: int
    #: Its sockets, so with the two by which an event loop wakes itself.
    connections: int


class Release(NamedTuple):
    """A version of the code in ``releases``."""

    number: int = 0
    typo: bool = False

    def next(self):
        return Release(self.number + 1)


class Fleet:
    """The first worker lives through the whole run, so that a leak would show.

    No deploy replaces it, so it has no release, and lacks the workflows that deploys change.
    It lacks the unruly ones too.
    """

    def __init__(self, directory, hosts, without):
        self._directory, self._without = directory, without
        self.release, self.members = Release(), []
        for host in hosts:
            self._add(host, self.release if self.members else None)

    def _add(self, host, release):
        env = {"FAULTS_HOST": host, "FAULTS_WITHOUT": self._without or ""}
        if release is not None:
            env |= {"FAULTS_RELEASE": str(release.number), "FAULTS_TYPO": str(release.typo)}
        self.members.append(Member(self._directory / f"worker{len(self.members)}.log", env))
        return self.members[-1]

    def add_successor(self, member):
        return self._add(member.host, self.release)

    def deployed(self):
        return [member for member in self.members[1:] if not member.retired]

    def close(self):
        for member in self.members:
            member.close()


class Member:
    """One place in the fleet, refilled whenever its process exits, until it is retired."""

    def __init__(self, log, env):
        self.log, self._env, self.host = log, env, env["FAULTS_HOST"]
        self.complaints = []
        self.retired = self.gone = False
        #: The process group of each earlier worker, its executors, and when they must be gone.
        self._remains = []
        self._spawn()

    def _spawn(self):
        command = [sys.executable, "-m", "tests.faults.worker"]
        with self.log.open("a") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [
                    *command,
                    f"--concurrency={THREADS}",
                    f"--async-concurrency={ASYNC_RUNS}",
                    f"--grace={GRACE}",
                    "--processes=2",
                    f"--max-memory={MAX_MEGABYTES}M",
                ],
                env={**os.environ, **self._env},
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.frozen, self._serving = False, False
        self._exit_code, self._exit_by, self._last_executors = None, None, []

    def _own_log(self, size=-1):
        with self.log.open(errors="replace") as log:
            log.seek(self._log_start)
            return log.read(size)

    @property
    def available(self):
        self._serving = self._serving or " serves " in self._own_log(4000)
        return self._serving and not self.frozen and self._exit_code is None

    def executors(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children()
        return []

    def end(self, number):
        """Signals the supervisor alone. Its executors must go with it."""
        self._last_executors = self.executors()
        self._exit_code = 0 if number == signal.SIGTERM else -number
        self._exit_by = time.monotonic() + GRACE + 30
        self.process.send_signal(number)

    def retire(self):
        self.retired = True
        self.end(signal.SIGTERM)

    def freeze(self, process=None):
        """Stops one of the worker's processes, or all of them."""
        self.frozen = True
        if process is None:
            _signal_group(self.process.pid, signal.SIGSTOP)
        else:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGSTOP)

    def thaw(self):
        _signal_group(self.process.pid, signal.SIGCONT)
        self.frozen = False

    def _clear_remains(self):
        for remains in list(self._remains):
            group, executors, deadline = remains
            if any(is_running(executor.pid) for executor in executors):
                if time.monotonic() < deadline:
                    continue
                self.complaints.append(f"an executor outlived its supervisor: see {self.log}")
            _signal_group(group, signal.SIGKILL)  # A step's own children may be left.
            self._remains.remove(remains)

    def supervise(self):
        self._clear_remains()
        if self.gone:
            return
        if (code := self.process.poll()) is None:
            if self._exit_by and time.monotonic() > self._exit_by:
                self.complaints.append(f"a worker ignored SIGTERM: see {self.log}")
                self.end(signal.SIGKILL)
            return
        # One that starts during an outage says so and exits, to be started again.
        if code != self._exit_code and "The database cannot be used" not in self._own_log(4000):
            self.complaints.append(f"a worker exited with {code}:\n{self._own_log()[-1500:]}")
        self._remains.append((self.process.pid, self._last_executors, time.monotonic() + 10))
        self.gone = self.retired
        if not self.gone:
            self._spawn()

    def usage(self):
        largest = max((_usage(child.pid) for child in self.executors()), default=Usage(0, 0, 0))
        return Usage(*map(sum, zip(_usage(self.process.pid), largest, strict=True)))

    def close(self):
        for group, *_ in self._remains:
            _signal_group(group, signal.SIGKILL)
        if not self.gone:
            _signal_group(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def alarms(self):
        with self.log.open(errors="replace") as log:
            lines = [line for line in log if any(alarm in line for alarm in _ALARMS)]
        return [f"{self.log} says: {line.strip()}" for line in lines[:3]]


def _signal_group(group, number):
    with suppress(ProcessLookupError):
        os.killpg(group, number)


def _usage(pid):
    with suppress(psutil.NoSuchProcess, OSError):
        sockets = 0
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                sockets += descriptor.readlink().name.startswith("socket:")
        process = psutil.Process(pid)
        return Usage(process.memory_info().rss >> 20, process.num_threads(), sockets)
    return Usage(0, 0, 0)


def by_quarter(samples):
    """The peaks in each quarter of the run."""
    bounds = [len(samples) * quarter // 4 for quarter in range(5)]
    return [
        Usage(*map(max, zip(*samples[start : end + 1], strict=True)))
        for start, end in pairwise(bounds)
    ]


def leaks(samples):
    """The first half is for warming up, since threads and connections are made on demand."""
    *_, second, _, last = quarters = by_quarter(samples)
    if last.megabytes > second.megabytes * 1.1 + 5:
        yield f"a worker grew from {second.megabytes} MB to {last.megabytes} MB"
    if (threads := max(usage.threads for usage in quarters)) > MOST_THREADS:
        yield f"a worker had {threads} threads"
    if (connections := max(usage.connections for usage in quarters)) > MOST_CONNECTIONS:
        yield f"a worker had {connections} connections"
