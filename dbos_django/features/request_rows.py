"""Stores requests and their answers. ``features.requests`` has the public calls.

A request is a message, so it is a row of ``dbos_notifications``, and ``recv`` takes it like any
other. The row also holds the answer, and ``request_state`` says how far the request has got:

    open -> taken -> replied or rejected -> forgotten
         -> withdrawn

Taking and withdrawing both update an open row, so its lock decides which of them happens.

``expires_at`` is when the row stops being needed. An open request cannot be taken after it, even if
the caller has died and so cannot withdraw it. For any other, ``continue_as_new`` drops what the row
holds once that time has passed. A missing row therefore never proves that a request was not taken.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..db.functions import Function
from ..db.statements import LIVE, Database
from ..engine.outcomes import Outcome
from ..serialization.classes import stored_in
from ..status import RequestState
from .publishing import statements_for

#: How long the answer to a request with an idempotency key is kept after it was last read.
KEEP_FOR_REPEATS_MS = 24 * 3600 * 1000
#: How long an answer, or a request that has timed out, is kept for a caller that has not yet seen
#: it, such as a workflow on a paused queue.
KEEP_UNREAD_MS = 30 * KEEP_FOR_REPEATS_MS


@stored_in("dbos_django.calls.requests")
@dataclass(frozen=True)
class Question:
    """A question is the message that ``ask`` sends: the value, and what a reply must name."""

    value: Any
    key: str
    #: Whether ``key`` is the caller's idempotency key.
    keyed: bool


def row_id(workflow_id: str, key: str, *, keyed: bool) -> str:
    """Returns the primary key of a request's row, which is made as for any other message."""
    return f"{key}::{workflow_id}" if keyed else key


# Asking


# The row is read first, so that asking again never waits for a transaction that is replying.
_ASK = Function(
    "ask",
    "TABLE (is_live bool, fits bool)",
    f"""
    DECLARE
        due bigint := coalesce(%(moment)s::bigint, dbos_now() + %(span)s::bigint);
        earlier record;
    BEGIN
        SELECT status IN {LIVE} INTO is_live FROM dbos_workflow_status
        WHERE workflow_uuid = %(id)s::text FOR KEY SHARE;
        SELECT topic, request_state INTO earlier FROM dbos_notifications
        WHERE message_uuid = %(row)s::text;
        fits := NOT FOUND OR earlier.request_state IS NOT NULL AND earlier.topic = %(topic)s::text;
        IF is_live AND fits AND coalesce(earlier.request_state IN ('open', 'withdrawn'), true) THEN
            -- An earlier request that was never taken and no longer can be is replaced by this one.
            INSERT INTO dbos_notifications AS n (
                message_uuid, destination_uuid, topic, message, serialization, request_state,
                expires_at
            )
            VALUES (
                %(row)s::text, %(id)s::text, %(topic)s::text, %(text)s::text, %(format)s::text,
                'open', due
            )
            ON CONFLICT (message_uuid) DO UPDATE SET
                message = excluded.message, serialization = excluded.serialization,
                consumed = false, request_state = 'open', expires_at = due,
                created_at_epoch_ms = excluded.created_at_epoch_ms, position = excluded.position
            WHERE n.request_state = 'withdrawn'
                OR n.request_state = 'open' AND n.expires_at <= dbos_now();
            -- One that is still open stays so for as long as either caller waits.
            IF NOT FOUND THEN
                UPDATE dbos_notifications SET expires_at = due
                WHERE message_uuid = %(row)s::text AND request_state = 'open'
                    AND expires_at IS NOT NULL AND (due IS NULL OR due > expires_at);
            END IF;
            INSERT INTO dbos_wakeups (workflow_uuid) VALUES (%(id)s::text);
        END IF;
        RETURN NEXT;
    END
    """,
)


class OpenResult(NamedTuple):
    """The result of storing a request."""

    #: None if there is no such workflow. Nothing is stored unless it is live.
    is_live: bool | None
    #: False if the idempotency key belongs to a plain message, or to a request of another kind.
    fits: bool


def open_request(db: Database, id: str, **request: object) -> OpenResult:
    """Stores a request, unless an earlier one with its key has been or may still be taken."""
    db.effects.new_work = True
    db.effects.changed.append(id)
    return OpenResult(*_ASK.run(db, id=id, **request)[0])


# Collecting the answer


# One statement reads the status and the request, so an answer that was given just before the
# workflow ended is not missed. A locked row is skipped: the workflow is taking it or replying, and
# the caller must not wait past its timeout for that.
_COLLECT = Function(
    "collect",
    "TABLE (status text, state text, answer text, format text)",
    f"""
    DECLARE
        closed record;
    BEGIN
        SELECT w.status, n.request_state, n.answer, n.answer_serialization
        INTO status, state, answer, format
        FROM dbos_workflow_status w LEFT JOIN dbos_notifications n ON n.message_uuid = %(row)s::text
        WHERE w.workflow_uuid = %(id)s::text;
        IF state NOT IN ('open', 'taken') OR %(give_up)s::bool OR status NOT IN {LIVE} THEN
            UPDATE dbos_notifications SET
                request_state = CASE
                    WHEN request_state = 'open' AND NOT consumed THEN 'withdrawn' ELSE request_state
                END,
                consumed = consumed OR request_state = 'open',
                expires_at = CASE
                    WHEN request_state <> 'taken' OR NOT %(may_return)s::bool
                    THEN dbos_now() + %(keep)s::bigint
                END
            WHERE message_uuid = (
                SELECT message_uuid FROM dbos_notifications
                -- Another caller with the same key may have opened it again meanwhile.
                WHERE message_uuid = %(row)s::text AND (request_state <> 'open' OR state = 'open')
                FOR NO KEY UPDATE SKIP LOCKED
            )
            RETURNING request_state, answer, answer_serialization INTO closed;
            IF FOUND THEN
                state := closed.request_state;
                answer := closed.answer;
                format := closed.answer_serialization;
            END IF;
        END IF;
        RETURN NEXT;
    END
    """,
)


class RequestStatus(NamedTuple):
    """How far a request and its workflow have got. Each is None if its row does not exist."""

    status: str | None
    state: str | None
    answer: str | None
    format: str | None


def collect(
    db: Database, id: str, row: str, *, give_up: bool, keep: int, may_return: bool
) -> RequestStatus:
    """Reads a request. If the caller's wait is over, it also withdraws one that is still open.

    The row is then needed for another ``keep`` milliseconds. If the caller ``may_return`` for an
    answer that has not come yet, the row is needed until it has.
    """
    rows = _COLLECT.run(db, id=id, row=row, give_up=give_up, keep=keep, may_return=may_return)
    found = RequestStatus(*rows[0])
    if found.state == RequestState.WITHDRAWN:
        db.effects.changed.append(id)  # Other callers may be waiting with the same key.
    return found


# Answering


_ANSWER = statements_for(
    "answer",
    f"""
    answered AS (
        UPDATE dbos_notifications SET
            request_state = %(state)s::text, answer = %(text)s::text,
            answer_serialization = %(format)s::text,
            expires_at = coalesce(expires_at, dbos_now() + {KEEP_UNREAD_MS})
        WHERE message_uuid = %(row)s::text AND request_state = 'taken'
            AND destination_uuid = (SELECT id FROM writer)
        RETURNING true
    )
    SELECT watched FROM writer, answered
    """,
)


def save_answer(db: Database, id: str, row: str, answer: Outcome, *, locks_row: bool) -> bool:
    """Answers a request that has been taken. Returns False if it needs no answer any more."""
    rows = db.run(
        _ANSWER[locks_row],
        id=id,
        row=row,
        state=RequestState.REPLIED if answer.error is None else RequestState.REJECTED,
        text=answer.output if answer.error is None else answer.error,
        format=answer.format,
    )
    db.effects.changed.append(id)
    db.effects.new_work |= any(watched for (watched,) in rows)
    return bool(rows)
