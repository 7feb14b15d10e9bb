"""Defining, starting and running workflows, on the test's own connection."""

import uuid
from datetime import timedelta
from decimal import Decimal

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.utils import timezone

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import OperationOutput, WorkflowStatus
from tests.app.models import Account
from tests.support.common import book, marks, note, row

pytestmark = pytest.mark.django_db


@dbos.workflow
def add(a, b=1):
    return note("a", a) + book("b", b)


@dbos.workflow
def echo(value=None):
    return value


class Declined(Exception):
    def __init__(self, code, *, amount):
        super().__init__(f"declined: {code}")
        self.amount = amount


@dbos.step
def decline():
    raise Declined("stolen", amount=Decimal("1.50"))


def test_a_workflow_runs_and_records_its_steps():
    handle = add.start(2, b=3)
    assert (handle.created, handle.status()) == (True, "ENQUEUED")
    assert testing.drain() == 1
    assert handle.result() == 5
    assert [(s.function_id, s.function_name, s.output) for s in handle.steps()] == [
        (1, "note", 2),
        (2, "book", 3),
    ]
    assert [s.function_id for s in handle.steps(limit=1, offset=1)] == [2]
    assert row(handle).name == "tests.engine.test_workflows.add"
    assert [step.function_name for step in row(handle).steps.all()] == ["note", "book"]
    assert OperationOutput.objects.filter(workflow_uuid=handle.id).count() == 2
    assert uuid.UUID(handle.id).version == 7


def test_a_rolled_back_start_leaves_nothing():
    with transaction.atomic():
        handle = add.start(1)
        transaction.set_rollback(True)
    with pytest.raises(dbos.WorkflowNotFound, match=handle.id):
        handle.status()
    assert testing.drain() == 0


def test_an_id_is_returned_or_rejected():
    first = echo.using(id="one").start(1)
    again = echo.using(id="one").start(2)
    assert (first.created, again.created, again.id) == (True, False, "one")
    with pytest.raises(dbos.WorkflowExists, match="'one' is taken"):
        echo.using(id="one", id_reuse="reject").start(3)
    with pytest.raises(dbos.WorkflowExists, match=r"belongs to the .*echo"):
        add.using(id="one").start(4)
    testing.drain()  # The refusals left this transaction usable.
    assert again.result() == 1


def test_start_many_keeps_order_across_batches():
    handles = echo.using(attributes={"batch": 1}).start_many((n,) for n in range(2500))
    stored = WorkflowStatus.objects.filter(attributes={"batch": 1}).order_by("position")
    assert [h.id for h in handles] == list(stored.values_list("pk", flat=True))
    assert echo.start_many([]) == []


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (add.start, "missing a required argument: 'a'"),
        (lambda: add.start(1, c=2), "unexpected keyword argument 'c'"),
        (lambda: add.start(object()), "object"),
        (lambda: add.start(User(pk=1)), "unsaved"),
        (lambda: add.using(id=""), "workflow id is empty"),
        (lambda: add.using(id="x" * 256), "limit is 255"),
        (lambda: add.using(id="a\0b"), "NUL"),
        (lambda: add.using(id="\ud800"), "surrogate"),
        (lambda: add.using(id=1.5), "must be a string"),
        (lambda: add.using(ids="x"), "no option 'ids'"),
        (lambda: add.using(id_reuse="never"), "'return' or 'reject'"),
        (lambda: add.using(delay=-1), "between zero"),
        (lambda: add.using(delay=float("nan")), "between zero"),
        (lambda: add.using(timeout="1h"), "seconds or a timedelta"),
        (lambda: add.using(timeout=timezone.now().replace(tzinfo=None)), "no time zone"),
        (lambda: add.using(priority=2**31), "whole number"),
        (lambda: add.using(subject=User()), "saved model instance"),
        (lambda: add.using(attributes=[1]), "must be a dict"),
        (lambda: add.using(attributes={"a": "\0"}), "attributes"),
        (lambda: add.using(queue="defautl").start(1), "Did you mean 'default'"),
        (lambda: add.start_many([1, 2]), "tuple of arguments"),
        (lambda: add.start_many([(1,), ()]), "missing a required argument"),
        (lambda: add.using(id="x").start_many([(1,)]), "one id"),
    ],
)
def test_bad_starts_are_refused_with_the_cause(start, message):
    with pytest.raises(ValueError, match=message) as caught:
        start()
    assert isinstance(caught.value, dbos.WorkflowError)
    assert not WorkflowStatus.objects.exists()


def test_missing_tables_name_the_fix():
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE dbos_workflow_status RENAME TO gone")
    with pytest.raises(dbos.SetupError, match=r"manage\.py migrate"), transaction.atomic():
        add.start(1)


def test_calling_a_workflow_outside_one_names_start():
    with pytest.raises(dbos.UsageError, match=r"\.start\("):
        add(1)


def test_a_name_cannot_be_used_twice():
    with pytest.raises(ValueError, match="both use the workflow name"):
        dbos.workflow(lambda: None, name=add.name)


def test_named_reaches_a_workflow_here_or_elsewhere():
    assert testing.run(dbos.named(add.name), 4) == 5
    elsewhere = dbos.named("billing.renew").start(1, anything=2)
    assert testing.drain() == 0
    assert elsewhere.status() == "ENQUEUED"


def test_first_run_and_replay_see_the_same_values_and_exceptions():
    seen = []

    @dbos.workflow
    def look():
        value = dbos.step(lambda: {1: (Decimal("2.0"), {3}), "t": timedelta(1)}, name="v")()
        try:
            decline()
        except Declined as error:
            seen.append((value, str(error), error.amount, dbos.now(), dbos.random(), dbos.uuid()))
        dbos.sleep(10)

    testing.run(look)
    assert len(seen) == 2
    assert seen[0] == seen[1]
    assert seen[0][:3] == (
        {1: (Decimal("2.0"), {3}), "t": timedelta(1)},
        "declined: stolen",
        Decimal("1.50"),
    )


def test_a_failure_reaches_the_handle_with_its_type_and_place():
    @dbos.workflow
    def fail():
        decline()

    handle = fail.start()
    testing.drain()
    with pytest.raises(Declined, match="stolen"):
        handle.result()
    assert handle.why() == "Failed with Declined in the step decline."


def test_a_query_in_a_body_is_refused_with_the_fix():
    @dbos.workflow
    def query():
        return Account.objects.count()

    with pytest.raises(dbos.UsageError, match=r"Move the query into a @dbos\.transaction"):
        testing.run(query)


def test_body_only_calls_are_refused_elsewhere():
    @dbos.workflow
    def sleep_in_step():
        dbos.step(dbos.sleep, name="nap")(1)

    with pytest.raises(dbos.UsageError, match="not outside a workflow"):
        dbos.sleep(1)
    with pytest.raises(dbos.UsageError, match="not in a step"):
        testing.run(sleep_in_step)


def test_a_wait_in_an_open_transaction_is_refused_only_if_it_would_block():
    handle = echo.start(1)
    with pytest.raises(dbos.UsageError, match="open transaction"):
        handle.result(timeout=5)
    with pytest.raises(TimeoutError):
        handle.result(timeout=0)


def test_a_run_has_a_limit_of_steps(monkeypatch):
    monkeypatch.setattr("dbos_django.engine.durable_call.MAX_STEPS", 3)

    @dbos.workflow
    def endless():
        while True:
            note("again")

    with pytest.raises(dbos.LimitExceeded, match="continue_as_new"):
        testing.run(endless)
    assert len(marks("again")) == 3


def test_a_body_has_no_idempotency_key():
    with pytest.raises(dbos.UsageError, match="belongs to one step"):
        testing.run(dbos.workflow(lambda: dbos.current().idempotency_key, name="keyless"))


def test_handles_of_one_workflow_are_equal():
    assert len({echo.using(id="a", priority=None).start() for _ in range(2)}) == 1


def test_a_decorators_timeout_can_be_a_moment():
    def wait():
        assert dbos.current().aborted.wait(30)
        raise OSError

    @dbos.workflow(timeout=timezone.now() + timedelta(hours=1))
    def bounded():
        with pytest.raises(dbos.StepTimeout):
            dbos.step(wait, timeout=dbos.now())()
        dbos.recv()

    with pytest.raises(dbos.DeadlineExceeded):
        testing.run(bounded)
