"""Natural ways to write a call work, and those that cannot are refused with the fix."""

import pytest
from asgiref.sync import async_to_sync
from django.db.models import Value

import dbos_django as dbos
from dbos_django import testing
from dbos_django.inspection import export
from dbos_django.models import WorkflowStatus
from tests.app.models import Effect
from tests.support.common import mark, row

pytestmark = pytest.mark.django_db


@dbos.step
def repeat(**payload):
    return payload


@dbos.workflow
def relay(**payload):
    return repeat(**payload)


@dbos.workflow
def listener(first=None):
    return first, dbos.recv()


def test_an_argument_may_be_called_self():
    @dbos.workflow
    async def outer(**payload):
        handle = await relay.astart(**payload)
        return [await handle.aresult(), await relay.acall(**payload), await repeat.acall(**payload)]

    assert testing.run(outer, self=1) == [{"self": 1}] * 3

    async def view():
        return await repeat.acall(self=2)

    assert async_to_sync(view)() == {"self": 2}


def test_async_batches_take_querysets():
    mark("first", 7)

    async def view():
        (handle,) = await listener.astart_many(Effect.objects.values_list("value"))
        await dbos.asend_many(WorkflowStatus.objects.values_list("pk", Value("hello")))
        return handle

    handle = async_to_sync(view)()
    testing.drain()
    assert handle.result() == (7, "hello")


@pytest.mark.parametrize(
    "reference", [lambda handle: handle, row, lambda handle: dbos.list_workflows(ids=handle)[0]]
)
def test_whatever_stands_for_a_workflow_serves_as_its_id(reference):
    handle = listener.start()
    given = reference(handle)
    assert dbos.handle(given) == handle
    assert dbos.cancel_many([given]) == [handle.id]
    assert dbos.resume(given) == handle
    assert dbos.get_event(given, "key", timeout=0, default="unset") == "unset"
    assert dbos.send(given, 1)
    testing.drain()
    assert handle.result() == (None, 1)


def test_another_models_instance_is_no_id():
    with pytest.raises(dbos.InvalidArgument, match="not Effect"):
        dbos.cancel(Effect(pk=1))


def test_a_queue_made_at_run_time_serves_as_its_name():
    queue = dbos.queues.create("made", concurrency=1)
    assert row(listener.using(queue=queue).start()).queue_name == "made"
    assert dbos.queues.pause(queue).paused


def test_a_plain_classs_method_is_no_workflow_but_a_static_one_is():
    class Billing:
        @dbos.workflow
        def renew(self, days=1):
            pass

        @staticmethod
        @dbos.workflow
        def close(days):
            return days

    with pytest.raises(dbos.InvalidArgument, match="function or a @staticmethod"):
        Billing().renew.start()
    assert testing.run(Billing().close, 3) == 3


@pytest.mark.parametrize("decorator", [dbos.step, dbos.transaction, dbos.workflow])
@pytest.mark.parametrize("kind", [staticmethod, classmethod])
def test_decorators_in_the_wrong_order_are_refused(decorator, kind):
    with pytest.raises(dbos.InvalidArgument, match=f"Put @{kind.__name__} above"):
        decorator(kind(mark))


def test_gather_with_loose_handles_is_refused():
    with pytest.raises(dbos.InvalidArgument, match=r"gather\(\[first, second\]\)"):
        dbos.gather(dbos.handle("a"), dbos.handle("b"))


def test_saving_a_stale_row_is_refused():
    stale = row(relay.start())
    testing.drain()
    with pytest.raises(dbos.UsageError, match="set_attributes"):
        stale.save()
    assert row(stale).status == "SUCCESS"


@pytest.mark.parametrize("damage", [{"id": "1"}, {"name": None}])
def test_a_damaged_history_is_named_as_such(damage):
    handle = relay.start()
    testing.drain()
    document = export.export(handle.id)
    document["steps"][0] |= damage
    with pytest.raises(dbos.InvalidArgument, match="damaged"):
        testing.assert_replays(document)
