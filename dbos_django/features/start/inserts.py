"""The SQL that creates workflows, and finds the one that is in a new workflow's way.

A workflow cannot be created if another has its id, or has its deduplication key on the same queue.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, NotRequired, TypedDict

from ...db.functions import Function
from ...db.statements import STATUS_NO_INDEX, Database, Statement
from ...engine.checkpoints import OWNED, CallCheckpoint, checkpoint_of

# A larger start_many() is split into several statements.
_BATCH_ROWS = 2000
_BATCH_BYTES = 16 * 1024 * 1024


class NewWorkflow(TypedDict):
    """One workflow to create: its id, and its serialized arguments with their format."""

    id: str
    inputs: str
    format: str
    #: These depend on its arguments, and take the place of the shared fields of the same names.
    subjects: NotRequired[str]
    partition: NotRequired[str]


@dataclass(slots=True, kw_only=True)
class SharedFields:
    """The values that are the same for all the workflows of one call."""

    name: str
    queue: str
    #: A random string that identifies this call of ``start``. If the connection breaks during the
    #: commit and the call is sent again, it tells the call's own row from another caller's.
    call_token: str | None = None
    partition: str | None = None
    priority: int | None = None
    dedup_key: str | None = None
    #: Each ``_ms`` field is a duration. ``delay_until`` and ``deadline`` are epoch milliseconds.
    delay_ms: int | None = None
    delay_until: int | None = None
    timeout_ms: int | None = None
    deadline: int | None = None
    debounced: bool | None = None
    max_wait_ms: int | None = None
    parent: str | None = None
    schedule: str | None = None
    app_name: str | None = None
    call_id: str | None = None
    #: With a reason, the workflows are ``DELAYED`` until something queues them.
    reason: str | None = None
    #: These three are JSON text. ``subjects`` lists the model instances that the workflow is about,
    #: and ``context`` is what the ``CONTEXT`` hooks captured.
    attributes: str | None = None
    subjects: str | None = None
    context: str | None = None


# For each optional field, the column that it fills and the expression that fills it.
_OPTIONAL = {
    "call_token": ("creator_xid", "%(call_token)s::text"),
    "partition": ("queue_partition_key", "%(partition)s::text"),
    "priority": ("priority", "coalesce(%(priority)s::int, 0)"),
    "dedup_key": ("deduplication_id", "%(dedup_key)s::text"),
    "delay_ms": ("delay_until_epoch_ms", "dbos_now() + %(delay_ms)s::bigint"),
    "delay_until": ("delay_until_epoch_ms", "%(delay_until)s::bigint"),
    "timeout_ms": ("workflow_timeout_ms", "%(timeout_ms)s::bigint"),
    "deadline": ("workflow_deadline_epoch_ms", "%(deadline)s::bigint"),
    "debounced": ("is_debounced", "coalesce(%(debounced)s::bool, false)"),
    "max_wait_ms": ("debounce_deadline_epoch_ms", "dbos_now() + %(max_wait_ms)s::bigint"),
    "parent": ("parent_workflow_id", "%(parent)s::text"),
    "schedule": ("schedule_name", "%(schedule)s::text"),
    "app_name": ("application_name", "%(app_name)s::text"),
    "attributes": ("attributes", "%(attributes)s::jsonb"),
    "subjects": ("subjects", "%(subjects)s::jsonb"),
    "context": ("context", "%(context)s::text"),
    "call_id": ("call_id", "%(call_id)s::text"),
    "reason": ("reason", "%(reason)s::text"),
}
# A project's data migration may start a workflow when only our first migration has been applied, so
# an ordinary start names no later column.
_ORDINARY = [field for field in _OPTIONAL if field not in ("call_id", "reason")]


def _insert_workflows(
    fields: Iterable[str],
    id: str,
    format: str,
    source: str = "",
    columns: Mapping[str, str] | None = None,
    **own: str,
) -> str:
    """Returns the INSERT into ``dbos_workflow_status``, which sets these optional fields.

    ``own`` has the expressions for the fields that a workflow may have its own value for, and
    ``columns`` those for any further columns.
    """
    values: dict[str, str] = {}
    for field in fields:
        column, value = _OPTIONAL[field]
        value = f"coalesce({own[field]}, {value})" if field in own else value
        values[column] = f"coalesce({values[column]}, {value})" if column in values else value
    delay, reason = (values.get(column, "NULL") for column in ("delay_until_epoch_ms", "reason"))
    is_due = f"{delay} IS NULL AND {reason} IS NULL"
    values |= {
        "workflow_uuid": id,
        "serialization": format,
        "name": "%(name)s::text",
        "queue_name": "%(queue)s::text",
        "status": f"CASE WHEN {is_due} THEN 'ENQUEUED' ELSE 'DELAYED' END",
        **(columns or {}),
    }
    return f"""
        INSERT INTO dbos_workflow_status ({", ".join(values)})
        SELECT {", ".join(values.values())} {source}
        ON CONFLICT DO NOTHING
    """


def _start_one(name: str, fields: Iterable[str]) -> Function:
    """Returns a function that creates one workflow, and returns whether it did."""
    return Function(
        name,
        "bool",
        f"""
        BEGIN
            {_insert_workflows(fields, "%(id)s::text", "%(format)s::text")};
            IF FOUND THEN
                INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
                VALUES (%(id)s::text, %(inputs)s::text);
            END IF;
            RETURN FOUND;
        END
        """,
        searches=False,
    )


# Postgres spends time on each parameter even if it is NULL, above all on a new connection. So the
# usual start has a function with only these fields.
_USUAL = ("call_token", "partition", "dedup_key", "parent", "app_name", "subjects", "context")
_START_ONE = _start_one("start_one", _USUAL)
_START_WITH_OPTIONS = _start_one("start_with_options", _ORDINARY)


def _start_many(name: str, fields: Iterable[str]) -> Function:
    own = {"subjects": "given.subjects::jsonb", "partition": "given.partition"}
    # The column's default asks for random bytes once for each row, which can take a fifth of the
    # statement's time. ``noise`` has 16 of them for each row, in hex.
    noise = "(SELECT decode(%(noise)s::text, 'hex'))"
    columns = {"run_key": f"encode(substr({noise}, 16 * number::int - 15, 16), 'hex')::uuid"}
    return Function(
        name,
        "TABLE (created_id text)",
        f"""
        BEGIN
            RETURN QUERY
            WITH given AS (
                SELECT * FROM ROWS FROM (
                    json_to_recordset(%(rows)s::json)
                        AS (id text, inputs text, format text, subjects text, partition text)
                ) WITH ORDINALITY AS r(id, inputs, format, subjects, partition, number)
            ),
            created AS (
                {_insert_workflows(fields, "id", "format", "FROM given", columns, **own)}
                RETURNING workflow_uuid
            )
            INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
            -- IS TRUE makes the IN one hashed lookup, not a join that could be a nested loop.
            SELECT id, inputs FROM given WHERE id IN (SELECT * FROM created) IS TRUE
            RETURNING workflow_uuid;
        END
        """,
    )


_START_MANY = _start_many("start_many", _ORDINARY)
_START_FOR_CALL = _start_many("start_for_call", _OPTIONAL)


def child_statement(
    name: str,
    fields: tuple[str, ...],
    *,
    columns: Mapping[str, str] | None = None,
    condition: str = "true",
    returning: str = "workflow_uuid",
) -> Statement:
    """Returns a statement that creates a child and its parent's checkpoint, or neither."""
    # An earlier run of the parent may have left a child with this id. ON CONFLICT alone would
    # wait for whoever has locked that child.
    source = f"""
        FROM owned
        WHERE NOT EXISTS (SELECT FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text)
            AND {condition}
    """
    # A worker prepares statements by name, so each set of fields needs its own name. The
    # suffix has one bit for each field that is set.
    field_bits = sum(1 << index for index, field in enumerate(_OPTIONAL) if field in fields)
    return Statement(
        f"{name}_{field_bits:x}",
        f"""
        WITH {OWNED},
        created AS (
            {_insert_workflows(fields, "%(id)s::text", "%(format)s::text", source, columns)}
            RETURNING {returning}
        ),
        {checkpoint_of("created", child="workflow_uuid")},
        with_inputs AS (
            INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
            SELECT workflow_uuid, %(inputs)s::text FROM created
        )
        SELECT * FROM created
        """,
    )


@cache
def _start_child(fields: tuple[str, ...]) -> Statement:
    return child_statement("start_child", fields)


def _values(shared: SharedFields) -> dict[str, Any]:
    optional = {field: v for field in _OPTIONAL if (v := getattr(shared, field)) is not None}
    return {"name": shared.name, "queue": shared.queue, **optional}


def child_values(
    shared: SharedFields, child: NewWorkflow
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Returns the optional fields that a child has, and the values for its statement."""
    values = _values(shared) | child
    return tuple(field for field in _OPTIONAL if field in values), values


def insert(
    db: Database,
    shared: SharedFields,
    rows: list[NewWorkflow],
    call_checkpoint: CallCheckpoint | None = None,
) -> set[str]:
    """Creates workflows and returns their ids. It skips one whose id or ``dedup_key`` is taken.

    With ``call_checkpoint``, it creates one child and its parent's checkpoint, or neither.
    """
    db.effects.new_work = True
    if call_checkpoint:
        fields, values = child_values(shared, *rows)
        return {id for (id,) in db.run(_start_child(fields), **(values | call_checkpoint))}
    given = _values(shared)
    if len(rows) == 1 and shared.call_id is None:
        (row,) = rows
        function = _START_ONE if given.keys() <= _START_ONE.types.keys() else _START_WITH_OPTIONS
        [(was_created,)] = function.run(db, **(given | {**row}))
        return {row["id"]} if was_created else set()
    function = _START_MANY if shared.call_id is None else _START_FOR_CALL
    return {
        id
        for batch in batches(rows)
        for (id,) in function.run(db, rows=batch, noise=os.urandom(16 * len(batch)).hex(), **given)
    }


def insert_as_they_come(db: Database, shared: SharedFields, rows: Iterable[NewWorkflow]) -> int:
    """Creates workflows with only one batch of them in memory, and returns how many it created."""
    return sum(len(insert(db, shared, batch)) for batch in batches(rows))


def batches(rows: Iterable[NewWorkflow]) -> Iterator[list[NewWorkflow]]:
    """Splits rows into batches that each fit one statement."""
    batch: list[NewWorkflow] = []
    size = 0
    for row in rows:
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += len(row["inputs"])
    if batch:
        yield batch


class Existing(NamedTuple):
    """A workflow that already has the id or the deduplication key that a start asked for."""

    id: str
    name: str
    call_token: str | None


_FIND_EXISTING = Statement(
    "find_existing",
    """
    SELECT * FROM (
        -- The lock stops retention from deleting an ended workflow before the caller has saved
        -- the checkpoint that refers to it.
        SELECT workflow_uuid, name, creator_xid FROM dbos_workflow_status
        WHERE workflow_uuid = %(id)s::text FOR KEY SHARE
    ) by_id
    UNION ALL
    SELECT workflow_uuid, name, creator_xid FROM dbos_workflow_status
    WHERE queue_name = %(queue)s::text AND deduplication_id = %(key)s::text
    """,
)


def find_existing(db: Database, shared: SharedFields, id: str) -> Existing | None:
    """Returns the workflow that has the id or, if none does, the one with the deduplication key."""
    rows = db.run(_FIND_EXISTING, id=id, queue=shared.queue, key=shared.dedup_key)
    return min(map(Existing._make, rows), key=lambda found: found.id != id, default=None)


_EXTEND_DEBOUNCE = Statement(
    "extend_debounce",
    f"""
    WITH extended AS (
        UPDATE dbos_workflow_status w SET
            serialization = %(format)s::text, updated_at = dbos_now(), context = %(context)s::text,
            delay_until_epoch_ms =
                least(dbos_now() + %(period)s::bigint, debounce_deadline_epoch_ms),
            -- The subjects go with the new arguments, so that erasing a subject finds them.
            subjects = coalesce(%(subjects)s::jsonb, subjects)
        WHERE workflow_uuid = %(id)s::text AND {STATUS_NO_INDEX} = 'DELAYED'
        RETURNING workflow_uuid
    ),
    -- A stock DBOS client's resume can leave the key on a workflow that is no longer waiting.
    -- Free it, so that the caller's next insert succeeds.
    freed AS (
        UPDATE dbos_workflow_status w SET deduplication_id = NULL
        WHERE workflow_uuid = %(id)s::text AND {STATUS_NO_INDEX} <> 'DELAYED'
    )
    UPDATE dbos_workflow_input SET inputs = %(inputs)s::text
    WHERE workflow_uuid = (SELECT * FROM extended)
    RETURNING true
    """,
)


def extend_debounce(db: Database, id: str, shared: SharedFields, new: NewWorkflow) -> bool:
    """Gives a debounced workflow new arguments and more time. False if it no longer waits."""
    return bool(
        db.run(
            _EXTEND_DEBOUNCE,
            id=id,
            inputs=new["inputs"],
            format=new["format"],
            period=shared.delay_ms,
            context=shared.context,
            subjects=new.get("subjects", shared.subjects),
        )
    )
