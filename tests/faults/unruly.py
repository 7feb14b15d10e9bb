"""Workflows whose steps hang, crash, leak, fork or dirty their sessions, for G14 and G15.

The first worker does not load them, so that its processes last and a leak of the engine's shows.
"""

import asyncio
import ctypes
import multiprocessing
import os
import resource
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from django.conf import settings
from django.db import connection, transaction

import dbos_django as dbos
from dbos_django.engine.scope import current

from .models import Overtaking
from .workflows import Kind, attempt, attempt_async, book, entry, write

#: The workers' ``--max-memory``.
MAX_MEGABYTES = 200
_FOR_EVER = 3600


def _note(name, *words):
    """Notes are kept in files, which no outage and no rollback can take away."""
    with Path(os.environ["FAULTS_DIRECTORY"], f"{name}.notes").open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def notes(name):
    path = Path(os.environ["FAULTS_DIRECTORY"], f"{name}.notes")
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


# Hanging. Each of these steps goes on after it has been told of its timeout.


def _begin_hanging():
    run, token = current.get().run, os.urandom(6).hex()
    _note("hanging", run.id, token, os.getpid(), run.host.id, time.time())
    return token


def _outstay(seconds):
    token = _begin_hanging()
    dbos.current().aborted.wait()
    time.sleep(seconds)
    _note("returned", token)
    return "late"


@dbos.step(name="hang", timeout=0.2)
def hang(seconds):
    return _outstay(seconds)


@dbos.transaction(name="hang_in_transaction", timeout=0.2)
def hang_in_transaction(seconds):
    write(entry("late", exactly_once=True))
    return _outstay(seconds)


@dbos.step(name="hang_async", timeout=0.2)
async def hang_async(seconds):
    token = _begin_hanging()
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(_FOR_EVER)
    await asyncio.sleep(seconds)
    _note("returned", token)
    return "late"


@dbos.transaction(name="book_refund")
def refund(id):
    """Looks for an attempt of the failed workflow that has neither returned nor died."""
    for workflow, token, pid, worker, began in notes("hanging"):
        if workflow == id and is_running(int(pid)) and [token] not in notes("returned"):
            Overtaking.objects.create(workflow=id, worker=worker, began=float(began))
    return write(entry("refunded", exactly_once=True))


# An attempt returns within its grace period, or after it has been abandoned, or never.
_HANGS = [
    *((step, seconds) for step in (hang, hang_in_transaction) for seconds in (0.1, 2, _FOR_EVER)),
    (hang_async, 2),
]


@dbos.workflow
def hung_saga(n):
    dbos.compensate(refund, dbos.current().workflow_id)
    step, seconds = _HANGS[n % len(_HANGS)]
    with suppress(dbos.StepTimeout):
        step(seconds)
    raise LookupError(n)


@dbos.workflow
async def hung_async_saga(n):
    await dbos.acompensate(refund, dbos.current().workflow_id)
    with suppress(dbos.StepTimeout):
        await (hang if n % 2 else hang_async)(2)
    raise LookupError(n)


# Crashing, and stalling a whole process or its event loop


def _doom_process():
    """Notes that this executor is about to die, which explains one repeat of its other steps."""
    time.sleep(0.2)  # So that it has neighbours.
    _note("doomed", current.get().run.host.process)


def _segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


@dbos.step
def crash():
    _doom_process()
    _segfault()


@dbos.step(isolate=True)
def crash_alone():
    _segfault()


@dbos.step(name="hang_with_gil", timeout=0.5)
def hang_with_gil():
    _doom_process()
    ctypes.PyDLL(None).sleep(_FOR_EVER)


@dbos.step(name="hang_on_loop", timeout=0.5)
async def hang_on_loop():
    _doom_process()
    threading.Event().wait()


@dbos.workflow(max_recoveries=5)
def crasher(n):
    crash()


@dbos.workflow
def isolated_crasher(n):
    try:
        crash_alone()
    except dbos.StepCrashed:
        book("crashed")
    return n


@dbos.workflow
def hog(n):
    try:
        hang_with_gil()
    except dbos.StepTimeout:
        book("timed out")
    return n


@dbos.workflow
async def loop_hog(n):
    try:
        await hang_on_loop()
    except dbos.StepTimeout:
        await book("timed out")
    return n


@dbos.workflow
async def async_bystander(n):
    await book("paid", await attempt_async("charge", 1.5))
    return n


@dbos.workflow
def bystander(n):
    """It is healthy, and its step lasts long enough to meet one crash after another."""
    book("paid", attempt("charge", 1.5))
    return n


# Leaking

_leaked = []


@dbos.step
def leak():
    _leaked.append(b"x" * MAX_MEGABYTES * 2**20)
    return os.getpid()


@dbos.step
def has_ended(pid):
    return not is_running(pid)


@dbos.workflow
def leaker(n):
    """It ends only once the process with the leak has been replaced."""
    pid = leak()
    while not has_ended(pid):
        dbos.sleep(0.5)
    return n


# Forking


@dbos.step
def use_a_pool(n):
    write(entry("before the pool", exactly_once=False))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return sum(pool.map(abs, [-n, 0]))


@dbos.step
def return_twice(n):
    """The child returns from the step too, and must not go on with the workflow."""
    if (pid := os.fork()) == 0:
        return -1
    os.waitpid(pid, 0)
    return n


@dbos.workflow
def forker(n):
    result = use_a_pool(n) if n % 2 else return_twice(n)
    book("paid")
    return result


# Dirtying sessions. A trigger looks for the setting ``faults.dirt`` whenever a step writes.

_DIRT = [
    "SET search_path = nowhere",
    "SET default_transaction_read_only = on",
    "CREATE TEMP TABLE faults_entry (LIKE faults_entry INCLUDING ALL)",
]


def _execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


@dbos.step
def soil(sql):
    # PgBouncer itself would hand the session to its next client, whatever the worker did.
    if not settings.DATABASES["default"]["HOST"].endswith("pgbouncer"):
        _execute(f"SET faults.dirt = 'left'; {sql}")


@dbos.transaction(name="book_and_soil")
def book_and_soil():
    token = write(entry("paid", exactly_once=True))
    _execute("SET LOCAL search_path = nowhere")
    return token


@dbos.step
def leave_open(is_raw):
    if is_raw:
        _execute("BEGIN")
    else:
        transaction.atomic().__enter__()
    write(entry("left open", exactly_once=False))


@dbos.workflow
def sloven(n):
    soil(_DIRT[n % len(_DIRT)])
    book_and_soil()
    try:
        leave_open(n % 2)
    except dbos.UsageError:
        book("refused")
    return n


BYSTANDER = Kind(bystander, 0, "paid")
#: The workflows that each fault starts.
BY_FAULT = {
    "hang": [
        Kind(hung_saga, 0, size=2, status="ERROR", once=True, burst=len(_HANGS)),
        Kind(hung_async_saga, 0, size=2, status="ERROR", once=True, burst=2),
    ],
    "crash": [
        Kind(crasher, 0, status="MAX_RECOVERY_ATTEMPTS_EXCEEDED", spared=True, burst=1),
        BYSTANDER,
        Kind(isolated_crasher, 0, "crashed", burst=2),
    ],
    "stall": [
        Kind(async_bystander, 0, "paid"),
        Kind(loop_hog, 0, "timed out", spared=True, burst=1),
        Kind(hog, 0, "timed out", spared=True, burst=1),
        BYSTANDER,
    ],
    "leak": [Kind(leaker, 0, spared=True, burst=1), BYSTANDER],
    "fork": [Kind(forker, 0, "paid", burst=4)],
    "dirty_sessions": [Kind(sloven, 0, "paid,refused", burst=2 * len(_DIRT))],
}
