"""Lets the admin commit a change to workflows together with its own records."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..db.statements import Database, Statement
from ..db.transactions import Transaction

T = TypeVar("T")

_LOCK = Statement("lock_name", "SELECT pg_advisory_xact_lock(1684172661, hashtext(%(name)s::text))")


def run_atomically(fn: Callable[[], T], locks: Sequence[str] = ()) -> T:
    """Commits the workflow calls and the ORM writes that ``fn`` makes in one transaction.

    ``fn`` is called again if the transaction has to be retried, as after a deadlock. Calls that
    have a name in ``locks`` in common run one after the other.
    """

    def work(db: Database) -> T:
        for name in locks:
            db.run(_LOCK, name=name)
        return fn()

    return Transaction(work).commit()
