"""A client cannot make the engine run a step of its choice."""

import os

import pytest
from django.db import DatabaseError, transaction

import dbos_django as dbos
from dbos_django.models import OperationOutput, WorkflowInput
from tests.support.common import marks, result
from tests.support.interop import (  # noqa: F401
    add,
    client,
    connect,
    saga,
    schema,
    sql,
    wait_until_parked,
)

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("schema")]

NEW = "INSERT INTO dbos.workflow_status (workflow_uuid, status, queue_name, name, {}) VALUES "
FORK = NEW.format("forked_from") + "('new', 'ENQUEUED', 'default', '{}', '{}')"
INPUT = "INSERT INTO dbos.workflow_input (workflow_uuid, inputs) VALUES ('{}', '[]')"
REPLACE = " ON CONFLICT (workflow_uuid) DO UPDATE SET inputs = '[]'"
UNMARKED = NEW.format("from_client") + "('{}', 'ENQUEUED', 'default', '{}', false)"
FORGERIES = {
    FORK.format("dbos.undo", "saga"): "Only the engine starts",
    FORK.format("dbos.undo", "saga-undo"): "Only the engine starts",
    UNMARKED.format("new", "dbos.undo"): "Only the engine starts",
    FORK.format("interop.add", "saga"): "keeps the name",
    FORK.format("interop.saga", "saga") + ";" + INPUT.format("new"): "keeps the inputs",
    UNMARKED.format("saga", "x")
    + " ON CONFLICT (workflow_uuid) DO UPDATE SET name = 'dbos.undo'": ("id, name or origin"),
    INPUT.format("saga-undo") + REPLACE: "Only the engine writes",
    INPUT.format("future-undo"): "no workflow",
    "UPDATE dbos.workflow_input SET inputs = '[]'": "cannot change a workflow's inputs",
    "UPDATE dbos.workflow_status SET serialization = 'x' WHERE is_debounced": "a client debounced",
    "UPDATE dbos.operation_outputs SET function_name = 'DBOS.compensate'": "workflow's steps",
    "INSERT INTO dbos.operation_outputs (workflow_uuid, function_id, function_name) "
    "VALUES ('saga', 9, 'DBOS.compensate')": "cannot record a step",
    "INSERT INTO dbos.workflow_output (workflow_uuid, output) VALUES ('saga', '1')": "outcome",
}


@pytest.fixture
def as_client():
    role = f"client_{os.getpid()}"
    sql(f"""
        CREATE ROLE {role};
        GRANT USAGE ON SCHEMA dbos TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA dbos TO {role};
        GRANT USAGE ON SEQUENCE dbos_position TO {role}
    """)

    def run(text):
        with transaction.atomic():
            sql(f"SET LOCAL ROLE {role}; {text}")

    yield run
    sql(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_forgeries_are_refused_and_the_real_undo_runs(start_worker, as_client):
    worker = start_worker()
    saga.using(id="saga").start()
    wait_until_parked("saga")
    worker.stop()
    dbos.cancel("saga")
    debounced = add.debounce("key", 3600).start(1)
    before = list(WorkflowInput.objects.order_by("pk").values()), OperationOutput.objects.count()
    for text, why in FORGERIES.items():
        with pytest.raises(DatabaseError, match=why):
            as_client(text)
    with pytest.raises(DatabaseError, match="a client debounced"):
        as_client(INPUT.format(debounced.id) + REPLACE)
    as_client(INPUT.format("saga") + REPLACE)
    as_client("DELETE FROM dbos.workflow_input; DELETE FROM dbos.operation_outputs")
    after = list(WorkflowInput.objects.order_by("pk").values()), OperationOutput.objects.count()
    assert after == before
    start_worker()
    result(dbos.handle("saga-undo"))
    assert len(marks("undone")) == 1


def test_a_fork_copies_every_column_of_a_checkpoint(worker, client):
    result(handle := add.start(1))
    OperationOutput.objects.update(fingerprint=7, superseded=False)
    worker.stop()
    fork = client.fork_workflow(handle.id, 2)
    copied = OperationOutput.objects.filter(workflow_uuid=fork.workflow_id)
    assert list(copied.values_list("fingerprint", "superseded")) == [(7, False)]
