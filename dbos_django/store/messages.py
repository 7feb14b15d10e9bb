"""Sending and receiving messages."""

from typing import TypedDict

from .db import LIVE, Db, Statement, each
from .outcomes import Outcome

NO_TOPIC = "__null__topic__"


class Message(TypedDict):
    to: str
    topic: str
    #: The idempotency key, if ``keyed``. Otherwise made by the call, so that it can be repeated.
    key: str
    keyed: bool
    text: str
    format: str


# The key share keeps a destination from being deleted, and does not hold up its execution.
_SEND = Statement(
    "send",
    f"""
    WITH given AS MATERIALIZED (
        SELECT r.*, (
            SELECT status IN {LIVE} FROM dbos_workflow_status WHERE workflow_uuid = r."to"
            FOR KEY SHARE
        ) AS live
        FROM json_to_recordset(%(messages)s::json)
            AS r("to" text, topic text, key text, keyed bool, text text, format text)
    ),
    sent AS (
        INSERT INTO dbos_notifications (
            message_uuid, destination_uuid, topic, message, serialization
        )
        SELECT CASE WHEN keyed THEN key || '::' || "to" ELSE key END, "to", topic, text, format
        FROM given WHERE live AND NOT EXISTS (SELECT FROM given WHERE live IS NULL)
        ON CONFLICT DO NOTHING RETURNING destination_uuid
    ),
    woken AS (INSERT INTO dbos_wakeups (workflow_uuid) SELECT DISTINCT * FROM sent)
    SELECT live FROM given
    """,
)


def send(db: Db, messages: list[Message]) -> list[bool | None]:
    """Whether each destination is live. If any is missing (None), nothing is sent."""
    db.news.work = True
    db.news.changed += {message["to"] for message in messages}
    return [live for (live,) in db.run(_SEND, messages=messages)]


_FORKS = Statement(
    "forks_of",
    f"""
    WITH RECURSIVE family(origin, id) AS (
        SELECT id COLLATE "C", id COLLATE "C" FROM {each("ids")} id
        UNION
        SELECT origin, workflow_uuid FROM family, LATERAL (
            SELECT workflow_uuid FROM dbos_workflow_status WHERE forked_from = family.id OFFSET 0
        ) fork
    )
    SELECT origin, id FROM family WHERE id <> origin
    """,
)


def forks(db: Db, ids: list[str]) -> dict[str, list[str]]:
    """The forks of each workflow, and their forks."""
    found: dict[str, list[str]] = {id: [] for id in ids}
    for origin, id in db.run(_FORKS, ids=ids):
        found[origin].append(id)
    return found


_OLDEST = """
    FROM dbos_notifications
    WHERE destination_uuid = %(id)s::text AND topic = %(topic)s::text AND NOT consumed
    ORDER BY position LIMIT 1
"""

# Only the owner receives, so the workflow's row, which comes first in the lock order, is all the
# exclusion needed. It is locked only once there is something to take.
_CONSUME = Statement(
    "consume",
    f"""
    WITH oldest AS MATERIALIZED (
        SELECT message_uuid, (
            SELECT true FROM dbos_workflow_status WHERE workflow_uuid = oldest.destination_uuid
            FOR NO KEY UPDATE
        )
        FROM (SELECT message_uuid, destination_uuid {_OLDEST}) oldest
    )
    UPDATE dbos_notifications SET consumed = true, consumed_by_function_id = %(step)s::int
    WHERE message_uuid = (SELECT message_uuid FROM oldest) AND consumed IS NOT TRUE
    RETURNING message, serialization
    """,
)


def consume(db: Db, id: str, topic: str, step: int) -> Outcome | None:
    rows = db.run(_CONSUME, id=id, topic=topic, step=step)
    return Outcome(rows[0][0], None, rows[0][1]) if rows else None


_PEEK = Statement("peek", f"SELECT created_at_epoch_ms {_OLDEST}")


def oldest_arrival(db: Db, id: str, topic: str) -> int | None:
    rows = db.run(_PEEK, id=id, topic=topic)
    return rows[0][0] if rows else None
