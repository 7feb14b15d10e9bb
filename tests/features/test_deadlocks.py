"""Exclusive workflows that wait for each other's locks."""

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.support.common import wait_until
from tests.support.wallets import Wallet

pytestmark = pytest.mark.django_db


@dbos.workflow(exclusive=True)
def deposit(wallet):
    return wallet.add(1)


@dbos.workflow
def go_between(wallet):
    return deposit(wallet)


@dbos.workflow(exclusive=True)
def transfer(source, target, how="call"):
    dbos.recv()
    if how == "call":
        deposit(target)
    elif how == "indirectly":
        go_between(target)
    elif how == "map":
        dbos.map(deposit, [target], concurrency=1)
    else:
        deposit.start(target).result(timeout=60)
    source.add(-1)


def ring(size, how="call"):
    wallets = [Wallet.objects.create() for _ in range(size)]
    return [transfer.start(wallets[i - 1], wallets[i], how) for i in range(size)]


def release(handles):
    for handle in handles:
        dbos.send(handle, None)


def balances():
    return sorted(Wallet.objects.values_list("balance", flat=True))


@pytest.mark.parametrize(
    ("size", "how"), [(2, "call"), (3, "call"), (2, "indirectly"), (1, "indirectly"), (2, "map")]
)
def test_one_call_of_a_circle_fails_without_running(size, how):
    handles = ring(size, how)
    testing.drain()
    release(handles)
    testing.drain()
    (failed,) = [handle for handle in handles if handle.status() != "SUCCESS"]
    with pytest.raises(dbos.Deadlock, match=r"app\.wallet:.*has not run"):
        failed.result()
    assert balances() == ([-1, *[0] * (size - 2), 1] if size > 1 else [0])
    if size > 1:
        dbos.retry(failed)
        testing.drain()
        assert (failed.status(), balances()) == ("SUCCESS", [0] * size)


def test_a_circle_that_a_timeout_will_end_is_left_alone():
    handles = ring(2, "with a timeout")
    testing.drain()
    release(handles)
    testing.drain()
    assert [handle.status() for handle in handles] == ["SUSPENDED"] * 2


@dbos.workflow(exclusive=True)
def start_and_wait(wallet):
    child = go_between.start(wallet)
    dbos.recv()
    return child.id


def test_a_descendant_may_wait_for_a_lock_whose_holder_does_not_wait_for_it():
    parent = start_and_wait.start(Wallet.objects.create())
    testing.drain()
    release([parent])
    testing.drain()
    assert dbos.Handle(parent.result()).result() == 1


def test_workers_break_each_circle_once(start_worker):
    start_worker()
    start_worker()
    handles = [handle for _ in range(3) for handle in ring(2)]
    wait_until(lambda: all(handle.status() == "SUSPENDED" for handle in handles))
    release(handles)
    ended = WorkflowStatus.objects.filter(name=transfer.name, status__in=["SUCCESS", "ERROR"])
    wait_until(lambda: ended.count() == 6)
    assert ended.filter(status="SUCCESS").count() >= 3
    assert sum(balances()) == 0
