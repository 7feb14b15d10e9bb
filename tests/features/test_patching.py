"""Changing code under running workflows."""

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.engine import definitions
from dbos_django.engine.run_results import Blocked, Suspended
from dbos_django.inspection import export
from dbos_django.models import WorkflowStatus
from tests.support.common import (
    book,
    mark,
    marks,
    note,
    result,
    row,
    step_names,
    wait_for_status,
    wait_until,
)
from tests.support.lifecycle import deploy, own_registry  # noqa: F401

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("own_registry")]

NAME = "deploys.checkout"
checkout = dbos.named(NAME)


@dbos.step(name="fraud_check")
def fraud_check():
    mark("fraud check")


def original():
    note("charge")
    return dbos.recv()


def unpatched():
    fraud_check()
    note("charge")
    return dbos.recv()


def patched():
    if dbos.patch("fraud"):
        fraud_check()
    note("charge")
    return dbos.recv()


def deprecated():
    dbos.deprecate_patch("fraud")
    fraud_check()
    note("charge")
    return dbos.recv()


def suspended_under(code):
    deploy(NAME, code)
    handle = checkout.start()
    testing.drain()
    return handle


def wake_under(code, handle):
    deploy(NAME, code)
    dbos.send(handle.id, "done")
    testing.drain()
    return handle.status()


def test_an_edit_past_the_history_strands_nothing():
    def extended():
        answer = original()
        book("receipt")
        return answer

    handle = suspended_under(original)
    assert wake_under(extended, handle) == "SUCCESS"
    assert (len(marks("charge")), len(marks("receipt"))) == (1, 1)


def test_a_patch_keeps_old_runs_on_the_old_branch():
    old, new = suspended_under(original), suspended_under(patched)
    assert [wake_under(patched, old), wake_under(patched, new)] == ["SUCCESS"] * 2
    assert step_names(old) == ["note", "DBOS.recv"]
    assert step_names(new) == ["DBOS.patch-fraud", "fraud_check", "note", "DBOS.recv"]


def test_a_run_that_is_parked_at_the_patch_stays_on_the_old_branch():
    def patched_wait():
        note("charge")
        if dbos.patch("fraud"):
            fraud_check()
        return dbos.recv()

    assert wake_under(patched_wait, suspended_under(original)) == "SUCCESS"
    assert marks("fraud check") == []


def test_a_deprecated_patch_serves_both_and_can_then_go():
    marked, unmarked = suspended_under(patched), suspended_under(deprecated)
    assert wake_under(deprecated, marked) == "SUCCESS"
    assert wake_under(unpatched, unmarked) == "SUCCESS"
    assert step_names(unmarked) == ["fraud_check", "note", "DBOS.recv"]


def test_a_patch_in_an_async_workflow():
    async def before():
        await note("charge")
        return await dbos.arecv()

    async def after():
        if await dbos.apatch("fraud"):
            await fraud_check()
        await dbos.adeprecate_patch("older")
        return await before()

    old, new = suspended_under(before), suspended_under(after)
    assert [wake_under(after, old), wake_under(after, new)] == ["SUCCESS"] * 2
    assert len(marks("fraud check")) == 1


def test_a_fork_from_the_start_takes_the_new_branch():
    old = suspended_under(original)
    deploy(NAME, patched)
    fresh, kept = dbos.fork(old.id), dbos.fork(old.id, 2)
    testing.drain()
    assert (step_names(fresh)[0], step_names(kept)) == ("DBOS.patch-fraud", ["note"])


def swallowing():
    try:
        return unpatched()
    except Exception:
        return note("handled")


def stubborn():
    try:
        return unpatched()
    except BaseException:
        return "ignored"
    finally:
        note("handled")


@pytest.mark.parametrize(
    ("code", "now"),
    [
        (unpatched, "fraud_check"),
        (swallowing, "fraud_check"),
        (stubborn, "fraud_check"),
        (lambda: None, "the workflow returns"),
        (lambda: 1 / 0, "the workflow raises ZeroDivisionError"),
    ],
)
def test_a_misfit_blocks_and_goes_on_after_the_fix(code, now):
    def compensated(then):
        def body():
            dbos.compensate(book, "refund")
            return then()

        return body

    handle = suspended_under(compensated(original))
    assert wake_under(compensated(code), handle) == "SUSPENDED"
    assert f"diverges at step 2: recorded note, now {now}" in handle.why()
    testing.advance(10**6)
    assert (row(handle).reason, row(handle).undo_id) == ("blocked", None)
    assert marks("handled") == marks("fraud check") == marks("refund") == []
    deploy(NAME, compensated(original))
    dbos.resume(handle.id)
    testing.drain()
    assert (handle.result(), len(marks("charge"))) == ("done", 1)


def test_a_renamed_workflow_goes_on_under_its_alias_as_a_child_too():
    deploy("deploys.child", original)
    deploy(NAME, lambda: dbos.named("deploys.child").start().result())
    handle = checkout.using(id="p").start()
    testing.drain()
    del definitions.workflows["deploys.child"]
    renamed = deploy("deploys.renamed", original, aliases=["deploys.child"])
    deploy(NAME, lambda: renamed.start().result())
    assert not renamed.using(id="p-1").start().created
    dbos.send("p-1", "done")
    testing.drain()
    assert handle.result() == "done"
    assert row(dbos.named("deploys.child").start()).name == "deploys.renamed"


def test_a_workflow_stays_on_the_version_that_first_ran_it(settings):
    settings.DBOS = {"APP_VERSION": "v1"}
    begun = suspended_under(original)
    waiting = checkout.start()
    settings.DBOS = {"APP_VERSION": "v2"}
    assert wake_under(unpatched, begun) == "ENQUEUED"
    assert row(waiting).application_version == "v2"
    moved = dbos.fork(begun.id, version="v2")
    testing.drain()
    assert moved.result() == "done"
    settings.DBOS = {}
    assert wake_under(original, begun) == "SUCCESS"


def test_an_application_claims_and_lists_its_own_rows_and_unnamed_ones(settings):
    workflow = deploy(NAME, lambda: None)
    for name in ("crm", "shop", None):
        settings.DBOS = {"APP_NAME": name}
        workflow.using(id=str(name)).start()
    settings.DBOS = {"APP_NAME": "shop"}
    assert [info.id for info in dbos.list_workflows()] == ["shop", "None"]
    testing.drain()
    assert list(WorkflowStatus.objects.live().values_list("pk", flat=True)) == ["crm"]


def test_an_exported_history_replays_without_the_database():
    handle = suspended_under(original)
    document = export.export(handle.id)
    dbos.delete(handle.id)
    assert isinstance(export.replay_exported(document), Suspended)
    deploy(NAME, unpatched)
    assert isinstance(export.replay_exported(document), Blocked)
    assert marks("fraud check") == []
    for damaged in ([], {"format": "other"}, document | {"steps": [1]}, document | {"name": "x"}):
        with pytest.raises(dbos.InvalidArgument):
            export.replay_exported(damaged)


def test_a_worker_with_the_fix_unblocks_by_itself(start_worker):
    deploy(NAME, original)
    first = start_worker()
    handle = checkout.start()
    wait_for_status(handle, "SUSPENDED")
    first.stop()
    broken = start_worker(prepare=lambda: deploy(NAME, swallowing))
    dbos.send(handle.id, "done")
    wait_until(lambda: row(handle).reason == "blocked")
    broken.stop()
    assert "is blocked: diverges at step 1" in broken.log
    start_worker(prepare=lambda: deploy(NAME, patched))
    assert result(handle) == "done"


def test_an_old_worker_hands_back_a_patch_that_it_does_not_know(start_worker):
    new = start_worker(prepare=lambda: deploy(NAME, patched))
    handle = checkout.start()
    wait_for_status(handle, "SUSPENDED")
    new.stop()
    start_worker(prepare=lambda: deploy(NAME, original))
    dbos.send(handle.id, "done")
    wait_until(lambda: row(handle).reason == "passed_on")
    start_worker(prepare=lambda: deploy(NAME, patched))
    assert result(handle) == "done"
    assert (len(marks("charge")), len(marks("fraud check"))) == (1, 1)


def test_old_and_new_versions_side_by_side(start_worker, settings):
    def start(version, code):
        settings.DBOS = {"APP_VERSION": version}
        return start_worker(prepare=lambda: deploy(NAME, lambda: [version, code()]))

    start("v1", original)
    early = checkout.start()
    wait_for_status(early, "SUSPENDED")
    start("v2", unpatched)
    handles = [early, *checkout.start_many([()] * 20)]
    dbos.send_many((handle.id, "done") for handle in handles)
    assert [result(h) for h in handles] == [[row(h).application_version, "done"] for h in handles]
    assert row(early).application_version == "v1"
