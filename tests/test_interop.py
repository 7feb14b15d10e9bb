"""The stock Python client, against live workers."""

import os
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import psycopg
import pytest
from dbos import DBOSClient, DBOSPortableJSONSerializer, DebouncerClient
from dbos import error as stock
from dbos._serialization import PortableWorkflowError
from django.apps import apps
from django.db import transaction
from django.utils import translation
from sqlalchemy.exc import DBAPIError

import dbos_django as dbos
from dbos_django.models import WorkflowStatus
from dbos_django.store.notices import Notice
from tests.app.models import Effect
from tests.interop_support import (
    accounts,
    add,
    database_url,
    listen,
    parent,
    publish,
    saga,
    schema,  # noqa: F401
    side,
    sql,
    wait_until_parked,
    watch,
)
from tests.support import (
    book,
    gate,
    mark,
    marks,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_for_status,
    wait_until,
)

pytestmark = [pytest.mark.usefixtures("schema"), pytest.mark.django_db(transaction=True)]

ONE_FIFTY = {"__dbos__": "decimal", "value": "1.50"}


@pytest.fixture
def connect():
    clients = []

    def connect(url=None, **options):
        clients.append(DBOSClient(system_database_url=url or database_url(), **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.destroy()


@pytest.fixture
def client(connect):
    return connect(serializer=DBOSPortableJSONSerializer())


def enqueue(client, name, *args, **options):
    return client.enqueue({"workflow_name": name, "queue_name": "default"} | options, *args)


def answer(handle):
    """The client's wait has no timeout."""
    wait_until(lambda: dbos.handle(handle.workflow_id).status().ended)
    return handle.get_result()


def refused(text):
    return pytest.raises(DBAPIError, match=text)


def behind_a_lock(call, change):
    """Has the call read the rows before ``change`` commits, and write them after."""
    blocked = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    with ThreadPoolExecutor(1) as thread:
        with transaction.atomic():
            change()
            pending = thread.submit(call)
            wait_until(lambda: pending.done() or sql(blocked), "the client to wait for the row")
            assert not pending.done(), pending.result()
        return pending.result()


# Starting, and reading.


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
    assert [(n.work, n.aborted, n.keys) for n in notices] == [
        (True, False, []),
        (True, False, []),
        (True, True, None),
    ]


# Cancelling and resuming.


def test_a_cancel_compensates_and_wakes_waiters(client, worker):
    target = saga.start()
    watcher = watch.start(target.id)
    wait_until_parked(target.id)
    wait_until_parked(watcher.id)
    client.cancel_workflow(target.id)
    client.cancel_workflow(target.id)
    assert result(watcher) == "WorkflowCancelled"
    result(dbos.handle(row(target).undo_id))
    assert len(marks("undone")) == 1
    assert not sql("SELECT 1 FROM dbos_waiters")
    with refused("undoes its steps"):
        client.resume_workflow(target.id)
    assert target.status() == "CANCELLED"


def test_an_undo_waits_for_the_running_step_and_keeps_the_partition(client, worker):
    target = saga.using(queue=accounts, partition="ann").start(hold=True)
    wait_at_gate("saga")
    following = add.using(queue=accounts, partition="ann").start(1)
    client.cancel_workflow(target.id)
    undo = row(row(target).undo_id)
    assert (undo.status, undo.reason) == ("DELAYED", "settling")
    open_gate("saga")
    result(following)
    effects = Effect.objects.filter(key__in=["open saga", "undone", "sum"]).order_by("pk")
    assert [effect.key for effect in effects] == ["open saga", "undone", "sum"]


def test_cancelling_a_tree_spares_the_undos_that_it_sets_off(client, worker):
    root = parent.start()
    wait_until_parked(root.id)
    wait_until_parked("child")
    client.cancel_workflow(root.id, cancel_children=True)
    assert row(root).status == row("child").status == "CANCELLED"
    result(dbos.handle("child-undo"))
    assert len(marks("undone")) == 1


def test_a_cancel_that_loses_to_an_ending_changes_nothing(client):
    id = add.start(1).id
    behind_a_lock(
        partial(client.cancel_workflow, id),
        partial(WorkflowStatus.objects.update, status="SUCCESS"),
    )
    assert row(id).status == "SUCCESS"


@dbos.step
def until_aborted():
    mark("running")
    mark("aborted", dbos.current().aborted.wait(60))


@dbos.workflow
def patient():
    until_aborted()
    book("after")


@pytest.mark.parametrize("action", ["cancel_workflow", "delete_workflow"])
def test_a_running_step_is_aborted_and_its_execution_fenced(client, worker, action):
    handle = patient.start()
    wait_until(lambda: marks("running"))
    getattr(client, action)(handle.id)
    assert wait_until(lambda: marks("aborted")) == [True]
    assert worker.stop() == 0
    assert marks("after") == []
    assert not sql("SELECT 1 FROM dbos_operation_outputs")


@dbos.workflow
def held():
    book("before")
    gate("held")
    book("after")


def test_resuming_a_running_workflow_fences_its_execution(client, worker):
    handle = held.start()
    wait_at_gate("held")
    client.resume_workflow(handle.id)
    wait_at_gate("held", times=2)
    open_gate("held")
    result(handle)
    assert worker.stop() == 0
    assert len(marks("before")) == len(marks("after")) == 1


def test_a_cancelled_workflow_resumes_where_it_was_on_another_queue(client, worker):
    handle = listen.start(2)
    client.send(handle.id, "a", "in")
    wait_until(handle.steps)
    client.cancel_workflow(handle.id)
    with refused("need a partition key"):
        client.resume_workflow(handle.id, queue_name=accounts.name)
    resumed = client.resume_workflow(handle.id, queue_name=side.name)
    client.send(handle.id, "b", "in")
    assert answer(resumed) == ["a", "b"]
    client.resume_workflow(handle.id)
    assert (row(handle).status, row(handle).queue_name) == ("SUCCESS", side.name)


# Forking, rewinding and deleting.


def test_a_fork_keeps_types_context_and_subjects(client, worker):
    subject = Effect.objects.create(key="subject", pid=0)
    with translation.override("fr"):
        source = publish.using(subject=subject).start(Decimal(2))
    result(source)
    fork = dbos.handle(client.fork_workflow(source.id, 7).workflow_id)
    assert result(fork) == dbos.get_event(fork.id, "total") == Decimal(3)
    assert list(dbos.read_stream(fork.id, "log")) == [Decimal(3), "done"]
    assert marks("types") == [["Decimal", "Decimal"]] * 2
    assert len(marks("price")) == 1
    assert row(fork).context == row(source).context is not None
    assert WorkflowStatus.objects.about(subject).count() == 2
    assert row(source).was_forked_from
    assert dbos.get_event(dbos.fork(fork.id, 3).id, "total", timeout=30) == Decimal(3)


def test_a_fork_cannot_reuse_a_step_that_was_undone(client, worker):
    source = saga.start()
    wait_until_parked(source.id)
    client.cancel_workflow(source.id)
    with refused("step 2 .* have undone"):
        client.fork_workflow(source.id, 3)
    assert not WorkflowStatus.objects.filter(forked_from=source.id).exists()
    fork = client.fork_workflow(source.id, 2)
    client.send(fork.workflow_id, "go", "in")
    assert answer(fork) == "go"
    assert len(marks("done")) == 2


def test_a_rewind_is_refused_whole(client, worker):
    handle = add.start(1)
    result(handle)
    with refused("rewind it from Django"):
        client.rewind_workflow(handle.id)
    assert result(handle) == 1
    assert len(handle.steps()) == 1


def test_a_delete_leaves_no_row_and_wakes_waiters(client, worker):
    target = saga.start()
    client.send(target.id, "unread", "other")
    watcher = watch.start(target.id)
    published = publish.start()
    result(published)
    wait_until_parked(target.id)
    wait_until_parked(watcher.id)
    client.delete_workflows([target.id, published.id])
    assert result(watcher) == "WorkflowNotFound"
    client.delete_workflow(watcher.id)
    assert worker.stop() == 0
    for model in apps.get_app_config("dbos_django").get_models():
        if {"workflow_uuid", "destination_uuid"} & {field.name for field in model._meta.fields}:
            assert not model.objects.exists(), model
    assert not sql("SELECT 1 FROM dbos._deleted")
    assert marks("undone") == []


@pytest.mark.parametrize("children", [True, False])
def test_children_are_deleted_too_or_become_roots(client, worker, children):
    root = parent.start()
    wait_for_status(root, "SUSPENDED")
    client.delete_workflow(root.id, delete_children=children)
    left = list(WorkflowStatus.objects.values_list("pk", "parent_workflow_id"))
    assert left == ([] if children else [("child", None)])


# Rights.


@pytest.fixture
def role():
    name = f"interop_client_{os.getpid()}"
    sql(f"CREATE ROLE {name} LOGIN PASSWORD 'secret'")
    sql(f"GRANT USAGE ON SCHEMA dbos TO {name}")
    sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA dbos TO {name}")
    sql(f"GRANT USAGE ON SEQUENCE dbos_position TO {name}")
    sql(f"ALTER ROLE {name} SET search_path = ''")
    yield name
    sql(f"DROP OWNED BY {name}; DROP ROLE {name}")


def test_a_client_needs_no_rights_on_djangos_tables(role, connect, worker):
    url = database_url(role, "secret")
    client = connect(url, serializer=DBOSPortableJSONSerializer())
    id = enqueue(client, "interop.saga").workflow_id
    wait_until_parked(id)
    fork = client.fork_workflow(id, 3)
    client.cancel_workflow(id)
    client.delete_workflow(id)
    client.send(fork.workflow_id, "go", "in")
    assert answer(fork) == "go"
    assert len(client.list_workflow_steps(fork.workflow_id)) == 3
    wait_until(lambda: marks("undone"))
    with psycopg.connect(url, autocommit=True) as raw:
        (id,) = raw.execute("SELECT dbos.enqueue_workflow('interop.listen', 'default')").fetchone()
        raw.execute("SELECT dbos.send_message(%s, '1', 'in')", [id])
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            raw.execute("SELECT FROM public.dbos_workflow_status")
    assert result(dbos.handle(id)) == [1]
