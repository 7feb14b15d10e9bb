"""Our workflows. Each returns something that only running its steps can give."""

import random
import time
from datetime import datetime, timedelta

import dbos_django as dbos

from .. import work
from .models import Entry

# The rate is never reached: what is measured is the cost of keeping count.
dbos.Queue("limited", concurrency=10, rate_limit=(100_000, 1))
dbos.Queue("partitioned", partition_concurrency=1)
dbos.Queue("tenants", partition_concurrency=100)


@dbos.step
def increment(number: int) -> int:
    return number + 1


@dbos.step
async def aincrement(number: int) -> int:
    return number + 1


@dbos.step
def draw() -> int:
    return random.getrandbits(30)


@dbos.step
def request(number: int) -> work.Answer:
    return work.request(number)


@dbos.step
def query(number: int) -> work.Answer:
    return work.query(number)


@dbos.step
def calculate(number: int) -> int:
    return work.compute(number)


@dbos.transaction
def insert(number: int) -> int:
    Entry.objects.create(number=number)
    return number + 1


@dbos.workflow
def one_step(number: int) -> int:
    return increment(number)


@dbos.workflow
def three_steps(number: int) -> int:
    return increment(increment(increment(number)))


@dbos.workflow
async def three_async_steps(number: int) -> int:
    return await aincrement(await aincrement(await aincrement(number)))


@dbos.workflow
def three_transactions(number: int) -> int:
    return insert(insert(insert(number)))


@dbos.workflow
def three_requests(number: int) -> int:
    for _ in range(3):
        number = request(number)["number"]
    return number


@dbos.workflow
def three_queries(number: int) -> int:
    for _ in range(3):
        number = query(number)["number"]
    return number


@dbos.workflow
def three_computations(number: int) -> int:
    return calculate(calculate(calculate(number)))


@dbos.workflow
def many_steps(count: int) -> int:
    return sum(increment(0) for _ in range(count))


@dbos.workflow
def many_draws(count: int) -> int:
    return sum(draw() for _ in range(count))


@dbos.workflow
def fan_out(count: int) -> list[int]:
    return dbos.gather(one_step.start_many((number,) for number in range(count)))


@dbos.workflow
def fan_out_one_by_one(count: int) -> list[int]:
    return dbos.gather([one_step.start(number) for number in range(count)])


@dbos.workflow
def serve(partner: str, count: int) -> int:
    ball = 0
    for _ in range(count):
        dbos.send(partner, [dbos.current().workflow_id, ball])
        ball = dbos.recv()
    return ball


@dbos.workflow
def answer(count: int) -> None:
    for _ in range(count):
        partner, ball = dbos.recv()
        dbos.send(partner, ball + 1)


@dbos.workflow
def write_numbers(count: int) -> None:
    for number in range(count):
        dbos.write_stream("numbers", number)
    dbos.close_stream("numbers")


@dbos.workflow
def publish(count: int) -> int:
    for number in range(count):
        dbos.set_event("number", number)
    return count


@dbos.workflow
def send_numbers(count: int) -> int:
    for number in range(count):
        dbos.send(dbos.current().workflow_id, number)
    return count


@dbos.workflow
def call_children(count: int) -> int:
    return sum(one_step(0) for _ in range(count))


# DBOS has no twin of what follows.


@dbos.step
def wait_for_io(number: int) -> int:
    time.sleep(0.05)
    return number + 1


@dbos.step
def reverse(text: str) -> str:
    return text[::-1]


@dbos.workflow
def three_waits(number: int) -> int:
    return wait_for_io(wait_for_io(wait_for_io(number)))


@dbos.workflow
def carry(text: str) -> str:
    return reverse(text)


@dbos.workflow
def read_mail(count: int) -> list[int]:
    return [dbos.recv() for _ in range(count)]


@dbos.workflow
def answer_after_steps(count: int, messages: int) -> int:
    total = sum(increment(number) for number in range(count))
    for _ in range(messages):
        dbos.set_event(dbos.recv(), total)
    return total


@dbos.workflow
def sleeper(descendants: int) -> None:
    """Grows a tree below itself, ten children to a node, and sleeps."""
    increment(0)
    if descendants:
        shares = (len(range(child, descendants, 10)) for child in range(10))
        sleeper.start_many((share - 1,) for share in shares if share)
    dbos.sleep(timedelta(days=30))


@dbos.workflow
def on_tick(tick: datetime) -> None:
    pass
