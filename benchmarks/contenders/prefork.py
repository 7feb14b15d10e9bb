"""Celery with its default settings, and so its prefork pool, on a private Redis."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import celery
import redis

from ..computation import compute
from .base import Contender, WrongResult

#: The environment variable that tells the worker where Redis listens.
_SOCKET = "BENCHMARK_REDIS_SOCKET"

app = celery.Celery()
if _SOCKET in os.environ:
    app.conf.broker_url = f"redis+socket://{os.environ[_SOCKET]}"
    _log = redis.Redis(unix_socket_path=os.environ[_SOCKET])


@app.task(name="computation")
def computation(number: int) -> None:
    """Celery stores no results by default. One write to Redis is the cheapest way to check it."""
    began = time.time()
    result = compute(number)
    _log.rpush("finished", json.dumps([result, began, time.time()]))


class Prefork(Contender):
    def install(self) -> None:
        """It has no tables."""

    def worker_command(self, queue: str) -> list[str]:
        return [sys.executable, "-m", "celery", f"--app={__name__}", "worker"]

    def drain(self, size: int) -> tuple[list[int], float]:
        """Returns the sorted results, and the seconds from the first start to the last end."""
        with self._broker() as broker:
            for number in range(size):
                computation.delay(number)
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
