"""A connection of the engine's own, made from an alias's settings."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from django.db import connections
from psycopg import sql

from ..conf import config
from ..failures import is_bad_session
from .libpq import LibpqConnection
from .statements import Database, PostCommitEffects, Row, Statement

# A peer that vanishes without closing the socket must not hang a loop for TCP's default hours.
_PATIENCE = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}

# A plan made while a table was empty is kept while a burst fills it, so no plan may scan one.
# Bitmap scans are off because only a plain index scan marks dead entries for the next to skip.
_SESSION = """
    SET default_transaction_isolation = 'read committed';
    SET plan_cache_mode = force_generic_plan;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off
"""


def connect(alias: str, purpose: str) -> psycopg.Connection[Any]:
    wrapper = connections.create_connection(alias)
    parameters = {**_PATIENCE, "application_name": f"dbos {purpose}"}
    parameters |= wrapper.get_connection_params()
    parameters |= {"cursor_factory": None, "prepare_threshold": None, "autocommit": True}
    connection: psycopg.Connection[Any] = psycopg.connect(**parameters)  # type: ignore[arg-type]
    if role := wrapper.settings_dict["OPTIONS"].get("assume_role"):
        connection.execute(sql.SQL("SET ROLE {}").format(sql.Identifier(role)))
    return connection


class WorkerConnection(Database):
    """Connects on first use, and again after a loss. One thread uses it at a time."""

    def __init__(self, purpose: str) -> None:
        self.effects = PostCommitEffects()
        self._purpose = purpose
        self._connection: psycopg.Connection[Any] | None = None
        self._session: LibpqConnection | None = None
        self._in_transaction = False

    @property
    def is_open(self) -> bool:
        return self._connection is not None and not self._connection.closed

    @property
    def wire(self) -> LibpqConnection:
        if self._session is None or not (self.is_open or self._in_transaction):
            self.close()
            self._connection = connect(config().database, self._purpose)
            wire = LibpqConnection(self._connection)
            if wire.direct:
                wire.script(_SESSION)
            self._session = wire
        return self._session

    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        try:
            return self.wire.run(statement, parameters)
        except psycopg.Error as error:
            if self._connection is not None and is_bad_session(error):
                self._connection.close()  # A read-only session could stay so for good.
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._in_transaction:
            yield
            return
        wire = self.wire
        self._in_transaction = True
        try:
            # If this process freezes, the server lets go of what it has locked.
            wire.script(
                "BEGIN ISOLATION LEVEL READ COMMITTED;"
                "SET LOCAL idle_in_transaction_session_timeout = '2s'"
            )
            yield
            wire.script("COMMIT")
        except BaseException:
            self.effects = PostCommitEffects()
            with suppress(psycopg.Error):
                wire.script("ROLLBACK")
            raise
        finally:
            self._in_transaction = False

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = self._session = None
