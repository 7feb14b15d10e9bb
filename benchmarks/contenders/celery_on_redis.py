"""Celery on a private Redis, which has its default settings and so does not fsync.

Untuned, it has its prefork pool, with a process for each core. Tuned, each process runs one task
itself, or many on gevent.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import celery
import redis
from django.db import close_old_connections

from .. import site, work
from . import PEER
from .base import Contender, WrongResult

#: The environment variable that tells the worker where Redis listens.
_SOCKET = "BENCHMARK_REDIS_SOCKET"

os.environ[PEER] = "Celery"
site.set_up()

# Its fix-up for Django would close the pool of connections after each task.
app = celery.Celery(fixups=[])
if _SOCKET in os.environ:
    app.conf.broker_url = f"redis+socket://{os.environ[_SOCKET]}"
    _log = redis.Redis(unix_socket_path=os.environ[_SOCKET], max_connections=1_000)


_STEPS: dict[str, Callable[[int], Any]] = {
    "increment": lambda number: {"number": number + 1},
    "compute": lambda number: {"number": work.compute(number)},
    "request": work.request,
    "query": lambda number: work.query(number, release=close_old_connections),
}


@app.task(name="step")
def step(previous: dict[str, Any], name: str, is_last: bool) -> dict[str, Any]:
    """Celery stores no results by default. One write to Redis is the cheapest way to check it."""
    began = previous.get("began") or time.time()
    answer = _STEPS[name](previous["number"])
    if is_last:
        _log.rpush("finished", json.dumps([answer["number"], began, time.time()]))
    return {**answer, "began": began}


class Celery(Contender):
    def install(self) -> None:
        site.create_tables()

    def worker_command(self, queue: str) -> list[str]:
        command = [sys.executable, "-m", "celery", f"--app={__name__}", "worker"]
        if not self.tuning:
            return command
        concurrency = self.tuning.concurrency
        return [
            *command,
            f"--pool={'solo' if concurrency == 1 else 'gevent'}",
            f"--concurrency={concurrency}",
            # Without a limit, it never pauses to wait for its acknowledgements.
            "--prefetch-multiplier=0",
            *("--without-gossip", "--without-mingle", "--without-heartbeat"),
        ]

    def drain(self, size: int, name: str, length: int) -> tuple[list[int], float]:
        """Returns the sorted results, and the seconds from the first start to the last end."""
        with self._broker() as broker:
            for number in range(size):
                links = [step.s(name, link == length) for link in range(1, length + 1)]
                celery.chain(links).delay({"number": number})
            with self.workers():
                self.wait_until(lambda: broker.llen("finished") == size)
            lines = broker.lrange("finished", 0, -1)
        results, starts, ends = zip(*map(json.loads, lines), strict=True)
        return sorted(results), max(ends) - min(starts)

    @contextmanager
    def _broker(self) -> Iterator[redis.Redis]:
        if not (program := shutil.which("redis-server")):
            raise WrongResult("Celery needs redis-server, which is not on the PATH.")
        with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
            socket = os.environ[_SOCKET] = f"{folder}/redis"
            app.conf.broker_url = f"redis+socket://{socket}"
            command = [program, "--port", "0", "--unixsocket", socket, "--dir", folder]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
                try:
                    self.wait_until(Path(socket).exists)
                    yield redis.Redis(unix_socket_path=socket)
                finally:
                    server.kill()
