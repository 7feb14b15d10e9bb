"""Prepared statements, sent through libpq in one call each.

A psycopg cursor gives up and retakes the GIL several times for each query, and in a worker every
retake queues behind dozens of threads.
"""

from collections.abc import Mapping
from typing import Any

import orjson
import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, Escaping, ExecStatus
from psycopg.pq.abc import PGresult

from .db import Row, Statement

_OK = (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK)


class Wire:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._pgconn = connection.pgconn
        self._transformer = Transformer()
        self._quote = Escaping(self._pgconn).escape_literal
        self._prepared: set[bytes] = set()
        #: Whether the session is ours alone. A pooler makes up the process id that it reports.
        self.direct = self.script("SELECT pg_backend_pid()") == [(connection.info.backend_pid,)]
        # psycopg deallocates every statement at a rollback if it has prepared any of its own.
        self._prepares = self.direct and connection.prepare_threshold is None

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
        """``before`` and ``after`` share its round trip. The last of the three gives the rows."""
        values: Any = [_encode(parameters[name]) for name in statement.parameters]
        if not self._prepares:
            if before:
                self.script(before)
            rows = self._rows(self._pgconn.exec_params(statement.numbered, values))
            return self.script(after) if after else rows
        if statement.key not in self._prepared:
            self._rows(self._pgconn.prepare(statement.key, statement.numbered))
            self._prepared.add(statement.key)
        try:
            if not (before or after):
                return self._rows(self._pgconn.exec_prepared(statement.key, values))
            literals = b",".join(b"NULL" if v is None else self._quote(v) for v in values)
            execute = (
                b"EXECUTE %b(%b)" % (statement.key, literals)
                if values
                else b"EXECUTE " + statement.key
            )
            return self._rows(
                self._pgconn.exec_(b";".join([before.encode(), execute, after.encode()]))
            )
        except psycopg.errors.InvalidSqlStatementName:
            # Somebody ran DEALLOCATE or DISCARD. The caller's retry prepares again.
            self._prepared.discard(statement.key)
            raise

    def _rows(self, result: PGresult) -> list[Row]:
        if result.status not in _OK:
            # libpq's own errors have no SQLSTATE, and after a failed send it still reports OK.
            from_server = result.error_field(DiagnosticField.SQLSTATE)
            if self._pgconn.status != ConnStatus.OK or not from_server:
                self._pgconn.finish()
                raise psycopg.OperationalError(result.get_error_message())
            raise psycopg.errors.error_from_result(result)
        if not result.ntuples:
            return []
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows


def _encode(value: object) -> bytes | None:
    if value is None:
        return None
    return value.encode() if isinstance(value, str) else orjson.dumps(value)
