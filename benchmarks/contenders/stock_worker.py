"""A DBOS worker for one queue, with the same workflows as the site's.

Its arguments are the queue and, if it is tuned, how many workflows it may run at once.
"""

import os
import random
import signal
import sys
from typing import Any

import sqlalchemy
from dbos import DBOS, SQLAlchemyDatasource
from django.db import close_old_connections

from .. import site, work
from . import SHOP
from .stock import POLL_SECONDS, database_url

_LIMITS: dict[str, dict[str, Any]] = {
    "default": {},
    "limited": {
        "global_concurrency": 10,
        "worker_concurrency": None,
        "limiter": {"limit": 100_000, "period": 1},
    },
    "partitioned": {"partition_concurrency": 1},
}
_INSERT = sqlalchemy.text("INSERT INTO entries (number) VALUES (:number)")

# Workers with the same id would take each other's workflows as they start.
_ID = str(os.getpid())
DBOS(config={"name": "benchmark", "system_database_url": database_url(), "executor_id": _ID})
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
def request(number: int) -> work.Answer:
    return work.request(number)


@DBOS.step()
def query(number: int) -> work.Answer:
    return work.query(number, release=close_old_connections)


@DBOS.step()
def calculate(number: int) -> int:
    return work.compute(number)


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
    for _ in range(3):
        number = request(number)["number"]
    return number


@DBOS.workflow()
def three_queries(number: int) -> int:
    for _ in range(3):
        number = query(number)["number"]
    return number


@DBOS.workflow()
def three_computations(number: int) -> int:
    return calculate(calculate(calculate(number)))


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


def main(queue: str, concurrency: str = "") -> None:
    site.set_up()
    tuning: dict[str, Any] = {}
    if concurrency:
        tuning = {"polling_interval_sec": POLL_SECONDS, "worker_concurrency": int(concurrency)}
    if SHOP in os.environ:
        from . import stock_checkout

        stock_checkout.launch(is_tuned=bool(tuning))
    else:
        DBOS.launch()
    DBOS.register_queue(queue, **tuning | _LIMITS[queue])
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
