"""Cancelling, resuming, deleting and amending workflows."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from .. import arguments
from ..arguments import Id, Key, When
from ..errors import InvalidArgument, WrongState
from ..execution import helper, report
from ..execution.call import Call, awaitable, blocking
from ..status import Status, StepName
from ..store import endings, lifecycle
from ..store.db import Db
from ..store.lifecycle import Target
from ..store.planning import FEW, by_index
from .handles import Handle
from .limits import Queue, optional_queue_name
from .targets import Ids, Targets, check_moves, perform_for_handles
from .workflows import stored_attributes


def cancel_live(db: Db, locked: list[Target], compensate: bool) -> list[str]:
    if live := [target for target in locked if target.live]:
        lifecycle.cancel(db, live, compensate=compensate)
    db.news.reports += [partial(report.cancelled, target.id, target.name) for target in live]
    return [target.id for target in live]


async def _cancel_many(
    call: Call, ids: Ids, children: bool = False, compensate: bool = True
) -> list[str]:
    """``cancel``, for all of them or for none."""
    targets = Targets(call, "cancel", ids)

    def work(db: Db) -> list[str]:
        roots = {id: id for id in targets.ids()}
        with by_index(db, children or len(roots) > FEW):
            return cancel_live(db, targets.lock_to_cancel(db, roots, children=children), compensate)

    return await helper.write(call, StepName.CANCEL, work)


async def _cancel(call: Call, id: Id, children: bool = False, compensate: bool = True) -> list[str]:
    """Returns the ids that it cancelled. With nothing compensated, ``resume`` undoes it."""
    return await _cancel_many(call, [id], children, compensate)


async def _resume_many(
    call: Call, ids: Ids, queue: Queue | str | None = None, partition: Key | None = None
) -> list[Handle[Any]]:
    """``resume``, for all of them or for none."""
    targets = Targets(call, "resume", ids)
    name, key = optional_queue_name(queue), arguments.optional_name(partition, "partition key")

    def work(db: Db) -> list[str]:
        ids = targets.ids()
        with by_index(db, len(ids) > FEW):
            found = targets.lock_all(db, ids)
            moving = [t for t in found if t.status not in (Status.SUCCESS, Status.ERROR)]
            for target in moving:
                if target.undo_id is not None:
                    raise WrongState(
                        f"The workflow {target.id!r} cannot be resumed, because "
                        f"{target.undo_id!r} undoes its steps. Fork it from step 1 instead."
                    )
            check_moves(db, moving, name, key)
        # Left cancelled, a child would fail the parent that waits for it.
        paused = [target.id for target in moving if target.status == Status.CANCELLED]
        deep = len(ids) > FEW or bool(paused and lifecycle.children(db, paused))
        with by_index(db, deep):
            if deep and (below := lifecycle.cancelled_with(db, paused) - set(ids)):
                locked = lifecycle.lock(db, list(below))
                still = [t for t in locked if t.status == Status.CANCELLED and not t.undo_id]
                lifecycle.requeue(db, still, None, None)
            lifecycle.requeue(db, moving, name, key)
        return ids

    return await perform_for_handles(call, StepName.RESUME, work)


async def _resume(
    call: Call, id: Id, queue: Queue | str | None = None, partition: Key | None = None
) -> Handle[Any]:
    """Runs a workflow on from its last checkpoint, unless it has succeeded or failed.

    The descendants that were cancelled along with it go on too.
    """
    return (await _resume_many(call, [id], queue, partition))[0]


async def _delete_many(call: Call, ids: Ids, children: bool = False) -> int:
    """``delete``, for all of them or for none."""
    targets = Targets(call, "delete", ids)

    def work(db: Db) -> int:
        ids = targets.ids()
        with by_index(db, children or len(ids) > FEW):
            if found := targets.lock_to_delete(db, ids, children=children):
                lifecycle.delete(db, found)
        return len(found)

    return await helper.write(call, StepName.DELETE, work)


async def _delete(call: Call, id: Id, children: bool = False) -> int:
    """Deletes a workflow with all that is recorded for it, and compensates nothing."""
    return await _delete_many(call, [id], children)


async def _set_delay(call: Call, id: Id, delay: When) -> bool:
    """Changes when a ``DELAYED`` workflow starts. False for any other."""
    id = arguments.workflow_id(id)
    if delay is None:
        raise InvalidArgument("set_delay() needs a duration or a datetime. Zero starts it now.")
    span, moment = arguments.span_or_moment(delay, "delay")
    return await helper.write(
        call, StepName.SET_DELAY, lambda db: lifecycle.set_delay(db, id, span, moment), single=True
    )


async def _set_attributes(
    call: Call, id: Id, attributes: Mapping[str, Any] | None, merge: bool = False
) -> None:
    """Replaces a workflow's attributes, or with ``merge`` their top-level keys. None clears."""
    target, stored = arguments.workflow_id(id), stored_attributes(attributes)

    def work(db: Db) -> None:
        if not lifecycle.set_attributes(db, target, stored, merge):
            raise endings.not_found(target)

    await helper.write(call, StepName.SET_ATTRIBUTES, work, single=True, repeatable=True)


cancel, acancel = blocking(_cancel), awaitable(_cancel)
cancel_many, acancel_many = blocking(_cancel_many), awaitable(_cancel_many)
resume, aresume = blocking(_resume), awaitable(_resume)
resume_many, aresume_many = blocking(_resume_many), awaitable(_resume_many)
delete, adelete = blocking(_delete), awaitable(_delete)
delete_many, adelete_many = blocking(_delete_many), awaitable(_delete_many)
set_delay, aset_delay = blocking(_set_delay), awaitable(_set_delay)
set_attributes, aset_attributes = blocking(_set_attributes), awaitable(_set_attributes)
