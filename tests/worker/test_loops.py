"""A worker's own loops: one that dies starts again, and one that hangs ends its process."""

import sys
import threading

import pytest

import dbos_django as dbos
from dbos_django.worker.service import Service
from tests.support.common import note, result, wait_until

VITAL = ["queue poller", "checkpoint writer", "outcome writer", "heartbeat"]


@pytest.fixture(autouse=True)
def short_lease(settings):
    settings.DBOS = {"LEASE_SECONDS": 2}


def before_each_turn(hook):
    """For ``prepare``. The hook gets the loop, on the loop's own thread."""
    init = Service.__init__

    def hooked(service, name):
        init(service, name)
        turn = service.turn
        service.turn = lambda: hook(service) or turn()

    Service.__init__ = hooked


@dbos.workflow
async def through_every_loop():
    await note("step")
    return await dbos.arecv()


def test_every_loop_that_dies_is_started_again(start_worker):
    def die_twice(service):
        if service.turns <= 3:
            print(f"Turn {service.turns} of the {service.name}")
        if service.turns <= 2:
            sys.exit()

    worker = start_worker(prepare=lambda: before_each_turn(die_twice))
    handle = through_every_loop.start()
    dbos.send(handle.id, "done")
    assert result(handle) == "done"
    for name in [*VITAL, "reporter"]:
        wait_until(lambda name=name: f"Turn 3 of the {name}" in worker.log, name)
    assert worker.stop() == 0


@dbos.workflow(queue=dbos.Queue("blocking"))
async def blocking():
    await block()


_blocks = []


@dbos.step
async def block():
    if _blocks:
        print("Blocking the loop")
        threading.Event().wait()


def test_a_loop_that_hangs_ends_its_process_and_the_work_goes_on(start_worker):
    """One worker for each loop, so that they wait out the watchdog's patience together."""

    def hanging(name):
        def hang(service):
            if service.name == name and service.turns > 2:
                threading.Event().wait()

        return start_worker("--queues=default", prepare=lambda: before_each_turn(hang))

    workers = {name: hanging(name) for name in VITAL}
    workers["event loop"] = start_worker("--queues=blocking", prepare=lambda: _blocks.append(True))
    handle = blocking.start()
    wait_until(lambda: "Blocking the loop" in workers["event loop"].log)
    start_worker()
    for name, worker in workers.items():
        text = f"The {name} has hung"
        wait_until(lambda worker=worker, text=text: text in worker.log, text)
    assert workers.pop("heartbeat").wait() == 1
    for worker in workers.values():
        wait_until(lambda worker=worker: "exited with the code 1" in worker.log, "its executor")
        assert worker.poll() is None
        worker.kill()
    assert result(handle) is None
