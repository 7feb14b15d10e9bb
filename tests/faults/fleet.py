"""The worker processes, under a supervisor that notes how they exit and what they use."""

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

THREADS = 12
GRACE = 1
#: Besides its pool a worker has its own loops, and the threads of async code's ORM calls.
MOST_THREADS = MOST_CONNECTIONS = THREADS + 24
_ALARMS = ("The engine failed", "failed and will try again", "A job failed", "has hung")


class Usage(NamedTuple):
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
        self._spawn()

    def _spawn(self):
        command = [sys.executable, "-m", "tests.faults.worker"]
        with self.log.open("a") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [
                    *command,
                    f"--concurrency={THREADS}",
                    "--async-concurrency=50",
                    f"--grace={GRACE}",
                ],
                env={**os.environ, **self._env},
                stdout=log,
                stderr=log,
            )
        self.frozen, self._serving = False, False
        self._exit_code, self._exit_by = None, None

    def _own_log(self, size=-1):
        with self.log.open(errors="replace") as log:
            log.seek(self._log_start)
            return log.read(size)

    @property
    def available(self):
        self._serving = self._serving or " serves " in self._own_log(4000)
        return self._serving and not self.frozen and self._exit_code is None

    def end(self, number):
        self._exit_code = 0 if number == signal.SIGTERM else -number
        self._exit_by = time.monotonic() + GRACE + 30
        self.process.send_signal(number)

    def retire(self):
        self.retired = True
        self.end(signal.SIGTERM)

    def freeze(self):
        self.frozen = True
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
        self.frozen = False

    def supervise(self):
        if self.gone:
            return
        if (code := self.process.poll()) is None:
            if self._exit_by and time.monotonic() > self._exit_by:
                self.complaints.append(f"a worker ignored SIGTERM: see {self.log}")
                self.end(signal.SIGKILL)
            return
        # One that starts during an outage says so and exits, for its supervisor to try again.
        if code != self._exit_code and "The database cannot be used" not in self._own_log(4000):
            self.complaints.append(f"a worker exited with {code}:\n{self._own_log()[-1500:]}")
        self.gone = self.retired
        if not self.gone:
            self._spawn()

    def usage(self):
        sockets = 0
        for descriptor in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                sockets += descriptor.readlink().name.startswith("socket:")
        process = psutil.Process(self.process.pid)
        return Usage(process.memory_info().rss >> 20, process.num_threads(), sockets)

    def close(self):
        self.process.kill()
        self.process.wait()

    def alarms(self):
        with self.log.open(errors="replace") as log:
            lines = [line for line in log if any(alarm in line for alarm in _ALARMS)]
        return [f"{self.log} says: {line.strip()}" for line in lines[:3]]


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
