"""Deals with the machine: its cores and memory, in a container too, and its scheduler."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # There is no such file, or its quota is "max".
        quota, period = map(int, (_CGROUP / "cpu.max").read_text("ascii").split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def idle_cores() -> float:
    """How many of the machine's cores have been idle since this thread last asked."""
    return (1 - psutil.cpu_percent() / 100) * (os.cpu_count() or 1)


def free_memory() -> int:
    """How many more bytes can be used before something is killed for it."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        limit = int((_CGROUP / "memory.max").read_text("ascii"))
        usage = dict(
            line.split() for line in (_CGROUP / "memory.stat").read_text("ascii").splitlines()
        )
        return min(free, limit - int(usage["anon"]) - int(usage["shmem"]))
    return free


def schedule_for_throughput() -> None:
    """Tells Linux that a thread of this process need not interrupt a running one when it wakes.

    A thread that has been woken needs the GIL. If it interrupted the thread that has the GIL, it
    could only go back to sleep. The process keeps its priority, and its share of the processor.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:  # Any other is the operator's choice.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
