"""Retention: deleting workflows that ended long ago.

Workflows are deleted by whole trees, where a tree is a workflow with no parent together with all
its descendants. A tree can be deleted once its last member has ended before the cutoff.

A pass reads ended workflows in the order in which they ended, and follows each up to its root. It
skips a tree that is still in use, and does not need to remember it: when the last member ends, the
pass meets that member and so comes back to the tree.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..conf import config
from ..db.planner import force_indexes
from ..db.statements import LIVE, STATUS_NO_INDEX, Database, Statement, each
from ..status import StepName
from .lifecycle import deleting, targets

#: How many workflows are read in a page, or deleted in a transaction. A larger tree is still
#: deleted in one.
BATCH = 1000


class Tree(NamedTuple):
    """A tree is a root workflow together with all its descendants."""

    root: str
    ids: list[str]
    #: When its last member ended. If a member is still live, this is the current time.
    ended_at: int
    #: A member is live, or a live workflow has yet to read a member's result.
    in_use: bool


class PrunePass:
    """A prune pass goes once through the ended workflows, oldest first, and deletes their trees.

    It remembers its position, so it can continue later as more workflows become old enough.
    """

    def __init__(self, db: Database, *, dry_run: bool = False, size: int = BATCH) -> None:
        self._db, self._dry_run, self._size = db, dry_run, size
        #: Every workflow that ended up to this moment has been looked at.
        self.position = -1
        self.seen = self.deleted = 0
        #: The end times, by root, of trees that end beyond the current position. Without them,
        #: every page that holds a member of a big tree would read that whole tree again.
        self._not_before: dict[str, int] = {}

    def advance(self, cutoff: int) -> bool:
        """Prunes the next page of workflows that ended up to ``cutoff``.

        Returns whether there may be more.
        """
        db = self._db
        count, last, roots = db.run(
            _PAGE, after=self.position, cutoff=cutoff, size=self._size, app=config().app_name
        )[0]
        if not count:
            return False
        due = []
        for tree in self._trees([r for r in roots if self._not_before.get(r, last) <= last]):
            self._not_before.pop(tree.root, None)
            if tree.ended_at > last:
                self._not_before[tree.root] = tree.ended_at
            elif not tree.in_use:
                due.append(tree)
        for batch in self._batches(due):
            self.deleted += (
                sum(len(tree.ids) for tree in batch) if self._dry_run else self._delete(batch, last)
            )
        self.position, self.seen = last, self.seen + count
        return bool(count >= self._size)

    def _trees(self, roots: list[str]) -> list[Tree]:
        return [Tree(*row) for row in self._db.run(_TREES, roots=roots)] if roots else []

    def _batches(self, trees: list[Tree]) -> Iterator[list[Tree]]:
        """Groups trees into batches of about a page of workflows, without splitting a tree."""
        batch: list[Tree] = []
        size = 0
        for tree in trees:
            if batch and size + len(tree.ids) > self._size:
                yield batch
                batch, size = [], 0
            batch.append(tree)
            size += len(tree.ids)
        if batch:
            yield batch

    def _delete(self, trees: list[Tree], cutoff: int) -> int:
        """Deletes trees in one transaction, and returns how many workflows that was.

        It never waits for a workflow's row. A tree with a locked row is left for the next pass.
        """
        db = self._db
        with db.transaction(), force_indexes(db):
            # A big tree can keep this process busy between two statements for longer than a
            # worker's transactions are normally allowed to be idle.
            idle_ms = max(config().lease_ms, 10_000)
            db.set_local({"idle_in_transaction_session_timeout": str(idle_ms)})
            # Lock the roots first, or two pruners could each lock half of a tree and both give up.
            held = {t.id: t for t in targets.lock(db, [t.root for t in trees], targets.IF_FREE)}
            roots = list(held)
            if rest := [id for t in trees if t.root in held for id in t.ids if id != t.root]:
                held |= {t.id: t for t in targets.lock(db, rest, targets.IF_FREE)}
            # Read the trees again under the locks. A concurrent resume, rewind or fork has either
            # committed and shows up here, or waits for the lock and then finds nothing.
            deletable = [
                held[id]
                for tree in self._trees(roots)
                if not tree.in_use and tree.ended_at <= cutoff and held.keys() >= set(tree.ids)
                for id in tree.ids
            ]
            if deletable:
                deleting.delete_locked(db, deletable, whole_trees=True)
        db.take_effects()  # Drop the notifications: nobody was waiting for these workflows.
        return len(deletable)


# The SQL


_NODE = f"""
    SELECT workflow_uuid AS id, parent_workflow_id AS parent, application_name AS app,
        CASE WHEN {STATUS_NO_INDEX} IN {LIVE} THEN dbos_now() ELSE completed_at END AS ended_at,
        {STATUS_NO_INDEX} IN {LIVE} AS live
    FROM dbos_workflow_status w
"""

# Returns a page's size, its last end time and the roots of its trees. A page includes everything
# that ended in its last millisecond, so that time alone says where the next page begins.
_PAGE = Statement(
    "prune_page",
    f"""
    WITH RECURSIVE page AS MATERIALIZED (
        SELECT workflow_uuid AS id, parent_workflow_id AS parent, application_name AS app,
            completed_at
        FROM dbos_workflow_status
        WHERE completed_at > %(after)s::bigint AND completed_at <= %(cutoff)s::bigint
        ORDER BY completed_at FETCH FIRST (%(size)s::int) ROWS WITH TIES
    ),
    climbed AS (
        SELECT id, parent, app FROM page
        UNION
        SELECT above.id, above.parent, above.app
        FROM climbed, LATERAL ({_NODE} WHERE workflow_uuid = climbed.parent OFFSET 0) above
        WHERE NOT live AND coalesce(ended_at, 0) <= (SELECT max(completed_at) FROM page)
    )
    SELECT count(*), max(completed_at), (
        SELECT coalesce(json_agg(id), '[]') FROM climbed
        WHERE coalesce(app = %(app)s::text, true) AND (parent IS NULL OR NOT EXISTS (
            SELECT FROM dbos_workflow_status WHERE workflow_uuid = climbed.parent OFFSET 0
        ))
    )
    FROM page
    """,
)

_STEPS_THAT_READ_RESULTS = f"('{StepName.RESULT}', '{StepName.SELECT}')"

# A workflow's result is still needed if somebody is waiting for it, or if a live workflow has a
# handle to it and has not read it. That is so when the holder's last checkpoint that names the
# workflow is not one that took the result.
_RESULT_NEEDED = f"""
    EXISTS (SELECT FROM dbos_waiters WHERE target_uuid = tree.id OFFSET 0) OR EXISTS (
        SELECT FROM (
            SELECT DISTINCT ON (workflow_uuid) workflow_uuid AS holder, function_name
            FROM (SELECT * FROM dbos_operation_outputs WHERE child_workflow_id = tree.id OFFSET 0) s
            ORDER BY workflow_uuid, function_id DESC
        ) last
        WHERE function_name NOT IN {_STEPS_THAT_READ_RESULTS}
            AND (SELECT {STATUS_NO_INDEX} IN {LIVE} FROM dbos_workflow_status w
                WHERE workflow_uuid = holder)
    )
"""

_TREES = Statement(
    "prune_trees",
    f"""
    WITH RECURSIVE tree AS (
        SELECT id AS root, id, ended_at, live
        FROM {each("roots")} given, LATERAL ({_NODE} WHERE workflow_uuid = given OFFSET 0) top
        UNION ALL
        SELECT root, below.id, below.ended_at, below.live
        FROM tree, LATERAL ({_NODE} WHERE parent_workflow_id = tree.id OFFSET 0) below
        WHERE below.id <> root
    )
    SELECT root, json_agg(id), coalesce(max(ended_at), 0), bool_or(live OR {_RESULT_NEEDED})
    FROM tree GROUP BY root
    """,
)
