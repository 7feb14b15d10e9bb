"""Procrastinate at its fastest: its own API, and an async task."""

import os
import sys

import procrastinate

from . import DATABASE
from .base import TaskQueue

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=os.environ[DATABASE]))


@app.task(name="nothing")
async def nothing() -> None:
    pass


class Procrastinate(TaskQueue):
    busy = "SELECT EXISTS (SELECT FROM procrastinate_jobs WHERE status IN ('todo', 'doing'))"
    succeeded = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'"
    seconds = """
        SELECT extract(epoch FROM max(at) - min(at)) FROM procrastinate_events
        WHERE type IN ('started', 'succeeded')
    """

    def install(self) -> None:
        with app.open():
            app.schema_manager.apply_schema()

    def worker_command(self, queue: str) -> list[str]:
        program = [sys.executable, "-m", "procrastinate", f"--app={__name__}.app"]
        tuning = [f"--concurrency={self.tuning.concurrency}"] if self.tuning else []
        return [*program, "worker", *tuning]

    def enqueue(self, count: int) -> None:
        with app.open():
            nothing.batch_defer(*({} for _ in range(count)))
