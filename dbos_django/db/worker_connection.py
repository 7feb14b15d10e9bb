"""The connections on which a worker runs the engine's own statements."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from django.db import Error as DjangoError
from django.db import connections
from django.db.utils import load_backend

from .. import forks
from ..conf import config
from ..failures import is_bad_session
from .libpq import LibpqConnection
from .session_pool import Session, SessionPool
from .statements import Database, PostCommitEffects, Row, Statement

# If the server vanishes without closing the socket, TCP's defaults would wait for hours.
_NETWORK_TIMEOUTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}

# A plan made while a table was empty is kept while a burst fills it, so no plan may scan a table.
# Bitmap scans are off because only a plain index scan marks dead entries for the next to skip.
_SESSION_SETTINGS = """
    SET default_transaction_isolation = 'read committed';
    SET plan_cache_mode = force_generic_plan;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off
"""


def connect(alias: str, purpose: str) -> psycopg.Connection[Any]:
    """Opens a connection through the alias's backend, with its ``connection_created`` receivers.

    A project may fetch its credentials in the backend, or set its ``search_path`` in a receiver.
    """
    settings = connections.settings[alias]
    options = {**_NETWORK_TIMEOUTS, "application_name": f"dbos {purpose}", **settings["OPTIONS"]}
    options |= {"pool": False, "prepare_threshold": None}
    wrapper = load_backend(settings["ENGINE"]).DatabaseWrapper(
        settings | {"OPTIONS": options, "AUTOCOMMIT": True}, alias
    )
    wrapper.is_engines_own = True
    try:
        wrapper.ensure_connection()
    except DjangoError as error:
        wrapper.close()
        raise (error.__cause__ or error) from None  # Callers expect psycopg's errors.
    connection: psycopg.Connection[Any] = wrapper.connection
    forks.connections.add(connection)
    return connection


class EngineSession(Session):
    """An engine session is a connection with the engine's settings and prepared statements."""

    def __init__(self, purpose: str) -> None:
        super().__init__(connect(config().database, purpose))
        try:
            self.libpq = LibpqConnection(self.raw)
            if self.libpq.direct:
                self.libpq.script(_SESSION_SETTINGS)
        except BaseException:
            self.close()
            raise


#: In an executor, the sessions that all its services share. Elsewhere each has one of its own.
shared_pool: SessionPool[EngineSession] | None = None


class WorkerConnection(Database):
    """A worker connection borrows a session for each statement or transaction.

    It connects on first use and again after a loss. One thread uses it at a time.
    """

    def __init__(self, purpose: str) -> None:
        self.effects = PostCommitEffects()
        #: False if the last statement could not connect, or lost its session.
        self.is_open = False
        self._purpose = "engine" if shared_pool else purpose
        self._pool = shared_pool or SessionPool[EngineSession](1)
        self._session: EngineSession | None = None

    @contextmanager
    def session(self) -> Iterator[LibpqConnection]:
        """Keeps to one session until the block ends."""
        if self._session is not None:
            yield self._session.libpq
            return
        self.is_open, session = False, self._pool.take()
        try:
            self._session = session = session or EngineSession(self._purpose)
            yield session.libpq
        except psycopg.Error as error:
            if session is not None and is_bad_session(error):
                session.close()  # A read-only session could stay so for good.
                self._pool.distrust()
            raise
        finally:
            self._session, self.is_open = None, session is not None and not session.raw.closed
            self._pool.give_back(session if self.is_open else None)

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        with self.session() as session:
            return session.run(statement, parameters)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.session() as session:
            assert self._session is not None
            if self._session.raw.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                yield
                return
            try:
                # If this process freezes, the server lets go of what it has locked.
                session.script(
                    "BEGIN ISOLATION LEVEL READ COMMITTED;"
                    "SET LOCAL idle_in_transaction_session_timeout = '2s'"
                )
                yield
                session.script("COMMIT")
            except BaseException:
                self.effects = PostCommitEffects()
                with suppress(psycopg.Error):
                    session.script("ROLLBACK")
                raise

    def close(self) -> None:
        """Closes its own session. Shared ones stay open for the other services."""
        if self._pool is not shared_pool:
            self._pool.resize(0)
            self._pool.resize(1)


def _forget_shared_pool() -> None:
    global shared_pool  # noqa: PLW0603
    shared_pool = None


forks.on_fork(_forget_shared_pool)
