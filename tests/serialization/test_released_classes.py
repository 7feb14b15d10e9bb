"""The package's own classes keep the names that the release stored, wherever their code moves.

Old rows must open in today's code, and during a rolling deploy the release must open today's rows.
"""

import json
from pathlib import Path

import pytest

import dbos_django as dbos
from dbos_django import serialization as s
from dbos_django.serialization import classes
from tests.serialization.released_classes import VALUES, stored_classes_of_error, stored_value

RELEASED = json.loads(Path(__file__).with_name("released_classes.json").read_text())
BY_NAME = {type(value).__name__: value for value in VALUES}
ADDED_SINCE = {
    "dbos_django.calls.handles:Removed",
    "dbos_django.calls.races:RequestArrival",
    "dbos_django.calls.requests:Question",
    "dbos_django.calls.requests:ReceivedRequest",
    "dbos_django.calls.requests:Request",
    "dbos_django.inbox:Answer",
}


@pytest.mark.parametrize("name", RELEASED["values"])
def test_a_value_that_the_release_stored_opens(name):
    loaded = s.load(json.dumps(RELEASED["values"][name]), s.TAGGED)
    assert type(loaded) is type(BY_NAME[name])
    assert loaded == BY_NAME[name]


@pytest.mark.parametrize("name", RELEASED["values"])
def test_a_value_is_written_under_the_name_and_with_the_fields_of_the_release(name):
    written, released = stored_value(BY_NAME[name]), RELEASED["values"][name]
    assert written["class"] == released["class"]
    if isinstance(released["value"], dict):
        # The release ignores a field that has been added since.
        assert {field: written["value"][field] for field in released["value"]} == released["value"]
    else:
        assert written["value"] == released["value"]


@pytest.mark.parametrize(("name", "chain"), RELEASED["errors"].items())
def test_an_error_opens_and_is_written_with_the_classes_of_the_release(name, chain):
    record = {"name": name, "message": "oops", "classes": chain, "args": ["oops"]}
    loaded = s.load_error(json.dumps(record), s.PORTABLE)
    assert type(loaded) is getattr(dbos, name)
    assert stored_classes_of_error(type(loaded)) == chain


def test_every_class_with_a_fixed_stored_name_is_covered():
    covered = {stored["class"] for stored in RELEASED["values"].values()}
    assert set(classes._STORED_CLASSES) - covered == ADDED_SINCE
