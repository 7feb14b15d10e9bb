"""What tests share: real workers, conditions to wait on, and effects that cross processes."""

import faulthandler
import itertools
import logging
import os
import signal
import sys
import time
import traceback
import warnings
from contextlib import suppress

import psutil
from django.core.management import call_command
from django.db import OperationalError, connections

import dbos_django as dbos
from dbos_django.models import Worker, WorkflowStatus
from tests.app.models import Effect

PATIENCE = 30


def wait_until(condition, what=None, seconds=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    for pause in itertools.chain([0.002, 0.005, 0.01], itertools.repeat(0.02)):
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"Gave up waiting for {what or condition}"
        time.sleep(pause)
    return None


def row(handle):
    return WorkflowStatus.objects.get(pk=getattr(handle, "id", handle))


def wait_for_status(handle, status):
    wait_until(lambda: handle.status() == status, f"{handle.id} to be {status}")


def result(handle):
    try:
        return handle.result(timeout=PATIENCE)
    except dbos.WaitTimeout as error:
        error.add_note(handle.why())
        raise


def step_names(handle):
    return [step.function_name for step in handle.steps()]


def worker_pid():
    """The id of the worker's first process, in any of its processes."""
    forks = sys.modules.get("dbos_django.forks")  # The first release has no executors.
    own = os.getppid() if forks and forks.is_executor else os.getpid()
    return int(os.environ.get("TEST_WORKER_PID", own))


def mark(key, value=None):
    Effect.objects.create(key=key, value=value, pid=worker_pid())


def marks(key):
    return list(Effect.objects.filter(key=key).order_by("pk").values_list("value", flat=True))


@dbos.step(name="note")
def note(key, value=None):
    """An at-least-once effect."""
    mark(key, value)
    return value


@dbos.transaction(name="book")
def book(key, value=None):
    """An exactly-once effect."""
    mark(key, value)
    return value


@dbos.step(name="gate")
def gate(key):
    """Holds its workflow until ``open_gate``. It ignores aborts, as a careless step would."""

    def is_open():
        with suppress(OperationalError):  # An abort cancels the running query.
            return marks(f"open {key}")

    mark(f"reached {key}")
    wait_until(is_open, f"the gate {key}", 120)


def wait_at_gate(key, times=1):
    """Returns the process id of the last worker to reach it."""
    reached = Effect.objects.filter(key=f"reached {key}")
    wait_until(lambda: reached.count() >= times, f"the gate {key} to be reached")
    return reached.latest("pk").pid


def open_gate(key):
    mark(f"open {key}")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class WorkerProcess:
    """``runworkflows`` in a fork, which starts at once and has the test's code and settings."""

    def __init__(self, log, *args, prepare=None):
        self.log_path, self.returncode = log, None
        connections.close_all()
        log.touch()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
            self.pid = os.fork()
        if self.pid == 0:
            self._serve(args, prepare)

    def _serve(self, args, prepare):
        code, os.environ["TEST_WORKER_PID"] = 1, str(os.getpid())
        try:
            sys.stdout = sys.stderr = self.log_path.open("a", buffering=1)
            faulthandler.register(signal.SIGQUIT, sys.stdout)
            logging.root.handlers.clear()
            logging.getLogger("dbos_django").handlers.clear()
            if prepare:
                prepare()
            call_command("runworkflows", *args)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    @property
    def log(self):
        return self.log_path.read_text()

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def ready(self):
        registered = Worker.objects.filter(pid=self.pid)
        wait_until(lambda: self.poll() is not None or registered.exists(), "a worker to start")
        return self

    def wait(self):
        wait_until(lambda: self.poll() is not None, "a worker to exit")
        return self.returncode

    @property
    def executors(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children()
        return []

    def signal(self, number):
        """A freeze reaches every process of the worker, as it does when its machine is paused."""
        if self.poll() is None:
            os.kill(self.pid, number)
            if number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGQUIT):
                for executor in self.executors:
                    with suppress(psutil.NoSuchProcess):
                        executor.send_signal(number)

    def log_stacks(self):
        """After a failure, to show where its threads were."""
        self.signal(signal.SIGQUIT)
        with suppress(AssertionError):
            wait_until(lambda: "most recent call first" in self.log, seconds=1)

    def kill(self):
        executors = self.executors if self.poll() is None else []
        self.signal(signal.SIGKILL)
        self.wait()
        wait_until(lambda: not any(map(is_alive, executors)), "the executors to die")

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()
