"""``dbos.Queue``, which declares a queue and its limits, and the checks on a start's queue."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from ... import arguments
from ...arguments import Duration
from ...db.statements import Database
from ...engine import definitions
from ...engine.claim import Claim
from ...engine.definitions import implied_queues
from ...errors import InvalidArgument, UnknownQueue
from ...formatting import did_you_mean
from ...inspection import queue_limits
from ...status import EXCLUSIVE_QUEUE, INTERNAL_QUEUE
from . import queue_rows


class Limits(TypedDict, total=False):
    """The limits that a queue can have. None means no limit."""

    #: How many workflows may run at once, on all workers together. Suspended ones do not count.
    concurrency: int | None
    #: How many may run at once on each worker.
    worker_concurrency: int | None
    #: At most this many starts in any period of this length.
    rate_limit: tuple[int, Duration] | None
    #: How many workflows with the same partition key may be in progress. Suspended ones do count,
    #: so a limit of 1 works as a lock on the key.
    partition_concurrency: int | None
    #: Like ``rate_limit``, for each partition key.
    partition_rate_limit: tuple[int, Duration] | None


class Queue:
    """A queue object declares a queue and its limits.

    Create it in a ``workflows.py``, so that both workers and views import it.
    """

    def __init__(self, name: str, **limits: Unpack[Limits]) -> None:
        self.name = arguments.name(name, "queue name")
        stored = {key: value for key, value in stored_limits(limits).items() if value is not None}
        if definitions.queues.setdefault(self.name, stored) != stored:
            raise InvalidArgument(
                f"The queue {name!r} is declared twice, with different limits. Declare it once "
                "and import it."
            )

    def __repr__(self) -> str:
        return f"Queue({self.name!r})"


def stored_limits(limits: Mapping[str, Any]) -> dict[str, Any]:
    """Checks limits and converts them to their stored form, with periods in milliseconds."""
    stored: dict[str, Any] = {}
    for key, value in limits.items():
        if key not in Limits.__annotations__:
            known = ", ".join(Limits.__annotations__)
            raise InvalidArgument(f"A queue has no limit {key!r}. Its limits are {known}.")
        if value is None:
            stored[key] = None
        elif not key.endswith("rate_limit"):
            stored[key] = arguments.integer(value, key, 1)
        elif isinstance(value, tuple | list) and len(value) == 2 and value[1]:
            period = arguments.milliseconds(value[1], f"The period of {key}")
            stored[key] = [arguments.integer(value[0], f"The count of {key}", 1), period]
        else:
            raise InvalidArgument(
                f"{key} must be (count, period), as in (100, 60), not {arguments.shown(value)}."
            )
    return stored


def queue_name(queue: Queue | str) -> str:
    return queue.name if isinstance(queue, Queue) else arguments.name(queue, "queue name")


def optional_queue_name(queue: Queue | str | None) -> str | None:
    return None if queue is None else queue_name(queue)


def unknown_queue(db: Database, name: str) -> UnknownQueue:
    """Builds the error for a queue that does not exist, suggesting a similar name."""
    names = [queue.name for queue in queue_limits.known_queues(db)]
    advice = did_you_mean(name, names, f"Declare it with dbos.Queue({name!r}).")
    return UnknownQueue(f"There is no queue {name!r}. {advice}")


def check_destination(
    db: Database, queue: str, partition: str | None, parent: Claim | None = None
) -> str | None:
    """Checks a start's queue and returns its partition key, which a child may inherit.

    It raises an error if the queue does not exist, or needs a key and there is none. Either mistake
    would let a workflow escape the limits. A declared queue is checked without a query. A partition
    limit that was added to an existing queue demands no key, because the code that starts its
    workflows would then fail.
    """
    limits = in_force = definitions.queues.get(queue)
    if limits is None or in_force is None:
        if queue in implied_queues or queue == INTERNAL_QUEUE:
            return partition
        if not (rows := queue_limits.stored_queues(db, queue)):
            raise unknown_queue(db, queue)
        limits, in_force = rows[0].original_limits, rows[0].limits
    if partition is None and parent is not None and any(map(_has_partitions, (limits, in_force))):
        own = None if parent.queue == EXCLUSIVE_QUEUE else parent.partition
        partition = own or queue_rows.nearest_partition(db, parent.id)
    if partition is None and _has_partitions(limits):
        raise InvalidArgument(
            f"The queue {queue!r} has limits for each partition, so its workflows need a key: "
            "pass partition=..."
        )
    return partition


def _has_partitions(limits: dict[str, Any]) -> bool:
    return bool(limits.get("partition_concurrency") or limits.get("partition_rate_limit"))
