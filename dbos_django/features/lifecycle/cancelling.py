"""Cancels workflows, either on request or because their deadlines have passed."""

from functools import partial

from ...arguments import Id, RemoteReference
from ...conf import config
from ...db.functions import Function, inline
from ...db.planner import FEW, force_indexes
from ...db.statements import (
    CALL_STATE,
    IS_CALL_CHILD,
    LIVE,
    MAY_HAVE_WAITERS,
    STATUS_NO_INDEX,
    Database,
    Statement,
    among,
)
from ...engine import operations, reporting
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...engine.endings import ENDED_COLUMNS
from ...engine.wakeups import BATCH
from ...status import EXCLUSIVE_QUEUE, Reason, Status, StepName
from ..exclusive import ENQUEUE_UNLOCK
from ..remote import calls as remote_calls
from ..remote.addresses import RemoteId
from .targets import (
    FOR_CHANGE,
    TARGET_COLUMNS,
    TARGET_RESULT,
    TARGET_VARIABLES,
    Ids,
    Target,
    Targets,
    has_children,
    notify_after_commit,
)
from .undoing import ENQUEUE_UNDO


async def _cancel(
    call: DurableCall, id: Id, children: bool = False, compensate: bool = True
) -> list[str]:
    """Cancels a workflow, and with ``children`` its descendants. Returns the ids it cancelled.

    ``resume`` reverses a cancel, unless compensations have been started.
    """
    if isinstance(id, RemoteReference):
        return await remote_calls.cancel(call, RemoteId.of(id), children=bool(children))
    return await _cancel_many(call, [id], children, compensate)


async def _cancel_many(
    call: DurableCall, ids: Ids, children: bool = False, compensate: bool = True
) -> list[str]:
    """Cancels several workflows in one transaction."""
    targets = Targets(call, "cancel", ids)

    def one_round_trip(db: Database, ids: list[str]) -> list[str] | None:
        rows = CANCEL.run_if_read_committed(
            db, ids=ids, compensate=bool(compensate), lease=config().lease_ms
        )
        found = [Target(*row) for row in rows]
        if live := [target for target in found if target.live]:
            notify_after_commit(db, live)
        return _report(db, live + _give_up_on_items(db, found)) if rows else None

    def work(db: Database) -> list[str]:
        roots = {id: id for id in targets.ids()}
        with force_indexes(db, children or len(roots) > FEW):
            locked = targets.lock_to_cancel(db, roots, children=children)
            given_up = _give_up_on_items(db, [target for target in locked if target.id in roots])
            return cancel_unless_ended(db, locked, compensate) + _report(db, given_up)

    if (
        not children
        and (cancelled := await targets.try_in_one_round_trip(one_round_trip)) is not None
    ):
        return cancelled
    return await operations.write(call, StepName.CANCEL, work)


cancel, acancel = sync_form(_cancel), async_form(_cancel)
cancel_many, acancel_many = sync_form(_cancel_many), async_form(_cancel_many)


def cancel_unless_ended(db: Database, locked: list[Target], compensate: bool) -> list[str]:
    """Cancels those of the locked workflows that have not ended, and returns their ids."""
    if live := [target for target in locked if target.live]:
        write_cancellations(db, live, compensate=compensate)
    return _report(db, live)


_GIVE_UP = Statement(
    "give_up_on_items",
    f"""
    WITH cancelled AS (
        UPDATE dbos_workflow_status w
        SET status = 'CANCELLED', reason = NULL, updated_at = (SELECT dbos_now())
        WHERE workflow_uuid = {among("ids")}
            AND {CALL_STATE} IN ('ERROR', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED', '{Reason.DEADLINE}')
            AND (SELECT on_error = 'hold' AND NOT is_over FROM dbos_maps WHERE id = w.call_id)
        RETURNING workflow_uuid
    )
    INSERT INTO dbos_wakeups (workflow_uuid) SELECT * FROM cancelled RETURNING workflow_uuid
    """,
)


def _give_up_on_items(db: Database, targets: list[Target]) -> list[Target]:
    """Cancels those of the targets that have failed, and that a map is holding for an operator."""
    ended = {t.id: t for t in targets if not t.live and t.status != Status.SUCCESS}
    rows = db.run(_GIVE_UP, ids=list(ended)) if ended else []
    db.effects.new_work |= bool(rows)
    return [ended[id] for (id,) in rows]


def _report(db: Database, cancelled: list[Target]) -> list[str]:
    """Arranges a log line and a signal for each workflow after the commit. Returns their ids."""
    db.effects.reports += [partial(reporting.cancelled, each.id, each.name) for each in cancelled]
    return [target.id for target in cancelled]


def write_cancellations(
    db: Database, live: list[Target], *, compensate: bool, reason: Reason | None = None
) -> None:
    """Cancels workflows that are locked and known to be live. It does not log or send signals."""
    ids = [target.id for target in live]
    CANCEL.run(db, ids=ids, compensate=bool(compensate), lease=config().lease_ms, reason=reason)
    notify_after_commit(db, live)


# Clearing the owner makes the ownership check fail for any run that is still in progress.
# It also says what is left to do. That is usually nothing, and a statement that the function skips
# is neither run nor, on a new connection, planned.
_MARK_CANCELLED = Statement(
    "mark_cancelled",
    f"""
    WITH cancelled AS (
        UPDATE dbos_workflow_status w
        SET {ENDED_COLUMNS}, status = 'CANCELLED', reason = %(reason)s::text, owner_xid = NULL
        WHERE workflow_uuid = {among("ids")}
        RETURNING workflow_uuid, {MAY_HAVE_WAITERS} AS watched
    ),
    waits AS (DELETE FROM dbos_waiters WHERE workflow_uuid = {among("ids")})
    SELECT ARRAY(SELECT workflow_uuid FROM cancelled WHERE watched), {has_children("ids")},
        EXISTS (
            SELECT FROM dbos_operation_outputs
            WHERE workflow_uuid = {among("ids")} AND function_name = '{StepName.COMPENSATE}'
        )
    """,
)

# These are the workflows' queued steps and the items of their maps. See ``call_children``.
LIVE_CALL_CHILDREN = Statement(
    "lock_call_children",
    f"""
    SELECT workflow_uuid, status FROM dbos_workflow_status w
    WHERE parent_workflow_id = {among("ids")} AND {IS_CALL_CHILD}
        AND {STATUS_NO_INDEX} IN {LIVE}
    FOR NO KEY UPDATE
    """,
)

#: Locks the workflows, cancels those that are live and starts their compensations. It withdraws the
#: children that work for their calls. It returns each of the workflows that exists, as it was
#: before. A stock DBOS client's cancel calls it too.
CANCEL = Function(
    "cancel",
    f"TABLE ({TARGET_RESULT})",
    f"""
    DECLARE
        live_ids text[];
        running_ids text[] := ARRAY[]::text[];
        level_ids text[];
        level_reason text := %(reason)s::text;
        watched_ids text[];
        has_children bool;
        has_compensations bool;
        may_undo bool := false;
        may_hold_lock bool := false;
    BEGIN
        FOR {TARGET_VARIABLES} IN {inline(FOR_CHANGE)} LOOP
            RETURN NEXT;  -- Adds the target_ variables to the result as a row, and carries on.
            IF target_status IN {LIVE} THEN
                live_ids := live_ids || target_id;
                may_hold_lock := may_hold_lock OR target_queue = '{EXCLUSIVE_QUEUE}';
            END IF;
            IF target_status = 'PENDING' THEN
                running_ids := running_ids || target_id;
            END IF;
        END LOOP;
        IF live_ids IS NULL THEN
            RETURN;
        END IF;
        level_ids := live_ids;
        LOOP
            {inline(_MARK_CANCELLED, ids="to_json(level_ids)", reason="level_reason")}
            INTO watched_ids, has_children, has_compensations;
            IF cardinality(watched_ids) > 0 THEN
                INSERT INTO dbos_wakeups (workflow_uuid) SELECT unnest(watched_ids);
            END IF;
            may_undo := may_undo OR has_compensations;
            EXIT WHEN NOT has_children;
            SELECT array_agg(workflow_uuid),
                running_ids || array_agg(workflow_uuid) FILTER (WHERE status = 'PENDING')
            INTO level_ids, running_ids
            FROM ({inline(LIVE_CALL_CHILDREN, ids="to_json(level_ids)")}) children;
            EXIT WHEN level_ids IS NULL;
            level_reason := '{Reason.WITHDRAWN}';
            live_ids := live_ids || level_ids;
            may_hold_lock := true;
        END LOOP;
        IF cardinality(running_ids) > 0 THEN
            -- This holds back the parents' compensations: see abandoned.holds_back.
            UPDATE dbos_workflow_status SET delay_until_epoch_ms = dbos_now() + %(lease)s::bigint
            WHERE workflow_uuid = ANY(running_ids) AND {IS_CALL_CHILD};
        END IF;
        IF %(compensate)s::bool AND may_undo THEN
            {inline(ENQUEUE_UNDO, ids="to_json(live_ids)", running="to_json(running_ids)")};
        END IF;
        IF may_hold_lock THEN
            {inline(ENQUEUE_UNLOCK, ids="to_json(live_ids)", running="to_json(running_ids)")};
        END IF;
    END
    """,
)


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
            write_cancellations(db, overdue, compensate=True, reason=Reason.DEADLINE)
    return overdue


# One statement cancels a whole tree, so the rows that it cancelled have the same completed_at.
CANCELLED_WITH = Statement(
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
    """Returns these cancelled workflows, and the descendants that the same call cancelled.

    A descendant whose compensations have been started is left out, with everything below it.
    """
    return {id for (id,) in db.run(CANCELLED_WITH, ids=ids)} if ids else set()
