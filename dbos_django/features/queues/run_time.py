"""``dbos.queues``: the calls that list, create and change queues at run time.

Changes are stored in the database, so they last through restarts and deploys.
"""

import builtins
from dataclasses import dataclass
from typing import Any, Unpack

from ... import arguments
from ...db.statements import Database
from ...engine import operations
from ...engine.definitions import declared_queues
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...errors import InvalidArgument, WrongState
from ...inspection import queue_limits
from ...serialization.classes import stored_in
from ...status import EXCLUSIVE_QUEUE, StepName
from . import queue_rows
from .limits import Limits, Queue, queue_name, stored_limits, unknown_queue


@stored_in("dbos_django.calls.queues")
@dataclass(frozen=True, kw_only=True)
class QueueInfo(Queue):
    """A queue info describes a queue with the limits that are in force. Periods are in seconds.

    It can be passed wherever a ``Queue`` can, but creating one does not declare a queue.
    """

    name: str
    paused: bool
    #: Whether the code declares the queue, or did when a worker last started.
    declared: bool
    #: The names of the limits that have been set at run time.
    overridden: tuple[str, ...]
    concurrency: int | None = None
    worker_concurrency: int | None = None
    rate_limit: tuple[int, float] | None = None
    partition_concurrency: int | None = None
    partition_rate_limit: tuple[int, float] | None = None


async def _list(call: DurableCall) -> builtins.list[QueueInfo]:
    """Returns every queue, sorted by name."""
    return await operations.read(call, StepName.QUEUES, _infos)


async def _get(call: DurableCall, queue: Queue | str) -> QueueInfo:
    """Returns one queue, or raises ``UnknownQueue``."""
    name = queue_name(queue)
    return await operations.read(call, StepName.QUEUES, lambda db: _one(db, name))


async def _create(call: DurableCall, name: str, **limits: Unpack[Limits]) -> QueueInfo:
    """Creates a queue that the code does not declare."""
    name, stored = arguments.name(name, "queue name"), stored_limits(limits)

    def work(db: Database) -> QueueInfo:
        if name in declared_queues() or not queue_rows.create(db, name, None, stored):
            raise InvalidArgument(
                f"The queue {name!r} exists. Change it with dbos.queues.update()."
            )
        return _one(db, name)

    return await operations.write(call, StepName.QUEUES, work)


async def _update(call: DurableCall, queue: Queue | str, **limits: Unpack[Limits]) -> QueueInfo:
    """Overrides limits that the code declares. Passing None removes a limit."""
    return await _change(call, queue, stored_limits(limits))


async def _reset(call: DurableCall, queue: Queue | str) -> QueueInfo:
    """Removes all overrides, so that the limits in the code apply again."""
    return await _change(call, queue, {}, reset=True)


async def _pause(call: DurableCall, queue: Queue | str) -> QueueInfo:
    """Stops workers from claiming. A running workflow continues until it ends or is suspended."""
    return await _change(call, queue, {}, paused=True)


async def _resume(call: DurableCall, queue: Queue | str) -> QueueInfo:
    """Lets workers claim from a paused queue again."""
    return await _change(call, queue, {}, paused=False)


async def _delete(call: DurableCall, queue: Queue | str) -> bool:
    """Deletes a queue that is empty and not declared. Returns False if it did not exist."""
    name = queue_name(queue)
    if name in declared_queues() or name == EXCLUSIVE_QUEUE:
        raise InvalidArgument(f"The queue {name!r} is declared in the code. Remove it there first.")

    def work(db: Database) -> bool:
        live, deleted = queue_rows.delete_if_unused(db, name)
        if live:
            raise WrongState(
                f"The queue {name!r} still has {live:,} live workflows. Let them end, cancel them, "
                "or move them with resume(queue=...)."
            )
        return deleted

    return await operations.write(call, StepName.QUEUES, work)


async def _change(
    call: DurableCall,
    queue: Queue | str,
    limits: dict[str, Any],
    paused: bool | None = None,
    reset: bool = False,
) -> QueueInfo:
    name = queue_name(queue)
    if name == EXCLUSIVE_QUEUE and limits.get("partition_concurrency", 1) != 1:
        raise InvalidArgument(
            f"The partition_concurrency of {name!r} makes workflows exclusive, so it stays 1."
        )

    def work(db: Database) -> QueueInfo:
        if name in declared_queues():
            queue_rows.create(db, name, declared_queues()[name], {})
        queue_rows.change(db, name, limits, paused, reset)
        return _one(db, name)

    return await operations.write(call, StepName.QUEUES, work, repeatable=True)


def _one(db: Database, name: str) -> QueueInfo:
    if not (found := _infos(db, name)):
        raise unknown_queue(db, name)
    return found[0]


def _infos(db: Database, only: str | None = None) -> builtins.list[QueueInfo]:
    """Describes all queues, or only one, including declared queues that have no row yet."""
    return [_info(row) for row in queue_limits.known_queues(db, only)]


def _info(row: queue_limits.StoredQueue) -> QueueInfo:
    limits: dict[str, Any] = {
        key: (value[0], value[1] / 1000) if isinstance(value, builtins.list) else value
        for key, value in row.limits.items()
    }
    return QueueInfo(
        name=row.name,
        paused=row.paused,
        declared=row.declared is not None,
        overridden=tuple(sorted(row.overrides)),
        **limits,
    )


list, alist = sync_form(_list), async_form(_list)
get, aget = sync_form(_get), async_form(_get)
create, acreate = sync_form(_create), async_form(_create)
update, aupdate = sync_form(_update), async_form(_update)
reset, areset = sync_form(_reset), async_form(_reset)
pause, apause = sync_form(_pause), async_form(_pause)
resume, aresume = sync_form(_resume), async_form(_resume)
delete, adelete = sync_form(_delete), async_form(_delete)
