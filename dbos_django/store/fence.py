"""The ownership check that every write for a workflow passes.

A claim writes a fresh ``owner_xid``. Cancel, resume, rewind and takeover clear it. A write checks
it under the row's lock, so it commits either before the change of owner or not at all.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any, TypeAlias

from .db import STATE, WATCHED, Db, Row, Statement, keyed


class Verdict(Enum):
    """Why a row of a batch was not written."""

    #: The execution no longer owns the workflow.
    FENCED = "fenced"
    #: Somebody holds the row. Try again later.
    BUSY = "busy"


#: One row of a batch. Each has ``id`` and ``owner``; the rest is its statement's.
Write: TypeAlias = dict[str, Any]
#: Writes a batch, and gives the verdicts of the rows that it did not write, by index.
BatchWriter: TypeAlias = Callable[[Db, list[Write]], dict[int, Verdict]]


#: For the writes of a ``fenced_batch``: joins the status row ``w``, and selects other tables' rows.
EACH_OWNED = f"FROM owned WHERE w.workflow_uuid = {keyed('owned.id')}"
ANY_OWNED = "ANY(ARRAY(SELECT id FROM owned))"


def owned_by(id: str, owner: str) -> str:
    return f"w.workflow_uuid = {id} AND w.owner_xid = {owner} AND {STATE} = 'PENDING'"


def fenced_batch(name: str, columns: str, writes: str, *, done: str = "false") -> Statement:
    """A statement that applies ``writes``, CTEs that read ``owned``, to a batch of executions.

    It waits for no row, so one that a view holds delays none of the others. ``done`` recognises
    a write of its own whose answer was lost.
    """
    fields = ", ".join(column.split()[0] for column in columns.split(","))
    return Statement(
        name,
        f"""
        WITH given AS MATERIALIZED (
            SELECT r.*, locked.watched
            FROM ROWS FROM (json_to_recordset(%(rows)s::json) AS (id text, owner text, {columns}))
                WITH ORDINALITY AS r(id, owner, {fields}, n)
            LEFT JOIN LATERAL (
                SELECT {WATCHED} AS watched FROM dbos_workflow_status w
                WHERE {owned_by("r.id", "r.owner")}
                FOR NO KEY UPDATE SKIP LOCKED
            ) locked ON true
        ),
        owned AS NOT MATERIALIZED (SELECT * FROM given WHERE watched IS NOT NULL),
        {writes}
        SELECT n - 1, (
            SELECT CASE WHEN w.status = 'PENDING' THEN 'busy' WHEN {done} THEN 'written' END
            FROM dbos_workflow_status w
            WHERE w.workflow_uuid = given.id AND w.owner_xid = given.owner
        )
        FROM given WHERE watched IS NULL
        UNION ALL (SELECT -1, 'watched' FROM given WHERE watched LIMIT 1)
        """,
    )


def verdicts(rows: list[Row]) -> dict[int, Verdict]:
    return {i: Verdict(word or "fenced") for i, word in rows if word not in ("written", "watched")}


def any_watched(rows: list[Row]) -> bool:
    return (-1, "watched") in rows


_HOLD = Statement(
    "hold",
    f"""
    SELECT true FROM dbos_workflow_status w WHERE {owned_by("%(id)s::text", "%(owner)s::text")}
    FOR NO KEY UPDATE
    """,
)


def hold(db: Db, id: str, owner: str) -> bool:
    """Locks the workflow's row until the transaction ends, if the execution still owns it."""
    return bool(db.run(_HOLD, id=id, owner=owner))
