"""The stock Python client's rewind, fork and cancel do what Django's own calls do."""

import asyncio

import pytest
from dbos import error

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import Notification
from tests.support.common import marks, note, row, wait_until
from tests.support.interop import (
    accounts,
    add,
    behind_a_lock,
    client,  # noqa: F401
    connect,  # noqa: F401
    listen,
    parent,
    refused,
    saga,
    schema,  # noqa: F401
    side,
    sql,
    wait_until_parked,
)
from tests.support.redaction import SECRET, redact, run_chatty

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("schema")]


@dbos.workflow
async def everything():
    await dbos.aset_event("stage", "first")
    first = await dbos.arecv("in")
    await asyncio.gather(dbos.awrite_stream("log", first), asyncio.sleep(0))
    await dbos.aset_event("stage", "second")
    second = await dbos.arecv("in")
    await dbos.aclose_stream("log")
    return first, second


def ended(id):
    handle = everything.using(id=id).start()
    for message in "abc":
        dbos.send(id, message, "in")
    testing.drain()
    assert handle.result() == ("a", "b")
    return handle


def stored(id):
    """Everything about a workflow that a restart point decides."""
    queries = [
        "status, completed_at, queue_name, application_version FROM dbos_workflow_status",
        "function_id, output FROM dbos_operation_outputs",
        "function_id, attempt FROM dbos_step_attempts",
        "number, function_id FROM dbos_journal",
        "key, value FROM dbos_workflow_events",
        "function_id, value FROM dbos_workflow_events_history",
        '"offset", value FROM dbos_streams',
        "output FROM dbos_workflow_output",
        "message, consumed, consumed_by_function_id "
        "FROM dbos_notifications, coalesce(destination_uuid) workflow_uuid",
    ]
    return [sql(f"SELECT {query} WHERE workflow_uuid = %s ORDER BY 1", id) for query in queries]


@pytest.mark.parametrize("step", [1, 2, 3, 5, 6, 7])
def test_a_fork_and_a_rewind_leave_the_same_rows_as_djangos(client, step):
    ours, theirs = ended("ours"), ended("theirs")
    forks = dbos.fork("ours", step), dbos.handle(client.fork_workflow("theirs", step).workflow_id)
    assert stored(forks[0].id) == stored(forks[1].id)

    key = row(theirs).run_key
    dbos.rewind("ours", step)
    client.rewind_workflow("theirs", start_step=step)
    assert stored("ours") == stored("theirs")
    assert row(theirs).run_key != key
    testing.drain()
    assert [handle.result() for handle in (ours, theirs, *forks)] == [("a", "b")] * 4


def test_a_rewind_takes_a_queue_and_a_version_and_leaves_the_session_as_it_was(client):
    handle = add.start(1)
    testing.drain()
    with refused("need a partition key"):
        client.rewind_workflow(handle.id, queue_name=accounts.name)
    client.rewind_workflow(handle.id, start_step=9, queue_name=side.name, application_version="v2")
    assert (row(handle).queue_name, row(handle).application_version) == (side.name, "v2")
    assert len(handle.steps()) == 1

    dbos.cancel(handle.id)
    key = row(handle).run_key
    client.resume_workflow(handle.id)
    assert (row(handle).status, row(handle).run_key) == ("ENQUEUED", key)
    dbos.send(handle.id, "unwanted")
    sql("DELETE FROM dbos.notifications")
    assert not Notification.objects.exists()


def test_a_rewind_respects_compensations(client):
    handle = saga.using(id="saga").start()
    testing.drain()
    client.cancel_workflow("saga")
    with refused("'saga-undo' are still running"):
        client.rewind_workflow("saga")
    testing.drain()
    with refused("rewind would reuse step 2 .* have undone"):
        client.rewind_workflow("saga", start_step=3)
    with refused("cannot rewind dbos.undo"):
        client.rewind_workflow("saga-undo")
    client.rewind_workflow("saga", start_step=2)
    dbos.send("saga", "go", "in")
    testing.drain()
    assert (handle.result(), len(marks("done")), len(marks("undone"))) == ("go", 2, 1)


@dbos.workflow
def grandparent():
    note("before", 1)
    return parent.start().id


def test_a_rewind_cancels_the_trees_that_it_starts_anew(client):
    handle = grandparent.start()
    testing.drain()
    middle = handle.result()
    client.rewind_workflow(handle.id, start_step=3)
    testing.drain()
    assert row("child").status == "SUSPENDED"
    client.rewind_workflow(handle.id, start_step=2)
    assert [row(id).status for id in (middle, "child", "child-undo")] == [
        "CANCELLED",
        "CANCELLED",
        "ENQUEUED",
    ]


def test_a_rewind_that_another_has_overtaken_changes_nothing(client):
    handle = add.start(1)
    testing.drain()
    with pytest.raises(error.DBOSException, match="changed status"):
        behind_a_lock(lambda: client.rewind_workflow(handle.id), lambda: dbos.rewind(handle.id, 2))
    assert len(handle.steps()) == 1


def test_a_fork_waits_for_a_message_that_is_being_sent(client):
    source = listen.start()
    fork = behind_a_lock(
        lambda: client.fork_workflow(source.id, 1), lambda: dbos.send(source.id, "late", "in")
    )
    testing.drain()
    assert fork.get_result() == ["late"]


def test_one_worker_sends_the_signal_for_a_cancel(client, start_worker):
    kept, deleted = listen.start(), listen.start()
    client.cancel_workflows([kept.id, deleted.id])
    client.cancel_workflow(kept.id)
    client.delete_workflow(deleted.id)
    worker = start_worker()
    wait_until_parked((last := listen.start()).id)
    client.cancel_workflow(last.id)
    wait_until(lambda: last.id in marks("cancelled"))
    worker.stop()
    assert sorted(marks("cancelled")) == sorted([kept.id, deleted.id, last.id])


def test_a_client_sees_a_mark_for_what_is_redacted_and_cannot_run_it_again(client):
    run_chatty("fine"), run_chatty("failed", fails=True)
    dbos.cancel(add.using(id="cancelled").start(1))
    redact("fine", "failed", "cancelled")
    mark = {"__dbos__": "redacted"}
    assert client.retrieve_workflow("fine").get_result() == mark
    assert client.get_event("fine", "stage") == mark
    assert list(client.read_stream("fine", "log")) == [mark]
    assert client.list_workflow_steps("fine")[1]["output"] == mark
    with pytest.raises(Exception, match=r"\(redacted\)"):
        client.retrieve_workflow("failed").get_result()
    assert SECRET not in str([vars(found) for found in client.list_workflows()])
    for rerun in (
        client.resume_workflow,
        client.rewind_workflow,
        lambda id: client.fork_workflow(id, 1),
    ):
        with refused("has been redacted"):
            rerun("cancelled")


@dbos.workflow
def relay():
    return add.using(id="inner").start(1).result()


def test_a_client_cannot_reuse_a_redacted_copy_of_a_result(client):
    handle = relay.start()
    testing.drain()
    redact("inner")
    for rerun in (client.fork_workflow, client.rewind_workflow):
        with refused("reuse step 2 .* has been redacted"):
            rerun(handle.id, start_step=3)
        rerun(handle.id, start_step=2)
