"""A DBOS worker for one queue, with the same workflows as the site's.

It is tuned in DBOS's favour for short steps, unless it is given ``--untuned``.
"""

import random
import signal
import sys
import time
from typing import Any

import sqlalchemy
from dbos import DBOS, SQLAlchemyDatasource

from ..computation import compute
from .stock import POLL_SECONDS, database_url

_CONCURRENCY = 32
_LIMITS: dict[str, dict[str, Any]] = {
    "default": {"worker_concurrency": _CONCURRENCY},
    "limited": {"global_concurrency": 10, "limiter": {"limit": 100_000, "period": 1}},
    "partitioned": {"worker_concurrency": _CONCURRENCY, "partition_concurrency": 1},
}
_INSERT = sqlalchemy.text("INSERT INTO entries (number) VALUES (:number)")

DBOS(config={"name": "benchmark", "system_database_url": database_url()})
# SQLAlchemy would open and close an overflow connection for each use.
source = SQLAlchemyDatasource.create(database_url(), {"pool_size": 8, "max_overflow": 0})


@DBOS.step()
def increment(number: int) -> int:
    return number + 1


@DBOS.step()
async def aincrement(number: int) -> int:
    return number + 1


@DBOS.step()
def draw() -> int:
    return random.getrandbits(30)


@DBOS.step()
def request(number: int) -> int:
    time.sleep(0.1)
    return number + 1


@DBOS.step()
def calculate(number: int) -> int:
    return compute(number)


# Its default, SERIALIZABLE, is slower and more than ours gives.
@source.transaction(isolation_level="READ COMMITTED")
def insert(number: int) -> int:
    source.sql_session().execute(_INSERT, {"number": number})
    return number + 1


@DBOS.workflow()
def one_step(number: int) -> int:
    return increment(number)


@DBOS.workflow()
def three_steps(number: int) -> int:
    return increment(increment(increment(number)))


@DBOS.workflow()
async def three_async_steps(number: int) -> int:
    return await aincrement(await aincrement(await aincrement(number)))


@DBOS.workflow()
def three_transactions(number: int) -> int:
    return insert(insert(insert(number)))


@DBOS.workflow()
def three_requests(number: int) -> int:
    return request(request(request(number)))


@DBOS.workflow()
def one_computation(number: int) -> int:
    return calculate(number)


@DBOS.workflow()
def many_steps(count: int) -> int:
    return sum(increment(0) for _ in range(count))


@DBOS.workflow()
def many_draws(count: int) -> int:
    return sum(draw() for _ in range(count))


@DBOS.workflow()
def fan_out(count: int) -> list[int]:
    """Children that run in this process are its fastest: no queue, and no polling for results."""
    children = [DBOS.start_workflow(one_step, number) for number in range(count)]
    return [child.get_result(polling_interval_sec=POLL_SECONDS) for child in children]


@DBOS.workflow()
def serve(partner: str, count: int) -> int:
    ball = 0
    for _ in range(count):
        DBOS.send(partner, [DBOS.workflow_id, ball])
        ball = DBOS.recv()
    return ball


@DBOS.workflow()
def answer(count: int) -> None:
    for _ in range(count):
        partner, ball = DBOS.recv()
        DBOS.send(partner, ball + 1)


@DBOS.workflow()
def write_numbers(count: int) -> None:
    for number in range(count):
        DBOS.write_stream("numbers", number)
    DBOS.close_stream("numbers")


@DBOS.workflow()
def publish(count: int) -> int:
    for number in range(count):
        DBOS.set_event("number", number)
    return count


@DBOS.workflow()
def send_numbers(count: int) -> int:
    for number in range(count):
        DBOS.send(str(DBOS.workflow_id), number)
    return count


@DBOS.workflow()
def call_children(count: int) -> int:
    return sum(one_step(0) for _ in range(count))


if __name__ == "__main__":
    queue = sys.argv[1]
    DBOS.launch()
    if "--untuned" in sys.argv:
        DBOS.register_queue(queue)
    else:
        DBOS.register_queue(queue, polling_interval_sec=POLL_SECONDS, **_LIMITS[queue])
    signal.pause()
