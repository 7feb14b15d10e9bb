"""Looking after Django's connections on threads that serve no requests."""

import threading
import time
from contextlib import suppress
from typing import Any

import psycopg
from django.db import Error as DjangoError
from django.db.backends.base.base import BaseDatabaseWrapper


class _Used(threading.local):
    def __init__(self) -> None:
        #: Only those that have connected, so that steps which use no ORM pay nothing.
        self.connections: list[BaseDatabaseWrapper] = []


used = _Used()


def track(connection: BaseDatabaseWrapper) -> None:
    if connection not in used.connections:
        used.connections.append(connection)


def before_work() -> None:
    """Drops connections that died while idle, so that a restart of the server fails no step."""
    for wrapper in used.connections:
        raw: Any = wrapper.connection
        if raw is None or wrapper.in_atomic_block:
            continue
        if not isinstance(raw, psycopg.Connection):
            wrapper.health_check_done = False
            continue
        try:
            # No round trip: the first read takes the server's goodbye, and the second the close.
            raw.pgconn.consume_input()
            raw.pgconn.consume_input()
        except psycopg.OperationalError:
            _close(wrapper)


def after_work() -> None:
    """What Django does after a request, but for treating CONN_MAX_AGE=0 as persistent."""
    for wrapper in used.connections:
        if wrapper.connection is None or wrapper.in_atomic_block:
            continue
        wrapper.queries_log.clear()
        settings = wrapper.settings_dict
        if (
            settings["OPTIONS"].get("pool")
            or wrapper.autocommit != settings["AUTOCOMMIT"]
            or (settings["CONN_MAX_AGE"] and time.monotonic() > (wrapper.close_at or 0))
            or (wrapper.errors_occurred and not wrapper.is_usable())
        ):
            _close(wrapper)
        wrapper.errors_occurred = False


def close_all() -> None:
    for wrapper in used.connections:
        if not wrapper.in_atomic_block:
            _close(wrapper)


def _close(wrapper: BaseDatabaseWrapper) -> None:
    with suppress(DjangoError):
        wrapper.close()
