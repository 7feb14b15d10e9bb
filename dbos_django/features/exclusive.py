"""``exclusive`` workflows, which run one at a time for each model instance.

The lock is a place in a partition. All such workflows are on one queue, which has
``partition_concurrency=1``, and an instance's key is their partition. So a workflow holds the lock
from its first claim until it ends, and its undo workflow takes the lock over, as on any such queue.
Four things are added to that:

- ``queues/claims.py`` lets only the first workflow of a partition begin, which keeps them in order.
- A workflow that is claimed from another queue, as after a start by name, is moved to this one
  before its body runs (``engine/runner.py``).
- A workflow that calls another on the same instance lends it the lock, or each would wait for the
  other.
- When a running workflow is cancelled, its step may go on. An *unlock workflow* holds the lock
  until that step has returned.
"""

from typing import Any, TypeVar

from ..db.ownership import owned_by
from ..db.statements import LIVE, STATUS_NO_INDEX, Database, Statement, among
from ..engine import definitions
from ..engine.definitions import WorkflowDefinition
from ..engine.durable_call import DurableCall, Work
from ..engine.lock_keys import lock_key
from ..engine.run import WorkflowRun
from ..engine.run_transactions import BodyTransaction, outside_body
from ..errors import InvalidArgument, UsageError
from ..status import EXCLUSIVE_QUEUE, UNLOCK_WORKFLOW, Reason

T = TypeVar("T")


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


def while_lending(run: WorkflowRun, work: Work[T]) -> Work[T]:
    """Notes that the lock is lent until ``work`` is done. It can be lent to one child at a time."""

    async def lending() -> T:
        try:
            return await work
        finally:
            run.is_lending = False

    run.is_lending = True
    return lending()


def refuse_second_loan(run: WorkflowRun, name: str) -> None:
    if run.is_lending:
        raise UsageError(
            f"{run.claim.name} calls {name} while another exclusive workflow that it has called on "
            "the same instance is in progress. Await them one after the other."
        )


# A start time marks a workflow as holding a place in its partition, so a claim takes it at once.
_LEND = Statement(
    "lend_lock",
    f"""
    UPDATE dbos_workflow_status w SET started_at_epoch_ms = dbos_now()
    WHERE workflow_uuid = %(child)s::text AND started_at_epoch_ms IS NULL
        AND {STATUS_NO_INDEX} IN {LIVE} AND queue_partition_key = %(key)s::text
        AND EXISTS (
            SELECT FROM dbos_workflow_status w WHERE {owned_by("%(id)s::text", "%(owner)s::text")}
        )
    """,
)


async def lend(call: DurableCall, child: str) -> None:
    """Lets a child run under the lock of the body that is about to wait for it.

    This has no checkpoint, so that a replay lends the lock again to a child that has been retried.
    """
    run = call.body

    def work(db: Database) -> None:
        db.run(_LEND, child=child, key=run.claim.partition, id=run.id, owner=run.claim.owner)
        db.effects.new_work = True

    if not run.host.dry:
        await outside_body(call, BodyTransaction(run, work, single=True, repeatable=True).commit)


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

#: Starts an unlock workflow for each of ``ids``, which were running and have just been cancelled,
#: unless an undo workflow has taken its lock. It is delayed in the same way as an undo workflow.
ENQUEUE_UNLOCK = Statement(
    "enqueue_unlock",
    f"""
    INSERT INTO dbos_workflow_status (
        workflow_uuid, name, serialization, parent_workflow_id, queue_name, queue_partition_key,
        started_at_epoch_ms, application_name, subjects, executor_id,
        status, reason, delay_until_epoch_ms
    )
    SELECT left(workflow_uuid, 200) || '-unlock-' || gen_random_uuid(), '{UNLOCK_WORKFLOW}',
        'portable_json', workflow_uuid, queue_name, queue_partition_key,
        started_at_epoch_ms, application_name, subjects, executor_id,
        'DELAYED', '{Reason.AWAITING_STEP}', dbos_now() + %(lease)s::bigint
    FROM (SELECT * FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")} OFFSET 0) source
    WHERE queue_name = '{EXCLUSIVE_QUEUE}' AND undo_id IS NULL
    """,
)
