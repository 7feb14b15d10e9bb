"""Reads streams from the table, a page at a time, for any number of readers in one query."""

from typing import NamedTuple

import orjson

from ...db.functions import Function
from ...db.statements import Database
from ...engine.outcomes import STREAM_CLOSED, Outcome
from ..remote.tables import Answer, Question

#: The most values that a page holds.
PAGE = 1000
#: The same for a DBOS application's stream, whose pages have no limit in bytes.
REMOTE_PAGE = 100
#: About the most text that one query reads. Each page has at least one value, however large.
_BYTES = 8_000_000


class PageRequest(NamedTuple):
    """A request for the values of a stream from an offset on."""

    id: str
    key: str
    offset: int
    limit: int = PAGE
    #: False to get the values that have been discarded too.
    skips: bool = True


class Page(NamedTuple):
    """A page holds the next values of a stream, and the stream's state when they were read."""

    #: The status of the stream's workflow, or None if there is no such workflow.
    status: str | None
    #: The values by offset, in order.
    values: dict[int, Outcome]
    #: The offsets before the requested one that were discarded after a reader had got that far.
    discarded: list[int]
    #: The offset that the stream's next value will have.
    length: int
    closed: bool


NO_PAGE = Page(None, {}, [], 0, closed=False)

_READ_PAGES = Function(
    "read_streams",
    "TABLE (state text, items text, dropped text, size int, is_closed bool)",
    f"""
    BEGIN
        RETURN QUERY SELECT
            (SELECT status FROM dbos_workflow_status WHERE workflow_uuid = r.id),
            (
                SELECT json_agg(json_build_array("offset", value, serialization) ORDER BY "offset")
                FROM (
                    SELECT *, sum(octet_length(value)) OVER (ORDER BY "offset")
                        - octet_length(value) AS before
                    FROM dbos_streams
                    WHERE workflow_uuid = r.id AND key = r.key AND "offset" >= r.start
                        AND (r.skips AND discarded) IS NOT TRUE
                    ORDER BY "offset" LIMIT r.most
                ) page WHERE before < %(bytes)s::int AND value <> '{STREAM_CLOSED.text}'
            )::text,
            (
                SELECT json_agg(s."offset" ORDER BY s."offset") FROM dbos_stream_drafts d, LATERAL (
                    SELECT "offset" FROM dbos_streams
                    WHERE workflow_uuid = r.id AND key = r.key AND draft = d.draft
                        AND "offset" >= d.first_offset AND "offset" < r.start
                    OFFSET 0
                ) s
                WHERE r.skips AND d.stream_uuid = r.id AND d.key = r.key
                    AND d.discarded_at >= r.start
            )::text,
            coalesce(last."offset" + 1, 0), coalesce(last.closes, false)
        FROM ROWS FROM (
            json_to_recordset(%(requests)s::json)
            AS (id text, key text, "offset" int, "limit" int, skips bool)
        ) WITH ORDINALITY AS r(id, key, start, most, skips, n)
        LEFT JOIN LATERAL (
            SELECT "offset", value = '{STREAM_CLOSED.text}' AS closes FROM dbos_streams
            WHERE workflow_uuid = r.id AND key = r.key ORDER BY "offset" DESC LIMIT 1
        ) last ON true
        ORDER BY r.n;
    END
    """,
)


def read_pages(db: Database, requests: list[PageRequest]) -> list[Page]:
    """Returns a page for each request. They are all read at the same moment."""
    rows = _READ_PAGES.run(
        db, requests=[request._asdict() for request in requests], bytes=_BYTES // len(requests)
    )
    return [
        Page(
            status,
            {at: Outcome(text, None, format) for at, text, format in orjson.loads(items or "[]")},
            orjson.loads(discarded or "[]"),
            length,
            closed,
        )
        for status, items, discarded, length, closed in rows
    ]


def read_page(db: Database, request: PageRequest) -> Page:
    return read_pages(db, [request])[0]


def remote_page(question: Question, answer: Answer) -> Page:
    """Returns the page that a DBOS application has given in answer to a question."""
    values, closed = {}, False
    for item in answer.items:
        if closed := item.text == STREAM_CLOSED.text:
            break
        what = f"value {item.key} of the stream {question.key!r} of {question.id!r}"
        values[item.key] = item.as_value(what)
    return Page(answer.status, values, [], max(values, default=-1) + 1, closed)
