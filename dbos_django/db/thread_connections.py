"""Looking after Django's connections on threads that serve no requests."""

import math
import threading
import time
from contextlib import suppress
from typing import Any

import psycopg
from django.db import Error as DjangoError
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import failures
from ..conf import config


class _Used(threading.local):
    def __init__(self) -> None:
        #: Only those that have connected, so that steps which use no ORM pay nothing.
        self.connections: list[BaseDatabaseWrapper] = []
        #: When the connection to the engine's database was opened, on the monotonic clock.
        self.opened_at = 0.0


used = _Used()


class _Outage:
    """The last time that a connection to the engine's database turned out to be useless."""

    seen_at = -math.inf


def track(connection: BaseDatabaseWrapper) -> None:
    if connection not in used.connections:
        used.connections.append(connection)
    if connection.alias == config().database and connection.connection is not None:
        used.opened_at = time.monotonic()
        failures.engine_connections.add(connection.connection)


def after_outage(error: BaseException) -> None:
    """If one session has turned out dead or read-only, the other threads' are likely to be too.

    Each thread replaces its connection before its next piece of work. Otherwise one workflow after
    another would have to find that out.
    """
    if not any(map(failures.is_bad_session, failures.engine_database_errors(error))):
        return
    previous, _Outage.seen_at = _Outage.seen_at, time.monotonic()
    pool = getattr(connections[config().database], "pool", None)
    if pool is not None and _Outage.seen_at > previous + 0.1 and not _is_pool_timeout(error):
        # drain() came with psycopg-pool 3.3. check() replaces only the dead ones.
        getattr(pool, "drain", pool.check)()


def after_reconnect() -> None:
    """The worker's own session was lost, so the idle ones in Django's pool may be dead as well.

    With CONN_HEALTH_CHECKS no step would find that out. The pool would test them one at a time and
    double its pause after each, until the step's wait for a connection timed out.
    """
    pool = getattr(connections[config().database], "pool", None)
    # Before psycopg-pool 3.3 there is only check(), which can wait on the network for too long.
    if pool is not None and hasattr(pool, "drain"):
        pool.drain()


def _is_pool_timeout(error: BaseException) -> bool:
    """The pool's connections are then in use, and nothing is wrong with them."""
    causes = failures.engine_database_errors(error)
    return any(type(cause).__module__.startswith("psycopg_pool") for cause in causes)


def before_work() -> None:
    """Drops connections that died while idle, so that a restart of the server fails no step."""
    for wrapper in used.connections:
        raw: Any = wrapper.connection
        if raw is None or wrapper.in_atomic_block:
            continue
        if not isinstance(raw, psycopg.Connection):
            wrapper.health_check_done = False
            continue
        if used.opened_at < _Outage.seen_at and wrapper.alias == config().database:
            _close(wrapper)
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
