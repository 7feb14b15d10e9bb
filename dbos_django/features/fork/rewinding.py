"""Rewinds a workflow that has ended: runs it again from a restart point, under the same id."""

from dataclasses import asdict
from typing import Any, Unpack

from ...arguments import Id
from ...db.functions import Function, inline
from ...db.planner import force_indexes
from ...db.statements import LIVE, STATUS_NO_INDEX, Database, Statement, among
from ...engine.draft_writes import DISCARD_ONE
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...engine.outcomes import STREAM_CLOSED
from ...errors import WrongState
from ...status import StepName
from ..handles import Handle
from ..lifecycle import resuming
from ..lifecycle.cancelling import cancel_unless_ended
from ..lifecycle.targets import (
    Ids,
    Targets,
    check_new_queue,
    notify_after_commit,
    write_returning_handles,
)
from ..steps import Step
from .restart_points import (
    KEEPS_JOURNAL,
    RESTART_POINTS,
    RUN_KEY,
    FromStep,
    RerunOptions,
    RestartPoint,
    checked_changes,
    checked_step,
    resolve_steps,
    restart_points,
    source_rows,
)


async def _rewind(
    call: DurableCall,
    id: Id,
    from_step: FromStep | Step[..., Any] = 1,
    **options: Unpack[RerunOptions],
) -> Handle[Any]:
    """Runs a workflow that has ended again from ``from_step``, under the same id."""
    return (await _rewind_many(call, [id], from_step, **options))[0]


async def _rewind_many(
    call: DurableCall,
    ids: Ids,
    from_step: FromStep | Step[..., Any] = 1,
    **options: Unpack[RerunOptions],
) -> list[Handle[Any]]:
    """Rewinds several workflows in one transaction. ``from_step`` is resolved for each."""
    targets, changes = Targets(call, "rewind", ids), checked_changes(**options)
    from_step = checked_step(from_step)

    def work(db: Database) -> list[str]:
        ids = targets.ids()
        with force_indexes(db):
            found = targets.lock_all(db, ids)
            for (refusal,) in db.run(REFUSAL, ids=ids):
                raise WrongState(refusal)
            check_new_queue(db, found, changes.queue, changes.partition)
            points = restart_points(ids, ids, resolve_steps(db, found, from_step))
            if children := children_started_from(db, points):
                cancel_unless_ended(db, targets.lock_to_cancel(db, children, children=True), True)
            REWIND.run(db, ids=ids, points=points, **asdict(changes))
            notify_after_commit(db, found)
        return ids

    return await write_returning_handles(call, StepName.REWIND, work)


rewind, arewind = sync_form(_rewind), async_form(_rewind)
rewind_many, arewind_many = sync_form(_rewind_many), async_form(_rewind_many)


#: Returns a row with the reason if one of the locked workflows cannot be rewound.
REFUSAL = Statement(
    "rewind_refusal",
    f"""
    SELECT CASE WHEN {STATUS_NO_INDEX} IN {LIVE}
        THEN 'The workflow ' || quote_literal(workflow_uuid) || ' is ' || status
            || ', and only one that has ended can be rewound. Cancel it first, or fork it.'
        ELSE 'The compensations in ' || quote_literal(undo_id)
            || ' are still running. Wait for them.'
    END AS refusal
    FROM dbos_workflow_status w
    WHERE workflow_uuid = {among("ids")} AND ({STATUS_NO_INDEX} IN {LIVE} OR (
        SELECT status IN {LIVE} FROM dbos_workflow_status WHERE workflow_uuid = w.undo_id
    ))
    ORDER BY workflow_uuid LIMIT 1
    """,
)


# The checkpoints of result(), select() and management calls can name a child too. The first
# checkpoint to name it is the one that started it.
CHILDREN_STARTED_FROM = Statement(
    "children_started_from",
    f"""
    WITH point AS (SELECT * FROM {RESTART_POINTS})
    SELECT child, point.source FROM point, LATERAL (
        SELECT child_workflow_id AS child FROM dbos_operation_outputs
        WHERE workflow_uuid = point.source GROUP BY child HAVING min(function_id) >= point.step
    ) named
    WHERE point.source = (
        SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = child
    )
    """,
)


def children_started_from(db: Database, points: list[RestartPoint]) -> dict[str, str]:
    """Returns the children started at or after the restart points, each with its parent."""
    return dict(db.run(CHILDREN_STARTED_FROM, points=points))


_IS_REWOUND = "workflow_uuid = ANY(ARRAY(SELECT id FROM point))"


def _delete_later_rows(table: str, condition: str = "true") -> str:
    """Returns a DELETE of a table's rows at or after the restart points.

    It finds the rows by index and deletes them by ``ctid``, because Postgres might plan a plain
    join as a scan of the whole table.
    """
    return f"""
        DELETE FROM {table} WHERE ctid = ANY(ARRAY(
            SELECT old.ctid FROM {source_rows(table, columns="ctid, *")}
            WHERE function_id >= point.step AND {condition}
        ))
    """


# A stream is reopened but keeps its values, because readers hold offsets into it.
_TRUNCATE = Statement(
    "truncate_histories",
    f"""
    WITH point AS MATERIALIZED (SELECT * FROM {RESTART_POINTS}),
    steps AS ({_delete_later_rows("dbos_operation_outputs")}),
    attempts AS ({_delete_later_rows("dbos_step_attempts")}),
    journal AS ({_delete_later_rows("dbos_journal", f"NOT ({KEEPS_JOURNAL})")}),
    past_events AS ({_delete_later_rows("dbos_workflow_events_history")}),
    reopened AS ({_delete_later_rows("dbos_streams", f"value = '{STREAM_CLOSED.text}'")}),
    outputs AS (DELETE FROM dbos_workflow_output WHERE {_IS_REWOUND}),
    events AS (DELETE FROM dbos_workflow_events WHERE {_IS_REWOUND}),
    unread AS (
        UPDATE dbos_notifications SET consumed = false, consumed_by_function_id = NULL,
            -- A request is answered anew. It stays taken, since it has been acted on once.
            request_state = CASE WHEN request_state IS NOT NULL THEN 'taken' END,
            answer = NULL, expires_at = NULL
        WHERE message_uuid = ANY(ARRAY(
            SELECT message_uuid FROM {source_rows("dbos_notifications", "destination_uuid")}
            WHERE consumed_by_function_id >= point.step
        ))
    )
    UPDATE dbos_workflow_status SET undo_id = NULL, run_key = {RUN_KEY},
        application_version = coalesce(%(version)s::text, application_version),
        workflow_deadline_epoch_ms = %(deadline)s::bigint,
        workflow_timeout_ms = CASE
            WHEN %(deadline)s::bigint IS NULL
            THEN coalesce(%(timeout_ms)s::bigint, workflow_timeout_ms)
        END
    WHERE {_IS_REWOUND}
    """,
)

_RESTORE_EVENTS = Statement(
    "restore_events",
    f"""
    INSERT INTO dbos_workflow_events (workflow_uuid, key, value, serialization)
    SELECT DISTINCT ON (workflow_uuid, key) workflow_uuid, key, value, serialization
    FROM dbos_workflow_events_history WHERE workflow_uuid = {among("ids")}
    ORDER BY workflow_uuid, key, function_id DESC
    """,
)

# A step's drafts are discarded when it runs again, but a rewind starts new children in place of the
# old ones. This finds what those and their descendants have written to their ancestors' streams. A
# child with an id of the caller's choosing is found again and not repeated, so its values stay.
_REPLACED_DRAFTS = Statement(
    "replaced_drafts",
    f"""
    WITH RECURSIVE tree AS (
        SELECT source COLLATE "C" AS id, step, false AS is_replaced FROM {RESTART_POINTS}
        UNION
        SELECT child.id, 0, true FROM tree, LATERAL (
            SELECT child_workflow_id AS id FROM dbos_operation_outputs
            WHERE workflow_uuid = tree.id AND function_id >= tree.step
                AND starts_with(child_workflow_id || '-', tree.id || '-' || function_id || '-')
            UNION ALL
            SELECT workflow_uuid FROM dbos_workflow_status
            WHERE parent_workflow_id = tree.id AND call_id || '' IN (
                SELECT call_id FROM dbos_step_attempts
                WHERE workflow_uuid = tree.id AND function_id >= tree.step
            )
        ) child
    )
    SELECT found.* FROM tree, LATERAL (
        SELECT * FROM dbos_stream_drafts
        WHERE workflow_uuid = tree.id AND discarded_at IS NULL OFFSET 0
    ) found
    WHERE is_replaced AND stream_uuid NOT IN (SELECT id FROM tree WHERE is_replaced)
    """,
)

#: Requeues locked workflows, and removes their history from the restart points on. A stock DBOS
#: client's rewind calls it too.
REWIND = Function(
    "rewind",
    "void",
    f"""
    DECLARE d record; stream text; size int; is_closed bool;
    BEGIN
        FOR d IN {inline(_REPLACED_DRAFTS)} LOOP
            -- The root may be above the workflow that is rewound, and so not yet locked.
            PERFORM FROM dbos_workflow_status WHERE workflow_uuid = d.stream_uuid FOR NO KEY UPDATE;
            {DISCARD_ONE}
        END LOOP;
        PERFORM {resuming.REQUEUE.sql_name}(
            ids => %(ids)s::json, queue => %(queue)s::text, "partition" => %(partition)s::text
        );
        {inline(_TRUNCATE)};
        {inline(_RESTORE_EVENTS)};
    END
    """,
)
