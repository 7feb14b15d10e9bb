"""The engine's models as a project's code and Django's own commands use them."""

import io
import json
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.models import F

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import OperationOutput, WorkflowStatus
from tests.app.models import Account, SavingsAccount
from tests.support.common import marks, note, row

pytestmark = pytest.mark.django_db


@dbos.workflow
def pair(first="first"):
    note(first)
    dbos.set_event("k", 1)
    dbos.recv("go")
    return dbos.recv(), dbos.recv()


def test_a_dump_loads_and_its_workflows_go_on_in_order(tmp_path):
    handle = pair.using(subject=Account.objects.create(name="a")).start()
    dbos.send(handle.id, "old")
    testing.drain()
    dump = str(tmp_path / "dump.json")
    call_command("dumpdata", "dbos_django", output=dump, verbosity=0)
    dbos.delete(handle.id)
    with connection.cursor() as cursor:
        cursor.execute("ALTER SEQUENCE dbos_position RESTART")
    call_command("loaddata", dump, verbosity=0)
    dbos.send_many([(handle.id, "new"), (handle.id, None, "go")])
    testing.drain()
    assert (handle.result(), len(marks("first"))) == (("old", "new"), 1)


def test_checkpoints_cannot_be_deleted_on_their_own():
    handle = pair.start()
    testing.drain()
    for doomed in (
        row(handle).steps.all(),
        OperationOutput.objects.all(),
        row(handle).steps.first(),
    ):
        with pytest.raises(dbos.UsageError, match="would run again"):
            doomed.delete()
    assert len(handle.steps()) == 2


def test_a_subject_is_found_through_its_parent_model_and_among_several():
    savings, other = SavingsAccount.objects.create(name="s"), Account.objects.create(name="o")
    pair.using(subject=savings).start()
    pair.using(subject=Account.objects.get(name="s")).start()
    pair.using(subject=other).start()
    about = WorkflowStatus.objects.about
    assert about(savings).count() == about(savings.account_ptr).count() == 2
    assert (about(Account.objects.all()).count(), about([]).count()) == (3, 0)


def test_call_command_takes_keywords_inside_a_test_case():
    def workflows(*args, **options):
        out = io.StringIO()
        call_command("workflows", *args, json=True, stdout=out, verbosity=0, **options)
        return json.loads(out.getvalue())

    workflows("start", pair.name, id="x")
    testing.drain()
    assert len(workflows("list", status="SUSPENDED", name=pair.name, queue=["default"])) == 1
    workflows("fork", "x", from_step=2, new_id="y")
    assert len(dbos.handle("y").steps()) == 1
    dbos.cancel_many(["x", "y"])
    WorkflowStatus.objects.update(completed_at=F("completed_at") - 3 * 3_600_000)
    assert workflows("prune", older_than=timedelta(hours=1))["deleted"] == 2
    with pytest.raises(CommandError, match=r"testing\.drain"):
        call_command("runworkflows", burst=True, queues=["default"])
