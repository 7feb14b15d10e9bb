"""Database errors that a step brings on itself are no outage, or it would be repeated for ever."""

import pytest
from django.db import connection

import dbos_django as dbos
from tests.support.common import row, wait_until

pytestmark = pytest.mark.django_db

_DEFERRED_CHECK = """
    CREATE TEMP TABLE entries (amount int);
    CREATE FUNCTION pg_temp.check_balance() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {}; END';
    CREATE CONSTRAINT TRIGGER balanced AFTER INSERT ON entries INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION pg_temp.check_balance();
    INSERT INTO entries VALUES (1)
"""


def execute(sql):
    connection.cursor().execute(sql)


@dbos.workflow
def querying(sql, in_transaction):
    (dbos.transaction if in_transaction else dbos.step)(execute)(sql)


@pytest.mark.parametrize(
    ("sql", "in_transaction"),
    [
        (_DEFERRED_CHECK.format("RAISE ''unbalanced''"), True),
        (_DEFERRED_CHECK.format("PERFORM no_such_column FROM entries"), True),
        ("SELECT pg_read_file('no-such-import.csv')", False),
    ],
    ids=["a trigger refuses the commit", "a trigger breaks at the commit", "a missing file"],
)
def test_it_fails_the_workflow(worker, sql, in_transaction):
    handle = querying.start(sql, in_transaction)
    wait_until(lambda: row(handle).status == "ERROR" or row(handle).outages)
    assert (row(handle).status, row(handle).failed_step) == ("ERROR", "execute")
