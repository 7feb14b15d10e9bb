"""A body's events, stream values and messages commit in batches, and odd cases by themselves."""

import asyncio

import pytest

import dbos_django as dbos
from dbos_django.models import Notification
from tests.support.common import gate, open_gate, result, wait_at_gate
from tests.support.connections import sql
from tests.support.lifecycle import held_open, wait_for_lock


@dbos.workflow
def listener():
    return dbos.recv()


@dbos.workflow
def chatter(target, count):
    for number in range(count):
        dbos.set_event("number", number)
        dbos.write_stream("numbers", number)
        assert dbos.send(target, [dbos.current().workflow_id, number])
    dbos.close_stream("numbers")


def test_many_workflows_keep_their_own_order(start_worker):
    target = listener.using(delay=3600).start()
    handles = chatter.start_many([(target.id, 5)] * 60)
    start_worker()
    dbos.gather(handles, timeout=30)
    sent = [message.message for message in Notification.objects.order_by("position")]
    for handle in handles:
        assert list(dbos.read_stream(handle.id, "numbers")) == list(range(5))
        assert dbos.get_event(handle.id, "number") == 4
        assert [text for text in sent if handle.id in text] == [
            f'["{handle.id}",{number}]' for number in range(5)
        ]


@dbos.workflow
def refused(ended):
    dbos.close_stream("closed")
    dbos.close_stream("closed")
    with pytest.raises(dbos.StreamClosed):
        dbos.write_stream("closed", 1)
    with pytest.raises(dbos.WorkflowNotFound):
        dbos.send("nobody", 1)
    return dbos.send(ended, 1)


def test_a_declined_call_gets_its_usual_answer(worker):
    ended = listener.using(delay=3600).start()
    dbos.cancel(ended.id)
    handle = refused.start(ended.id)
    assert result(handle) is False
    assert list(dbos.read_stream(handle.id, "closed")) == []
    assert len(handle.steps()) == 5


@dbos.workflow
def contested():
    gate("contested")
    dbos.set_event("key", "body")


def test_an_open_transaction_on_the_same_event_holds_up_no_other_workflow(worker):
    def write_uncommitted():
        sql("INSERT INTO dbos_workflow_events (workflow_uuid, key, value) SELECT %s, 'key', 1", ids)

    handle = contested.start()
    ids = [handle.id]
    wait_at_gate("contested")
    with held_open(write_uncommitted):
        open_gate("contested")
        wait_for_lock()
        result(chatter.start(listener.using(delay=3600).start().id, 2))
    result(handle)
    assert dbos.get_event(handle.id, "key") == "body"


@dbos.workflow
async def all_at_once():
    await dbos.awrite_stream("numbers", 0)
    await asyncio.gather(*[dbos.awrite_stream("numbers", number) for number in range(1, 20)])
    await dbos.aclose_stream("numbers")


def test_an_async_body_may_write_to_one_stream_from_many_tasks(worker):
    result(handle := all_at_once.start())
    assert sorted(dbos.read_stream(handle.id, "numbers")) == list(range(20))
