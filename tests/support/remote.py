"""Real DBOS applications in processes of their own, and a second database for them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest
from django.db import connection, connections

from dbos_django.interop import remote
from tests.support.interop import database_url
from tests.support.programs import missing, need

APPS = Path(__file__).parent.parent / "interop"


def _url(name, language):
    if language == "python":
        return database_url().replace(connection.settings_dict["NAME"], name)
    # Node wants a socket's folder in the place of the host.
    given = {key: quote(str(value), safe="") for key, value in connection.settings_dict.items()}
    return "postgresql://{USER}:{PASSWORD}@{HOST}:{PORT}/{NAME}".format(**given | {"NAME": name})


def _execute(name, text, parameters=None):
    with psycopg.connect(_url(name, "python"), autocommit=True) as db:
        cursor = db.execute(text, parameters)
        return cursor.fetchall() if cursor.description else None


class Application:
    """A DBOS application, whose tables are in Django's database or in the one called billing."""

    def __init__(self, language, database, schema):
        self.language, self.database, self.schema = language, database, schema
        self._djangos = connection.settings_dict["NAME"]
        self.name = f"{self._djangos}_{language}" if database else self._djangos
        self.place = [schema, database]
        self._process = None

    def start(self):
        command, modules = [sys.executable, APPS / "dbos_app.py"], ""
        if self.language == "typescript":
            command, modules = [need("node"), APPS / "dbos_app.cjs"], os.getenv("DBOS_NODE_MODULES")
            if not (modules and Path(modules, "@dbos-inc/dbos-sdk").is_dir()):
                missing("DBOS_NODE_MODULES to name a folder that has @dbos-inc/dbos-sdk")
        urls = _url(self.name, self.language), _url(self._djangos, self.language)
        self._process = subprocess.Popen(
            [*command, urls[0], self.schema, urls[1]],
            env=os.environ | {"NODE_PATH": modules},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert "ready\n" in iter(self._process.stdout.readline, ""), "It did not start."

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def workflow(self, name, **options):
        return remote(name, "billing", self.schema, self.database, **options)

    def sql(self, text, *parameters):
        return _execute(self.name, text.replace("dbos.", f'"{self.schema}".'), parameters or None)

    def count(self, name):
        return self.sql("SELECT count(*) FROM dbos.workflow_status WHERE name = %s", name)[0][0]

    def forget_all(self):
        self.sql("DELETE FROM dbos.workflow_status")

    @contextmanager
    def running(self):
        if self.database:
            _execute(self._djangos, f'CREATE DATABASE "{self.name}"')
        try:
            self.start()
            yield self
        finally:
            self.kill()
            if self.database:
                _execute(self._djangos, f'DROP DATABASE "{self.name}" WITH (FORCE)')
            else:
                _execute(self.name, f'DROP SCHEMA IF EXISTS "{self.schema}" CASCADE')

    @contextmanager
    def in_settings(self, django_db_blocker):
        """Adds its database to DATABASES, inside a test that already has Django's."""
        if not self.database:
            yield self
            return
        settings = connection.settings_dict | {"NAME": self.name, "ATOMIC_REQUESTS": False}
        # Unblocking lifts the test case's refusal of the aliases that it does not know.
        with pytest.MonkeyPatch.context() as patch, django_db_blocker.unblock():
            patch.setitem(connections.settings, self.database, settings)
            try:
                yield self
            finally:
                connections[self.database].close()
                del connections[self.database]
