"""PgQueuer at its fastest: asyncpg, uvloop and an async task. Its tables are durable."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg
import pgqueuer
import uvloop
from psycopg.conninfo import conninfo_to_dict

from . import DATABASE
from .base import TaskQueue


@asynccontextmanager
async def _driver() -> AsyncIterator[pgqueuer.AsyncpgDriver]:
    parts = conninfo_to_dict(os.environ[DATABASE])
    place = {key: parts.get(key) for key in ("host", "port", "user", "password")}
    connection = await asyncpg.connect(database=parts["dbname"], **place)
    try:
        yield pgqueuer.AsyncpgDriver(connection)
    finally:
        await connection.close()


@asynccontextmanager
async def worker() -> AsyncIterator[pgqueuer.PgQueuer]:
    async with _driver() as driver:
        app = pgqueuer.PgQueuer(driver)

        @app.entrypoint("nothing")
        async def nothing(job: pgqueuer.Job) -> None:
            pass

        yield app


class PgQueuer(TaskQueue):
    busy = "SELECT EXISTS (SELECT FROM pgqueuer)"
    succeeded = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"
    seconds = """
        SELECT extract(epoch FROM max(created) - min(created)) FROM pgqueuer_log
        WHERE status IN ('picked', 'successful')
    """

    def install(self) -> None:
        async def create_tables() -> None:
            async with _driver() as driver:
                await pgqueuer.Queries(driver).install()

        asyncio.run(create_tables())

    def worker_command(self, queue: str) -> list[str]:
        tuning = [str(self.tuning.concurrency)] if self.tuning else []
        return [sys.executable, "-m", __name__, *tuning]

    def enqueue(self, count: int) -> None:
        async def insert() -> None:
            async with _driver() as driver:
                payloads: list[bytes | None] = [None] * count
                await pgqueuer.Queries(driver).enqueue(["nothing"] * count, payloads, [0] * count)

        asyncio.run(insert())


if __name__ == "__main__":
    # This is what `pgq run` does. That command fails with the newest Typer.
    tuning: dict[str, Any] = {"batch_size": int(sys.argv[1])} if sys.argv[1:] else {}
    uvloop.run(pgqueuer.run(worker, **tuning))
