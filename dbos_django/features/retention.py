"""Deleting trees of workflows that ended long ago.

A pass reads ended workflows in the order of their endings, and climbs from each to its root. A tree
is due at its last member's ending, so one that is still in use is left behind and needs no
watching: whichever member ends last brings the pass back to it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..conf import config
from ..db.planner import by_index
from ..db.statements import LIVE, STATE, Database, Statement, each
from ..status import StepName
from .lifecycle import deleting, targets

#: Workflows in a page, and in a transaction. A larger tree is still deleted whole.
BATCH = 1000

_NODE = f"""
    SELECT workflow_uuid AS id, parent_workflow_id AS parent, application_name AS app,
        CASE WHEN {STATE} IN {LIVE} THEN dbos_now() ELSE completed_at END AS ended_at,
        {STATE} IN {LIVE} AS live
    FROM dbos_workflow_status w
"""

# A page never splits a millisecond, so one number says where the next begins.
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

_READS = f"('{StepName.RESULT}', '{StepName.SELECT}')"

# A handle is unread while the last step that names its workflow is not one that took the result.
_WANTED = f"""
    EXISTS (SELECT FROM dbos_waiters WHERE target_uuid = tree.id OFFSET 0) OR EXISTS (
        SELECT FROM (
            SELECT DISTINCT ON (workflow_uuid) workflow_uuid AS holder, function_name
            FROM (SELECT * FROM dbos_operation_outputs WHERE child_workflow_id = tree.id OFFSET 0) s
            ORDER BY workflow_uuid, function_id DESC
        ) last
        WHERE function_name NOT IN {_READS}
            AND (SELECT {STATE} IN {LIVE} FROM dbos_workflow_status w WHERE workflow_uuid = holder)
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
    SELECT root, json_agg(id), coalesce(max(ended_at), 0), bool_or(live OR {_WANTED})
    FROM tree GROUP BY root
    """,
)

# A big tree may keep this process busy between two statements.
_BE_PATIENT = Statement(
    "prune_patience",
    "SELECT set_config('idle_in_transaction_session_timeout', %(ms)s::text, true)",
)


class Tree(NamedTuple):
    root: str
    ids: list[str]
    #: When its last member ended or, if one is live, the earliest that this can be.
    ended_at: int
    #: A member is live, or a live workflow has yet to read a member's result.
    in_use: bool


class PrunePass:
    """One walk through the ended workflows, oldest first. It can go on as more come due."""

    def __init__(self, db: Database, *, dry_run: bool = False, size: int = BATCH) -> None:
        self._db, self._dry_run, self._size = db, dry_run, size
        #: Every workflow that ended up to this moment has been looked at.
        self.position = -1
        self.seen = self.deleted = 0
        #: For trees that end further on, so that each page of a big one does not read all of it.
        self._not_before: dict[str, int] = {}

    def advance(self, cutoff: int) -> bool:
        """Prunes one page of what ended up to ``cutoff``. Returns whether there may be more."""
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
        """It waits for no workflow's row: a tree that anybody holds is left for the next pass."""
        db = self._db
        with db.transaction(), by_index(db):
            db.run(_BE_PATIENT, ms=str(max(config().lease_ms, 10_000)))
            # Roots first, so that two pruners cannot each take half of a tree and both give up.
            held = {t.id: t for t in targets.lock(db, [t.root for t in trees], targets.IF_FREE)}
            roots = list(held)
            if rest := [id for t in trees if t.root in held for id in t.ids if id != t.root]:
                held |= {t.id: t for t in targets.lock(db, rest, targets.IF_FREE)}
            # Read again under the locks. A resume, a rewind or a fork has either committed and
            # shows here, or waits and then finds nothing.
            doomed = [
                held[id]
                for tree in self._trees(roots)
                if not tree.in_use and tree.ended_at <= cutoff and held.keys() >= set(tree.ids)
                for id in tree.ids
            ]
            if doomed:
                deleting.delete_locked(db, doomed, whole_trees=True)
        db.take_effects()  # Nobody was waiting for them.
        return len(doomed)
