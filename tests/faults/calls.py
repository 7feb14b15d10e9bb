"""The part of the mix that has exclusive workflows, queued steps, maps and requests."""

import dbos_django as dbos

from .models import Meter, Sighting
from .workflows import Kind, book, limited_queue, take_a_place

METERS = 3
ITEMS = 4
DOUBLE = dbos.Request[int, int]("double")


def sight(what, number=None):
    Sighting.objects.create(
        violation=False, what=what, workflow=dbos.current().workflow_id, number=number
    )


def meter_for(n):
    return Meter.from_db("default", ["id"], [n % METERS + 1])


@dbos.transaction
def read_meter(meter):
    return meter.value


@dbos.transaction
def advance_meter(meter, seen):
    sight("metered", meter.value - seen)
    meter.value += 1
    meter.save()


@dbos.workflow(exclusive=True)
def metered(meter, n):
    seen = read_meter(meter)
    dbos.sleep(n % 2 * 0.06)
    advance_meter(meter, seen)
    return n


@dbos.transaction
def pay_toll(n):
    take_a_place()
    sight("toll")
    return n


@dbos.workflow
def tolled(n):
    return pay_toll.using(queue=limited_queue)(n)


@dbos.transaction
def square(item):
    sight("item")
    return item * item


@dbos.workflow
def mapped(n):
    assert dbos.map(square, range(ITEMS), concurrency=2) == [item**2 for item in range(ITEMS)]
    return n


@dbos.workflow
def desk(rounds):
    """A request that arrived twice would use up a round, and leave the last without an answer."""
    request = dbos.recv(DOUBLE)
    request.reply(request.value * 2)
    if rounds > 1:
        dbos.continue_as_new(rounds - 1)


@dbos.workflow
def asker(n):
    child = desk.start(2)
    assert [dbos.ask(child.id, n + i, DOUBLE) for i in range(2)] == [2 * n, 2 * n + 2]
    book("answered")
    child.result()
    return n


KINDS = [
    Kind(metered, 5),
    Kind(tolled, 2, size=2),
    Kind(mapped, 1.5, size=ITEMS + 1),
    Kind(asker, 1.5, "answered", 2, talks=True, once=True),
]
