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
from collections.abc import Callable
from pathlib import Path

from django.apps import apps
from django.utils import autoreload

from ..background import start_thread

logger = logging.getLogger("dbos_django")

#: The exit code that asks for a restart. It is Django's.
RESTART = 3
_LAUNCHED = "DBOS_SUPERVISED"


def is_launched() -> bool:
    return _LAUNCHED in os.environ


class Watcher:
    """It runs in each executor, because that is where steps import modules and cache templates."""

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
    """It starts the worker again after each change, also if the last start failed."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._stopping = False
        # A broken edit may be in a module that is new since this process started.
        self._files = autoreload.StatReloader()
        for app in apps.get_app_configs():
            if not {"site-packages", "dist-packages"} & set(Path(app.path).parts):
                self._files.watch_dir(app.path, "**/*.py")
        self._files.watch_dir(Path(sys.argv[0]).resolve().parent, "*.py")

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._pass_on)
        code = 0
        while not self._stopping:
            before = dict(self._files.snapshot_files())
            self._child = subprocess.Popen(
                autoreload.get_child_arguments(), env=os.environ | {_LAUNCHED: "1"}
            )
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
