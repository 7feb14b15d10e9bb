"""``manage.py workflows``: reading, starting, changing and pruning."""

import json
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db.models import F

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.app.models import Account
from tests.support.commands import purchase, run, slow
from tests.support.common import row
from tests.support.lifecycle import (
    all_ids,
    deploy,
    own_registry,  # noqa: F401
    plant,
    statuses,
)
from tests.support.wallets import GiftWallet, Wallet

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("own_registry")]


def listed(filters):
    return " ".join(item["id"] for item in run(f"list --json --oldest-first {filters}").data)


@dbos.workflow(name="command.typed")
def typed(code: str, price: Decimal, count, note=None):
    return repr((code, price, count, note))


@dbos.workflow(name="command.counted")
def counted(count: int, urgent: bool):
    return count, urgent


@pytest.fixture
def some():
    account = Account.objects.create(pk=7, name="a")
    purchase.using(id="order-1", subject=account, attributes={"n": 1}).start()
    purchase.using(id="order-2", queue=slow, attributes={"n": "1"}).start("gateway down")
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
        "--status canceled,crashed": "",
        "--status Waiting": "order-1",
        "--name Purchase": "order-1 order-2",
        "--queue COMMAND-slow": "order-2",
        "--id-prefix ot": "other",
        "--about app.account:7": "order-1",
        "--about Account:07": "order-1",
        "--about 'account 7'": "order-1",
        "--attribute n=1": "order-1 order-2",
        "--attribute 'n = 1' --status live": "order-1",
        """--attribute 'n="1"'""": "order-2",
        "--until 30min": "order-1 order-2",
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
        ("list --since 01/02/2026", 2, "could be 2026-01-02 or 2026-02-01"),
        ("list --about Account:x", 2, "not a primary key"),
        ("list --about Acount:1", 2, "Did you mean 'account'?"),
        ("list --schedule nonesuch", 2, "no schedule 'nonesuch'"),
        ("fork order-1 --to-queue defualt --dry-run", 2, "Did you mean 'default'?"),
        ("send order-1 FALSE", 2, "not valid JSON"),
        ("start counted many true", 2, "'many' is not a valid int"),
        ("start counted 1 no", 2, "'no' is not a valid bool"),
        ("list --limit 0", 2, "whole number"),
        ("start nothing_like_it", 2, "no workflow name"),
        ("start typed a", 2, "missing a required argument"),
        ("start typed a cheap 1", 2, "'cheap' is not a valid Decimal"),
        ("start purchase \"{'a': 1}\"", 2, "not valid JSON"),
        ("start purchase --kwarg fails", 2, "KEY=VALUE"),
        ("start purchase --delay soon", 2, "not a date or duration"),
        ("start purchase --wait soon", 2, "not a duration"),
        ("send other hello", 1, "has ended"),
        ("send order-1 True", 2, "not valid JSON"),
        ("fork order-1 --from-step chrage", 2, "no step named 'chrage'"),
        ("fork order-1 other --new-id x", 2, "names one fork"),
        ("rewind other order-1", 1, "Cancel it first"),
        ("set-delay other 5min", 1, "not DELAYED"),
        ("set-attributes order-1", 2, "KEY=VALUE"),
        ("prune", 2, "--older-than"),
        ("prune --older-than 6m", 2, "minutes or months"),
        ("prune --older-than 30", 2, "not a date or duration"),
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


@dbos.workflow(name="command.pay")
def pay(wallet: Wallet, other: "Wallet | None"):
    return wallet, other


def test_start_reads_model_instances_by_their_keys():
    wallet = Wallet.objects.create()
    run(f"start Wallet.double {wallet.pk} --id method")
    run(f"start command.pay app.GiftWallet:{wallet.pk} {wallet.pk} --id both")
    run(f"start command.pay {wallet.pk} null --id one")
    testing.drain()
    assert dbos.handle("method").result() == 0
    assert [type(each) for each in dbos.handle("both").result()] == [GiftWallet, Wallet]
    assert dbos.handle("one").result() == (wallet, None)
    assert WorkflowStatus.objects.about(wallet).count() == 3
    assert "There is no app.Wallet" in run(f"start Wallet.double {'0' * 32}").error


def test_arguments_may_follow_options():
    run("start command.purchase --id late declined")
    run("start --id=-dashed -- command.purchase -1x")
    inputs = [row(id).input_rows.get().inputs for id in ("late", "-dashed")]
    assert [json.loads(text)["positionalArgs"] for text in inputs] == [["declined"], ["-1x"]]
    assert run("show -- -dashed").code == run("show --json -- -dashed").code == 0
    assert run("cancel --children -- late -dashed").code == 0
    assert {row(id).status for id in ("late", "-dashed")} == {"CANCELLED"}


def test_start_reads_numbers_and_truth_values():
    id = run("start counted 007 False").out.strip()
    testing.drain()
    assert dbos.handle(id).result() == (7, False)


def test_a_message_on_another_topic_than_the_awaited_one_gets_a_note(some):
    assert run("send order-1 1") == (
        0,
        "Sent to order-1.\n",
        "Note: it was waiting for a message with --topic 'address'.\n",
    )
    assert run("send order-1 1 --topic address").error == ""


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
    assert run("resume other")[::2] == (1, "Nothing was resumed.")
    assert run("fork order-1 --from-step 2 --new-id copy --json").data["forks"] == {
        "order-1": "copy"
    }
    assert listed("--forked-from ' order-1 '") == "copy"
    assert run("""send order-1 '{"city": "Oslo"}' --topic address --to-forks""").code == 0
    testing.drain()
    assert dbos.handle("copy").result() == dbos.handle("order-1").result() == {"city": "Oslo"}
    testing.assert_replays(run("export copy").data)
    assert run("rewind --status failed --from-step LAST-FAILURE --yes --json").data == {
        "rewound": ["order-2"]
    }
    assert run("delete --about Account:7 --dry-run --json").data == {"targets": ["order-1", "copy"]}
    assert "not counting descendants" in run("delete order-1 --children --dry-run").out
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
