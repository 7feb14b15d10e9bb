"""The SQL that starts undo workflows. ``features.compensation`` has their body."""

from ...db.statements import Statement, among, each, keyed
from ...status import UNDO_WORKFLOW, Reason, StepName

#: Starts an undo workflow for each of ``ids`` that has compensations. The transaction must have
#: just ended those workflows, and so hold their locks.
#:
#: Those in ``running`` were cancelled while a step may have been in progress. A refund that ran
#: before its charge would undo nothing, so their undo workflows are delayed until the worker calls
#: ``delay_undo`` or, if it has died, until a lease has passed.
ENQUEUE_UNDO = Statement(
    "enqueue_undo",
    f"""
    WITH source AS MATERIALIZED (
        SELECT w.*, plan.compensations,
            w.workflow_uuid = {among("running")} AS running,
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
        -- Copying the start time hands the source's place in its partition to the undo workflow.
        INSERT INTO dbos_workflow_status (
            workflow_uuid, name, serialization, parent_workflow_id, queue_name,
            queue_partition_key, priority, started_at_epoch_ms, application_name,
            application_version, attributes, subjects, context, executor_id,
            status, reason, delay_until_epoch_ms
        )
        SELECT new_id, '{UNDO_WORKFLOW}', 'portable_json', workflow_uuid, queue_name,
            queue_partition_key, priority, started_at_epoch_ms, application_name,
            application_version, attributes, subjects, context, executor_id,
            CASE WHEN running THEN 'DELAYED' ELSE 'ENQUEUED' END,
            CASE WHEN running THEN '{Reason.AWAITING_STEP}' END,
            CASE WHEN running THEN dbos_now() + %(lease)s::bigint END
        FROM source
    ),
    -- The compensations are copied into its arguments, so deleting the source loses none.
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
        SELECT new_id, json_build_object('positionalArgs', json_build_array(compensations))
        FROM source
    )
    UPDATE dbos_workflow_status w SET undo_id = source.new_id
    FROM source WHERE w.workflow_uuid = {keyed("source.workflow_uuid")}
    """,
)
