"""``manage.py workflows``."""

import io
import json
import shlex
import socket
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

import pytest
from django.core.management import CommandError, call_command
from django.db.models import F

import dbos_django as dbos
from dbos_django import testing
from dbos_django.execution import registry
from dbos_django.models import OperationOutput, Worker, WorkflowStatus
from tests.app.models import Account
from tests.management_support import (
    all_ids,
    deploy,
    held_open,
    own_registry,  # noqa: F401
    plant,
    statuses,
)
from tests.proxy import Proxy
from tests.support import book, mark, marks, note, row

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("own_registry")]

slow = dbos.Queue("command-slow")


class Ran(NamedTuple):
    code: int
    out: str
    error: str

    @property
    def data(self):
        return json.loads(self.out)


def run(line, *more):
    out, err = io.StringIO(), io.StringIO()
    try:
        call_command("workflows", *shlex.split(line), *more, stdout=out, stderr=err)
    except CommandError as error:
        return Ran(error.returncode, out.getvalue(), str(error))
    return Ran(0, out.getvalue(), err.getvalue())


def listed(filters):
    return " ".join(item["id"] for item in run(f"list --json --oldest-first {filters}").data)


@dbos.step(name="charge", retries=1, retry_delay=600)
def charge(fails):
    if fails:
        raise ConnectionError(fails)
    return Decimal("9.50")


@dbos.workflow(name="command.purchase")
def purchase(fails=None):
    charge(fails)
    return dbos.recv("address")


@dbos.workflow(name="command.typed")
def typed(code: str, price: Decimal, count, note=None):
    return repr((code, price, count, note))


@pytest.fixture
def some():
    account = Account.objects.create(pk=7, name="a")
    purchase.using(id="order-1", subject=account, attributes={"n": 1}).start()
    purchase.using(id="order-2", queue=slow).start("gateway down")
    testing.advance(3600)
    typed.using(id="other").start("", 0, 0)
    testing.drain()


def test_list_is_a_table_in_local_time(settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    plant(["a"], created_at=0, completed_at=1500, status="SUCCESS")
    plant(["注文"], created_at=1000, status="SUSPENDED", reason="blocked")
    assert run("list").out.splitlines() == [
        "ID    NAME     STATUS               QUEUE    CREATED                  TOOK",
        "注文  planted  SUSPENDED (blocked)  default  1970-01-01 09:00:01 JST",
        "a     planted  SUCCESS              default  1970-01-01 09:00:00 JST  1.5 s",
    ]
    page = run("list --limit 1 --json")
    assert [item["created_at"] for item in page.data] == ["1970-01-01T09:00:01+09:00"]
    assert "--offset 1" in page.error
    assert listed("--status Blocked") == "注文"


def test_filters(some):
    for filters, expected in {
        "--status Failed": "order-2",
        "--status success,SUSPENDED": "order-1 other",
        "--status live --status error": "order-1 order-2",
        "--status canceled": "",
        "--name Purchase": "order-1 order-2",
        "--queue COMMAND-slow": "order-2",
        "--id-prefix ot": "other",
        "--about app.account:7": "order-1",
        "--about Account:07": "order-1",
        "--attribute n=1": "order-1",
        "--since 30min": "other",
        "--before '30 minutes ago'": "order-1 order-2",
        "--ended-before 30min": "order-2",
        "--since 2020-01-01 --no-color -v 0": "order-1 order-2 other",
    }.items():
        assert listed(filters) == expected, filters


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("show nothing", 1, "no workflow with the id 'nothing'"),
        ("show order", 1, "Did you mean 'order-1' or 'order-2'?"),
        ("show ''", 2, "is empty"),
        ("cancel order-1 ORDER-2", 1, "Did you mean 'order-2'?"),
        ("delete oth", 1, "Did you mean 'other'?"),
        ("delete", 2, "either ids or filters"),
        ("delete other --status error", 2, "either ids or filters"),
        ("delete --status ended", 2, "match 2 workflows. Add --yes"),
        ("delete --id-prefix '' --yes", 2, "is empty"),
        ("delete --name '' --yes", 2, "is empty"),
        ("delete --status '' --yes", 2, "no status ''"),
        ("list --status sucess", 2, "Did you mean 'success'?"),
        ("list --name purchse", 2, "Did you mean 'purchase'?"),
        ("list --queue defualt", 2, "Did you mean 'default'?"),
        ("list --since 01/02/2026", 2, "could be 2026-02-01 or 2026-01-02"),
        ("list --about Account:x", 2, "no primary key"),
        ("list --about Acount:1", 2, "Did you mean 'account'?"),
        ("list --limit 0", 2, "whole number"),
        ("start nothing_like_it", 2, "no workflow name"),
        ("start typed a", 2, "missing a required argument"),
        ("start typed a cheap 1", 2, "'cheap' is no Decimal"),
        ("start purchase \"{'a': 1}\"", 2, "not valid JSON"),
        ("start purchase --kwarg fails", 2, "KEY=VALUE"),
        ("start purchase --delay soon", 2, "no date or duration"),
        ("start purchase --wait soon", 2, "no duration"),
        ("send other hello", 1, "has ended"),
        ("send order-1 True", 2, "not valid JSON"),
        ("fork order-1 --from-step chrage", 2, "no step named 'chrage'"),
        ("fork order-1 other --new-id x", 2, "names one fork"),
        ("rewind other order-1", 1, "Cancel it first"),
        ("set-delay other 5min", 1, "not DELAYED"),
        ("set-attributes order-1", 2, "KEY=VALUE"),
        ("prune", 2, "--older-than"),
        ("prune --older-than 6m", 2, "minutes or months"),
        ("prune --older-than 30", 2, "no date or duration"),
        ("prune --older-than 2999-01-01", 2, "in the future"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(some, line, code, message):
    before = list(WorkflowStatus.objects.values())
    ran = run(line)
    assert (ran.code, ran.out) == (code, "")
    assert message in ran.error
    assert "\n" not in ran.error
    assert list(WorkflowStatus.objects.values()) == before


def test_an_ambiguous_name_is_refused():
    deploy("elsewhere.purchase", lambda: None)
    assert "command.purchase or elsewhere.purchase" in run("start purchase").error


def test_an_id_as_it_is_pasted():
    id = purchase.start().id
    for typed_as in (id.upper(), id.replace("-", ""), f" '{id}' ", f"{{{id}}}", id[:-4].upper()):
        assert run("show --json", typed_as).data["id"] == id


def test_show_says_why_it_waits_and_prints_steps_and_tracebacks(some):
    waiting = run("show order-1").out
    assert "Waiting for a message on the topic 'address'." in waiting
    assert "charge" in waiting
    assert "9.50" in waiting
    failed = run("show order-2").out
    assert "raised ConnectionError: gateway down" in failed
    assert failed.count("The workflow raised") == 1
    assert "    raise ConnectionError(fails)" in failed
    data = run("show order-2 --json").data
    assert (data["error"]["name"], data["steps"][0]["name"]) == ("ConnectionError", "charge")
    assert data["input"]["positionalArgs"] == ["gateway down"]
    purchase.using(id="retrying").start("flaky")
    testing.drain()
    assert "Attempt 1 of step 1, charge, raised" in run("show retrying").out


def test_stored_text_stays_text():
    nasty = "a\x1b[2J\rb\nStatus  SUCCESS\x9b\u202e\x07\x7f"
    purchase.using(id=nasty, attributes={nasty: nasty}, partition=nasty).start(nasty)
    testing.advance(3600)
    for line in (
        "list",
        "list --json",
        "show a",
        "show a --json",
        "export a",
        "cancel a",
        "health",
    ):
        ran = run(line)
        assert (ran.out + ran.error).replace("\n", "").isprintable(), line
        assert "\nStatus  SUCCESS" not in ran.out
    assert r"a\x1b[2J\rb\nStatus" in run("list").out
    assert listed("") == nasty


def test_start_reads_arguments_by_their_annotations():
    ran = run("""start typed 123 1.10 '{"a": [1]}' --kwarg note=007 --id t --queue command-slow""")
    testing.drain()
    assert ran.out == "t\n"
    assert dbos.handle("t").result() == repr(("123", Decimal("1.10"), {"a": [1]}, "007"))
    assert run("start typed a 1 -1 --id t --json").data == {"id": "t", "created": False}


def test_start_with_a_delay_and_then_release_and_label():
    run("start purchase --id p --delay 2h --timeout 90 --attribute a=1 --about Account:3")
    assert (row("p").status, row("p").workflow_timeout_ms) == ("DELAYED", 90_000)
    assert run("set-delay p now").code == run("set-attributes p b=x").code == 0
    testing.drain()
    assert (row("p").status, row("p").attributes) == ("SUSPENDED", {"a": 1, "b": "x"})
    run("set-attributes p --replace")
    assert row("p").attributes is None


def test_start_can_wait(worker):
    assert run("start typed a 1 2 --wait 30").out == "\"('a', Decimal('1'), 2, None)\"\n"
    impatient = run("start purchase --wait 0.01 --json")
    assert (impatient.code, impatient.data["output"]) == (1, None)


def test_the_life_of_a_workflow(some):
    assert run("cancel order-1 other").out.splitlines() == [
        "Cancelled 1 workflow.",
        "  order-1",
        "Already ended:",
        "  other",
    ]
    resumed = run("resume order-1 other --to-queue command-slow --json").data
    assert resumed == {"resumed": ["order-1"], "unchanged": ["other"]}
    assert run("fork order-1 --from-step 2 --new-id copy --json").data["forks"] == {
        "order-1": "copy"
    }
    assert run("""send order-1 '{"city": "Oslo"}' --topic address --to-forks""").code == 0
    testing.drain()
    assert dbos.handle("copy").result() == dbos.handle("order-1").result() == {"city": "Oslo"}
    testing.assert_replays(run("export copy").data)
    assert run("rewind --status failed --from-step LAST-FAILURE --yes --json").data == {
        "rewound": ["order-2"]
    }
    assert run("delete --about Account:7 --dry-run --json").data == {"targets": ["order-1", "copy"]}
    assert run("delete --about Account:7 --children --yes").out == "Deleted 2 workflows.\n"
    assert statuses() == {"order-2": "ENQUEUED", "other": "SUCCESS"}


@pytest.mark.django_db(transaction=True)
def test_prune(settings):
    plant([str(n) for n in range(1200)], status="SUCCESS")
    WorkflowStatus.objects.update(completed_at=F("position"))
    plant(["young"], status="SUCCESS")
    plant(["live"], {"live": "0"})
    dry = run("prune --older-than '30 days' --dry-run")
    assert dry.out.startswith("Would delete 1,199 workflows that ended before")
    assert "Left 1 " in dry.out
    assert dry.error.startswith("Would delete 999, up to 1970-")
    assert len(all_ids()) == 1202
    settings.DBOS = {"RETENTION": timedelta(days=30)}
    assert run("prune --json").data["deleted"] == 1199
    assert all_ids() == ["0", "live", "young"]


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
    assert run("check") == (0, "Replayed 42 workflows. All fit.\n", "")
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
    monkeypatch.delitem(registry.steps, "fraud_check")
    assert findings() == ["1 saga run needs the missing step fraud_check to compensate"]


def test_check_only_notes_a_body_that_would_raise():
    deploy("picky", lambda: 1 / 0).start()
    ran = run("check")
    assert ran.code == 0
    assert ran.out.startswith("Note: 1 picky run would fail with ZeroDivisionError")


def add_worker(id="w", **fields):
    defaults = {"host": socket.gethostname(), "pid": 1, "concurrency": 1, "lease_ms": 30_000}
    Worker.objects.create(id=id, **defaults | {"workflow_names": ["planted"]} | fields)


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


def test_health_needs_a_live_worker_whose_loops_turn():
    assert run("health")[::2] == (1, "No worker is alive.")
    add_worker("silent", heartbeat_at=0)
    add_worker("far", host="elsewhere")
    assert run("health").code == 0
    assert run("health --local")[::2] == (1, "No worker is alive on this host.")
    add_worker("stuck", stalled_ms=45_000)
    assert run("health").error == "A loop of the worker stuck has stalled for 45 s."
    assert run("health --local --max-stall 1min").code == 0


def test_health_reports_the_oldest_wait():
    add_worker()
    plant(["old", "new"], queue_name=slow.name)
    WorkflowStatus.objects.filter(pk="old").update(updated_at=F("updated_at") - 600_000)
    ran = run("health")
    assert ran.code == 0
    assert "Warning: 'old' has waited 10 min on the queue 'command-slow'." in ran.out
    assert run("health --max-wait 5min").code == 1
    dbos.queues.pause(slow)
    assert run("health --max-wait 5min --json").data["waiting"] is None
    plant(["overdue"], status="SUSPENDED", delay_until_epoch_ms=0)
    assert run("health --json").data["waiting"]["id"] == "overdue"


def test_health_with_a_real_worker_and_an_old_transaction(worker):
    assert [w["pid"] for w in run("health --local --json").data["workers"]] == [worker.pid]
    with held_open(lambda: mark("held")):
        assert "has held back vacuum" in run("health --max-transaction 0").error
    worker.stop()
    assert run("health").code == 1


@pytest.mark.django_db(transaction=True)
def test_a_database_that_is_down_gets_one_line():
    with Proxy() as proxy, proxy.routed():
        proxy.down = True
        ran = run("health")
    assert ran.code == 1
    assert ran.error.startswith("The database cannot be used")
