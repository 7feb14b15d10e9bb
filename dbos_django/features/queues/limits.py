"""Declaring a queue, and checking that work can go on one."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from ... import arguments
from ...arguments import Duration
from ...db.statements import Database
from ...engine import definitions
from ...engine.definitions import declared_queues, implied_queues
from ...errors import InvalidArgument, UnknownQueue
from ...formatting import did_you_mean
from ...inspection import queue_limits
from ...status import INTERNAL_QUEUE


class Limits(TypedDict, total=False):
    #: How many may be running, on all workers together. A parked workflow is not running.
    concurrency: int | None
    worker_concurrency: int | None
    #: At most this many starts in any period of this length.
    rate_limit: tuple[int, Duration] | None
    #: How many may be in progress for one partition key, waits included. 1 is a lock.
    partition_concurrency: int | None
    partition_rate_limit: tuple[int, Duration] | None


def stored_limits(limits: Mapping[str, Any]) -> dict[str, Any]:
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


class Queue:
    """Declares a queue. Put it in a ``workflows.py``, where workers and views both see it."""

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


def queue_name(queue: Queue | str) -> str:
    return queue.name if isinstance(queue, Queue) else arguments.name(queue, "queue name")


def optional_queue_name(queue: Queue | str | None) -> str | None:
    return None if queue is None else queue_name(queue)


def unknown_queue(db: Database, name: str) -> UnknownQueue:
    names = [*declared_queues(), *(row.name for row in queue_limits.stored_queues(db))]
    advice = did_you_mean(name, names, f"Declare it with dbos.Queue({name!r}).")
    return UnknownQueue(f"There is no queue {name!r}. {advice}")


def check_destination(db: Database, queue: str, partition: str | None) -> None:
    """Refuses work that would escape a queue's limits. A declared queue costs no query."""
    limits = definitions.queues.get(queue)
    if limits is None:
        if queue in implied_queues or queue == INTERNAL_QUEUE:
            return
        if not (rows := queue_limits.stored_queues(db, queue)):
            raise unknown_queue(db, queue)
        limits = rows[0].limits
    if partition is None and (
        limits.get("partition_concurrency") or limits.get("partition_rate_limit")
    ):
        raise InvalidArgument(
            f"The queue {queue!r} has limits for each partition, so its workflows need a key: "
            "pass partition=..."
        )
