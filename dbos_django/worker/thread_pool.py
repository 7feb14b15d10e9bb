"""A pool of threads whose size can change, and which can give up on a thread that hangs."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from typing import TypeVar

from ..background import start_thread
from ..db import thread_connections
from ..db.borrowing import this_thread

logger = logging.getLogger("dbos_django")

T = TypeVar("T")

#: A job may return how many steps it has run.
Job = Callable[[], int | None]

_IDLE_SECONDS = 10


class ThreadPool:
    """A pool whose threads start when there is a job, and end when there has long been none."""

    def __init__(self, name: str, size: int) -> None:
        self.size = size
        self.threads = 0
        #: How many jobs are running or waiting for a thread.
        self.load = 0
        #: How many threads it had when the system refused it another.
        self.system_limit: int | None = None
        #: Called on a job's thread afterwards, with the processor time that each step took.
        self.after_job: Callable[[float], None] = lambda seconds: None
        self._name = name
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._members: set[int] = set()

    def put(self, job: Job) -> None:
        with self._lock:
            self.load += 1
        self._jobs.put(job)
        self._grow()

    def submit(self, fn: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.put(lambda: run_for(future, fn))
        return future

    def resize(self, size: int) -> None:
        self.size = size
        self._grow()

    def write_off(self, thread: int) -> None:
        """Stops counting a thread and its job, so that another thread takes its place."""
        with self._lock:
            if thread not in self._members:
                return
            self._members.remove(thread)
            self.threads, self.load = self.threads - 1, self.load - 1
        self._grow()

    def _grow(self) -> None:
        while self.threads < min(self.load, self.size):
            with self._lock:
                if self.threads >= min(self.load, self.size):
                    return
                self.threads += 1
            try:
                start_thread(self._name, self._serve)
            except RuntimeError:  # A container's limit on processes counts threads too.
                with self._lock:
                    self.system_limit = self.threads = self.threads - 1
                return

    def _serve(self) -> None:
        me, idle_seconds = threading.get_ident(), 0
        this_thread.is_managed = True
        self._members.add(me)
        while True:
            try:
                job = self._jobs.get(timeout=1)
            except queue.Empty:
                idle_seconds += 1
                if self._leaves(me, is_idle=idle_seconds >= _IDLE_SECONDS):
                    return
                continue
            idle_seconds, seconds = 0, self._run(job)
            del job
            with self._lock:
                if me not in self._members:
                    return
                self.load -= 1
            self.after_job(seconds)
            if self.threads > self.size and self._leaves(me, is_idle=False):
                return

    def _run(self, job: Job) -> float:
        began, steps = time.thread_time(), None
        try:
            # An empty context, so that no language or time zone leaks into the next job.
            steps = Context().run(job)
            thread_connections.end_job()
        except BaseException:
            logger.exception("A job failed on the thread %s", self._name)
        return (time.thread_time() - began) / (steps or 1)

    def _leaves(self, me: int, *, is_idle: bool) -> bool:
        with self._lock:
            if leaves := self.threads > (min(self.size, self.load) if is_idle else self.size):
                self.threads -= 1
                self._members.remove(me)
            return leaves


def run_for(future: Future[T], fn: Callable[[], T]) -> None:
    """Calls a function and gives its result or its exception to a future."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)
