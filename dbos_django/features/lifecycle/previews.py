"""Works out which descendants a cancel, a delete or a resume would reach, and changes nothing.

Each function walks the trees with the same code as the call itself, only without locks.
"""

from ...db.django_connection import DjangoConnection
from ...db.statements import IS_CALL_CHILD, LIVE, STATUS_NO_INDEX, Statement, each
from . import cancelling, targets
from .targets import Target


def cancelled_with_children(ids: list[str]) -> list[str]:
    """Returns the workflows that ``cancel_many(ids, children=True)`` would cancel."""
    trees = targets.read_trees(DjangoConnection(), ids, to_cancel=True)
    return [target.id for target in trees if target.live]


_WITHDRAWN = Statement(
    "withdrawn_with",
    f"""
    WITH RECURSIVE tree(id, is_below) AS (
        SELECT id COLLATE "C", false FROM {each("ids")} id
        UNION
        SELECT child.workflow_uuid, true FROM tree, LATERAL (
            SELECT workflow_uuid FROM dbos_workflow_status w
            WHERE parent_workflow_id = tree.id AND {IS_CALL_CHILD}
                AND {STATUS_NO_INDEX} IN {LIVE}
            OFFSET 0
        ) child
    )
    SELECT id FROM tree WHERE is_below
    """,
)


def withdrawn(ids: list[str]) -> list[str]:
    """Returns the queued steps and the items of maps that any cancel of these workflows stops."""
    return [id for (id,) in DjangoConnection().run(_WITHDRAWN, ids=ids)]


def deleted_with_children(ids: list[str]) -> list[Target]:
    """Returns the workflows that ``delete_many(ids, children=True)`` would delete."""
    return targets.read_trees(DjangoConnection(), ids, to_cancel=False)


def resumed_with(cancelled_ids: list[str]) -> list[str]:
    """Returns the workflows that resuming these cancelled ones would resume."""
    return sorted(cancelling.cancelled_with(DjangoConnection(), cancelled_ids))
