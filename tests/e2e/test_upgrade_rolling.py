"""A rolling deploy from each release to today's code, under load from start to end."""

import sys

import pytest
from django.db import connection, connections

import dbos_django as dbos
from dbos_django.models import WorkflowStatus
from tests.app.models import Effect
from tests.e2e.upgrade.releases import project_on, release, script, upgrade  # noqa: F401
from tests.support.common import marks, wait_until

MANAGE = (sys.executable, "-m", "django")


def wait_for_progress(worker, what):
    finished = Effect.objects.filter(value__0="after", pid=worker.pid)
    goal = finished.count() + 15
    wait_until(lambda: finished.count() >= goal, f"a worker to finish workflows {what}", 60)


def has_taken_over(successor, predecessor):
    begun = Effect.objects.filter(value__0="before", pid=predecessor.pid).values("key")
    return Effect.objects.filter(value__0="after", pid=successor.pid, key__in=begun).exists()


def test_a_rolling_deploy_under_load(transactional_db, release):
    with project_on(release) as site:
        [old] = site.workers()
        web = site.spawn(*MANAGE, *script(site, "load", "run()"))
        wait_for_progress(old, "before the migration")

        upgrade(site)
        migrate_behind_a_long_transaction(site, old)
        wait_for_progress(old, "after the migration")

        [new] = site.workers()
        wait_until(lambda: has_taken_over(new, old), "a workflow to move to the new worker", 60)
        wait_until(lambda: has_taken_over(old, new), "a workflow to move to the old worker", 60)
        old.terminate()
        assert old.wait() == 0
        wait_for_progress(new, "alone")

        (site.directory / "stop").touch()
        assert web.wait(60) == 0
        live = WorkflowStatus.objects.live().exclude(name="tick")
        wait_until(lambda: not live.exists(), "the workflows to end")
        for number in marks("started"):
            check(number)
        assert not WorkflowStatus.objects.filter(name="tick").exclude(error_type=None).exists()
        # A fifth of the workflows fail on purpose, and log a traceback.
        assert [line for line in site.alarms() if "Traceback" not in line] == []


def migrate_behind_a_long_transaction(site, worker):
    """A migration that queued for its lock would make every other query queue behind it."""
    report = connections.create_connection("default")
    try:
        with report.cursor() as cursor:
            cursor.execute("BEGIN")
            cursor.execute("SELECT count(*) FROM dbos_workflow_status, dbos_workflow_input")
            cursor.execute("SELECT count(*) FROM dbos_operation_outputs")
        migration = site.spawn(*MANAGE, "migrate")
        wait_until(is_waiting_for_a_table, "the migration to ask for its lock", 60)
        wait_for_progress(worker, "while the migration waits")
        assert migration.poll() is None
    finally:
        report.close()
    assert migration.wait(60) == 0


def is_waiting_for_a_table():
    with connection.cursor() as cursor:
        cursor.execute(
            """SELECT FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND NOT granted
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
        )
        return cursor.rowcount


def check(number):
    handle = dbos.handle(f"traffic {number}")
    [child] = dbos.list_workflows(parent=handle.id, name="echo")
    effects = [label for id in (handle.id, child.id, f"{handle.id}-undo") for label, _ in marks(id)]
    if number % 5:
        assert handle.result() == (number, True, [])
        assert effects == ["before", "produce", "after", "echo"]
    else:
        with pytest.raises(ValueError, match="declined"):
            handle.result()
        assert effects == ["before", "produce", "after", "echo", "refund"]
