"""``manage.py workflows check``."""

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.engine import definitions
from dbos_django.models import OperationOutput, WorkflowStatus
from tests.support.commands import add_worker, charge, purchase, run, slow
from tests.support.common import book, mark, marks, note
from tests.support.lifecycle import (
    deploy,
    own_registry,  # noqa: F401
    plant,
)

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("own_registry")]


@dbos.step(name="fraud_check")
def fraud_check():
    mark("checked")


def checkout():
    note("reserve")
    charge(None)
    dbos.recv()


def test_check_sums_up_what_diverges_and_touches_nothing():
    def changed():
        note("reserve")
        fraud_check()

    deploy("shop.checkout", checkout).start_many([()] * 41)
    testing.drain()
    dbos.named("shop.checkout").start()
    assert run("check")[:2] == (0, "Replayed 42 workflows. All fit.\n")
    deploy("shop.checkout", changed)
    before = list(WorkflowStatus.objects.values()), OperationOutput.objects.count()
    ran = run("check")
    assert ran.code == 1
    assert ran.out.startswith(
        "41 shop.checkout runs diverge at step 2: recorded charge, now fraud_check\n"
    )
    assert run("check --json").data["findings"][0]["count"] == 41
    assert (list(WorkflowStatus.objects.values()), OperationOutput.objects.count()) == before
    assert (len(marks("reserve")), marks("checked")) == (41, [])


async def async_step():
    await note("effect")


FIRST_CALLS = {
    "step": lambda: note("effect"),
    "transaction": lambda: book("effect"),
    "async": async_step,
    "child": purchase.start,
    "call": lambda: purchase(),  # noqa: PLW0108
    "cancel": lambda: dbos.cancel("bystander"),
    "fork": lambda: dbos.fork("bystander"),
    "send": lambda: dbos.send("bystander", 1),
    "recv": dbos.recv,
    "result": lambda: dbos.handle("bystander").result(),
    "sleep": lambda: dbos.sleep(1000),
    "event": lambda: dbos.set_event("a", 1),
    "stream": lambda: dbos.write_stream("a", 1),
    "select": lambda: dbos.select(dbos.message(), dbos.timer(5)),
    "patch": lambda: dbos.patch("a"),
    "continue": dbos.continue_as_new,
}


def test_check_makes_no_call_of_any_kind():
    plant(["bystander"])
    for name, code in FIRST_CALLS.items():
        body = code if name == "async" else lambda code=code: code()
        dbos.send(deploy(name, body).start().id, "unread")
    models = WorkflowStatus._meta.app_config.get_models
    before = [list(model.objects.values()) for model in models()]
    assert run("check").out == f"Replayed {len(FIRST_CALLS) + 1} workflows. All fit.\n"
    assert [list(model.objects.values()) for model in models()] == before
    assert marks("effect") == []


def findings(line="check"):
    return [finding["summary"] for finding in run(f"{line} --json").data["findings"]]


def test_check_finds_changed_signatures_and_lost_compensations(monkeypatch):
    def saga(order):
        dbos.compensate(fraud_check)
        dbos.recv()

    deploy("saga", saga).start(1)
    testing.drain()
    deploy("saga", lambda order, coupon: saga(order))
    assert "missing a required argument: 'coupon'" in findings()[0]
    deploy("saga", saga)
    monkeypatch.delitem(definitions.steps, "fraud_check")
    assert findings() == ["1 saga run needs the missing step fraud_check to compensate"]


def test_check_only_notes_a_body_that_would_raise():
    deploy("picky", lambda: 1 / 0).start()
    ran = run("check")
    assert ran.code == 0
    assert ran.out.startswith("Note: 1 picky run would fail with ZeroDivisionError")


def test_check_lists_what_nothing_serves(settings):
    settings.DBOS = {"APP_VERSION": "v2"}
    plant(["a", "b"], name="renamed")
    plant(["c"], queue_name="gone")
    plant(["d"], application_version="v1")
    plant(["e"], queue_name=slow.name)
    plant(["ended"], name="retired", status="SUCCESS")
    assert [summary.split(". ")[0] for summary in findings()] == [
        "2 renamed runs have a name that this code does not define",
        "1 planted run is bound to the version 'v1', which no worker runs",
        "1 planted run waits on the queue 'gone', which nothing serves",
    ]
    add_worker(queues=["default", "gone"], application_version="v1")
    add_worker("crm", queues=["default"], workflow_names=["renamed"], application_name="crm")
    assert findings() == [f"1 planted run waits on the queue '{slow.name}', which nothing serves"]
    assert run("check --queue default").code == 0
