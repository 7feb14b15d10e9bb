"""Taking a failure out of a workflow's history, so that the step which failed runs again."""

from ...db.statements import Database, Statement, each


def _named(table: str, key: str) -> str:
    """Matches the rows of a table whose positions are in one of the trace's lists."""
    return f"""ctid = ANY(ARRAY(
        SELECT old.ctid FROM traced, jsonb_array_elements_text({key}) AS step, LATERAL (
            SELECT ctid FROM {table}
            WHERE workflow_uuid = traced.id AND function_id = step::int OFFSET 0
        ) old
    ))"""


# Reactions stay in the history: they did happen, and their positions are in idempotency keys and
# children's ids that no other call may get. The trace is emptied so that this can be repeated.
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
        WHERE {_named("dbos_operation_outputs", "steps")} AND error IS NOT NULL
    ),
    attempts AS (
        DELETE FROM dbos_step_attempts WHERE {_named("dbos_step_attempts", "steps || reactions")}
    ),
    reactions AS (
        UPDATE dbos_operation_outputs SET superseded = true
        WHERE {_named("dbos_operation_outputs", "reactions")}
    )
    UPDATE dbos_workflow_status SET failure = failure || '{{"steps": [], "reactions": []}}'
    WHERE workflow_uuid = ANY(ARRAY(SELECT id FROM traced))
    """,
)


def reopen(db: Database, ids: list[str]) -> None:
    """Acts on the traces of workflows that this transaction has locked."""
    db.run(_REOPEN, ids=ids)
