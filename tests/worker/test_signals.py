"""Stop signals, the debugger and exit handlers, in a worker that is started through manage.py."""

import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django.models import Worker
from tests.support.common import result, row, wait_until
from tests.support.hanging import held, is_dead, open_file_gate, traces, wait_for_traces

MANAGE = """
import atexit, sys
import django, django.conf, django.core.management
django.conf.settings.configure(
    DATABASES={{"default": {database!r}}}, INSTALLED_APPS=["dbos_django", "tests.app"]
)
django.setup()
import dbos_django as dbos
from tests.support.hanging import trace

atexit.register(trace, {exits!r})

def stops(secret):
    breakpoint()
    return secret

@dbos.workflow(name="debugged")
def debugged(isolate):
    return dbos.step(isolate=isolate)(stops)(21)

django.core.management.execute_from_command_line(sys.argv)
"""


@pytest.fixture
def manage(transactional_db, tmp_path):
    keys = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")
    database = {key: connection.settings_dict[key] for key in keys}
    (tmp_path / "manage.py").write_text(MANAGE.format(database=database, exits=f"{tmp_path}/exits"))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "TERM": "dumb"}
    environment.pop("DJANGO_SETTINGS_MODULE")
    started = []

    def start(**options):
        command = [sys.executable, tmp_path / "manage.py", "runworkflows"]
        started.append(
            subprocess.Popen(command, env=environment, start_new_session=True, **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_a_stop_lets_the_step_finish_and_runs_exit_handlers(manage, tmp_path, send, number):
    worker, handle = manage(), held.start(f"{tmp_path}/gate")
    [executor] = wait_for_traces(tmp_path / "gate")
    send(worker.pid, number)
    wait_until(Worker.objects.filter(stopping=True).exists)
    open_file_gate(tmp_path / "gate")
    assert (worker.wait(30), result(handle)) == (0, "done")
    assert {executor, worker.pid} <= set(traces(tmp_path / "exits"))
    assert not Worker.objects.exists()


def test_a_second_signal_releases_running_steps_at_once(start_worker, tmp_path):
    worker, handle = start_worker("--grace", "1h"), held.start(f"{tmp_path}/gate")
    [executor] = wait_for_traces(tmp_path / "gate")
    wait_until(lambda: worker.signal(signal.SIGTERM) or worker.poll() is not None)
    assert (worker.poll(), is_dead(executor)) == (0, True)
    assert (row(handle).status, row(handle).recovery_attempts or 0) == ("ENQUEUED", 0)


def test_an_executor_that_alone_is_signalled_is_replaced_at_once(start_worker, tmp_path):
    start_worker("--processes", "1")
    handle, probe = held.start(f"{tmp_path}/gate"), f"{tmp_path}/probe"
    [executor] = wait_for_traces(tmp_path / "gate")
    os.kill(executor, signal.SIGTERM)
    open_file_gate(probe)
    wait_until(lambda: result(held.start(probe)) and traces(probe)[-1] != executor)
    open_file_gate(tmp_path / "gate")
    assert (result(handle), traces(tmp_path / "gate")) == ("done", [executor])


def test_a_breakpoint_in_a_step_reads_from_the_terminal(manage):
    ours, theirs = pty.openpty()
    manage(stdin=theirs, stdout=theirs, stderr=theirs)
    shown = bytearray()

    def shows(text):
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 4096))
        return text in shown

    try:
        for isolate in (False, True):
            shown.clear()
            handle = dbos.named("debugged").start(isolate)
            wait_until(lambda: shows(b"(Pdb)"))
            os.write(ours, b"p f'<{secret * 2}>'\n")
            wait_until(lambda: shows(b"<42>"))
            os.write(ours, b"continue\n")
            assert result(handle) == 21
    finally:
        os.close(ours)
        os.close(theirs)
