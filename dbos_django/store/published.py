"""What a workflow publishes: events and streams."""

from typing import NamedTuple

from ..serialization import PORTABLE, Payload
from .db import WATCHED, Db, Statement
from .history import OWNED, Seal, sealing
from .outcomes import Outcome

STREAM_CLOSED = Payload('"__DBOS_STREAM_CLOSED__"', PORTABLE)
#: The most values of a stream that one read takes.
PAGE = 1000

_WOKEN = "woken AS (INSERT INTO dbos_wakeups (workflow_uuid) SELECT id FROM writer WHERE watched)"


def _publishing(name: str, rest: str) -> dict[bool, Statement]:
    """Two forms of a statement, by whether the transaction is brief.

    A brief one locks the row, which orders it with a waiter that is setting the flag. A step's own
    transaction may be long and must hold up no cancel, so it assumes that somebody waits.
    """
    return {
        brief: Statement(
            name + "_unlocked" * (not brief),
            f"""
            WITH writer AS MATERIALIZED (
                SELECT workflow_uuid AS id, {WATCHED if brief else "true"} AS watched
                FROM dbos_workflow_status w WHERE workflow_uuid = %(id)s::text
                FOR {"NO KEY UPDATE" if brief else "KEY SHARE"}
            ),
            {_WOKEN},
            {rest}
            """,
        )
        for brief in (True, False)
    }


class Publisher(NamedTuple):
    id: str
    step: int
    brief: bool = True


_SET_EVENT = _publishing(
    "set_event",
    """
    current AS (
        INSERT INTO dbos_workflow_events (workflow_uuid, key, value, serialization)
        SELECT id, %(key)s::text, %(text)s::text, %(format)s::text FROM writer
        ON CONFLICT (workflow_uuid, key)
        DO UPDATE SET value = excluded.value, serialization = excluded.serialization
    ),
    past AS (
        INSERT INTO dbos_workflow_events_history (
            workflow_uuid, function_id, key, value, serialization
        )
        SELECT id, %(step)s::int, %(key)s::text, %(text)s::text, %(format)s::text FROM writer
        ON CONFLICT (workflow_uuid, function_id, key)
        DO UPDATE SET value = excluded.value, serialization = excluded.serialization
    )
    SELECT watched FROM writer
    """,
)


def set_event(db: Db, by: Publisher, key: str, value: Payload) -> None:
    id, step, brief = by
    rows = db.run(_SET_EVENT[brief], id=id, step=step, key=key, **value._asdict())
    db.news.changed.append(id)
    db.news.work |= any(watched for (watched,) in rows)


_GET_EVENT = Statement(
    "get_event",
    """
    SELECT w.status, e.value, e.serialization FROM dbos_workflow_status w
    LEFT JOIN dbos_workflow_events e ON e.workflow_uuid = %(id)s::text AND e.key = %(key)s::text
    WHERE w.workflow_uuid = %(id)s::text
    """,
)


def get_event(db: Db, id: str, key: str) -> tuple[str | None, Outcome | None]:
    """The workflow's status and the event, both as of one moment."""
    status, text, format = next(iter(db.run(_GET_EVENT, id=id, key=key)), (None, None, None))
    return status, None if text is None else Outcome(text, None, format)


_ALL_EVENTS = Statement(
    "all_events",
    "SELECT key, value, serialization FROM dbos_workflow_events WHERE workflow_uuid = %(id)s::text",
)


def all_events(db: Db, id: str) -> dict[str, Outcome]:
    return {key: Outcome(text, None, format) for key, text, format in db.run(_ALL_EVENTS, id=id)}


_LAST = f"""
    SELECT "offset", value = '{STREAM_CLOSED.text}' AS closed FROM dbos_streams
    WHERE workflow_uuid = %(id)s::text AND key = %(key)s::text ORDER BY "offset" DESC LIMIT 1
"""

_APPENDED = f"""
    last AS MATERIALIZED ({_LAST}),
    appended AS (
        INSERT INTO dbos_streams (workflow_uuid, key, "offset", function_id, value, serialization)
        SELECT id, %(key)s::text, coalesce((SELECT "offset" + 1 FROM last), 0), %(step)s::int,
            %(text)s::text, %(format)s::text
        FROM writer WHERE (SELECT closed FROM last) IS NOT TRUE
        ON CONFLICT DO NOTHING RETURNING true
    )
"""

_APPEND = _publishing(
    "append_to_stream",
    f"""{_APPENDED}
    SELECT watched, (SELECT closed FROM last), EXISTS (SELECT FROM appended) FROM writer
    """,
)

_APPEND_AND_SEAL = Statement(
    "append_and_seal",
    f"""
    WITH {OWNED}, writer AS (SELECT * FROM owned), {_WOKEN}, {_APPENDED}, {sealing("appended")}
    SELECT watched FROM writer, appended
    """,
)


def append_and_seal(db: Db, seal: Seal, key: str, value: Payload) -> bool:
    """The fence, the value and its checkpoint in one statement. False if it wrote neither."""
    rows = db.run(_APPEND_AND_SEAL, id=seal["caller"], key=key, **seal, **value._asdict())
    db.news.changed.append(seal["caller"])
    db.news.work |= any(watched for (watched,) in rows)
    return bool(rows)


def append(db: Db, by: Publisher, key: str, value: Payload) -> bool:
    """False if the stream is closed."""
    id, step, brief = by
    db.news.changed.append(id)
    # A writer that had to wait for the lock read the last offset too early, and goes round again.
    while rows := db.run(_APPEND[brief], id=id, step=step, key=key, **value._asdict()):
        watched, closed, appended = rows[0]
        db.news.work |= watched
        if closed or appended:
            return bool(appended)
    return True


class Page(NamedTuple):
    #: The writer's, as of the same moment as the values. None if there is no such workflow.
    status: str | None
    #: Offsets have no gaps, so the first is at the one asked for.
    values: list[Outcome]
    closed: bool


_READ_STREAM = Statement(
    "read_stream",
    f"""
    SELECT w.status, (SELECT closed FROM ({_LAST}) last), page.value, page.serialization
    FROM dbos_workflow_status w LEFT JOIN (
        SELECT *, sum(octet_length(value)) OVER (ORDER BY "offset") - octet_length(value) AS before
        FROM dbos_streams
        WHERE workflow_uuid = %(id)s::text AND key = %(key)s::text AND "offset" >= %(offset)s::int
        ORDER BY "offset" LIMIT %(limit)s::int
    ) page ON page.before < 8000000 AND page.value <> '{STREAM_CLOSED.text}'
    WHERE w.workflow_uuid = %(id)s::text ORDER BY page."offset"
    """,
)


def read_stream(db: Db, id: str, key: str, offset: int, limit: int) -> Page:
    """Values from ``offset`` on: up to ``limit`` of them, and to about 8 MB."""
    rows = db.run(_READ_STREAM, id=id, key=key, offset=offset, limit=limit)
    if not rows:
        return Page(None, [], False)
    values = [Outcome(text, None, format) for _, _, text, format in rows if text is not None]
    return Page(rows[0][0], values, bool(rows[0][1]))
