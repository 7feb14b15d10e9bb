"""A step that blocks the event loop for good costs the loop's other users no crash."""

import asyncio
import threading
from pathlib import Path

import dbos_django as dbos
from tests.support.common import result, row, wait_until


@dbos.step
async def wait_the_first_time(path):
    marker = Path(path)
    if not marker.exists():  # noqa: ASYNC240
        marker.touch()  # noqa: ASYNC240
        await asyncio.Event().wait()
    return "done"


@dbos.workflow
def sync_neighbour(path):
    return wait_the_first_time(path)


@dbos.step(timeout=0.1)
async def block_the_loop():
    threading.Event().wait()


@dbos.workflow
async def loop_blocker():
    try:
        await block_the_loop()
    except dbos.StepTimeout:
        return "timed out"


def test_a_sync_body_in_an_async_step_is_released_from_a_blocked_loop(start_worker, tmp_path):
    start_worker("--processes=1")
    marker = tmp_path / "waiting"
    neighbour = sync_neighbour.start(str(marker))
    wait_until(marker.exists)
    assert result(loop_blocker.start()) == "timed out"
    assert result(neighbour) == "done"
    assert row(neighbour).recovery_attempts == 0
