"""A step keeps what it does to its database session, and no other step gets it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async
from django.db import InternalError, connection, connections, transaction
from django.db.backends.signals import connection_created

import dbos_django as dbos
from tests.app.models import Account
from tests.support.common import mark, marks, note, result, wait_until
from tests.support.connections import database, django_pool, sql

shared_pool = ThreadPoolExecutor(1)
#: With one session, each step gets the one that the step before it had.
one_session = django_pool(1)


def in_thread(fn, *args):
    thread = threading.Thread(target=fn, args=args)
    thread.start()
    thread.join()


# Transactions that are left open


def leave_open(how):
    if how == "begin":
        sql("BEGIN")
    elif how == "atomic":
        transaction.atomic().__enter__()
    else:
        transaction.set_autocommit(False)
    mark("lost")


@dbos.step
def careless(how, where):
    if where == "thread":
        in_thread(leave_open, how)
    elif where == "pool":
        shared_pool.submit(leave_open, how).result()
    else:
        leave_open(how)


@dbos.step(isolate=True)
def careless_isolated(how, where):
    leave_open(how)


@dbos.step
async def careless_async(how, where):
    await (
        sync_to_async(leave_open)(how) if where == "async" else asyncio.to_thread(leave_open, how)
    )


@dbos.step
def careful():
    mark("kept")
    shared_pool.submit(mark, "kept").result()


@dbos.workflow
def leaves_open(how, where):
    steps = {"isolated": careless_isolated, "async": careless_async, "to_thread": careless_async}
    try:
        steps.get(where, careless)(how, where)
    except dbos.UsageError as error:
        return str(error)
    finally:
        careful()


def test_an_open_transaction_fails_only_its_step(start_worker):
    start_worker(prepare=one_session)
    cases = [
        (how, where)
        for how in ("begin", "atomic", "manual")
        for where in ("step", "thread", "pool", "isolated", "async", "to_thread")
    ]
    handles = {case: leaves_open.start(*case) for case in cases}
    for case, handle in handles.items():
        assert "returned with a transaction open" in (result(handle) or ""), case
    assert (marks("lost"), len(marks("kept"))) == ([], 2 * len(cases))
    still_open = """
        SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND state = 'idle in transaction'
    """
    wait_until(lambda: sql(still_open) == 0)


@dbos.step
def spans_jobs():
    block = transaction.atomic()
    shared_pool.submit(block.__enter__).result()
    shared_pool.submit(mark, "spanned").result()
    mark("paused")
    wait_until(lambda: marks("go on"))
    shared_pool.submit(block.__exit__, None, None, None).result()


@dbos.workflow
def calls(name, *args):
    return globals()[name](*args)


def test_a_transaction_that_spans_a_pools_jobs_takes_in_no_other_steps_writes(worker):
    spanning = calls.start("spans_jobs")
    wait_until(lambda: marks("paused"))
    result(calls.start("careful"))
    assert (marks("spanned"), len(marks("kept"))) == ([], 2)
    mark("go on")
    result(spanning)
    assert marks("spanned") == [None]


# Settings, locks and the like

LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 77"
#: What a step runs, and a query whose answer that changes.
CHANGES = [
    ("SET search_path = pg_catalog", "SHOW search_path"),
    ("SET ROLE pg_monitor", "SELECT current_user"),
    ("SET app.tenant = '7'", "SELECT coalesce(current_setting('app.tenant', true), '')"),
    ("SET app.origin = 'step'", "SHOW app.origin"),
    ("SET TIME ZONE 'Asia/Tokyo'", "SHOW TIME ZONE"),
    ("SET default_transaction_read_only = on", "SHOW default_transaction_read_only"),
    ("SELECT pg_advisory_lock(77)", f"{LOCKS} AND pid = pg_backend_pid()"),
    ("CREATE TEMP TABLE scratch ()", "SELECT to_regclass('scratch')::text"),
    ("PREPARE mine AS SELECT 1", "SELECT count(*) FROM pg_prepared_statements WHERE from_sql"),
    ("LISTEN mine", "SELECT count(*) FROM pg_listening_channels()"),
]


@dbos.workflow
def noted(key):
    return note(key, key)


@dbos.step
def ask(question):
    return sql(question)


@dbos.step
def change_session(change, question):
    sql(change)
    before = sql(question)
    dbos.set_event("changed", change)
    return before, noted.start(change).id, sql(question)


@dbos.step
def change_through_driver(change, question):
    with transaction.atomic():
        connection.connection.execute(change)
    return sql(question)


@dbos.step
def change_after_query(change, question):
    Account.objects.exists()
    connection.connection.execute(change)
    return sql(question)


@dbos.step
async def change_async(change, question):
    await sync_to_async(sql)(change)
    await dbos.aset_event("changed", change)
    return await sync_to_async(sql)(question)


@dbos.step
def change_on_own_loop(change, question):
    asyncio.run(sync_to_async(sql)(change))
    return asyncio.run(sync_to_async(sql)(question))


@dbos.step
def change_and_leave():
    with transaction.atomic():
        connection.connection.execute("SET app.origin = 'step'")


@dbos.workflow
def changes(name, change, question):
    return ask(question), globals()[name](change, question), ask(question)


def with_receiver():
    def set_origin(connection, **kwargs):
        connection.cursor().execute("SET app.origin = 'receiver'")

    one_session()
    connection_created.connect(set_origin, weak=False)


def test_a_step_keeps_its_session_to_its_end_and_the_next_gets_a_clean_one(start_worker):
    start_worker(prepare=with_receiver)
    for change, question in CHANGES:
        handle = changes.start("change_session", change, question)
        clean, (changed, child, at_end), afterwards = result(handle)
        assert clean == afterwards != changed == at_end, change
        assert dbos.get_event(handle.id, "changed") == change
        assert result(dbos.handle(child)) == change
    for name in (
        "change_through_driver",
        "change_after_query",
        "change_async",
        "change_on_own_loop",
    ):
        handle = changes.start(name, "SET app.origin = 'step'", "SHOW app.origin")
        assert list(result(handle)) == ["receiver", "step", "receiver"]
    result(calls.start("change_and_leave"))
    assert result(calls.start("ask", "SHOW app.origin")) == "receiver"


@dbos.transaction
def set_in_transaction(change, question):
    mark("set", change)
    sql(change)
    dbos.set_event("changed", change)
    return sql(question)


def test_a_transaction_step_may_change_its_search_path_or_role(start_worker):
    start_worker(prepare=one_session)
    for scope in ("LOCAL", "SESSION"):
        for name, value in (("search_path", "pg_catalog"), ("role", "pg_monitor")):
            change = f"SET {scope} {name} = {value}"
            handle = changes.start("set_in_transaction", change, f"SHOW {name}")
            clean, changed, afterwards = result(handle)
            assert clean == afterwards != changed == value
            assert marks("set").count(change) == 1


def write_read_only(how, write):
    if how == "default":
        sql("SET default_transaction_read_only = on")
    with transaction.atomic():
        if how == "transaction":
            sql("SET TRANSACTION READ ONLY")
        if write == "query":
            mark("refused")
        elif write == "event":
            dbos.set_event("refused", True)
        elif write == "start":
            noted.start("refused")


@dbos.step
def read_only_step(how, write):
    write_read_only(how, write)


@dbos.transaction
def read_only_transaction(how, write):
    write_read_only(how, write)


@dbos.transaction
def only_reads():
    sql("SET TRANSACTION READ ONLY")


def test_a_steps_own_read_only_transaction_is_its_error_and_no_outage(worker):
    for write in ("query", "event", "start"):
        for name, how in [
            ("read_only_step", "transaction"),
            ("read_only_step", "default"),
            ("read_only_transaction", "transaction"),
        ]:
            with pytest.raises(InternalError, match="read-only"):
                result(calls.start(name, how, write))
    with pytest.raises(dbos.UsageError, match="read-only"):
        result(calls.start("only_reads"))
    result(calls.start("read_only_step", "transaction", None))


# Iterators


@dbos.step
def iterates(stop_at):
    seen = 0
    rows = Account.objects.iterator(chunk_size=2)
    abandoned.append(rows)
    for account in rows:
        dbos.set_event("at", account.name)
        if (seen := seen + 1) == stop_at:
            break
    return seen


@dbos.step
async def iterates_async(stop_at):
    seen = 0
    rows = Account.objects.aiterator(chunk_size=2)
    abandoned.append(rows)
    async for account in rows:
        await dbos.aset_event("at", account.name)
        if (seen := seen + 1) == stop_at:
            break
    return seen


abandoned = []


@pytest.mark.parametrize(
    "prepare", [django_pool(2), database(CONN_MAX_AGE=0.001, CONN_HEALTH_CHECKS=True)]
)
def test_an_iterator_keeps_its_cursor_across_calls_and_no_longer_than_its_step(
    start_worker, prepare
):
    Account.objects.bulk_create(Account(name=n) for n in range(9))
    start_worker(prepare=prepare)
    handles = [
        calls.start(name, stop_at)
        for name in ("iterates", "iterates_async")
        for stop_at in (3, None, 3, None)
    ]
    assert [result(handle) for handle in handles] == [3, 9] * 4
    assert result(calls.start("ask", "SELECT count(*) FROM pg_cursors")) == 0


# Steps that need two sessions at once


@dbos.step
def waits_for_thread(key):
    with transaction.atomic():
        mark(key)
        in_thread(mark, key)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(mark, [key] * 3))


@dbos.step
def uses_both(outer, inner):
    with transaction.atomic(outer), transaction.atomic(inner):
        sql("SELECT pg_sleep(0.05)", using=outer)
        return sql("SELECT pg_backend_pid()", using=outer) != sql(
            "SELECT pg_backend_pid()", using=inner
        )


@dbos.step
def leaves_other_open():
    sql("BEGIN", using="other")


def test_steps_that_need_a_second_session_do_not_deadlock(start_worker, django_db_blocker):
    def with_second_alias():
        django_db_blocker.unblock()  # A test may otherwise use only the aliases that it names.
        one_session()
        connections.settings["other"] = dict(connections.settings["default"])

    start_worker(prepare=with_second_alias)
    for handle in [calls.start("waits_for_thread", "both") for _ in range(6)]:
        result(handle)
    assert len(marks("both")) == 30
    orders = [("default", "other"), ("other", "default")] * 4
    assert all(map(result, [calls.start("uses_both", *order) for order in orders]))
    with pytest.raises(dbos.UsageError, match="open on the database 'other'"):
        result(calls.start("leaves_other_open"))
