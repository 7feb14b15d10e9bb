"""What queued steps and ``map`` share: children that do the work of one call of their parent.

Such a child has the call's id in ``call_id``. The parent keeps that id with its unfinished calls,
so that a replay finds the same children, and has no checkpoint until they are done. So the call
takes one step id however many children it has, as a step does.

Unlike other children, these stop when the call is no longer wanted. They are then *withdrawn*,
which means cancelled with a reason of their own, and a parent that continues queues them again.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ..db.planner import FEW, force_indexes
from ..db.statements import CALL_STATE, IS_CALL_CHILD, LIVE, STATUS_NO_INDEX, Database, Statement
from ..db.transactions import Transaction
from ..engine import definitions
from ..engine.durable_call import DurableCall
from ..engine.histories import UnfinishedStep
from ..engine.outcomes import Outcomes
from ..engine.run_results import ContinuedAsNew, Interrupt
from ..engine.run_transactions import commit_with_checkpoints, lock_own_row
from ..status import Reason
from .lifecycle import cancelling, deleting, resuming
from .lifecycle.targets import TARGET_COLUMNS, Target
from .start.starter import Options


def begun(call: DurableCall, name: str) -> UnfinishedStep | None:
    """Returns the record of this call, if an earlier run has started children for it."""
    earlier = call.body.history.unfinished.get(call.id)
    return earlier if earlier and earlier.call_id and earlier.name == name else None


def new_call_id(call: DurableCall, kind: str = "") -> str:
    """The random part tells the call from those at the same step id in an earlier history."""
    return f"{call.body.id[:200]}-{call.id}-{kind}{os.urandom(4).hex()}"


def options_for_one_start(options: Options) -> list[str]:
    """Returns the options that are set and that make no sense for the children of a call."""
    given = {
        "id": options.id,
        "dedup_key": options.dedup_key,
        "debounce": options.debounce,
        "delay": options.delay != (None, None),
    }
    return [name for name, value in given.items() if value]


_BEGIN = Statement(
    "begin_call",
    """
    INSERT INTO dbos_step_attempts (
        workflow_uuid, function_id, attempt, function_name, started_at_epoch_ms, call_id,
        fingerprint
    )
    VALUES (
        %(id)s::text, %(step)s::int, 0, %(name)s::text, dbos_now(), %(call_id)s::text,
        %(fingerprint)s::bigint
    )
    ON CONFLICT (workflow_uuid, function_id, attempt) DO UPDATE SET
        function_name = excluded.function_name, started_at_epoch_ms = excluded.started_at_epoch_ms,
        due_at_epoch_ms = NULL, call_id = excluded.call_id, fingerprint = excluded.fingerprint
    """,
)

# A replay reads only the latest attempt at each step id, and that must be the record above.
_FORGET_ATTEMPTS = Statement(
    "forget_attempts",
    """
    DELETE FROM dbos_step_attempts
    WHERE workflow_uuid = %(id)s::text AND function_id = %(step)s::int AND attempt > 0
    """,
)


# If no call of the present history has children, all that exist are from an earlier one.
_EARLIER_CHILDREN = Statement(
    "earlier_call_children",
    f"""
    WITH first_call AS (
        SELECT WHERE NOT EXISTS (
            SELECT FROM dbos_step_attempts
            WHERE workflow_uuid = %(id)s::text AND call_id || '' IS NOT NULL
        )
    ),
    maps AS (
        DELETE FROM dbos_maps WHERE id = ANY(ARRAY(
            SELECT id FROM dbos_maps
            WHERE workflow_uuid = %(id)s::text AND is_over AND EXISTS (TABLE first_call)
            FOR UPDATE SKIP LOCKED
        ))
    )
    SELECT {TARGET_COLUMNS} FROM dbos_workflow_status w
    WHERE parent_workflow_id = %(id)s::text AND {IS_CALL_CHILD}
        AND {STATUS_NO_INDEX} NOT IN {LIVE} AND coalesce(delay_until_epoch_ms, 0) <= dbos_now()
        AND EXISTS (TABLE first_call)
    FOR UPDATE SKIP LOCKED
    """,
)


def _delete_earlier_jobs(db: Database, id: str) -> None:
    """Deletes the jobs of calls that ``continue_as_new`` or a rewind has removed from the history.

    Retention keeps the children of a live workflow, so one that never ends would collect them.
    """
    children = [Target(*row) for row in db.run(_EARLIER_CHILDREN, id=id)]
    known = definitions.workflows
    if jobs := [child for child in children if child.name in known and known[child.name].step]:
        with force_indexes(db, len(jobs) > FEW):
            deleting.delete_locked(db, jobs)


async def begin(
    call: DurableCall, name: str, call_id: str, create: Callable[[Database], None]
) -> Outcomes:
    """Commits the children that ``create`` inserts together with the record of the call.

    If ``create`` raises, that error becomes the call's checkpoint, and is returned. It may be
    called again after a commit whose answer was lost, so it must skip what exists.
    """
    run = call.body
    run.history.unfinished.pop(call.id, None)  # The wait would take its time for a timeout.

    def work(db: Database) -> Outcomes:
        _delete_earlier_jobs(db, run.id)
        create(db)
        # The parent's row is locked last, so that creating many children holds up no cancel.
        lock_own_row(db, run)
        place = {"id": run.id, "step": call.id}
        db.run_deferred(_FORGET_ATTEMPTS, **place)
        db.run_deferred(_BEGIN, **place, name=name, call_id=call_id, fingerprint=call.fingerprint())
        return {}

    return await commit_with_checkpoints(call, name, work)


# Withdrawing, and queueing again


@contextmanager
def withdrawn_if_cancelled(call: DurableCall, call_id: str, unstarted: Statement) -> Iterator[None]:
    """Withdraws the children if an async body stops waiting for the call.

    If the body has cancelled the call, they all stop. If it has ended or started over, only
    those that ``unstarted`` selects do, and the others may finish, as its own running steps may.
    """
    run = call.body
    try:
        yield
    except (asyncio.CancelledError, Interrupt) as stop:
        is_over = run.result is None and not isinstance(stop, Interrupt)
        if is_over or isinstance(run.result, ContinuedAsNew):
            is_cancelled = is_over and (call.pending is None or call.pending.is_cancelled)
            selection = _LIVE if is_cancelled else unstarted
            work = partial(withdraw, selection=selection, call_id=call_id)
            run.host.report(partial(_commit, work))
        raise


def _commit(work: Callable[[Database], object]) -> None:
    Transaction(work, repeatable=True).commit()


def children_where(name: str, condition: str, ending: str = "FOR NO KEY UPDATE") -> Statement:
    """Builds a statement that locks those of a call's children that meet a condition."""
    return Statement(
        name,
        f"""
        SELECT {TARGET_COLUMNS} FROM dbos_workflow_status w
        WHERE call_id = %(call_id)s::text AND {condition} {ending}
        """,
    )


_LIVE = children_where("live_call_children", f"{STATUS_NO_INDEX} IN {LIVE}")


def withdraw(db: Database, selection: Statement, call_id: str) -> int:
    """Withdraws the live children that a statement selects, and returns how many."""
    if targets := [Target(*row) for row in db.run(selection, call_id=call_id)]:
        cancelling.write_cancellations(db, targets, compensate=True, reason=Reason.WITHDRAWN)
    return len(targets)


_STOPPED = children_where(
    "stopped_call_children",
    f"""
    {CALL_STATE} = %(reason)s::text AND undo_id IS NULL AND redacted_at IS NULL
    AND (%(deadline)s::bigint IS NULL OR workflow_deadline_epoch_ms = %(deadline)s::bigint)
    """,
)


def requeue(db: Database, call_id: str, reason: Reason, deadline: int | None = None) -> None:
    """Queues the children again that were cancelled for this reason, and not compensated."""
    if rows := db.run(_STOPPED, call_id=call_id, reason=reason, deadline=deadline):
        with force_indexes(db, len(rows) > FEW):
            resuming.requeue(db, [Target(*row) for row in rows], None, None)
