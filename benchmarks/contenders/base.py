"""What a measure may ask of a contender, so that one piece of code times them all."""

import os
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle
from typing import Any, NamedTuple

import psutil
import psycopg

from . import DATABASE, Tuning

_PATIENCE_SECONDS = 120


class WrongResult(Exception):
    """The work was not done, or not done right, so its time means nothing."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise WrongResult(f"{what}: wanted {wanted!r:.200}, found {found!r:.200}")


class Usage(NamedTuple):
    megabytes: float
    threads: int


class Contender(ABC):
    #: None leaves every setting at its default.
    tuning: Tuning | None = None

    def __init__(self) -> None:
        self.db = psycopg.connect(os.environ[DATABASE], autocommit=True)
        # Watching must cost next to nothing, with or without statistics.
        self.db.execute("SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off")
        self._workers: list[subprocess.Popen[bytes]] = []

    @abstractmethod
    def install(self) -> None:
        """Creates its tables."""

    @abstractmethod
    def worker_command(self, queue: str) -> list[str]:
        """A worker that serves at least this queue."""

    def value(self, query: str, *parameters: object) -> Any:
        return self.db.execute(query, parameters).fetchall()[0][0]

    @contextmanager
    def workers(
        self, count: int = 1, queue: str = "default", via: str = "", options: Sequence[str] = ()
    ) -> Iterator[None]:
        """Worker processes that log to a file. ``via`` is another way to the database."""
        command = [*self.worker_command(queue), *options]
        env = {**os.environ, DATABASE: via or os.environ[DATABASE]}
        with tempfile.TemporaryFile() as log:
            try:
                for _ in range(count * (self.tuning.processes if self.tuning else 1)):
                    self._workers.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
                if self.tuning and self.tuning.processes > 1 and sys.platform == "linux":
                    # Our worker pins its own processes under load, and that helps the peers too.
                    for worker, core in zip(self._workers, cycle(os.sched_getaffinity(0))):
                        os.sched_setaffinity(worker.pid, {core})
                yield
            except Exception as error:
                tail = os.pread(log.fileno(), 3000, max(log.tell() - 3000, 0))
                error.add_note(f"The workers' log ends:\n{tail.decode(errors='replace')}")
                raise
            finally:
                with ThreadPoolExecutor() as threads:
                    list(threads.map(_stop, self._workers))
                self._workers.clear()

    def usage(self) -> Usage:
        """What the first worker uses now, in all its processes together."""
        memory = threads = 0
        for process in _tree(_unwrapped(self._workers[0])):
            with suppress(psutil.NoSuchProcess):
                # Where the system can, it divides a shared page among the processes that have it.
                sizes = process.memory_full_info()
                memory += getattr(sizes, "pss", sizes.rss)
                threads += process.num_threads()
        return Usage(memory / 1e6, threads)

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if any(worker.poll() is not None for worker in self._workers):
                raise WrongResult("A worker has exited.")
            if time.monotonic() > deadline:
                raise WrongResult(f"The work is not done after {_PATIENCE_SECONDS} s.")
            time.sleep(0.1)


def _tree(process: psutil.Process) -> list[psutil.Process]:
    """The process and its descendants, each after its parent."""
    return [process, *process.children(recursive=True)]


def _unwrapped(worker: subprocess.Popen[bytes]) -> psutil.Process:
    """The worker's first process, under a profiler if there is one."""
    tree = _tree(psutil.Process(worker.pid))
    return next((found for found in tree if found.cmdline()[:1] == [sys.executable]), tree[0])


def _stop(worker: subprocess.Popen[bytes]) -> None:
    if worker.poll() is None:
        with suppress(psutil.NoSuchProcess):
            process = _unwrapped(worker)
            process.terminate()
            try:
                worker.wait(30)
            except subprocess.TimeoutExpired:
                for survivor in _tree(process):
                    with suppress(psutil.NoSuchProcess):
                        survivor.kill()
    worker.wait()


class Engine(Contender):
    """Runs workflows. Both engines have the same ones, queues and tables by the same names."""

    #: What stands before the name of each of its tables.
    prefix: str

    @abstractmethod
    def start(self, workflow: str, *args: object) -> str:
        """Enqueues one workflow in a transaction of its own, and returns its id."""

    @abstractmethod
    def start_many(
        self,
        workflow: str,
        batch: Sequence[tuple[object, ...]],
        queue: str = "default",
        partition: str | None = None,
    ) -> list[str]: ...

    @abstractmethod
    def fork(self, id: str, from_step: int) -> str: ...

    @abstractmethod
    def result(self, id: str) -> Any:
        """Waits for it as a user's code would."""

    @abstractmethod
    def results(self, ids: list[str]) -> list[Any]:
        """Of workflows that have ended."""

    @abstractmethod
    def stream(self, id: str, key: str) -> list[Any]: ...

    @property
    @abstractmethod
    def calls(self) -> dict[str, Callable[[str], object]]:
        """What a view does with a workflow's id, by name."""

    @abstractmethod
    def reconnect(self) -> None:
        """Opens a new connection for the next of ``calls``, and closes the old one."""

    def is_idle(self) -> bool:
        some = f"EXISTS (SELECT FROM {self.prefix}workflow_status WHERE status = '{{}}')"
        return not self.value(f"SELECT {some.format('ENQUEUED')} OR {some.format('PENDING')}")

    def finish(self, id: str) -> Any:
        """Like ``result``, but it stays out of the worker's way, and notices if that dies."""
        ended = f"SELECT completed_at FROM {self.prefix}workflow_status WHERE workflow_uuid = %s"
        self.wait_until(lambda: self.value(ended, id))
        return self.result(id)

    def warm_up(self) -> None:
        expect("the first result", self.finish(self.start("three_steps", 0)), 3)

    def seconds(self, ids: list[str]) -> float:
        """From the first claim to the last completion, as the engine itself has stored them."""
        span = self._over("max(completed_at) - min(started_at_epoch_ms)", "workflow_status", ids)
        return max(span, 1) / 1000

    def checkpoints(self, ids: list[str]) -> int:
        return self._over("count(*)", "operation_outputs", ids)

    def count(self, status: str) -> int:
        query = f"SELECT count(*) FROM {self.prefix}workflow_status WHERE status = %s"
        return int(self.value(query, status))

    def _over(self, aggregate: str, table: str, ids: list[str]) -> int:
        query = f"SELECT {aggregate} FROM {self.prefix}{table} WHERE workflow_uuid = ANY(%s)"
        return int(self.value(query, ids))


class TaskQueue(Contender):
    #: Queries: whether any task waits or runs; how many succeeded; first start to last end.
    busy: str
    succeeded: str
    seconds: str

    @abstractmethod
    def enqueue(self, count: int) -> None:
        """Tasks that do nothing."""
