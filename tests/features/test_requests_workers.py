"""Asking a workflow that a real worker runs: races, locks and a crash."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import Notification
from tests.support.common import book, gate, marks, open_gate, result, wait_at_gate
from tests.support.workers import set_lease

DOUBLE = dbos.Request[int, int]("double")


@dbos.workflow
def doubler():
    for _ in range(5):
        request = dbos.recv(DOUBLE)
        if request.value == "hold":
            gate("reply")
        book("doubled", request.value)
        request.reply(2 * request.value)
    dbos.continue_as_new()


@dbos.step
def ask_in_step(id, number):
    return dbos.ask(id, number, DOUBLE, timeout=30)


@dbos.workflow
def asker(id):
    return [dbos.ask(id, "hold", DOUBLE), ask_in_step(id, 2)]


def in_thread(fn, *args):
    try:
        return fn(*args)
    finally:
        connection.close()


def test_a_request_is_either_withdrawn_or_acted_on_once(worker):
    handle, chance = doubler.start(), random.Random(1)

    def attempt(number):
        try:
            return dbos.ask(handle, number, DOUBLE, chance.uniform(0, 0.02), number)
        except dbos.WaitTimeout:
            return None
        except dbos.OutcomeUnknown:
            return dbos.ask(handle, number, DOUBLE, 30, number)

    def attempts(first):
        return {number: attempt(number) for number in range(first, first + 40)}

    assert dbos.ask(handle, 0, DOUBLE, timeout=30) == 0
    with ThreadPoolExecutor(3) as pool:
        batches = pool.map(in_thread, [attempts] * 3, [100, 200, 300])
        answers = {n: answer for batch in batches for n, answer in batch.items() if answer}
        clicks = pool.map(in_thread, [lambda: dbos.ask(handle, 1, DOUBLE, 30, "click")] * 3)
        assert list(clicks) == [2, 2, 2]
    assert all(answer == 2 * number for number, answer in answers.items())
    assert sorted(marks("doubled")) == [0, 1, *sorted(answers)]


def test_a_crash_between_take_and_reply_loses_no_answer(start_worker):
    first, handle = start_worker(), doubler.start()
    caller = asker.start(handle.id)
    wait_at_gate("reply")
    first.kill()
    set_lease(first, 0)
    open_gate("reply")
    start_worker()
    assert result(caller) == ["holdhold", 4]
    assert marks("doubled") == ["hold", 2]


def test_a_caller_does_not_wait_for_a_take_that_has_not_committed(transactional_db, monkeypatch):
    handle = doubler.start()

    def lock_the_request(*args):
        """Stands for a worker that has frozen while it takes the request."""
        taker.submit(taking.__enter__).result()
        taker.submit(lambda: Notification.objects.update(consumed=True)).result()

    with ThreadPoolExecutor(1) as taker:
        taking = transaction.atomic()
        monkeypatch.setattr("dbos_django.features.requests.run_in_test", lock_the_request)
        try:
            with pytest.raises(dbos.OutcomeUnknown):
                dbos.ask(handle, 1, DOUBLE, timeout=0.01)
        finally:
            taker.submit(lambda: connection.close()).result()  # noqa: PLW0108


def test_without_a_transaction_the_helpers_run_only_what_they_have_run_before(transactional_db):
    handle = doubler.start()
    with pytest.raises(dbos.WaitTimeout):
        dbos.ask(handle, 1, DOUBLE, timeout=0.02)
    testing.drain()
    assert (dbos.ask(handle, 2, DOUBLE), marks("doubled")) == (4, [2])
