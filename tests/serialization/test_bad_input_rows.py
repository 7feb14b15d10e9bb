"""A stored row that is corrupt or pickled fails its reader, and is never run as code."""

import base64
import pickle
from pathlib import Path

import pytest

import dbos_django as dbos
from dbos_django.models import (
    Notification,
    OperationOutput,
    StreamValue,
    WorkflowEvent,
    WorkflowInput,
    WorkflowOutput,
    WorkflowStatus,
)
from tests.support.bad_values import awaiting, capped_worker
from tests.support.common import result, row, wait_for_status, wait_until


@pytest.fixture
def worker(start_worker):
    yield from capped_worker(start_worker)


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def corruptions(tmp_path):
    sprung = tmp_path / "sprung"
    pickled = base64.b64encode(pickle.dumps(Trap(sprung))).decode()
    yield [
        (pickled, "py_pickle"),
        (pickled, "portable_json"),
        (pickled, None),
        ('{"positionalArgs": [1', "portable_json"),
        ("", "django_json"),
        ("[" * 10_000 + "]" * 10_000, "django_json"),
        ('{"__dbos__": "decimal", "value": []}', "django_json"),
        ('{"__dbos__": 7}', "django_json"),
    ]
    assert not sprung.exists()


@dbos.workflow
def source():
    dbos.set_event("key", 1)
    dbos.write_stream("key", 1)
    return dbos.step(int)(1)


@dbos.workflow
def reading(what, id):
    return {
        "result": lambda: dbos.handle(id).result(),
        "event": lambda: dbos.get_event(id, "key"),
        "stream": lambda: dbos.read_stream_value(id, "key", 0),
        "message": dbos.recv,
        "race": lambda: dbos.select(dbos.message()),
    }[what]()


def spoil_input(id, text, format):
    WorkflowInput.objects.filter(pk=id).update(inputs=text)
    WorkflowStatus.objects.filter(pk=id).update(serialization=format)
    return dbos.fork(id)


def spoil_checkpoint(id, text, format):
    steps = OperationOutput.objects.filter(workflow_uuid=id, function_id=3)
    steps.update(output=text, serialization=format)
    return dbos.fork(id, from_step=4)


def spoil_steps_error(id, text, format):
    steps = OperationOutput.objects.filter(workflow_uuid=id, function_id=3)
    steps.update(output=None, error=text, serialization=format)
    return dbos.fork(id, from_step=4)


def spoil_result(id, text, format):
    WorkflowOutput.objects.filter(pk=id).update(output=text, serialization=format)
    return reading.start("result", id)


def spoil_published(model, what):
    def spoil(id, text, format):
        model.objects.filter(workflow_uuid=id).update(value=text, serialization=format)
        return reading.start(what, id)

    return spoil


def spoil_message(what):
    def spoil(id, text, format):
        handle = reading.using(delay=60).start(what, id)
        dbos.send(handle.id, 1)
        Notification.objects.filter(destination_uuid=handle.id).update(
            message=text, serialization=format
        )
        return dbos.resume(handle.id)

    return spoil


SPOILERS = {
    "input": spoil_input,
    "checkpoint": spoil_checkpoint,
    "result": spoil_result,
    "event": spoil_published(WorkflowEvent, "event"),
    "stream": spoil_published(StreamValue, "stream"),
    "message": spoil_message("message"),
    "race": spoil_message("race"),
}


@pytest.mark.parametrize("stored", SPOILERS)
def test_a_corrupt_or_pickled_row_fails_the_workflow_that_reads_it(worker, corruptions, stored):
    for text, format in corruptions:
        result(handle := source.start())
        victim = SPOILERS[stored](handle.id, text, format)
        with pytest.raises(dbos.SerializationError, match=r"corrupt|pickle"):
            result(awaiting.start(victim.id))
        assert (row(victim).status, row(victim).claims) == ("ERROR", 1)


def test_a_corrupt_or_pickled_error_is_still_an_error(worker, corruptions):
    for text, format in corruptions:
        result(handle := source.start())
        with pytest.raises((dbos.SerializationError, dbos.RemoteError)):
            result(spoil_steps_error(handle.id, text, format))


@pytest.mark.parametrize("context", ["{", "[]", '{"nobody.Hook": 1}', "[" * 10_000])
def test_a_corrupt_context_spares_the_worker(worker, context):
    handle = source.using(delay=60).start()
    WorkflowStatus.objects.filter(pk=handle.id).update(context=context)
    dbos.resume(handle.id)
    wait_until(lambda: handle.status().ended or row(handle).reason == "blocked")
    assert row(handle).claims == 1


def test_a_row_in_an_unknown_format_blocks_its_workflow_until_a_deploy_can_read_it(worker):
    result(handle := source.start())
    victim = spoil_checkpoint(handle.id, "1", "rot13")
    wait_for_status(victim, "SUSPENDED")
    assert "unknown format 'rot13'" in victim.why()
