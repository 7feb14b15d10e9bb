"""Defines the local child: a called child workflow that starts in its parent's process.

When nothing would keep a called child waiting on its queue, the statement that creates it also
claims it, and it gets a thread or a task beside its parent. From then on it is a run like any
other. If it succeeds while its parent still waits in memory, one commit saves both its result and
the parent's checkpoint. In every other case it ends, and wakes its parent, in the ordinary way.

``features/start/local_start.py`` has the parent's side of this, and ``worker/child_places.py`` has
the worker's.
"""

from typing import Protocol

from ..db.ownership import NotWritten, Write, checkpoints_exist, owned_by
from ..db.statements import Database, Statement
from ..db.wake_events import Wakeable
from .checkpoints import INSERT_CHECKPOINTS
from .claim import Claim
from .endings import END_OWNED


class ChildPlace(Protocol):
    """The room that a host keeps for one local child, from before its claim until ``close``."""

    #: The owner token to claim the child with.
    owner: str

    def start(self, claim: Claim, on_success: Wakeable) -> None:
        """Runs the child, whose claim has committed."""

    def take_ending(self) -> Write | None:
        """Returns the child's row for ``write_endings`` if it has succeeded.

        After None, the child will save its own result.
        """

    def close(self, *, has_saved_ending: bool) -> None:
        """Gives the place up. The host saves an ending that the parent has not saved."""


def _lock(id: str, owner: str, after: str) -> str:
    return f"""
        SELECT awaited FROM dbos_workflow_status w
        WHERE {owned_by(id, owner)} AND (SELECT {checkpoints_exist(id, after)} OFFSET 0)
        FOR NO KEY UPDATE SKIP LOCKED
    """


_WRITE_RESULTS = Statement(
    "write_child_results",
    f"""
    WITH pairs AS MATERIALIZED (
        SELECT r.*, of_child.awaited FROM json_to_recordset(%(rows)s::json) AS r(
            id text, owner text, after int[], step int, name text, output text, error text,
            format text, child text, started bigint, completed bigint, fingerprint bigint,
            child_owner text, child_after int[]
        ),
        LATERAL ({_lock("r.id", "r.owner", "r.after")}) of_parent,
        LATERAL ({_lock("r.child", "r.child_owner", "r.child_after")}) of_child
    ),
    checkpointed AS ({INSERT_CHECKPOINTS} FROM pairs),
    -- The parent needs no wake-up, so only another workflow's wait counts as watching.
    owned AS (
        SELECT child AS id, 'SUCCESS' AS status, output, error, format, awaited AS watched,
            NULL AS reason, NULL AS error_type, NULL AS failed_step, NULL::jsonb AS failure
        FROM pairs
    ),
    {END_OWNED}
    SELECT child, awaited FROM pairs
    """,
)


def write_results(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Ends a batch of children, each together with its parent's checkpoint or not at all.

    A pair is refused if either fails its ownership check or is locked, and so also if an earlier
    try has committed and its answer was lost. A row for which that is possible gets the key
    ``may_be_written``.
    """
    checked = [row["after"].copy() for row in rows]
    try:
        awaited: dict[str, bool] = dict(db.run(_WRITE_RESULTS, rows=rows))
    except Exception:
        for row in rows:
            row["may_be_written"] = True
        raise
    db.effects.changed += awaited
    db.effects.new_work |= any(awaited.values())
    missed = {}
    for index, row in enumerate(rows):
        if row["child"] in awaited:
            row["after"].replace(checked[index], row["step"])
        else:
            missed[index] = NotWritten.NOT_OWNER
    return missed
