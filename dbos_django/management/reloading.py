"""Implements ``runworkflows --reload``: a watcher stops the worker, and a launcher starts another.

Django's own launcher is not used. It kills its child at a signal and gives up at a syntax error,
and its child exits in the middle of whatever it is doing.
"""

import logging
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
from django.apps import apps
from django.utils import autoreload

from ..background import start_thread

logger = logging.getLogger("dbos_django")

#: The exit code that asks for a restart. It is Django's.
RESTART = 3
#: In a launched worker, this variable has the ids of its *owners*: its parent, that one's parent
#: and so on, as far as it must not outlive them.
_LAUNCHED = "DBOS_SUPERVISED"
#: It is taken out of the environment, so that a worker which a step starts does not inherit it.
_owners = [int(pid) for pid in os.environ.pop(_LAUNCHED, "").split(",") if pid]


def is_launched() -> bool:
    return bool(_owners)


def is_orphan() -> bool:
    """Whether one of the owners of this launched worker has died."""
    child = psutil.Process()
    try:
        for owner in _owners:
            # A child gets another parent as soon as its own dies, even if nobody reaps that one.
            if child.ppid() != owner:
                return True
            child = psutil.Process(owner)
    except psutil.NoSuchProcess:
        return True
    return False


def stop_when_orphaned(stop: Callable[[], None]) -> None:
    """An owner that gets ``kill -9`` cannot stop its worker, so the worker keeps watch."""

    def watch() -> None:
        while not is_orphan():
            time.sleep(0.2)
        stop()

    start_thread("owners", watch)


class Watcher:
    """Watches files in each executor, since that is where steps import modules and templates."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        self._flag = mmap.mmap(-1, 1)  # The executors share it with the supervisor.

    @property
    def has_seen_change(self) -> bool:
        return bool(self._flag[0])

    def start(self) -> None:
        start_thread("reloader", self._watch)

    def _watch(self) -> None:
        try:
            autoreload.get_reloader().run(threading.main_thread())
        except SystemExit:
            logger.info("The code has changed, so the worker restarts")
            self._flag[0] = 1
            self._stop()


class Launcher:
    """The process that starts the worker again after each change, even after a failed start.

    The worker stops if this process dies or, with ``ends_with_parent``, if its parent does.
    """

    def __init__(self, command: Sequence[str], *, ends_with_parent: bool = False) -> None:
        self._command = command
        owners = f"{os.getpid()},{os.getppid()}" if ends_with_parent else str(os.getpid())
        self._environment = os.environ | {_LAUNCHED: owners}
        # Projects read this to tell whether they are in the process that serves pages.
        self._environment.pop(autoreload.DJANGO_AUTORELOAD_ENV, None)
        self._child: subprocess.Popen[bytes] | None = None
        self._stopping = False
        # A broken edit may be in a module that is new since this process started.
        self._files = autoreload.StatReloader()
        for app in apps.get_app_configs():
            if not {"site-packages", "dist-packages"} & set(Path(app.path).parts):
                self._files.watch_dir(app.path, "**/*.py")
        self._files.watch_dir(Path(sys.argv[0]).resolve().parent, "*.py")

    def pass_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._pass_on)

    def run(self) -> int:
        code = 0
        while not self._stopping:
            before = dict(self._files.snapshot_files())
            self._child = subprocess.Popen(self._command, env=self._environment)
            if self._stopping:
                self._child.terminate()
            if (code := self._child.wait()) == 0:
                break
            if code != RESTART and not self._stopping:
                logger.error("The worker exited with %d. It starts again at the next change.", code)
                while not self._stopping and dict(self._files.snapshot_files()) == before:
                    time.sleep(self._files.SLEEP_TIME)
        return 1 if code == 1 else 0

    def _pass_on(self, number: int, frame: object) -> None:
        self._stopping = True
        if self._child is not None:
            self._child.send_signal(number)
