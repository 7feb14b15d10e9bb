"""Overwrites payloads. A column that can hold a user's data must be cleared here.

A payload's row stays. Its text becomes a fixed mark and its format ``redacted``, which nothing can
decode, so no reader takes it for a value. An error keeps the name of its class.
"""

from collections.abc import Callable

from ...db.statements import Database, Statement, among, keyed
from ...engine.outcomes import STREAM_CLOSED
from ...serialization.formats import REDACTED, REDACTED_TEXT, REDACTED_WORD
from ...status import EXCLUSIVE_QUEUE
from .holders import Copy

#: An app that stores payloads of its own adds a function to this list when it is ready. That is
#: given the ids of locked workflows, in the transaction that redacts them.
clearers: list[Callable[[Database, list[str]], None]] = []


def value(column: str) -> str:
    """Returns the assignment that overwrites a value, if there is one."""
    return f"{column} = CASE WHEN {column} IS NOT NULL THEN '{REDACTED_TEXT}' END"


# The name is not found in an error that a custom serializer has encoded.
_ERROR = rf"""
    error = CASE WHEN error IS NOT NULL THEN '{{"name":"' || coalesce(
        substring(left(error, 300) FROM '^\{{"name":"(\w+)"'), 'Error'
    ) || '","message":"{REDACTED_WORD}"}}' END
"""
_FORMAT = f"serialization = '{REDACTED}'"
_IS_INTACT = f"serialization IS DISTINCT FROM '{REDACTED}'"
_IS_CHOSEN = f"workflow_uuid = {among('ids')}"

_CLEAR_RESULTS = Statement(
    "clear_results",
    f"""
    WITH cleared AS (
        UPDATE dbos_workflow_output SET {value("output")}, {_ERROR}, {_FORMAT}
        WHERE {_IS_CHOSEN} AND {_IS_INTACT}
    )
    SELECT workflow_uuid FROM dbos_workflow_output
    WHERE {_IS_CHOSEN} AND {_IS_INTACT} AND (error IS NOT NULL OR output <> 'null')
    """,
)


def clear_results(db: Database, ids: list[str]) -> list[str]:
    """Overwrites results and errors. Returns the ids of those that held more than None."""
    return [id for (id,) in db.run(_CLEAR_RESULTS, ids=ids)]


_CLEAR_COPIES = Statement(
    "clear_copies",
    f"""
    WITH copy AS (SELECT * FROM json_to_recordset(%(copies)s::json) AS r(id text, step int)),
    attempts AS (
        UPDATE dbos_step_attempts SET {_ERROR}, {_FORMAT} FROM copy
        WHERE workflow_uuid = {keyed("copy.id")} AND function_id = {keyed("copy.step")}
            AND error IS NOT NULL AND {_IS_INTACT}
    )
    UPDATE dbos_operation_outputs SET {value("output")}, {_ERROR}, {_FORMAT} FROM copy
    WHERE workflow_uuid = {keyed("copy.id")} AND function_id = {keyed("copy.step")} AND {_IS_INTACT}
    RETURNING workflow_uuid
    """,
)


def clear_copies(db: Database, copies: list[Copy]) -> list[str]:
    """Overwrites single checkpoints, and returns the workflows that had them."""
    return list({id for (id,) in db.run(_CLEAR_COPIES, copies=copies)}) if copies else []


# A fingerprint is a hash of a call's arguments, which could confirm a guess at them. The journal
# has no payloads, but serves only a replay.
_CLEAR_EVERYTHING_ELSE = Statement(
    "clear_payloads",
    f"""
    WITH inputs AS (
        -- Stock DBOS clients expect the envelope, and without it would show no arguments.
        UPDATE dbos_workflow_input SET inputs = '{{"positionalArgs":[{REDACTED_TEXT}]}}'
        WHERE {_IS_CHOSEN}
    ),
    steps AS (
        UPDATE dbos_operation_outputs
        SET {value("output")}, {_ERROR}, fingerprint = NULL,
            serialization = CASE WHEN coalesce(output, error) IS NOT NULL THEN '{REDACTED}' END
        WHERE {_IS_CHOSEN} AND ({_IS_INTACT} OR fingerprint IS NOT NULL)
    ),
    attempts AS (
        UPDATE dbos_step_attempts SET {_ERROR}, {_FORMAT}, fingerprint = NULL WHERE {_IS_CHOSEN}
    ),
    journal AS (DELETE FROM dbos_journal WHERE {_IS_CHOSEN}),
    messages AS (
        UPDATE dbos_notifications SET {value("message")}, {_FORMAT}, {value("answer")},
            answer_serialization = '{REDACTED}'
        WHERE destination_uuid = {among("ids")} AND {_IS_INTACT}
    ),
    events AS (
        UPDATE dbos_workflow_events SET {value("value")}, {_FORMAT}
        WHERE {_IS_CHOSEN} AND {_IS_INTACT}
    ),
    past_events AS (
        UPDATE dbos_workflow_events_history SET {value("value")}, {_FORMAT}
        WHERE {_IS_CHOSEN} AND {_IS_INTACT}
    ),
    streams AS (
        UPDATE dbos_streams SET {value("value")}, {_FORMAT}
        WHERE {_IS_CHOSEN} AND {_IS_INTACT} AND value <> '{STREAM_CLOSED.text}'
    )
    UPDATE dbos_workflow_status SET redacted_at = coalesce(redacted_at, (SELECT dbos_now())),
        {_FORMAT}, attributes = NULL, context = NULL, cause = NULL, detail = NULL,
        deduplication_id = NULL, former_deduplication_id = NULL,
        -- The key of an exclusive workflow's lock names a model instance, as a subject does.
        queue_partition_key =
            CASE WHEN queue_name = '{EXCLUSIVE_QUEUE}' THEN queue_partition_key END
    WHERE {_IS_CHOSEN}
    """,
)


def clear_everything_else(db: Database, ids: list[str]) -> None:
    """Overwrites all but the results of locked workflows, and marks the workflows as redacted."""
    if ids:
        db.run(_CLEAR_EVERYTHING_ELSE, ids=ids)
        for clear in clearers:
            clear(db, ids)
