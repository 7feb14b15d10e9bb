"""Many starts with one key become one run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync
from django.db import connections, transaction

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.support.common import book, marks, result, row

pytestmark = pytest.mark.django_db

locks = dbos.Queue("debounce-locks", partition_concurrency=1)


@dbos.workflow(name="debounce.index", aliases=["debounce.old"])
def index(value, seconds=0):
    book("indexed", value)
    if seconds:
        dbos.sleep(seconds)
    return value


@dbos.workflow
def other(value):
    book("other", value)


@dbos.workflow
def editor():
    index.debounce("k", 60).start(1)
    dbos.sleep(30)
    return index.debounce("k", 60).start(2).result()


def test_each_call_restarts_the_period_and_the_last_arguments_win():
    handles = []
    for value in range(3):
        handles.append(index.debounce("k", 60).start(value))
        testing.advance(50)
    assert marks("indexed") == []
    assert "Debounced until" in handles[0].why()
    testing.advance(11)
    assert marks("indexed") == [2]
    assert [(h.result(), h.created) for h in handles] == [(2, True), (2, False), (2, False)]


def test_max_wait_counts_from_the_first_call():
    for value in range(5):
        index.debounce("k", 60, max_wait=120).start(value)
        testing.advance(50)
    assert marks("indexed") == [2]
    testing.advance(11)
    assert marks("indexed") == [2, 4]


def test_a_max_wait_shorter_than_the_period_wins():
    index.debounce("k", 60, max_wait=5).start(1)
    testing.advance(6)
    assert marks("indexed") == [1]


def test_by_name_and_by_function_are_one_and_other_keys_and_workflows_are_apart():
    first = index.debounce("k", 60).start(1)
    assert dbos.named("debounce.index").debounce("k", 60).start(2).id == first.id
    assert async_to_sync(dbos.named("debounce.old").debounce("k", 60).astart)(3).id == first.id
    index.debounce("j", 61).start(4)
    other.debounce("k", 60).start(5)
    testing.advance(62)
    assert (marks("indexed"), marks("other")) == ([3, 4], [5])


def test_a_workflow_whose_code_is_elsewhere_can_be_debounced():
    handles = [dbos.named("elsewhere.sync").debounce(7, 60).start(value) for value in range(2)]
    testing.advance(61)
    assert (handles[0].id, handles[0].status()) == (handles[1].id, "ENQUEUED")


def test_a_call_after_the_period_gets_a_run_of_its_own():
    first = index.debounce("k", 10).start(1, 600)
    testing.advance(11)
    assert index.debounce("k", 10).start(2).id != first.id
    dbos.queues.pause("default")
    testing.advance(11)
    assert index.debounce("k", 10).start(3).created
    dbos.queues.resume("default")
    testing.advance(11)
    assert marks("indexed") == [1, 2, 3]


def test_a_call_after_a_cancel_is_not_lost():
    dbos.cancel(index.debounce("k", 10).start(1).id)
    index.debounce("k", 10).start(2)
    testing.advance(11)
    assert marks("indexed") == [2]


def test_it_combines_with_a_queue_and_its_options():
    debounced = index.using(queue=locks, partition="a", priority=2, timeout=50).debounce("k", 60)
    debounced.start(1)
    handle = debounced.start(2)
    testing.advance(61)
    assert (handle.result(), row(handle).priority, row(handle).queue_name) == (2, 2, locks.name)


def test_a_call_that_is_rolled_back_changes_nothing():
    index.debounce("k", 60).start(1)
    with transaction.atomic():
        index.debounce("k", 600).start(2)
        transaction.set_rollback(True)
    testing.advance(61)
    assert marks("indexed") == [1]


def test_a_replay_does_not_debounce_again():
    assert testing.run(editor) == 2
    assert marks("indexed") == [2]


@pytest.mark.parametrize("options", [{"id": "x"}, {"dedup_key": "x"}, {"delay": 5}])
def test_options_that_it_sets_itself_are_refused(options):
    with pytest.raises(dbos.InvalidArgument, match="leave them out"):
        index.using(**options).debounce("k", 1)
    with pytest.raises(dbos.InvalidArgument, match="leave them out"):
        index.debounce("k", 1).using(**options)


def in_threads(fn, count):
    def call(number):
        try:
            return fn(number)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(call, range(count)))


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("keyed", [index.debounce("k", 60), index.using(dedup_key="k")])
def test_racing_callers_make_one_workflow(keyed):
    handles = in_threads(keyed.start, 8)
    assert sum(handle.created for handle in handles) == 1
    assert {handle.id for handle in handles} == {WorkflowStatus.objects.get().pk}


@pytest.mark.django_db(transaction=True)
def test_no_call_is_lost_to_a_period_that_ends_under_it(worker):
    def edit(key):
        return [index.debounce(key, 0.002).start(value) for value in range(100)]

    for handles in in_threads(edit, 4):
        last_call = {handle.id: value for value, handle in enumerate(handles)}
        assert {id: result(dbos.handle(id)) for id in last_call} == last_call
