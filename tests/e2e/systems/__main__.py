"""``python -m tests.e2e.systems win32|darwin COMMAND...`` runs a management command."""

import asyncio
import ctypes
import fnmatch
import platform
import selectors
import socket
import sys
import warnings
from functools import partial
from importlib import import_module

from . import lacks

#: These choose an implementation for the system as they are imported, and it has to be Linux's.
_PORTED = """
    django.core.files.locks django.core.management getpass multiprocessing.connection psutil
    psycopg unittest.mock urllib.request uuid zoneinfo
"""


def _hide_linux_files(event, args):
    if event == "open" and str(args[0]).startswith(("/proc/", "/sys/")):
        caller = sys._getframe(1).f_globals["__name__"]
        if not caller.startswith("psutil"):
            raise FileNotFoundError(args[0])


def pretend(system):
    selectors.DefaultSelector = selectors.SelectSelector
    for name in _PORTED.split():
        import_module(name)
    platform.uname()  # It keeps its answer, and would ask Windows for it by running `ver`.
    asyncio.new_event_loop().close()  # It chooses its kind of loop on first use.
    sys.addaudithook(_hide_linux_files)
    del ctypes.CDLL  # Neither has Linux's C library.
    if system == "win32":
        socket.socketpair = partial(socket.socketpair, socket.AF_UNIX)
        sys.modules.update(dict.fromkeys(lacks.WINDOWS_MODULES))
        sys.stdout.reconfigure(encoding="cp1252", errors="strict")  # As in a pipe, or a file.
        warnings.filterwarnings("error", category=EncodingWarning, module="dbos_django")
    for name, patterns in (lacks.WINDOWS if system == "win32" else lacks.MACOS).items():
        module = import_module(name)
        for pattern in patterns.split():
            for found in fnmatch.filter(dir(module), pattern):
                delattr(module, found)
    sys.platform = system


if __name__ == "__main__":
    assert "dbos_django" not in sys.modules
    pretend(sys.argv[1])
    import_module("django.core.management").execute_from_command_line(sys.argv[1:])
