"""The suite's Postgres, its standby, and PgBouncer."""

import getpass
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import psycopg

from project.postgres import PORT, Cluster
from tests.support.programs import find

OPTIONS = {
    "max_connections": 150,
    # Frequent checkpoints keep each recovery short.
    "max_wal_size": "96MB",
    # A new standby needs what was written between its copy and its start.
    "wal_keep_size": "128MB",
    # The mix deadlocks on purpose.
    "deadlock_timeout": "50ms",
}


class Servers:
    """A primary, and at times a standby. Clients connect to ``host``, which a failover moves."""

    def __init__(self, directory):
        self.directory, self.host = directory, directory / "primary"
        self._count = 0
        self.primary, self.standby = self._new_cluster(), None
        self.host.symlink_to(self.primary.socket_dir)

    def _new_cluster(self):
        self._count += 1
        return Cluster(self.directory / f"postgres{self._count}", OPTIONS)

    def add_standby(self):
        self.standby = self._new_cluster()
        self.standby.follow(self.primary)

    def hold_standby_back(self):
        """The standby gets all that has been committed so far, and then stops receiving."""
        with (
            psycopg.connect(self.primary.url, autocommit=True) as primary,
            psycopg.connect(self.standby.url, autocommit=True) as standby,
        ):
            position = primary.execute("SELECT pg_current_wal_flush_lsn()").fetchone()
            _wait_for(standby, "SELECT pg_last_wal_receive_lsn() >= %s::pg_lsn", position)
            standby.execute("ALTER SYSTEM SET primary_conninfo = ''")
            standby.execute("SELECT pg_reload_conf()")
            _wait_for(standby, "SELECT NOT EXISTS (SELECT FROM pg_stat_wal_receiver)")

    def switch_to_standby(self):
        """Crashes the primary for good. The standby is read-only until it is promoted."""
        old, self.primary, self.standby = self.primary, self.standby, None
        old.stop("immediate")
        self.host.unlink()
        self.host.symlink_to(self.primary.socket_dir)
        shutil.rmtree(old.data)

    def stop(self):
        for cluster in filter(None, [self.standby, self.primary]):
            cluster.stop()


def _wait_for(connection, question, parameters=None):
    deadline = time.monotonic() + 60
    while not connection.execute(question, parameters).fetchone()[0]:
        assert time.monotonic() < deadline, f"The standby never said yes to: {question}"
        time.sleep(0.01)


@contextmanager
def pgbouncer(servers):
    """Runs PgBouncer in transaction mode, and gives the host by which to go through it."""
    sockets, config = servers.directory / "pgbouncer", servers.directory / "pgbouncer.ini"
    config.write_text(
        f"[databases]\npostgres = host={servers.host} port={PORT} user=postgres\n"
        f"[pgbouncer]\nunix_socket_dir = {sockets}\nlisten_port = {PORT}\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 20\nserver_round_robin = 1\n"
        # By default it refuses clients for 15 s after a failed login, which is most of a short run.
        "server_login_retry = 1\nlog_connections = 0\nlog_disconnections = 0\n"
    )
    # It refuses to run as root. The embedded Postgres then runs as the same account.
    account = "nobody" if os.geteuid() == 0 else getpass.getuser()
    sockets.mkdir()
    shutil.chown(sockets, account)
    servers.directory.chmod(0o711)
    with (servers.directory / "pgbouncer.log").open("w") as log:
        process = subprocess.Popen(
            [find("pgbouncer"), config], user=account, stdout=log, stderr=log
        )
    try:
        yield str(sockets)
    finally:
        process.kill()
        process.wait()
