"""Saves the final status and the result of workflows that have ended."""

from ..db.ownership import EACH_OWNED, NotWritten, Write, any_watched, not_written, owned_batch
from ..db.statements import Database

#: The assignments that every UPDATE which ends a workflow makes to its row.
ENDED_COLUMNS = """
    completed_at = (SELECT dbos_now()), updated_at = (SELECT dbos_now()), deduplication_id = NULL,
    former_deduplication_id =
        CASE WHEN NOT is_debounced THEN coalesce(deduplication_id, former_deduplication_id) END,
    delay_until_epoch_ms = NULL, suspend_key = NULL, detail = NULL, on_trial = false
"""

#: The CTEs that end the workflows in the CTE ``owned``, which has the columns of ``write_endings``.
END_OWNED = f"""
    -- The owner token stays on the row. If the answer to this write is lost and it is sent again,
    -- the token shows that the first one has committed.
    ended AS (
        UPDATE dbos_workflow_status w SET {ENDED_COLUMNS},
            status = owned.status, reason = owned.reason,
            error_type = owned.error_type, failed_step = owned.failed_step, failure = owned.failure
        {EACH_OWNED}
    ),
    saved AS (
        INSERT INTO dbos_workflow_output (
            workflow_uuid, output, error, serialization, retention_timestamp
        )
        SELECT id, output, error, format, (SELECT dbos_now()) FROM owned WHERE format IS NOT NULL
        ON CONFLICT (workflow_uuid) DO UPDATE SET
            output = excluded.output, error = excluded.error, serialization = excluded.serialization
    ),
    woken AS (INSERT INTO dbos_wakeups (workflow_uuid) SELECT id FROM owned WHERE watched)
"""

_WRITE_ENDINGS = owned_batch(
    "write_endings",
    """status text, output text, error text, format text,
    reason text, error_type text, failed_step text, failure jsonb""",
    END_OWNED,
    done="w.status = given.status",
)


def write_endings(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Ends a batch of workflows, and writes a wake-up for each that may have a waiter."""
    answer = db.run(_WRITE_ENDINGS, rows=rows)
    db.effects.changed += [row["id"] for row in rows]
    db.effects.new_work |= any_watched(answer)
    return not_written(answer)
