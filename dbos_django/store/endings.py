"""How an execution ends its workflow, or starts it over, and how others read the result."""

from typing import NamedTuple

from .. import errors
from ..status import LIVE, Reason, Status
from . import undo
from .db import Db, Statement, each
from .fence import ANY_OWNED, EACH_OWNED, Verdict, Write, any_watched, fenced_batch, verdicts
from .outcomes import Outcome

#: What every way of ending does to the row.
END = """
    completed_at = (SELECT dbos_now()), updated_at = (SELECT dbos_now()), deduplication_id = NULL,
    former_deduplication_id =
        CASE WHEN NOT is_debounced THEN coalesce(deduplication_id, former_deduplication_id) END,
    delay_until_epoch_ms = NULL, suspend_key = NULL, detail = NULL, on_trial = false
"""

_WRITE_ENDINGS = fenced_batch(
    "write_endings",
    """status text, output text, error text, format text,
    reason text, error_type text, failed_step text, failure jsonb""",
    f"""
    -- The owner stays on the row, so that a retry after a lost answer knows its own work.
    ended AS (
        UPDATE dbos_workflow_status w SET {END}, status = owned.status, reason = owned.reason,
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
    """,
    done="w.status = given.status",
)


def write_endings(db: Db, rows: list[Write]) -> dict[int, Verdict]:
    answer = db.run(_WRITE_ENDINGS, rows=rows)
    db.news.changed += [row["id"] for row in rows]
    db.news.work |= any_watched(answer)
    return verdicts(answer)


def write_failures(db: Db, rows: list[Write]) -> dict[int, Verdict]:
    """Endings that set off compensations."""
    with db.transaction():
        missed = write_endings(db, rows)
        undo.enqueue(db, [row["id"] for index, row in enumerate(rows) if index not in missed])
    return missed


_WRITE_RESTARTS = fenced_batch(
    "write_restarts",
    "inputs text, format text",
    f"""
    restarted AS (
        UPDATE dbos_workflow_status w SET
            status = 'ENQUEUED', owner_xid = NULL, serialization = owned.format, claims = 0,
            run_key = gen_random_uuid(), recovery_attempts = 0, on_trial = false,
            -- With no history to fit, the new run can go to any code, as a new start does.
            application_version = NULL, blocked_by = NULL, outages = NULL,
            updated_at = (SELECT dbos_now()), position = nextval('dbos_position'),
            -- It goes to the back of the queue, unless that would let go of a partition.
            started_at_epoch_ms =
                CASE WHEN w.queue_partition_key IS NOT NULL THEN w.started_at_epoch_ms END
        {EACH_OWNED}
    ),
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs) SELECT id, inputs FROM owned
        ON CONFLICT (workflow_uuid) DO UPDATE SET inputs = excluded.inputs
    ),
    steps AS (DELETE FROM dbos_operation_outputs WHERE workflow_uuid = {ANY_OWNED}),
    attempts AS (DELETE FROM dbos_step_attempts WHERE workflow_uuid = {ANY_OWNED}),
    -- Of a message that was read, only its idempotency key is still needed.
    keyless AS (
        DELETE FROM dbos_notifications
        WHERE destination_uuid = {ANY_OWNED} AND consumed_by_function_id IS NOT NULL
            AND strpos(message_uuid, '::') = 0
    ),
    keyed AS (
        UPDATE dbos_notifications
        SET consumed_by_function_id = NULL, message = 'null', serialization = 'portable_json'
        WHERE destination_uuid = {ANY_OWNED} AND consumed_by_function_id IS NOT NULL
            AND strpos(message_uuid, '::') > 0
    ),
    -- What was published so far now comes before step 1, where no fork or rewind can cut it.
    old_values AS (
        DELETE FROM dbos_workflow_events_history
        WHERE workflow_uuid = {ANY_OWNED} AND function_id > 0
    ),
    current_values AS (
        INSERT INTO dbos_workflow_events_history (
            workflow_uuid, function_id, key, value, serialization
        )
        SELECT workflow_uuid, 0, key, value, serialization FROM dbos_workflow_events
        WHERE workflow_uuid = {ANY_OWNED}
        ON CONFLICT (workflow_uuid, function_id, key)
        DO UPDATE SET value = excluded.value, serialization = excluded.serialization
    ),
    streams AS (
        UPDATE dbos_streams SET function_id = 0
        WHERE workflow_uuid = {ANY_OWNED} AND function_id > 0
    )
    """,
)


def write_restarts(db: Db, rows: list[Write]) -> dict[int, Verdict]:
    """``continue_as_new``."""
    db.news.work = True
    return verdicts(db.run(_WRITE_RESTARTS, rows=rows))


def not_found(id: str) -> errors.WorkflowNotFound:
    return errors.WorkflowNotFound(
        f"There is no workflow with the id {id!r}. It may have been deleted, or the transaction "
        "that starts it may not have committed."
    )


class Standing(NamedTuple):
    """Where a workflow stands, for somebody who wants its result."""

    id: str
    #: None if there is no such workflow.
    status: str | None
    reason: str | None
    ended_at: int | None
    partition: str | None
    output: str | None
    error: str | None
    format: str | None

    @property
    def live(self) -> bool:
        return self.status in LIVE

    def outcome(self) -> Outcome:
        id = self.id
        error: Exception
        if self.status == Status.SUCCESS:
            return Outcome(self.output, None, self.format, id)
        if self.status == Status.ERROR and self.error is not None:
            return Outcome(None, self.error, self.format, id)
        if self.status is None:
            error = not_found(id)
        elif self.status == Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED:
            error = errors.TooManyRecoveries(
                f"Workers kept dying while they ran the workflow {id!r}. Fix the cause, "
                "and retry it."
            )
        elif self.status != Status.CANCELLED:
            error = errors.RemoteError(f"The workflow {id!r} ended as {self.status}.")
        elif self.reason == Reason.DEADLINE:
            error = errors.DeadlineExceeded(f"The workflow {id!r} ran past its timeout.")
        else:
            error = errors.WorkflowCancelled(f"The workflow {id!r} was cancelled.")
        return Outcome.raising(error, child=id)


_STANDINGS = Statement(
    "standings",
    f"""
    SELECT id, found.* FROM {each("ids")} id LEFT JOIN LATERAL (
        SELECT w.status, w.reason, w.completed_at, w.queue_partition_key, o.output, o.error,
            coalesce(o.serialization, w.serialization)
        FROM dbos_workflow_status w
        LEFT JOIN dbos_workflow_output o ON o.workflow_uuid = id
        WHERE w.workflow_uuid = id LIMIT 1
    ) found ON true
    """,
)


def standings(db: Db, ids: list[str]) -> list[Standing]:
    return [Standing(*row) for row in db.run(_STANDINGS, ids=ids)]


_STATUS = Statement(
    "status", "SELECT status FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text"
)


def status(db: Db, id: str) -> str:
    if not (rows := db.run(_STATUS, id=id)):
        raise not_found(id)
    return str(rows[0][0])
