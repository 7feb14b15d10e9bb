"""What a deployed project's own processes do. Each function runs in one, and asserts there."""

import json
from contextlib import suppress
from datetime import datetime, timedelta
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connections, transaction
from django.utils import timezone

import dbos_django as dbos
from dbos_django.conf import config
from dbos_django.models import WorkflowStatus
from tests.app.models import Account
from tests.support.common import result, wait_for_status, wait_until

from . import workflows
from .workflows import effects

TOPIC, LETTER = "100% $1 '%s'", "%(id)s; -- \\"


def tour():
    """Every kind of call, from a view's side and from a workflow's, with some contention."""
    alias = config().database
    till = Account.objects.using(alias).create(name="till")
    with suppress(KeyError), transaction.atomic(alias):
        workflows.everything.using(id="rolled back").start("never")
        raise KeyError
    with transaction.atomic(alias):
        start = workflows.everything.using(subject=till, attributes={"%s": "$1"}, timeout=60)
        handles = start.start_many([(f"tour {n}",) for n in range(6)])
        doomed = workflows.everything.using(id="doomed").start("doomed")

    for handle in handles:
        assert isinstance(dbos.get_event(handle.id, "began", timeout=30), datetime)
        assert dbos.send(handle.id, LETTER, TOPIC, idempotency_key="once")
    expected = ([("read committed", 1)] * 6, 6)
    assert dbos.gather(handles, timeout=30) == [expected] * 6
    first = handles[0]
    assert list(dbos.read_stream(first.id, "letters")) == [LETTER]
    assert result(dbos.fork(first.id, dbos.LAST_STEP)) == expected
    assert result(dbos.rewind(first.id, dbos.LAST_STEP)) == expected
    assert first.steps()[0].function_name == "DBOS.compensate"

    wait_for_status(doomed, "SUSPENDED")
    assert TOPIC in doomed.why()
    assert dbos.cancel(doomed.id, children=True) == ["doomed"]
    wait_until(effects().filter(key="doomed undone").exists, "the compensation")

    assert Account.objects.using(alias).get().balance == 6 * 6 + 1
    assert WorkflowStatus.objects.about(till).count() == 6 * 7 + 1
    assert WorkflowStatus.objects.get(pk=first.id).steps.count() == len(first.steps())
    assert not dbos.list_workflows(ids=["rolled back"])
    assert not dbos.queues.resume("deployed").paused
    dbos.schedules.create("tour", workflows.clock, "0 0 1 1 *")
    assert dbos.schedules.trigger("tour").result(30)
    assert dbos.delete_many(WorkflowStatus.objects.filter(pk=first.id), children=True) == 7


def sessions_are_clean():
    """Nothing of the engine's stays on a pooled session, where it would meet other clients."""
    seen = set()
    for _ in range(40):
        with connections["default"].cursor() as cursor:
            cursor.execute(
                """SELECT pg_backend_pid(), ARRAY(SELECT name FROM pg_prepared_statements)
                    || ARRAY(SELECT pg_listening_channels())
                    || ARRAY(SELECT name FROM pg_settings WHERE source = 'session'
                        AND name !~* 'name|zone|encoding|style|strings|isolation')
                    || ARRAY(SELECT locktype FROM pg_locks
                        WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""
            )
            pid, left_behind = cursor.fetchone()
        assert not left_behind, left_behind
        seen.add(pid)
    assert len(seen) > 1


def naive_times():
    """A naive time means the project's zone. The engine's own times are always aware."""
    moment = timezone.now() + timedelta(seconds=0.3)
    soon = moment + timedelta(seconds=30)
    handle = workflows.clock.using(delay=moment, timeout=soon).start(moment)
    given, recorded, local = result(handle)
    assert given == moment
    assert moment <= timezone.make_naive(recorded) <= local < soon
    assert moment <= timezone.make_naive(handle.steps()[-1].completed_at) < soon
    assert [found.id for found in dbos.list_workflows(completed_after=moment)] == [handle.id]


def dump_the_other_database():
    """It has no tables of ours, so it has no rows either."""
    for options in ([], ["--all"]):
        call_command(
            "dumpdata", "dbos_django", "--database=other", *options, stdout=(out := StringIO())
        )
        assert json.loads(out.getvalue()) == []


def start_without_postgres():
    with pytest.raises(dbos.SetupError, match=r"need PostgreSQL.*'default' is SQLite"):
        workflows.double.start(1)


def start_without_tables():
    with pytest.raises(dbos.SetupError, match="migrate"):
        workflows.double.start(1)


def walk_a_tree_in_a_snapshot():
    """A tree walk would miss children that are newer than the snapshot."""
    handle = workflows.everything.start("snapshot")
    with transaction.atomic():
        with pytest.raises(dbos.WorkflowError, match="REPEATABLE READ"):
            dbos.cancel(handle.id, children=True)
        assert not handle.status().ended
    assert dbos.cancel(handle.id, children=True) == [handle.id]
