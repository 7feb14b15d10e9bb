"""The statements that commit and discard drafts. ``drafts`` says what a draft is.

Each serves many runs at once, and has the ownership check for each.
"""

from typing import Any

from ..db.functions import Function, inline
from ..db.ownership import NotWritten, Write, checkpoints_exist, owned_by
from ..db.statements import MAY_HAVE_WAITERS, Database, Statement
from .outcomes import STREAM_CLOSED

_MAX_STATEMENT_BYTES = 16 * 1024 * 1024

#: Finds a workflow's root, which is its furthest ancestor that still exists, and the step id under
#: which a descendant's value is stored there. That is the root's latest, so that a fork of the root
#: copies what had been written by its restart point.
FIND_ROOT = Statement(
    "find_root",
    """
    WITH RECURSIVE line AS (
        SELECT workflow_uuid AS id, parent_workflow_id AS parent, created_at, 0 AS height
        FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text
        UNION ALL
        SELECT w.workflow_uuid, w.parent_workflow_id, w.created_at, height + 1 FROM line, LATERAL (
            SELECT * FROM dbos_workflow_status WHERE workflow_uuid = line.parent LIMIT 1
        ) w
        -- A younger workflow has only reused the id of a parent that was deleted.
        WHERE w.created_at <= line.created_at AND height < 100000
    )
    SELECT id, CASE WHEN height = 0 THEN %(step)s::int ELSE coalesce((
        SELECT function_id FROM dbos_operation_outputs WHERE workflow_uuid = id
        ORDER BY function_id DESC LIMIT 1
    ), 0) END
    FROM (SELECT * FROM line ORDER BY height DESC LIMIT 1) root
    """,
)

# Begins a turn of the loops below, for the write ``r``. It locks the rows of the workflows in
# ``streams`` and of the writer, and then checks ownership. It never waits for a row, so the order
# in which it locks them does not matter. Later statements see all that was committed before.
_LOCK_OR_SKIP = f"""
    is_busy := false;
    FOREACH stream IN ARRAY streams || r.id LOOP
        PERFORM FROM dbos_workflow_status WHERE workflow_uuid = stream
        FOR NO KEY UPDATE SKIP LOCKED;
        is_busy := is_busy OR NOT FOUND;
    END LOOP;
    PERFORM FROM dbos_workflow_status w
    WHERE {owned_by("r.id", "r.owner")} AND {checkpoints_exist("r.id", "r.after")};
    IF is_busy OR NOT FOUND THEN
        RETURN QUERY SELECT r.n, CASE WHEN FOUND THEN 'busy' ELSE 'not_owner' END, NULL::text;
        CONTINUE;
    END IF;
"""


def _last_value(key: str) -> str:
    return f"""
        SELECT "offset" + 1, value = '{STREAM_CLOSED.text}' INTO size, is_closed FROM dbos_streams
        WHERE workflow_uuid = stream AND key = {key} ORDER BY "offset" DESC LIMIT 1;
    """


_WRITE_DRAFTS = Function(
    "write_drafts",
    "TABLE (number int, outcome text, changed text)",
    f"""
    DECLARE
        r record; streams text[]; stream text; step_there int; size int; stored int;
        is_busy bool; is_closed bool; is_discarded bool;
    BEGIN
        -- A @transaction step appends without the row's lock, and may stay open. An insert at the
        -- same offset would wait for it, so it fails instead, and the caller tries again later.
        PERFORM set_config('lock_timeout', '5ms', true);
        FOR r IN SELECT * FROM json_to_recordset(%(rows)s::json) AS (
            n int, id text, owner text, after int[], step int, draft bigint, key text,
            to_root bool, caller text, caller_step int, first int, items json
        ) LOOP
            -- A queued step writes to the stream of the workflow that has called it.
            streams := ARRAY[coalesce(r.caller, r.id)];
            step_there := coalesce(r.caller_step, r.step);
            IF r.to_root THEN
                SELECT * INTO stream, step_there
                FROM ({inline(FIND_ROOT, id="streams[1]", step="step_there")}) found;
                streams := ARRAY[stream];
            END IF;
            {_LOCK_OR_SKIP}
            stream := streams[1];
            -- Values are numbered within their draft, so one that is sent twice is stored once.
            SELECT written, discarded_at IS NOT NULL INTO stored, is_discarded
            FROM dbos_stream_drafts WHERE draft = r.draft;
            CONTINUE WHEN is_discarded OR stored >= r.first + json_array_length(r.items);
            {_last_value("r.key")}
            IF is_closed THEN
                RETURN QUERY SELECT r.n, 'closed', NULL::text;
                CONTINUE;
            END IF;
            -- A failover has lost earlier values. The run must end, so that the step runs again.
            IF coalesce(stored, 0) < r.first THEN
                RETURN QUERY SELECT r.n, 'not_owner', NULL::text;
                CONTINUE;
            END IF;
            INSERT INTO dbos_stream_drafts (
                draft, workflow_uuid, function_id, stream_uuid, key, first_offset, written
            ) VALUES (
                r.draft, r.id, r.step, stream, r.key, coalesce(size, 0),
                r.first + json_array_length(r.items)
            ) ON CONFLICT (draft) DO UPDATE SET written = excluded.written;
            INSERT INTO dbos_streams (
                workflow_uuid, key, "offset", function_id, value, serialization, draft
            )
            SELECT stream, r.key, coalesce(size, 0) + row_number() OVER (ORDER BY at) - 1,
                step_there, item ->> 0, item ->> 1, r.draft
            FROM json_array_elements(r.items) WITH ORDINALITY AS given(item, at)
            WHERE r.first + at > coalesce(stored, 0);
            INSERT INTO dbos_wakeups (workflow_uuid)
            SELECT stream FROM dbos_workflow_status w
            WHERE workflow_uuid = stream AND {MAY_HAVE_WAITERS};
            RETURN QUERY SELECT r.n, CASE WHEN FOUND THEN 'watched' ELSE 'written' END, stream;
        END LOOP;
    END
    """,
)


def write_drafts(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Commits the values that are waiting in each row's ``Drafts``."""
    missed: dict[int, NotWritten] = {}
    parts: list[tuple[int, Any, Write]] = []
    size = 0
    for index, row in enumerate(rows):
        if size > _MAX_STATEMENT_BYTES:
            missed[index] = NotWritten.BUSY
            continue
        for draft, part in row["drafts"].unwritten():
            size += sum(len(text) for text, _ in part["items"])
            writer = {"id": row["id"], "owner": row["owner"], "after": row["after"]}
            parts.append((index, draft, part | writer | {"n": len(parts)}))
    outcomes = _run(db, _WRITE_DRAFTS, [part for *_, part in parts]) if parts else {}
    for number, (index, draft, part) in enumerate(parts):
        if (outcome := outcomes.get(number)) in _REFUSALS:
            missed[index] = NotWritten(outcome)
        else:
            count = part["first"] + len(part["items"])
            rows[index]["drafts"].committed(draft, count, is_closed=outcome == "closed")
    return missed


#: PL/pgSQL that discards the draft ``d``, whose stream's workflow must be locked. It uses the
#: variables ``stream``, ``size`` and ``is_closed``.
DISCARD_ONE = f"""
    stream := d.stream_uuid;
    {_last_value("d.key")}
    -- If the attempt closed the stream, it is opened again for the next one.
    DELETE FROM dbos_streams
    WHERE is_closed AND workflow_uuid = stream AND key = d.key AND "offset" = size - 1
        AND draft = d.draft;
    UPDATE dbos_stream_drafts SET discarded_at = coalesce(size - is_closed::int, 0)
    WHERE draft = d.draft;
    UPDATE dbos_streams SET discarded = true
    WHERE workflow_uuid = stream AND key = d.key AND "offset" >= d.first_offset
        AND draft = d.draft;
"""

_DISCARD_DRAFTS = Function(
    "discard_drafts",
    "TABLE (number int, outcome text, changed text)",
    f"""
    DECLARE r record; d record; streams text[]; stream text; size int; is_busy bool; is_closed bool;
    BEGIN
        FOR r IN SELECT * FROM json_to_recordset(%(rows)s::json)
            AS (n int, id text, owner text, after int[], step int)
        LOOP
            streams := ARRAY(
                SELECT stream_uuid FROM dbos_stream_drafts
                WHERE workflow_uuid = r.id AND function_id = r.step AND EXISTS (
                    SELECT FROM dbos_workflow_status WHERE workflow_uuid = stream_uuid OFFSET 0
                )
            );
            {_LOCK_OR_SKIP}
            FOR d IN SELECT * FROM dbos_stream_drafts
                WHERE workflow_uuid = r.id AND function_id = r.step AND discarded_at IS NULL
            LOOP
                {DISCARD_ONE}
                RETURN QUERY SELECT r.n, 'written', stream;
            END LOOP;
        END LOOP;
    END
    """,
)


def discard_drafts(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Discards what earlier attempts of each row's ``step`` have written."""
    outcomes = _run(db, _DISCARD_DRAFTS, [row | {"n": index} for index, row in enumerate(rows)])
    return {index: NotWritten(word) for index, word in outcomes.items() if word in _REFUSALS}


_REFUSALS = {reason.value for reason in NotWritten}


def _run(db: Database, function: Function, rows: list[Write]) -> dict[int, str]:
    outcomes = {}
    for number, outcome, changed in function.run(db, rows=rows):
        outcomes[number] = outcome
        if changed is not None:
            db.effects.changed.append(changed)
            db.effects.new_work |= outcome == "watched"
    return outcomes
