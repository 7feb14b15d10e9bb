"""Each interface, beside DBOS. The two sizes are ours and theirs, for trials of a few seconds."""

from collections.abc import Callable
from functools import partial

from .contenders import DBOS, OURS
from .measures import backlogs, calls, single
from .rows import Figures, Group, Row, Trial, at_least, sooner


def versus(
    name: str, title: str, times: float, measure: Callable[..., Figures], ours: int, theirs: int
) -> Row:
    subject, baseline = Trial(OURS, measure, ours), Trial(DBOS, measure, theirs)
    return Row(name, title, at_least(times), subject["rate"], baseline["rate"])


_async = partial(backlogs.drain, workflow="three_async_steps")
_transactions = partial(backlogs.insert, workflow="three_transactions")
_limited = partial(backlogs.drain, queue="limited")
_partitioned = partial(backlogs.drain, queue="partitioned", partitions=100)
_our_batch = Trial(OURS, single.fan_out, 1_000)["rate"]
_our_loop = Trial(OURS, partial(single.fan_out, workflow="fan_out_one_by_one"), 1_000)["rate"]
# DBOS has only the loop.
_their_loop = Trial(DBOS, single.fan_out, 1_000)["rate"]

_ROWS = (
    versus("async", "Queued `async def` workflows of 3 empty steps", 15, _async, 20_000, 750),
    versus("transactions", "Workflows of 3 transaction steps", 5, _transactions, 1_500, 300),
    versus("steps", "Steps in a row in one workflow", 3, single.steps, 10_000, 3_000),
    versus("start", "`start()` calls in a row", 2, calls.start, 6_000, 4_000),
    versus("start-many", "`start_many`", 20, calls.start_many, 120_000, 7_000),
    Row("fan-out", "Fan out 1,000 by `start_many`, gather", at_least(10), _our_batch, _their_loop),
    Row("fan-out-loop", "Fan out 1,000 by `start()`, gather", at_least(10), _our_loop, _their_loop),
    Row(
        "latency",
        "Start to result, 3 steps, idle worker",
        sooner(3),
        Trial(OURS, calls.latency, 50)["milliseconds"],
        Trial(DBOS, calls.latency, 50)["milliseconds"],
    ),
    versus("messages", "Message round trips between two workflows", 2, single.rally, 1_000, 300),
    versus("streams", "Stream writes", 2, single.stream, 3_000, 3_000),
    versus("limited", "Queue with concurrency 10 and a rate limit", 2, _limited, 5_000, 700),
    versus("partitioned", "Queue of 100 partitions, one at a time", 2, _partitioned, 8_000, 800),
    versus("replay", "Replay of 10,000 steps", 2, single.replay, 10_000, 10_000),
)

GROUP = Group("table", ("Work", "dbos_django", "DBOS 3.9"), _ROWS)
