"""Makes it safe to fork a process that uses workflows.

A worker forks its executors, a step may use ``multiprocessing``, and a web server may fork after
loading the project. The child gets copies of its parent's database sockets and signal handlers, but
only the thread that forked. This module has the child let go of what belongs to its parent.
"""

import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakSet

import psycopg
from django.db.backends.postgresql.base import DatabaseWrapper

#: Windows has no fork. Only a worker needs it.
CAN_FORK = hasattr(os, "fork")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

#: The engine's connections. A child that kept one open would keep its locks after the parent died.
connections: WeakSet[psycopg.Connection[Any]] = WeakSet()

#: This process handles the stop signals for a worker, and its children must not.
handles_signals = False
#: This process runs workflows.
is_executor = False
#: A step or a body forked this process. It must never go on with its parent's workflows.
is_child_of_executor = False

_masks = threading.local()
_inherited_pools: list[object] = []


def on_fork(reset: Callable[[], object]) -> None:
    """Has the child of every fork call ``reset``, to drop state that belongs to its parent."""
    if CAN_FORK:
        os.register_at_fork(after_in_child=reset)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def exit_now(code: int) -> NoReturn:
    """Ends the process without waiting for its threads or running its parent's exit handlers."""
    flush_output()
    os._exit(code)


def exit_child(error: BaseException | None) -> NoReturn:
    """Ends a child of an executor that has returned from the function in which it was forked."""
    if isinstance(error, SystemExit) and not isinstance(error.code, str):
        exit_now(error.code or 0)
    exit_now(int(error is not None))


def _before_fork() -> None:
    # A signal could reach the child before it has reset the handler, and would then be lost. That
    # is how multiprocessing.Pool.terminate() comes to wait for ever.
    if handles_signals:
        _masks.previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock_signals() -> None:
    if (previous := vars(_masks).pop("previous", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _in_child() -> None:
    global handles_signals, is_executor, is_child_of_executor  # noqa: PLW0603
    is_child_of_executor, is_executor = is_child_of_executor or is_executor, False
    _detach_sockets()
    # Django keeps one pool for each alias on the class, and has no public way to drop one without
    # closing its connections, which are the parent's too.
    pools: dict[str, object] = DatabaseWrapper._connection_pools  # type: ignore[attr-defined]
    _inherited_pools.extend(pools.values())
    pools.clear()
    if handles_signals:
        handles_signals = False
        _unlock_streams()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
    _unblock_signals()


def _unlock_streams() -> None:
    """Another thread may have been writing a line, and the child would wait for it for ever.

    Python renews the locks of log handlers after a fork, but not those of the files beneath them.
    """
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    for stream in (sys.stdout, sys.stderr, *(vars(h).get("stream") for h in handlers)):
        with suppress(AttributeError, ValueError, OSError):
            if type(buffer := stream.buffer) is io.BufferedWriter:
                # This gives it a new lock, and drops what the parent is going to write.
                io.BufferedWriter.__init__(buffer, buffer.raw)


def _detach_sockets() -> None:
    """Points each socket at the null device. Closing a connection would end it for the parent."""
    null = os.open(os.devnull, os.O_RDWR)
    for connection in list(connections):
        with suppress(psycopg.Error):
            os.dup2(null, connection.fileno(), inheritable=False)
    connections.clear()
    os.close(null)


if CAN_FORK:
    os.register_at_fork(
        before=_before_fork, after_in_parent=_unblock_signals, after_in_child=_in_child
    )
