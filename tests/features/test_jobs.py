"""Steps that are started by themselves, as jobs."""

from datetime import datetime

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

import dbos_django as dbos
from dbos_django import testing
from dbos_django.engine import definitions
from tests.app.models import Account
from tests.support.commands import run
from tests.support.common import book, mark, marks, note, row, step_names
from tests.support.lifecycle import own_registry  # noqa: F401
from tests.support.wallets import Wallet

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("own_registry")]

metered = dbos.Queue("jobs.metered", rate_limit=(2, 1000))
locked = dbos.Queue("jobs.locked", partition_concurrency=1)


@dbos.step(retries=2, retry_delay=100, backoff=1, jitter=False)
def deliver(key: str, failures: int = 0):
    here = dbos.current()
    mark("attempts", [key, here.attempt, here.idempotency_key])
    if here.attempt <= failures:
        raise ConnectionError(key)
    return key


@dbos.step(name="jobs.double", aliases=["jobs.twice"])
async def double(n):
    return 2 * n


def attempts():
    return [f"{key}{number}" for key, number, _ in marks("attempts")]


def test_a_job_is_a_workflow_of_one_step_with_its_retries():
    handle = deliver.using(id="job", attributes={"a": 1}).start("a", failures=2)
    testing.advance(150)
    assert "attempt 3 of the step deliver" in handle.why()
    testing.advance(100)
    assert (handle.result(), step_names(handle)) == ("a", ["deliver"])
    assert (row("job").name, row("job").attributes) == (f"{__name__}.deliver", {"a": 1})
    assert attempts() == ["a1", "a2", "a3"]
    assert len({key for *_, key in marks("attempts")}) == 1


def test_every_way_to_start_a_workflow_starts_a_step():
    handles = [
        *double.start_many([(1,), (2,)]),
        async_to_sync(double.astart)(3),
        *async_to_sync(double.astart_many)([(4,)]),
        dbos.named("jobs.twice").start(5),
    ]
    for n in (0, 6):
        last = double.debounce("key", 60).start(n)
    testing.advance(60)
    assert dbos.gather([*handles, last]) == [2, 4, 6, 8, 10, 12]
    assert testing.run(double, 7) == 14
    with pytest.raises(dbos.BadSignature):
        double.start()


def test_a_job_starts_with_its_transaction_and_survives_crashes():
    with transaction.atomic():
        book.start("lost")
        transaction.set_rollback(True)
    assert testing.drain() == 0
    testing.assert_crash_safe(book, "once", observe=lambda: marks("once"))
    testing.assert_crash_safe(deliver, "a", 2)


def test_a_failed_job_is_retried_and_can_be_mocked():
    handle = deliver.start("a", failures=9)
    testing.advance(300)
    assert (row(handle).error_type, row(handle).failed_step) == ("ConnectionError", "deliver")
    with testing.mock_step(deliver, side_effect=[OSError, OSError, "mended"]):
        dbos.retry(handle)
        testing.advance(300)
    assert handle.result() == "mended"


def test_each_attempt_of_a_job_counts_against_the_rate_limit():
    deliver.using(queue=metered).start("a", failures=2)
    testing.advance(900)
    assert attempts() == ["a1", "a2"]
    testing.advance(200)
    assert attempts() == ["a1", "a2", "a3"]


def test_a_job_holds_no_place_between_attempts():
    deliver.using(queue=locked, partition=1).start_many([("a", 1), ("b", 0)])
    testing.advance(100)
    assert attempts() == ["a1", "b1", "a2"]


def test_a_step_is_scheduled_in_code_or_at_run_time():
    @dbos.schedule("0 * * * *")
    @dbos.step
    def hourly(tick: datetime, label="declared"):
        mark("ticks", [label, tick.minute])

    dbos.schedules.create("jobs.made", hourly, "0 * * * *", args=["made"])
    testing.advance(3600)
    assert sorted(marks("ticks")) == [["declared", 0], ["made", 0]]


def test_a_job_gets_fresh_instances_and_its_successor_is_not_its_child():
    @dbos.step
    def greet(account, more):
        mark("names", account.name)
        return greet.start(account, False) if more else None

    account = Account.objects.create(name="old")
    first = greet.start(account, True)
    Account.objects.update(name="new")
    testing.drain()
    assert marks("names") == ["new", "new"]
    assert row(first.result()).parent_workflow_id is None
    assert len(dbos.list_workflows(subject=account)) == 2


def test_a_models_step_is_started_debounced_queued_and_mapped_for_its_own_row():
    @dbos.workflow
    def top_up(wallet, other):
        dbos.compensate(wallet.add.using(queue=locked, partition=1), -1000)
        wallet.add.using(queue=locked, partition=1)(100)
        dbos.map(wallet.add, [10, 20], concurrency=1)
        note("balances", dbos.map(Wallet.read, [wallet, other]))
        raise ValueError

    ann, bob = (Wallet.objects.create(owner=name) for name in ("Ann", "Bob"))
    ann.add.start(1)
    for wallet, amount in ((ann, 999), (ann, 2), (bob, 5)):
        wallet.add.debounce("key", 10).start(amount)
    testing.advance(10)
    top_up.start(ann, bob)
    testing.drain()
    assert marks("balances") == [[133, 5]]
    assert testing.run(ann.read) == -867


def test_the_command_starts_a_step_but_prefers_a_workflow_with_the_same_last_name():
    run("start test_jobs.deliver 7 0 --id job")
    dbos.workflow(name="other.deliver")(lambda: "workflow")
    run("start deliver --id flow")
    testing.drain()
    assert dbos.gather([dbos.handle("job"), dbos.handle("flow")]) == ["7", "workflow"]


def test_a_step_that_a_worker_could_not_find_is_refused():
    def first(): ...
    def second(): ...

    twins = [dbos.step(fn, name="jobs.twin") for fn in (first, second, first)]
    before = dbos.step(first, name="jobs.taken")
    workflow = dbos.workflow(second, name="jobs.taken")
    for step in (*twins, before, dbos.step(first, name="jobs.taken")):
        with pytest.raises(dbos.InvalidArgument, match="name= of its own"):
            step.start()
    assert "jobs.twin" not in definitions.workflows
    assert definitions.workflows["jobs.taken"] is workflow.definition

    @dbos.workflow
    def in_place():
        dbos.step(first).start()

    with pytest.raises(dbos.InvalidArgument, match="top of a module"):
        testing.run(in_place)
