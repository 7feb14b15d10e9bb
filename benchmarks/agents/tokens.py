"""How soon a step's tokens reach server-sent-event readers under uvicorn, and at what cost."""

import asyncio
import statistics
import time

import psutil
from asgiref.sync import sync_to_async
from django.db import connection

import dbos_django as dbos

from .workflows import speak

#: The web server's connections have this name.
WEB = "benchmark web"
_SECONDS = 5
#: Readers, streams, and tokens a second in each stream.
CASES = [(1, 1, 500), (100, 100, 50), (1000, 1, 10), (1000, 1000, 1)]


def _number(query: str, *parameters: object) -> int:
    with connection.cursor() as cursor:
        cursor.execute(query, parameters)  # type: ignore[arg-type]
        return int(cursor.fetchone()[0])


async def _connect(socket: str, id: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_unix_connection(socket)
    writer.write(f"GET /{id} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    await reader.readuntil(b"retry: ")
    return reader, writer


async def _delays(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> list[float]:
    delays = []
    while (line := await reader.readline()) not in (b"event: end\n", b""):
        if line.startswith(b"data: "):
            delays.append((time.time() - float(line[6:])) * 1000)
    writer.close()
    return delays


async def measure(socket: str, web: psutil.Process, readers: int, streams: int, rate: int) -> str:
    """Returns a row of the table."""
    count = rate * _SECONDS
    ids = [handle.id for handle in await speak.astart_many([(count, rate)] * streams)]
    opened = [await _connect(socket, ids[number % streams]) for number in range(readers)]
    reading = asyncio.gather(*(_delays(*pair) for pair in opened))
    number = sync_to_async(_number)
    for start in range(0, streams, 10):  # Real conversations do not all begin at once.
        await dbos.asend_many([(id, None) for id in ids[start : start + 10]])
        await asyncio.sleep(0.03)
    await asyncio.sleep(0.5)
    threads = web.num_threads()
    connections = await number(
        """SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = %s""",
        WEB,
    )
    delays = [delay for its_delays in await reading for delay in its_delays]
    assert len(delays) == readers * count, "A reader missed tokens."
    commits = await number(
        "SELECT count(DISTINCT xmin::text) FROM dbos_streams WHERE workflow_uuid = ANY(%s)", ids
    )
    percentiles = statistics.quantiles(delays, n=100)
    return (
        f"| {readers:,} | {streams:,} | {rate} | {percentiles[49]:.0f} ms "
        f"| {percentiles[98]:.0f} ms | {commits / (streams * count):.2f} "
        f"| {threads} | {connections} |"
    )


HEADER = (
    "| Readers | Streams | Tokens a second, each | Median delay | 99th percentile "
    "| Commits a token | Web threads | Web connections |\n" + "|---" * 8 + "|"
)
