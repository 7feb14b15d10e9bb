"""Other connections, and rows made in bulk, for the tests of management and retention."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.db import connection, connections, transaction

import dbos_django as dbos
from dbos_django.db import clock
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.engine import definitions
from dbos_django.models import WorkflowInput, WorkflowStatus
from tests.support.common import PATIENCE, wait_until


@dbos.workflow(name="planted")
def planted():
    return "grown"


def plant(ids, parents=None, status="ENQUEUED", **fields):
    """Workflows as the engine would have left them, without the time that running them takes."""
    ended_at = clock.now(DjangoConnection()) if dbos.Status(status).ended else None
    fields = {"name": "planted", "queue_name": "default", "completed_at": ended_at} | fields
    WorkflowStatus.objects.bulk_create(
        WorkflowStatus(pk=id, status=status, parent_workflow_id=(parents or {}).get(id), **fields)
        for id in ids
    )
    WorkflowInput.objects.bulk_create(
        WorkflowInput(pk=id, inputs='{"positionalArgs": []}') for id in ids
    )


def deploy(name, code, **options):
    """Gives a workflow's name other code."""
    definitions.workflows.pop(name, None)
    return dbos.workflow(code, name=name, **options)


@pytest.fixture
def own_registry():
    before = definitions.workflows.copy()
    yield
    definitions.workflows.clear()
    definitions.workflows.update(before)


def all_ids():
    return sorted(WorkflowStatus.objects.values_list("pk", flat=True))


def statuses():
    return dict(WorkflowStatus.objects.values_list("pk", "status"))


def elsewhere(fn):
    """Runs ``fn`` on a connection of its own. Returns a future."""

    def run():
        try:
            return fn()
        finally:
            connections.close_all()

    thread = ThreadPoolExecutor(1)
    future = thread.submit(run)
    thread.shutdown(wait=False)
    return future


@contextmanager
def held_open(fn):
    """Runs ``fn`` in another connection's transaction, which commits when the block ends."""
    done, release = threading.Event(), threading.Event()

    def hold():
        with transaction.atomic():
            fn()
            done.set()
            release.wait(PATIENCE)

    future = elsewhere(hold)
    wait_until(lambda: done.is_set() or future.done(), "a transaction to do its work")
    try:
        yield
    finally:
        release.set()
        future.result()


def wait_for_lock(count=1):
    """Until this many sessions of the test's database wait for a lock."""

    def waiting():
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT count(*) FROM pg_stat_activity "
                "WHERE datname = current_database() AND wait_event_type = 'Lock'"
            )
            return cursor.fetchone()[0] >= count

    wait_until(waiting, "a session to wait for a lock")
