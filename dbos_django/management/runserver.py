"""Runs a worker beside ``runserver``, if ``DBOS["RUNSERVER_WORKER"]`` asks for one.

Several apps replace that command, and only the first in ``INSTALLED_APPS`` wins. So there is no
command here. The process that serves pages launches ``runworkflows`` as it loads the apps, and the
worker stops when that process ends, as it does at each reload.
"""

import argparse
import logging
import os
import sys
import time
from collections.abc import Callable

from django.conf import settings
from django.core.management.base import CommandError
from django.db import connections
from django.utils import autoreload

from ..background import start_thread
from . import reloading

logger = logging.getLogger("dbos_django")

#: This variable is set in the server that has a worker, and so in every process that it starts.
_HAS_WORKER = "DBOS_RUNSERVER"
#: It is short, because after Ctrl-C the prompt returns at once and no second signal can follow.
_GRACE = "3s"


def start_worker() -> None:
    """Is called in each process whose command is ``runserver``."""
    # The system checks have not run yet, so the setting may be anything.
    given = getattr(settings, "DBOS", None)
    if not isinstance(given, dict) or given.get("RUNSERVER_WORKER") is not True:
        return
    # With reloading, Django's first process only starts the server, and starts it again.
    reloads = "--noreload" not in sys.argv
    if reloads and os.environ.get(autoreload.DJANGO_AUTORELOAD_ENV) != "true":
        return
    # A process that a view starts with multiprocessing has the server's arguments too.
    if _HAS_WORKER in os.environ:
        return
    os.environ[_HAS_WORKER] = "1"
    if not settings.DEBUG:
        logger.warning("DEBUG is off, so runserver starts no worker. Run `manage.py runworkflows`.")
        return
    # The worker watches the code too, since the server never imports what only steps import.
    command = [*_command(), "--reload"] if reloads else _command()
    start_thread("launcher", reloading.Launcher(command, ends_with_parent=reloads).run)


def _command() -> list[str]:
    """Returns the command line of a worker that has the server's interpreter and settings."""
    arguments = sys.argv[1:]
    manage = [str(part) for part in autoreload.get_child_arguments()[: -len(arguments)]]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--settings", "--pythonpath"):
        parser.add_argument(name)
    shared = vars(parser.parse_known_args(arguments)[0])
    options = [f"--{name}={value}" for name, value in shared.items() if value]
    return [*manage, "runworkflows", f"--grace={_GRACE}", *options]


def wait_for_database(check: Callable[[], None]) -> None:
    """In the server's worker, waits until ``check`` passes. Any other worker is not kept waiting.

    The server keeps running while its developer runs ``migrate``, which causes no reload.
    """
    reported = None
    while _HAS_WORKER in os.environ and reloading.is_launched():
        if reloading.is_orphan():
            sys.exit(0)
        try:
            check()
        except CommandError as error:
            if reported != (reported := str(error)):
                logger.warning("The worker waits for the database. %s", error)
            connections.close_all()
            time.sleep(1)
        else:
            return
