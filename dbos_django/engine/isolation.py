"""Runs one attempt of a step in a process of its own, for ``@step(isolate=True)``.

The process is a fork, so the step's arguments need not be storable. It sends its outcome back
through a pipe, and the thread that forked it waits, watching for an abort and for its memory.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from .. import failures, forks, processes
from ..db.step_sessions import pools
from ..errors import StepCrashed
from .outcomes import Outcome
from .run_results import Interrupt
from .scope import RunningStep

_WATCH_SECONDS = 0.02


class Reply(NamedTuple):
    """A reply is the last thing that the process sends."""

    #: None if the step found that its run has ended.
    outcome: Outcome | None
    #: The error came from an outage, which only its original traceback could tell.
    is_outage: bool = False


def run(step: RunningStep, work: Callable[[], Outcome], max_memory: int | None) -> Reply | None:
    """Returns None if the attempt was aborted. Raises ``StepCrashed`` if its process died."""
    ours, theirs = Pipe()
    limit = None if max_memory is None else processes.memory_of(os.getpid()) + max_memory
    if (pid := processes.fork()) == 0:
        ours.close()
        _serve(step, work, theirs)
    theirs.close()
    child = _Child(step, pid, ours, limit)
    with ours, child.borrowed:
        try:
            with processes.guarded_group(pid):
                return child.wait()
        finally:
            if child.exit_code is None:
                os.kill(pid, signal.SIGKILL)  # It may not have had the time to form its group.
                os.waitpid(pid, 0)


class _Child:
    """The process that runs an attempt, as the executor sees it."""

    def __init__(self, step: RunningStep, pid: int, pipe: Connection, limit: int | None) -> None:
        self._step, self._pid, self._pipe, self._limit = step, pid, pipe, limit
        #: The places in the worker's connection pools that the process is using.
        self.borrowed = ExitStack()
        self.exit_code: int | None = None

    def wait(self) -> Reply | None:
        while not self._step.is_aborted:
            # The pipe alone cannot tell: another step's fork may hold its other end open.
            exit_code = self.exit_code = processes.poll(self._pid)
            try:
                while self._pipe.poll(_WATCH_SECONDS if exit_code is None else 0):
                    if isinstance(message := self._pipe.recv(), Reply):
                        return message
                    self._lend_place(message)
            except (EOFError, OSError):
                # A closed pipe is always ready, and its process may take long to exit.
                time.sleep(_WATCH_SECONDS)
            if exit_code is not None:
                raise self._crash(processes.describe_exit(exit_code))
            if self._limit is not None and processes.memory_of(self._pid) > self._limit:
                raise self._crash("used more than its max_memory, and was killed")
        return None

    def _lend_place(self, alias: str) -> None:
        self._step.is_waiting_for_session = True
        if (session := pools[alias].take()) is not None:
            session.close()
        self._step.is_waiting_for_session = False
        self.borrowed.callback(pools[alias].give_back, None)
        self._pipe.send(None)

    def _crash(self, how: str) -> StepCrashed:
        return StepCrashed(f"The process of the step {self._step.name} {how}.")


def _serve(step: RunningStep, work: Callable[[], Outcome], pipe: Connection) -> NoReturn:
    pid, lock, allowed = os.getpid(), threading.Lock(), set[str]()

    def ask_for_place(alias: str) -> None:
        with lock:
            if alias not in allowed:
                pipe.send(alias)
                pipe.recv()
                allowed.add(alias)

    try:
        os.setsid()  # Its subprocesses join its group, and can be found even after it has crashed.
        # A stop signal that is sent to the whole worker leaves the step its grace period.
        for number in forks.STOP_SIGNALS:
            signal.signal(number, lambda number, frame: None)
        forks.handles_signals = True
        step.run.lock = threading.RLock()  # Another thread may have held it during the fork.
        pools.before_connecting = ask_for_place
        try:
            reply = Reply(work())
        except Interrupt:
            reply = Reply(None)
        except BaseException as error:
            reply = Reply(Outcome.raising(error, builtin=False), failures.is_outage(error))
        if os.getpid() == pid:  # The step may have forked again.
            if (tracker := step.run.host.tracker) is not None:
                tracker.flush()
            with lock:
                forks.flush_output()
                pipe.send(reply)
    finally:
        forks.exit_now(0)
