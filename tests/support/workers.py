"""Freezing and killing workers, with no short lease that a stall could make a live one lose."""

import os
import signal

import psutil

from dbos_django.models import Worker
from tests.support.common import wait_until, worker_pid


def wait_until_frozen(worker):
    """A process's threads stop one by one, some time after the signal."""
    flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
    wait_until(lambda: os.waitid(os.P_PID, worker.pid, flags), "a worker to freeze")
    worker.signal(signal.SIGSTOP)  # The supervisor may have forked just before it stopped.
    for executor in worker.executors:
        wait_until(lambda: executor.status() == psutil.STATUS_STOPPED, "it")  # noqa: B023


def freeze(worker):
    worker.signal(signal.SIGSTOP)
    wait_until_frozen(worker)


def freeze_own_worker():
    """For a step: freezes its whole worker, as a pause of the machine would."""
    os.kill(worker_pid(), signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)


def kill_own_worker():
    """For a step: kills its whole worker, and not just the process that it runs in."""
    os.kill(worker_pid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def set_lease(worker, seconds):
    """What the others judge it by. With none left, the next to look takes it for dead."""
    Worker.objects.filter(pid=worker.pid).update(lease_ms=seconds * 1000)
