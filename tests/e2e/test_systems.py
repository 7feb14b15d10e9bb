"""Windows and macOS, as far as Linux can stand in for them."""

import ast
import fnmatch
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dbos_django as dbos
from tests.e2e.deployments import workflows
from tests.e2e.deployments.site import ROOT, Site, database
from tests.e2e.systems import lacks
from tests.support.common import result

PACKAGE = Path(dbos.__file__).parent
#: Only a worker calls the functions in these.
WORKERS_OWN = (
    *("worker/", "forks.py", "processes.py", "engine/isolation.py", "observability/endpoint.py"),
)
CONTRIB = ("admin", "auth", "contenttypes", "messages", "sessions")


@pytest.fixture
def site(transactional_db):
    with Site() as site:
        yield site


def pretend(site, platform):
    site.django = [sys.executable, "-X", "warn_default_encoding", "-m", "tests.e2e.systems"]
    site.django.append(platform)


def test_everything_but_the_worker_runs_on_windows(site, settings):
    """The project has SQLite too, which ``serialized_rollback`` must not look in for our tables."""
    pretend(site, "win32")
    site.configure(
        INSTALLED_APPS=[
            *(f"django.contrib.{name}" for name in CONTRIB),
            *("dbos_django", "dbos_django.inbox", "dbos_django.interop", "tests.app"),
        ],
        DATABASES={
            "default": database(),
            "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
        },
        MIDDLEWARE=[name for name in settings.MIDDLEWARE if name.startswith("django.contrib.")],
        TEMPLATES=[settings.TEMPLATES[0] | {"DIRS": []}],
        ROOT_URLCONF="tests.e2e.systems.urls",
        STATIC_URL="/static/",
    )
    output = site.manage("test", "--noinput", "tests.e2e.systems.cases")
    assert "Ran 6 tests" in output
    assert r"\u5c0f\u5305 \U0001f4e6" in output

    refusal = site.manage("runworkflows", expect=1)
    assert refusal.startswith("CommandError: A worker forks its processes")


def test_a_worker_needs_nothing_that_macos_lacks(site):
    """Windows lacks all that macOS does, so the test above covers the rest of the app."""
    pretend(site, "darwin")
    site.workers()
    assert result(workflows.double.start(21)) == 42
    assert not site.alarms()


def test_run_py_says_what_it_needs_on_windows():
    script = (
        "import os, runpy, sys; del os.fork; sys.modules['fcntl'] = None;"
        "runpy.run_path('run.py', run_name='__main__')"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script, "demo"], cwd=ROOT, capture_output=True, check=False
    )
    assert (ran.returncode, ran.stderr.count(b"\n")) == (1, 1)
    assert b"use WSL" in ran.stderr


def unportable(source):
    """Yields what Windows lacks, also on the paths that no test takes."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ast.Name(module), name):
                used = [(module, name)]
            case ast.ImportFrom(module, names, 0):
                used = [(module, alias.name) for alias in names]
            case ast.Import(names):
                used = [(alias.name, "") for alias in names]
            case ast.Constant(str(text)):
                used = []
                yield from re.findall(r"%-[dHIjmMS]\b|^/(?:proc|sys|tmp|dev)/", text)
            case _:
                continue
        for module, name in used:
            patterns = lacks.WINDOWS.get(module, "").split()
            if module in lacks.WINDOWS_MODULES or any(fnmatch.fnmatch(name, p) for p in patterns):
                yield f"{module}.{name}"


def test_only_the_workers_code_names_what_windows_lacks():
    found = {
        path.relative_to(PACKAGE).as_posix(): list(unportable(path.read_text()))
        for path in PACKAGE.rglob("*.py")
    }
    assert {"os.fork", "signal.SIGKILL"} <= set(found["processes.py"])
    assert not {
        path: uses for path, uses in found.items() if uses and not path.startswith(WORKERS_OWN)
    }
