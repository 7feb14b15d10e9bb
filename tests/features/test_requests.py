"""Asking a running workflow, under the test helpers."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import Notification
from tests.app.models import Account
from tests.support.common import book, marks, step_names

pytestmark = pytest.mark.django_db

UPGRADE = dbos.Request[str, Decimal]("upgrade")
PRICES = {"gold": Decimal("9.50"), "silver": Decimal("4.50")}
DAY = timedelta(days=1)


def answer(request):
    if request.value in PRICES:
        book("plan", request.value)
        request.reply(PRICES[request.value])
    else:
        request.reject(ValueError(f"There is no plan {request.value}."))


@dbos.workflow
def account(requests=1, busy_for=0, thinks_for=0):
    dbos.sleep(busy_for)
    for _ in range(requests):
        request = dbos.recv(UPGRADE)
        dbos.sleep(thinks_for)
        answer(request)


@dbos.workflow
def endless():
    answer(dbos.recv(UPGRADE))
    dbos.continue_as_new()


@dbos.workflow
def customer(id, plan="gold", timeout=None):
    return dbos.ask(id, plan, UPGRADE, timeout)


def test_ask_returns_the_reply_and_raises_the_rejection():
    handle = account.start(2)
    with pytest.raises(ValueError, match="no plan tin"):
        dbos.ask(handle, "tin", UPGRADE)
    assert dbos.ask(handle, "gold", UPGRADE, timeout=3) == Decimal("9.50")
    assert (handle.status(), marks("plan")) == ("SUCCESS", ["gold"])
    testing.assert_replays(handle)


def test_a_request_that_times_out_is_never_acted_on():
    handle = account.start(busy_for=60)
    with pytest.raises(dbos.WaitTimeout, match="withdrawn"):
        dbos.ask(handle, "gold", UPGRADE, timeout=3, idempotency_key="click")
    testing.advance(DAY)
    assert marks("plan") == []
    assert dbos.ask(handle, "silver", UPGRADE, idempotency_key="click") == PRICES["silver"]


def test_a_request_expires_even_if_its_caller_cannot_withdraw_it():
    handle = account.start(busy_for=60)
    caller = customer.start(handle.id, timeout=3)
    testing.drain()
    assert "the answer of" in caller.why()
    dbos.delete(caller)
    testing.advance(DAY)  # It would not end if the expired request kept waking the workflow.
    assert (handle.status(), marks("plan")) == ("SUSPENDED", [])


def test_a_late_answer_is_got_by_asking_again():
    handle = account.start(2, thinks_for=60)
    with pytest.raises(dbos.OutcomeUnknown, match="same idempotency_key"):
        dbos.ask(handle, "gold", UPGRADE, timeout=3, idempotency_key="click")
    assert dbos.ask(handle, "gold", UPGRADE, idempotency_key="click") == PRICES["gold"]
    dbos.cancel(handle)
    assert dbos.ask(handle, "silver", UPGRADE, 0, "click") == PRICES["gold"]
    assert marks("plan") == ["gold"]


def test_a_key_of_another_message_is_refused():
    handle = account.start(2)
    dbos.send(handle, "hello", "other", idempotency_key="sent")
    dbos.ask(handle, "gold", UPGRADE, idempotency_key="asked")
    for request, key in [(UPGRADE, "sent"), (dbos.Request("other"), "asked")]:
        with pytest.raises(dbos.InvalidArgument, match="another key"):
            dbos.ask(handle, "gold", request, idempotency_key=key)


def test_mistakes_are_refused_before_anything_is_sent():
    handle = account.start()
    with pytest.raises(dbos.WorkflowNotFound):
        dbos.ask("nobody", "gold", UPGRADE)
    with pytest.raises(dbos.InvalidArgument, match=r"takes a dbos\.Request"):
        dbos.ask(handle, UPGRADE, "gold")
    with pytest.raises(dbos.InvalidArgument, match="timeout"):
        dbos.ask(handle, "gold", UPGRADE, timeout="soon")
    with pytest.raises(dbos.SerializationError):
        dbos.ask(handle, object(), UPGRADE)
    with transaction.atomic(), pytest.raises(dbos.UsageError, match="non_atomic_requests"):
        dbos.ask(handle, "gold", UPGRADE, timeout=3)
    customer.using(id="me").start("me")
    lonely = customer.start("nobody")
    testing.drain()
    with pytest.raises(dbos.SelfTarget):
        dbos.handle("me").result()
    with pytest.raises(dbos.WorkflowNotFound):
        lonely.result()
    assert not Notification.objects.exists()


def test_a_test_is_told_of_a_request_that_can_never_be_answered():
    @dbos.workflow
    def deaf():
        dbos.recv("other")

    with pytest.raises(AssertionError, match="Waiting for a message on the topic 'other'"):
        dbos.ask(deaf.start(), "gold", UPGRADE)


def test_a_workflow_that_ends_without_taking_a_request_says_so_at_once():
    done = account.start(0)
    for _ in ("as it ends", "after it has ended"):
        with pytest.raises(dbos.WorkflowEnded, match="ended as SUCCESS") as caught:
            dbos.ask(done, "gold", UPGRADE)
        assert isinstance(caught.value, dbos.WaitTimeout)

    busy = account.start(busy_for=60)
    caller = customer.start(busy.id)
    testing.drain()
    dbos.cancel(busy)
    testing.drain()
    with pytest.raises(dbos.WorkflowEnded, match="ended as CANCELLED"):
        caller.result()
    dbos.resume(busy)
    testing.advance(DAY)
    assert marks("plan") == []
    dbos.retry(caller)
    testing.drain()
    assert (caller.result(), marks("plan")) == (PRICES["gold"], ["gold"])


def test_a_workflow_that_ends_after_taking_a_request_leaves_its_outcome_unknown():
    handle = account.start(2, thinks_for=60)
    caller = customer.start(handle.id)
    testing.drain()
    dbos.cancel(handle)
    testing.drain()
    with pytest.raises(dbos.OutcomeUnknown, match="ended as CANCELLED"):
        caller.result()
    dbos.resume(handle)
    dbos.retry(caller)
    testing.advance(DAY)
    assert (caller.result(), marks("plan")) == (PRICES["gold"], ["gold"])


def test_a_waiting_body_is_told_when_the_workflow_is_deleted():
    handle = account.start(busy_for=60)
    caller = customer.start(handle.id)
    testing.drain()
    dbos.delete(handle)
    testing.drain()
    with pytest.raises(dbos.WorkflowNotFound):
        caller.result()


def test_a_body_asks_with_one_checkpoint_and_withdraws_at_its_timeout():
    handle = account.start(busy_for=60, thinks_for=60)
    hasty, patient = customer.start(handle.id, "silver", 3), customer.start(handle.id)
    testing.advance(DAY)
    with pytest.raises(dbos.WaitTimeout):
        hasty.result()
    assert (patient.result(), step_names(patient)) == (PRICES["gold"], ["DBOS.ask"])
    assert marks("plan") == ["gold"]


def test_a_step_can_ask_but_a_transaction_step_cannot():
    def quote(id):
        return dbos.ask(id, "gold", UPGRADE, timeout=3)

    @dbos.workflow
    def through_steps(id):
        with pytest.raises(dbos.UsageError, match="@transaction"):
            dbos.transaction(quote)(id)
        return dbos.step(quote)(id)

    assert testing.run(through_steps, account.start().id) == PRICES["gold"]


def test_a_crash_on_either_side_changes_nothing():
    @dbos.workflow
    def both():
        other = account.start(2, thinks_for=1)
        prices = [dbos.ask(other, plan, UPGRADE, timeout=DAY) for plan in PRICES]
        other.result()
        return prices

    def ask(handle):
        book("price", str(dbos.ask(handle, "gold", UPGRADE)))

    testing.assert_crash_safe(both, observe=lambda: marks("plan"))
    testing.assert_crash_safe(
        account, after_start=ask, observe=lambda: marks("plan") + marks("price")
    )


def test_select_takes_a_request_only_if_it_wins():
    @dbos.workflow
    def desk():
        while True:
            match dbos.select(dbos.message("close"), UPGRADE, dbos.message(dbos.Request("ping"))):
                case 1, request:
                    answer(request)
                case 2, request:
                    request.reply("pong")
                case _:
                    return

    handle = desk.start()
    assert dbos.ask(handle, "gold", UPGRADE) == PRICES["gold"]
    assert dbos.ask(handle, None, dbos.Request("ping")) == "pong"
    dbos.send(handle, None, "close")
    with pytest.raises(dbos.WorkflowEnded):
        dbos.ask(handle, "silver", UPGRADE)


def test_async_bodies_steps_and_views():
    @dbos.workflow
    async def doubler():
        for _ in range(4):
            _, request = await dbos.aselect(UPGRADE, dbos.timer(DAY))
            await (
                request.areply(2 * request.value) if request.value else request.areject(OSError())
            )

    @dbos.step
    async def in_step(id):
        return await dbos.aask(id, 4, UPGRADE)

    @dbos.workflow
    async def asker(id):
        both = await asyncio.gather(dbos.aask(id, 1, UPGRADE), dbos.aask(id, 2, UPGRADE))
        return [*both, await in_step(id)]

    handle = doubler.start()
    caller = asker.start(handle.id)
    testing.drain()
    assert caller.result() == [2, 4, 8]
    with pytest.raises(OSError, match=r"^$"):
        async_to_sync(dbos.aask)(handle, 0, UPGRADE)


def test_a_request_can_be_passed_on_and_only_its_first_answer_counts():
    @dbos.transaction
    def in_step(request):
        return request.reply("from a step")

    @dbos.workflow
    def helper(request):
        return [in_step(request), request.reply("again"), request.reject(ValueError())]

    @dbos.workflow
    def front(request=None):
        if request is None:
            dbos.continue_as_new(dbos.recv(UPGRADE))
        return helper(request)

    handle = front.start()
    assert dbos.ask(handle, "gold", UPGRADE) == "from a step"
    assert handle.result() == [True, False, False]


def test_model_instances_travel_as_references():
    @dbos.step
    def parent_of(child):
        return child.parent

    @dbos.workflow
    def family():
        _, request = dbos.select(UPGRADE)
        request.reply(parent_of(request.value))

    child = Account.objects.create(name="Bo", parent=Account.objects.create(name="Ada"))
    parent = dbos.ask(family.start(), child, UPGRADE)
    assert (type(parent), parent.name) == (Account, "Ada")


def test_a_rejection_cannot_pass_for_a_withdrawal():
    @dbos.workflow
    def impatient():
        request = dbos.recv(UPGRADE)
        with pytest.raises(dbos.InvalidArgument, match="takes an exception"):
            request.reject("no")
        request.reject(dbos.WaitTimeout("The bank is slow."))

    with pytest.raises(dbos.RemoteError, match="The bank is slow") as caught:
        dbos.ask(impatient.start(), "gold", UPGRADE)
    assert not isinstance(caught.value, dbos.WaitTimeout)


def test_messages_and_requests_can_share_a_topic():
    @dbos.workflow
    def mixed():
        sent = dbos.recv(UPGRADE)
        return sent.value, sent.reply("to nobody"), dbos.recv("upgrade")

    handle = mixed.start()
    dbos.send(handle, "silver", "upgrade")
    with pytest.raises(dbos.OutcomeUnknown):
        dbos.ask(handle, "gold", UPGRADE)
    assert handle.result() == ("silver", False, "gold")


def test_answers_outlive_continue_as_new_but_do_not_pile_up():
    handle = endless.start()
    for _ in range(10):
        assert dbos.ask(handle, "gold", UPGRADE) == PRICES["gold"]
        with pytest.raises(dbos.WaitTimeout):
            dbos.ask(handle, None, dbos.Request("unheard"), timeout=1)
        assert testing.drain() == 0
        assert Notification.objects.count() <= 2
    caller = customer.start(handle.id)
    testing.drain()
    assert caller.result() == PRICES["gold"]


def test_a_caller_that_wakes_late_still_learns_that_its_request_was_not_taken():
    @dbos.workflow
    def restless():
        dbos.recv("again")
        dbos.continue_as_new()

    handle = restless.start()
    dbos.queues.create("held")
    caller = customer.using(queue="held").start(handle.id, timeout=3)
    testing.drain()
    dbos.queues.pause("held")
    testing.advance(3 * DAY)
    dbos.send(handle, None, "again")
    testing.drain()
    dbos.queues.resume("held")
    testing.drain()
    with pytest.raises(dbos.WaitTimeout, match="withdrawn"):
        caller.result()


def test_the_answer_to_a_key_is_kept_for_a_day_and_the_key_for_good():
    handle = endless.start()
    for key in ["first", "second", "first"]:
        assert dbos.ask(handle, "gold", UPGRADE, idempotency_key=key) == PRICES["gold"]
    testing.advance(1.1 * DAY)
    dbos.ask(handle, "silver", UPGRADE)
    assert Notification.objects.exclude(answer=None).count() == 1
    with pytest.raises(dbos.OutcomeUnknown, match="no longer has its answer"):
        dbos.ask(handle, "gold", UPGRADE, idempotency_key="first")
    assert marks("plan") == ["gold", "gold", "silver"]


def test_a_fork_gets_the_requests_that_were_taken_and_answers_only_its_own_callers():
    handle = account.start(3, thinks_for=60)
    dbos.ask(handle, "gold", UPGRADE, idempotency_key="click")
    taken, waiting = customer.start(handle.id, "silver"), customer.start(handle.id, "gold", 3)
    testing.drain()
    dbos.queues.create("held")
    dbos.queues.pause("held")
    dbos.resume(handle, queue="held")
    fork = dbos.fork(handle, queue="default")
    testing.advance(DAY)
    assert marks("plan") == ["gold", "gold", "silver"]
    assert (fork.status(), taken.status(), waiting.status()) == ("SUSPENDED", "SUSPENDED", "ERROR")
    assert dbos.ask(fork, "tin", UPGRADE, 0, "click") == PRICES["gold"]


def test_a_rewind_takes_a_request_again_and_answers_it_anew(monkeypatch):
    handle = account.start()
    dbos.ask(handle, "gold", UPGRADE, timeout=3, idempotency_key="click")
    testing.advance(2 * DAY)
    monkeypatch.setitem(PRICES, "gold", Decimal(1))
    dbos.rewind(handle, queue="default")
    assert dbos.ask(handle, "gold", UPGRADE, timeout=3, idempotency_key="click") == 1
    assert marks("plan") == ["gold", "gold"]
