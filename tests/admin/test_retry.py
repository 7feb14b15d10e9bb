"""Retrying from the command line and the admin, and what both say about stuck workflows."""

import io

import pytest
from django.db.models import F

import dbos_django as dbos
from dbos_django.models import OperationOutput, WorkflowStatus
from tests.features.test_retry import leaf, reacting, tree
from tests.support.admin import OVERVIEW, act, confirm, listed, log, press, staff, text, url
from tests.support.commands import add_worker, run
from tests.support.common import book, mark, marks, note, result, row, wait_until
from tests.support.lifecycle import plant, statuses


def wait_for_all():
    wait_until(lambda: not WorkflowStatus.objects.live().exists(), "all workflows to end")


@pytest.fixture
def top(worker):
    """A parent that failed because of one of its two children, after the cause was fixed."""
    handle = tree.using(id="top").start({"ok": False, "bad": False})
    wait_for_all()
    mark("mended")
    return handle


def test_the_command_repairs_a_tree(top):
    before = statuses()
    assert "top  failed because of bad" in run("retry bad --dry-run").out
    assert run("retry top ok --dry-run --json").data == {
        "targets": ["top", "ok"],
        "would_retry": ["top", "bad"],
        "unchanged": ["ok"],
    }
    assert "Add --yes" in run("retry --status failed").error
    assert "`workflows retry`" in run("show top").out
    assert statuses() == before
    ran = run("retry --status failed --name retry.tree --yes --new-keys --json")
    assert ran.data == {"retried": ["top", "bad"], "unchanged": []}
    assert result(top) == ["ok", "bad"]
    assert len(set(marks("tried bad"))) == 2
    assert run("retry top")[:2] == (
        0,
        "Retried 0 workflows.\nLive or succeeded, so left alone:\n  top\n",
    )


def test_a_refusal_is_shown_before_and_after_confirming(worker, admin_client):
    tree.using(id="top").start({"bad": True})
    wait_for_all()
    for line in ("retry top --dry-run", "retry top"):
        ran = run(line)
        assert (ran.code, "has been compensated" in ran.error) == (1, True)
    assert "has been compensated" in text(admin_client.get(url("top", "retry")))
    assert "has been compensated" in text(press(admin_client, url("top", "retry")))
    assert "Retry" not in text(admin_client.get(url("bad")), "dbos-heading")
    assert log() == []


def test_the_button_previews_and_logs_the_whole_tree(top):
    assert staff("view_workflowstatus").get(url("top", "retry")).status_code == 403
    client = staff("view_workflowstatus", "retry_workflow", "fork_workflow")
    assert "Retry Fork" in text(client.get(url("top")), "dbos-heading")
    assert "Retry" not in text(client.get(url("ok")), "dbos-heading")
    page = client.get(url("top", "retry"))
    assert "retry.call in bad" in text(page, "dbos-again")
    assert "needed, retried too 1 bad" in text(page, "dbos-relatives-1")
    confirm(client, page, url("top", "retry"), reason="mended")
    assert result(top) == ["ok", "bad"]
    assert log() == [
        ("top", "Retried. Reason: mended"),
        ("bad", "Retried along with a relative. Reason: mended"),
    ]


def test_the_bulk_action_leaves_out_what_cannot_be_retried(worker, admin_client):
    for id, compensate in [("bad1", False), ("bad2", False), ("bad3", True), ("ok", False)]:
        leaf.using(id=id).start(id, compensate)
    wait_for_all()
    mark("mended")
    act(admin_client, "retry", ["bad1", "bad2", "bad3", "ok"], new_keys="on")
    assert [result(dbos.handle(id)) for id in ("bad1", "bad2")] == ["bad1", "bad2"]
    assert sorted(log()) == [(id, "Retried, with new idempotency keys.") for id in ("bad1", "bad2")]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_command_asks_before_a_rewind_repeats_work(top, monkeypatch):
    warning = "starts 2 child workflows anew from step 1, of which 1 had succeeded"
    assert warning in run("rewind top --dry-run").out
    assert warning in run("rewind --name retry.tree").error
    assert "runs 1 step that succeeded again" in run("rewind bad").error
    for stdin in (io.StringIO("y\n"), Terminal("\n")):
        monkeypatch.setattr("sys.stdin", stdin)
        ran = run("rewind top")
        assert (ran.code, warning in ran.error) == (2, True)
    assert top.status() == "ERROR"
    assert run("rewind bad --from-step last-failure").code == 0
    assert result(dbos.handle("bad")) == "bad"
    monkeypatch.setattr("sys.stdin", Terminal("y\n"))
    assert run("rewind ok").code == run("rewind bad --yes").code == 0
    wait_for_all()
    assert len(marks("before ok")) == len(marks("before bad")) == 2


def test_the_admin_asks_before_a_rewind_repeats_work(top, admin_client):
    address = url("bad", "rewind")
    page = admin_client.get(address)
    assert "repeats finished work" not in text(page)
    page = confirm(admin_client, page, address, from_step=1)
    assert "runs 1 step that succeeded again" in text(page, "dbos-repeats")
    assert row("bad").status == "ERROR"
    assert confirm(admin_client, page, address, from_step=1, repeat_work="on").status_code == 302
    assert log() == [("bad", "Rewound to step 1.")]


def test_superseded_steps_are_marked_and_are_no_landmarks(worker, admin_client):
    handle = reacting.using(id="r").start(False)
    wait_for_all()
    worker.stop()
    dbos.retry(handle)
    assert "note superseded" in text(admin_client.get(url("r")), "step-2")
    assert '(superseded) "sorry"' in run("show r").out
    with pytest.raises(dbos.InvalidArgument, match="no step named"):
        dbos.fork(handle, "note")
    OperationOutput.objects.update(fingerprint=7)
    copied = OperationOutput.objects.get(workflow_uuid=dbos.fork(handle, 9).id)
    assert (copied.superseded, copied.fingerprint) == (True, 7)


@dbos.step(name="retry.ship")
def ship():
    return dict.fromkeys(marks("address"), "shipped")["Oslo"]


@dbos.workflow(name="retry.mistyped")
def mistyped():
    dbos.compensate(note, "refund")
    book("charge")
    return ship()


@dbos.workflow(name="retry.order")
def order():
    return mistyped.using(id="blocked").start().result()


def test_a_programming_error_is_reported_and_retried(worker, admin_client):
    parent = order.start()
    wait_until(lambda: WorkflowStatus.objects.filter(reason="blocked").exists())
    assert "Deploy a fix and it continues by itself" in dbos.handle("blocked").why()
    assert "in ship" in run("show blocked").out.partition("The workflow raised")[2]
    page = admin_client.get(url("blocked"))
    assert "in ship" in text(page, "dbos-error")
    assert "retry.mistyped Retry Resume" in text(page, "dbos-heading")
    assert "from step 3" in text(admin_client.get(url("blocked", "fork")), "dbos-again")
    assert "raised KeyError" in text(admin_client.get(OVERVIEW), "dbos-blocked")
    assert "raised KeyError" in run("health --max-blocked 0").error
    mark("address", "Oslo")
    assert result(dbos.fork("blocked", dbos.LAST_FAILURE)) == "shipped"
    press(admin_client, url("blocked", "retry"))
    assert result(parent) == "shipped"
    assert (len(marks("charge")), marks("refund")) == (1, [])
    assert run("health --max-blocked 0").code == 0


def test_health_and_the_overview_report_the_blocked(admin_client):
    add_worker()
    assert "No workflow is blocked." in run("health").out
    plant(["old"], status="SUSPENDED", reason="blocked", detail="diverges at step 2")
    plant(["healing"], reason="blocked", detail="raised KeyError", error_type="KeyError")
    plant(["running"], status="PENDING", reason="blocked")
    WorkflowStatus.objects.filter(pk="old").update(updated_at=F("updated_at") - 36_000_000)
    ran = run("health")
    assert ran.code == 0
    assert "Warning: 2 workflows are blocked, 'old' for 10 h. Blocked: it diverges" in ran.out
    assert [run(f"health --max-blocked {limit}").code for limit in ("1h", "1d")] == [1, 0]
    assert "Deploy code that fits" in text(admin_client.get(OVERVIEW), "dbos-blocked")
    assert sorted(listed(admin_client, status="blocked")) == ["healing", "old"]
    assert len(run("list --status blocked --json").data) == 2
    assert "with different code to try. Queued on" in dbos.handle("healing").why()


def test_health_and_the_overview_report_what_an_outage_holds_up(admin_client):
    add_worker()
    fields = {"reason": "passed_on", "detail": "met DiskFull", "delay_until_epoch_ms": 1}
    plant(["once"], status="SUSPENDED", outages=1, **fields)
    assert run("health --json").data["handed_back"] is None
    plant(["often"], status="SUSPENDED", outages=5, started_at_epoch_ms=1, **fields)
    said = "Interrupted 5 times in a row: it met DiskFull."
    ran = run("health")
    assert (ran.code, said in ran.out) == (0, True)
    assert "1 workflow is held up by database trouble" in run("health --max-blocked 1h").error
    assert said in text(admin_client.get(OVERVIEW), "dbos-outage")
