"""Cancelling, resuming, deleting and amending workflows."""

from functools import partial

from ...arguments import Id
from ...db.planner import FEW, by_index
from ...db.statements import LIVE, WATCHED, Database, Statement, among
from ...engine import operations, reporting
from ...engine.durable_call import DurableCall, awaitable, blocking
from ...engine.endings import END
from ...engine.wakeups import BATCH
from ...status import Reason, StepName
from .. import compensation
from .targets import TARGET_COLUMNS, Ids, Target, Targets, announce

CANCEL = Statement(
    "cancel",
    f"""
    WITH cancelled AS (
        UPDATE dbos_workflow_status w
        SET {END}, status = 'CANCELLED', reason = %(reason)s::text, owner_xid = NULL
        WHERE workflow_uuid = {among("ids")}
        RETURNING workflow_uuid, {WATCHED} AS watched
    ),
    forgotten AS (DELETE FROM dbos_waiters WHERE workflow_uuid = {among("ids")})
    INSERT INTO dbos_wakeups (workflow_uuid) SELECT workflow_uuid FROM cancelled WHERE watched
    """,
)


def cancel_locked(
    db: Database, live: list[Target], *, compensate: bool, reason: Reason | None = None
) -> None:
    """Cancels workflows that are live and that this transaction has locked."""
    ids = [target.id for target in live]
    db.run_deferred(CANCEL, ids=ids, reason=reason)
    running = announce(db, live)
    if compensate:
        compensation.enqueue_undo(db, ids, unsettled=running)


# One statement cancels a whole tree, so its rows have the same time of ending.
_CANCELLED_WITH = Statement(
    "cancelled_with",
    f"""
    WITH RECURSIVE tree AS (
        SELECT workflow_uuid, status, completed_at, completed_at AS cancelled_at
        FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
        UNION
        SELECT child.*, tree.cancelled_at FROM tree, LATERAL (
            SELECT workflow_uuid, status, completed_at FROM dbos_workflow_status
            WHERE parent_workflow_id = tree.workflow_uuid AND undo_id IS NULL OFFSET 0
        ) child
    )
    SELECT DISTINCT workflow_uuid FROM tree
    WHERE status = 'CANCELLED' AND completed_at = cancelled_at
    """,
)


def cancelled_with(db: Database, ids: list[str]) -> set[str]:
    """These, and the descendants that one call cancelled with them and that nothing has undone."""
    return {id for (id,) in db.run(_CANCELLED_WITH, ids=ids)} if ids else set()


_OVERDUE = Statement(
    "overdue",
    f"""
    SELECT {TARGET_COLUMNS} FROM dbos_workflow_status
    WHERE status IN {LIVE} AND workflow_deadline_epoch_ms <= (SELECT dbos_now())
    ORDER BY workflow_deadline_epoch_ms LIMIT {BATCH} FOR NO KEY UPDATE SKIP LOCKED
    """,
)


def expire(db: Database) -> list[Target]:
    """Cancels a batch of the workflows whose deadlines have passed."""
    with db.transaction():
        if overdue := [Target(*row) for row in db.run(_OVERDUE)]:
            cancel_locked(db, overdue, compensate=True, reason=Reason.DEADLINE)
    return overdue


def cancel_live(db: Database, locked: list[Target], compensate: bool) -> list[str]:
    if live := [target for target in locked if target.live]:
        cancel_locked(db, live, compensate=compensate)
    db.effects.reports += [partial(reporting.cancelled, target.id, target.name) for target in live]
    return [target.id for target in live]


async def _cancel_many(
    call: DurableCall, ids: Ids, children: bool = False, compensate: bool = True
) -> list[str]:
    """``cancel``, for all of them or for none."""
    targets = Targets(call, "cancel", ids)

    def work(db: Database) -> list[str]:
        roots = {id: id for id in targets.ids()}
        with by_index(db, children or len(roots) > FEW):
            return cancel_live(db, targets.lock_to_cancel(db, roots, children=children), compensate)

    return await operations.write(call, StepName.CANCEL, work)


async def _cancel(
    call: DurableCall, id: Id, children: bool = False, compensate: bool = True
) -> list[str]:
    """Returns the ids that it cancelled. With nothing compensated, ``resume`` undoes it."""
    return await _cancel_many(call, [id], children, compensate)


cancel, acancel = blocking(_cancel), awaitable(_cancel)
cancel_many, acancel_many = blocking(_cancel_many), awaitable(_cancel_many)
