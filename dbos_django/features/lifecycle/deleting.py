"""``delete``: removes a workflow with all that is recorded for it."""

from ...arguments import Id
from ...db.planner import FEW, by_index
from ...db.statements import LIVE, Database, Statement, among
from ...engine import operations
from ...engine.durable_call import DurableCall, awaitable, blocking
from ...status import Reason, StepName
from .targets import Ids, Target, Targets, announce

# Messages, events and streams follow by their foreign keys.
DELETE = Statement(
    "delete",
    f"""
    WITH gone AS (
        DELETE FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
        RETURNING workflow_uuid, status, awaited, parent_workflow_id
    ),
    inputs AS (DELETE FROM dbos_workflow_input WHERE workflow_uuid = {among("ids")}),
    outputs AS (DELETE FROM dbos_workflow_output WHERE workflow_uuid = {among("ids")}),
    steps AS (DELETE FROM dbos_operation_outputs WHERE workflow_uuid = {among("ids")}),
    attempts AS (DELETE FROM dbos_step_attempts WHERE workflow_uuid = {among("ids")}),
    waits AS (DELETE FROM dbos_waiters WHERE workflow_uuid = {among("ids")}),
    wakeups AS (
        DELETE FROM dbos_wakeups WHERE id = ANY(ARRAY(
            SELECT id FROM dbos_wakeups
            WHERE workflow_uuid IN (SELECT workflow_uuid FROM gone) IS TRUE
            FOR UPDATE SKIP LOCKED
        ))
    )
    SELECT workflow_uuid, status IN {LIVE}, awaited, parent_workflow_id FROM gone
    """,
)

# A wake-up is written only where one may be needed, so that an erasure leaves no id behind. A
# workflow that is parking right now is not yet in the waiters table; its flag or its child is.
TELL_WAITERS = Statement(
    "tell_waiters",
    """
    INSERT INTO dbos_wakeups (workflow_uuid)
    SELECT id
    FROM json_to_recordset(%(gone)s::json) AS r(id text, live bool, awaited bool, parent text)
    WHERE (live AND awaited)
        OR (live AND (SELECT true FROM dbos_workflow_status WHERE workflow_uuid = parent))
        OR EXISTS (SELECT FROM dbos_waiters WHERE target_uuid = r.id OFFSET 0)
    """,
)


# Otherwise the next workflow to take the id would adopt them. An undo that is held back is found
# by its parent when it is released, so it keeps the link.
ORPHAN = Statement(
    "orphan",
    f"""
    UPDATE dbos_workflow_status SET parent_workflow_id = NULL
    WHERE parent_workflow_id = {among("ids")} AND reason IS DISTINCT FROM '{Reason.SETTLING}'
    """,
)


def delete_locked(db: Database, targets: list[Target], *, whole_trees: bool = False) -> None:
    """Deletes locked workflows, with all that is recorded for them. Children left become roots."""
    ids = [target.id for target in targets]
    gone = db.run(DELETE, ids=ids)
    if not whole_trees:
        db.run_deferred(ORPHAN, ids=ids)
    fields = ("id", "live", "awaited", "parent")
    db.run_deferred(TELL_WAITERS, gone=[dict(zip(fields, row, strict=True)) for row in gone])
    announce(db, targets)


async def _delete_many(call: DurableCall, ids: Ids, children: bool = False) -> int:
    """``delete``, for all of them or for none."""
    targets = Targets(call, "delete", ids)

    def work(db: Database) -> int:
        ids = targets.ids()
        with by_index(db, children or len(ids) > FEW):
            if found := targets.lock_to_delete(db, ids, children=children):
                delete_locked(db, found)
        return len(found)

    return await operations.write(call, StepName.DELETE, work)


async def _delete(call: DurableCall, id: Id, children: bool = False) -> int:
    """Deletes a workflow with all that is recorded for it, and compensates nothing."""
    return await _delete_many(call, [id], children)


delete, adelete = blocking(_delete), awaitable(_delete)
delete_many, adelete_many = blocking(_delete_many), awaitable(_delete_many)
