"""The stock Python client starts, sends and reads, against live workers."""

from decimal import Decimal
from functools import partial

import psycopg
import pytest
from dbos import DebouncerClient
from dbos import error as stock
from dbos._serialization import PortableWorkflowError

import dbos_django as dbos
from dbos_django.db.notifications import Notice
from dbos_django.models import WorkflowStatus
from tests.support.common import (
    marks,
    result,
    row,
)
from tests.support.interop import (
    add,
    answer,
    behind_a_lock,
    client,  # noqa: F401
    connect,  # noqa: F401
    database_url,
    enqueue,
    listen,
    publish,
    refused,
    schema,  # noqa: F401
    side,
    wait_until_parked,
)

pytestmark = [pytest.mark.usefixtures("schema"), pytest.mark.django_db(transaction=True)]

ONE_FIFTY = {"__dbos__": "decimal", "value": "1.50"}


def test_results_and_errors_come_back(client, worker):
    options = {"workflow_name": "interop.add", "queue_name": "default"}
    assert answer(client.enqueue(options, 2, b=3)) == 5
    with pytest.raises(PortableWorkflowError, match="no such account") as raised:
        answer(enqueue(client, "interop.fail"))
    assert raised.value.name == "ValueError"


def test_a_client_that_pickles_is_told_the_fix(connect, worker):
    client = connect()
    with pytest.raises(PortableWorkflowError, match="DBOSPortableJSONSerializer"):
        answer(enqueue(client, "interop.add", 1))
    listener = listen.start()
    with refused("DBOSPortableJSONSerializer"):
        client.send(listener.id, "pickled", "in")
    dbos.send(listener.id, "plain", "in")
    assert result(listener) == ["plain"]


def test_ids_and_deduplication_keys_are_shared_with_django(client, start_worker):
    first = add.using(id="one", dedup_key="key").start(1)
    enqueue(client, "interop.add", 99, workflow_id="one")
    with pytest.raises(stock.DBOSQueueDeduplicatedError):
        enqueue(client, "interop.add", 2, deduplication_id="key")
    existing = enqueue(
        client, "interop.add", 2, deduplication_id="key", duplication_policy="return-existing"
    )
    assert existing.workflow_id == "one"
    with pytest.raises(stock.DBOSConflictingWorkflowError):
        enqueue(client, "interop.fail", workflow_id="one")
    start_worker()
    assert result(first) == 1
    assert answer(enqueue(client, "interop.add", 3, deduplication_id="key")) == 3
    assert marks("sum") == [1, 3]


def test_priorities_delays_and_timeouts_apply(client, start_worker):
    late = enqueue(client, "interop.add", 0, delay_seconds=3600)
    handles = [enqueue(client, "interop.add", n, priority=n) for n in (3, 1, 2)]
    start_worker("--concurrency", "1")
    assert [answer(handle) for handle in handles] == [3, 1, 2]
    assert late.get_status().status == "DELAYED"
    client.set_workflow_delay(late.workflow_id, delay_seconds=0)
    answer(late)
    assert marks("sum") == [1, 2, 3, 0]
    with pytest.raises(stock.DBOSAwaitedWorkflowCancelledError):
        answer(enqueue(client, "interop.listen", workflow_timeout=0.1))


def test_a_debouncer_keeps_the_last_arguments(client, worker):
    debouncer = DebouncerClient(client, {"workflow_name": "interop.add", "queue_name": "default"})
    first = debouncer.debounce("key", 3600, 1)
    assert debouncer.debounce("key", 0.01, 2).workflow_id == first.workflow_id
    assert answer(first) == 2


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"workflow_id": "x" * 256}, "from 1 to 255 characters"),
        ({"queue_name": "limited"}, "need a partition key"),
        ({"workflow_name": "dbos.undo"}, "Only the engine starts"),
        ({"object_name": "Cart", "object_id": "1"}, "no durable objects"),
    ],
)
def test_what_django_would_refuse_is_refused(client, options, why):
    dbos.queues.create("limited", partition_concurrency=1)
    with refused(why):
        enqueue(client, "interop.add", 1, **options)
    assert not WorkflowStatus.objects.exists()


def test_messages_wake_a_parked_workflow_in_order_and_once(client, worker):
    listener = listen.start(3)
    wait_until_parked(listener.id)
    client.send(listener.id, "a", "in", idempotency_key="k")
    client.send(listener.id, "again", "in", idempotency_key="k")
    dbos.send(listener.id, "again", "in", idempotency_key="k")
    client.send(listener.id, "elsewhere", "other")
    client.send(listener.id, {"b": 1}, "in")
    client.send(listener.id, None, "in")
    assert result(listener) == ["a", {"b": 1}, None]
    with pytest.raises(stock.DBOSNonExistentWorkflowError):
        client.send("nobody", 1)


@dbos.workflow
def either():
    return dbos.select(dbos.message("first"), dbos.message("second"))


def test_a_message_wakes_a_wait_for_any_of_several_topics(client, worker):
    handle = either.start()
    wait_until_parked(handle.id)
    client.send(handle.id, "hello", "second")
    assert result(handle) == (1, "hello")


def test_events_streams_and_steps_can_be_read_with_their_tags(client, worker):
    started = publish.start(Decimal(1))
    assert answer(client.retrieve_workflow(started.id)) == ONE_FIFTY
    assert client.get_event(started.id, "stage", 1) == "priced"
    assert client.get_event(started.id, "total", 1) == ONE_FIFTY
    assert list(client.read_stream(started.id, "log")) == [ONE_FIFTY, "done"]
    steps = client.list_workflow_steps(started.id)
    assert [(s["function_id"], s["function_name"], s["output"]) for s in steps[:2]] == [
        (1, "price", ONE_FIFTY),
        (2, "DBOS.setEvent", None),
    ]


def test_listings_filter(client, worker):
    done = add.using(id="a-1", attributes={"shop": 7}).start(1, b=2)
    result(done)
    add.using(id="b-1", queue=side, delay=3600).start(1)

    def ids(**filters):
        return [found.workflow_id for found in client.list_workflows(**filters)]

    assert ids() == ids(name="interop.add") == ["a-1", "b-1"]
    assert ids(status="SUCCESS") == ids(attributes={"shop": 7}) == ["a-1"]
    assert ids(workflow_id_prefix="b-") == ids(queue_name=side.name) == ["b-1"]
    assert [found.workflow_id for found in client.list_queued_workflows()] == ["b-1"]
    (found,) = client.list_workflows(workflow_ids=["a-1"])
    assert (found.input, found.output) == ({"args": (1,), "kwargs": {"b": 2}}, 3)


@pytest.mark.parametrize(("merge", "kept"), [(True, {"old": 1}), (False, {})])
def test_concurrent_changes_of_attributes_both_count(client, merge, kept):
    id = add.using(attributes={"old": 1}).start(1).id
    behind_a_lock(
        partial(client.update_workflow_attributes, id, {"b": 2}, merge=merge),
        partial(dbos.set_attributes, id, {"a": 1}, merge=True),
    )
    assert row(id).attributes == kept | {"a": 1, "b": 2}
    client.update_workflow_attributes(id, None)
    assert WorkflowStatus.objects.get(attributes__isnull=True).pk == id


def test_workers_are_notified(client):
    with psycopg.connect(database_url(), autocommit=True) as listener:
        listener.execute("LISTEN dbos")
        id = enqueue(client, "interop.listen").workflow_id
        client.send(id, 1)
        client.cancel_workflow(id)
        heard = [notice.payload for notice in listener.notifies(timeout=30, stop_after=3)]
    notices = [Notice.parse(payload) for payload in heard]
    assert [(n.new_work, n.aborted, n.keys) for n in notices] == [
        (True, False, []),
        (True, False, []),
        (True, True, None),
    ]
