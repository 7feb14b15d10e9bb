"""``runserver`` with ``DBOS["RUNSERVER_WORKER"]``, in a small project of its own."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

import dbos_django as dbos
from dbos_django.management import reloading, runserver
from dbos_django.models import Worker
from tests.support.common import is_alive, marks, open_gate, result, wait_at_gate, wait_until

MANAGE = """
import sys
import django.core.management, django.utils.autoreload
django.utils.autoreload.StatReloader.SLEEP_TIME = 0.1
django.core.management.execute_from_command_line(sys.argv)
"""
SETTINGS = """
DEBUG, SECRET_KEY, STATIC_URL, ROOT_URLCONF = True, "test", "static/", "edited"
DATABASES = {{"default": {database!r}}}
# The first app has a runserver of its own.
INSTALLED_APPS = ["django.contrib.staticfiles", "dbos_django", "tests.app", "edited"]
DBOS = {{"RUNSERVER_WORKER": True}}
"""
WORKFLOWS = """
import dbos_django as dbos
from tests.support.common import gate, note

@dbos.workflow(name="edited")
def edited(key):
    gate(key)
    return note("edition", {edition!r})
"""


class Project:
    def __init__(self, folder):
        keys = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")
        database = {key: connection.settings_dict[key] for key in keys}
        (folder / "manage.py").write_text(MANAGE)
        (folder / "development.py").write_text(SETTINGS.format(database=database))
        (folder / "edited").mkdir()
        (folder / "edited/__init__.py").write_text("urlpatterns = []")
        self.folder, self.source, self.server = folder, folder / "edited/workflows.py", None
        self.source.write_text(WORKFLOWS.format(edition="first"))
        self._ticks = itertools.count(int(self.source.stat().st_mtime) + 2, 2)

    def serve(self, *args):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        environment.pop("DJANGO_SETTINGS_MODULE")
        command = ["manage.py", "runserver", "127.0.0.1:0", "--settings", "development", *args]
        with (self.folder / "log").open("w") as output:
            self.server = subprocess.Popen(
                [sys.executable, *command],
                cwd=self.folder,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def edit(self, text, until):
        """The reloader compares with its own first look, so this touches until it notices."""
        (draft := self.folder / "draft").write_text(text)
        draft.replace(self.source)
        wait_until(lambda: until() or os.utime(self.source, (next(self._ticks),) * 2))

    def workers(self):
        """The processes of every worker that the server has started, even orphans."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                is_ours = os.getsid(process.pid) == self.server.pid
                if is_ours and "runworkflows" in process.cmdline() and is_alive(process):
                    found.append(process)
        return found


@pytest.fixture
def project(transactional_db, tmp_path):
    yield (project := Project(tmp_path))
    with suppress(ProcessLookupError):
        os.killpg(project.server.pid, signal.SIGKILL)
    project.server.wait()
    print(project.log)


def test_the_worker_follows_the_server_through_edits_and_ends_with_it(project):
    project.serve()
    handle = dbos.named("edited").start("one")
    wait_at_gate("one")
    project.edit("def broken(", until=Worker.objects.filter(stopping=True).exists)
    open_gate("one")
    wait_until(lambda: "SyntaxError" in project.log and not project.workers())

    project.edit(WORKFLOWS.format(edition="second"), until=project.workers)
    assert result(handle) == "second"
    assert len(marks("reached one")) == 1
    wait_until(lambda: Worker.objects.filter(stopping=False).count() == 1)

    # Django's second process, which is the worker's parent, outlives this.
    project.server.kill()
    wait_until(lambda: not project.workers())
    assert not Worker.objects.exists()


def test_without_reloading_it_waits_for_migrate_and_stops_at_ctrl_c(project):
    applied = MigrationRecorder.Migration.objects.filter(app="dbos_django").latest("name")
    MigrationRecorder.Migration.objects.filter(pk=applied.pk).delete()
    try:
        project.serve("--noreload")
        wait_until(lambda: "The worker waits for the database" in project.log)
        assert "Run `manage.py migrate`" in project.log
    finally:
        applied.save()
    open_gate("one")
    assert result(dbos.named("edited").start("one")) == "first"
    os.killpg(project.server.pid, signal.SIGINT)
    wait_until(lambda: not project.workers())
    assert not Worker.objects.exists()


@pytest.mark.parametrize(
    ("given", "debug", "environment", "launches"),
    [
        ({"RUNSERVER_WORKER": True}, True, {"RUN_MAIN": "true"}, 1),
        ({}, True, {"RUN_MAIN": "true"}, 0),
        ({"RUNSERVER_WORKER": True}, False, {"RUN_MAIN": "true"}, 0),
        ({"RUNSERVER_WORKER": True}, True, {}, 0),
    ],
    ids=["asked for", "not asked for", "DEBUG off", "Django's first process"],
)
def test_which_process_launches_a_worker(
    settings, monkeypatch, caplog, given, debug, environment, launches
):
    launched = []
    settings.DBOS, settings.DEBUG = given, debug
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(sys, "argv", [__file__, "runserver"])
    monkeypatch.setattr(runserver, "start_thread", lambda name, run: launched.append(run.__self__))
    runserver.start_worker()
    runserver.start_worker()  # As a child of the server would, which has its environment.
    assert [type(launcher) for launcher in launched] == [reloading.Launcher] * launches
    assert ("DEBUG is off" in caplog.text) == (not debug)
