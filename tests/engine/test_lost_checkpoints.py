"""G13: each kind of write stops a run whose latest checkpoint the database has lost."""

import asyncio
from contextvars import Context

import pytest
from django.db import connection, transaction

import dbos_django as dbos
from dbos_django.db.ownership import LatestCheckpoints
from dbos_django.models import StepAttempt
from tests.app.models import Effect
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    note,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_until,
)


def lose_debit():
    """What a failover to a standby that is behind does."""
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("DELETE FROM dbos_operation_outputs WHERE function_name = 'book'")
        Effect.objects.filter(key="debit").delete()


@dbos.workflow
def child():
    book("child")


@dbos.transaction(isolation="serializable")
def serializable():
    mark("credit", len(marks("debit")))


@dbos.step
def starting_from_a_step():
    gate.definition.fn("lost")
    child.start()
    mark("credit", len(marks("debit")))


def pausing(then):
    def body():
        # The body stands here with no step of its own, so its next write is the first to follow.
        Context().run(gate.definition.fn, "lost")
        return then()

    return body


NEXT_WRITES = {
    "checkpoint": lambda: gate("lost"),
    "transaction": pausing(lambda: book("paid")),
    "serializable": pausing(serializable),
    "child": pausing(child.start),
    "stream": pausing(lambda: dbos.write_stream("s", 1)),
    "event": pausing(lambda: dbos.set_event("k", 1)),
    "message": pausing(lambda: dbos.send(dbos.current().workflow_id, 1)),
    "suspend": pausing(lambda: dbos.recv(timeout=0.2, default=None)),
    "ending": pausing(lambda: None),
    "step's call": starting_from_a_step,
}


@dbos.workflow
def transfer(kind):
    book("debit")
    NEXT_WRITES[kind]()


@pytest.mark.parametrize("kind", NEXT_WRITES)
def test_the_next_write_notices(worker, kind):
    handle = transfer.start(kind)
    wait_at_gate("lost")
    lose_debit()
    open_gate("lost")
    result(handle)
    assert len(marks("debit")) == 1
    assert 0 not in marks("credit")
    assert row(handle).claims >= 2
    assert (row(handle).recovery_attempts, StepAttempt.objects.exclude(error=None).count()) == (
        0,
        0,
    )


@dbos.workflow
async def gathered():
    await asyncio.gather(book("debit"), gate("lost"))
    await note("credit")


def test_a_siblings_later_checkpoint_does_not_hide_the_loss(worker):
    handle = gathered.start()
    wait_at_gate("lost")
    wait_until(lambda: marks("debit"))
    lose_debit()
    open_gate("lost")
    result(handle)
    assert len(marks("debit")) == 1


def test_a_write_vouches_only_for_what_it_checked():
    latest = LatestCheckpoints()
    latest.replace([], 1)
    latest.replace([1], 2)
    latest.replace([1], 3)  # It was sent before 2 had committed.
    assert latest == [2, 3]
    latest.replace([2, 3], 4)
    assert latest == [4]
