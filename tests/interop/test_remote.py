"""Django starts, awaits, messages and cancels the workflows of a real DBOS application."""

import asyncio
import base64
import pickle
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache, partial

import pytest
from asgiref.sync import async_to_sync
from django.db import OperationalError, connections, transaction
from django.test.utils import CaptureQueriesContext

import dbos_django as dbos
from dbos_django import testing
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.db.statements import Statement
from dbos_django.engine.run_results import Released
from dbos_django.engine.run_transactions import CheckpointTransaction
from dbos_django.features.remote import calls, polling, sessions
from dbos_django.interop import remote
from dbos_django.models import Waiter
from tests.support.common import book, mark, marks, result, row, step_names, wait_until
from tests.support.interop import wait_until_parked
from tests.support.remote import Application


@pytest.fixture(scope="module")
def applications(django_db_setup):
    """One in Django's database and one in another, each started when it is first needed."""
    with ExitStack() as stack:
        yield cache(lambda *place: stack.enter_context(Application("python", *place).running()))


@pytest.fixture
def same(applications, transactional_db):
    applications(None, "Billing-1").forget_all()
    return applications(None, "Billing-1")


@pytest.fixture
def other(applications, transactional_db, django_db_blocker):
    with applications("billing", "dbos").in_settings(django_db_blocker) as app:
        app.forget_all()
        yield app


@pytest.fixture(params=["same", "other"])
def app(request, transactional_db):
    return request.getfixturevalue(request.param)


def theirs(name, place):
    return remote(name, "billing", *place)


def failure(call):
    try:
        return call()
    except dbos.WorkflowError as error:
        return type(error).__name__


@dbos.step
def start_in_step(place):
    assert theirs("add", place).start(1).result() == 1
    return theirs("chat", place).start()


@dbos.workflow
def converse(place):
    chat = start_in_step(place)
    seen = [dbos.get_event(chat, "stage"), chat.status(), dbos.select(chat, dbos.timer(0.1))]
    seen += [failure(lambda: chat.result(timeout=0.1)), dbos.send(chat, "hello", "in")]
    seen += [list(dbos.read_stream(chat, "log")), dbos.select(dbos.message(), chat)]
    mixed = [theirs("add", place).start(1, 2), local.start(), theirs("fail", place).start()]
    seen += [[str(each) for each in dbos.gather(mixed, return_exceptions=True)]]
    doomed = theirs("chat", place).using(id="doomed").start()
    return [*seen, dbos.cancel(doomed), failure(doomed.result), theirs("add", place)(4, b=5)]


@dbos.workflow
def local():
    return "ours"


@dbos.workflow
async def aconverse(place):
    chat = await theirs("chat", place).astart()
    stage = await dbos.aget_event(chat, "stage")
    await dbos.asend(chat, "hello", "in")
    log = [value async for value in dbos.aread_stream(chat, "log")]
    add = theirs("add", place)
    return [stage, log, await asyncio.gather(chat.aresult(), add(1, 2), add.acall(3, 4))]


@dbos.workflow
def call(name, place, *args):
    dbos.compensate(book, "undone")
    return theirs(name, place)(*args)


@dbos.workflow
def await_all(handles):
    return dbos.gather(handles)


def test_calls_from_a_view(app):
    assert result(app.workflow("add").start(2, b=3)) == 5
    typed = app.workflow("types").start(Decimal("1.50"), datetime(2031, 1, 1, tzinfo=UTC))
    assert result(typed) == ["Decimal('1.50')", 2031]
    assert dbos.gather(app.workflow("add").start_many([(1,), (2, 3)]), timeout=30) == [1, 5]
    failed = app.workflow("fail").start()
    for read in (failed.result, lambda: dbos.get_event(failed, "stage")):
        with pytest.raises(dbos.RemoteError, match="ValueError: no such account") as raised:
            read()
        assert (raised.value.name, raised.value.code) == ("ValueError", 404)

    chat = app.workflow("chat").start()
    assert dbos.read_stream_value(chat, "log", 0, timeout=30) == "first"
    assert (dbos.get_event(chat, "stage"), chat.status()) == ("listening", "PENDING")
    assert dbos.get_event(chat, "never", timeout=0.05, default=None) is None
    assert "has it as PENDING" in chat.why()
    assert dbos.send(chat, {"n": 1}, "in", idempotency_key="once")
    assert dbos.send(chat, {"n": 2}, "in", idempotency_key="once")
    assert list(dbos.read_stream(chat, "log")) == ["first", {"n": 1}]
    assert list(dbos.read_stream(chat, "log", offset=7)) == []
    assert async_to_sync(chat.aresult)() == {"n": 1}
    assert not dbos.send(chat, "late", "in")
    assert app.sql("SELECT count(*) FROM dbos.notifications") == [(1,)]
    app.sql("DELETE FROM dbos.workflow_events WHERE key = 'secret'")
    progress = chat.progress("log", 1)
    assert (progress.events, progress.values) == ({"stage": "listening"}, [{"n": 1}])
    assert (progress.offset, progress.done) == (2, True)

    nobody = app.workflow("add").handle("nobody")
    for refused in (nobody.status, nobody.result, partial(dbos.send, nobody, 1)):
        assert failure(refused) == "WorkflowNotFound"
    assert failure(lambda: nobody.result(0.05, wait_for_start=True)) == "WaitTimeout"
    assert failure(lambda: dbos.cancel(nobody)) == "WorkflowNotFound"


def test_calls_from_bodies_and_steps(app, worker):
    sync, concurrent = converse.start(app.place), aconverse.start(app.place)
    assert result(sync) == [
        *("listening", "PENDING", (1, None), "WaitTimeout", True, ["first", "hello"], (1, "hello")),
        *(["3", "ours", "ValueError: no such account"], ["doomed"], "WorkflowCancelled", 9),
    ]
    assert result(concurrent) == ["listening", ["first", "hello"], ["hello", 3, 7]]
    assert (app.count("chat"), app.count("add")) == (3, 5)
    testing.assert_replays(sync)
    testing.assert_replays(concurrent)
    assert (app.count("chat"), app.count("add")) == (3, 5)


def test_a_cancel_can_reach_descendants_and_wakes_their_waiters(same):
    parent = same.workflow("parent").start()
    child = dbos.get_event(parent, "child", timeout=30)
    # Only DBOS's enterprise edition suspends, so these rows are written as it would.
    waiter = same.workflow("add").using(delay=3600, queue="unserved").start(1)
    suspend = "UPDATE dbos.workflow_status SET status = 'SUSPENDED', suspend_key = %s"
    same.sql(f"{suspend} WHERE workflow_uuid = %s", f"__dbos_result__:{child}", waiter.id)
    same.sql("UPDATE dbos.workflow_status SET result_waiter_ids = %s", [waiter.id])
    assert dbos.cancel(parent, children=True) == [parent.id, child]
    assert dbos.cancel(parent) == []
    due = "SELECT coalesce(delay_until_epoch_ms, 0) FROM dbos.workflow_status WHERE name = 'add'"
    assert same.sql(due) == [(0,)]


def test_a_start_commits_with_the_transaction_on_its_database(app):
    add = app.workflow("add")
    with transaction.atomic(using=app.database):
        handle = add.start(1)
        with pytest.raises(dbos.UsageError, match="open transaction"):
            handle.result()
        transaction.set_rollback(True, using=app.database)
    assert app.count("add") == 0
    with transaction.atomic(using=app.database):
        handle = add.using(dedup_key="k").start(2)
        with pytest.raises(dbos.WorkflowExists):  # It leaves the transaction usable.
            add.using(dedup_key="k", on_duplicate="reject").start(3)
        assert app.count("add") == 0
    assert result(handle) == 2


@dbos.transaction
def start_in_transaction(place):
    return theirs("add", place).start(1)


def test_a_transaction_step_can_start_only_in_its_own_database(same, other):
    assert result(testing.run(start_in_transaction, same.place)) == 1
    with pytest.raises(dbos.UsageError, match="cannot commit with its checkpoint"):
        testing.run(start_in_transaction, other.place)
    assert other.count("add") == 0


@dbos.workflow(timeout=600)
def start_with_deadline(place):
    return theirs("add", place).using(queue="unserved").start(1)


def test_start_options(same):
    add = same.workflow("add").using(queue="unserved")
    first = add.using(id="a", dedup_key="k", priority=3, delay=60, timeout=5, attributes={"n": 1})
    assert first.start(1).created
    columns = "status, priority, workflow_timeout_ms, attributes, delay_until_epoch_ms - created_at"
    ((*stored, delay),) = same.sql(f"SELECT {columns} FROM dbos.workflow_status")
    assert (stored, round(delay, -4)) == (["DELAYED", 3, 5000, {"n": 1}], 60_000)
    for again in (add.using(id="a").start(2), add.using(dedup_key="k").start(2)):
        assert (again.id, again.created) == ("a", False)
    for taken in (add.using(id="a", id_reuse="reject"), same.workflow("fail").using(id="a")):
        assert failure(taken.start) == "WorkflowExists"
    child = testing.run(start_with_deadline, same.place)
    left = "SELECT workflow_deadline_epoch_ms - created_at FROM dbos.workflow_status"
    assert 590_000 < same.sql(f"{left} WHERE workflow_uuid = %s", child.id)[0][0] < 601_000
    assert failure(same.workflow("chat").using(timeout=0.01).start().result) == "DeadlineExceeded"


def test_bad_input_is_refused_and_a_namesake_of_ours_is_left_alone(same):
    ours, add = local.using(id="twin").start(), same.workflow("add")
    twin = add.handle("twin")
    for refused in (
        lambda: remote("add", "billing", schema='a"; --'),
        lambda: remote("add", None),
        lambda: add.using(subject=None),
        lambda: add.start({1, 2}),
        lambda: add.using(id="a").start_many([(1,)]),
        lambda: dbos.delete(twin),
        lambda: dbos.cancel_many([twin]),
        lambda: dbos.send_many([(twin, 1)]),
        twin.steps,
    ):
        with pytest.raises(dbos.InvalidArgument):
            refused()
    assert failure(lambda: add(1)) == "UsageError"
    assert (ours.status(), same.count("add")) == ("ENQUEUED", 0)
    assert twin != ours


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


def test_only_plain_json_is_read(same):
    chat = same.workflow("chat").start()
    with pytest.raises(dbos.SerializationError, match=r"event 'secret'.*'py_pickle'.*portable"):
        dbos.get_event(chat, "secret", timeout=30)
    done = same.workflow("add").start(1)
    result(done)

    def read(text, format):
        same.sql("UPDATE dbos.workflow_output SET output = %s", text)
        same.sql("UPDATE dbos.workflow_status SET serialization = %s WHERE name = 'add'", format)
        return failure(done.result)

    bomb = base64.b64encode(pickle.dumps(Bomb())).decode()
    tagged = '{"__dbos__": "decimal", "value": "1"}'
    for text, format in [(bomb, "py_pickle"), (bomb, None), (tagged, "django_json")]:
        assert read(text, format) == "SerializationError"
    assert read("{", "portable_json") == "SerializationError"
    assert read(tagged, "portable_json") == {"__dbos__": "decimal", "value": "1"}


def test_an_unknown_schema_is_refused_and_blocks_a_workflow(app):
    with pytest.raises(dbos.SetupError, match="no DBOS application in the schema 'absent'"):
        remote("add", "billing", "absent", app.database).start(1)
    with pytest.raises(dbos.SetupError, match="DATABASES has no PostgreSQL database"):
        remote("add", "billing", database="absent").start(1)
    chat = app.workflow("chat").start()
    waiting = await_all.start([chat])
    testing.drain()
    try:
        for version, advice in [(122, "Upgrade DBOS"), (143, "Upgrade dbos_django")]:
            app.sql("UPDATE dbos.dbos_migrations SET version = %s", version)
            with pytest.raises(dbos.SetupError, match=f"version {version}.*123 to 142.*{advice}"):
                app.workflow("add").start(1)
        starting = call.start("add", app.place, 1)
        testing.drain()
        for handle in (starting, waiting):
            assert row(handle).reason == "blocked"
            assert "schema version 143" in handle.why()
    finally:
        app.sql("UPDATE dbos.dbos_migrations SET version = 142")
    dbos.send(chat, "hello", "in")
    dbos.retry_many([starting, waiting])
    wait_until(lambda: testing.drain() >= 0 and starting.status() == waiting.status() == "SUCCESS")
    assert (starting.result(), waiting.result(), marks("undone")) == (1, ["hello"], [])


def test_waits_park_and_share_one_query(other, admin_client):
    chats = other.workflow("chat").using(queue="unserved").start_many([()] * 22)
    single = await_all.start_many([([chat],) for chat in chats[:20]])
    both = await_all.start(chats[20:])
    testing.drain()
    address = f"remote:billing/dbos/{chats[0].id}"
    assert single[0].why() == f"Waiting for the result of {address!r}."
    page = admin_client.get(f"/admin/dbos_django/workflowstatus/{single[0].id}/change/")
    assert f"Waiting for the result of <b>{address}</b>" in page.text
    with CaptureQueriesContext(connections["billing"]) as queries:
        assert polling.poll(DjangoConnection(), pytest.fail).finished == 0
    assert len(queries) == 3  # Two of them check the version.
    assert testing.drain() == 0

    succeed = "UPDATE dbos.workflow_status SET status = 'SUCCESS' WHERE workflow_uuid = %s"
    other.sql(succeed, chats[20].id)
    assert testing.drain() == 0  # A gather is woken once, by its last result.
    other.sql(succeed, chats[21].id)
    dbos.cancel(chats[0])
    assert testing.drain() == 2
    assert (both.result(), failure(single[0].result)) == ([None, None], "WorkflowCancelled")
    dbos.cancel_many(single)
    assert not Waiter.objects.exists()


def test_run_waits_for_a_real_application_before_it_skips_time(other):
    assert testing.run(patient, other.place) == 3


@dbos.workflow
def patient(place):
    return theirs("add", place).start(1, 2).result(timeout=timedelta(hours=1))


@dbos.workflow
def start_and_send(place, options):
    chat = theirs("chat", place).using(**options).start()
    return [chat.created, dbos.send(chat, "hello", "in"), chat.result()]


@pytest.mark.parametrize("options", [{}, {"id": "mine", "id_reuse": "reject"}])
def test_a_crash_before_the_checkpoint_repeats_no_start_or_message(other, monkeypatch, options):
    lost, finish = [], CheckpointTransaction.finish

    def lose_each_once(self, db, outcomes):
        if outcomes and self._call.id not in lost:
            lost.append(self._call.id)
            raise self.run.halt(Released())
        finish(self, db, outcomes)

    monkeypatch.setattr(CheckpointTransaction, "finish", lose_each_once)
    assert testing.run(start_and_send, other.place, options) == [True, True, "hello"]
    assert lost == [1, 2, 3]
    assert other.count("chat") == 1
    assert other.sql("SELECT count(*) FROM dbos.notifications") == [(1,)]


@dbos.workflow
def call_in_step(place):
    dbos.compensate(book, "undone")
    return add_in_step(place)


@dbos.step
def add_in_step(place):
    mark("attempt")
    return theirs("add", place).start(7).result()


@dbos.workflow
def peek(handle):
    return handle.result(timeout=0)


@dbos.transaction
def peek_in_transaction(handle):
    return handle.result(timeout=0)


@dbos.step
def await_start(handle):
    return handle.result(wait_for_start=True)


def test_a_wait_for_a_start_outlasts_an_outage(other, monkeypatch):
    add, run, reads = other.workflow("add"), sessions.run, []

    def down_then_absent_then_started(system, work, *, writes):
        reads.append(system)
        if len(reads) == 1:
            raise sessions.Unreachable("billing", ConnectionError())
        if len(reads) == 3:
            other.sql("SELECT dbos.enqueue_workflow('add', 'billing', '{7}', workflow_id => 'a')")
        return run(system, work, writes=writes)

    monkeypatch.setattr(sessions, "run", down_then_absent_then_started)
    monkeypatch.setattr(calls, "waits_out_outages", lambda call: True)  # As on a worker.
    assert testing.run(await_start, add.handle("a")) == 7


def test_an_outage_of_the_other_database_harms_no_workflow(other, proxy, start_worker):
    chat = other.workflow("chat").start()
    done = other.workflow("types").start(1, datetime(2031, 1, 1, tzinfo=UTC))
    result(done)
    connections["billing"].close()
    connections["billing"].settings_dict["HOST"] = proxy.directory
    start_worker()
    waiting = await_all.start([chat])
    wait_until_parked(waiting.id)

    proxy.down = True
    proxy.drop_connections()
    starting, stepping = call.start("add", other.place, 1, 2), call_in_step.start(other.place)
    late, hasty = await_all.start([chat]), peek.start(done)
    expected = (
        "the database 'billing' of a DBOS application to recover (OperationalError). The next"
    )
    wait_until(lambda: expected in starting.why() and marks("attempt"))
    wait_until_parked(late.id)
    wait_until_parked(hasty.id)
    locked = peek_in_transaction.start(done)
    wait_until(lambda: row(locked).outages)
    assert result(local.start()) == "ours"
    with pytest.raises(OperationalError, match="The database 'billing' cannot be used"):
        chat.status()

    lost = proxy.lose_answer(after=b"remote_insert", times=2)
    proxy.down = False
    dbos.send(chat, "hello", "in")
    assert [result(h) for h in (starting, stepping, waiting, late)] == [3, 7, ["hello"], ["hello"]]
    assert result(hasty) == result(locked) == ["1", 2031]  # No timeout was taken for the answer.
    assert (lost.happened, other.count("add")) == (2, 2)
    assert (len(marks("attempt")), marks("undone")) == (1, [])
    assert step_names(starting)[1:] == ["remote:add", "DBOS.getResult"]


def test_a_silent_server_is_cut_off_and_then_left_alone(other, monkeypatch):
    monkeypatch.setattr(sessions, "_SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(sessions, "_LEAST_REST_SECONDS", 60)
    billing = sessions.RemotePool("billing")
    with pytest.raises(sessions.Unreachable):
        billing.run(lambda db: db.run(Statement("hang", "SELECT pg_sleep(60)")))
    with pytest.raises(sessions.Unreachable):
        billing.run(lambda db: pytest.fail("The database was tried again at once."))
    assert billing.pool.size == 0


@dbos.step
def call_off(handle):
    dbos.cancel(handle)


@dbos.step
async def add_in_async_step(place):
    return await (await theirs("add", place).astart(1, 1)).aresult()


@dbos.workflow
async def race(place):
    chat = await theirs("chat", place).using(id="slow").astart()
    await dbos.acompensate(call_off, chat)
    with suppress(TimeoutError):
        await asyncio.wait_for(chat.aresult(), 0.2)
    await dbos.aset_event("sum", await add_in_async_step(place))
    await chat.aresult()


def test_a_compensation_cancels_the_remote_workflow_with_its_caller(other, worker):
    caller, chat = race.start(other.place), other.workflow("chat").handle("slow")
    assert dbos.get_event(caller, "sum", timeout=30) == 2
    dbos.cancel(caller)
    assert failure(lambda: result(chat)) == "WorkflowCancelled"


def test_a_replay_keeps_the_remote_workflow_and_a_rewind_starts_another(other):
    caller = call.start("fail", other.place)
    wait_until(lambda: testing.drain() >= 0 and caller.status() == "ERROR")
    assert failure(caller.result) == "RemoteError"
    plain = patient.start(other.place)
    for starts in (1, 2):
        wait_until(lambda: testing.drain() >= 0 and plain.status() == "SUCCESS")
        assert other.count("add") == starts
        dbos.rewind(plain)


def test_a_stream_goes_to_a_browser(other, rf):
    chat = other.workflow("chat").start()
    dbos.send(chat, "hello", "in")
    sent = b"".join(dbos.StreamResponse(rf.get("/"), chat, "log", seconds=30))
    assert b'id: 1\ndata: "first"\n\nid: 2\ndata: "hello"\n\nevent: end\ndata: done' in sent


def test_the_documented_privileges_are_enough(other):
    role = f"{other.name}_role"
    other.sql(
        f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA dbos TO {role};"
        f"GRANT SELECT ON ALL TABLES IN SCHEMA dbos TO {role}; GRANT INSERT, UPDATE"
        f" ON dbos.workflow_status, dbos.workflow_input, dbos.notifications TO {role}"
    )
    try:
        connections["billing"].cursor().execute(f"SET ROLE {role}")
        chat, doomed = other.workflow("chat", app_name="billing").start_many([(), ()])
        dbos.send(chat, "hello", "in")
        assert (result(chat), dbos.cancel(doomed)) == ("hello", [doomed.id])
    finally:
        other.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")
