"""Timers, messages, events and streams, with the clock in the test's hands."""

from datetime import timedelta

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import Notification, Waiter, WakeUp
from tests.support.common import marks, note, row, step_names

pytestmark = pytest.mark.django_db

DAY = timedelta(days=1)


@dbos.workflow
def collect(count, topic=None, timeout=None):
    return [dbos.recv(topic, timeout, default="late") for _ in range(count)]


@dbos.workflow
def publish(ending):
    dbos.recv("go")
    dbos.set_event("stage", "first")
    dbos.write_stream("log", 0)
    dbos.step(dbos.write_stream, name="from a step")("log", "__DBOS_STREAM_CLOSED__")
    dbos.step(dbos.set_event, name="from a step")("stage", "second")
    dbos.recv("end")
    if ending == "close":
        dbos.close_stream("log")
    if ending != "succeed":
        raise ValueError(ending)


@dbos.workflow
def read_all(id):
    values = []
    try:
        values.extend(dbos.read_stream(id, "log"))
    except dbos.StreamAborted:
        values.append("aborted")
    return values


@dbos.workflow
def await_event(id, key):
    return dbos.get_event(id, key)


def test_a_sleep_parks_and_wakes_on_time():
    @dbos.workflow
    def nap():
        before = dbos.now()
        dbos.sleep(30 * DAY)
        dbos.sleep_until(before + 31 * DAY)
        dbos.sleep(-5)
        return (dbos.now() - before).days

    handle = nap.start()
    testing.advance(30 * DAY - timedelta(minutes=1))
    assert (handle.status(), row(handle).claims) == ("SUSPENDED", 1)
    assert handle.why().startswith("Asleep until 20")
    testing.advance(2 * DAY)
    assert handle.result() == 31


def test_nothing_can_catch_a_park_and_go_on():
    @dbos.workflow
    def stubborn():
        try:
            dbos.sleep(DAY)
        except BaseException:
            try:
                note("in except")
            except BaseException:
                return "ended early"
        finally:
            note("in finally")
        return "woke"

    handle = stubborn.start()
    testing.drain()
    assert (handle.status(), marks("in except"), marks("in finally")) == ("SUSPENDED", [], [])
    testing.advance(DAY + DAY)
    assert (handle.result(), len(marks("in finally"))) == ("woke", 1)


def test_messages_come_in_order_on_their_topic():
    handle = collect.start(4, "a")
    assert dbos.send(handle.id, 1, "a") is True
    dbos.send(handle.id, "other", "b")
    testing.drain()
    assert handle.why() == "Waiting for a message on the topic 'a'."
    dbos.send(handle.id, "no topic")
    assert testing.drain() == 0, "A message on another topic replayed the workflow"
    entries = [(handle.id, None, "a"), dbos.Message(handle.id, 3, dbos.Topic("a"))]
    assert dbos.send_many([*entries, {"id": handle.id, "message": 4, "topic": "a"}]) == [True] * 3
    testing.drain()
    assert handle.result() == [1, None, 3, 4]
    assert dbos.send(handle.id, 5, "a") is False
    assert (Waiter.objects.count(), WakeUp.objects.count()) == (0, 0)


def test_a_timeout_survives_replays_and_differs_from_none():
    @dbos.workflow
    def strict():
        with pytest.raises(dbos.WaitTimeout):
            dbos.recv(timeout=DAY)
        return dbos.recv(timeout=DAY)

    handle = strict.start()
    testing.advance(DAY / 2)
    dbos.resume(handle.id)  # A replay must not start the timeout afresh.
    testing.advance(DAY * 0.6)
    assert step_names(handle) == ["DBOS.recv"]
    dbos.send(handle.id, None)
    testing.drain()
    assert handle.result() is None
    assert testing.run(collect, 2, timeout=DAY) == ["late", "late"]


def test_an_idempotency_key_delivers_once_even_after_the_message_was_read():
    handle = collect.start(2, timeout=DAY)
    for _ in range(3):
        assert dbos.send(handle.id, "paid", idempotency_key="evt-1")
        testing.drain()
    testing.advance(2 * DAY)
    assert handle.result() == ["paid", "late"]


def test_sending_to_a_missing_workflow_sends_nothing():
    handle = collect.start(1)
    with pytest.raises(dbos.WorkflowNotFound, match="nobody"):
        dbos.send_many([(handle.id, 1), ("nobody", 2)])
    assert not Notification.objects.exists()


def test_a_message_can_reach_forks_and_their_forks():
    handle = collect.start(1)
    fork = dbos.fork(handle.id)
    second = dbos.fork(fork.id)
    dbos.cancel(handle.id)
    assert dbos.send(handle.id, "all", to_forks=True)
    testing.drain()
    assert (fork.result(), second.result()) == (["all"], ["all"])


def test_a_bodys_send_happens_once_across_replays():
    @dbos.workflow
    def sender(to):
        dbos.send(to, "once")
        dbos.sleep(10)

    receiver = collect.start(2, timeout=DAY)
    testing.run(sender, receiver.id)
    testing.advance(2 * DAY)
    assert receiver.result() == ["once", "late"]


def test_events_wake_their_waiters_and_show_in_progress():
    writer = publish.start("succeed")
    waiter = await_event.start(writer.id, "stage")
    testing.drain()
    assert waiter.why() == f"Waiting for the event 'stage' of {writer.id!r}."
    assert dbos.get_event(writer.id, "stage", timeout=0, default="none yet") == "none yet"
    dbos.send(writer.id, None, "go")
    testing.drain()
    assert waiter.result() == "second"
    assert writer.progress("log", 1) == dbos.Progress(
        status=dbos.Status.SUSPENDED,
        events={"stage": "second"},
        values=["__DBOS_STREAM_CLOSED__"],
        offset=2,
        done=False,
    )


@pytest.mark.parametrize(
    ("ending", "tail", "event_error"),
    [
        ("succeed", [], dbos.WaitTimeout),
        ("close", [], ValueError),
        ("fail", ["aborted"], ValueError),
        ("cancel", ["aborted"], dbos.WorkflowCancelled),
        ("delete", ["aborted"], dbos.WorkflowNotFound),
    ],
)
def test_every_ending_reaches_stream_and_event_waiters(ending, tail, event_error):
    writer = publish.start(ending)
    reader, waiter = read_all.start(writer.id), await_event.start(writer.id, "never")
    testing.drain()
    dbos.send(writer.id, None, "go")
    testing.drain()
    assert reader.status() == waiter.status() == "SUSPENDED"
    getattr(dbos, ending, lambda id: dbos.send(id, None, "end"))(writer.id)
    testing.drain()
    assert reader.result() == [0, "__DBOS_STREAM_CLOSED__", *tail]
    with pytest.raises(event_error):
        waiter.result()


def test_streams_can_be_read_from_an_offset_and_not_past_their_end():
    @dbos.workflow
    def count():
        for n in range(3):
            dbos.write_stream("n", n)
        dbos.close_stream("n")
        dbos.close_stream("n")
        with pytest.raises(dbos.StreamClosed):
            dbos.write_stream("n", 3)
        dbos.recv()

    handle = count.start()
    testing.drain()
    assert handle.status() == "SUSPENDED"
    assert list(dbos.read_stream(handle.id, "n", offset=1)) == [1, 2]
    assert list(dbos.read_stream(handle.id, "n", offset=9)) == []
    assert dbos.read_stream_value(handle.id, "n", 2) == 2
    with pytest.raises(dbos.StreamClosed):
        dbos.read_stream_value(handle.id, "n", 3)
    with pytest.raises(dbos.WaitTimeout):
        next(dbos.read_stream(handle.id, "other", timeout=0))
    with pytest.raises(dbos.WorkflowNotFound):
        next(dbos.read_stream("nobody", "n"))


def test_a_workflow_can_wait_for_one_that_has_not_started():
    @dbos.workflow
    def patient():
        return dbos.handle("later").result(wait_for_start=True)

    handle = patient.start()
    testing.advance(60)
    assert "to be started" in handle.why()
    collect.using(id="later").start(0)
    testing.advance(60)
    assert handle.result() == []


def test_select_takes_the_earliest_and_leaves_losing_messages_unread():
    @dbos.workflow
    def race():
        child = collect.start(1)
        options = (dbos.timer(DAY), dbos.message("a"), dbos.message("b"), child)
        return [dbos.select(*options) for _ in range(4)]

    handle = race.using(id="race").start()
    testing.advance(DAY + timedelta(minutes=1))
    dbos.queues.pause("default")
    for topic in "ba":
        dbos.send("race", topic.upper(), topic)
        testing.advance(1)
    testing.advance(3 * DAY)  # The timer is due too by now, but the messages came first.
    dbos.queues.resume("default")
    testing.drain()
    dbos.send("race-1", "hi")
    testing.drain()
    assert handle.result() == [(0, None), (2, "B"), (1, "A"), (3, ["hi"])]


def test_continue_as_new_keeps_unread_messages_keys_events_and_streams():
    @dbos.workflow
    def counter(total):
        if (amount := dbos.recv()) is None:
            return total
        dbos.set_event("total", total + amount)
        dbos.write_stream("keys", dbos.step(lambda: dbos.current().idempotency_key, name="key")())
        collect.start(0)
        return dbos.continue_as_new(total + amount)

    handle = counter.using(dedup_key="one").start(0)
    waiter = dbos.workflow(lambda id: dbos.handle(id).result(), name="waits").start(handle.id)
    dbos.send_many([(handle.id, 1, None, "k"), (handle.id, 2)])
    testing.drain()
    assert (step_names(handle), row(waiter).claims) == ([], 1)
    assert dbos.get_event(handle.id, "total") == 3
    assert not counter.using(dedup_key="one").start(0).created
    dbos.send_many([(handle.id, 1, None, "k"), (handle.id, None)])
    testing.drain()
    assert waiter.result() == 3
    assert len(set(dbos.read_stream(handle.id, "keys"))) == 2
    assert len(dbos.list_workflows(parent=handle.id)) == 2


def test_a_waiter_follows_an_id_that_is_deleted_and_started_again():
    collect.using(id="target").start(1)
    waiter = dbos.workflow(lambda: dbos.handle("target").result(), name="follows").start()
    testing.drain()
    dbos.delete("target")
    collect.using(id="target").start(1)
    testing.drain()
    dbos.send("target", "second life")
    testing.drain()
    assert waiter.result() == ["second life"]
