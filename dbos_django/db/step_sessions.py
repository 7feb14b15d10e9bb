"""The database sessions that an executor lends to steps, and their pools."""

import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
from django.db import connections

from .. import failures, forks
from ..conf import config
from .session_pool import Session, SessionPool

# This is DISCARD ALL, except that it keeps the engine's prepared statements. The last query finds
# those that a step has prepared in SQL.
_RESET = b"""
    CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; UNLISTEN *;
    SELECT pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES;
    SELECT FROM pg_prepared_statements WHERE from_sql
"""
_DESCRIBE = b"""
    SELECT pg_backend_pid(), current_setting('search_path'), current_setting('role'),
        current_setting('default_transaction_read_only')
"""
#: A session that worked this recently is not checked. It could as well die just after the check.
_JUST_USED_SECONDS = 0.001


class Settings(NamedTuple):
    """The settings of a session that could keep the engine's SQL from working."""

    search_path: str = ""
    role: str = ""
    default_transaction_read_only: str = ""


class StepSession(Session):
    """A step session is a connection that Django's backend has opened and set up."""

    #: It is ours alone, and not a pooler's.
    is_direct = False
    #: It has been reset, so Django and the project's receivers must set it up again.
    needs_setup = False
    #: It must be closed instead of being lent again.
    is_spoiled = False
    #: What it had before any step used it.
    settings = Settings()

    def __init__(self, raw: Any, alias: str, max_age: float | None) -> None:
        super().__init__(raw)
        self.alias = alias
        #: What the ``connection_created`` receivers added to the wrapper that opened it.
        self.execute_wrappers: list[Any] = []
        self.is_postgres = isinstance(raw, psycopg.Connection)
        # To Django, a CONN_MAX_AGE of 0 means one request. A worker has no requests.
        self._expires_at = self.opened_at + (max_age or math.inf)
        if self.is_postgres:
            forks.connections.add(raw)
            if alias == config().database:
                failures.engine_connections.add(raw)
            found = raw.pgconn.exec_(_DESCRIBE)
            if found.ntuples:
                pid, *values = (found.get_value(0, n).decode() for n in range(found.nfields))
                self.settings = Settings(*values)
                self.is_direct = int(pid) == raw.info.backend_pid

    @property
    def in_transaction(self) -> bool:
        status = psycopg.pq.TransactionStatus
        return self.is_postgres and self.raw.pgconn.transaction_status in (
            status.INTRANS,
            status.INERROR,
        )

    @property
    def is_failed(self) -> bool:
        """Whether its connection is lost, or its transaction can only roll back."""
        status = psycopg.pq.TransactionStatus
        return self.raw.pgconn.transaction_status not in (status.IDLE, status.INTRANS)

    @property
    def is_idle(self) -> bool:
        idle = psycopg.pq.TransactionStatus.IDLE
        return self.is_postgres and self.raw.pgconn.transaction_status == idle

    def is_read_only_by_choice(self, *, has_asked: bool) -> bool:
        """After a refused write, whether the step is the cause, and not the server.

        The broken transaction allows no query, but the server announces these two settings.
        """
        announced = self.raw.info.parameter_status
        if announced("in_hot_standby") == "on":
            return False
        if announced("default_transaction_read_only") == "off":
            return True
        return has_asked and self.settings.default_transaction_read_only == "off"

    def is_usable(self) -> bool:
        """Notices a session that died while it was idle, so that a restart fails no step."""
        if (now := time.monotonic()) > self.idle_since + _JUST_USED_SECONDS:
            try:
                # This needs no round trip. One read takes the server's goodbye, the next the close.
                self.raw.pgconn.consume_input()
                self.raw.pgconn.consume_input()
            except psycopg.OperationalError:
                return False
        return now < self._expires_at

    def reset(self) -> bool:
        """Undoes whatever a step has done to the session. False if only closing it would."""
        if not self.is_direct:  # The reset could reach another client's session.
            return False
        self.needs_setup = True
        result = self.raw.pgconn.exec_(_RESET)
        return bool(result.status == psycopg.pq.ExecStatus.TUPLES_OK and not result.ntuples)

    def cancel_query(self) -> None:
        with suppress(psycopg.Error):
            if self.is_postgres and (
                self.raw.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE
            ):
                # The cancel may arrive late, and must not hit another step's query.
                self.is_spoiled = True
                self.raw.cancel_safe(timeout=2)

    def break_transaction(self) -> None:
        """Has the server roll back, from a thread that must not touch the driver's state."""
        if self.is_postgres and not self.is_idle:
            self.is_spoiled = True
            with (
                suppress(psycopg.Error, OSError),
                socket.socket(fileno=os.dup(self.raw.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)


class StepPools:
    """An executor's pools of sessions for steps, one for each alias.

    Aliases do not share a limit, or steps that hold one alias and need another could deadlock. The
    worker's budget shrinks by whatever the other aliases use on the engine's server.
    """

    def __init__(self) -> None:
        self.by_alias: dict[str, SessionPool[StepSession]] = {}
        #: An isolated step's process calls this before it connects, to stay within the budget.
        self.before_connecting: Callable[[str], None] | None = None
        self._limit = math.inf

    def __getitem__(self, alias: str) -> SessionPool[StepSession]:
        return self.by_alias.get(alias) or self.by_alias.setdefault(
            alias, SessionPool(self._limit_of(alias))
        )

    def resize(self, limit: int, *, may_overdraw: bool) -> None:
        """Sets each pool's limit.

        The steps that hold every session may be waiting for one that needs a session too. So a
        pool that has stood still for a while lends one more, if the server can spare it.
        """
        self._limit = limit
        for alias, pool in self.by_alias.copy().items():
            pool.resize(self._limit_of(alias))
            if may_overdraw and pool.standstill_seconds > 2 and pool.size < _most_for(alias):
                pool.overdraw()

    def _limit_of(self, alias: str) -> float:
        return min(self._limit, _most_for(alias))


def _most_for(alias: str) -> float:
    """These pools take the place of Django's own, and keep to its size."""
    if not (options := connections.settings[alias]["OPTIONS"].get("pool")):
        return math.inf
    options = {} if options is True else options
    return float(options.get("max_size") or options.get("min_size", 4))  # As in psycopg-pool.


pools = StepPools()
forks.on_fork(lambda: StepPools.__init__(pools))
