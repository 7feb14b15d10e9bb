"""Removes a failure from a workflow's history, so that the step which failed runs again.

The workflow's ``FailureTrace`` lists the positions of the failed ``steps``, and of the
``reactions``: the calls that the body made after the failure, such as in an ``except`` block.
"""

from ...db.statements import Database, Statement, each


def _at_positions(table: str, positions: str) -> str:
    """Returns an SQL condition for a table's rows whose positions are in the list ``positions``."""
    return f"""ctid = ANY(ARRAY(
        SELECT old.ctid FROM traced, jsonb_array_elements_text({positions}) AS step, LATERAL (
            SELECT ctid FROM {table}
            WHERE workflow_uuid = traced.id AND function_id = step::int OFFSET 0
        ) old
    ))"""


# Reactions are marked as superseded instead of deleted. They did happen, and their positions are
# part of idempotency keys and children's ids, which no other call may reuse. The trace is emptied,
# so running this statement twice is harmless.
_REOPEN = Statement(
    "reopen",
    f"""
    WITH traced AS MATERIALIZED (
        SELECT id, failure -> 'steps' AS steps, failure -> 'reactions' AS reactions
        FROM {each("ids")} id, LATERAL (
            SELECT failure FROM dbos_workflow_status WHERE workflow_uuid = id LIMIT 1
        ) w
        WHERE failure IS NOT NULL
    ),
    failed AS (
        DELETE FROM dbos_operation_outputs
        WHERE {_at_positions("dbos_operation_outputs", "steps")} AND error IS NOT NULL
    ),
    attempts AS (
        DELETE FROM dbos_step_attempts
        -- The record of a queued step or a map stays, since its children are retried with it.
        WHERE {_at_positions("dbos_step_attempts", "steps || reactions")} AND call_id IS NULL
    ),
    reactions AS (
        UPDATE dbos_operation_outputs SET superseded = true
        WHERE {_at_positions("dbos_operation_outputs", "reactions")}
    )
    UPDATE dbos_workflow_status SET failure = failure || '{{"steps": [], "reactions": []}}'
    WHERE workflow_uuid = ANY(ARRAY(SELECT id FROM traced))
    """,
)


def reopen(db: Database, ids: list[str]) -> None:
    """Removes the failures of workflows that this transaction has locked."""
    db.run(_REOPEN, ids=ids)
