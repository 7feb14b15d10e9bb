"""``fork``: starts a copy of a workflow that reuses its earlier steps."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Unpack

from django.db import IntegrityError

from ... import arguments
from ...arguments import Id, Key
from ...db.planner import FEW, by_index
from ...db.statements import Database, Statement, among
from ...engine.durable_call import DurableCall, awaitable, blocking
from ...errors import InvalidArgument, WorkflowExists
from ...status import StepName
from ..handles import Handle
from ..lifecycle.targets import Ids, Targets, check_moves, id_list, perform_for_handles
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

# One statement, so one snapshot: a source that is running cannot be copied half way through a step.
_FORK = Statement(
    "fork",
    f"""
    WITH cut AS MATERIALIZED (SELECT * FROM {CUTS}),
    created AS (
        INSERT INTO dbos_workflow_status (
            workflow_uuid, status, forked_from, creator_xid, name, serialization, attributes,
            subjects, context, priority, application_name, application_version, queue_name,
            queue_partition_key, workflow_timeout_ms, workflow_deadline_epoch_ms, run_key
        )
        SELECT cut.id, 'ENQUEUED', cut.source, %(creator)s::text, name, serialization, attributes,
            subjects, context, priority, application_name,
            coalesce(%(version)s::text, application_version), coalesce(%(queue)s::text, queue_name),
            coalesce(%(partition)s::text, queue_partition_key), %(timeout_ms)s::bigint,
            %(deadline)s::bigint, {RUN_KEY}
        FROM {of_source("dbos_workflow_status")}
    ),
    marked AS (
        UPDATE dbos_workflow_status SET was_forked_from = true
        WHERE workflow_uuid = ANY(ARRAY(SELECT source FROM cut)) AND NOT was_forked_from
    ),
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
        SELECT cut.id, inputs FROM {of_source("dbos_workflow_input")}
    ),
    steps AS (
        INSERT INTO dbos_operation_outputs (
            workflow_uuid, function_id, function_name, output, error, serialization,
            child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, fingerprint, superseded
        )
        SELECT cut.id, function_id, function_name, output, error, serialization,
            child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, fingerprint, superseded
        FROM {of_source("dbos_operation_outputs")} WHERE function_id < cut.step
    ),
    past_events AS (
        INSERT INTO dbos_workflow_events_history (
            workflow_uuid, function_id, key, value, serialization
        )
        SELECT cut.id, function_id, key, value, serialization
        FROM {of_source("dbos_workflow_events_history")} WHERE function_id < cut.step
        RETURNING *
    ),
    events AS (
        INSERT INTO dbos_workflow_events (workflow_uuid, key, value, serialization)
        SELECT DISTINCT ON (workflow_uuid, key) workflow_uuid, key, value, serialization
        FROM past_events ORDER BY workflow_uuid, key, function_id DESC
    ),
    streams AS (
        INSERT INTO dbos_streams (workflow_uuid, key, "offset", function_id, value, serialization)
        SELECT cut.id, key, row_number() OVER (PARTITION BY cut.id, key ORDER BY "offset") - 1,
            function_id, value, serialization
        FROM {of_source("dbos_streams")} WHERE function_id < cut.step
    )
    -- Messages read before the cut come too, as read: for their keys, and for a fork of the fork.
    INSERT INTO dbos_notifications (
        message_uuid, destination_uuid, topic, message, serialization, created_at_epoch_ms,
        position, consumed, consumed_by_function_id
    )
    SELECT CASE
            WHEN right(message_uuid, length(cut.source) + 2) = '::' || cut.source
            THEN left(message_uuid, -length(cut.source)) || cut.id ELSE gen_random_uuid()::text
        END,
        cut.id, topic, message, serialization, created_at_epoch_ms, position,
        consumed AND coalesce(consumed_by_function_id, 0) < cut.step,
        CASE WHEN consumed_by_function_id < cut.step THEN consumed_by_function_id END
    FROM {of_source("dbos_notifications", "destination_uuid")}
    """,
)


def _copy_workflows(db: Database, cuts: list[Cut], changes: Changes, creator: str) -> None:
    db.run(_FORK, cuts=cuts, creator=creator, **asdict(changes))
    db.effects.work = True


_RESERVE = Statement(
    "reserve_id", "SELECT pg_advisory_xact_lock(1684172660, hashtext(%(id)s::text))"
)


def _reserve(db: Database, id: str) -> None:
    db.run(_RESERVE, id=id)


_CREATORS = Statement(
    "creators",
    f"""
    SELECT workflow_uuid, creator_xid FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
    """,
)


def _creators(db: Database, ids: list[str]) -> dict[str, str | None]:
    """Those of the ids that are taken, each with the mark of the call that took it."""
    return dict(db.run(_CREATORS, ids=ids))


async def _fork_many(
    call: DurableCall,
    ids: Ids,
    from_step: FromStep | Step[..., Any] = 1,
    new_ids: Sequence[Key] | None = None,
    **options: Unpack[RerunOptions],
) -> list[Handle[Any]]:
    """``fork``, for all of them or for none. ``from_step`` is resolved for each."""
    targets, changes = Targets(call, "fork", ids), checked_changes(**options)
    from_step = checked_step(from_step)
    chosen = None if new_ids is None else id_list(new_ids, "new_ids takes a list of ids")
    creator = os.urandom(8).hex()
    # Kept between tries, so that a try after a lost answer finds the forks that it made.
    made: list[str] = []

    def work(db: Database) -> list[str]:
        # Waits for the commit of an earlier try, which may still be under way.
        _reserve(db, creator)
        if made and creator in _creators(db, made[:1]).values():
            return made
        ids = targets.ids()
        with by_index(db, len(ids) > FEW):
            # The strongest lock waits for open sends too, so that their messages are copied.
            sources = targets.lock_all(db, ids, "update")
            if chosen is not None:
                _check_free(db, chosen, len(ids))
            check_moves(db, sources, changes.queue, changes.partition)
            points = cut_points(db, sources, from_step)
            made[:] = chosen or [arguments.new_id() for _ in ids]
            try:
                _copy_workflows(db, make_cuts(ids, made, points), changes, creator)
            except IntegrityError as error:
                if chosen is None:
                    raise
                raise WorkflowExists(
                    "Another call has just taken the id chosen for a fork. Choose another."
                ) from error
        return made

    return await perform_for_handles(call, StepName.FORK, work, repeatable=True)


def _check_free(db: Database, ids: list[str], count: int) -> None:
    if len(ids) != count or len(set(ids)) != count:
        raise InvalidArgument(f"new_ids must hold {count:,} different ids, one for each fork.")
    if taken := _creators(db, ids):
        raise WorkflowExists(f"The id {min(taken)!r} is taken. Choose another for the fork.")


async def _fork(
    call: DurableCall,
    id: Id,
    from_step: FromStep | Step[..., Any] = 1,
    new_id: Key | None = None,
    **options: Unpack[RerunOptions],
) -> Handle[Any]:
    """Starts a copy of a workflow that reuses its steps before ``from_step``."""
    new_ids = None if new_id is None else [new_id]
    return (await _fork_many(call, [id], from_step, new_ids, **options))[0]


fork, afork = blocking(_fork), awaitable(_fork)
fork_many, afork_many = blocking(_fork_many), awaitable(_fork_many)
