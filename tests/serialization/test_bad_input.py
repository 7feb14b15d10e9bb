"""Bad values and names. Each round-trips, or fails one call or workflow clearly and once."""

import asyncio
import random

import pytest

import dbos_django as dbos
from dbos_django.models import (
    Notification,
    WorkflowStatus,
)
from tests.support.bad_values import (
    BOMBS,
    KEPT,
    LIMIT,
    REFUSED,
    awaiting,
    capped_worker,
    identity,
    make,
    nested,
    spelled,
)
from tests.support.common import mark, marks, result, row


@pytest.fixture
def worker(start_worker):
    yield from capped_worker(start_worker)


def suspend():
    """What follows is read back from the database by another run."""
    dbos.sleep(0.08)


def produce(kind):
    mark(kind)
    return make(kind)


async def produce_async(kind):
    return await asyncio.to_thread(produce, kind)


def publish(kind):
    dbos.set_event("value", produce(kind))


def returned_by(decorator, fn=produce):
    def position(kind, me):
        value = decorator(fn, name="produce", retries=2, retry_delay=0)(kind)
        suspend()
        return value

    return position


@dbos.workflow
def returning(kind):
    return produce_inline(kind)


def produce_inline(kind):
    dbos.step(mark)(kind)
    return make(kind)


def as_message(kind, me):
    dbos.send(me, produce_inline(kind))
    return dbos.recv()


def as_event(kind, me):
    dbos.set_event("value", produce_inline(kind))
    return dbos.get_event(me, "value")


def as_steps_event(kind, me):
    dbos.step(publish, retries=2, retry_delay=0)(kind)
    return dbos.get_event(me, "value")


def as_stream_value(kind, me):
    dbos.write_stream("values", produce_inline(kind))
    return dbos.read_stream_value(me, "values", 0)


def as_races_winner(kind, me):
    dbos.send(me, produce_inline(kind))
    return dbos.select(dbos.message())[1]


@dbos.workflow
def restarting(kind, *value):
    return value[0] if value else dbos.continue_as_new(kind, produce_inline(kind))


@dbos.step
def undo(value):
    pass


def as_compensation(kind, me):
    dbos.compensate(undo, value := produce_inline(kind))
    return value


POSITIONS = {
    "child's argument": lambda kind, me: identity(produce_inline(kind)),
    "step's result": returned_by(dbos.step),
    "async step's result": returned_by(dbos.step, produce_async),
    "transaction's result": returned_by(dbos.transaction),
    "workflow's result": lambda kind, me: returning(kind),
    "next run's argument": lambda kind, me: restarting(kind),
    "compensation's argument": as_compensation,
    "message": as_message,
    "race's winner": as_races_winner,
    "event": as_event,
    "step's event": as_steps_event,
    "stream value": as_stream_value,
}


@dbos.workflow
def carrying(position, kind):
    return POSITIONS[position](kind, dbos.current().workflow_id)


@pytest.mark.parametrize("position", POSITIONS)
def test_a_value_round_trips_or_fails_its_workflow_once(worker, position):
    handles = {kind: carrying.start(position, kind) for kind in [*KEPT, *REFUSED]}
    waiters = {kind: awaiting.start(handle.id) for kind, handle in handles.items()}
    for kind in KEPT:
        assert spelled(result(waiters[kind])) == spelled(make(kind)), kind
        assert len(marks(kind)) == 1
    for kind, (_, words) in REFUSED.items():
        with pytest.raises(dbos.SerializationError, match=words):
            result(waiters[kind])
        # A transaction's writes go with its refused result.
        assert len(marks(kind)) == (position != "transaction's result")


@dbos.workflow
def receiving():
    return dbos.recv()


def test_a_callers_value_round_trips_or_is_refused_with_nothing_written(worker):
    receiver = receiving.start()
    for maker, words in REFUSED.values():
        for call in (identity.start, lambda value: dbos.send(receiver.id, value)):
            with pytest.raises(dbos.SerializationError, match=words):
                call(maker())
        with pytest.raises(dbos.SerializationError, match=words):
            identity.start_many([("fine",), (maker(),)])
    assert (WorkflowStatus.objects.count(), Notification.objects.count()) == (1, 0)
    for kind in KEPT:
        dbos.send((receiver := receiving.start()).id, make(kind))
        for handle in (receiver, identity.start(make(kind)), identity.start(value=make(kind))):
            assert spelled(result(handle)) == spelled(make(kind)), kind


def test_a_value_at_the_limits_gets_through(worker):
    largest = "x" * (LIMIT - 100)
    assert result(identity.start(largest)) == largest
    dbos.send((receiver := receiving.start()).id, nested(100))
    assert result(receiver) == result(identity.start(nested(100))) == nested(100)


@dbos.workflow
def labelled(kind):
    try:
        dbos.set_attributes(dbos.current().workflow_id, {"value": make(kind)})
    except dbos.SerializationError as refusal:
        return str(refusal)
    return None


def test_an_attribute_is_plain_json_or_refused(worker):
    for kind in ["our tag", "our envelope", "sql", "deepest"]:
        attributes = {"value": make(kind)}
        assert result(handle := labelled.start(kind)) is None
        assert row(handle).attributes == attributes
        other = identity.using(attributes=attributes).start(1)
        assert {w.id for w in dbos.list_workflows(attributes=attributes)} == {handle.id, other.id}
    for kind in ["nul", "surrogate", "nan", "huge integer", *REFUSED]:
        assert result(handle := labelled.start(kind)).startswith("Cannot store attributes"), kind
        assert row(handle).attributes is None
        with pytest.raises(dbos.SerializationError, match="Cannot store attributes"):
            identity.using(attributes={"value": make(kind)})


NAMED = {
    "id": lambda name: identity.using(id=name).start(1),
    "handle": dbos.handle,
    "dedup key": lambda name: identity.using(dedup_key=name).start(1),
    "debounce key": lambda name: identity.debounce(name, 0).start(1),
    "partition": lambda name: identity.using(partition=name).start(1),
    "queue": lambda name: identity.using(queue=name).start(1),
    "destination": lambda name: dbos.send(name, 1),
    "topic": lambda name: dbos.send("there", 1, name),
    "idempotency key": lambda name: dbos.send("there", 1, idempotency_key=name),
    "event key": lambda name: dbos.get_event("there", name, 0),
    "stream key": lambda name: dbos.read_stream_value("there", name, 0, 0),
    "cancelled id": dbos.cancel,
    "fork's id": lambda name: dbos.fork("there", new_id=name),
    "listed id": lambda name: dbos.list_workflows(ids=[name]),
}
BAD_NAMES = {
    "nul": lambda: "a\0b",
    "surrogate": lambda: "a\ud800",
    "empty": lambda: " ",
    "long": lambda: "x" * 256,
    "very long": lambda: "\0" * 2**25,
    "nan": lambda: float("nan"),
    "huge integer": lambda: 10**5000,
    "giant integer": BOMBS["giant integer"],
    "bytes": lambda: b"id",
    **{kind: maker for kind, (maker, _) in REFUSED.items()},
}


def refusal(call, value):
    try:
        call(value)
    except Exception as error:
        clear = isinstance(error, dbos.InvalidArgument) and len(str(error)) < 1000
        return "refused" if clear else f"{type(error).__name__}: {str(error)[:200]}"
    return "accepted"


def unrefused(calls, makers):
    found = {}
    for kind, maker in makers.items():
        value = maker()
        found |= {f"{kind} as {what}": refusal(call, value) for what, call in calls.items()}
    return {case: outcome for case, outcome in found.items() if outcome != "refused"}


@dbos.workflow
def misnaming():
    own = {"own event key": lambda name: dbos.set_event(name, 1), "own topic": dbos.recv}
    return unrefused(NAMED | own, BAD_NAMES) | dbos.step(name_badly)()


def name_badly():
    return unrefused(NAMED, BAD_NAMES)


def test_a_bad_name_is_refused_wherever_a_name_goes(worker):
    receiving.using(id="there").start()
    assert result(misnaming.start()) == {}
    assert WorkflowStatus.objects.count() == 2


NUMBERED = {
    "priority": lambda n: identity.using(priority=n),
    "delay": lambda n: identity.using(delay=n),
    "timeout": lambda n: identity.using(timeout=n),
    "id_reuse": lambda n: identity.using(id_reuse=n),
    "debounce": lambda n: identity.debounce("key", n),
    "offset": lambda n: dbos.read_stream_value("there", "key", n),
    "limit": lambda n: dbos.list_workflows(limit=n),
    "created_after": lambda n: dbos.list_workflows(created_after=n),
    "rate_limit": lambda n: dbos.Queue("numbered", rate_limit=n),
    "wait": lambda n: dbos.handle("there").result(timeout=n),
    "from_step": lambda n: dbos.fork("there", from_step=n),
}


@dbos.workflow
def miscounting():
    makers = {"nan": lambda: float("nan"), "huge": lambda: 10**5000} | BOMBS
    makers |= {kind: maker for kind, (maker, _) in REFUSED.items()}
    return dbos.step(lambda: unrefused(NUMBERED, makers), name="miscount")()


def test_a_bad_number_is_refused_wherever_a_number_goes(worker):
    receiving.using(id="there").start()
    assert result(miscounting.start()) == {}


@dbos.workflow
def well_named(name):
    dbos.compensate(undo, name)
    dbos.set_event(name, 1)
    dbos.write_stream(name, 2)
    return identity(dbos.recv(name))


def test_the_longest_and_oddest_names_work_everywhere(worker):
    widest = "".join(map(chr, random.Random(1).sample(range(0x10000, 0x110000), 255)))
    for name in (widest, "'\"%s\\ \n{a,b}::", "__dbos__", "NULL"):
        queue = dbos.queues.create(name, partition_concurrency=1).name
        start = well_named.using(id=name, dedup_key=name, queue=queue, partition=name)
        handle = start.start(name)
        assert dbos.get_event(name, name, 30) == 1
        assert dbos.send(name, 3, name, idempotency_key=name)
        assert result(handle) == 3
        assert list(dbos.read_stream(name, name)) == [2]
        assert result(dbos.fork(name, new_id=name[::-1] + "!" * (len(name) < 255))) == 3
        debounced = identity.using(queue=queue, partition=name).debounce(name, 0)
        assert result(debounced.start(4)) == 4


def test_idempotency_keys_of_different_workflows_never_collide(worker):
    first, second = receiving.using(id="b::c").start(), receiving.using(id="c").start()
    dbos.send(first.id, 1, idempotency_key="a")
    dbos.send(second.id, 2, idempotency_key="a::b")
    assert Notification.objects.count() == 2
    assert [result(first), result(second)] == [1, 2]


@dbos.workflow
def bombing(position, kind):
    try:
        if position == "attribute":
            identity.using(attributes={"value": make(kind)})
        POSITIONS[position](kind, dbos.current().workflow_id)
    except dbos.SerializationError as error:
        return str(error)
    return "accepted"


@pytest.mark.parametrize("position", ["child's argument", "step's result", "attribute"])
def test_a_value_that_would_explode_is_refused_within_the_caps(worker, position):
    for kind in BOMBS:
        assert result(bombing.start(position, kind)).startswith("Cannot store"), kind


@dbos.workflow
def overlong(count):
    dbos.gather([dbos.handle("there")] * count)


def test_a_run_past_the_limit_of_steps_is_refused_before_any_work(worker):
    with pytest.raises(dbos.LimitExceeded, match="250,000 steps"):
        result(handle := overlong.start(250_001))
    assert handle.steps() == []
