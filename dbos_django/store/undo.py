"""The separate workflow that runs another's compensations."""

from ..conf import config
from ..status import UNDO_WORKFLOW, Reason, StepName
from .db import Db, Statement, among, each, keyed

#: ``interop`` builds an SQL function from this, as it does from ``lifecycle``'s public statements.
ENQUEUE = Statement(
    "enqueue_undo",
    f"""
    WITH source AS MATERIALIZED (
        SELECT w.*, plan.compensations,
            w.workflow_uuid = {among("unsettled")} AS unsettled,
            CASE WHEN length(w.workflow_uuid) > 250 OR EXISTS (
                SELECT FROM dbos_workflow_status WHERE workflow_uuid = w.workflow_uuid || '-undo'
            ) THEN left(w.workflow_uuid, 200) || '-undo-' || gen_random_uuid()
            ELSE w.workflow_uuid || '-undo' END AS new_id
        FROM {each("ids")} id,
        LATERAL (
            SELECT json_agg(json_build_array(output, serialization) ORDER BY function_id)
                AS compensations
            FROM dbos_operation_outputs
            WHERE workflow_uuid = id AND function_name = '{StepName.COMPENSATE}'
        ) plan,
        LATERAL (SELECT * FROM dbos_workflow_status WHERE workflow_uuid = id LIMIT 1) w
        WHERE plan.compensations IS NOT NULL AND w.undo_id IS NULL
    ),
    created AS (
        -- It takes over the source's start time, and with it the source's hold on its partition.
        INSERT INTO dbos_workflow_status (
            workflow_uuid, name, serialization, parent_workflow_id, queue_name,
            queue_partition_key, priority, started_at_epoch_ms, application_name,
            application_version, attributes, subjects, context, executor_id,
            status, reason, delay_until_epoch_ms
        )
        SELECT new_id, '{UNDO_WORKFLOW}', 'portable_json', workflow_uuid, queue_name,
            queue_partition_key, priority, started_at_epoch_ms, application_name,
            application_version, attributes, subjects, context, executor_id,
            CASE WHEN unsettled THEN 'DELAYED' ELSE 'ENQUEUED' END,
            CASE WHEN unsettled THEN '{Reason.SETTLING}' END,
            CASE WHEN unsettled THEN dbos_now() + %(lease)s::bigint END
        FROM source
    ),
    -- It carries its own copy of the compensations, so that deleting the source loses none.
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
        SELECT new_id, json_build_object('positionalArgs', json_build_array(compensations))
        FROM source
    )
    UPDATE dbos_workflow_status w SET undo_id = source.new_id
    FROM source WHERE w.workflow_uuid = {keyed("source.workflow_uuid")}
    RETURNING w.undo_id
    """,
)


def enqueue(db: Db, ids: list[str], unsettled: list[str] | None = None) -> None:
    """For workflows that this transaction has just ended, and whose rows it holds.

    A step of the ``unsettled`` ones may still be running. A refund that overtook its charge would
    undo nothing, so their undo is held back until ``settle`` releases it or a lease has passed.
    """
    if ids:
        db.post(ENQUEUE, ids=ids, unsettled=unsettled or [], lease=config().lease_ms)
        db.news.work = True


_SETTLE = Statement(
    "settle",
    f"""
    UPDATE dbos_workflow_status SET delay_until_epoch_ms = dbos_now() + %(hold)s::bigint
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status
        WHERE parent_workflow_id = {among("ids")} AND reason = '{Reason.SETTLING}'
            AND executor_id = %(worker)s::text
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    """,
)


def settle(db: Db, worker: str, ids: list[str], hold_ms: int) -> None:
    """Says how much longer the undo workflows of a worker's aborted runs must wait."""
    db.run(_SETTLE, worker=worker, ids=ids, hold=hold_ms)
