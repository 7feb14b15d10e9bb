"""Appends values to streams, and closes them."""

from typing import Any

from ... import arguments, forks, serialization
from ...db.django_connection import engine_connection, in_transaction
from ...db.statements import Database
from ...engine import operations
from ...engine.batched_calls import BatchedCall, BatchedForm
from ...engine.draft_writes import FIND_ROOT
from ...engine.drafts import Draft, Drafts, closed_error
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...engine.outcomes import STREAM_CLOSED
from ...engine.scope import RunningStep
from ...errors import StepTimeout
from ...serialization import Payload
from ...status import StepName
from ..publishing import Publisher, publisher_of, statements_for


def _last_value(id: str, key: str) -> str:
    return f"""
        SELECT "offset", value = '{STREAM_CLOSED.text}' AS closed FROM dbos_streams
        WHERE workflow_uuid = {id} AND key = {key} ORDER BY "offset" DESC LIMIT 1
    """


async def _write_stream(
    call: DurableCall, key: str, value: Any, *, root: bool = False, keep: bool = False
) -> None:
    """Appends a value to the workflow's stream or, with ``root``, to its furthest ancestor's.

    If a step runs again, the values of its earlier attempts are discarded, except for those that
    were written with ``keep``.
    """
    payload = serialization.round_trip(value)[0]
    await _append(call, StepName.WRITE_STREAM, key, payload, root, arguments.flag(keep, "keep"))


async def _close_stream(call: DurableCall, key: str, *, root: bool = False) -> None:
    """Closes a stream, which tells its readers that no more values will come."""
    await _append(call, StepName.CLOSE_STREAM, key, STREAM_CLOSED, root, keep=False)


async def _append(
    call: DurableCall, name: str, key: str, value: Payload, root: bool, keep: bool
) -> None:
    by = publisher_of(call)
    key, root = arguments.name(key, "stream key"), arguments.flag(root, "root")
    draft = None
    # The values of a @transaction step need no draft, since they roll back with a failed attempt.
    if (step := call.scope) is not None and not (keep or step.transactional or step.over):
        if step.is_abandoned:
            raise StepTimeout(f"The workflow has gone on without this attempt of {step.name}.")
        draft = Drafts.of(step).draft(key, to_root=root)
        if name == StepName.WRITE_STREAM and _can_batch(call, step):
            await _add_to_batch(call, step, draft, value)
            return

    # A queued step's drafts are recorded for its job, which is what runs the next attempt.
    author = (step.run.id, step.step_id) if step else (None, None)

    def work(db: Database) -> None:
        is_appended = _insert_value(db, by, key, value, root=root, draft=draft, author=author)
        if not is_appended and name == StepName.WRITE_STREAM:
            raise closed_error(key)

    values = {"target": by.id, "key": key, "value": value.text, "value_format": value.format}
    await operations.write(
        call, name, work, batched=None if root else BatchedCall(_APPEND_IN_BATCH, values)
    )
    if draft is not None and name == StepName.CLOSE_STREAM:
        draft.is_closed = True  # So that a later write fails at once, and not in the background.


def _can_batch(call: DurableCall, step: RunningStep) -> bool:
    """A value that is written inside ``atomic()`` belongs to that transaction instead."""
    if not step.run.host.batches_writes or forks.is_child_of_executor:
        return False
    return call.is_async or not in_transaction(engine_connection())


async def _add_to_batch(call: DurableCall, step: RunningStep, draft: Draft, value: Payload) -> None:
    if step.run.lost:
        raise step.run.lose()
    drafts = Drafts.of(step)
    if not draft.is_closed and drafts.add(draft, value):
        await drafts.flush(is_async=call.is_async)
    if draft.is_closed:
        drafts.error = None  # The step is told now, and may carry on.
        raise closed_error(draft.key)


_APPEND = statements_for(
    "append_to_stream",
    f"""
    last AS MATERIALIZED ({_last_value("%(id)s::text", "%(key)s::text")}),
    appended AS (
        INSERT INTO dbos_streams (
            workflow_uuid, key, "offset", function_id, value, serialization, draft
        )
        SELECT id, %(key)s::text, coalesce((SELECT "offset" + 1 FROM last), 0), %(step)s::int,
            %(text)s::text, %(format)s::text, %(draft)s::bigint
        FROM writer WHERE (SELECT closed FROM last) IS NOT TRUE
        ON CONFLICT DO NOTHING RETURNING "offset"
    ),
    drafted AS (
        INSERT INTO dbos_stream_drafts (
            draft, workflow_uuid, function_id, stream_uuid, key, first_offset
        )
        SELECT %(draft)s::bigint, %(author)s::text, %(author_step)s::int, %(id)s::text,
            %(key)s::text, "offset"
        FROM appended WHERE %(draft)s::bigint IS NOT NULL
        ON CONFLICT DO NOTHING
    )
    SELECT watched, (SELECT closed FROM last), EXISTS (SELECT FROM appended) FROM writer
    """,
)


def _insert_value(
    db: Database,
    by: Publisher,
    key: str,
    value: Payload,
    *,
    root: bool = False,
    draft: Draft | None = None,
    author: tuple[str | None, int | None] = (None, None),
) -> bool:
    """Appends a value. Returns False if the stream is closed."""
    id, step = by.id, by.step
    if root:
        # There is no row if the writer has been deleted. The ownership check then ends its run.
        [(id, step)] = db.run(FIND_ROOT, id=id, step=step) or [(id, step)]
    db.effects.changed.append(id)
    parameters = value._asdict() | {
        "draft": draft and draft.id,
        "author": author[0],
        "author_step": author[1],
    }
    # If the statement had to wait for another writer's lock, it has read a stale last offset and
    # inserts nothing. It is then run again.
    while rows := db.run(_APPEND[by.locks_row], id=id, step=step, key=key, **parameters):
        watched, closed, appended = rows[0]
        db.effects.new_work |= watched
        if closed or appended:
            return bool(appended)
    return True


# If another writer has taken the offset meanwhile, the insert fails and the call is declined.
_APPEND_IN_BATCH = BatchedForm(
    "append_in_batch",
    "target text, key text, value text, value_format text",
    checks=f"""
        SELECT owned.*, closed IS NOT TRUE AS is_plain, watched AS wakes,
            coalesce(last."offset" + 1, 0) AS next_offset
        FROM owned LEFT JOIN LATERAL ({_last_value("owned.id", "owned.key")}) last ON true
    """,
    writes="""
    appended AS (
        INSERT INTO dbos_streams (workflow_uuid, key, "offset", function_id, value, serialization)
        SELECT id, key, next_offset, step, value, value_format FROM calls
    )
    """,
)


write_stream, awrite_stream = sync_form(_write_stream), async_form(_write_stream)
close_stream, aclose_stream = sync_form(_close_stream), async_form(_close_stream)
