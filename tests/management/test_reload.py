"""``runworkflows --reload``, in a small project of its own."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command
from django.db import connection

import dbos_django as dbos
from dbos_django.management.commands.runworkflows import Command
from dbos_django.models import Worker
from tests.support.common import marks, open_gate, result, wait_at_gate, wait_until

MANAGE = """
import sys
import django.conf, django.core.management, django.utils.autoreload
django.utils.autoreload.StatReloader.SLEEP_TIME = 0.05
django.conf.settings.configure(
    DATABASES={{"default": {database!r}}}, INSTALLED_APPS=["dbos_django", "tests.app", "edited"]
)
django.core.management.execute_from_command_line(sys.argv)
"""
WORKFLOWS = """
import dbos_django as dbos
from tests.support.common import gate, note

@dbos.workflow(name="edited")
def edited(key):
    gate(key)
    return note("edition", {edition!r})
"""


@pytest.mark.django_db(transaction=True)
def test_an_edit_restarts_the_worker_and_loses_nothing(tmp_path):
    keys = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")
    database = {key: connection.settings_dict[key] for key in keys}
    (tmp_path / "manage.py").write_text(MANAGE.format(database=database))
    (tmp_path / "edited").mkdir()
    source, log = tmp_path / "edited/workflows.py", tmp_path / "log"
    source.write_text(WORKFLOWS.format(edition="first"))
    ticks = itertools.count(int(source.stat().st_mtime) + 2, 2)

    def edit(text, until):
        """The reloader compares with its own first look, so this touches until it notices."""
        source.write_text(text)
        wait_until(lambda: until() or os.utime(source, (next(ticks),) * 2))

    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    environment.pop("DJANGO_SETTINGS_MODULE")
    with log.open("w") as output:
        supervisor = subprocess.Popen(
            [sys.executable, tmp_path / "manage.py", "runworkflows", "--reload"],
            env=environment,
            stderr=output,
            start_new_session=True,
        )
    try:
        handle = dbos.named("edited").start("one")
        wait_at_gate("one")
        edit("def broken(", until=Worker.objects.filter(stopping=True).exists)
        open_gate("one")
        wait_until(lambda: "starts again at the next change" in log.read_text())
        assert "SyntaxError" in log.read_text()

        # In one move, or the next worker could import the file while it is empty.
        draft = tmp_path / "draft"
        draft.write_text(WORKFLOWS.format(edition="second"))
        draft.replace(source)
        assert result(handle) == "second"
        assert len(marks("reached one")) == 1

        handle = dbos.named("edited").start("two")
        wait_at_gate("two")
        supervisor.terminate()
        wait_until(Worker.objects.filter(stopping=True).exists)
        open_gate("two")
        assert supervisor.wait(30) == 0
        assert (handle.status(), len(handle.steps())) == ("ENQUEUED", 1)
        assert not Worker.objects.exists()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(supervisor.pid, signal.SIGKILL)
        supervisor.wait()
        print(log.read_text())


def test_reload_does_not_go_with_burst():
    with pytest.raises(CommandError, match="--burst"):
        call_command("runworkflows", "--reload", "--burst")


@pytest.mark.parametrize(("text", "seconds"), [("0", 0), ("1.5", 1.5), ("30s", 30), ("2min", 120)])
def test_the_grace_is_a_duration(text, seconds):
    parser = Command().create_parser("manage.py", "runworkflows")
    assert parser.parse_args(["--grace", text]).grace == seconds
