"""Deletes workflows, with everything that is recorded for them."""

from ...arguments import Id
from ...conf import config
from ...db.functions import Function, inline
from ...db.planner import FEW, force_indexes
from ...db.statements import LIVE, Database, Statement, among
from ...engine import operations
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...status import EXCLUSIVE_QUEUE, UNLOCK_WORKFLOW, Reason, StepName
from ..exclusive import ENQUEUE_UNLOCK_FOR_DELETED
from .cancelling import CANCEL, LIVE_CALL_CHILDREN
from .targets import (
    EXCLUSIVE,
    TARGET_RESULT,
    TARGET_VARIABLES,
    Ids,
    Target,
    Targets,
    has_children,
    notify_after_commit,
)


async def _delete(call: DurableCall, id: Id, children: bool = False) -> int:
    """Deletes a workflow, and with ``children`` its descendants. Returns how many it deleted.

    No compensations run.
    """
    return await _delete_many(call, [id], children)


async def _delete_many(call: DurableCall, ids: Ids, children: bool = False) -> int:
    """Deletes several workflows in one transaction."""
    targets = Targets(call, "delete", ids)

    def one_round_trip(db: Database, ids: list[str]) -> int | None:
        lease = config().lease_ms
        if rows := DELETE.run_if_read_committed(db, ids=ids, detach_children=True, lease=lease):
            notify_after_commit(db, [Target(*row) for row in rows])
        return len(rows) or None

    def work(db: Database) -> int:
        ids = targets.ids()
        with force_indexes(db, children or len(ids) > FEW):
            if found := targets.lock_to_delete(db, ids, children=children):
                delete_locked(db, found)
        return len(found)

    if not children and (count := await targets.try_in_one_round_trip(one_round_trip)) is not None:
        return count
    return await operations.write(call, StepName.DELETE, work)


delete, adelete = sync_form(_delete), async_form(_delete)
delete_many, adelete_many = sync_form(_delete_many), async_form(_delete_many)


def delete_locked(db: Database, targets: list[Target], *, whole_trees: bool = False) -> None:
    """Deletes workflows that this transaction has locked.

    ``whole_trees`` promises that they leave no children behind, which saves looking for any.
    """
    ids = [target.id for target in targets]
    DELETE.run(db, ids=ids, detach_children=not whole_trees, lease=config().lease_ms)
    notify_after_commit(db, targets)


# Messages, events and streams are deleted by their foreign keys' cascades. It returns those
# that somebody may be waiting for, and whether there are children.
_DELETE_ROWS = Statement(
    "delete_rows",
    f"""
    WITH gone AS (
        DELETE FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
        RETURNING workflow_uuid, status, awaited, parent_workflow_id
    ),
    inputs AS (DELETE FROM dbos_workflow_input WHERE workflow_uuid = {among("ids")}),
    outputs AS (DELETE FROM dbos_workflow_output WHERE workflow_uuid = {among("ids")}),
    steps AS (DELETE FROM dbos_operation_outputs WHERE workflow_uuid = {among("ids")}),
    attempts AS (DELETE FROM dbos_step_attempts WHERE workflow_uuid = {among("ids")}),
    maps AS (DELETE FROM dbos_maps WHERE workflow_uuid = {among("ids")}),
    waits AS (DELETE FROM dbos_waiters WHERE workflow_uuid = {among("ids")}),
    wakeups AS (
        DELETE FROM dbos_wakeups WHERE id = ANY(ARRAY(
            SELECT id FROM dbos_wakeups
            -- IS TRUE makes the IN one hashed lookup, not a join that could be a nested loop.
            WHERE workflow_uuid IN (SELECT workflow_uuid FROM gone) IS TRUE
                AND cancelled_name IS NULL
            FOR UPDATE SKIP LOCKED
        ))
    )
    SELECT json_agg(json_build_object(
            'id', workflow_uuid, 'live', status IN {LIVE}, 'awaited', awaited,
            'parent', parent_workflow_id
        )) FILTER (
            WHERE status IN {LIVE}
                OR EXISTS (SELECT FROM dbos_waiters WHERE target_uuid = gone.workflow_uuid OFFSET 0)
        ),
        {has_children("ids")}
    FROM gone
    """,
)

# Wakes the workflows that wait for the deleted ones. A wake-up row holds the deleted id, so it is
# written only where it may be needed: erasing a subject's workflows should leave no id behind.
# A waiter that is suspending right now is not yet in dbos_waiters. But it has already set the
# target's ``awaited`` flag, or else it is the target's parent.
_WAKE_WAITERS = Statement(
    "wake_waiters",
    """
    INSERT INTO dbos_wakeups (workflow_uuid)
    SELECT id
    FROM json_to_recordset(%(gone)s::json) AS r(id text, live bool, awaited bool, parent text)
    WHERE (live AND awaited)
        OR (live AND (SELECT true FROM dbos_workflow_status WHERE workflow_uuid = parent))
        OR EXISTS (SELECT FROM dbos_waiters WHERE target_uuid = r.id OFFSET 0)
    """,
)


# The children of a deleted workflow lose their parent, or the next workflow to use the same id
# would become their parent. An undo workflow that waits for a cancelled step keeps its parent,
# because ``compensation.delay_undo`` finds it by that id, and so does an unlock workflow.
DETACH_CHILDREN = Statement(
    "detach_children",
    f"""
    UPDATE dbos_workflow_status SET parent_workflow_id = NULL
    WHERE parent_workflow_id = {among("ids")} AND reason IS DISTINCT FROM '{Reason.AWAITING_STEP}'
        AND name <> '{UNLOCK_WORKFLOW}'
    """,
)


#: Locks and deletes the workflows, and returns those that existed. A stock DBOS client's delete
#: calls it too.
DELETE = Function(
    "delete",
    f"TABLE ({TARGET_RESULT})",
    f"""
    DECLARE
        locked_ids text[];
        deleted json;
        has_children bool;
        unwanted json;
        may_hold_lock bool := false;
    BEGIN
        FOR {TARGET_VARIABLES} IN {inline(EXCLUSIVE)} LOOP
            RETURN NEXT;  -- Adds the target_ variables to the result as a row, and carries on.
            locked_ids := locked_ids || target_id;
            may_hold_lock := may_hold_lock
                OR target_queue = '{EXCLUSIVE_QUEUE}' AND target_status IN {LIVE};
        END LOOP;
        IF may_hold_lock THEN
            {inline(ENQUEUE_UNLOCK_FOR_DELETED, ids="to_json(locked_ids)")};
        END IF;
        {inline(_DELETE_ROWS, ids="to_json(locked_ids)")} INTO deleted, has_children;
        IF has_children AND %(detach_children)s::bool THEN
            -- Nothing would queue the next items of its maps, or want its queued steps.
            SELECT json_agg(workflow_uuid) INTO unwanted
            FROM ({inline(LIVE_CALL_CHILDREN, ids="to_json(locked_ids)")}) children;
            IF unwanted IS NOT NULL THEN
                PERFORM {CANCEL.sql_name}(
                    ids => unwanted, compensate => true, lease => %(lease)s::bigint, reason => NULL
                );
            END IF;
            {inline(DETACH_CHILDREN, ids="to_json(locked_ids)")};
        END IF;
        IF deleted IS NOT NULL THEN
            {inline(_WAKE_WAITERS, gone="deleted")};
        END IF;
    END
    """,
)
