"""Installing and removing the interop app."""

import pytest
from dbos import DBOSPortableJSONSerializer, run_dbos_database_migrations
from django.core.management import CommandError, call_command
from django.db import InternalError, connection

from dbos_django import testing
from dbos_django.checks import check_settings
from dbos_django.interop import schema
from tests.support.interop import add, connect, database_url, enqueue, sql  # noqa: F401

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def installed(settings):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "dbos_django.interop"]


def migrate(*target):
    call_command("migrate", "dbos_interop", *target, verbosity=0)


def catalog():
    return sql("""
        SELECT table_schema || table_name || column_name FROM information_schema.columns
        UNION ALL SELECT proname FROM pg_proc UNION ALL SELECT tgname FROM pg_trigger
        UNION ALL SELECT nspname FROM pg_namespace UNION ALL SELECT app FROM django_migrations
        ORDER BY 1
    """)


def test_it_covers_existing_workflows_and_unapplies_without_a_trace():
    before, handle = catalog(), add.start(1)
    migrate()
    found = sql("SELECT workflow_uuid, serialization FROM dbos.workflow_status")
    sql("CREATE VIEW own_report AS SELECT name FROM dbos.workflow_status")
    with pytest.raises(InternalError, match="own_report"):
        migrate("zero")
    sql("DROP VIEW own_report")
    migrate("zero")
    assert found == [(handle.id, "portable_json")]
    assert catalog() == before
    assert handle.status() == "ENQUEUED"


def test_it_refuses_a_real_dbos_schema_and_changes_nothing():
    run_dbos_database_migrations(database_url())
    try:
        before = catalog()
        with pytest.raises(CommandError, match="already has a schema named dbos"):
            migrate()
        assert catalog() == before
    finally:
        sql("DROP SCHEMA dbos CASCADE")


def test_migrate_carries_a_changed_statement_to_its_function(monkeypatch):
    def function():
        return sql("""
            SELECT oid, proowner, proacl::text, proconfig FROM pg_proc
            WHERE oid = 'dbos._after_delete'::regproc
        """)

    migrate()
    try:
        before, _ = function(), (add.using(id="gone").start(1), add.using(id="kept").start(1))
        changed = "UPDATE dbos_workflow_status SET owner_xid = 'changed'"
        monkeypatch.setitem(schema.ENGINE_SQL, "detach_children", changed)
        call_command("migrate", verbosity=0)
        sql("DELETE FROM dbos.workflow_status WHERE workflow_uuid = 'gone'")
        assert sql("SELECT workflow_uuid, owner_xid FROM dbos_workflow_status") == [
            ("kept", "changed")
        ]
        assert function() == before
    finally:
        migrate("zero")


def test_sqlmigrate_prints_it(capsys):
    before = catalog()
    call_command("sqlmigrate", "dbos_interop", "0001")
    assert "CREATE VIEW dbos.workflow_status" in capsys.readouterr().out
    assert catalog() == before


def test_functions_may_name_later_columns_and_migrate_replaces_any_of_them(monkeypatch):
    def body(name):
        return sql("SELECT prosrc FROM pg_proc WHERE oid = %s::regproc", f"dbos.{name}")

    with monkeypatch.context() as patch:
        patch.setitem(
            schema.ENGINE_SQL, "detach_children", "SELECT later FROM dbos_workflow_status"
        )
        migrate("0001")
    try:
        enqueue = body("_on_enqueue")
        sql("""
            CREATE OR REPLACE FUNCTION dbos._on_enqueue() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RETURN NEW; END';
            CREATE FUNCTION dbos._cancel(other text) RETURNS void LANGUAGE sql AS ''
        """)
        migrate()
        assert body("_on_enqueue") == enqueue
        assert "SELECT later" not in body("_after_delete")[0][0]
        assert sql("SELECT to_regproc('dbos._cancel')") == [(None,)]
    finally:
        migrate("zero")


def schema_contents(name):
    return sql(
        """
        SELECT oid, xmin::text FROM pg_class WHERE relnamespace = %s::regnamespace
        UNION ALL SELECT oid, xmin::text FROM pg_proc WHERE pronamespace = %s::regnamespace
        ORDER BY 1
        """,
        name,
        name,
    )


def use_client(connect, name, id):
    client = connect(dbos_system_schema=name, serializer=DBOSPortableJSONSerializer())
    handle = enqueue(client, "interop.listen", workflow_id=id)
    client.send(id, "hello", "in")
    testing.drain()
    assert handle.get_result() == ["hello"]
    client.delete_workflow(client.fork_workflow(id, 2).workflow_id)


def test_the_views_can_sit_beside_a_real_dbos_schema(settings, connect):
    run_dbos_database_migrations(database_url())
    try:
        before, theirs = catalog(), schema_contents("dbos")
        settings.DBOS = {"INTEROP_SCHEMA": "Django-Side"}
        migrate()
        use_client(connect, "Django-Side", "beside")

        settings.DBOS = {}
        with pytest.raises(CommandError, match=r"stay in the schema Django-Side.*already exists"):
            migrate()
        migrate("zero")
        assert (catalog(), schema_contents("dbos")) == (before, theirs)
        assert sql("SELECT count(*) FROM dbos.workflow_status") == [(0,)]
    finally:
        sql("DROP SCHEMA dbos CASCADE")


def test_a_changed_setting_renames_the_schema(settings, connect):
    migrate("0001")
    try:
        sql("GRANT SELECT ON dbos.streams TO PUBLIC")
        sql("CREATE TABLE dbos.own ()")
        settings.DBOS = {"INTEROP_SCHEMA": "select"}
        with pytest.raises(CommandError, match=r"other tables would move with them \(own\)"):
            migrate()
        sql("DROP TABLE dbos.own")
        for name in ("select", "d.é 1"):
            settings.DBOS = {"INTEROP_SCHEMA": name}
            migrate()
            assert sql(f"""SELECT "{name}".enqueue_workflow('a', 'b', workflow_id => '{name}')""")
            assert sql(
                f"""SELECT has_table_privilege('public', '"{name}".streams', 'SELECT')"""
            ) == [(True,)]
        assert sql("SELECT to_regnamespace('dbos')") == [(None,)]
        settings.DBOS = {}
        migrate()
        use_client(connect, "dbos", "back")
    finally:
        migrate("zero")


@pytest.mark.parametrize("name", ["", None, "public", "pg_x", 'a"b', "a$$b", "é" * 32, "a\n"])
def test_a_bad_name_is_refused(settings, name):
    settings.DBOS = {"INTEROP_SCHEMA": name}
    assert [problem.id for problem in check_settings()] == ["dbos_django.E002"]
    with pytest.raises(CommandError, match="It must be up to 63 bytes"):
        schema.placement.wanted()


def test_a_role_with_the_schemas_name_keeps_its_default_schema(settings):
    [(role,)] = sql("SELECT current_user")
    reset = f'ALTER ROLE CURRENT_USER IN DATABASE "{connection.settings_dict["NAME"]}" RESET ALL'
    settings.DBOS = {"INTEROP_SCHEMA": role}
    sql("CREATE TABLE streams AS SELECT 'own' AS whose")
    try:
        migrate()
        assert sql("SELECT current_schema, whose FROM streams") == [("public", "own")]
        connection.close()
        assert sql("SELECT current_schema, whose FROM streams") == [("public", "own")]

        # This is how version 0.1.0 left the role.
        sql(f'{reset}; SET search_path = "$user", public')
        assert sql("SELECT current_schema") == [(role,)]
        schema.prepare("default")
        assert sql("SELECT current_schema") == [("public",)]
    finally:
        migrate("zero")
        sql(f"DROP TABLE streams; {reset}")
        connection.close()
