"""The engine in the set-ups that real projects have, each with the real thing."""

import http.client
import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django.models import Worker, WorkflowStatus
from tests.e2e.deployments import workflows
from tests.e2e.deployments.site import Site, database
from tests.support.common import (
    PATIENCE,
    is_alive,
    marks,
    open_gate,
    result,
    wait_at_gate,
    wait_until,
)

SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": "other.sqlite3"}
#: The same database, in which no table can be found.
EMPTY = {"options": "-c search_path=nowhere"}
LISTENING = "query LIKE 'LISTEN%'"


@pytest.fixture
def site(transactional_db):
    with Site() as site:
        yield site
        assert not site.alarms()


def request(socket_path, path):
    """Returns the response as soon as its headers have come."""
    web = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as web.sock:
        web.sock.connect(str(socket_path))
        web.sock.settimeout(PATIENCE)
        web.request("GET", path)
        return web.getresponse()


def get(socket_path, path):
    with request(socket_path, path) as response:
        return json.load(response)


@pytest.mark.parametrize("listen_database", [None, "direct"])
def test_transaction_mode_pgbouncer(site, listen_database):
    site.configure(
        DATABASES={"default": site.pgbouncer(size=5), "direct": database()},
        DBOS={"LISTEN_DATABASE": listen_database, "LEASE_SECONDS": 2},
    )
    workers = {worker.pid: worker for worker in site.workers(2)}
    site.call("tour")
    # The tour's own sessions outlast its process by a moment.
    wait_until(lambda: site.sessions(LISTENING) == (2 if listen_database else 0))
    assert not Worker.objects.exclude(session_lock=None)

    handle = workflows.held.start("crash")
    doomed = workers.pop(wait_at_gate("crash"))
    executors = psutil.Process(doomed.pid).children()
    doomed.kill()
    wait_until(lambda: not any(map(is_alive, executors)), "its executors to die")
    open_gate("crash")
    assert [result(handle)] == list(workers)
    assert len(marks("crash")) == 1
    site.call("sessions_are_clean")


def test_listening_through_session_mode_pgbouncer(site):
    site.configure(
        DATABASES={"default": database(), "listen": site.pgbouncer(size=5, mode="session")},
        DBOS={"LISTEN_DATABASE": "listen"},
    )
    site.workers()
    wait_until(lambda: site.sessions("query = 'LISTEN dbos'") == 1, "the worker to listen")
    assert not site.logged("LISTEN_DATABASE")


def test_a_listen_database_that_cannot_work_is_reported_once(site):
    aliases = {
        "transaction_mode": (site.pgbouncer(size=2), "a pooler in session mode"),
        "another": (database(NAME="postgres"), "must lead to the same database as 'default'"),
        "missing": (database(NAME="nowhere"), 'database "nowhere" does not exist'),
    }
    for name, (alias, _) in aliases.items():
        site.configure(
            DATABASES={"default": database(), name: alias}, DBOS={"LISTEN_DATABASE": name}
        )
        site.workers()
    wait_until(lambda: len(site.logged("LISTEN_DATABASE")) >= 3, "the warnings")
    assert not site.sessions("query = 'LISTEN dbos'")
    assert result(workflows.double.start(2)) == 4
    for name, (_, cause) in aliases.items():
        (warning,) = site.logged(f"cannot listen on LISTEN_DATABASE ({name!r}), so it polls")
        assert cause in warning


def test_gunicorn_with_preload(site):
    site.workers()
    web = site.gunicorn("--preload", "--workers=2")
    answers = []

    def both_have_answered():
        with ThreadPoolExecutor(4) as pool:
            batch = list(pool.map(lambda n: get(web, f"/double/{n}"), range(8)))
        assert [answer["result"] for answer in batch] == list(range(0, 16, 2))
        answers.extend(batch)
        # The worker's listener, and one for each fork, which inherited none of its parent's.
        listeners = site.sessions(LISTENING)
        return len({answer["pid"] for answer in answers}) == 2 and listeners >= 3

    wait_until(both_have_answered)
    assert len({answer["id"] for answer in answers}) == len(answers)


@pytest.mark.parametrize("preloads", [False, True])
def test_gunicorn_with_gevent(site, preloads):
    """One process with one thread serves every request, while most of them are waiting."""
    site.workers()
    if preloads:
        settings = "import gevent.monkey\ngevent.monkey.patch_all()\npreload_app = True"
        (site.directory / "gunicorn.conf.py").write_text(settings)
    web = site.gunicorn("--worker-class=gevent", "--workers=1")
    ids = [f"counter{n}" for n in range(20)]
    with ThreadPoolExecutor(2 * len(ids)) as pool:

        def get_each(path):
            return pool.map(lambda id: get(web, f"/{id}/{path}"), ids)

        assert len(list(get_each("open"))) == len(ids)
        assert sorted(found.id for found in dbos.list_workflows(name=workflows.counter.name)) == (
            sorted(ids)
        )
        streams = [request(web, f"/{id}/totals") for id in ids * 3]
        # Open streams hold no connection, apart from the one that reads for them all.
        wait_until(lambda: site.sessions("application_name = 'web'") == 1)
        results = get_each("total")
        for n, total in [(3, 3), (4, 7), (0, 7)]:
            assert list(get_each(f"add/{n}")) == [{"total": total}] * len(ids)
        assert list(results) == [{"total": 7}] * len(ids)
    for stream in streams:
        with stream:
            assert re.findall("data: (.*)", stream.read().decode()) == ["3", "7", "7", "done"]


def test_a_listener_that_survives_a_fork_under_gevent_does_nothing(site):
    program = site.spawn(sys.executable, "-m", "tests.e2e.deployments.gevent_fork")
    assert program.wait(PATIENCE) == 0
    assert not site.alarms()


def test_djangos_pool_bounds_an_executors_connections(site):
    site.configure(DATABASES={"default": database(OPTIONS={"pool": {"max_size": 4}})})
    site.workers(1, "--processes=1")  # On a busy machine, the worker would add an executor.
    site.call("tour")
    handles = [*workflows.heavy.start_many([()] * 40), *workflows.heavy_async.start_many([()] * 20)]
    dbos.gather(handles, timeout=60)
    assert site.sessions("application_name !~ '^dbos [a-z ]+$'") <= 4


@pytest.mark.parametrize("prepare_threshold", [None, 0])
def test_server_side_binding(site, prepare_threshold):
    options = {"server_side_binding": True, "prepare_threshold": prepare_threshold}
    site.configure(DATABASES={"default": database(OPTIONS=options)})
    site.workers()
    site.call("tour")


def test_a_router_never_sends_the_engine_to_a_replica(site):
    """This replica lags so far that it has no tables, so any read of it fails."""
    site.configure(
        DATABASES={"default": database(), "replica": database(OPTIONS=EMPTY)},
        DATABASE_ROUTERS=["tests.e2e.deployments.web.ReplicaRouter"],
    )
    site.workers()
    site.call("tour")


def test_the_engine_on_a_second_alias(site):
    site.configure(DATABASES={"default": SQLITE, "flows": database()}, DBOS={"DATABASE": "flows"})
    assert "are not atomic with the data in 'default'" in site.manage("check")
    site.manage("migrate")
    site.workers()
    site.call("tour")


def test_another_kind_of_database_beside_the_engines(site):
    site.configure(DATABASES={"default": database(), "other": SQLITE})
    site.manage("migrate", "--database=other")
    assert "no issues" in site.manage("check", "--database=default", "--database=other")
    site.call("dump_the_other_database")
    site.workers()

    def run(statement, *, transactional):
        return result(workflows.on_other_alias.start(statement, transactional))

    run("CREATE TABLE notes (text)", transactional=False)
    for write in [
        "INSERT INTO notes VALUES ('a')",
        "/* SELECT */ delete from notes",
        "WITH a AS (SELECT 'a') INSERT INTO notes SELECT * FROM a",
        "DROP TABLE notes",
    ]:
        with pytest.raises(dbos.UsageError, match="writes to the database 'other'"):
            run(write, transactional=True)
    assert marks("stray") == []
    assert run("SELECT * FROM notes", transactional=False) == []
    run("SELECT * FROM notes", transactional=True)
    assert len(marks("stray")) == 1
    site.forget_logs()


def test_debug_on_and_time_zones_off(site):
    site.configure(DEBUG=True, USE_TZ=False, TIME_ZONE="Asia/Kathmandu")
    site.workers()
    assert result(workflows.logged.start()) == [(0, 1)] * 3
    site.call("naive_times")
    site.call("tour")


@pytest.mark.parametrize("set_by", ["django", "server", "pgbouncer"])
def test_connections_that_default_to_repeatable_read(site, set_by):
    default = 'SET default_transaction_isolation = "repeatable read"'
    match set_by:
        case "django":
            alias = database(OPTIONS={"isolation_level": 3})
        case "server":
            flag = r"-c default_transaction_isolation=repeatable\ read"
            alias = database(OPTIONS={"options": flag})
        case "pgbouncer":
            alias = site.pgbouncer(size=10, on_connect=default)
    site.configure(DATABASES={"default": alias})
    site.workers(2)
    site.call("tour")
    site.call("walk_a_tree_in_a_snapshot")


def test_a_database_that_is_not_postgres_is_refused_everywhere(site):
    site.configure(DATABASES={"default": SQLITE})
    for command in (["check"], ["migrate"], ["runworkflows"], ["runworkflows", "--skip-checks"]):
        output = site.manage(*command, expect=1)
        assert "Workflows need PostgreSQL" in output
        assert "Traceback" not in output
    site.call("start_without_postgres")


@pytest.mark.parametrize(
    ("alias", "advice"),
    [("default", "`manage.py migrate`"), ("flows", "`manage.py migrate --database=flows`")],
)
def test_missing_tables_name_the_command_that_makes_them(site, alias, advice):
    site.configure(
        DATABASES={"default": database(), alias: database(OPTIONS=EMPTY)}, DBOS={"DATABASE": alias}
    )
    output = site.manage("runworkflows", expect=1)
    assert advice in output
    assert "Traceback" not in output
    site.call("start_without_tables")


def test_a_worker_that_cannot_reach_its_database_says_so(site):
    site.configure(DATABASES={"default": database(HOST=str(site.directory))})
    output = site.manage("runworkflows", expect=1)
    assert "The database cannot be used" in output
    assert "Traceback" not in output


def test_two_busy_default_workers_and_a_web_server_fit_in_100_connections(site, request):
    with connection.cursor() as cursor:  # The budget keeps to this as it does to the server's.
        name = connection.settings_dict["NAME"]
        cursor.execute(f'ALTER DATABASE "{name}" CONNECTION LIMIT 97')
        request.addfinalizer(
            lambda: connection.cursor().execute(f'ALTER DATABASE "{name}" CONNECTION LIMIT -1')
        )
    dbos.schedules.create("busy", workflows.clock, "* * * * * *")
    site.workers(2)
    web = site.gunicorn("--workers=2", "--threads=2")
    filling = workflows.held.start_many([("full",)] * 64)
    wait_at_gate("full", 64)
    peak = site.sessions()
    open_gate("full")
    dbos.gather(filling, timeout=60)
    handles = [
        *workflows.heavy.start_many([()] * 200),
        *workflows.heavy_async.using(priority=-1).start_many([()] * 20),
        *workflows.heavy_async.using(priority=1).start_many([()] * 100),
    ]
    with ThreadPoolExecutor(5) as pool:
        pages = [pool.submit(get, web, f"/double/{n}") for n in range(8)]

        def sample():
            nonlocal peak
            peak = max(peak, site.sessions())
            return not WorkflowStatus.objects.live().filter(schedule_name=None).exists()

        wait_until(sample, seconds=90)
    assert [page.result()["result"] for page in pages] == list(range(0, 16, 2))
    assert dbos.gather(handles) == [None] * len(handles)
    print(f"At most {peak} connections")
    # Postgres keeps three of its hundred for superusers.
    assert peak <= 97
