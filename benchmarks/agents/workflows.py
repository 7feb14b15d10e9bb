"""The workflows that are measured."""

import asyncio
import time

import dbos_django as dbos


@dbos.step
async def write_tokens(count: int, per_second: int) -> None:
    """Each token is the time at which it was written."""
    began = time.monotonic()
    for number in range(count):
        await asyncio.sleep(began + number / per_second - time.monotonic())
        await dbos.awrite_stream("tokens", time.time())


@dbos.workflow
async def speak(count: int, per_second: int) -> None:
    await dbos.arecv()
    await write_tokens(count, per_second)
