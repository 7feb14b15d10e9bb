"""Cancelling, resuming, deleting and amending workflows from outside their executions.

``interop`` builds an SQL function from each statement here that has a public name, and ``migrate``
keeps those up to date. Its triggers call them by the statements' names and parameters.
"""

from contextlib import suppress
from typing import NamedTuple

from django.db import IntegrityError

from ..status import LIVE as LIVE_WORDS
from ..status import Reason, Status
from . import undo
from .db import LIVE, STATE, WATCHED, Db, Statement, among
from .endings import END
from .waking import BATCH, READY


class Target(NamedTuple):
    id: str
    name: str
    status: str
    queue: str | None
    partition: str | None
    undo_id: str | None
    #: It held a deduplication key when it last ended.
    had_key: bool = False

    @property
    def live(self) -> bool:
        return self.status in LIVE_WORDS


_TARGET = """
    workflow_uuid, name, status, queue_name, queue_partition_key, undo_id,
    former_deduplication_id IS NOT NULL
"""

#: The mode for deleting without waiting: rows that anybody holds are left out.
IF_FREE = "update skip locked"

# Always in id order, so that two bulk calls do not deadlock.
_LOCKS = {
    mode: Statement(
        f"lock_for_{mode.replace(' ', '_')}",
        f"""
        SELECT {_TARGET} FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
        ORDER BY workflow_uuid FOR {mode}
        """,
    )
    for mode in ("no key update", "update", IF_FREE)
}


def lock(db: Db, ids: list[str], mode: str = "no key update") -> list[Target]:
    return [Target(*row) for row in db.run(_LOCKS[mode], ids=ids)]


class Child(NamedTuple):
    id: str
    name: str
    parent: str


_CHILDREN = Statement(
    "children",
    f"""
    SELECT workflow_uuid, name, parent_workflow_id FROM dbos_workflow_status
    WHERE parent_workflow_id = {among("ids")}
    """,
)


def children(db: Db, ids: list[str]) -> list[Child]:
    return [Child(*row) for row in db.run(_CHILDREN, ids=ids)]


_ISOLATION = Statement("isolation", "SELECT current_setting('transaction_isolation')")


def sees_new_rows(db: Db) -> bool:
    """Whether each statement of this transaction gets a snapshot of its own."""
    return db.run(_ISOLATION)[0][0] in ("read committed", "read uncommitted")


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


def cancel(db: Db, live: list[Target], *, compensate: bool, reason: Reason | None = None) -> None:
    """Cancels workflows that are live and that this transaction has locked."""
    ids = [target.id for target in live]
    db.post(CANCEL, ids=ids, reason=reason)
    running = _announce(db, live)
    if compensate:
        undo.enqueue(db, ids, unsettled=running)


def _announce(db: Db, targets: list[Target]) -> list[str]:
    """Returns the targets that were running."""
    running = [target.id for target in targets if target.status == Status.PENDING]
    db.news.changed += [target.id for target in targets if target.live]
    db.news.work = True
    db.news.aborted |= bool(running)
    return running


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


def cancelled_with(db: Db, ids: list[str]) -> set[str]:
    """These, and the descendants that one call cancelled with them and that nothing has undone."""
    return {id for (id,) in db.run(_CANCELLED_WITH, ids=ids)} if ids else set()


_OVERDUE = Statement(
    "overdue",
    f"""
    SELECT {_TARGET} FROM dbos_workflow_status
    WHERE status IN {LIVE} AND workflow_deadline_epoch_ms <= (SELECT dbos_now())
    ORDER BY workflow_deadline_epoch_ms LIMIT {BATCH} FOR NO KEY UPDATE SKIP LOCKED
    """,
)


def expire(db: Db) -> list[Target]:
    """Cancels a batch of the workflows whose deadlines have passed."""
    with db.transaction():
        if overdue := [Target(*row) for row in db.run(_OVERDUE)]:
            cancel(db, overdue, compensate=True, reason=Reason.DEADLINE)
    return overdue


# A bulk call can hit an undo that waits for a running step, and must not let it overtake that step.
_MAY_MOVE = f"reason IS DISTINCT FROM '{Reason.SETTLING}'"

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
        WHERE workflow_uuid = {among("ids")} AND {_MAY_MOVE}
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


def _retake_keys(db: Db, ids: list[str]) -> None:
    # A start that commits meanwhile has won its key. The next try sees that, unless the caller's
    # transaction has one snapshot.
    for _ in range(3):
        with suppress(IntegrityError), db.transaction():
            db.run(RETAKE_KEYS, ids=ids)
            return


def requeue(db: Db, targets: list[Target], queue: str | None, partition: str | None) -> None:
    """Puts locked workflows on their queues, or on another, and fences whoever runs them."""
    ids = [target.id for target in targets]
    if queue is not None:
        # A deduplication key belongs to its queue, and may be taken on the new one.
        db.post(LEAVE_QUEUE, ids=ids, queue=queue)
    db.post(REQUEUE, ids=ids, queue=queue, partition=partition)
    if keyed := [target.id for target in targets if target.had_key and not target.live]:
        _retake_keys(db, keyed)
    _announce(db, targets)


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


def delete(db: Db, targets: list[Target], *, whole_trees: bool = False) -> None:
    """Deletes locked workflows, with all that is recorded for them. Children left become roots."""
    ids = [target.id for target in targets]
    gone = db.run(DELETE, ids=ids)
    if not whole_trees:
        db.post(ORPHAN, ids=ids)
    fields = ("id", "live", "awaited", "parent")
    db.post(TELL_WAITERS, gone=[dict(zip(fields, row, strict=True)) for row in gone])
    _announce(db, targets)


_SET_DELAY = Statement(
    "set_delay",
    f"""
    UPDATE dbos_workflow_status w SET updated_at = dbos_now(),
        delay_until_epoch_ms = coalesce(%(until)s::bigint, dbos_now() + %(delay)s::bigint)
    WHERE workflow_uuid = %(id)s::text AND {STATE} = 'DELAYED' AND {_MAY_MOVE} RETURNING true
    """,
)


def set_delay(db: Db, id: str, delay_ms: int | None, until: int | None) -> bool:
    db.news.work = True
    return bool(db.run(_SET_DELAY, id=id, delay=delay_ms, until=until))


_SET_ATTRIBUTES = Statement(
    "set_attributes",
    """
    UPDATE dbos_workflow_status SET updated_at = dbos_now(), attributes = CASE
        WHEN %(merge)s::bool THEN coalesce(attributes, '{}') || %(attributes)s::jsonb
        ELSE %(attributes)s::jsonb
    END
    WHERE workflow_uuid = %(id)s::text RETURNING true
    """,
)


def set_attributes(db: Db, id: str, attributes: str | None, merge: bool) -> bool:
    return bool(db.run(_SET_ATTRIBUTES, id=id, attributes=attributes, merge=merge))
