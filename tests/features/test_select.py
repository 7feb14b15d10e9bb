"""Thousands of races between a waker and a workflow that is about to suspend, with seeded timing.

Nothing here has a timeout, so a lost wake-up leaves a workflow unfinished.
"""

import asyncio
import random
import time

import pytest
from django.db import transaction

import dbos_django as dbos
from dbos_django.models import Notification, Waiter, WakeUp, WorkflowStatus
from tests.support.common import wait_until

PAIRS = 100
ROUNDS = 10


@pytest.fixture
def workers(start_worker, monkeypatch):
    """They linger for about as long as the jitter, so that every order of events comes up."""
    monkeypatch.setattr("dbos_django.engine.suspending._MAX_LINGER_SECONDS", 0.003)
    return [start_worker("--concurrency", "8") for _ in range(2)]


@dbos.step
def jitter(*seed):
    time.sleep(random.Random(repr(seed)).choice([0, 0, 0.001, 0.003, 0.008]))


@dbos.workflow
def player(other, serves):
    received = []
    for number in range(ROUNDS):
        if not serves:
            received.append(dbos.recv())
        jitter(other, number)
        dbos.send(other, number)
        if serves:
            received.append(dbos.recv())
    return received


@dbos.workflow
def publisher(seed):
    for number in range(ROUNDS):
        jitter(seed, number)
        dbos.set_event(f"e{number}", number)
        dbos.write_stream("s", number)
    jitter(seed)
    return seed


@dbos.workflow
def follower(id):
    events = [dbos.get_event(id, f"e{number}") for number in range(ROUNDS)]
    return events, list(dbos.read_stream(id, "s")), dbos.handle(id).result()


@dbos.workflow
def brief(seed):
    jitter(seed)
    return seed


@dbos.workflow
async def chooser(seed):
    """Races a child, a timer and a message, and gives the same account on each replay."""
    me, account = dbos.current().workflow_id, []
    for number in range(ROUNDS):
        child, _ = await asyncio.gather(brief.astart([seed, number]), sender.astart(me, number))
        index, value = await dbos.aselect(child, dbos.timer(0.02), dbos.message(str(number)))
        account.append(await dbos.step(lambda index=index: index, name=f"won by {index}")())
        assert (value if index == 2 else await dbos.arecv(str(number))) == number
    return account


@dbos.workflow
def sender(to, number):
    jitter(number)
    dbos.send(to, number, str(number))


def finished(handles):
    results = dbos.gather(handles, timeout=120)
    wait_until(lambda: not WorkflowStatus.objects.live().exists() and not WakeUp.objects.exists())
    assert not Waiter.objects.exists()
    assert not Notification.objects.filter(consumed=False).exists()
    assert WorkflowStatus.objects.filter(claims__gt=1).exists(), "Nothing suspended"
    return results


def test_each_message_is_received_exactly_once(workers):
    with transaction.atomic():
        handles = [
            player.using(id=f"{me}{n}").start(f"{other}{n}", me == "a")
            for n in range(PAIRS)
            for me, other in ("ab", "ba")
        ]
    assert finished(handles) == [list(range(ROUNDS))] * 2 * PAIRS


def test_event_stream_and_result_waiters_miss_nothing(workers):
    handles = [follower.start(publisher.start(seed).id) for seed in range(PAIRS // 2)]
    numbers = list(range(ROUNDS))
    assert finished(handles) == [(numbers, numbers, seed) for seed in range(PAIRS // 2)]


def test_the_winner_of_a_race_never_changes(workers):
    handles = chooser.start_many((seed,) for seed in range(PAIRS // 2))
    assert all(len(account) == ROUNDS for account in finished(handles))


def test_a_message_from_a_slow_transaction_neither_blocks_nor_is_lost(workers):
    handle = player.using(delay=0.2).start("nobody", False)
    with transaction.atomic():
        dbos.send(handle.id, 0)
        wait_until(lambda: handle.status() == "SUSPENDED", "it to suspend while the send is open")
    with pytest.raises(dbos.WorkflowNotFound, match="nobody"):
        handle.result(30)
