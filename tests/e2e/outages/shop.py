"""The test's side: a server to break, workers on it, and what the workflows did meanwhile."""

import json
import os
import time
from collections import Counter

import psycopg
import pytest

import dbos_django as dbos
from dbos_django.models import StepAttempt, WorkflowStatus
from project.postgres import Cluster
from tests.e2e.deployments.site import Site, connected_to, database
from tests.support.common import marks, wait_until

APPS = ["dbos_django", "tests.app", "tests.e2e.outages"]


def in_each_kind_of_step(*functions):
    kinds = ("step", "retried step", "transaction", "retried transaction")
    return [f"{kind} {function}" for function in functions for kind in kinds]


WRITES = [
    *in_each_kind_of_step("write", "write_in_atomic", "write_and_wrap_errors", "publish"),
    *("set_event", "write_stream", "send", "start a child", "sleep"),
]


def new_cluster(directory):
    """Of the version of Postgres that the other tests use."""
    options = {"max_connections": 200, "fsync": "off"}
    return Cluster(directory, options, os.environ.get("POSTGRES_BIN", ""))


def sql(cluster, *statements):
    """As the superuser, whom a read-only default does not bind. Returns the last one's rows."""
    options = "-c default_transaction_read_only=off"
    with psycopg.connect(cluster.url, autocommit=True, options=options) as admin:
        for statement in statements:
            cursor = admin.execute(statement)
        return cursor.fetchall() if cursor.description else None


def drop_sessions(cluster):
    sql(cluster, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'")


def address(cluster, **changes):
    return {"HOST": str(cluster.socket_dir), "PORT": 5432, "PASSWORD": "", "OPTIONS": {}} | changes


class Shop(Site):
    """Its workers connect as the role ``app``, to a host name that can be moved."""

    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.handles = cluster, []
        self.host = self.directory / "db"
        self.point_at(cluster)
        self.alias = {"HOST": str(self.host), "USER": "app"}
        self.use(default=database(**self.alias))

    def use(self, **databases):
        self.configure(INSTALLED_APPS=APPS, DATABASES=databases)

    def point_at(self, cluster):
        """What a change of DNS does: new connections go there, and open ones stay."""
        (draft := self.directory / "db.new").symlink_to(cluster.socket_dir)
        draft.replace(self.host)

    def start(self, actions, workflow="saga"):
        """Each id is the action and a number, so that a failure reads well."""
        for action in actions:
            starter = dbos.named(workflow).using(id=f"{action} {len(self.handles)}")
            self.handles.append(starter.start(action))

    def begin(self, actions):
        """Starts a worker, and a saga for each action, which gets as far as the gate."""
        self.workers()
        self.start(actions)
        self.wait_for_all("reached outage")

    def journal(self):
        """Each entry is a workflow's id, an event and the step's attempt."""
        path = self.directory / "journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def wait_for_all(self, event):
        def missing():
            return {h.id for h in self.handles} - {i for i, e, _ in self.journal() if e == event}

        wait_until(lambda: not missing(), f"every workflow to have {event}")

    def open(self, gate):
        (self.directory / gate).touch()

    def run_into_the_outage(self, seconds=1):
        """Lets the workflows meet the trouble, which then lasts this long."""
        self.open("outage")
        self.wait_for_all("passed outage")
        time.sleep(seconds)

    def outcomes(self):
        def ended():
            return not WorkflowStatus.objects.live().exists()

        try:
            wait_until(ended, "the workflows to end", 60)
        except AssertionError as error:
            error.add_note("\n".join(f"{h.id}: {h.why()}" for h in self.handles))
            raise
        return {handle.id: handle.status() for handle in self.handles}

    def assert_unharmed(self):
        failed = [id for id, status in self.outcomes().items() if status != "SUCCESS"]
        assert not failed, "\n".join(f"{id}: {dbos.handle(id).why()}" for id in failed)
        assert {handle.result() for handle in self.handles} == {"shipped"}
        once = Counter(handle.id for handle in self.handles)
        assert Counter(marks("debit")) == once
        assert Counter(marks("credit")) == once
        writes = Counter(marks("write"))
        assert all(writes[id] == 1 for id in writes if "transaction" in id)
        assert marks("refund") == []
        assert not WorkflowStatus.objects.filter(name="dbos.undo").exists()
        assert [entry for entry in self.journal() if entry[2] > 1] == []
        assert not StepAttempt.objects.exclude(error=None).exists()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, django_db_blocker):
    """Has a migrated database, ``empty``, for each test to copy."""
    cluster = new_cluster(tmp_path_factory.mktemp("outages"))
    cluster.start()
    try:
        sql(cluster, "CREATE ROLE app LOGIN", "CREATE DATABASE empty OWNER app")
        with django_db_blocker.unblock(), Site() as site:
            empty = database(**address(cluster, NAME="empty", USER="app"))
            site.configure(INSTALLED_APPS=APPS, DATABASES={"default": empty})
            site.manage("migrate", "--run-syncdb")
        yield cluster
    finally:
        cluster.stop("immediate")


@pytest.fixture
def shop(cluster, django_db_blocker):
    cluster.start()
    sql(
        cluster,
        "ALTER SYSTEM RESET ALL",
        "SELECT pg_reload_conf()",
        "ALTER ROLE app RESET ALL",
        "ALTER ROLE app CONNECTION LIMIT -1",
        "DROP DATABASE IF EXISTS shop (FORCE)",
        "CREATE DATABASE shop TEMPLATE empty OWNER app",
    )
    cluster.log.write_text("")
    with (
        django_db_blocker.unblock(),
        connected_to(**address(cluster, NAME="shop", USER="postgres")),
        Shop(cluster) as shop,
    ):
        yield shop
