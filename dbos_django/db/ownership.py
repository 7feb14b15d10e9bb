"""Builds the ownership check, which stops a run that has lost its workflow from saving anything.

When a worker claims a workflow, it writes a fresh token to the row's ``owner_xid``. Cancel, resume,
rewind and takeover clear the token. Every write for a workflow compares it while holding the row's
lock, so the write either commits before the owner changes or does not commit at all.

After a failover, the new primary may have the claim but lack the checkpoints that followed it. So
every write also checks that the run's latest checkpoints still exist.

In the SQL here, ``w`` is the workflow's row in ``dbos_workflow_status``.
"""

import threading
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeAlias

from .statements import MAY_HAVE_WAITERS, STATUS_NO_INDEX, Database, Row, Statement, each, keyed


class NotWritten(Enum):
    """The reason why one write in a batch was not made."""

    #: The run no longer owns the workflow, or the database has lost one of the run's checkpoints.
    NOT_OWNER = "not_owner"
    #: Another transaction has locked the workflow's row. Try again later.
    BUSY = "busy"


class LatestCheckpoints(list[int]):
    """The step ids of a run's latest checkpoints, whose existence each write checks.

    Checking the latest is enough. A standby applies commits in order, so if it has a checkpoint, it
    also has those that were checked when that checkpoint was written. The list holds more than one
    id only while an async workflow's transactions overlap.

    The list is changed in place. A write that is waiting in a batch therefore checks whatever is
    latest at the moment when the batch is sent.
    """

    _lock = threading.Lock()

    #: The step id of the first checkpoint that this run committed.
    first: int | None = None

    def replace(self, checked: Sequence[int], position: int) -> None:
        """Records a committed checkpoint, in place of the ones that its write has ``checked``."""
        with self._lock:
            if self == checked:
                self[:] = (position,)
            else:
                self[:] = [*(n for n in self if n not in checked and n != position), position]
            self.first = self.first or position


#: The values for one write in a batch. Each has the workflow's ``id``, the ``owner`` token, and
#: ``after``, the step ids of the checkpoints that must exist.
Write: TypeAlias = dict[str, Any]
#: A function that writes a batch. It returns the index of each write that it skipped, with the
#: reason.
BatchWriter: TypeAlias = Callable[[Database, list[Write]], dict[int, NotWritten]]


#: Fragments for the ``writes`` of an ``owned_batch``. ``EACH_OWNED`` ends an UPDATE of the status
#: row ``w``. ``ANY_OWNED`` is the right side of ``workflow_uuid =`` for any other table.
EACH_OWNED = f"FROM owned WHERE w.workflow_uuid = {keyed('owned.id')}"
ANY_OWNED = "ANY(ARRAY(SELECT id FROM owned))"


def owned_by(id: str, owner: str) -> str:
    """Returns the SQL condition that the workflow ``w`` is running under this owner token."""
    return f"w.workflow_uuid = {id} AND w.owner_xid = {owner} AND {STATUS_NO_INDEX} = 'PENDING'"


def checkpoints_exist(id: str, after: str) -> str:
    """Returns the SQL condition that every step id in the array ``after`` has a checkpoint.

    A negative id is the number of a row in the journal of an async workflow.

    Each id is looked up by itself, and ``OFFSET 0`` keeps it so. With ``= ANY(...)`` or a join, a
    plan made for short histories reads the workflow's whole history at every checkpoint.
    """
    return f"""NOT EXISTS (
        SELECT FROM unnest({after}) AS latest(step_id) WHERE NOT EXISTS (
            SELECT FROM dbos_operation_outputs
            WHERE workflow_uuid = {id} AND function_id = latest.step_id OFFSET 0
        ) AND NOT EXISTS (
            SELECT FROM dbos_journal
            WHERE workflow_uuid = {id} AND number = -latest.step_id OFFSET 0
        ) OFFSET 0
    )"""


def may_write(id: str) -> str:
    """Returns both conditions, for a statement with the parameters ``owner`` and ``after``."""
    after = f"ARRAY(SELECT {each('after')}::int)"
    return f"{owned_by(id, '%(owner)s::text')} AND {checkpoints_exist(id, after)}"


def owned_batch(
    name: str, columns: str, writes: str, *, done: str = "false", more_answers: str = ""
) -> Statement:
    """Builds a statement that writes for many runs at once, with the ownership check for each.

    The statement's parameter ``rows`` is a list of ``Write``, whose other keys ``columns``
    declares. ``writes`` is one or more CTEs. They read the CTE ``owned``, which holds the rows that
    have passed the check and are now locked.

    A row that another transaction has locked is skipped, so that it delays none of the others.
    ``done`` is a condition that is true if an earlier try has already made the write, and its
    answer was lost. Pass the statement's result to ``not_written`` and ``any_watched``.
    ``more_answers`` is a query that adds rows to that result, each with an index and a word.
    """
    fields = ", ".join(column.split()[0] for column in columns.split(","))
    return Statement(
        name,
        f"""
        WITH given AS MATERIALIZED (
            SELECT r.*, checked.is_intact, locked.watched
            FROM ROWS FROM (
                json_to_recordset(%(rows)s::json) AS (id text, owner text, after int[], {columns})
            ) WITH ORDINALITY AS r(id, owner, after, {fields}, n)
            CROSS JOIN LATERAL (
                SELECT {checkpoints_exist("r.id", "r.after")} AS is_intact OFFSET 0
            ) checked
            LEFT JOIN LATERAL (
                SELECT {MAY_HAVE_WAITERS} AS watched FROM dbos_workflow_status w
                WHERE {owned_by("r.id", "r.owner")} AND is_intact
                FOR NO KEY UPDATE SKIP LOCKED
            ) locked ON true
        ),
        owned AS NOT MATERIALIZED (SELECT * FROM given WHERE watched IS NOT NULL),
        {writes}
        SELECT n - 1, (
            SELECT CASE
                WHEN w.status = 'PENDING' AND given.is_intact THEN 'busy'
                WHEN {done} THEN 'written'
            END
            FROM dbos_workflow_status w
            WHERE w.workflow_uuid = given.id AND w.owner_xid = given.owner
        )
        FROM given WHERE watched IS NULL
        UNION ALL (SELECT -1, 'watched' FROM given WHERE watched LIMIT 1)
        {more_answers and f"UNION ALL {more_answers}"}
        """,
    )


def not_written(rows: list[Row]) -> dict[int, NotWritten]:
    """Reads the result of an ``owned_batch``: the index of each skipped write, and the reason."""
    return {
        i: NotWritten(word or "not_owner") for i, word in rows if word not in ("written", "watched")
    }


def any_watched(rows: list[Row]) -> bool:
    """Reads the result of an ``owned_batch``: whether any workflow in it may have a waiter."""
    return (-1, "watched") in rows


_LOCK_IF_OWNED = Statement(
    "lock_if_owned",
    f"""
    SELECT true FROM dbos_workflow_status w WHERE {may_write("%(id)s::text")} FOR NO KEY UPDATE
    """,
)


def lock_if_owned(db: Database, id: str, owner: str, after: list[int]) -> bool:
    """Locks the workflow's row until the transaction ends. Returns False if the run has lost it."""
    return bool(db.run(_LOCK_IF_OWNED, id=id, owner=owner, after=after))
