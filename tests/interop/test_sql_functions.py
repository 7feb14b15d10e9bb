"""The dbos schema's functions, and what the schema costs the engine."""

import pytest
from django.db import DataError, IntegrityError, transaction

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.support.common import mark, marks, row
from tests.support.interop import add, listen, publish, saga, schema, sql  # noqa: F401

pytestmark = [pytest.mark.usefixtures("schema"), pytest.mark.django_db]


def enqueue(arguments):
    return dbos.handle(sql(f"SELECT dbos.enqueue_workflow({arguments})")[0][0])


def test_enqueue_takes_positional_and_named_arguments():
    handle = enqueue("""'interop.add', 'default', ARRAY['2'::json], '{"b": 3}'""")
    testing.drain()
    assert handle.result() == 5


def test_enqueue_takes_options():
    handle = enqueue("""
        'interop.add', 'interop-accounts', ARRAY['1'::json], workflow_id => 'id', priority => 4,
        queue_partition_key => 'ann', timeout_ms => 500000, deduplication_id => 'key',
        delay_until_epoch_ms => dbos_now() + 60000
    """)
    stored = row("id")
    assert (stored.status, stored.priority, stored.workflow_timeout_ms) == ("DELAYED", 4, 500000)
    assert (stored.queue_partition_key, stored.deduplication_id) == ("ann", "key")
    testing.advance(61)
    assert handle.result() == 1


def test_a_repeated_id_keeps_the_first_arguments():
    for number in (1, 2):
        handle = enqueue(f"'interop.add', 'default', ARRAY['{number}'::json], workflow_id => 'id'")
    testing.drain()
    assert handle.result() == 1


@pytest.mark.parametrize(
    ("arguments", "error", "why"),
    [
        ("'interop.fail', 'default', workflow_id => 'taken'", DataError, "named 'interop.add'"),
        ("'interop.add', 'default', deduplication_id => 'key'", IntegrityError, "deduplication"),
        ("'interop.add', 'default', named_args => '[1]'", DataError, "JSON object"),
        ("NULL, 'default'", DataError, "from 1 to 255"),
        ("'interop.add', ' '", DataError, "from 1 to 255"),
        ("'interop.add', 'default', workflow_id => ''", DataError, "from 1 to 255"),
    ],
)
def test_enqueue_refuses(arguments, error, why):
    add.using(id="taken", dedup_key="key").start(1)
    with pytest.raises(error, match=why), transaction.atomic():
        enqueue(arguments)
    assert WorkflowStatus.objects.count() == 1


def test_send_message_wakes_and_is_idempotent_for_each_destination():
    handles = [listen.start(2, None), listen.start(2, None)]
    testing.drain()
    for handle in handles:
        sql("SELECT dbos.send_message(%s, '1', message_id => 'key')", handle.id)
        sql("SELECT dbos.send_message(%s, '2', message_id => 'key')", handle.id)
        sql("SELECT dbos.send_message(%s, NULL)", handle.id)
    testing.drain()
    assert dbos.gather(handles) == [[1, None], [1, None]]
    with pytest.raises(IntegrityError, match="nobody"), transaction.atomic():
        sql("SELECT dbos.send_message('nobody', '1')")


def test_a_database_trigger_starts_a_workflow_if_its_row_commits():
    sql("""
        CREATE FUNCTION on_effect() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM dbos.enqueue_workflow('interop.add', 'default', ARRAY[NEW.value::json]);
            RETURN NULL;
        END $$;
        CREATE TRIGGER on_effect AFTER INSERT ON app_effect
        FOR EACH ROW WHEN (NEW.key = 'order') EXECUTE FUNCTION on_effect()
    """)
    with transaction.atomic():
        mark("order", 1)
        transaction.set_rollback(True)
    mark("order", 2)
    testing.drain()
    assert marks("sum") == [2]


@pytest.mark.parametrize(
    ("write", "why"),
    [
        ("UPDATE dbos.workflow_status SET status = 'SUCCESS'", "cannot change .* status"),
        ("UPDATE dbos.workflow_status SET application_name = 'b'", "application_name"),
        ("INSERT INTO dbos.workflow_status (status) VALUES ('PENDING')", "Only runworkflows"),
        ("INSERT INTO dbos.workflow_status (status, inputs) VALUES ('ENQUEUED', '[]')", "too old"),
    ],
)
def test_a_write_that_would_go_round_the_engine_is_refused(write, why):
    add.start(1)
    with pytest.raises(DataError, match=why), transaction.atomic():
        sql(write)


def test_the_engine_runs_none_of_the_schemas_functions():
    calls = "SELECT funcname FROM pg_stat_xact_user_functions WHERE schemaname = 'dbos'"
    sql("SET LOCAL track_functions = 'all'")
    handles = [saga.start(), listen.start(), publish.start()]
    testing.drain()
    dbos.cancel(handles[0].id)
    dbos.send(handles[1].id, 1, "in")
    dbos.fork(handles[2].id, 5)
    dbos.rewind(handles[2].id)
    testing.drain()
    dbos.delete_many([handle.id for handle in handles])
    assert sql(calls) == []
    enqueue("'interop.add', 'default'")
    assert ("_on_enqueue",) in sql(calls)
