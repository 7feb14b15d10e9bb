"""Every system check: the mistake that it reports, and the settings that it lets pass."""

from datetime import timedelta

import pytest
from django.core import checks
from django.db import connection, connections

import dbos_django as dbos
from dbos_django.conf import KEYS
from dbos_django.engine import definitions
from tests.e2e.deployments.site import Site, database


def findings(databases=()):
    messages = checks.run_checks(tags=["dbos"], databases=databases)
    assert all(message.hint for message in messages)
    return {m.id.removeprefix("dbos_django."): f"{m.msg} {m.hint}" for m in messages}


@pytest.fixture
def add_alias(monkeypatch):
    added = []

    def add(alias, **changes):
        monkeypatch.setitem(connections.settings, alias, connection.settings_dict | changes)
        added.append(connections[alias])

    yield add
    for wrapper in added:
        del connections[wrapper.alias]


class Reverse:
    name = "reverse"
    encode = decode = staticmethod(lambda text: text[::-1])


class Impostor(Reverse):
    name = "portable_json"


class Keyless(Reverse):
    def __init__(self):
        raise KeyError("WORKFLOW_KEY")


class Tenant:
    capture = restore = None


class ShopOnlyRouter:
    def allow_migrate(self, db, app_label, **hints):
        return app_label == "shop"


GOOD = {
    "SITE_URL": "https://example.com",
    "RUNSERVER_WORKER": True,
    "INTEROP_SCHEMA": "django-side",
    "DATABASE": "default",
    "LISTEN_DATABASE": "default",
    "APP_VERSION": "v1",
    "APP_NAME": "shop",
    "LEASE_SECONDS": 1.5,
    "RETENTION": timedelta(days=30),
    "MAX_PAYLOAD_BYTES": 1024,
    "SERIALIZER": f"{__name__}.Reverse",
    "CONTEXT": [f"{__name__}.Tenant"],
}
BAD = {
    "SITE_URL": ["example.com", 3],
    "RUNSERVER_WORKER": ["yes", None],
    "INTEROP_SCHEMA": ["public", "a'b", None],
    "DATABASE": ["missing", None, ["default"]],
    "LISTEN_DATABASE": ["missing", 1],
    "APP_VERSION": ["", 2],
    "APP_NAME": ["", b"shop"],
    "LEASE_SECONDS": [0, "30", True, float("nan"), timedelta(seconds=30), 10**6],
    "RETENTION": [30, timedelta(days=-1)],
    "MAX_PAYLOAD_BYTES": [1023, 2**27 + 1, 2048.0],
    "SERIALIZER": [Reverse, ""],
    "CONTEXT": [f"{__name__}.Tenant", [Tenant], None],
}


def test_no_setting_and_every_setting_both_pass(settings, db):
    assert findings(databases=["default"]) == {}
    settings.DBOS = GOOD
    assert findings(databases=["default"]) == {}
    assert set(GOOD) == set(BAD) == set(KEYS)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"lease_secs": 3}, "Did you mean LEASE_SECONDS?"),
        ({"colour": 3}, "The keys are DATABASE, "),
        ({1: 3}, "has no key 1"),
        (None, "must be a dict"),
        (["DATABASE"], "must be a dict"),
    ],
)
def test_unknown_keys(settings, given, words):
    settings.DBOS = given
    assert words in findings()["E001"]


@pytest.mark.parametrize("key", BAD)
def test_bad_values(settings, key):
    for value in BAD[key]:
        settings.DBOS = {key: value}
        assert list(found := findings(databases=["default"])) == ["E002"]
        assert found["E002"].startswith(f"DBOS[{key!r}] is {value!r}. It must be ")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"CONTEXT": ["nowhere.Hook"]}, "cannot be imported"),
        ({"CONTEXT": ["undotted"]}, "cannot be imported"),
        ({"CONTEXT": [f"{__name__}.Reverse"]}, "capture and restore"),
        ({"SERIALIZER": "nowhere.Serializer"}, "No module named 'nowhere'"),
        ({"SERIALIZER": f"{__name__}.Tenant"}, "needs name, encode() and decode()"),
        ({"SERIALIZER": f"{__name__}.Impostor"}, "needs a name of its own"),
        ({"SERIALIZER": f"{__name__}.Keyless"}, "WORKFLOW_KEY"),
    ],
)
def test_classes_that_cannot_serve(settings, given, words):
    settings.DBOS = given
    assert words in findings()["E003"]


@pytest.mark.parametrize("key", ["DATABASE", "LISTEN_DATABASE"])
def test_a_database_that_is_not_postgres(settings, add_alias, key):
    add_alias("lite", ENGINE="django.db.backends.sqlite3")
    assert findings() == {}
    settings.DBOS = {key: "lite"}
    assert "'lite' is SQLite" in findings(databases=["lite"])["E004"]


def test_autocommit_off_matters_only_where_the_engine_writes(settings, add_alias):
    add_alias("manual", AUTOCOMMIT=False)
    settings.DBOS = {"LISTEN_DATABASE": "manual"}
    assert findings() == {}
    settings.DBOS = {"DATABASE": "manual"}
    assert "'manual' has AUTOCOMMIT off" in findings()["E005"]


def test_a_router_that_would_skip_the_tables(settings):
    settings.DATABASE_ROUTERS = [ShopOnlyRouter()]
    assert "allow_migrate()" in findings()["E006"]


def test_an_encoding_that_cannot_hold_all_text_stops_migrate(transactional_db):
    name = f"{connection.settings_dict['NAME']}_latin"
    with connection.cursor() as cursor, Site() as site:
        cursor.execute(f"CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
        site.callback(cursor.execute, f"DROP DATABASE {name} WITH (FORCE)")
        site.configure(DATABASES={"default": database(NAME=name)})
        assert "(dbos_django.E007)" in site.manage("migrate", expect=1)


def test_a_second_alias_is_not_atomic_with_the_first(settings, add_alias):
    add_alias("flows")
    settings.DBOS = {"DATABASE": "flows"}
    assert list(found := findings()) == ["W001"]
    assert "not atomic" in found["W001"]


def test_a_queue_that_looks_like_a_typo(monkeypatch):
    monkeypatch.setattr(definitions, "workflows", {})
    monkeypatch.setattr(definitions, "queues", {})
    dbos.Queue("shipping")
    dbos.workflow(lambda: None, name="elsewhere", queue="made at run time")
    dbos.workflow(lambda: None, name="right", queue="shipping")
    assert findings() == {}
    dbos.workflow(lambda: None, name="wrong", queue="shiping")
    assert "Did you mean 'shipping'?" in findings()["W002"]


@pytest.mark.parametrize("given", [None, {"DATABASE": "missing"}, {"CONTEXT": None}])
def test_a_mistake_reaches_its_check_and_not_a_traceback(db, given):
    with Site() as site:
        site.configure(DBOS=given)
        output = site.manage("runworkflows", expect=1)
    assert "(dbos_django.E00" in output
    assert "Traceback" not in output
