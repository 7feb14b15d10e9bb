"""Old and new workers side by side: blocked workflows heal, and no call gets another's result."""

import asyncio
import dataclasses
import os
import signal
import subprocess
import sys
from decimal import Decimal
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

import dbos_django as dbos
from dbos_django import testing
from dbos_django.engine.fingerprints import fingerprint, sketch
from dbos_django.models import OperationOutput, Worker, WorkflowStatus
from tests.app.models import Account
from tests.support.common import book, marks, note, result, row, wait_until, worker_pid
from tests.support.lifecycle import deploy, own_registry  # noqa: F401
from tests.support.workers import freeze

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("own_registry")]

NAME = "rolling.checkout"
checkout = dbos.named(NAME)


def count(**filters):
    return WorkflowStatus.objects.filter(**filters).count()


def short():
    return dbos.recv("first")


def longer():
    first = dbos.recv("first")
    dbos.now()
    return first + dbos.recv("second")


def test_what_an_old_worker_blocks_goes_to_a_new_one_that_was_already_running(start_worker):
    new = start_worker("--queues=default", prepare=lambda: deploy(NAME, longer))
    handles = checkout.start_many([()] * 200)
    dbos.send_many([(handle.id, 1, "first") for handle in handles])
    wait_until(lambda: count(suspend_key="second") == 200)

    old = start_worker(prepare=lambda: deploy(NAME, short))
    freeze(new)  # So that the old worker is the first to get each of them.
    dbos.send_many([(handle.id, 2, "second") for handle in handles])
    wait_until(lambda: count(reason="blocked") == 200)
    new.signal(signal.SIGCONT)
    assert dbos.gather(handles, timeout=30) == [3] * 200
    old.stop()
    # It does not spin on them. It may meet one again that the new worker had no room to start.
    assert 200 <= old.log.count("is blocked") < 300


@dataclasses.dataclass
class Receipt:
    number: int


def test_a_class_that_only_the_new_code_has_blocks_nothing_for_long(start_worker):
    def body():
        return dbos.step(lambda: Receipt(7), name="issue")().number + dbos.recv()

    def old_code():
        del globals()["Receipt"]

    deploy(NAME, body)
    new = start_worker()
    handles = checkout.start_many([()] * 30)
    wait_until(lambda: count(reason="waiting") == 30)
    new.stop()
    old = start_worker(prepare=old_code)
    dbos.send_many([(handle.id, 1) for handle in handles])
    wait_until(lambda: count(reason="blocked") == 30)
    start_worker(prepare=lambda: os.environ.update(NEW_CODE="1"))
    assert dbos.gather(handles, timeout=30) == [8] * 30
    assert old.poll() is None


def test_a_worker_that_starts_replays_what_its_own_code_had_blocked(start_worker):
    deploy(NAME, longer)
    first = start_worker()
    handle = checkout.start()
    dbos.send(handle.id, 1, "first")
    wait_until(lambda: row(handle).suspend_key == "second")
    steps = OperationOutput.objects.filter(function_name="DBOS.recv")
    steps.update(serialization="needs another key")
    dbos.send(handle.id, 2, "second")
    wait_until(lambda: row(handle).reason == "blocked")
    first.stop()
    steps.update(serialization="portable_json")
    start_worker()
    assert result(handle) == 3


def test_continue_as_new_may_go_to_any_version(start_worker, settings):
    def rounds(left):
        dbos.recv()
        if left:
            stop_worker()  # So that it cannot claim the next run.
            dbos.continue_as_new(left - 1)
        return "done"

    deploy(NAME, rounds)
    settings.DBOS = {"APP_VERSION": "1"}
    handle = checkout.start(1)
    dbos.send(handle.id, None)
    assert start_worker().wait() == 0
    assert (row(handle).status, row(handle).application_version) == ("ENQUEUED", None)
    settings.DBOS = {"APP_VERSION": "2"}
    start_worker()
    dbos.send(handle.id, None)
    assert (result(handle), row(handle).application_version) == ("done", "2")


@dbos.step
def stop_worker():
    os.kill(worker_pid(), signal.SIGTERM)
    wait_until(Worker.objects.filter(stopping=True).exists)


# Calls that change places.


@dbos.workflow
def echo(value):
    return value


def me():
    return dbos.current().workflow_id


CALLS = {
    "step": lambda what: note("notified", what),
    "transaction": lambda what: book("notified", value=what),
    "child": lambda what: echo.start(what),  # noqa: PLW0108
    "many children": lambda what: echo.start_many([(what,)]),
    "send": lambda what: dbos.send(me(), what, "aside"),
    "event": lambda what: dbos.set_event(what, 1),
    "stream": lambda what: dbos.write_stream("log", what),
    "compensation": lambda what: dbos.compensate(book, "undone", what),
    "recv": lambda what: dbos.recv(what, timeout=0, default=None),
}


def calling(call, *arguments):
    def body():
        for argument in arguments:
            call(argument)
        return dbos.recv()

    return body


def redeployed(before, after):
    deploy(NAME, before)
    handle = checkout.start()
    testing.drain()
    deploy(NAME, after)
    dbos.send(handle.id, "done")
    testing.drain()
    return handle


def test_an_inserted_call_blocks_and_check_says_so_first(start_worker):
    old = start_worker(prepare=lambda: deploy(NAME, calling(CALLS["transaction"], "old")))
    handle = checkout.start()
    wait_until(lambda: row(handle).reason == "waiting")
    old.stop()
    deploy(NAME, calling(CALLS["transaction"], "new", "old"))
    with pytest.raises(CommandError):
        call_command("workflows", "check", stdout=(said := StringIO()))
    assert "the call of book that was recorded as step 1 is now step 2" in said.getvalue()
    start_worker()
    dbos.send(handle.id, "done")
    wait_until(lambda: row(handle).reason == "blocked")
    assert marks("notified") == ["old"]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    ("before", "after", "fits"),
    [
        ("a", "ba", False),
        ("ab", "ba", False),
        ("abc", "bcd", False),
        ("ab", "xy", True),
        ("aa", "xa", True),
        ("ab", "bb", True),
    ],
)
def test_moved_arguments_block_and_edited_ones_do_not(call, before, after, fits):
    handle = redeployed(calling(call, *before), calling(call, *after))
    assert (handle.status(), row(handle).reason) == (
        ("SUCCESS", None) if fits else ("SUSPENDED", "blocked")
    )


def test_results_that_change_places_block():
    def reading(order):
        def body():
            handles = echo.start_many([("a",), ("b",)])
            return [handles[index].result() for index in order], dbos.recv()

        return body

    assert row(redeployed(reading([0, 1]), reading([1, 0]))).reason == "blocked"


def test_calls_that_change_places_in_a_gather_block():
    def gathering(*words):
        async def body():
            return await asyncio.gather(*(note("said", word) for word in words)), await dbos.arecv()

        return body

    assert row(redeployed(gathering("a", "b"), gathering("b", "a"))).reason == "blocked"


def test_sleeps_can_be_edited_freely():
    handle = redeployed(calling(dbos.sleep, 0, -1), calling(dbos.sleep, -1, 0))
    assert handle.result() == "done"


def test_an_exported_history_shows_a_swap():
    handle = redeployed(calling(CALLS["step"], *"ab"), calling(CALLS["step"], *"ab"))
    deploy(NAME, calling(CALLS["step"], *"ba"))
    with pytest.raises(AssertionError, match="another's result"):
        testing.assert_replays(handle)


def test_stored_fingerprints_never_change():
    values = 7, None, "é", [1, {"a": {2}}]
    assert [fingerprint(value) for value in values] == [
        -2764198056764995861,
        -5133627723423062159,
        -8653453302177334970,
        284795280186274750,
    ]


def test_a_fingerprint_is_the_same_in_every_process():
    values = "{'a', 'b', 'c', 1}, {'k': frozenset('xyz')}, object(), print, 2**70, '\\ud800'"
    script = (
        "import django.conf; django.conf.settings.configure();"
        f"from dbos_django.engine.fingerprints import fingerprint; print(fingerprint({values}))"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(printed) == 1


def test_a_sketch_tells_values_apart_with_no_query_and_bounded_work(django_assert_num_queries):
    loop, wide = [], ["x"]
    loop.append(loop)
    for _ in range(50):
        wide = [wide] * 10
    values = [
        *(1, 2, "1", 1.5, None, True, b"1", Decimal("1.25"), [1], [2], {1}, {"a": 1}, {"a": 2}),
        *(Account(pk=1), Account(pk=2), Receipt(1), Receipt(2), Account.objects.all(), loop),
        *(("x" * 10**6, 1), ("x" * 10**6, 2), (wide, 1), (wide, 2)),
        *([{"id": n} for n in range(first, 5000)] for first in (0, 1)),
    ]
    with django_assert_num_queries(0):
        sketches = [sketch(value) for value in values]
    assert len(set(sketches)) == len(values)
    assert max(map(len, sketches)) < 10_000


def test_under_a_serializer_a_fingerprint_needs_the_secret_key(settings):
    plain = fingerprint("1234")
    settings.DBOS = {"SERIALIZER": "some.Cipher"}
    keyed = fingerprint("1234")
    settings.SECRET_KEY = "another"
    assert len({plain, keyed, fingerprint("1234")}) == 3


@pytest.mark.parametrize(
    "receive",
    [
        lambda seconds: dbos.recv("ok", seconds),
        lambda seconds: dbos.recv("ok", timeout=seconds),
        lambda seconds: dbos.select(dbos.message("ok"), dbos.timer(seconds))[1],
    ],
)
def test_a_deploy_that_edits_timeouts_blocks_nothing(receive):
    deploy(NAME, lambda: [receive(100), receive(200)])
    handle = checkout.start()
    dbos.send(handle.id, 1, "ok")
    testing.drain()
    deploy(NAME, lambda: [receive(200), receive(100)])
    dbos.send(handle.id, 2, "ok")
    testing.drain()
    assert handle.status() == "SUCCESS"
    assert handle.result() == [1, 2]
