"""Forks a workflow: starts a copy of it that reuses its checkpoints up to a restart point."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Unpack

from django.db import IntegrityError

from ... import arguments
from ...arguments import Id, Key
from ...db.advisory_locks import LockSpace, lock_name
from ...db.functions import Function, inline
from ...db.planner import FEW, force_indexes
from ...db.statements import Database, Statement, among
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...errors import InvalidArgument, WorkflowExists
from ...serialization.formats import REDACTED
from ...status import StepName
from ..handles import Handle
from ..lifecycle.targets import (
    EXCLUSIVE,
    Ids,
    Targets,
    check_new_queue,
    id_list,
    write_returning_handles,
)
from ..steps import Step
from .restart_points import (
    KEEPS_JOURNAL,
    RESTART_POINTS,
    RUN_KEY,
    Changes,
    FromStep,
    RerunOptions,
    RestartPoint,
    checked_changes,
    checked_step,
    keeps_value,
    resolve_steps,
    restart_points,
    source_rows,
)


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


async def _fork_many(
    call: DurableCall,
    ids: Ids,
    from_step: FromStep | Step[..., Any] = 1,
    new_ids: Sequence[Key] | None = None,
    **options: Unpack[RerunOptions],
) -> list[Handle[Any]]:
    """Forks several workflows in one transaction. ``from_step`` is resolved for each."""
    targets, changes = Targets(call, "fork", ids), checked_changes(**options)
    from_step = checked_step(from_step)
    chosen = None if new_ids is None else id_list(new_ids, "new_ids takes a list of ids")
    creator = os.urandom(8).hex()
    # If the connection breaks during the commit, the call is tried again. These ids are kept
    # between tries, so that the next try can find the forks that were made.
    made: list[str] = []
    random_id = arguments.new_id()

    def one_round_trip(db: Database, ids: list[str]) -> str | None:
        if len(ids) != 1:
            return None
        given = {name: value for name, value in vars(changes).items() if value is not None}
        if not _FORK_ONE.run_if_read_committed(
            db, source=ids[0], id=random_id, step=from_step, **given
        ):
            return None
        db.effects.new_work = True
        return random_id

    def work(db: Database) -> list[str]:
        # This lock waits for the commit of an earlier try, which may still be under way.
        lock_name(db, LockSpace.FORK_CALL, creator)
        if made and creator in _creators(db, made[:1]).values():
            return made
        ids = targets.ids()
        with force_indexes(db, len(ids) > FEW):
            # This lock also waits for uncommitted sends, so that their messages are copied.
            sources = targets.lock_all(db, ids, EXCLUSIVE)
            if chosen is not None:
                _check_new_ids(db, chosen, len(ids))
            check_new_queue(db, sources, changes.queue, changes.partition)
            steps = resolve_steps(db, sources, from_step)
            made[:] = chosen or [arguments.new_id() for _ in ids]
            try:
                _copy_workflows(db, restart_points(ids, made, steps), changes, creator)
            except IntegrityError as error:
                if chosen is None:
                    raise
                raise WorkflowExists(
                    "Another call has just taken the id chosen for a fork. Choose another."
                ) from error
        return made

    is_common_case = isinstance(from_step, int) and chosen is None and changes.queue is None
    if is_common_case and (
        id := await targets.try_in_one_round_trip(one_round_trip, repeatable=True)
    ):
        return [Handle(id)]
    return await write_returning_handles(call, StepName.FORK, work, repeatable=True)


fork, afork = sync_form(_fork), async_form(_fork)
fork_many, afork_many = sync_form(_fork_many), async_form(_fork_many)


def _check_new_ids(db: Database, ids: list[str], count: int) -> None:
    if len(ids) != count or len(set(ids)) != count:
        raise InvalidArgument(f"new_ids must hold {count:,} different ids, one for each fork.")
    if taken := _creators(db, ids):
        raise WorkflowExists(f"The id {min(taken)!r} is taken. Choose another for the fork.")


_CREATORS = Statement(
    "creators",
    f"""
    SELECT workflow_uuid, creator_xid FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
    """,
)


def _creators(db: Database, ids: list[str]) -> dict[str, str | None]:
    """Returns the ids that are taken, each with the random mark of the call that created it."""
    return dict(db.run(_CREATORS, ids=ids))


#: The INSERT that gives each fork in ``point`` its source's messages. Those received before the
#: restart point stay marked as received, so that their idempotency keys still count and a fork of
#: this fork can receive them again. A request is copied only if it was taken, because its caller
#: cannot withdraw the copy. A stock DBOS client's fork runs this too.
COPY_MESSAGES = f"""
    INSERT INTO dbos_notifications (
        message_uuid, destination_uuid, topic, message, serialization, created_at_epoch_ms,
        position, consumed, consumed_by_function_id, request_state, answer, answer_serialization,
        expires_at
    )
    SELECT CASE
            WHEN right(message_uuid, length(point.source) + 2) = '::' || point.source
            THEN left(message_uuid, -length(point.source)) || point.id ELSE gen_random_uuid()::text
        END,
        point.id, topic, message, serialization, created_at_epoch_ms, position,
        is_kept, CASE WHEN consumed_by_function_id < point.step THEN consumed_by_function_id END,
        CASE WHEN is_keyed_request THEN CASE WHEN is_kept THEN request_state ELSE 'taken' END END,
        CASE WHEN is_keyed_request AND is_kept THEN answer END, answer_serialization,
        CASE WHEN is_keyed_request AND is_kept THEN expires_at END
    FROM {source_rows("dbos_notifications", "destination_uuid")}, LATERAL (
        SELECT consumed AND coalesce(consumed_by_function_id, 0) < point.step AS is_kept,
            request_state IS NOT NULL AND strpos(message_uuid, '::') > 0 AS is_keyed_request
    ) earlier
    WHERE request_state IS NULL OR request_state NOT IN ('open', 'withdrawn')
"""

# The copy is one statement, so it reads one snapshot and never sees half of a step's writes.
_FORK = Statement(
    "fork",
    f"""
    WITH point AS MATERIALIZED (SELECT * FROM {RESTART_POINTS}),
    created AS (
        INSERT INTO dbos_workflow_status (
            workflow_uuid, status, forked_from, creator_xid, name, serialization, attributes,
            subjects, context, priority, application_name, application_version, queue_name,
            queue_partition_key, workflow_timeout_ms, workflow_deadline_epoch_ms, run_key
        )
        SELECT point.id, 'ENQUEUED', point.source, %(creator)s::text, name, serialization,
            attributes, subjects, context, priority, application_name,
            coalesce(%(version)s::text, application_version), coalesce(%(queue)s::text, queue_name),
            coalesce(%(partition)s::text, queue_partition_key), %(timeout_ms)s::bigint,
            %(deadline)s::bigint, {RUN_KEY}
        FROM {source_rows("dbos_workflow_status")}
    ),
    marked AS (
        -- Mark each original as having a fork.
        UPDATE dbos_workflow_status SET was_forked_from = true
        WHERE workflow_uuid = ANY(ARRAY(SELECT source FROM point)) AND NOT was_forked_from
    ),
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
        SELECT point.id, inputs FROM {source_rows("dbos_workflow_input")}
    ),
    steps AS (
        INSERT INTO dbos_operation_outputs (
            workflow_uuid, function_id, function_name, output, error, serialization,
            child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, fingerprint, superseded
        )
        SELECT point.id, function_id, function_name, output, error, serialization,
            child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, fingerprint, superseded
        FROM {source_rows("dbos_operation_outputs")} WHERE function_id < point.step
    ),
    journal AS (
        INSERT INTO dbos_journal (workflow_uuid, number, function_id, entries)
        SELECT point.id, number, function_id, entries
        FROM {source_rows("dbos_journal")} WHERE {KEEPS_JOURNAL}
    ),
    past_events AS (
        INSERT INTO dbos_workflow_events_history (
            workflow_uuid, function_id, key, value, serialization
        )
        SELECT point.id, function_id, key, value, serialization
        FROM {source_rows("dbos_workflow_events_history")} WHERE function_id < point.step
        RETURNING *
    ),
    events AS (
        INSERT INTO dbos_workflow_events (workflow_uuid, key, value, serialization)
        SELECT DISTINCT ON (workflow_uuid, key) workflow_uuid, key, value, serialization
        FROM past_events ORDER BY workflow_uuid, key, function_id DESC
    ),
    streams AS (
        INSERT INTO dbos_streams (workflow_uuid, key, "offset", function_id, value, serialization)
        SELECT point.id, key, row_number() OVER (PARTITION BY point.id, key ORDER BY "offset") - 1,
            function_id, value, serialization
        FROM {source_rows("dbos_streams")} WHERE function_id < point.step AND {keeps_value("old")}
    )
    {COPY_MESSAGES}
    """,
)


def _copy_workflows(
    db: Database, points: list[RestartPoint], changes: Changes, creator: str
) -> None:
    db.run(_FORK, points=points, creator=creator, **asdict(changes))
    db.effects.new_work = True


#: Forks one workflow in the common case, and returns a row if the fork then exists. It leaves a
#: source that is missing, compensated or redacted to the general path, which has the checks.
_FORK_ONE = Function(
    "fork",
    "TABLE (forked bool)",
    f"""
    DECLARE
        may_fork bool;
        restart_at json := json_build_array(json_build_object(
            'source', %(source)s::text, 'id', %(id)s::text, 'step', %(step)s::int
        ));
    BEGIN
        SELECT undo_id IS NULL AND redacted_at IS NULL INTO may_fork FROM dbos_workflow_status
        WHERE workflow_uuid = %(source)s::text FOR UPDATE;
        -- The id is random. If it is taken, an earlier try of this call made the fork.
        IF EXISTS (SELECT FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text) THEN
            RETURN QUERY SELECT true;
        ELSIF may_fork AND NOT EXISTS (
            SELECT FROM dbos_operation_outputs WHERE workflow_uuid = %(source)s::text
                AND function_id < %(step)s::int AND serialization = '{REDACTED}'
        ) THEN
            {inline(_FORK, points="restart_at", creator="NULL", queue="NULL")};
            RETURN QUERY SELECT true;
        END IF;
    END
    """,
)
