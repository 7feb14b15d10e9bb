"""Ordinary code that users write: decorators, annotations, long lists and mistakes."""

import asyncio
import sys
from functools import wraps

import pytest
from asgiref.sync import async_to_sync
from django.db import connection
from django.db.backends.postgresql.base import ServerBindingCursor

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import OperationOutput
from tests.support.common import note
from tests.support.wallets import Wallet

pytestmark = pytest.mark.django_db


def passing_on(fn):
    @wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def running_it(fn):
    @wraps(fn)
    def wrapper(*args):
        return async_to_sync(fn)(*args)

    return wrapper


@pytest.mark.parametrize("decorator", [passing_on, running_it])
def test_a_decorator_may_hide_that_a_function_is_async(decorator):
    @dbos.step(name="hidden")
    @decorator
    async def owner_of(wallet):
        await asyncio.sleep(0)
        return wallet.owner

    @dbos.workflow
    def sync_body(wallet):
        return owner_of(wallet)

    @dbos.workflow
    @passing_on
    async def async_body(wallet):
        return await owner_of(wallet)

    wallet = Wallet.objects.create(owner="Ada")
    assert [testing.run(each, wallet) for each in (sync_body, async_body, owner_of)] == ["Ada"] * 3
    assert async_to_sync(owner_of.acall)(wallet) == "Ada"


def test_an_annotation_may_name_what_only_a_type_checker_imports():
    # Before Python 3.14 the name needs quotes.
    annotation = "Missing" if sys.version_info >= (3, 14) else "'Missing'"
    names = {"dbos": dbos, "__name__": __name__}
    exec(
        f"@dbos.step\ndef lazy_step(value: {annotation}) -> {annotation}: return value\n"
        f"@dbos.workflow\ndef lazy(value: {annotation}) -> {annotation}: return lazy_step(value)",
        names,
    )
    assert testing.run(names["lazy"], 1) == testing.run(names["lazy_step"], 1) == 1
    with testing.mock_step(names["lazy_step"], return_value=2):
        assert testing.run(names["lazy"], 1) == 2
    with pytest.raises(dbos.BadSignature, match="Missing"):
        names["lazy"].start()


@dbos.workflow
def wait_or_fail(error):
    if error:
        raise ValueError
    dbos.recv()


@dbos.step
async def decline():
    raise ValueError


def test_the_error_of_select_says_which_one_failed():
    @dbos.workflow
    async def race():
        handles = await wait_or_fail.astart_many([(False,), (True,)])
        seen = []
        for with_step in (False, True):
            try:
                await dbos.aselect(dbos.timer(60), *([decline()] if with_step else handles))
            except ValueError as error:
                seen.append((error.select_index, error.__notes__[-1]))
        await dbos.asleep(1)  # The result comes from a replay.
        return seen

    assert testing.run(race.using(id="race")) == [
        (2, "select() got this error from the workflow 'race-2', at index 2."),
        (1, "select() got this error from the step decline, at index 1."),
    ]


def test_a_filter_takes_more_ids_than_postgres_takes_parameters(monkeypatch):
    handle = wait_or_fail.start(False)
    monkeypatch.setattr(connection.connection, "cursor_factory", ServerBindingCursor)
    ids = [*map(str, range(70_000)), handle.id]
    assert [info.id for info in dbos.list_workflows(ids=ids)] == [handle.id]
    assert not OperationOutput.objects.filter(workflow_uuid__in=ids).exists()


def test_the_longest_debounce_key_fits_its_index():
    def longest(start):  # Four bytes a character, which Postgres cannot compress.
        return "".join(chr(0x10000 + (start + n) ** 3 % 0xFFFFF) for n in range(255))

    dbos.queues.create(longest(1000))
    workflow = dbos.named(longest(2000)).using(queue=longest(1000))
    keys = longest(3000), longest(3000), longest(3000)[:-1] + "x"
    first, same, other = (workflow.debounce(key, 5).start() for key in keys)
    assert first == same != other


@pytest.mark.parametrize("compensates", [False, True])
@pytest.mark.parametrize("helper", [testing.drain, lambda **given: testing.advance(1, **given)])
def test_the_test_helpers_raise_a_bodys_programming_error(helper, compensates):
    @dbos.workflow
    def misspelt(event):
        if compensates:
            dbos.compensate(note, "undone")
        return event["amont"]

    failing, ordinary = misspelt.start({"amount": 1}), wait_or_fail.start(True)
    with pytest.raises(KeyError, match=f"(?s)amont.*{failing.id}"):
        helper()
    assert (failing.status(), ordinary.status()) == (
        "SUSPENDED" if compensates else "ERROR",
        "ERROR",
    )
    helper()  # It is raised only once.
    misspelt.start({})
    helper(raise_bugs=False)
