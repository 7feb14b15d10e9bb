"""``exclusive=True``: one workflow at a time for each model instance, in order."""

import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django import testing
from dbos_django.engine import definitions
from dbos_django.models import WorkflowStatus
from tests.support.common import (
    gate,
    marks,
    note,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_until,
)
from tests.support.wallets import GiftWallet, SharedWallet, Wallet

pytestmark = pytest.mark.django_db


@pytest.fixture
def wallet():
    return Wallet.objects.create()


def turns():
    testing.drain()
    return marks("turns")


def test_one_lock_is_shared_by_methods_proxies_and_subclasses(wallet):
    shared = SharedWallet.objects.create()
    first = shared.hold.start("first")
    second = Wallet.objects.get(pk=shared.pk).hold.start("second")
    GiftWallet.objects.get(pk=shared.pk).visit.start("third")
    Wallet.visit.start_many([(shared, "fourth"), (wallet, "other")])
    assert sorted(turns()) == ["first", "other"]
    assert first.status() == "SUSPENDED"
    assert testing.run(shared.top_up, 1) == 1  # A method that is not exclusive does not wait.
    dbos.send(first, None)
    assert turns()[2:] == ["second"]
    dbos.send(second, None)
    assert turns()[2:] == ["second", "third", "fourth"]


def test_the_lock_is_kept_across_continue_as_new(wallet):
    first = wallet.hold.start("first", "continue")
    wallet.visit.start("second")
    dbos.send(first, None)
    assert turns() == ["first", "first again"]
    dbos.send(first, None)
    assert turns()[2:] == ["second"]


@pytest.mark.parametrize("end", [dbos.cancel, lambda handle: dbos.send(handle, "fail")])
def test_compensations_run_before_the_next_workflow(wallet, end):
    first = wallet.hold.start("first", "compensate")
    wallet.visit.start("second")
    testing.drain()
    end(first)
    assert turns()[-2:] == ["undo first", "second"]


@pytest.mark.parametrize(
    "again",
    [
        dbos.resume,
        lambda handle: dbos.resume(handle, queue="default"),
        lambda handle: dbos.fork(handle, 1),
    ],
)
def test_a_workflow_that_runs_again_waits_for_the_lock(wallet, again):
    first = wallet.visit.start("first")
    dbos.cancel(first)
    second = wallet.hold.start("second")
    testing.drain()
    again(first)
    assert turns() == ["second"]
    dbos.send(second, None)
    assert turns() == ["second", "first"]


def test_a_start_from_a_process_without_the_code_waits_for_the_lock(wallet, monkeypatch):
    first, name = wallet.hold.start("first"), Wallet.visit.name
    testing.drain()
    with monkeypatch.context() as patch:
        patch.delitem(definitions.workflows, name)
        second, bad = dbos.named(name).start(wallet, "second"), dbos.named(name).start(7, "bad")
    assert turns() == ["first"]
    dbos.send(first, None)
    assert turns() == ["first", "second"]
    assert second.result() == "second"
    with pytest.raises(dbos.InvalidArgument, match="model instance to lock, not 7"):
        bad.result()


def test_a_workflow_that_this_worker_lacks_is_not_overtaken(wallet, monkeypatch):
    wallets = [wallet, *(Wallet.objects.create() for _ in range(3))]
    wallets.sort(key=lambda each: each.pk)
    wallets[0].hold.start("first")
    for index, each in enumerate(wallets):
        each.visit.start(index)
    monkeypatch.delitem(definitions.workflows, Wallet.hold.name)
    assert sorted(turns()) == [1, 2, 3]


@dbos.step
def flaky():
    if not marks("mended"):
        raise OSError


@dbos.workflow(exclusive=True)
def inner(wallet):
    flaky()
    return wallet.visit("innermost")


@dbos.workflow(exclusive=True)
def outer(wallet):
    wallet.visit.start("started")
    return inner(wallet), note("turns", "outer")


def test_a_call_on_the_same_instance_borrows_the_lock(wallet):
    note("mended")
    testing.assert_crash_safe(inner, wallet, observe=lambda: list(dict.fromkeys(marks("turns"))))
    handle = outer.start(wallet=wallet)
    wallet.visit.start("next")
    assert turns() == ["innermost", "outer", "next", "started"]
    assert handle.result() == ("innermost", "outer")


def test_a_retry_lends_the_lock_again(wallet):
    handle = outer.start(wallet)
    assert turns() == ["started"]
    note("mended")
    holder = wallet.hold.start("holder")
    testing.drain()
    dbos.retry(handle)
    assert turns() == ["started", "holder"]
    dbos.send(holder, None)
    assert turns()[2:] == ["innermost", "outer"]


@dbos.workflow(exclusive=True)
def call_hold(wallet):
    wallet.hold("child")


def test_a_borrower_that_is_cancelled_and_resumed_at_once_keeps_the_lock(wallet):
    parent = call_hold.start(wallet)
    testing.drain()
    child = f"{parent.id}-1"
    dbos.cancel(child)
    dbos.resume(child)
    dbos.send(child, None)
    testing.drain()
    assert parent.status() == "SUCCESS"


def test_a_borrower_keeps_the_lock_when_its_parent_is_cancelled(wallet):
    parent = call_hold.start(wallet)
    wallet.visit.start("next")
    testing.drain()
    dbos.cancel(parent)
    assert turns() == ["child"]


@dbos.workflow
def go_between(wallet):
    return wallet.visit("indirect")


@dbos.workflow(exclusive=True)
async def misuse(wallet, how):
    if how == "indirectly":
        await go_between(wallet)
    else:
        await (await wallet.visit.astart("started")).aresult()


@pytest.mark.parametrize(
    ("how", "message"),
    [("indirectly", "not run"), ("by handle", "deadlock")],
)
def test_waits_that_cannot_borrow_the_lock_are_refused(wallet, how, message):
    with pytest.raises(dbos.WorkflowError, match=message):
        testing.run(misuse, wallet, how)


def test_a_map_of_an_exclusive_method_locks_each_instance(wallet):
    note("mended")
    other, holder = Wallet.objects.create(), wallet.hold.start("holder")
    each = dbos.workflow(lambda wallets: dbos.map(inner, wallets), name="each").start(
        [wallet, other]
    )
    assert turns() == ["holder", "innermost"]
    dbos.send(holder, None)
    testing.drain()
    assert each.result() == ["innermost"] * 2


def test_bad_uses_are_refused(wallet):
    for use, message in [
        (lambda: dbos.workflow(lambda: 1, exclusive=True), "nothing to lock"),
        (lambda: dbos.workflow(lambda a: 1, exclusive=True, queue="q"), "takes no queue"),
        (lambda: dbos.workflow(lambda a: 1, exclusive="yes"), "True or False"),
        (lambda: wallet.visit.using(partition=1).start("a"), "takes no queue"),
        (lambda: inner.start(wallet.pk), "model instance to lock"),
        (lambda: dbos.queues.update("dbos.exclusive", partition_concurrency=None), "stays 1"),
    ]:
        with pytest.raises(dbos.InvalidArgument, match=message):
            use()
    assert not WorkflowStatus.objects.exists()


@dbos.workflow(exclusive=True)
def stuck(wallet):
    gate("stuck")


@dbos.workflow(exclusive=True)
def count(wallet, number):
    seen = dbos.step(lambda: wallet.balance, name="read")()
    dbos.step(lambda: Wallet.objects.filter(pk=wallet.pk).update(balance=seen + 1), name="set")()
    return seen == number


def test_workers_keep_the_order_and_wait_for_a_cancelled_step(start_worker, wallet):
    start_worker("--queues", "default")
    start_worker()
    other = Wallet.objects.create()
    assert all(map(result, count.start_many([(w, n) for n in range(15) for w in (wallet, other)])))

    cancelled = stuck.start(wallet)
    first, second = (wallet.visit.start(label) for label in ("first", "second"))
    wait_at_gate("stuck")
    assert f"{cancelled.id!r} must first leave" in first.why()
    dbos.cancel(cancelled)
    result(other.visit.start("other"))
    assert marks("turns") == ["other"]

    # While the first in line is locked, as by a view's transaction, the second does not overtake.
    locker = connection.copy()
    with locker.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute(
            "SELECT FROM dbos_workflow_status WHERE workflow_uuid = %s FOR UPDATE", [first.id]
        )
        open_gate("stuck")
        wait_until(WorkflowStatus.objects.filter(name="dbos.unlock", status="SUCCESS").exists)
        result(other.visit.start("other"))
        assert row(second).status == "ENQUEUED"
    locker.close()
    result(second)
    assert marks("turns") == ["other", "other", "first", "second"]
