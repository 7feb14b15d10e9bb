"""A real DBOS application in Python. Arguments: its database's URL and schema, and Django's URL."""

import sys
from datetime import datetime
from decimal import Decimal

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, WorkflowSerializationFormat

url, schema, django_url = sys.argv[1:]
DBOS(
    config={
        "name": "billing",
        "system_database_url": url,
        "dbos_system_schema": schema,
        "application_version": "1",
        "log_level": "WARNING",
    }
)


@DBOS.workflow(name="add")
def add(a, b=0):
    return a + b


@DBOS.workflow(name="types")
def types(amount: Decimal, when: datetime):
    return [repr(amount), when.year]


@DBOS.workflow(name="fail")
def fail():
    error = ValueError("no such account")
    error.code = 404
    raise error


@DBOS.workflow(name="chat")
def chat():
    DBOS.set_event("stage", "listening")
    DBOS.set_event("secret", {1}, serialization_type=WorkflowSerializationFormat.NATIVE)
    DBOS.write_stream("log", "first")
    message = DBOS.recv("in", 120)
    DBOS.write_stream("log", message)
    DBOS.close_stream("log")
    return message


@DBOS.workflow(name="parent")
def parent():
    child = DBOS.start_workflow(chat)
    DBOS.set_event("child", child.workflow_id)
    return child.get_result()


@DBOS.step()
def ask_django(id, amount):
    client = DBOSClient(
        system_database_url=django_url,
        dbos_system_schema="django",
        serializer=DBOSPortableJSONSerializer(),
    )
    options = {"workflow_name": "remote.approve", "queue_name": "default", "workflow_id": id}
    return client.enqueue(options, amount).get_result(polling_interval_sec=0.05)


@DBOS.workflow(name="charge")
def charge(amount):
    DBOS.set_event("stage", "charging")
    return [DBOS.recv("card", 120), ask_django("approval", amount)]


DBOS.launch()
DBOS.register_queue("billing", polling_interval_sec=0.05)
print("ready", flush=True)
sys.stdin.read()
