"""``resume``: puts a workflow back on its queue, to go on from its last checkpoint."""

from contextlib import suppress
from typing import Any

from django.db import IntegrityError

from ... import arguments
from ...arguments import Id, Key
from ...db.planner import FEW, by_index
from ...db.statements import LIVE, STATE, Database, Statement, among
from ...engine.durable_call import DurableCall, awaitable, blocking
from ...engine.wakeups import READY
from ...errors import WrongState
from ...status import Status, StepName
from ..handles import Handle
from ..queues.limits import Queue, optional_queue_name
from . import cancelling
from .targets import (
    MAY_MOVE,
    Ids,
    Target,
    Targets,
    announce,
    check_moves,
    lock,
    perform_for_handles,
    read_children,
)

_STAYS = """
    coalesce(%(queue)s::text, queue_name) IS NOT DISTINCT FROM queue_name
    AND coalesce(%(partition)s::text, queue_partition_key) IS NOT DISTINCT FROM queue_partition_key
"""

REQUEUE = Statement(
    "requeue",
    f"""
    WITH requeued AS (
        UPDATE dbos_workflow_status w SET {READY},
            owner_xid = NULL, recovery_attempts = 0, on_trial = false, completed_at = NULL,
            workflow_deadline_epoch_ms = NULL, error_type = NULL, failed_step = NULL,
            failure = NULL, blocked_by = NULL, outages = NULL,
            -- One that has ended or moves must win a place in its partition again.
            started_at_epoch_ms =
                CASE WHEN {STATE} IN {LIVE} AND {_STAYS} THEN started_at_epoch_ms END,
            queue_name = coalesce(%(queue)s::text, queue_name),
            queue_partition_key = coalesce(%(partition)s::text, queue_partition_key)
        WHERE workflow_uuid = {among("ids")} AND {MAY_MOVE}
    ),
    outcomes AS (DELETE FROM dbos_workflow_output WHERE workflow_uuid = {among("ids")})
    DELETE FROM dbos_waiters WHERE workflow_uuid = {among("ids")}
    """,
)

LEAVE_QUEUE = Statement(
    "leave_queue",
    f"""
    UPDATE dbos_workflow_status SET deduplication_id = NULL, former_deduplication_id = NULL
    WHERE workflow_uuid = {among("ids")} AND queue_name <> %(queue)s::text
    """,
)


RETAKE_KEYS = Statement(
    "retake_keys",
    f"""
    UPDATE dbos_workflow_status SET deduplication_id = former_deduplication_id
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT DISTINCT ON (queue_name, former_deduplication_id) workflow_uuid
        FROM dbos_workflow_status w
        WHERE workflow_uuid = {among("ids")} AND former_deduplication_id IS NOT NULL
            AND NOT EXISTS (
                SELECT FROM dbos_workflow_status
                WHERE queue_name = w.queue_name AND deduplication_id = w.former_deduplication_id
                OFFSET 0
            )
    ))
    """,
)


def _retake_keys(db: Database, ids: list[str]) -> None:
    # A start that commits meanwhile has won its key. The next try sees that, unless the caller's
    # transaction has one snapshot.
    for _ in range(3):
        with suppress(IntegrityError), db.transaction():
            db.run(RETAKE_KEYS, ids=ids)
            return


def requeue(db: Database, targets: list[Target], queue: str | None, partition: str | None) -> None:
    """Puts locked workflows on their queues, or on another, and fences whoever runs them."""
    ids = [target.id for target in targets]
    if queue is not None:
        # A deduplication key belongs to its queue, and may be taken on the new one.
        db.run_deferred(LEAVE_QUEUE, ids=ids, queue=queue)
    db.run_deferred(REQUEUE, ids=ids, queue=queue, partition=partition)
    if keyed := [target.id for target in targets if target.had_key and not target.live]:
        _retake_keys(db, keyed)
    announce(db, targets)


async def _resume_many(
    call: DurableCall, ids: Ids, queue: Queue | str | None = None, partition: Key | None = None
) -> list[Handle[Any]]:
    """``resume``, for all of them or for none."""
    targets = Targets(call, "resume", ids)
    name, key = optional_queue_name(queue), arguments.optional_name(partition, "partition key")

    def work(db: Database) -> list[str]:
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
        deep = len(ids) > FEW or bool(paused and read_children(db, paused))
        with by_index(db, deep):
            if deep and (below := cancelling.cancelled_with(db, paused) - set(ids)):
                locked = lock(db, list(below))
                still = [t for t in locked if t.status == Status.CANCELLED and not t.undo_id]
                requeue(db, still, None, None)
            requeue(db, moving, name, key)
        return ids

    return await perform_for_handles(call, StepName.RESUME, work)


async def _resume(
    call: DurableCall, id: Id, queue: Queue | str | None = None, partition: Key | None = None
) -> Handle[Any]:
    """Runs a workflow on from its last checkpoint, unless it has succeeded or failed.

    The descendants that were cancelled along with it go on too.
    """
    return (await _resume_many(call, [id], queue, partition))[0]


resume, aresume = blocking(_resume), awaitable(_resume)
resume_many, aresume_many = blocking(_resume_many), awaitable(_resume_many)
