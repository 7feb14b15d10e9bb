"""Creating workflows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, TypedDict

from ...db.statements import STATE, Database, Statement
from ...engine.checkpoints import OWNED, CallCheckpoint, checkpoint_of

_BATCH_ROWS = 2000
_BATCH_BYTES = 16 * 1024 * 1024


class New(TypedDict):
    id: str
    inputs: str
    format: str


@dataclass(slots=True, kw_only=True)
class Common:
    """What the workflows of one call share."""

    name: str
    queue: str
    #: Marks the call's own rows, so that it knows them after a commit whose answer was lost.
    creator: str | None = None
    partition: str | None = None
    priority: int | None = None
    dedup_key: str | None = None
    delay_ms: int | None = None
    delay_until: int | None = None
    timeout_ms: int | None = None
    deadline: int | None = None
    debounced: bool | None = None
    max_wait_ms: int | None = None
    parent: str | None = None
    schedule: str | None = None
    app_name: str | None = None
    #: These three are JSON text.
    attributes: str | None = None
    subjects: str | None = None
    context: str | None = None


# For each optional field, the column that it fills and the expression that fills it.
_OPTIONAL = {
    "creator": ("creator_xid", "%(creator)s::text"),
    "partition": ("queue_partition_key", "%(partition)s::text"),
    "priority": ("priority", "%(priority)s::int"),
    "dedup_key": ("deduplication_id", "%(dedup_key)s::text"),
    "delay_ms": ("delay_until_epoch_ms", "dbos_now() + %(delay_ms)s::bigint"),
    "delay_until": ("delay_until_epoch_ms", "%(delay_until)s::bigint"),
    "timeout_ms": ("workflow_timeout_ms", "%(timeout_ms)s::bigint"),
    "deadline": ("workflow_deadline_epoch_ms", "%(deadline)s::bigint"),
    "debounced": ("is_debounced", "%(debounced)s::bool"),
    "max_wait_ms": ("debounce_deadline_epoch_ms", "dbos_now() + %(max_wait_ms)s::bigint"),
    "parent": ("parent_workflow_id", "%(parent)s::text"),
    "schedule": ("schedule_name", "%(schedule)s::text"),
    "app_name": ("application_name", "%(app_name)s::text"),
    "attributes": ("attributes", "%(attributes)s::jsonb"),
    "subjects": ("subjects", "%(subjects)s::jsonb"),
    "context": ("context", "%(context)s::text"),
}


@cache
def _insert(given: tuple[str, ...], form: Literal["one", "many", "child"]) -> Statement:
    """As short as it can be, because a view's connection parses and plans it for each start."""
    delayed = "delay_ms" in given or "delay_until" in given
    shape = sum(1 << index for index, field in enumerate(_OPTIONAL) if field in given)
    columns = "".join(f", {_OPTIONAL[field][0]}" for field in given)
    common = f"%(name)s::text, %(queue)s::text, '{'DELAYED' if delayed else 'ENQUEUED'}'"
    common += "".join(f", {_OPTIONAL[field][1]}" for field in given)
    before = after = ""
    rows = f"SELECT %(id)s::text, %(format)s::text, {common}"
    inputs = "SELECT workflow_uuid, %(inputs)s::text FROM created"
    if form == "many":
        before = """given AS (
            SELECT * FROM json_to_recordset(%(rows)s::json) AS r(id text, inputs text, format text)
        ),"""
        rows = f"SELECT id, format, {common} FROM given"
        inputs = "SELECT id, inputs FROM given WHERE id IN (SELECT * FROM created) IS TRUE"
    elif form == "child":
        before, after = f"{OWNED},", f", {checkpoint_of('created', child='workflow_uuid')}"
        # The conflict alone would wait for whoever holds an earlier run's child of this id.
        rows += """ FROM owned WHERE NOT EXISTS (
            SELECT FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text
        )"""
    return Statement(
        f"start_{form}_{shape:x}",
        f"""
        WITH {before} created AS (
            INSERT INTO dbos_workflow_status (
                workflow_uuid, serialization, name, queue_name, status {columns}
            )
            {rows} ON CONFLICT DO NOTHING RETURNING workflow_uuid
        ){after}
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs) {inputs} RETURNING workflow_uuid
        """,
    )


def insert(
    db: Database, common: Common, rows: list[New], call_checkpoint: CallCheckpoint | None = None
) -> set[str]:
    """Returns the ids that it created. A taken id or deduplication key is no error.

    With ``call_checkpoint``, it creates one child and its parent's checkpoint, or neither.
    """
    given = {field: value for field in _OPTIONAL if (value := getattr(common, field)) is not None}
    many = len(rows) > 1
    statement = _insert(tuple(given), "many" if many else "child" if call_checkpoint else "one")
    given |= {"name": common.name, "queue": common.queue, **(call_checkpoint or {})}
    db.effects.work = True
    if not many:
        return {id for (id,) in db.run(statement, **rows[0], **given)}
    return {id for batch in _batches(rows) for (id,) in db.run(statement, rows=batch, **given)}


def _batches(rows: list[New]) -> Iterator[list[New]]:
    start = size = 0
    for index, row in enumerate(rows):
        if index - start == _BATCH_ROWS or size > _BATCH_BYTES:
            yield rows[start:index]
            start, size = index, 0
        size += len(row["inputs"])
    yield rows[start:]


class Holder(NamedTuple):
    id: str
    name: str
    creator: str | None


_HOLDER = Statement(
    "holder",
    """
    SELECT * FROM (
        -- The lock keeps retention off an ended workflow until the handle to it is on record.
        SELECT workflow_uuid, name, creator_xid FROM dbos_workflow_status
        WHERE workflow_uuid = %(id)s::text FOR KEY SHARE
    ) by_id
    UNION ALL
    SELECT workflow_uuid, name, creator_xid FROM dbos_workflow_status
    WHERE queue_name = %(queue)s::text AND deduplication_id = %(key)s::text
    """,
)


def holder(db: Database, common: Common, id: str) -> Holder | None:
    """Who has the id or, failing that, the deduplication key."""
    found = [
        Holder(*row) for row in db.run(_HOLDER, id=id, queue=common.queue, key=common.dedup_key)
    ]
    return min(found, key=lambda holder: holder.id != id, default=None)


_BOUNCE = Statement(
    "bounce",
    f"""
    WITH pushed AS (
        UPDATE dbos_workflow_status w SET
            serialization = %(format)s::text, updated_at = dbos_now(), context = %(context)s::text,
            delay_until_epoch_ms =
                least(dbos_now() + %(period)s::bigint, debounce_deadline_epoch_ms),
            -- Erasure must find the workflow by the subjects of the arguments that it now holds.
            subjects = coalesce(%(subjects)s::jsonb, subjects)
        WHERE workflow_uuid = %(id)s::text AND {STATE} = 'DELAYED'
        RETURNING workflow_uuid
    ),
    -- Only a stock client's resume leaves the key on a workflow that is no longer waiting.
    freed AS (
        UPDATE dbos_workflow_status w SET deduplication_id = NULL
        WHERE workflow_uuid = %(id)s::text AND {STATE} <> 'DELAYED'
    )
    UPDATE dbos_workflow_input SET inputs = %(inputs)s::text
    WHERE workflow_uuid = (SELECT * FROM pushed)
    RETURNING true
    """,
)


def bounce(db: Database, id: str, common: Common, new: New) -> bool:
    """Gives a waiting debounced workflow new arguments and more time. False if it has left."""
    return bool(
        db.run(
            _BOUNCE,
            id=id,
            inputs=new["inputs"],
            format=new["format"],
            period=common.delay_ms,
            context=common.context,
            subjects=common.subjects,
        )
    )
