"""Prepared statements, sent through libpq with as little Python as can be."""

from collections.abc import Mapping
from typing import Any

import orjson
import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, Escaping, ExecStatus
from psycopg.pq.abc import PGresult

from .statements import Row, Statement

_OK = (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK)
# Somebody ran DEALLOCATE or DISCARD, or a migration changed the type of a result's column.
_STALE = (b"26000", b"0A000")


class LibpqConnection:
    """One libpq call for each query.

    A psycopg cursor gives up and retakes the GIL several times for each, and in a worker every
    retake queues behind dozens of threads.
    """

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._pgconn = connection.pgconn
        self._transformer = Transformer()
        self._quote = Escaping(self._pgconn).escape_literal
        self._prepared: dict[str, bytes] = {}
        self._generation = 0
        #: When the session last dropped its plans, on the monotonic clock.
        self.planned_at = 0.0
        #: Whether the session is ours alone. A pooler makes up the process id that it reports.
        self.direct = self.script("SELECT pg_backend_pid()") == [(connection.info.backend_pid,)]
        # psycopg deallocates every statement at a rollback if it has prepared any of its own.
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
        """``before`` and ``after`` share its round trip. The last of the three gives the rows."""
        if self.prepares and (before or after):
            return self.script(f"{before}; {self.as_text(statement, parameters)}; {after}")
        values: Any = [_encode(parameters[name]) for name in statement.parameters]
        if self.prepares:
            return self._rows(self._pgconn.exec_prepared(self._key(statement), values))
        if before:
            self.script(before)
        rows = self._rows(self._pgconn.exec_params(statement.numbered, values))
        return self.script(after) if after else rows

    def as_text(self, statement: Statement, parameters: Mapping[str, object]) -> str:
        """For a ``script``, on a session that ``prepares``."""
        values = [_encode(parameters[name]) for name in statement.parameters]
        literals = b",".join([b"NULL" if v is None else self._quote(v) for v in values])
        return (b"EXECUTE %b%b" % (self._key(statement), literals and b"(%b)" % literals)).decode()

    def _key(self, statement: Statement) -> bytes:
        if (key := self._prepared.get(statement.name)) is None:
            key = f"dbos_{statement.name}_{self._generation}".encode()
            self._rows(self._pgconn.prepare(key, statement.numbered))
            self._prepared[statement.name] = key
        return key

    def _rows(self, result: PGresult) -> list[Row]:
        if result.status not in _OK:
            # libpq's own errors have no SQLSTATE, and after a failed send it still reports OK.
            from_server = result.error_field(DiagnosticField.SQLSTATE)
            if self._pgconn.status != ConnStatus.OK or not from_server:
                self._pgconn.finish()
                raise psycopg.OperationalError(result.get_error_message())
            if from_server in _STALE:
                self._prepared.clear()
                self._generation += 1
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
