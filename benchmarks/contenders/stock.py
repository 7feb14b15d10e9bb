"""DBOS Transact, as a client sees it. Its worker is in ``stock_worker``."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import sqlalchemy
from dbos import DBOS, DBOSClient, EnqueueOptions, SQLAlchemyDatasource
from psycopg.conninfo import conninfo_to_dict

from .. import site
from . import DATABASE, PEER
from .base import Engine

#: In its favour: the default is a second.
POLL_SECONDS = 0.01


def database_url() -> str:
    parts = {key: str(value) for key, value in conninfo_to_dict(os.environ[DATABASE]).items()}
    user, name = parts.pop("user", None), parts.pop("dbname")
    url = sqlalchemy.URL.create("postgresql+psycopg", user, database=name, query=parts)
    return url.render_as_string()


class Stock(Engine):
    prefix = "dbos."

    def __init__(self) -> None:
        super().__init__()
        os.environ[PEER] = "DBOS"

    @cached_property
    def _pool(self) -> sqlalchemy.Engine:
        return sqlalchemy.create_engine(database_url())

    @cached_property
    def _client(self) -> DBOSClient:
        return DBOSClient(system_database_url=database_url())

    def install(self) -> None:
        DBOS.migrate(database_url())
        SQLAlchemyDatasource.migrate(database_url())
        site.set_up()
        site.create_tables()

    def worker_command(self, queue: str) -> list[str]:
        tuning = [str(self.tuning.concurrency)] if self.tuning else []
        return [sys.executable, "-m", f"{__name__}_worker", queue, *tuning]

    def start(self, workflow: str, *args: object) -> str:
        options: EnqueueOptions = {"workflow_name": workflow, "queue_name": "default"}
        return self._client.enqueue(options, *args).get_workflow_id()

    def start_many(
        self,
        workflow: str,
        batch: Sequence[tuple[object, ...]],
        queue: str = "default",
        partition: str | None = None,
    ) -> list[str]:
        """It has no call for a batch. The nearest thing is one transaction for all."""
        options: EnqueueOptions = {"workflow_name": workflow, "queue_name": queue}
        if partition is not None:
            options["queue_partition_key"] = partition
        enqueue = self._client.enqueue_in_transaction
        with self._pool.begin() as transaction:
            return [enqueue(transaction, options, *args).get_workflow_id() for args in batch]

    def fork(self, id: str, from_step: int) -> str:
        return self._client.fork_workflow(id, from_step).get_workflow_id()

    def result(self, id: str) -> Any:
        return self._client.retrieve_workflow(id).get_result(polling_interval_sec=POLL_SECONDS)

    def results(self, ids: list[str]) -> list[Any]:
        found = self._client.list_workflows(workflow_ids=ids, load_input=False)
        outputs = {workflow.workflow_id: workflow.output for workflow in found}
        return [outputs[id] for id in ids]

    def stream(self, id: str, key: str) -> list[Any]:
        return list(self._client.read_stream(id, key))

    @cached_property
    def _client_of_the_pool(self) -> DBOSClient:
        return DBOSClient(system_database_engine=self._pool)

    def reconnect(self) -> None:
        """A client's own pool cannot be emptied, so from here on it uses ours."""
        self._client = self._client_of_the_pool
        self._pool.dispose()
        self._pool.connect().close()

    @property
    def calls(self) -> dict[str, Callable[[str], object]]:
        client = self._client
        listing = partial(client.list_workflows, load_input=False, load_output=False)
        return {
            "start": lambda id: self.start_many("three_steps", [(0,)]),
            "send": lambda id: client.send(id, 1),
            "cancel": client.cancel_workflow,
            "resume": client.resume_workflow,
            "fork": lambda id: client.fork_workflow(id, 3),
            "delete": client.delete_workflow,
            "status": lambda id: listing(workflow_ids=[id])[0].status,
            "result": self.result,
            "event": lambda id: client.get_event(id, "number"),
            "steps": lambda id: len(client.list_workflow_steps(id)),
            "list": lambda id: len(listing(status="SUCCESS", limit=50)),
        }
