"""The Postgres that all contenders share, and the throwaway databases in it."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psycopg
from psycopg.conninfo import make_conninfo

from project.postgres import Cluster


class Server:
    def __init__(self, url: str) -> None:
        self._url = url
        self._prefix = f"benchmark_{os.urandom(4).hex()}"
        self._numbers = itertools.count()
        self._databases: set[str] = set()

    def setting(self, name: str) -> str:
        with psycopg.connect(self._url) as db:
            return str(db.execute("SELECT current_setting(%s)", [name]).fetchall()[0][0])

    def conninfo(self, database: str) -> str:
        return make_conninfo(self._url, dbname=database)

    def create(self, template: str = "template0") -> str:
        """Copying files forces a checkpoint, so no trial pays for the writes of the one before."""
        name = f"{self._prefix}_{next(self._numbers)}"
        self._databases.add(name)
        self._execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY file_copy")
        return name

    def drop(self, database: str) -> None:
        self._execute(f"DROP DATABASE IF EXISTS {database} WITH (FORCE)")
        self._databases.remove(database)

    def drop_all(self) -> None:
        for database in list(self._databases):
            self.drop(database)

    def _execute(self, statement: str) -> None:
        with psycopg.connect(self._url, autocommit=True) as db:
            db.execute(statement)


@contextmanager
def server() -> Iterator[Server]:
    """DATABASE_URL's server, or else a private one with Postgres's default settings."""
    with ExitStack() as stack:
        if not (url := os.environ.get("DATABASE_URL")):
            cluster = Cluster(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
            stack.callback(cluster.stop, "immediate")
            cluster.start()
            url = cluster.url
        postgres = Server(url)
        stack.callback(postgres.drop_all)
        yield postgres
