"""Model instances as arguments and results, and workflows and steps as methods of models."""

import copy
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import pydantic
import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import connection, connections
from django.db.backends.sqlite3.base import DatabaseWrapper
from django.test.utils import CaptureQueriesContext
from django.utils.functional import SimpleLazyObject

import dbos_django as dbos
from dbos_django import serialization, testing
from dbos_django.features.start import starter
from dbos_django.models import Schedule, WorkflowInput, WorkflowStatus
from dbos_django.serialization import instances
from dbos_django.serialization.references import Row
from tests.app.models import Account, SavingsAccount
from tests.support.common import marks, note, result
from tests.support.wallets import GiftWallet, Seat, SharedWallet, Wallet

pytestmark = pytest.mark.django_db
DAY = date(2030, 1, 2)


@pytest.fixture
def wallet():
    return Wallet.objects.create(owner="Ada", balance=10)


def balance(wallet):
    return Wallet._base_manager.get(pk=wallet.pk).balance


def about(instance):
    return set(WorkflowStatus.objects.about(instance).values_list("pk", flat=True))


def in_body(fn, *args):
    @dbos.workflow(name="in body")
    def body(*given):
        return fn(*given)

    return testing.run(body, *args)


@dbos.step
def describe(instance, field):
    return type(instance).__name__, getattr(instance, field)


@dbos.workflow
def look(instance, field):
    return describe(instance, field)


@dbos.workflow
def echo(value=None, *others):
    return value


@pytest.mark.parametrize(
    ("model", "values", "field"),
    [
        (Account, {"name": "Ada"}, "name"),
        (Account, {"pk": "7", "name": "Ada"}, "name"),
        (SavingsAccount, {"name": "Ada"}, "name"),
        (Wallet, {"owner": "Ada", "closed": True}, "owner"),
        (GiftWallet, {"owner": "Ada"}, "owner"),
        (SharedWallet, {"owner": "Ada"}, "owner"),
        (Seat, {"day": DAY, "number": 3, "guest": "Ada"}, "guest"),
    ],
)
def test_a_step_gets_the_row_as_it_is_now(model, values, field):
    instance = model.objects.create(**values)
    handle, same = look.start(instance, field), echo.start(instance)
    assert "Ada" not in WorkflowInput.objects.get(pk=handle.id).inputs
    model._base_manager.update(**{field: "Grace"})
    testing.drain()
    assert handle.result() == (model.__name__, "Grace")
    assert (type(same.result()), vars(same.result())[field]) == (model, "Grace")
    assert about(instance) == {handle.id, same.id}


@dataclass(frozen=True, slots=True)
class Transfer:
    source: Any


class Pair(NamedTuple):
    left: Any


class Basket(pydantic.BaseModel, arbitrary_types_allowed=True):
    wallet: Wallet


def test_references_are_loaded_inside_containers_as_one_instance(wallet):
    def unpack(value):
        found = [
            value["list"][0][0],
            value["data"].source,
            value["pair"].left,
            value["model"].wallet,
            *value["set"],
            *value["keys"],
        ]
        return {type(each).__name__ for each in found}, len(set(map(id, found)))

    value = {
        "list": [(wallet,)],
        "data": Transfer(wallet),
        "pair": Pair(wallet),
        "model": Basket(wallet=wallet),
        "set": {wallet},
        "keys": {wallet: 1},
    }
    assert in_body(dbos.step(unpack), value) == ({"Wallet"}, 1)
    assert unpack(testing.run(echo, value)) == ({"Wallet"}, 1)


@pytest.mark.parametrize("model", [Wallet, Seat])
def test_a_thousand_references_load_in_one_query(model):
    rows = [Wallet() if model is Wallet else Seat(day=DAY, number=n) for n in range(1000)]
    keys = dbos.step(lambda given: [each.pk for each in given], name="keys")
    model.objects.bulk_create(rows)
    with CaptureQueriesContext(connection) as queries:
        assert in_body(lambda given: (keys(given), given), rows) == ([r.pk for r in rows], rows)
    # One is for the step, and one for result().
    assert sum(f'FROM "{model._meta.db_table}"' in query["sql"] for query in queries) == 2


def test_arguments_are_not_searched_in_a_workflow_without_references(monkeypatch):
    monkeypatch.setattr(instances, "rows_in", pytest.fail)
    assert in_body(lambda value: note("key", [len(value)]), (DAY, 2)) == [2]


def test_a_body_has_the_key_and_the_class(wallet):
    shared = SharedWallet.objects.create()

    def body(first, again, other):
        assert isinstance(other, Wallet)
        assert first == again != other
        assert len({first, again}) == 1
        assert first == Wallet(pk=first.id) == copy.deepcopy(first)
        assert other.pk == other.id == other.wallet_ptr_id
        return first.pk, first.after_fee(5), repr(first)

    expected = wallet.pk, 4, f"<reference to Wallet {wallet.pk}>"
    assert in_body(body, wallet, wallet, shared) == expected


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda wallet: wallet.balance, "reads the field 'balance' of Wallet"),
        (lambda wallet: getattr(wallet, "balance", 0), "reads the field 'balance'"),
        (lambda wallet: f"{wallet}", "reads the field 'owner'"),
        (lambda wallet: wallet.sharedwallet, "reads the field 'sharedwallet'"),
        (lambda wallet: setattr(wallet, "balance", 1), "changes 'balance'"),
        (lambda wallet: setattr(wallet, "pk", 1), "changes 'pk'"),
        (lambda wallet: wallet.save(), r"calls save\(\)"),
        (lambda wallet: wallet.delete(), r"calls delete\(\)"),
    ],
)
def test_a_body_can_neither_read_nor_change_fields(wallet, mistake, message):
    with pytest.raises(dbos.UsageError, match=message):
        in_body(mistake, wallet)
    # A step's result is the same on the first run as on a replay.
    fetch = dbos.step(Wallet.objects.get, name="fetch")
    with pytest.raises(dbos.UsageError, match=message):
        in_body(lambda: mistake(fetch()))


def test_each_attempt_and_each_step_gets_its_own_instance(wallet):
    seen = []

    @dbos.step(retries=1)
    def spoil(given):
        seen.append(given.balance)
        given.balance = 0
        if len(seen) == 1:
            raise OSError

    def body(given):
        spoil(given)
        dbos.step(lambda: (setattr(given, "owner", "Grace"), given.save()), name="closure")()
        return dbos.step(lambda: (str(given), given.balance), name="closure")()

    assert in_body(body, wallet) == ("Grace's wallet", 10)
    assert seen == [10, 10]


def test_a_row_that_has_gone_raises_in_the_step_and_leaves_results_readable(wallet):
    other, key = Wallet.objects.create(owner="Grace"), wallet.pk
    failing, listing = look.start(wallet, "owner"), echo.start([wallet, other])
    wallet.delete()
    testing.drain()
    with pytest.raises(Wallet.DoesNotExist, match=f"Wallet {key} has been deleted"):
        failing.result()
    gone, kept = listing.result()
    assert (gone.pk, kept.owner) == (key, "Grace")
    with pytest.raises(Wallet.DoesNotExist):
        _ = gone.owner


@pytest.mark.parametrize(
    "limit",
    [
        "GRANT SELECT ON app_wallet TO {role}",
        """GRANT ALL ON app_wallet TO {role}; ALTER TABLE app_wallet ENABLE ROW LEVEL SECURITY;
        CREATE POLICY reading ON app_wallet FOR SELECT USING (true)""",
    ],
    ids=["privileges", "row-level security"],
)
def test_a_row_that_may_only_be_read_is_loaded_without_a_lock(wallet, monkeypatch, limit):
    monkeypatch.setattr(instances, "_lockable", set())
    role, row = f"reader_{wallet.pk.hex}", Row(Wallet, wallet.pk, "default")
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE ROLE {role}; {limit.format(role=role)}; SET LOCAL ROLE {role}")
        assert instances.load([row], must_exist=True, lock_on="default") == {row: wallet}
        cursor.execute("RESET ROLE")


def test_a_row_of_an_unmanaged_table_is_locked(wallet, monkeypatch):
    monkeypatch.setattr(Wallet._meta, "managed", False)
    with CaptureQueriesContext(connection) as queries:
        instances.load([Row(Wallet, wallet.pk, "default")], must_exist=True, lock_on="default")
    assert queries[-1]["sql"].endswith("FOR NO KEY UPDATE")


def test_a_step_can_be_made_of_a_references_method(wallet):
    assert in_body(lambda given: dbos.transaction(given.delete)(), wallet) == (1, {"app.Wallet": 1})


def test_what_has_no_row_is_refused(wallet):
    wallet.delete()
    for value in (Wallet(), Account(pk=7), wallet, Wallet.objects.all()):
        with pytest.raises(dbos.SerializationError, match=r"args\[0\]\[0\]: .*(unsaved|queryset)"):
            echo.start([value])
    assert not WorkflowStatus.objects.exists()


@pytest.mark.parametrize("change", [("app.wallet", "app.purse"), ("default", "archive")])
def test_a_missing_model_or_database_is_a_change_of_code(wallet, change):
    text, format = serialization.dump(wallet)
    with pytest.raises(dbos.CodeChanged, match=change[1]):
        serialization.load(text.replace(*change), format)


def test_messages_events_streams_and_errors_hold_references(wallet):
    @dbos.step
    def refuse(given):
        raise ValidationError("%(wallet)s is empty", params={"wallet": given})

    @dbos.workflow
    def relay():
        received = dbos.recv()
        dbos.set_event("wallet", received)
        dbos.write_stream("wallets", received)
        try:
            refuse(received)
        except ValidationError as error:
            return error.messages, describe(error.params["wallet"], "balance")

    handle = relay.start()
    dbos.send(handle, wallet)
    testing.drain()
    assert handle.result() == (["Ada's wallet is empty"], ("Wallet", 10))
    found = [dbos.get_event(handle, "wallet"), *dbos.read_stream(handle, "wallets")]
    found.append(handle.steps()[0].output)
    assert [(type(each), each.owner) for each in found] == [(Wallet, "Ada")] * 3


def test_an_async_view_passes_a_lazy_user_and_gets_an_instance():
    User.objects.create(username="ada")
    handle = async_to_sync(echo.astart)(SimpleLazyObject(User.objects.get))
    testing.drain()

    async def view():
        with pytest.raises(dbos.SerializationError, match="auser"):
            await dbos.asend(handle, SimpleLazyObject(User.objects.get))
        return (await handle.aresult()).username, (await dbos.agather([handle]))[0].username

    assert async_to_sync(view)() == ("ada", "ada")
    assert about(User.objects.get()) == {handle.id}


@pytest.fixture
def archive():
    settings = connection.settings_dict | {"NAME": ":memory:", "OPTIONS": {}}
    other = connections["archive"] = DatabaseWrapper(settings, "archive")
    with other.schema_editor() as editor:
        editor.create_model(Account)
    yield Account.objects.using("archive")
    other.connection.close()
    del connections["archive"]


class Replicated:
    def db_for_read(self, model, **hints):
        return "archive" if model is Account else None

    def db_for_write(self, model, **hints):
        return "default"


def test_a_reference_keeps_its_database_unless_that_is_a_replica(archive, settings):
    current = Account.objects.create(name="current")
    old = archive.create(pk=current.pk, name="old")
    names = dbos.transaction(lambda *given: [each.name for each in given], name="names")
    assert in_body(names, current, old) == ["current", "old"]
    settings.DATABASE_ROUTERS = [Replicated()]
    assert in_body(names, Account.objects.get()) == ["current"]


def test_arguments_become_subjects_unless_some_are_given(wallet):
    other = Wallet.objects.create()
    nested = echo.start(value={"wallets": [wallet]})
    given = echo.using(subject=other).start(wallet)
    echo.using(subject=None).start(wallet)
    first, second, _ = echo.start_many([(wallet,), (other,), (1,)])
    many = echo.start(other, [wallet] * 101)
    assert about(wallet) == {nested.id, first.id}
    assert about(other) == {given.id, second.id, many.id}


def test_a_child_is_about_its_own_arguments_and_its_parents(wallet):
    fetch = dbos.step(lambda: Account.objects.create(name="Ada"), name="fetch")
    child = in_body(lambda _: echo.start(fetch()), wallet)
    assert about(Account.objects.get()) == {child.id} < about(wallet)


def test_methods_are_workflows_and_steps(wallet):
    assert wallet.add(1) == 11  # Outside a workflow, a step is an ordinary method.
    assert testing.run(wallet.top_up, 5) == 15
    assert testing.run(Wallet.top_up, wallet, amount=3) == 17
    assert testing.run(wallet.double) == 34
    assert testing.run(GiftWallet.objects.get().top_up, 6) == 40
    assert testing.run(SharedWallet.objects.create().top_up, 6) == 11
    handles = wallet.top_up.start_many([(2,), (3,)])
    testing.drain()
    assert dbos.gather(handles) == [41, 43]


def test_a_method_compensates(wallet):
    handle = wallet.top_up.start(5, fail=True)
    testing.drain()
    assert (handle.status(), balance(wallet)) == ("ERROR", 10)
    assert dbos.handle(f"{handle.id}-undo").steps()[0].output == 10


def test_methods_survive_crashes(wallet):
    testing.assert_crash_safe(wallet.top_up, 5, observe=lambda: balance(wallet))
    testing.assert_crash_safe(wallet.double, observe=lambda: balance(wallet))


def test_a_method_is_mocked_for_every_instance(wallet):
    with testing.mock_step(wallet.add, return_value=7) as add:
        assert testing.run(wallet.top_up, 5) == 7
    add.assert_called_once_with(wallet, 4)


def test_a_method_is_debounced_for_each_instance(wallet):
    other = Wallet.objects.create()
    for each, amount in ((wallet, 2), (other, 3), (wallet, 4)):
        each.top_up.debounce("top up", 5).start(amount)
    testing.advance(10)
    assert (balance(wallet), balance(other)) == (13, 2)


def test_a_method_continues_as_new_on_its_instance(wallet):
    wallet.count_down.start(3)
    testing.drain()
    assert balance(wallet) == 13


def test_a_schedule_holds_references_and_is_erased_with_them(wallet):
    first, second = (Account.objects.create(name=name) for name in "ab")
    dbos.schedules.create("statement", wallet.statement, "@daily", args=(first,))
    dbos.schedules.update("statement", args=(second,))
    handle = dbos.schedules.trigger("statement")
    testing.drain()
    assert handle.result() == (11, second)
    assert [Schedule.objects.about(each).count() for each in (wallet, first, second)] == [1, 0, 1]
    WorkflowStatus.objects.about(wallet).delete()
    assert dbos.schedules.list() == []


def test_a_step_that_is_a_method_can_be_started_and_debounced(wallet):
    other = Wallet.objects.create()
    assert testing.run(wallet.add, 1) == testing.run(wallet.read) == 11
    for each, amount in ((wallet, 2), (other, 3), (wallet, 4)):
        each.add.debounce("add", 5).start(amount)
    handles = other.add.start_many([(10,), (20,)])
    testing.advance(10)
    assert (balance(wallet), balance(other)) == (15, 33)
    assert {handle.id for handle in handles} < about(other)


limited = dbos.Queue("wallets", partition_concurrency=1)


@dbos.step(queue=limited)
def queued_copy(wallet):
    return wallet.balance, wallet


@dbos.workflow(exclusive=True)
def through_queues(wallet, others):
    wallet.add.using(queue=limited)(1)
    seen, same = queued_copy(wallet)
    dbos.map(Wallet.double, others, concurrency=1)
    dbos.map(wallet.add, [1, 2])
    return seen, same == wallet, dbos.map(Wallet.read, [same, *others]), dbos.map(echo, others)


@dbos.workflow
def for_tenant(wallet, others):
    return through_queues(wallet, others)


def test_queued_steps_and_maps_take_references_and_the_tenant(wallet):
    others = [Wallet.objects.create(balance=n) for n in (1, 2)]
    tenants = for_tenant.using(partition="acme")
    assert testing.run(tenants, wallet, others) == (11, True, [14, 2, 4], others)
    on_queue = WorkflowStatus.objects.filter(queue_name="wallets")
    assert list(on_queue.values_list("queue_partition_key", flat=True)) == ["acme"] * 2


@dbos.step
def next_in_chain(account):
    if following := Account.objects.filter(pk__gt=account.pk).order_by("pk").first():
        next_in_chain.start(following)


def test_a_chain_of_jobs_does_not_collect_subjects(monkeypatch):
    monkeypatch.setattr(starter, "_MAX_SUBJECTS", 2)
    accounts = Account.objects.bulk_create(Account(name=n) for n in range(6))
    next_in_chain.start(accounts[0])
    testing.drain()
    assert all(map(about, accounts))
    assert max(len(row.subjects) for row in WorkflowStatus.objects.all()) == 2


@dbos.step(isolate=True)
def in_another_process(wallet):
    return wallet.owner, wallet


@dbos.workflow
def isolated(wallet):
    owner, same = in_another_process(wallet)
    return note("owner", owner), describe(same, "owner")


@dbos.transaction
def move_one(source, target):
    source.add(-1)
    target.add(1)


def test_concurrent_transactions_on_one_row_lose_no_update(worker, wallet):
    pair = Wallet.objects.create(), Wallet.objects.create()
    for handle in move_one.start_many([pair, pair[::-1]] * 10 + [pair]):
        result(handle)
    assert [Wallet.objects.get(pk=each.pk).balance for each in pair] == [-1, 1]
    for handle in wallet.top_up.start_many([(2,)] * 40):
        result(handle)
    assert result(wallet.double.start()) == 100
    assert result(isolated.start(wallet)) == ("Ada", ("Wallet", "Ada"))
    assert marks("owner") == ["Ada"]
    other = Wallet.objects.create(balance=1)
    through = for_tenant.using(partition="acme").start(wallet, [other])
    assert result(through) == (101, True, [104, 2], [other])
