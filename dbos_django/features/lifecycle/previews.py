"""Works out which descendants a cancel, a delete or a resume would reach, and changes nothing.

Each function walks the trees with the same code as the call itself, only without locks.
"""

from ...db.django_connection import DjangoConnection
from . import cancelling, targets
from .targets import Target


def cancelled_with_children(ids: list[str]) -> list[str]:
    """Returns the workflows that ``cancel_many(ids, children=True)`` would cancel."""
    trees = targets.read_trees(DjangoConnection(), ids, to_cancel=True)
    return [target.id for target in trees if target.live]


def deleted_with_children(ids: list[str]) -> list[Target]:
    """Returns the workflows that ``delete_many(ids, children=True)`` would delete."""
    return targets.read_trees(DjangoConnection(), ids, to_cancel=False)


def resumed_with(cancelled_ids: list[str]) -> list[str]:
    """Returns the workflows that resuming these cancelled ones would resume."""
    return sorted(cancelling.cancelled_with(DjangoConnection(), cancelled_ids))
