"""dbos_django, through its public calls and ``runworkflows``, with every setting at its default."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from django.db import connection, transaction

import dbos_django as dbos

from .. import site
from . import WRAPPER
from .base import Contender, Engine


class Site(Contender):
    """A contender that lives in the benchmarks' Django project."""

    def __init__(self) -> None:
        super().__init__()
        site.set_up()

    def install(self) -> None:
        site.create_tables()

    def worker_command(self, queue: str) -> list[str]:
        wrapper = shlex.split(os.environ.get(WRAPPER, ""))
        return [*wrapper, sys.executable, "-m", "django", "runworkflows"]


class Ours(Site, Engine):
    prefix = "dbos_"

    def __init__(self) -> None:
        super().__init__()
        self.workflows: dict[str, dbos.Workflow[..., Any]] = vars(
            import_module("benchmarks.site.workflows")
        )

    def start(self, workflow: str, *args: object) -> str:
        return self.workflows[workflow].start(*args).id

    def start_many(
        self,
        workflow: str,
        batch: Sequence[tuple[object, ...]],
        queue: str = "default",
        partition: str | None = None,
    ) -> list[str]:
        placed = self.workflows[workflow].using(queue=queue, partition=partition)
        return [handle.id for handle in placed.start_many(batch)]

    def fork(self, id: str, from_step: int) -> str:
        return dbos.fork(id, from_step).id

    def result(self, id: str) -> Any:
        return dbos.handle(id).result(timeout=60)

    def results(self, ids: list[str]) -> list[Any]:
        return dbos.gather([dbos.handle(id) for id in ids])

    def stream(self, id: str, key: str) -> list[Any]:
        return list(dbos.read_stream(id, key))

    def reconnect(self) -> None:
        connection.close()
        connection.ensure_connection()

    @property
    def calls(self) -> dict[str, Callable[[str], object]]:
        return {
            "start": transaction.atomic(lambda id: self.start("three_steps", 0)),
            "send": lambda id: dbos.send(id, 1),
            "cancel": dbos.cancel,
            "resume": dbos.resume,
            "fork": lambda id: dbos.fork(id, 3),
            "delete": dbos.delete,
            "status": lambda id: dbos.handle(id).status(),
            "result": self.result,
            "event": lambda id: dbos.get_event(id, "number"),
            "steps": lambda id: len(dbos.handle(id).steps()),
            "list": lambda id: len(dbos.list_workflows(status="SUCCESS", limit=50)),
        }
