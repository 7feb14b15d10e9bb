"""Steps that hang in different ways, and effects that need no database connection."""

import asyncio
import ctypes
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

import dbos_django as dbos
from tests.support.common import is_alive, wait_until

FOR_EVER = 600


def trace(path):
    """Records that this process has been here. It works in any process and on the event loop."""
    with Path(path).open("a") as file:
        file.write(f"{os.getpid()}\n")


def traces(path):
    return [int(pid) for pid in Path(path).read_text().split()] if Path(path).exists() else []


def wait_for_traces(path, count=1):
    wait_until(lambda: len(traces(path)) >= count, f"{count} traces in {path}")
    return traces(path)


def is_dead(pid):
    with suppress(psutil.NoSuchProcess):
        return not is_alive(psutil.Process(pid))
    return True


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.02)


@dbos.step
def file_gate(path):
    """Leaves a trace, and holds its workflow until ``path.open`` exists."""
    trace(path)
    wait_for_file(f"{path}.open")


@dbos.workflow
def held(path):
    file_gate(path)
    return "done"


def open_file_gate(path):
    Path(f"{path}.open").touch()


def hold_gil(seconds=FOR_EVER):
    ctypes.PyDLL(None).sleep(seconds)


def sleeps():
    threading.Event().wait()


def spins():
    while True:
        pass


def sits_in_c():
    ctypes.CDLL(None).sleep(FOR_EVER)


async def awaits():
    await asyncio.Event().wait()


async def swallows_cancels():
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(FOR_EVER)


async def hangs_in_thread():
    await asyncio.to_thread(sleeps)


async def blocks_loop():
    sleeps()


async def blocks_loop_in_task():
    await asyncio.gather(blocks_loop())
