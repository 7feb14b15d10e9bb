"""Starts, watches and ends child processes."""

import ctypes
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from . import forks

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

# Python warns of every fork in a process with threads. ``forks`` deals with what that endangers.
warnings.filterwarnings("ignore", category=DeprecationWarning, module=__name__)


def fork() -> int:
    """Forks a child that Linux kills if the calling thread ends, even by ``kill -9``."""
    parent = os.getpid()
    forks.flush_output()  # Otherwise both processes would write what is in the buffers.
    if (pid := os.fork()) == 0:
        if _prctl is not None:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    return pid


@contextmanager
def guarded_group(leader: int) -> Iterator[None]:
    """Kills a process group at the end of the block, or as soon as this process has died.

    No system kills a whole group with its parent, so a small process stands guard.
    """
    parent = os.getpid()
    if (guard := os.fork()) == 0:
        try:
            os.setsid()  # So that it outlives a signal to its parent's group.
            os.closerange(0, 4096)  # Whoever waits for a pipe to close must not wait for it.
            while os.getppid() == parent:
                time.sleep(0.1)
            os.killpg(leader, signal.SIGKILL)
        finally:
            os._exit(0)
    try:
        yield
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGSTOP)  # So that it starts no more.
        kill_descendants(leader)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
        os.kill(guard, signal.SIGKILL)
        os.waitpid(guard, 0)


def poll(pid: int) -> int | None:
    """Returns a child's exit code once it has ended, or minus the signal that killed it."""
    found, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if found else None


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with the code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def kill_descendants(pid: int) -> None:
    for process in descendants(pid):
        with suppress(psutil.Error):
            process.kill()


def kill_tree(pid: int) -> None:
    """Kills a child that has not been waited for, together with every process it has started."""
    os.kill(pid, signal.SIGSTOP)  # So that it starts no more.
    kill_descendants(pid)
    os.kill(pid, signal.SIGKILL)


def memory_of(pid: int) -> int:
    """The resident memory of a process in bytes, or 0 if it is gone."""
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0
