"""``rewind``: runs an ended workflow again from one of its steps, under the same id."""

from dataclasses import asdict
from typing import Any, NamedTuple, Unpack

from ...arguments import Id
from ...db.planner import by_index
from ...db.statements import Database, Statement, among
from ...engine.durable_call import DurableCall, awaitable, blocking
from ...engine.outcomes import STREAM_CLOSED
from ...errors import WrongState
from ...formatting import counted
from ...status import StepName
from .. import results
from ..handles import Handle
from ..lifecycle import resuming
from ..lifecycle.cancelling import cancel_live
from ..lifecycle.targets import Ids, Target, Targets, check_moves, perform_for_handles
from ..steps import Step
from .restart_points import (
    CUTS,
    RUN_KEY,
    Changes,
    Cut,
    FromStep,
    RerunOptions,
    checked_changes,
    checked_step,
    cut_points,
    make_cuts,
    of_source,
)

_IS_CUT = "workflow_uuid = ANY(ARRAY(SELECT id FROM cut))"


# Results, races and management calls name a child too. The first step to name it started it.
_CUT_CHILDREN = Statement(
    "cut_children",
    f"""
    WITH cut AS (SELECT * FROM {CUTS})
    SELECT child, cut.source FROM cut, LATERAL (
        SELECT child_workflow_id AS child FROM dbos_operation_outputs
        WHERE workflow_uuid = cut.source GROUP BY child HAVING min(function_id) >= cut.step
    ) named
    WHERE cut.source = (
        SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = child
    )
    """,
)


def children_from_cut(db: Database, cuts: list[Cut]) -> dict[str, str]:
    """The children that were started from the cuts on, each with its parent."""
    return dict(db.run(_CUT_CHILDREN, cuts=cuts))


class Repeated(NamedTuple):
    """The finished work that lies from the cuts on, and so would be done again."""

    steps: int
    children: int
    succeeded_children: int


# Of the engine's own calls, only a message has an effect that somebody would see twice.
_REPEATED = Statement(
    "repeated_work",
    f"""
    WITH cut AS (SELECT * FROM {CUTS})
    SELECT count(*) FILTER (WHERE child_workflow_id IS NULL), count(child_workflow_id),
        count(*) FILTER (WHERE (
            SELECT status = 'SUCCESS' FROM dbos_workflow_status
            WHERE workflow_uuid = child_workflow_id
        ))
    FROM {of_source("dbos_operation_outputs")}
    WHERE function_id >= cut.step AND error IS NULL AND superseded IS NOT TRUE AND (
        NOT starts_with(function_name, 'DBOS.')
        OR function_name IN ('{StepName.SEND}', '{StepName.SEND_MANY}')
    )
    """,
)


def _read_repeated(db: Database, cuts: list[Cut]) -> Repeated:
    return Repeated(*db.run(_REPEATED, cuts=cuts)[0])


def _from_cut(table: str, condition: str = "true") -> str:
    """Rows are named by their addresses, since a join with ``cut`` could be planned either way."""
    return f"""
        DELETE FROM {table} WHERE ctid = ANY(ARRAY(
            SELECT old.ctid FROM {of_source(table, columns="ctid, *")}
            WHERE function_id >= cut.step AND {condition}
        ))
    """


# A stream keeps its values, since readers hold offsets into it.
_REWIND = Statement(
    "rewind",
    f"""
    WITH cut AS MATERIALIZED (SELECT * FROM {CUTS}),
    steps AS ({_from_cut("dbos_operation_outputs")}),
    attempts AS ({_from_cut("dbos_step_attempts")}),
    past_events AS ({_from_cut("dbos_workflow_events_history")}),
    reopened AS ({_from_cut("dbos_streams", f"value = '{STREAM_CLOSED.text}'")}),
    outputs AS (DELETE FROM dbos_workflow_output WHERE {_IS_CUT}),
    events AS (DELETE FROM dbos_workflow_events WHERE {_IS_CUT}),
    unread AS (
        UPDATE dbos_notifications SET consumed = false, consumed_by_function_id = NULL
        WHERE message_uuid = ANY(ARRAY(
            SELECT message_uuid FROM {of_source("dbos_notifications", "destination_uuid")}
            WHERE consumed_by_function_id >= cut.step
        ))
    )
    UPDATE dbos_workflow_status SET undo_id = NULL, run_key = {RUN_KEY},
        application_version = coalesce(%(version)s::text, application_version),
        workflow_deadline_epoch_ms = %(deadline)s::bigint,
        workflow_timeout_ms = CASE
            WHEN %(deadline)s::bigint IS NULL
            THEN coalesce(%(timeout_ms)s::bigint, workflow_timeout_ms)
        END
    WHERE {_IS_CUT}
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


def _cut_histories(db: Database, cuts: list[Cut], changes: Changes) -> None:
    """Cuts the histories of workflows that this transaction has locked and requeued."""
    db.run(_REWIND, cuts=cuts, **asdict(changes))
    db.run(_RESTORE_EVENTS, ids=[cut["id"] for cut in cuts])


def repeated_work(db: Database, ids: list[str], points: list[int]) -> tuple[int, str]:
    """How much finished work a rewind to these steps would repeat, and a warning that says so."""
    steps, children, succeeded = _read_repeated(db, make_cuts(ids, ids, points))
    parts = [f"runs {counted(steps, 'step')} that succeeded again"] * bool(steps)
    if children:
        started = counted(children, "child workflow")
        done = f", of which {succeeded:,} had succeeded" * bool(succeeded)
        parts.append(f"starts {started} anew from step 1{done}")
    warning = (
        f"This rewind repeats finished work: it {', and '.join(parts)}. To run only what failed, "
        "use retry."
    )
    return steps + children, warning if parts else ""


async def _rewind_many(
    call: DurableCall,
    ids: Ids,
    from_step: FromStep | Step[..., Any] = 1,
    **options: Unpack[RerunOptions],
) -> list[Handle[Any]]:
    """``rewind``, for all of them or for none. ``from_step`` is resolved for each."""
    targets, changes = Targets(call, "rewind", ids), checked_changes(**options)
    from_step = checked_step(from_step)

    def work(db: Database) -> list[str]:
        ids = targets.ids()
        with by_index(db):
            found = targets.lock_all(db, ids)
            _check_at_rest(db, found)
            check_moves(db, found, changes.queue, changes.partition)
            cuts = make_cuts(ids, ids, cut_points(db, found, from_step))
            if children := children_from_cut(db, cuts):
                cancel_live(db, targets.lock_to_cancel(db, children, children=True), True)
            resuming.requeue(db, found, changes.queue, changes.partition)
            _cut_histories(db, cuts, changes)
        return ids

    return await perform_for_handles(call, StepName.REWIND, work)


def _check_at_rest(db: Database, targets: list[Target]) -> None:
    for target in targets:
        if target.live:
            raise WrongState(
                f"The workflow {target.id!r} is {target.status}, and only one that has ended can "
                "be rewound. Cancel it first, or fork it."
            )
    for undo in results.read_results(db, [target.undo_id for target in targets if target.undo_id]):
        if undo.live:
            raise WrongState(f"The compensations in {undo.id!r} are still running. Wait for them.")


async def _rewind(
    call: DurableCall,
    id: Id,
    from_step: FromStep | Step[..., Any] = 1,
    **options: Unpack[RerunOptions],
) -> Handle[Any]:
    """Runs a workflow that has ended again from ``from_step``, under the same id."""
    return (await _rewind_many(call, [id], from_step, **options))[0]


rewind, arewind = blocking(_rewind), awaitable(_rewind)
rewind_many, arewind_many = blocking(_rewind_many), awaitable(_rewind_many)
