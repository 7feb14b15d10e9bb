import gc
import os

import psycopg
import pytest
from django.conf import settings

from dbos_django.features.schedules import declaring
from tests.support.common import WorkerProcess
from tests.support.connections import sql
from tests.support.proxy import Proxy

#: The quick set leaves these out: they start other programs, render pages or try many sequences.
SLOW_PATHS = (
    "tests/admin/",
    "tests/contrib/",
    "tests/e2e/",
    "tests/inbox/",
    "tests/interop/",
    "tests/management/",
    "tests/engine/test_async_programs.py",
    "tests/features/test_sequences.py",
    "tests/testing/",
)


def is_quick(test):
    """A test that commits is slow: it starts workers or threads, and then empties every table."""
    database = test.get_closest_marker("django_db")
    commits = "transactional_db" in test.fixturenames or (
        database is not None and database.kwargs.get("transaction")
    )
    return not commits and not test.nodeid.startswith(SLOW_PATHS)


def pytest_sessionstart():
    """No test cuts the power, and flushing to disk is much of the cost of emptying the tables."""
    # The setting is stored, so it is only for a server that nothing but the tests uses.
    if "postgres-tests" in os.environ["POSTGRES_DIR"] and not os.environ.get("DATABASE_URL"):
        with psycopg.connect(settings.DATABASE_URL, autocommit=True) as db:
            db.execute("ALTER SYSTEM SET fsync = off")
            db.execute("SELECT pg_reload_conf()")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import lives until the end, so the garbage collector need not search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before pytest applies -m.
def pytest_collection_modifyitems(items):
    for test in filter(is_quick, items):
        test.add_marker(pytest.mark.quick)


@pytest.fixture(autouse=True)
def _no_declared_schedules(request, monkeypatch):
    """The shop's would fire in any test that runs, or skips time, over half past two."""
    if "shop_schedules" not in request.fixturenames:
        monkeypatch.setattr(declaring, "declared", {})


@pytest.fixture
def start_worker(request, transactional_db, tmp_path):
    """Starts real worker processes. ``prepare`` runs in the process, before the command."""
    started = []

    def start(*args, prepare=None):
        started.append(
            WorkerProcess(tmp_path / f"worker{len(started)}.log", *args, prepare=prepare)
        )
        return started[-1].ready()

    failures = request.session.testsfailed
    yield start
    for process in started:
        if request.session.testsfailed > failures:
            process.log_stacks()
        process.kill()
        print(f"--- worker {process.pid}\n{process.log[-20_000:]}")
    for process in started:
        assert "The engine failed" not in process.log
        assert "failed and will try again" not in process.log


@pytest.fixture
def worker(start_worker):
    return start_worker()


@pytest.fixture
def role(transactional_db):
    """Makes roles that may use every table. Ask for it before ``start_worker``."""
    made = []

    def make(options=""):
        made.append(name := f"role_{os.getpid()}_{len(made)}")
        sql(f"CREATE ROLE {name} LOGIN {options}")
        sql(f"GRANT pg_read_all_data, pg_write_all_data TO {name}")
        return name

    yield make
    for name in made:
        sql(f"DROP ROLE {name}")


@pytest.fixture
def proxy(transactional_db):
    with Proxy() as proxy:
        yield proxy
