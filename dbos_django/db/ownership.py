"""The ownership check that every write for a workflow passes.

A claim writes a fresh ``owner_xid``. Cancel, resume, rewind and takeover clear it. A write checks
it under the row's lock, so it commits either before the change of owner or not at all.

A failover can keep a claim and lose the checkpoints that followed it. So a write also checks that
the execution's latest checkpoints are still there.
"""

import threading
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeAlias

from .statements import STATE, WATCHED, Database, Row, Statement, each, keyed


class NotWritten(Enum):
    """Why a row of a batch was not written."""

    #: The execution no longer owns the workflow, or the database has lost a checkpoint of its.
    NOT_OWNER = "fenced"
    #: Somebody holds the row. Try again later.
    BUSY = "busy"


class LatestCheckpoints(list[int]):
    """The positions of the checkpoints that vouch for all that one execution has committed.

    A standby replays commits in order, so the latest checkpoint vouches for those that its own
    write checked. There is more than one only while an async workflow's transactions overlap. It
    is changed in place, so a write that waits in a batch checks what is latest when it is sent.
    """

    _lock = threading.Lock()

    #: The first checkpoint that the execution committed.
    first: int | None = None

    def replace(self, checked: Sequence[int], position: int) -> None:
        """The checkpoint at this position has committed, and its write saw the ``checked`` ones."""
        with self._lock:
            others = [other for other in self if other not in checked and other != position]
            self[:] = [*others, position]
            self.first = self.first or position


#: One row of a batch. Each has ``id``, ``owner`` and ``after``, its witnesses.
Write: TypeAlias = dict[str, Any]
#: Writes a batch, and gives the verdicts of the rows that it did not write, by index.
BatchWriter: TypeAlias = Callable[[Database, list[Write]], dict[int, NotWritten]]


#: For the writes of a ``owned_batch``: joins the status row ``w``, and selects other tables' rows.
EACH_OWNED = f"FROM owned WHERE w.workflow_uuid = {keyed('owned.id')}"
ANY_OWNED = "ANY(ARRAY(SELECT id FROM owned))"


def owned_by(id: str, owner: str) -> str:
    return f"w.workflow_uuid = {id} AND w.owner_xid = {owner} AND {STATE} = 'PENDING'"


def checkpoints_exist(id: str, after: str) -> str:
    """The checkpoints at the positions in the array ``after`` exist."""
    return f"""(cardinality({after}) = 0 OR cardinality({after}) = (
        SELECT count(*) FROM dbos_operation_outputs
        WHERE workflow_uuid = {id} AND function_id = ANY({after})
    ))"""


def may_write(id: str) -> str:
    """Both checks, for a statement about one workflow with ``owner`` and ``after`` parameters."""
    after = f"ARRAY(SELECT {each('after')}::int)"
    return f"{owned_by(id, '%(owner)s::text')} AND {checkpoints_exist(id, after)}"


def owned_batch(name: str, columns: str, writes: str, *, done: str = "false") -> Statement:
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
            FROM ROWS FROM (
                json_to_recordset(%(rows)s::json) AS (id text, owner text, after int[], {columns})
            ) WITH ORDINALITY AS r(id, owner, after, {fields}, n)
            LEFT JOIN LATERAL (
                SELECT {WATCHED} AS watched FROM dbos_workflow_status w
                WHERE {owned_by("r.id", "r.owner")} AND {checkpoints_exist("r.id", "r.after")}
                FOR NO KEY UPDATE SKIP LOCKED
            ) locked ON true
        ),
        owned AS NOT MATERIALIZED (SELECT * FROM given WHERE watched IS NOT NULL),
        {writes}
        SELECT n - 1, (
            SELECT CASE
                WHEN w.status = 'PENDING' AND {checkpoints_exist("given.id", "given.after")}
                THEN 'busy'
                WHEN {done} THEN 'written'
            END
            FROM dbos_workflow_status w
            WHERE w.workflow_uuid = given.id AND w.owner_xid = given.owner
        )
        FROM given WHERE watched IS NULL
        UNION ALL (SELECT -1, 'watched' FROM given WHERE watched LIMIT 1)
        """,
    )


def not_written(rows: list[Row]) -> dict[int, NotWritten]:
    return {
        i: NotWritten(word or "fenced") for i, word in rows if word not in ("written", "watched")
    }


def any_watched(rows: list[Row]) -> bool:
    return (-1, "watched") in rows


_HOLD = Statement(
    "hold",
    f"""
    SELECT true FROM dbos_workflow_status w WHERE {may_write("%(id)s::text")} FOR NO KEY UPDATE
    """,
)


def lock_if_owned(db: Database, id: str, owner: str, after: list[int]) -> bool:
    """Locks the workflow's row until the transaction ends, if the execution still owns it."""
    return bool(db.run(_HOLD, id=id, owner=owner, after=after))
