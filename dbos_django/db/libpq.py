"""Sends a worker's statements straight through libpq, the C library under psycopg."""

from collections.abc import Mapping
from typing import Any

import orjson
import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, Escaping, ExecStatus
from psycopg.pq.abc import PGresult

from .statements import Row, Statement

_OK = (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK)
# These SQLSTATEs mean that our prepared statements are no longer usable: somebody ran DEALLOCATE or
# DISCARD, or a migration changed the type of a result column.
_STALE_STATEMENT_ERRORS = (b"26000", b"0A000")


class LibpqConnection:
    """A wrapper around a psycopg connection that makes one libpq call for each query.

    A psycopg cursor releases and reacquires the GIL several times per query. In a worker, it then
    has to queue behind dozens of threads each time.
    """

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._pgconn = connection.pgconn
        self._transformer = Transformer()
        self._quote = Escaping(self._pgconn).escape_literal
        self._prepared: dict[str, bytes] = {}
        #: Part of each prepared statement's name, so that a new one never clashes with a stale one.
        self._generation = 0
        #: How long its statements have taken since it last discarded its cached query plans.
        self.seconds_on_plans = 0.0
        #: Whether we are connected to Postgres itself, and not through a pooler such as PgBouncer.
        #: A pooler makes up the process id that it reports, so the two ids differ.
        self.direct = self.script("SELECT pg_backend_pid()") == [(connection.info.backend_pid,)]
        # Whether to use prepared statements. If psycopg prepares statements of its own, it
        # deallocates all of the session's at a rollback, and ours would go too.
        self.prepares = self.direct and connection.prepare_threshold is None

    def script(self, text: str) -> list[Row]:
        """Runs statements that have no parameters, in one round trip."""
        return self._rows(self._pgconn.exec_(text.encode()))

    def run(
        self,
        statement: Statement,
        parameters: Mapping[str, object],
        before: str = "",
        after: str = "",
    ) -> list[Row]:
        """Runs a statement, with optional SQL ``before`` and ``after`` it, such as BEGIN.

        With prepared statements, all three share one round trip. The rows that are returned are
        those of whichever ran last.
        """
        if self.prepares and (before or after):
            return self.script(f"{before}; {self.as_text(statement, parameters)}; {after}")
        values = _encoded(statement, parameters)
        if self.prepares:
            return self._rows(self._pgconn.exec_prepared(self._prepared_name(statement), values))
        if before:
            self.script(before)
        rows = self._rows(self._pgconn.exec_params(statement.numbered, values))
        return self.script(after) if after else rows

    def as_text(self, statement: Statement, parameters: Mapping[str, object]) -> str:
        """Returns an EXECUTE command to put in a ``script``. It requires ``prepares``."""
        values = _encoded(statement, parameters)
        literals = b",".join([b"NULL" if v is None else self._quote(v) for v in values])
        return (
            b"EXECUTE %b%b" % (self._prepared_name(statement), literals and b"(%b)" % literals)
        ).decode()

    def _prepared_name(self, statement: Statement) -> bytes:
        """Returns the statement's name on the server, preparing it on first use."""
        if (key := self._prepared.get(statement.name)) is None:
            key = f"dbos_{statement.name}_{self._generation}".encode()
            self._rows(self._pgconn.prepare(key, statement.numbered))
            self._prepared[statement.name] = key
        return key

    def _rows(self, result: PGresult) -> list[Row]:
        """Returns a result's rows, or raises the error that psycopg would have raised."""
        if result.status not in _OK:
            # After a failed send, libpq may still report the connection as OK. Such an error has no
            # SQLSTATE, because it did not come from the server, so we treat it as a disconnect.
            from_server = result.error_field(DiagnosticField.SQLSTATE)
            if self._pgconn.status != ConnStatus.OK or not from_server:
                self._pgconn.finish()
                raise psycopg.OperationalError(result.get_error_message())
            if from_server in _STALE_STATEMENT_ERRORS:
                self._prepared.clear()
                self._generation += 1
            raise psycopg.errors.error_from_result(result)
        if not result.ntuples:
            return []
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows


def _encoded(statement: Statement, parameters: Mapping[str, object]) -> list[Any]:
    """Returns a statement's parameters in order, as text. All but strings are sent as JSON."""
    return [
        value.encode() if isinstance(value, str) else None if value is None else orjson.dumps(value)
        for value in map(parameters.__getitem__, statement.parameters)
    ]
