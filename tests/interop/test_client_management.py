"""The stock Python client cancels, resumes, forks and deletes, against live workers."""

import asyncio
import os
from decimal import Decimal
from functools import partial

import psycopg
import pytest
from dbos import DBOSPortableJSONSerializer
from django.apps import apps
from django.utils import translation

import dbos_django as dbos
from dbos_django.models import WorkflowStatus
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
    wait_for_status,
    wait_until,
)
from tests.support.interop import (
    accounts,
    add,
    answer,
    behind_a_lock,
    client,  # noqa: F401
    connect,  # noqa: F401
    database_url,
    enqueue,
    listen,
    parent,
    publish,
    refused,
    saga,
    schema,  # noqa: F401
    side,
    sql,
    wait_until_parked,
    watch,
)

pytestmark = [pytest.mark.usefixtures("schema"), pytest.mark.django_db(transaction=True)]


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
    for caller in (client.resume_workflow, dbos.resume):
        caller(undo.pk)
    client.set_workflow_delay(undo.pk, delay_seconds=0)
    assert not dbos.set_delay(undo.pk, 0)
    assert row(undo.pk).delay_until_epoch_ms > undo.created_at + 10_000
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


@pytest.mark.parametrize("cancelled_by", ["django", "client"])
@pytest.mark.parametrize("resumed_by", ["django", "client"])
def test_a_resume_includes_the_descendants_cancelled_with_it(client, cancelled_by, resumed_by):
    parents = {"root": None, "child": "root", "grandchild": "child", "earlier": "root"}
    for id, parent_id in parents.items():
        add.using(id=id).start(1)
        WorkflowStatus.objects.filter(pk=id).update(parent_workflow_id=parent_id)
    dbos.cancel("earlier")
    WorkflowStatus.objects.filter(pk="earlier").update(completed_at=1)
    if cancelled_by == "client":
        client.cancel_workflow("root", cancel_children=True)
    else:
        dbos.cancel("root", children=True)
    assert {row(id).status for id in parents} == {"CANCELLED"}
    (client.resume_workflow if resumed_by == "client" else dbos.resume)("root")
    assert [row(id).status for id in parents] == ["ENQUEUED"] * 3 + ["CANCELLED"]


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


def test_a_resumed_workflow_takes_its_deduplication_key_back(client):
    keyed = add.using(dedup_key="k")
    handle = keyed.start(1)
    client.cancel_workflow(handle.id)
    client.resume_workflow(handle.id)
    assert keyed.start(1) == handle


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


# Forking and deleting.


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


@dbos.workflow
def journal():
    for value in "abc":
        dbos.write_stream("log", value)


def test_a_fork_leaves_no_gap_between_offsets(client, worker):
    source = journal.start()
    result(source)
    # As if the steps had overlapped, and the last had written first.
    sql("UPDATE dbos_streams SET function_id = 4 - function_id")
    fork = client.fork_workflow(source.id, 3).workflow_id
    result(dbos.handle(fork))
    assert [dbos.read_stream_value(fork, "log", offset) for offset in range(3)] == ["b", "c", "c"]
    assert not sql("SELECT 1 FROM dbos._copied")


@dbos.workflow
async def impatient():
    try:
        first = await asyncio.wait_for(dbos.arecv(), 0.01)
    except TimeoutError:
        first = await note("late", "timed out")
    return first, await note("last")


def test_a_fork_of_an_async_workflow_has_its_journal(client, worker):
    source = impatient.start()
    result(source)
    dbos.send(source.id, "too late")
    fork = dbos.handle(client.fork_workflow(source.id, 3).workflow_id)
    assert result(fork) == ("timed out", None)
    assert (len(marks("late")), len(marks("last"))) == (1, 2)
    assert not sql("SELECT 1 FROM dbos._copied")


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
    assert answer(client.rewind_workflow(fork.workflow_id, start_step=3)) == "go"
    wait_until(lambda: marks("undone"))
    with psycopg.connect(url, autocommit=True) as raw:
        (id,) = raw.execute("SELECT dbos.enqueue_workflow('interop.listen', 'default')").fetchone()
        raw.execute("SELECT dbos.send_message(%s, '1', 'in')", [id])
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            raw.execute("SELECT FROM public.dbos_workflow_status")
    assert result(dbos.handle(id)) == [1]
