"""No work of one exclusive workflow overlaps another's, however the first one ends."""

import asyncio

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.support.common import gate, marks, note, open_gate, result, row, wait_at_gate, wait_until
from tests.support.wallets import Wallet

pytestmark = pytest.mark.django_db


@pytest.fixture
def wallet():
    return Wallet.objects.create()


def turns():
    testing.drain()
    return marks("turns")


@dbos.step(retries=1, retry_delay=60)
def slow_refund():
    if dbos.current().attempt == 1:
        raise OSError
    note("turns", "refunded")


@dbos.workflow(exclusive=True)
def declined(wallet):
    dbos.compensate(slow_refund)
    raise ValueError


@dbos.workflow(exclusive=True)
def fall_back(wallet):
    try:
        declined(wallet)
    except ValueError:
        note("turns", "fell back")


def test_a_lender_continues_only_after_its_borrowers_compensations(wallet):
    fall_back.start(wallet)
    assert turns() == []
    testing.advance(60)
    assert turns() == ["refunded", "fell back"]


@dbos.workflow(exclusive=True)
def lender(wallet):
    dbos.compensate(note, "turns", "undo lender")
    wallet.hold("borrower")


def test_a_lenders_compensations_wait_for_its_borrower(wallet):
    parent = lender.start(wallet)
    wallet.visit.start("next")
    testing.drain()
    dbos.cancel(parent)
    assert turns() == ["borrower"]
    dbos.send(f"{parent.id}-2", None)
    testing.advance(2)
    assert turns() == ["borrower", "undo lender", "next"]


@dbos.workflow(exclusive=True)
async def impatient(wallet):
    try:
        await asyncio.wait_for(wallet.hold("borrower"), 5)
    except TimeoutError:
        await wallet.visit("second borrower")


def test_a_borrower_that_its_lender_gave_up_on_is_not_joined_by_another(wallet):
    parent = impatient.start(wallet)
    testing.drain()
    testing.advance(6)
    assert turns() == ["borrower"]
    dbos.send(f"{parent.id}-1", None)
    testing.drain()
    testing.advance(2)
    assert turns() == ["borrower", "second borrower"]


@dbos.workflow(exclusive=True)
async def together(wallet):
    await asyncio.gather(wallet.hold("one"), wallet.hold("one"))


def test_concurrent_calls_borrow_the_lock_in_turn(wallet):
    parent = together.start(wallet)
    holders = WorkflowStatus.objects.filter(parent_workflow_id=parent.id, status="SUSPENDED")
    for count in (1, 2):
        assert len(turns()) == count
        dbos.send(holders.get().pk, None)
    testing.drain()
    assert parent.status() == "SUCCESS"


elsewhere = dbos.Queue("overlap")


@dbos.step(queue=elsewhere)
def pay(label):
    if not marks("mended"):
        raise OSError
    note("turns", label)


@dbos.workflow(exclusive=True)
def pay_out(wallet, how):
    return pay("paid") if how == "step" else dbos.map(pay, ["paid"], concurrency=how)


@pytest.mark.parametrize("how", ["step", None, 1])
@pytest.mark.parametrize("again", [dbos.resume, dbos.retry])
def test_queued_steps_and_items_wait_until_their_caller_has_the_lock_again(wallet, how, again):
    testing.drain()
    if again is dbos.resume:
        dbos.queues.pause("overlap")
    first = pay_out.start(wallet, how)
    testing.drain()
    dbos.cancel(first)  # One that has failed stays as it is.
    dbos.queues.resume("overlap")
    holder = wallet.hold.start("holder")
    note("mended")
    testing.drain()
    again(first)
    assert turns() == ["holder"]
    dbos.send(holder, None)
    assert turns() == ["holder", "paid"]
    assert first.status() == "SUCCESS"


@dbos.step(timeout=0.05)
def overrun(name):
    gate(name)


@dbos.step
def linger(name):
    gate(name)


@dbos.workflow(exclusive=True)
def leave_work(wallet, how):
    if how == "delete":
        linger(how)
    elif how == "delete caller":
        linger.using(queue=elsewhere)(how)
    try:
        overrun(how)
    except dbos.StepTimeout:
        if how == "fail":
            raise
        if how != "return":
            dbos.recv()


def test_the_lock_is_kept_until_a_step_that_was_left_running_has_returned(worker):
    ways = ["return", "fail", "cancel", "delete idle", "delete", "delete caller"]
    wallets = {how: Wallet.objects.create() for how in ways}
    first = {how: leave_work.start(wallets[how], how) for how in ways}
    following = [wallets[how].visit.start(how) for how in ways]
    for how in ways:
        wait_at_gate(how)
    for how in ways[:4]:
        wait_until(lambda how=how: first[how].status() != "PENDING" and has_timed_out(first[how]))
    dbos.cancel(first["cancel"])
    dbos.delete_many([first["delete idle"], first["delete"]])
    dbos.delete(first["delete caller"], children=True)
    for _ in range(3):
        result(Wallet.objects.create().visit.start("other"))
    assert marks("turns") == ["other"] * 3
    for how in ways:
        open_gate(how)
    assert [result(handle) for handle in following] == ways
    # Nothing is left to say whom the deleted workflows were about.
    left = WorkflowStatus.objects.filter(pk__startswith="unlock-")
    assert list(left.values_list("parent_workflow_id", "queue_partition_key")) == [(None, None)] * 3


def has_timed_out(handle):
    return handle.status() != "ENQUEUED" and row(handle).steps.exists()
