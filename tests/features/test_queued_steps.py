"""Steps that a body calls on a queue, so that each attempt is under that queue's limits."""

import asyncio
import signal

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.app.models import Account
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    note,
    open_gate,
    result,
    row,
    step_names,
    wait_at_gate,
    wait_for_status,
    wait_until,
    worker_pid,
)

pytestmark = pytest.mark.django_db

remote = dbos.Queue("queued.remote")
metered = dbos.Queue("queued.metered", rate_limit=(2, 1000), partition_concurrency=1)
ERRORS = {"down": ConnectionError, "bug": KeyError}


@dbos.step(retries=2, retry_delay=100, backoff=1, jitter=False, retry_on=OSError)
def model(prompt, failures=0, error="down"):
    here = dbos.current()
    mark("attempts", [f"{prompt}{here.attempt}", here.idempotency_key])
    if here.attempt <= failures:
        raise ERRORS[error](prompt)
    return prompt.upper()


@dbos.workflow
def chat(*args, **using):
    return note("before", 1), model.using(**using)(*args), note("after", 2)


@dbos.workflow
def saga(*args):
    dbos.compensate(note.using(queue=metered, partition="undo"), "undone")
    return model.using(queue=remote)(*args)


def attempts():
    return [label for label, _ in marks("attempts")]


def keys():
    return {key for _, key in marks("attempts")}


def job_of(handle):
    return WorkflowStatus.objects.exclude(call_id=None).get(parent_workflow_id=handle.id)


@pytest.fixture
def paused():
    dbos.queues.pause(remote)


def finish(seconds=1000):
    dbos.queues.resume(remote)
    testing.advance(seconds)


def test_the_history_and_the_key_are_those_of_a_step_with_no_queue():
    handle = chat.start("a", 2, queue=remote.name)
    testing.advance(300)
    assert handle.result() == (1, "A", 2)
    assert step_names(handle) == ["note", "model", "note"]
    assert (attempts(), keys()) == (["a1", "a2", "a3"], {f"{row(handle).run_key}:2"})
    assert job_of(handle).queue_name == remote.name
    testing.assert_replays(handle)


def test_each_attempt_waits_for_the_limits_and_a_back_off_holds_no_place():
    first = chat.start("a", 1, queue=metered.name, partition="acme")
    chat.start("b", queue=metered.name, partition="acme")
    testing.advance(900)
    assert attempts() == ["a1", "b1"]
    assert first.status() == "SUSPENDED"
    assert "the step model, which runs on a queue as" in first.why()
    assert job_of(first).status == "ENQUEUED"
    testing.advance(200)
    assert first.result() == (1, "A", 2)


def test_the_step_sees_its_caller_and_publishes_for_it():
    @dbos.step(queue=remote, retries=1, retry_delay=0)
    def speak(account):
        here = dbos.current()
        dbos.write_stream("tokens", here.attempt)
        dbos.set_event("name", account.name)
        if here.attempt == 1:
            raise OSError
        return here.workflow_id, here.workflow_name, here.step_id, chat.start("x")

    @dbos.workflow(name="queued.speaker")
    def speaker(account):
        return dbos.now() and speak(account)

    handle = speaker.start(Account.objects.create(name="Ann"))
    testing.drain()
    *seen, started = handle.result()
    assert seen == [handle.id, "queued.speaker", 2]
    assert row(started).parent_workflow_id == handle.id
    assert list(dbos.read_stream(handle, "tokens")) == [2]
    assert dbos.get_event(handle, "name") == "Ann"


def test_a_queued_transaction_happens_once_wherever_a_crash_comes():
    @dbos.workflow
    def pay():
        return book.using(queue=remote)("paid", 5), model.using(queue=remote)("a", 1)

    testing.assert_crash_safe(pay, observe=lambda: marks("paid"))


def test_a_mock_is_queued_and_retried_too():
    with testing.mock_step(model, side_effect=[OSError, "mocked"]) as double:
        assert testing.run(chat, "a", queue=remote.name) == (1, "mocked", 2)
    assert double.call_count == 2


@pytest.mark.parametrize(
    ("using", "args", "error", "words"),
    [
        ({"queue": "queued.nowhere"}, ["a"], dbos.UnknownQueue, "no queue"),
        ({"queue": metered.name}, ["a"], dbos.InvalidArgument, "need a key"),
        ({"queue": remote.name, "delay": 5}, ["a"], dbos.InvalidArgument, "only for start"),
        ({"timeout": 5}, ["a"], dbos.InvalidArgument, "only for start"),
        ({"queue": remote.name}, [], dbos.BadSignature, "do not fit"),
    ],
)
def test_a_call_that_cannot_be_queued_is_refused(using, args, error, words):
    with pytest.raises(error, match=words):
        testing.run(chat, *args, **using)
    assert (attempts(), WorkflowStatus.objects.count()) == ([], 1)


def test_a_call_inherits_its_callers_partition():
    handle = chat.using(partition="acme").start("a", queue=metered.name)
    testing.drain()
    assert job_of(handle).queue_partition_key == "acme"


def test_a_call_that_needs_its_callers_partition_is_refused():
    place = {"queue": metered.name, "partition": "acme"}
    with pytest.raises(dbos.InvalidArgument, match="could deadlock"):
        testing.run(chat.using(**place), "a", **place)
    assert attempts() == []


# Failures


@pytest.mark.parametrize("target", [lambda handle: handle, job_of])
def test_a_retry_of_the_caller_or_of_the_job_runs_the_step_again_with_its_key(target):
    handle = chat.start("a", 9, queue=remote.name)
    testing.advance(300)
    assert (row(handle).error_type, row(handle).failed_step) == ("ConnectionError", "model")
    with testing.mock_step(model, side_effect=lambda *_: dbos.current().idempotency_key) as double:
        dbos.retry(target(handle))
        testing.drain()
    assert ({handle.result()[1]}, double.call_count, marks("before")) == (keys(), 1, [1])


def test_new_keys_and_a_fork_give_the_step_another_key():
    handle = chat.start("a", 1, "bug", queue=remote.name)
    testing.drain()
    dbos.fork(handle, dbos.LAST_FAILURE, keep_keys=True)
    testing.drain()
    assert (len(attempts()), len(keys())) == (2, 1)
    dbos.fork(handle, dbos.LAST_FAILURE)
    dbos.retry(handle, new_keys=True)
    testing.drain()
    assert (len(attempts()), len(keys())) == (4, 3)


def test_a_bug_blocks_the_caller_until_a_deploy_unless_the_caller_catches_it(monkeypatch):
    @dbos.workflow
    def careful():
        dbos.compensate(note, "undone")
        with pytest.raises(KeyError):
            model.using(queue=remote)("a", 1, "bug")

    testing.run(careful)
    handle = saga.start("a", 1, "bug")
    testing.drain(raise_bugs=False)
    assert "Blocked: it raised KeyError in the step model" in handle.why()
    monkeypatch.setenv("QUEUED_STEPS_FIXED", "1")
    with testing.mock_step(model, return_value="mended"):
        testing.drain()
    assert (handle.result(), marks("undone")) == ("mended", [])


def test_a_compensation_waits_on_its_own_queue_and_must_name_its_partition():
    handle = saga.start("a", 9)
    testing.advance(300)
    job = job_of(dbos.handle(row(handle).undo_id))
    assert (marks("undone"), job.queue_partition_key) == ([None], "undo")

    @dbos.workflow
    def careless():
        dbos.compensate(note.using(queue=metered), "undone")

    with pytest.raises(dbos.InvalidArgument, match="need a key"):
        testing.run(careless)


# A caller that stops waiting


@pytest.mark.parametrize("by", ["cancel", "timeout"])
def test_a_cancel_withdraws_the_call_and_a_resume_queues_it_again(paused, by):
    handle = chat.using(timeout=50).start("a", queue=remote.name)
    testing.drain()
    if by == "cancel":
        assert dbos.cancel(handle) == [handle.id]
    else:
        testing.advance(60)
    finish()
    assert (job_of(handle).status, attempts()) == ("CANCELLED", [])
    dbos.resume(handle)
    testing.drain()
    assert (handle.result(), attempts()) == ((1, "A", 2), ["a1"])


def test_the_job_of_a_deleted_caller_never_runs_and_a_deleted_job_is_started_again(paused):
    gone, kept = (chat.start(prompt, queue=remote.name) for prompt in "ab")
    testing.drain()
    dbos.delete_many([gone, job_of(kept)])
    finish()
    assert (row(kept).error_type, attempts()) == ("WorkflowNotFound", [])
    dbos.retry(kept)
    testing.drain()
    assert attempts() == ["b1"]


def test_a_job_that_is_retried_after_its_caller_has_moved_on_does_not_run():
    @dbos.workflow
    def forgiving():
        with pytest.raises(KeyError):
            model.using(queue=remote)("a", 1, "bug")
        dbos.recv()

    handle = forgiving.start()
    testing.drain()
    dbos.retry(job_of(handle))
    testing.drain()
    assert "no longer needed" in dbos.handle(job_of(handle)).why()
    assert attempts() == ["a1"]


def test_an_async_body_gathers_queued_steps_and_withdraws_one_that_loses_a_race(paused):
    @dbos.workflow
    async def racing():
        calls = (model.using(queue=metered, partition=p)(p) for p in "ab")
        both = await asyncio.gather(*calls)
        winner = await dbos.aselect(model.using(queue=remote)("late"), dbos.timer(10))
        await dbos.asleep(500)
        return both, winner

    handle = racing.start()
    testing.advance(100)
    finish()
    assert (handle.result(), attempts()) == ((["A", "B"], (1, None)), ["a1", "b1"])


# Deploys


@dbos.workflow
def plain():
    return model("a", 2), note("after")


def test_a_deploy_adds_the_queue_between_two_attempts(paused, monkeypatch):
    handle = plain.start()
    testing.drain()
    monkeypatch.setattr(model.definition, "queue", remote.name)
    monkeypatch.setattr(model.definition.job, "queue", remote.name)
    testing.advance(1000)
    assert attempts() == ["a1"]
    finish()
    assert (handle.result()[0], attempts(), len(keys())) == ("A", ["a1", "a2", "a3"], 1)


def test_a_deploy_removes_the_queue_while_the_call_waits(paused, monkeypatch):
    monkeypatch.setattr(model.definition, "queue", remote.name)
    monkeypatch.setattr(model.definition.job, "queue", remote.name)
    handle = plain.start()
    testing.drain()
    monkeypatch.undo()
    dbos.resume(handle)
    testing.drain()
    finish()
    assert (handle.result()[0], attempts(), len(keys())) == ("A", ["a1", "a2", "a3"], 1)


def test_a_deploy_that_swaps_two_waiting_calls_blocks_the_workflow(paused):
    prompts = ["a", "b"]

    @dbos.workflow
    async def pair():
        return await asyncio.gather(*(model.using(queue=remote)(p) for p in prompts))

    handle = pair.start()
    testing.drain()
    prompts.reverse()
    finish()
    assert "a call would get another's result" in handle.why()


# Real workers


@dbos.step(queue=remote)
def where():
    dbos.write_stream("places", 1)
    dbos.write_stream("places", 2)
    return worker_pid()


@dbos.step(queue=remote, timeout=0.1)
def overrun():
    dbos.current().aborted.wait(30)


@dbos.workflow
def travel():
    with pytest.raises(dbos.StepTimeout):
        overrun()
    return where()


@dbos.workflow
def slow_saga(key):
    dbos.compensate(note, f"undone {key}")
    return gate.using(queue=remote)(key)


@dbos.workflow(exclusive=True)
def locking(account, key):
    return gate.using(queue=remote)(key)


def test_it_runs_on_the_queues_worker_survives_its_death_and_is_not_overtaken_by_an_undo(
    start_worker,
):
    start_worker("--queues", "default")
    far = start_worker("--queues", remote.name)
    handle = travel.start()
    assert result(handle) == far.pid
    assert list(dbos.read_stream(handle, "places")) == [1, 2]

    cancelled = slow_saga.start("cancelled")
    wait_at_gate("cancelled")
    dbos.cancel(cancelled)
    undo = dbos.handle(row(cancelled).undo_id)
    wait_until(lambda: "still running" in undo.why(), "the undo workflow to wait")
    assert marks("undone cancelled") == []
    open_gate("cancelled")
    result(undo)

    account = Account.objects.create(name="a")
    first, second = (locking.start(account, key) for key in ("first", "second"))
    wait_at_gate("first")
    wait_for_status(first, "SUSPENDED")
    dbos.cancel(first)
    unlock = dbos.handle(dbos.list_workflows(name="dbos.unlock")[0].id)
    wait_until(lambda: "still running" in unlock.why(), "the lock to be held")
    assert second.status() == "ENQUEUED"
    open_gate("second")
    open_gate("first")
    result(second)

    crashed = slow_saga.start("crashed")
    wait_at_gate("crashed")
    wait_for_status(crashed, "SUSPENDED")
    for executor in far.executors:
        executor.send_signal(signal.SIGKILL)
    wait_at_gate("crashed", 2)
    open_gate("crashed")
    assert (result(crashed), step_names(crashed)[1:]) == (None, ["gate"])
