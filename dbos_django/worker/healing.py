"""Gives blocked workflows to code that has not tried them yet."""

from ..calls.retrying import retry_awaited
from ..execution import registry
from ..store import blocking
from ..store.db import Db


def heal(db: Db, code: str, queues: list[str] | None) -> int:
    """Puts a batch of them back on their queues. Returns how many."""
    names = list(registry.workflows)
    # Usually there is none, and one statement finds that out.
    if not blocking.lock_untried(db, code, names, queues):
        return 0
    with db.transaction():
        untried = blocking.lock_untried(db, code, names, queues)
        # A child may have failed on a bug before its parent had anything to compensate.
        retry_awaited(db, [id for id, awaited_others in untried.items() if awaited_others])
        blocking.offer(db, list(untried))
    return len(untried)
