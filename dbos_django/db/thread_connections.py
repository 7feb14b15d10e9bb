"""Looks after a thread's connections between pieces of work, as Django does between requests.

Under a worker these are borrowers (see ``borrowing.py``). Under the test helpers they are Django's
ordinary connections, which belong to the test and are left alone unless they are broken.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from django.db import Error as DjangoError
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import failures, forks
from ..conf import config
from .borrowing import Borrower, this_thread
from .step_sessions import Settings, pools

_READ_SETTINGS = """
    /* dbos:read_settings */
    SELECT current_setting('search_path'), current_setting('role'),
        current_setting('transaction_read_only')::bool AND NOT pg_is_in_recovery()
            AND NOT current_setting('default_transaction_read_only')::bool
"""
_SWITCH_SETTINGS = """
    /* dbos:switch_settings */
    WITH found AS MATERIALIZED (
        SELECT current_setting('search_path'), current_setting('role') AS role,
            current_setting('default_transaction_read_only') AS read_only
    )
    SELECT found.*, set_config('search_path', %(search_path)s, %(is_local)s),
        set_config('role', %(role)s, %(is_local)s),
        set_config('default_transaction_read_only', %(default_transaction_read_only)s, %(is_local)s)
    FROM found
"""


def track(connection: BaseDatabaseWrapper) -> None:
    if connection not in this_thread.connections:
        this_thread.connections.append(connection)
    if connection.alias == config().database and connection.connection is not None:
        failures.engine_connections.add(connection.connection)


@contextmanager
def same_session(connection: BaseDatabaseWrapper, *, urgent: bool) -> Iterator[None]:
    """Keeps a borrower from giving its session back between the statements of the block."""
    if not isinstance(connection, Borrower):
        yield
        return
    was_unused = connection.session is None
    connection.holds, connection.is_urgent = connection.holds + 1, urgent
    try:
        yield
    finally:
        connection.holds, connection.is_urgent = connection.holds - 1, False
        if urgent and was_unused and connection.is_dirty and not connection.in_atomic_block:
            connection.close()  # Only the backend's own SQL has touched it, so nobody will miss it.
        connection.release_if_unused()


def changed_settings(connection: BaseDatabaseWrapper) -> set[str]:
    """Which of the settings that matter to the engine's SQL the running step has changed."""
    if not isinstance(connection, Borrower) or not connection.is_dirty or not connection.session:
        return set()
    session = connection.session
    with connection.wrap_database_errors:
        path, role, read_only = session.raw.execute(_READ_SETTINGS).fetchone()
    changed = {
        "search_path": path != session.settings.search_path,
        "role": role != session.settings.role,
        "read_only": read_only,
    }
    return {name for name, is_changed in changed.items() if is_changed}


def use_engine_settings(connection: BaseDatabaseWrapper) -> Settings | None:
    """Undoes a step's ``SET search_path`` or ``SET ROLE``, and returns what it had set, if any."""
    if not isinstance(connection, Borrower) or not connection.is_dirty or not connection.session:
        return None
    if connection.session.is_failed:  # The engine's statement will report why.
        return None
    original = connection.session.settings
    if connection.has_own_cursors:
        # The backend may have a change of tenant pending. If it made that after the switch, then
        # switching back would bring the previous tenant's search_path back without its knowing.
        connection.cursor().close()
    found = _switch(connection, original)
    return None if found == original else found


@contextmanager
def engine_settings(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """Runs the engine's SQL in the middle of a step, whatever settings the step has changed."""
    steps_own = use_engine_settings(connection)
    try:
        yield
    finally:
        if steps_own is not None:
            with suppress(DjangoError):  # A broken transaction undoes the switch by rolling back.
                # After an outage this is a new session, which must have the step's settings too.
                connection.ensure_connection()
                assert isinstance(connection, Borrower)
                connection.mark_dirty()
                _switch(connection, steps_own)


def _switch(connection: BaseDatabaseWrapper, settings: Settings) -> Settings:
    # This goes past the backend's cursor, which may set a search_path of its own each time.
    raw: Any = connection.connection
    is_local = (
        not raw.autocommit or raw.info.transaction_status != psycopg.pq.TransactionStatus.IDLE
    )
    with connection.wrap_database_errors:
        row = raw.execute(_SWITCH_SETTINGS, settings._asdict() | {"is_local": is_local}).fetchone()
    return Settings(*row[:3])


def end_step() -> str | None:
    """Gives back the thread's sessions. Returns the alias of a transaction that was left open."""
    left_open = None
    for wrapper in this_thread.connections:
        if isinstance(wrapper, Borrower):
            left_open = wrapper.alias if wrapper.end_work() else left_open
        elif wrapper.errors_occurred and wrapper.connection and not wrapper.in_atomic_block:
            wrapper.errors_occurred = False
            if not wrapper.is_usable():
                with suppress(DjangoError):
                    wrapper.close()
    return left_open


def end_job() -> str | None:
    """Ends a run or another job as ``end_step`` does, and drops what a wrapper may remember.

    A multi-tenant backend keeps its tenant on the wrapper, and the next job must not inherit that.
    """
    if not (this_thread.connections or this_thread.stateful):
        return None
    left_open = end_step()
    for wrapper in [*this_thread.stateful, *this_thread.connections]:
        if isinstance(wrapper, Borrower) and wrapper.may_hold_state:
            _drop(wrapper)
    this_thread.stateful.clear()
    return left_open


def _drop(wrapper: BaseDatabaseWrapper) -> None:
    with suppress(AttributeError):
        del connections[wrapper.alias]
    if wrapper in this_thread.connections:
        this_thread.connections.remove(wrapper)


def set_aside(*, if_dirty: bool) -> list[Borrower]:
    """Takes from this thread the connections that are in a transaction or an ``iterator()``.

    With ``if_dirty`` it also takes those that may hold a lock or a setting. The thread can then
    serve other steps. ``take_back`` or ``end_set_aside`` must follow.
    """
    in_use = [
        wrapper
        for wrapper in this_thread.connections
        if isinstance(wrapper, Borrower)
        and wrapper.session is not None
        and (
            wrapper.in_atomic_block
            or wrapper.open_cursors
            or wrapper.session.in_transaction
            or (if_dirty and wrapper.is_dirty)
        )
    ]
    for wrapper in in_use:
        _drop(wrapper)
    return in_use


def take_back(wrappers: list[Borrower]) -> None:
    for wrapper in wrappers:
        for other in [other for other in this_thread.connections if other.alias == wrapper.alias]:
            other.close()
            _drop(other)
        connections[wrapper.alias] = wrapper
        this_thread.connections.append(wrapper)


def end_set_aside(wrappers: list[Borrower]) -> str | None:
    """Does what ``end_step`` does, from any thread."""
    left_open = None
    for wrapper in wrappers:
        wrapper.inc_thread_sharing()
        left_open = wrapper.alias if wrapper.end_work() else left_open
    return left_open


def is_waiting(wrappers: list[BaseDatabaseWrapper]) -> bool:
    """Whether the thread that has these connections is waiting for a session."""
    return any(isinstance(wrapper, Borrower) and wrapper.is_waiting for wrapper in wrappers.copy())


def cancel_queries(wrappers: list[BaseDatabaseWrapper]) -> None:
    """Cancels the queries that another thread is running on these connections."""
    for wrapper in wrappers.copy():
        if isinstance(wrapper, Borrower):
            with wrapper.session_lock:
                if wrapper.session is not None:
                    wrapper.session.cancel_query()
        elif isinstance(raw := wrapper.connection, psycopg.Connection):
            with suppress(psycopg.Error):
                if raw.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                    raw.cancel_safe(timeout=2)


def break_transactions(wrappers: list[BaseDatabaseWrapper]) -> None:
    """Rolls back the transactions that a stuck thread has open, and so frees their locks."""
    for wrapper in wrappers.copy():
        if isinstance(wrapper, Borrower):
            with wrapper.session_lock:
                if wrapper.session is not None:
                    wrapper.session.break_transaction()


def after_outage(error: BaseException) -> None:
    """If one session has turned out dead or read-only, the others are likely to be too.

    They are all replaced. Otherwise one workflow after another would have to find that out.
    """
    if failures.has_bad_session(error):
        pools[config().database].distrust()


def _forget_parents_sessions() -> None:
    """A forked child keeps its wrappers, with their tenant, but opens sessions of its own."""
    for wrapper in this_thread.connections:
        if isinstance(wrapper, Borrower):
            wrapper.session_lock = threading.Lock()
            wrapper.forget_session()
            with suppress(Exception):
                wrapper.close()  # So that a backend forgets which search_path it has set.


forks.on_fork(_forget_parents_sessions)
