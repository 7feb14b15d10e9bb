"""Resumes workflows: puts them back on their queues, to continue from their last checkpoints."""

from typing import Any

from ... import arguments
from ...arguments import Id, Key
from ...db.functions import Function, inline
from ...db.planner import FEW, force_indexes
from ...db.statements import (
    IS_CALL_CHILD,
    LIVE,
    STATUS_NO_INDEX,
    Database,
    Row,
    Statement,
    among,
    each,
)
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...engine.wakeups import READY
from ...errors import WrongState
from ...status import EXCLUSIVE_QUEUE, Reason, Status, StepName
from ..exclusive import IS_BORROWER
from ..handles import Handle
from ..queues.limits import Queue, optional_queue_name
from .cancelling import CANCEL, CANCELLED_WITH, LIVE_CALL_CHILDREN
from .targets import (
    FOR_CHANGE,
    MAY_MOVE,
    TARGET_COLUMNS,
    TARGET_RESULT,
    Ids,
    Target,
    Targets,
    check_new_queue,
    has_children,
    notify_after_commit,
    write_returning_handles,
)


async def _resume(
    call: DurableCall, id: Id, queue: Queue | str | None = None, partition: Key | None = None
) -> Handle[Any]:
    """Continues a workflow from its last checkpoint, unless it has succeeded or failed.

    The descendants that were cancelled along with it continue too.
    """
    return (await _resume_many(call, [id], queue, partition))[0]


async def _resume_many(
    call: DurableCall, ids: Ids, queue: Queue | str | None = None, partition: Key | None = None
) -> list[Handle[Any]]:
    """Resumes several workflows in one transaction. If one is refused, none is resumed."""
    targets = Targets(call, "resume", ids)
    name, key = optional_queue_name(queue), arguments.optional_name(partition, "partition key")

    def one_round_trip(db: Database, ids: list[str]) -> list[str] | None:
        if rows := RESUME.run_if_read_committed(db, ids=ids, partition=key):
            _handle_result(db, rows)
        return ids if rows else None

    def work(db: Database) -> list[str]:
        ids = targets.ids()
        with force_indexes(db, len(ids) > FEW):
            found = targets.lock_all(db, ids)
        rows = RESUME.run(db, ids=ids, queue=name, partition=key)
        _handle_result(db, rows)
        # If the queue is refused, the transaction rolls back.
        check_new_queue(db, [t for t in found if t.status not in _FINISHED], name, key)
        return ids

    if (
        name is None
        and (resumed := await targets.try_in_one_round_trip(one_round_trip)) is not None
    ):
        return [Handle(id) for id in resumed]
    return await write_returning_handles(call, StepName.RESUME, work)


resume, aresume = sync_form(_resume), async_form(_resume)
resume_many, aresume_many = sync_form(_resume_many), async_form(_resume_many)


def _handle_result(db: Database, rows: list[Row]) -> None:
    """Raises the refusal that ``RESUME`` returned, or else arranges the notifications."""
    for refusal, *_ in rows:
        if refusal:
            raise WrongState(refusal)
    notify_after_commit(db, [Target(*columns) for _, *columns in rows])


def requeue(db: Database, targets: list[Target], queue: str | None, partition: str | None) -> None:
    """Puts locked workflows back on their queues, or on another. A run in progress is stopped."""
    REQUEUE.run(db, ids=[target.id for target in targets], queue=queue, partition=partition)
    notify_after_commit(db, targets)


#: Resuming a workflow with one of these statuses does nothing.
_FINISHED = (Status.SUCCESS.value, Status.ERROR.value)

_SAME_PARTITION = """
    coalesce(%(queue)s::text, queue_name) IS NOT DISTINCT FROM queue_name
    AND coalesce(%(partition)s::text, queue_partition_key) IS NOT DISTINCT FROM queue_partition_key
"""

_MARK_ENQUEUED = Statement(
    "mark_enqueued",
    f"""
    WITH requeued AS (
        UPDATE dbos_workflow_status w SET {READY},
            owner_xid = NULL, recovery_attempts = 0, on_trial = false, completed_at = NULL,
            workflow_deadline_epoch_ms = NULL, error_type = NULL, failed_step = NULL,
            failure = NULL, blocked_by = NULL, outages = NULL,
            -- A start time marks a workflow as holding a place in its partition. One that had
            -- ended, or that moves to another partition, must wait for a place again.
            started_at_epoch_ms =
                CASE WHEN ({STATUS_NO_INDEX} IN {LIVE} OR {IS_BORROWER}) AND {_SAME_PARTITION}
                    THEN started_at_epoch_ms END,
            queue_name = coalesce(%(queue)s::text, queue_name),
            queue_partition_key = coalesce(%(partition)s::text, queue_partition_key)
        WHERE workflow_uuid = {among("ids")} AND {MAY_MOVE}
    ),
    outcomes AS (DELETE FROM dbos_workflow_output WHERE workflow_uuid = {among("ids")})
    DELETE FROM dbos_waiters WHERE workflow_uuid = {among("ids")}
    """,
)

# A deduplication key belongs to its queue, and another workflow may hold it on the new queue.
_DROP_KEYS = Statement(
    "drop_keys",
    f"""
    UPDATE dbos_workflow_status SET deduplication_id = NULL, former_deduplication_id = NULL
    WHERE workflow_uuid = {among("ids")} AND queue_name <> %(queue)s::text
    """,
)

# A workflow gives up its deduplication key when it ends. This takes the key back, if it is free.
_RETAKE_KEYS = Statement(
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

# An item waits for its turn again, or retrying many would exceed the map's concurrency. The wake-up
# has a worker advance the map.
_AWAIT_TURN = Statement(
    "await_turn",
    f"""
    WITH items AS (
        UPDATE dbos_workflow_status w SET status = 'DELAYED', reason = '{Reason.AWAITING_TURN}'
        WHERE workflow_uuid = {among("ids")} AND started_at_epoch_ms IS NULL
            AND {IS_CALL_CHILD}
            AND (SELECT concurrency FROM dbos_maps WHERE id = w.call_id) IS NOT NULL
        RETURNING workflow_uuid, call_id
    )
    INSERT INTO dbos_wakeups (workflow_uuid) SELECT min(workflow_uuid) FROM items GROUP BY call_id
    """,
)

#: How long a running item that is withdrawn counts as still at work, unless its worker reports.
_STOP_MS = 30_000

REQUEUE = Function(
    "requeue",
    "void",
    f"""
    DECLARE
        ended_with_keys json;
        has_items bool;
        exclusive_ids json;
        too_early json;
    BEGIN
        IF %(queue)s::text IS NOT NULL THEN
            {inline(_DROP_KEYS)};
        END IF;
        SELECT json_agg(workflow_uuid) FILTER (
                WHERE {STATUS_NO_INDEX} NOT IN {LIVE} AND former_deduplication_id IS NOT NULL
            ),
            json_agg(workflow_uuid) FILTER (WHERE queue_name = '{EXCLUSIVE_QUEUE}'),
            bool_or(call_id IS NOT NULL)
        INTO ended_with_keys, exclusive_ids, has_items
        FROM dbos_workflow_status w WHERE workflow_uuid = {among("ids")};
        {inline(_MARK_ENQUEUED)};
        IF has_items THEN
            {inline(_AWAIT_TURN)};
        END IF;
        IF exclusive_ids IS NOT NULL THEN
            -- The queued steps and items of a workflow that must wait for its lock again must not
            -- run meanwhile. It queues them again when it replays their call.
            SELECT json_agg(workflow_uuid) INTO exclusive_ids FROM dbos_workflow_status
            WHERE workflow_uuid = ANY(ARRAY(SELECT json_array_elements_text(exclusive_ids)))
                AND started_at_epoch_ms IS NULL;
            SELECT json_agg(workflow_uuid) INTO too_early
            FROM ({inline(LIVE_CALL_CHILDREN, ids="exclusive_ids")}) children;
            PERFORM {CANCEL.sql_name}(
                ids => too_early, compensate => false, lease => {_STOP_MS},
                reason => '{Reason.WITHDRAWN}'
            );
        END IF;
        IF ended_with_keys IS NULL THEN
            RETURN;
        END IF;
        -- A start that commits meanwhile wins its key. The next try sees that and takes the other
        -- keys, unless the caller's transaction keeps one snapshot throughout.
        FOR try IN 1..3 LOOP
            BEGIN
                {inline(_RETAKE_KEYS, ids="ended_with_keys")};
                RETURN;
            EXCEPTION WHEN unique_violation THEN
            END;
        END LOOP;
    END
    """,
)

#: Locks and resumes the workflows, and returns them as they were before. If one cannot be resumed,
#: it changes nothing and returns one row with the refusal. If one is missing, it changes nothing
#: and returns no rows. A stock DBOS client's resume calls it too.
RESUME = Function(
    "resume",
    f"TABLE (refusal text, {TARGET_RESULT})",
    f"""
    DECLARE
        resumable json;
        cancelled json;
        descendants json;
        has_children bool;
    BEGIN
        IF (SELECT count(*) FROM ({inline(FOR_CHANGE)}) locked) < json_array_length(%(ids)s::json)
        THEN
            RETURN;
        END IF;
        SELECT json_agg(workflow_uuid), json_agg(workflow_uuid) FILTER (WHERE status = 'CANCELLED'),
            min(
                'The workflow ' || quote_literal(workflow_uuid) || ' cannot be resumed, because '
                || CASE WHEN redacted_at IS NOT NULL THEN 'it has been redacted.' ELSE
                    quote_literal(undo_id) || ' undoes its steps. Fork it from step 1 instead.'
                END
            ),
            {has_children("ids")}
        INTO resumable, cancelled, refusal, has_children
        FROM dbos_workflow_status w
        WHERE workflow_uuid = {among("ids")} AND {STATUS_NO_INDEX} NOT IN {_FINISHED};
        IF refusal IS NOT NULL THEN
            RETURN NEXT;  -- Adds one row to the result, with only `refusal` set.
            RETURN;
        END IF;
        RETURN QUERY SELECT NULL::text, {TARGET_COLUMNS} FROM dbos_workflow_status
        WHERE workflow_uuid = ANY(ARRAY(SELECT json_array_elements_text(resumable)));

        -- A child that stayed cancelled would fail the parent that waits for it.
        IF has_children THEN
            SELECT json_agg(workflow_uuid) INTO descendants FROM (
                {inline(CANCELLED_WITH, ids="cancelled")} EXCEPT SELECT {each("ids")}
            ) below;
        END IF;
        IF descendants IS NOT NULL THEN
            -- They were not locked when they were found, so they are checked again.
            SELECT json_agg(workflow_uuid) INTO descendants
            FROM ({inline(FOR_CHANGE, ids="descendants")} OFFSET 0) w
            WHERE status = 'CANCELLED' AND undo_id IS NULL AND (
                SELECT redacted_at FROM dbos_workflow_status WHERE workflow_uuid = w.workflow_uuid
            ) IS NULL;
            PERFORM {REQUEUE.sql_name}(ids => descendants, queue => NULL, "partition" => NULL);
        END IF;
        PERFORM {REQUEUE.sql_name}(
            ids => resumable, queue => %(queue)s::text, "partition" => %(partition)s::text
        );
    END
    """,
)
