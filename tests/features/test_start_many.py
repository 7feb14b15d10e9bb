"""A large ``start_many`` outside a body, which keeps its rows in a file until they commit."""

import itertools
import tempfile
import tracemalloc

import pytest
from asgiref.sync import async_to_sync
from django.db import connection

import dbos_django as dbos
from dbos_django import testing
from dbos_django.features.start import inserts
from dbos_django.models import WorkflowStatus


@dbos.workflow
def echo(value):
    return value


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(inserts, "_BATCH_ROWS", 10)


def numbers(count):
    return ((number,) for number in range(count))


def assert_started_in_order(handles, count):
    rows = WorkflowStatus.objects.order_by("position").values_list("pk", flat=True)
    assert [handle.id for handle in handles] == list(rows)
    testing.drain()
    assert dbos.gather(handles) == list(range(count))


def test_the_arguments_of_a_generator_are_not_kept_in_memory(db):
    tracemalloc.start()
    try:
        handles = echo.start_many((f"{number:020000}",) for number in range(1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(handles) == WorkflowStatus.objects.count() == 1000
    assert peak < 5_000_000  # The arguments take 20 MB.


def test_a_bad_item_or_a_failing_generator_starts_nothing(db):
    with pytest.raises(dbos.InvalidArgument):
        echo.start_many(itertools.chain(numbers(35), ["no tuple"]))
    with pytest.raises(ZeroDivisionError):
        echo.start_many((1 / number,) for number in range(35, -1, -1))
    assert not WorkflowStatus.objects.exists()


def test_a_transaction_that_is_tried_again_starts_each_workflow_once(transactional_db):
    statements = itertools.count(1)

    def deadlock_once(execute, sql, params, many, context):
        if "start_many" in sql and next(statements) == 3:
            sql, params = "DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = '40P01'; END $$", None
        return execute(sql, params, many, context)

    with connection.execute_wrapper(deadlock_once):
        handles = echo.start_many(numbers(35))
    assert next(statements) == 3 + 4 + 1
    assert_started_in_order(handles, 35)


def test_it_needs_no_disk(db, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_started_in_order(echo.start_many(numbers(35)), 35)


def test_the_async_form_takes_a_generator(db):
    async def start():
        return await echo.astart_many(numbers(35))

    assert_started_in_order(async_to_sync(start)(), 35)


@dbos.workflow
def start_for_ever():
    echo.start_many(itertools.repeat((0,)))


def test_a_body_is_refused_an_endless_generator(db):
    with pytest.raises(dbos.LimitExceeded):
        testing.run(start_for_ever)


def test_the_whole_range_of_priorities_can_be_used(db):
    for priority in (-(2**31), 2**31 - 1):
        placed = echo.using(priority=priority)
        for handle in (placed.start(0), *placed.start_many(numbers(2))):
            assert WorkflowStatus.objects.get(pk=handle.id).priority == priority


def test_every_workflow_gets_a_random_run_key_of_its_own(db):
    echo.start_many(numbers(25))
    keys = list(WorkflowStatus.objects.values_list("run_key", flat=True))
    assert len({key.bytes[:8] for key in keys} | {key.bytes[8:] for key in keys}) == 2 * 25
