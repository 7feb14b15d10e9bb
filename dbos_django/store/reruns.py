"""Running a workflow again from one of its steps: as a fork, or in place by a rewind."""

from dataclasses import asdict, dataclass
from typing import NamedTuple, TypedDict

from ..causes import Bug
from ..status import Reason, StepName
from .db import Db, Statement, among, each
from .published import STREAM_CLOSED


class Landmarks(NamedTuple):
    """The steps of one history that a cut can be placed by."""

    id: str
    last: int | None
    last_failure: int | None
    last_named: int | None
    #: The first step that a compensation covers.
    first_covered: int | None


_LANDMARKS = Statement(
    "landmarks",
    f"""
    -- A programming error that blocks a workflow leaves no checkpoint, so it is after the last.
    SELECT id, last, CASE WHEN (
        SELECT reason = '{Reason.BLOCKED}' AND cause ->> 'code' = '{Bug.code}'
            OR status = 'CANCELLED' AND error_type IS NOT NULL
        FROM dbos_workflow_status WHERE workflow_uuid = id
    ) THEN coalesce(last, 0) + 1 ELSE last_failure END, last_named, (
        SELECT min(function_id) FROM dbos_operation_outputs
        WHERE workflow_uuid = id AND function_id > first_compensation
            AND function_name <> '{StepName.COMPENSATE}'
    )
    FROM {each("ids")} id, LATERAL (
        SELECT max(function_id) AS last,
            max(function_id) FILTER (WHERE error IS NOT NULL) AS last_failure,
            max(function_id) FILTER (WHERE function_name = %(name)s::text) AS last_named,
            min(function_id) FILTER (WHERE function_name = '{StepName.COMPENSATE}')
                AS first_compensation
        FROM dbos_operation_outputs WHERE workflow_uuid = id AND superseded IS NOT TRUE
    ) history
    """,
)


def landmarks(db: Db, ids: list[str], name: str | None) -> dict[str, Landmarks]:
    return {row[0]: Landmarks(*row) for row in db.run(_LANDMARKS, ids=ids, name=name)}


@dataclass(frozen=True, kw_only=True)
class Changes:
    """How the new run differs from the old. None keeps what it had."""

    queue: str | None = None
    partition: str | None = None
    version: str | None = None
    timeout_ms: int | None = None
    deadline: int | None = None
    keep_keys: bool = False


class Cut(TypedDict):
    source: str
    #: The workflow that runs again. For a rewind it is the source.
    id: str
    #: The first step that is not reused.
    step: int


_CUTS = "json_to_recordset(%(cuts)s::json) AS r(source text, id text, step int)"
_IS_CUT = "workflow_uuid = ANY(ARRAY(SELECT id FROM cut))"
_RUN_KEY = "CASE WHEN %(keep_keys)s::bool THEN run_key ELSE gen_random_uuid() END"


def _of_source(table: str, key: str = "workflow_uuid", columns: str = "*") -> str:
    return f"cut, LATERAL (SELECT {columns} FROM {table} WHERE {key} = cut.source OFFSET 0) old"


# One statement, so one snapshot: a source that is running cannot be copied half way through a step.
_FORK = Statement(
    "fork",
    f"""
    WITH cut AS MATERIALIZED (SELECT * FROM {_CUTS}),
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
            %(deadline)s::bigint, {_RUN_KEY}
        FROM {_of_source("dbos_workflow_status")}
    ),
    marked AS (
        UPDATE dbos_workflow_status SET was_forked_from = true
        WHERE workflow_uuid = ANY(ARRAY(SELECT source FROM cut)) AND NOT was_forked_from
    ),
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
        SELECT cut.id, inputs FROM {_of_source("dbos_workflow_input")}
    ),
    steps AS (
        INSERT INTO dbos_operation_outputs (
            workflow_uuid, function_id, function_name, output, error, serialization,
            child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, fingerprint, superseded
        )
        SELECT cut.id, function_id, function_name, output, error, serialization,
            child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, fingerprint, superseded
        FROM {_of_source("dbos_operation_outputs")} WHERE function_id < cut.step
    ),
    past_events AS (
        INSERT INTO dbos_workflow_events_history (
            workflow_uuid, function_id, key, value, serialization
        )
        SELECT cut.id, function_id, key, value, serialization
        FROM {_of_source("dbos_workflow_events_history")} WHERE function_id < cut.step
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
        FROM {_of_source("dbos_streams")} WHERE function_id < cut.step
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
    FROM {_of_source("dbos_notifications", "destination_uuid")}
    """,
)


def fork(db: Db, cuts: list[Cut], changes: Changes, creator: str) -> None:
    db.run(_FORK, cuts=cuts, creator=creator, **asdict(changes))
    db.news.work = True


_RESERVE = Statement(
    "reserve_id", "SELECT pg_advisory_xact_lock(1684172660, hashtext(%(id)s::text))"
)


def reserve(db: Db, id: str) -> None:
    db.run(_RESERVE, id=id)


_CREATORS = Statement(
    "creators",
    f"""
    SELECT workflow_uuid, creator_xid FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
    """,
)


def creators(db: Db, ids: list[str]) -> dict[str, str | None]:
    """Those of the ids that are taken, each with the mark of the call that took it."""
    return dict(db.run(_CREATORS, ids=ids))


# Results, races and management calls name a child too. The first step to name it started it.
_CUT_CHILDREN = Statement(
    "cut_children",
    f"""
    WITH cut AS (SELECT * FROM {_CUTS})
    SELECT child, cut.source FROM cut, LATERAL (
        SELECT child_workflow_id AS child FROM dbos_operation_outputs
        WHERE workflow_uuid = cut.source GROUP BY child HAVING min(function_id) >= cut.step
    ) named
    WHERE cut.source = (
        SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = child
    )
    """,
)


def children_from_cut(db: Db, cuts: list[Cut]) -> dict[str, str]:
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
    WITH cut AS (SELECT * FROM {_CUTS})
    SELECT count(*) FILTER (WHERE child_workflow_id IS NULL), count(child_workflow_id),
        count(*) FILTER (WHERE (
            SELECT status = 'SUCCESS' FROM dbos_workflow_status
            WHERE workflow_uuid = child_workflow_id
        ))
    FROM {_of_source("dbos_operation_outputs")}
    WHERE function_id >= cut.step AND error IS NULL AND superseded IS NOT TRUE AND (
        NOT starts_with(function_name, 'DBOS.')
        OR function_name IN ('{StepName.SEND}', '{StepName.SEND_MANY}')
    )
    """,
)


def repeated(db: Db, cuts: list[Cut]) -> Repeated:
    return Repeated(*db.run(_REPEATED, cuts=cuts)[0])


def _from_cut(table: str, condition: str = "true") -> str:
    """Rows are named by their addresses, since a join with ``cut`` could be planned either way."""
    return f"""
        DELETE FROM {table} WHERE ctid = ANY(ARRAY(
            SELECT old.ctid FROM {_of_source(table, columns="ctid, *")}
            WHERE function_id >= cut.step AND {condition}
        ))
    """


# A stream keeps its values, since readers hold offsets into it.
_REWIND = Statement(
    "rewind",
    f"""
    WITH cut AS MATERIALIZED (SELECT * FROM {_CUTS}),
    steps AS ({_from_cut("dbos_operation_outputs")}),
    attempts AS ({_from_cut("dbos_step_attempts")}),
    past_events AS ({_from_cut("dbos_workflow_events_history")}),
    reopened AS ({_from_cut("dbos_streams", f"value = '{STREAM_CLOSED.text}'")}),
    outputs AS (DELETE FROM dbos_workflow_output WHERE {_IS_CUT}),
    events AS (DELETE FROM dbos_workflow_events WHERE {_IS_CUT}),
    unread AS (
        UPDATE dbos_notifications SET consumed = false, consumed_by_function_id = NULL
        WHERE message_uuid = ANY(ARRAY(
            SELECT message_uuid FROM {_of_source("dbos_notifications", "destination_uuid")}
            WHERE consumed_by_function_id >= cut.step
        ))
    )
    UPDATE dbos_workflow_status SET undo_id = NULL, run_key = {_RUN_KEY},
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


def rewind(db: Db, cuts: list[Cut], changes: Changes) -> None:
    """Cuts the histories of workflows that this transaction has locked and requeued."""
    db.run(_REWIND, cuts=cuts, **asdict(changes))
    db.run(_RESTORE_EVENTS, ids=[cut["id"] for cut in cuts])
