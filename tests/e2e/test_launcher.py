"""The embedded Postgres and run.py's set-up, with real servers and real processes."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from project import postgres
from project.postgres import Cluster, ClusterError

ROOT = Path(__file__).resolve().parents[2]

USER = """
import os, sys
from project.postgres import Cluster
Cluster(sys.argv[1]).join()
if "fork" in sys.argv:
    if os.fork() == 0:
        sys.exit()
    os.wait()
print("joined", flush=True)
sys.stdin.read()
"""


def query(cluster, sql):
    with psycopg.connect(cluster.url) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A closed folder whose name needs quoting, too long to hold a socket."""
    path = tmp_path_factory.mktemp("launcher") / f"""a b's "$HOME" {"x" * 100}"""
    path.mkdir(mode=0o700)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def cluster(home):
    cluster = Cluster(home / "postgres")
    yield cluster
    cluster.stop("immediate")


@pytest.fixture
def users(cluster):
    """Starts processes together, each of which uses the cluster until its stdin closes."""
    started = []

    def start(count, *flags):
        command = [sys.executable, "-c", USER, cluster.directory, *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        new = [subprocess.Popen(command, cwd=ROOT, **pipes) for _ in range(count)]
        started.extend(new)
        assert [user.stdout.readline() for user in new] == [b"joined\n"] * count
        return new

    yield start
    for user in started:
        with user:
            user.kill()


def leave(user):
    user.stdin.close()
    assert user.wait(timeout=60) == 0


def test_racing_users_share_one_server_and_the_last_one_out_stops_it(cluster, users):
    *others, last = users(3)
    started = query(cluster, "SELECT pg_postmaster_start_time()")
    for user in others:
        leave(user)
    assert query(cluster, "SELECT pg_postmaster_start_time()") == started
    leave(last)
    assert not cluster.running
    assert not cluster.socket_dir.parent.exists()


def test_a_killed_user_is_not_counted(cluster, users):
    [killed] = users(1)
    killed.kill()
    killed.wait()
    [user] = users(1)
    assert query(cluster, "SELECT 1") == 1
    leave(user)
    assert not cluster.running


def test_the_exit_of_a_forked_child_leaves_its_parents_server_running(cluster, users):
    [user] = users(1, "fork")
    assert cluster.running
    leave(user)
    assert not cluster.running


def test_the_server_is_durable_private_and_unprivileged(cluster, home):
    cluster.start()
    assert query(cluster, "SHOW fsync") == "on"
    assert query(cluster, "SHOW max_connections") == "100"
    assert query(cluster, "SHOW server_encoding") == "UTF8"
    assert query(cluster, "SHOW listen_addresses") == ""
    assert (cluster.data / "postmaster.pid").stat().st_uid != 0
    for folder in (home, cluster.data, cluster.socket_dir):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("ending", ["fast", "immediate", "kill"])
def test_data_survives(cluster, ending):
    cluster.start()
    query(cluster, f"CREATE TABLE after_{ending} AS SELECT 42")
    started = query(cluster, "SELECT pg_postmaster_start_time()")
    if ending == "kill":
        os.kill(int((cluster.data / "postmaster.pid").read_text().split()[0]), signal.SIGKILL)
    else:
        cluster.stop(ending)
    cluster.start()
    assert query(cluster, "SELECT pg_postmaster_start_time()") > started
    assert query(cluster, f"TABLE after_{ending}") == 42


def test_options_reach_the_server(cluster):
    cluster.options = {"max_connections": 123, "cluster_name": "it's a $name"}
    cluster.start()
    assert query(cluster, "SHOW max_connections") == "123"
    assert query(cluster, "SHOW cluster_name") == "it's a $name"


def test_a_failed_start_quotes_the_log(cluster, monkeypatch):
    monkeypatch.setattr(postgres, "START_ATTEMPTS", 1)
    cluster.options = {"max_conections": 5}
    with pytest.raises(ClusterError, match='unrecognized configuration parameter "max_conections"'):
        cluster.start()


def test_a_link_in_place_of_the_socket_folder_is_refused(tmp_path):
    cluster = Cluster(tmp_path / "postgres")
    cluster.socket_dir.parent.symlink_to(tmp_path)
    try:
        with pytest.raises(ClusterError, match="not a folder of yours"):
            cluster.start()
    finally:
        cluster.socket_dir.parent.unlink()


@pytest.mark.parametrize(
    ("module", "url"),
    [("project.settings", "postgresql:///elsewhere"), ("project.mypy_settings", None)],
)
def test_settings_that_need_no_embedded_server_leave_it_alone(tmp_path, module, url):
    env = {"POSTGRES_DIR": str(tmp_path / "postgres")} | ({"DATABASE_URL": url} if url else {})
    subprocess.run([sys.executable, "-c", f"import {module}"], cwd=ROOT, env=env, check=True)
    assert not (tmp_path / "postgres").exists()


def test_run_py_rebuilds_its_environment_only_when_the_requirements_change(tmp_path):
    checkout = tmp_path / "a checkout"
    checkout.mkdir()
    shutil.copy(ROOT / "run.py", checkout)
    (checkout / "manage.py").write_text("import sys; print(sys.prefix, *sys.argv[1:])")

    def demo(requirements):
        (checkout / "requirements.txt").write_text(requirements)
        command = [sys.executable, checkout / "run.py", "demo", "--port", "8123"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    ran = f"{checkout / '.venv'} demo --port=8123\n"
    assert demo("# Nothing.").stdout == f"Installing requirements.txt into .venv ...\n{ran}"
    assert demo("# Nothing.").stdout == ran
    broken = demo("not a requirement")
    assert broken.returncode == 1
    assert "pip could not install" in broken.stderr
    assert not (checkout / ".venv" / "built-from").exists()
