"""``exclusive`` workflows, which run one at a time for each model instance.

The lock is a place in a partition. All such workflows are on one queue, which has
``partition_concurrency=1``, and an instance's key is their partition. So a workflow holds the lock
from its first claim until it ends, and its undo workflow takes the lock over, as on any such queue.
Four things are added to that:

- ``queues/claims.py`` lets only the first workflow of a partition begin, which keeps them in order.
- A workflow that is claimed from another queue, as after a start by name, is moved to this one
  before its body runs (``engine/runner.py``).
- A workflow that calls another on the same instance lends it the lock, or each would wait for the
  other. Neither the lender nor its compensations go on until the lock has come back.
- A step can outlast its workflow, after a cancel, a delete or its own timeout. An *unlock workflow*
  holds the lock until that step has returned.

``deadlocks.py`` deals with workflows of different instances that wait for each other.
"""

from collections.abc import Sequence
from typing import Any

from .. import causes
from ..db.statements import IS_CALL_CHILD, LIVE, STATUS_NO_INDEX, Database, Statement, among
from ..engine import abandoned, definitions
from ..engine.definitions import WorkflowDefinition
from ..engine.lock_keys import lock_key
from ..engine.outcomes import Outcomes
from ..engine.run import WorkflowRun
from ..engine.run_results import WaitCondition
from ..engine.run_transactions import lock_own_row
from ..errors import InvalidArgument
from ..status import EXCLUSIVE_QUEUE, UNDO_WORKFLOW, UNLOCK_WORKFLOW, Reason
from .results import Results, read_results

#: The key of a wait for a borrower that is not the called child.
LOAN = "loan"


def declare(definition: WorkflowDefinition) -> None:
    """Checks an exclusive workflow's definition. The queue exists only once there is one."""
    if definition.first_parameter is None:
        raise InvalidArgument(
            f"{definition.name} has nothing to lock. An exclusive workflow is a model's method, or "
            "takes a model instance as its first argument."
        )
    refuse_queue(definition.name, definition.queue, None)
    definitions.queues[EXCLUSIVE_QUEUE] = {"partition_concurrency": 1}


def refuse_queue(name: str, queue: str | None, partition: str | None) -> None:
    if queue not in (None, EXCLUSIVE_QUEUE) or partition is not None:
        raise InvalidArgument(
            f"{name} is exclusive, so it waits in its instance's line and takes no queue or "
            "partition. Give the queue to a step or a child workflow that it calls."
        )


def needs_callers_lock(
    run: WorkflowRun,
    definition: WorkflowDefinition | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> bool:
    """Returns whether a body's call of a workflow needs the lock that the body holds."""
    if run.claim.queue != EXCLUSIVE_QUEUE or definition is None or not definition.exclusive:
        return False
    return lock_key(definition, args, kwargs) == run.claim.partition


# A start time marks a workflow as holding a place in its partition, so a claim takes it at once.
_LEND = Statement(
    "lend_lock",
    f"""
    UPDATE dbos_workflow_status w SET started_at_epoch_ms = dbos_now()
    WHERE workflow_uuid = %(child)s::text AND started_at_epoch_ms IS NULL
        AND {STATUS_NO_INDEX} IN {LIVE} AND queue_partition_key = %(key)s::text
    """,
)


def holds_lock(key: str) -> str:
    """Returns an SQL condition for the workflows that hold a lock, of which loans make several."""
    return f"""
        queue_name = '{EXCLUSIVE_QUEUE}' AND queue_partition_key = {key}
        AND started_at_epoch_ms IS NOT NULL AND status IN {LIVE}
    """


# A descendant is never the older of the two, which ends the walk up a long line of ancestors.
_BORROWERS = Statement(
    "borrowers",
    f"""
    WITH RECURSIVE line(holder, parent) AS (
        SELECT workflow_uuid, parent_workflow_id FROM dbos_workflow_status
        WHERE {holds_lock("%(key)s::text")} AND workflow_uuid <> %(id)s::text
        UNION
        SELECT holder, up.* FROM line, LATERAL (
            SELECT parent_workflow_id FROM dbos_workflow_status
            WHERE workflow_uuid = line.parent AND created_at + 0 >= (
                SELECT created_at FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text
            )
            LIMIT 1
        ) up
        WHERE line.parent <> %(id)s::text
    )
    SELECT holder FROM line WHERE parent = %(id)s::text
    """,
)


def borrowers(db: Database, id: str, key: str | None) -> list[str]:
    """Returns the descendants of a workflow that hold its lock, undo and unlock workflows too."""
    return [holder for (holder,) in db.run(_BORROWERS, id=id, key=key)]


class Loan(Results):
    """A loan is a body's wait for a child that runs under the body's lock.

    The lock is lent to one child at a time, and the wait includes that child's compensations.
    Lending has no checkpoint, so that a replay lends the lock again to a child that was retried.
    """

    _others: Sequence[str] = ()

    def probe(self, db: Database) -> Outcomes:
        run, key = self._call.body, self._call.body.claim.partition
        # A child ends in the transaction that starts its undo workflow, so it must be read first.
        (child,) = read_results(db, self.ids)
        if not child.live:
            self._others = borrowers(db, child.id, key)
            return {} if self._others else {0: child.outcome()}
        # The lender's row is locked, so that concurrent calls of an async body take turns here.
        lock_own_row(db, run)
        holders = borrowers(db, run.id, key)
        self._others = () if child.id in holders else holders
        if not holders:
            db.run(_LEND, child=child.id, key=key)
            db.effects.new_work = True
        return {}

    def condition(self) -> WaitCondition:
        if not self._others:
            return super().condition()
        # These join no batch, because the body must wake at once to lend the lock again.
        return WaitCondition(
            cause=causes.Results(self._others[0], len(self._others)),
            waits=[{"kind": "result", "target": id, "key": LOAN} for id in self._others],
        )


#: A condition on the workflow ``w``: its parent has lent it the lock, and is still waiting for it.
IS_BORROWER = f"""(
    w.queue_name = '{EXCLUSIVE_QUEUE}' AND (
        SELECT queue_partition_key = w.queue_partition_key AND EXISTS (
            SELECT FROM dbos_waiters WHERE workflow_uuid = w.parent_workflow_id
                AND kind = 'result' AND target_uuid = w.workflow_uuid
        )
        FROM dbos_workflow_status WHERE workflow_uuid = w.parent_workflow_id
    )
)"""

# Unlock workflows


def _enqueue_unlock(name: str, sources: str) -> Statement:
    """Builds a statement that starts an unlock workflow for each row of a query.

    If a row's ``parent`` is ``running``, it is delayed in the same way as an undo workflow.
    """
    return Statement(
        name,
        f"""
        INSERT INTO dbos_workflow_status (
            workflow_uuid, name, serialization, parent_workflow_id, queue_name, queue_partition_key,
            started_at_epoch_ms, application_name, subjects, executor_id,
            status, reason, delay_until_epoch_ms
        )
        SELECT prefix || 'unlock-' || gen_random_uuid(), '{UNLOCK_WORKFLOW}', 'portable_json',
            parent, '{EXCLUSIVE_QUEUE}', queue_partition_key,
            started_at_epoch_ms, application_name, subjects, executor_id,
            CASE WHEN running THEN 'DELAYED' ELSE 'ENQUEUED' END,
            CASE WHEN running THEN '{Reason.AWAITING_STEP}' END,
            CASE WHEN running THEN dbos_now() + %(lease)s::bigint END
        FROM ({sources}) sources
        """,
    )


_HAD_LOCK = f"""(
    SELECT * FROM (
        SELECT * FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")} OFFSET 0
    ) given
    WHERE queue_name = '{EXCLUSIVE_QUEUE}' AND started_at_epoch_ms IS NOT NULL
)"""

#: Passes on the locks of those of ``ids``, which have just ended, whose steps may still act. Those
#: in ``running`` were cancelled while a worker ran them. An undo workflow waits in the same way.
ENQUEUE_UNLOCK = _enqueue_unlock(
    "enqueue_unlock",
    f"""
    SELECT *, left(workflow_uuid, 200) || '-' AS prefix, workflow_uuid AS parent
    FROM {_HAD_LOCK} source, LATERAL (SELECT workflow_uuid = {among("running")}) cancelled(running)
    WHERE undo_id IS NULL AND name <> '{UNLOCK_WORKFLOW}'
        AND (running OR {abandoned.may_still_act("source.workflow_uuid")})
    """,
)

#: Does the same for workflows that are about to be deleted. Their queued steps and items will no
#: longer be known as theirs, so each that is running gets an unlock workflow of its own. A delete
#: may be an erasure, so these get no subjects, and their ids say nothing.
ENQUEUE_UNLOCK_FOR_DELETED = _enqueue_unlock(
    "enqueue_unlock_for_deleted",
    f"""
    SELECT '' AS prefix, actor.*, queue_partition_key, started_at_epoch_ms, application_name,
        (NULL::dbos_workflow_status).subjects
    FROM {_HAD_LOCK} source, LATERAL (
        WITH RECURSIVE tree(parent, running, executor_id) AS (
            SELECT source.workflow_uuid, source.status = 'PENDING', source.executor_id
            UNION
            SELECT child.* FROM tree, LATERAL (
                SELECT workflow_uuid, {STATUS_NO_INDEX} = 'PENDING', executor_id
                FROM dbos_workflow_status w
                WHERE parent_workflow_id = tree.parent AND {IS_CALL_CHILD}
                    AND {STATUS_NO_INDEX} IN {LIVE}
                OFFSET 0
            ) child
        )
        SELECT * FROM tree WHERE source.name <> '{UNLOCK_WORKFLOW}'
            AND (running OR {abandoned.has_attempts("tree.parent")})
        UNION ALL
        -- An undo or unlock workflow that is deleted with its parent may be waiting for a step.
        SELECT source.parent_workflow_id, waits, source.executor_id
        FROM (SELECT coalesce(source.reason = '{Reason.AWAITING_STEP}', false)) held(waits)
        WHERE source.name IN ('{UNDO_WORKFLOW}', '{UNLOCK_WORKFLOW}')
            AND source.parent_workflow_id = {among("ids")}
            AND (waits OR {abandoned.has_attempts("source.parent_workflow_id")})
    ) actor
    WHERE source.status IN {LIVE}
    """,
)

#: Makes the unlock workflows ``ids``, which have ended, forget a parent that has been deleted.
FORGET_DELETED = Statement(
    "forget_unlocked",
    f"""
    UPDATE dbos_workflow_status w SET parent_workflow_id = NULL, queue_partition_key = NULL
    WHERE workflow_uuid = {among("ids")} AND NOT EXISTS (
        SELECT FROM dbos_workflow_status WHERE workflow_uuid = w.parent_workflow_id OFFSET 0
    )
    """,
)
