"""``runworkflows --reload``: a supervisor, and a worker that stops when its code changes.

Django's own supervisor is not used, because it kills its child at a signal and gives up at a
syntax error, and its child exits in the middle of whatever it is doing.
"""

import logging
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
_SUPERVISED = "DBOS_SUPERVISED"


def is_supervised() -> bool:
    return _SUPERVISED in os.environ


def on_change(stop: Callable[[], None]) -> threading.Event:
    """Calls ``stop`` at the first change. The event says whether there was one."""
    changed = threading.Event()

    def watch() -> None:
        try:
            autoreload.get_reloader().run(threading.main_thread())
        except SystemExit:
            logger.info("The code has changed, so the worker restarts")
            changed.set()
            stop()

    start_thread("reloader", watch)
    return changed


class Supervisor:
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
                autoreload.get_child_arguments(), env=os.environ | {_SUPERVISED: "1"}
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
