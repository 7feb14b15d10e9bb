"""Makes Django's connections borrow their sessions from a pool, in an executor.

Django gives each thread a connection of its own, and an executor has far more threads than the
server has connections. So here ``django.db.connection`` takes a session when it needs one, and
keeps it only for as long as the step could tell the difference:

- After an ORM query or an ``atomic()`` block, the session goes back at once.
- Raw SQL may leave a lock or a setting behind. The step keeps that session to its end, and then the
  session is reset.
- If the step has had the driver's own connection in its hands, the session is closed at its end.

This is the only module that depends on the inside of Django's ``BaseDatabaseWrapper``.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any

import psycopg
from django.db import Error as DjangoError
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql.base import DatabaseWrapper as PostgresWrapper
from django.db.utils import load_backend
from psycopg import IsolationLevel
from psycopg.errors import ReadOnlySqlTransaction

from .. import failures
from .step_sessions import StepSession, pools


class ThreadState(threading.local):
    """What the engine knows about one thread's connections."""

    def __init__(self) -> None:
        #: Only those that have connected, so that steps which use no database pay nothing.
        self.connections: list[BaseDatabaseWrapper] = []
        #: Those whose backend keeps state on the wrapper, whether or not they have connected.
        self.stateful: list[BaseDatabaseWrapper] = []
        #: The engine cleans up after this thread's work. Other threads keep what they have dirtied.
        self.is_managed = False
        #: On a thread that a step has started: returns the connections of all the step's threads.
        self.steps_connections: Callable[[], list[BaseDatabaseWrapper]] | None = None


this_thread = ThreadState()


class _Modules(dict[str | None, bool]):
    """A cache of whether a module's name has one of some prefixes. Each query asks many times."""

    def __init__(self, *prefixes: str) -> None:
        self._prefixes = prefixes

    def __missing__(self, name: str | None) -> bool:
        is_among = str(name).startswith(self._prefixes) and name != _PROXY_MODULE
        return self.setdefault(name, is_among)


#: ``django.db.connection`` is a proxy from this module, so anybody may be behind its calls.
_PROXY_MODULE = "django.utils.connection"
#: The SQL that these modules write leaves nothing behind in a session.
_writes_plain_sql = _Modules("django.db.models.sql.compiler", "django.db.backends.", "dbos_django.")
_is_trusted = _Modules("django.", "dbos_django.")


def _caller() -> str | None:
    """The module that called the caller. Only that tells the ORM's cursors from a step's own."""
    return sys._getframe(2).f_globals.get("__name__")


class Borrower(BaseDatabaseWrapper):
    """This class goes in front of the project's backend, and replaces opening and closing."""

    #: Django's own pool is not used, because waiting for it can time out.
    pool = None
    #: The backend runs SQL of its own with each cursor, as those of multi-tenant projects do.
    has_own_cursors = False
    #: The backend may set a session up in a way that cannot be repeated after a reset.
    has_own_setup = False

    session: StepSession | None = None
    #: The session may hold state of the step's.
    is_dirty = False
    #: The wrapper itself may hold state of a step's, and must not serve another workflow.
    may_hold_state = False
    is_waiting = False
    #: It needs a session only briefly, for one of the engine's calls, and so waits at the front.
    is_urgent = False
    #: While this is above zero, the session is not given back.
    holds = 0
    #: The step's SQL has mentioned read-only transactions.
    may_be_read_only = False
    #: It has given its session back, which Django's own connection would have kept.
    _is_released = False
    _raw: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: Keeps other threads from interrupting a session that has been given back.
        self.session_lock = threading.Lock()
        self.open_cursors: set[Any] = set()
        self._recycled: StepSession | None = None
        self._has_place = False
        self.execute_wrappers.append(_notice_state)
        if self.has_own_cursors and this_thread.is_managed:
            self.may_hold_state = True
            this_thread.stateful.append(self)

    # Taking a session

    def connect(self) -> None:
        self.connection = None
        if self not in this_thread.connections:
            this_thread.connections.append(self)
        if pools.before_connecting is not None:
            pools.before_connecting(self.alias)
        self.holds += 1
        session = self._take_place()
        try:
            if session is not None and not self._passes_health_check(session):
                session.close()
                session = None
            if session is None or session.needs_setup:
                session = self._set_up(session)
            else:
                self._attach(session)
            self.session = session
        except BaseException:
            if (raw := self.connection or (session and session.raw)) is not None:
                raw.close()
            self.connection = None
            self._give_up_place(None)
            raise
        finally:
            self.holds -= 1

    def _take_place(self) -> StepSession | None:
        of_step = this_thread.steps_connections
        related = this_thread.connections + (of_step() if of_step else [])
        is_holder = any(isinstance(other, Borrower) and other._has_place for other in related)
        self.is_waiting = True
        # A step's thread goes first. If the step were served before it, the step could then wait
        # for the thread while keeping the only session.
        session = pools[self.alias].take(
            urgent=self.is_urgent or of_step is not None, holder=self if is_holder else None
        )
        self.is_waiting, self._has_place = False, True
        return session

    def _passes_health_check(self, session: StepSession) -> bool:
        if not self.settings_dict["CONN_HEALTH_CHECKS"]:
            return True
        return time.monotonic() < session.idle_since + 1 or not (
            session.raw.pgconn.exec_(b"SELECT 1").error_message
        )

    def _set_up(self, recycled: StepSession | None) -> StepSession:
        """Connects as Django does, with the project's receivers, but may reuse a reset session."""
        self._recycled, before = recycled, list(self.execute_wrappers)
        super().connect()
        self.open_cursors.clear()  # One that a receiver has left open is no reason to keep it.
        max_age = self.settings_dict["CONN_MAX_AGE"]
        session = recycled or StepSession(self.connection, self.alias, max_age)
        session.needs_setup = self.is_dirty = False
        session.execute_wrappers = [new for new in self.execute_wrappers if new not in before]
        return session

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        recycled, self._recycled = self._recycled, None
        return super().get_new_connection(conn_params) if recycled is None else recycled.raw

    def _attach(self, session: StepSession) -> None:
        self.connection, self.autocommit = session.raw, session.raw.autocommit
        self.isolation_level = session.raw.isolation_level or IsolationLevel.READ_COMMITTED
        self.closed_in_transaction = self.errors_occurred = self.needs_rollback = False
        # At the front, because Django's execute_wrapper() takes its own off the end.
        missing = [new for new in session.execute_wrappers if new not in self.execute_wrappers]
        self.execute_wrappers[:0] = missing

    # Noticing what the step does with it

    def cursor(self) -> Any:
        is_plain = not self.has_own_cursors and _writes_plain_sql[_caller()]
        return self._tracked(super().cursor, is_plain=is_plain)

    def chunked_cursor(self) -> Any:
        is_plain = not self.has_own_cursors and _writes_plain_sql[_caller()]
        return self._tracked(super().chunked_cursor, is_plain=is_plain)

    def _tracked(self, make_cursor: Callable[[], Any], *, is_plain: bool) -> Any:
        self.holds += 1
        try:
            cursor = make_cursor()
        finally:
            self.holds -= 1
        if not is_plain:
            self.mark_dirty()
        self.open_cursors.add(cursor.cursor)
        cursor.close = partial(self._close_cursor, cursor.cursor)
        return cursor

    def ensure_connection(self) -> None:
        super().ensure_connection()
        if not _is_trusted[_caller()]:
            self._hand_over_driver()

    @property
    def connection(self) -> Any:
        """The driver's connection. A step that has made a query expects to find one here."""
        if self.is_urgent or (self.session is None and not self._is_released):
            return self._raw
        frame = sys._getframe(1)
        if not _is_trusted[frame.f_globals.get("__name__")] and self._is_foreign(frame):
            if self._is_released:
                self.ensure_connection()
            self._hand_over_driver()
        return self._raw

    @connection.setter
    def connection(self, raw: Any) -> None:
        self._raw, self._is_released = raw, False

    def _is_foreign(self, frame: FrameType) -> bool:
        """Whether the code that asks for the driver's connection may leave something in it."""
        module = frame.f_globals.get("__name__")
        if module == _PROXY_MODULE and frame.f_back:
            return self._is_foreign(frame.f_back)
        if _is_trusted[module] or frame.f_locals.get("self") is self:
            return False
        # During a query it is a monitoring tool that asks. Only an iterator's cursor has a name.
        return all(getattr(cursor, "name", None) for cursor in self.open_cursors)

    def _hand_over_driver(self) -> None:
        if self.session is not None:
            self.session.is_spoiled = True
            self.mark_dirty()

    def mark_dirty(self) -> None:
        if self.session is None:  # A receiver of connection_created is setting it up.
            return
        self.is_dirty = self.may_hold_state = True
        if not this_thread.is_managed:
            # A library's thread may keep it for good, so it no longer counts as one of the pool's.
            self.session.is_spoiled = True
            self._give_up_place(None)

    # Giving it back

    def _close_cursor(self, raw_cursor: Any) -> None:
        # The garbage collector may close an abandoned iterator's cursor long after its step.
        if raw_cursor in self.open_cursors:
            try:
                raw_cursor.close()
            finally:
                self.open_cursors.discard(raw_cursor)
                if self in this_thread.connections:
                    self.release_if_unused()

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        self.holds += 1
        try:
            super().set_autocommit(autocommit, *args, **kwargs)
        finally:
            self.holds -= 1
        self.release_if_unused()

    def release_if_unused(self) -> None:
        if self.holds or self.open_cursors or self.is_dirty or self.session is None:
            return
        if self.autocommit and not self.in_atomic_block:
            self.close()
            self._is_released = True

    def _close(self) -> None:
        with self.session_lock:
            session, self.session = self.session, None
        if session is None:
            super()._close()  # type: ignore[misc]
            return
        for wrapper in session.execute_wrappers:
            with suppress(ValueError):
                self.execute_wrappers.remove(wrapper)
        is_reusable = self._clean(session)
        if not is_reusable:
            session.close()
        self.open_cursors.clear()
        self.is_dirty = self.may_be_read_only = False
        self._give_up_place(session if is_reusable else None)

    def _clean(self, session: StepSession) -> bool:
        """Readies the session for another step. False if that is not possible."""
        if session.is_spoiled or self.in_atomic_block or not session.is_idle:
            return False
        if session.raw.autocommit != self.settings_dict["AUTOCOMMIT"]:
            return False
        try:
            for cursor in list(self.open_cursors):
                cursor.close()
            return not self.is_dirty or (not self.has_own_setup and session.reset())
        except psycopg.Error:
            return False

    def _give_up_place(self, session: StepSession | None) -> None:
        if self._has_place:
            self._has_place = False
            pools[self.alias].give_back(session, taker=self)

    def end_work(self) -> bool:
        """Gives the session back, whatever its state. True if a transaction was left open."""
        session, self.holds = self.session, 0
        was_open = self.in_atomic_block or (
            session is not None and session.in_transaction and self.settings_dict["AUTOCOMMIT"]
        )
        if session is not None:
            with suppress(DjangoError):
                self.close()
        self.forget_session()
        return bool(was_open)

    def forget_session(self) -> None:
        """Leaves the wrapper as if it had never connected."""
        self.connection = self.session = None
        self.in_atomic_block = self.closed_in_transaction = self.needs_rollback = False
        self.is_dirty = self.may_be_read_only = self._has_place = False
        self.savepoint_ids, self.atomic_blocks, self.run_on_commit = [], [], []
        self.open_cursors.clear()
        self.queries_log.clear()


def _notice_state(execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
    """Notices what a query does to its session, and whose fault it is if a write is refused."""
    wrapper: Borrower = rest[-1]["connection"]
    if isinstance(sql, str) and not sql.startswith("/* dbos"):
        text = sql.lower()
        # The ORM can take a lock or change a setting too, through Func or RawSQL.
        if "advisory_lock" in text or "set_config" in text:
            wrapper.mark_dirty()
        if wrapper.is_dirty and ("read only" in text or "transaction_read_only" in text):
            wrapper.may_be_read_only = True
    try:
        return execute(sql, *rest)
    except DjangoError as error:
        cause, session = failures.driver_error(error), wrapper.session
        if (
            isinstance(cause, ReadOnlySqlTransaction)
            and session is not None
            and wrapper.is_dirty
            and session.is_read_only_by_choice(has_asked=wrapper.may_be_read_only)
        ):
            failures.steps_own_errors.add(cause)
        raise


@cache
def _borrower_for(backend: Any) -> type[BaseDatabaseWrapper]:
    if backend.vendor == "sqlite":  # It has no server whose connections could run out.
        return backend  # type: ignore[no-any-return]
    differences = {
        "has_own_cursors": backend.vendor != "postgresql"
        or backend._cursor is not PostgresWrapper._cursor,  # type: ignore[attr-defined]
        "has_own_setup": backend.get_new_connection is not PostgresWrapper.get_new_connection,
    }
    return type(backend.__name__, (Borrower, backend), differences)


def install() -> None:
    """From now on, every connection that Django makes in this process is a borrower."""

    def create_connection(alias: str) -> BaseDatabaseWrapper:
        settings = connections.settings[alias]
        backend = load_backend(settings["ENGINE"]).DatabaseWrapper
        return _borrower_for(backend)(settings, alias)

    connections.create_connection = create_connection  # type: ignore[method-assign]
    for wrapper in connections.all(initialized_only=True):
        del connections[wrapper.alias]
    this_thread.connections.clear()
