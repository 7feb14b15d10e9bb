"""Writing a project's settings, and running its commands and servers."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from django.db import connection, connections
from django.utils import timezone

from dbos_django.models import Worker
from tests.support.common import PATIENCE, wait_until
from tests.support.programs import need

ROOT = Path(__file__).parents[3]
_ALARMS = ("Traceback", "failed and will try again", "has a database error", "Handing")


def database(**changes):
    """The settings of the test's own database."""
    keys = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")
    return {key: connection.settings_dict[key] for key in keys} | changes


@contextmanager
def connected_to(**changes):
    """Points this process's default database somewhere else, and ``database()`` with it."""
    before = connection.settings_dict.copy()
    connections.close_all()
    connection.settings_dict.update(changes)
    try:
        yield
    finally:
        connections.close_all()
        connection.settings_dict.update(before)


def accepts(path):
    """A server's socket is there a moment before it listens."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


class Site(ExitStack):
    """``code`` is a folder whose ``dbos_django`` the processes import in place of today's."""

    def __init__(self, code=ROOT):
        super().__init__()
        self.code = code
        #: The command line that a management command's name is added to.
        self.django = [sys.executable, "-m", "django"]
        # Short enough for a socket's path, and within reach of PgBouncer's account.
        self.directory = Path(tempfile.mkdtemp(prefix="site-", dir="/tmp"))
        self.callback(shutil.rmtree, self.directory)
        self._logs, self._began = [], timezone.now()
        self.configure()

    def configure(self, **settings):
        settings = {
            "SECRET_KEY": "deployments",
            "ALLOWED_HOSTS": ["localhost"],
            "INSTALLED_APPS": ["dbos_django", "tests.app", "tests.e2e.deployments"],
            "ROOT_URLCONF": "tests.e2e.deployments.web",
            "DEFAULT_AUTO_FIELD": "django.db.models.BigAutoField",
            "DATABASES": {"default": database()},
            **settings,
        }
        text = "".join(f"{name} = {value!r}\n" for name, value in settings.items())
        (self.directory / "deployed.py").write_text(text)

    @property
    def _process_options(self):
        path = os.pathsep.join(map(str, [self.directory, self.code, ROOT]))
        env = {**os.environ, "PYTHONPATH": path, "DJANGO_SETTINGS_MODULE": "deployed"}
        return {"env": env, "cwd": self.directory, "stderr": subprocess.STDOUT}

    def manage(self, *args, expect=0):
        command = [*self.django, *args]
        options = {"stdout": subprocess.PIPE, "text": True, "timeout": 90, **self._process_options}
        done = subprocess.run(command, check=False, **options)
        assert done.returncode == expect, done.stdout
        return done.stdout

    def call(self, function):
        """Runs a function of ``visits`` as one of the project's own processes."""
        self.manage("shell", "-c", f"from tests.e2e.deployments import visits; visits.{function}()")

    def spawn(self, *command, **options):
        self._logs.append(log := self.directory / f"{len(self._logs)}.log")
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, **self._process_options, **options)
        self.callback(self._end, process, log)
        return process

    @staticmethod
    def _end(process, log):
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()
            print(f"--- {process.args}\n{log.read_text()[-5000:]}")

    def workers(self, count=1, *args):
        command = [*self.django, "runworkflows", "--grace=1", *args]
        processes = [self.spawn(*command) for _ in range(count)]
        registered = Worker.objects.filter(pid__in=[process.pid for process in processes])
        wait_until(lambda: registered.count() == count, "the workers to start")
        return processes

    def gunicorn(self, *args):
        path = self.directory / "web.sock"
        application = "tests.e2e.deployments.wsgi"
        options = [f"--bind=unix:{path}", "--env=PGAPPNAME=web", *args]
        self.spawn(sys.executable, "-m", "gunicorn", *options, application)
        wait_until(lambda: accepts(path), "gunicorn to start")
        return path

    def pgbouncer(self, *, size, mode="transaction", on_connect="SELECT 1", **changes):
        """Returns the settings of a database alias that goes through it."""
        program = need("pgbouncer")
        target = {key.lower(): value for key, value in database(**changes).items() if value}
        target["dbname"] = target.pop("name")
        del target["engine"]
        sockets = self.directory / "bouncer"
        sockets.mkdir()
        (self.directory / "pgbouncer.ini").write_text(
            "[databases]\n"
            f"pooled = {' '.join(f'{key}={value}' for key, value in target.items())} "
            f"connect_query='{on_connect}'\n"
            f"[pgbouncer]\nunix_socket_dir = {sockets}\nlisten_port = 6432\nauth_type = any\n"
            f"pool_mode = {mode}\ndefault_pool_size = {size}\nmax_client_conn = 200\n"
            # Each transaction then gets another session than the last, as on a busy server.
            "server_round_robin = 1\nlog_connections = 0\nlog_disconnections = 0\n"
            "server_login_retry = 1\n"  # By default it shuns a restarted server for 15 seconds.
        )
        # It refuses to run as root. The embedded Postgres then runs as the same account.
        account = "nobody" if os.geteuid() == 0 else getpass.getuser()
        self.directory.chmod(0o711)
        shutil.chown(sockets, account)
        self.spawn(program, "pgbouncer.ini", user=account)
        wait_until(lambda: accepts(sockets / ".s.PGSQL.6432"), "PgBouncer to start")
        return database(NAME="pooled", HOST=str(sockets), PORT=6432)

    def sessions(self, condition="true"):
        """Older ones are left over from other tests."""
        with connection.cursor() as cursor:
            cursor.execute(
                f"""SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
                AND backend_type = 'client backend' AND pid <> pg_backend_pid()
                AND backend_start > '{self._began}' AND {condition}"""
            )
            return cursor.fetchone()[0]

    def logged(self, *texts):
        """Returns the lines of the servers' logs that have one of these in them."""
        lines = [line for log in self._logs for line in log.read_text().splitlines()]
        return [line for line in lines if any(text in line for text in texts)]

    def alarms(self):
        return self.logged(*_ALARMS)

    def forget_logs(self):
        """For a test whose workflows fail on purpose."""
        self._logs.clear()
