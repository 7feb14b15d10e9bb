"""Lets the admin commit a change to workflows together with its own records."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..db.advisory_locks import LockSpace, lock_name
from ..db.statements import Database
from ..db.transactions import Transaction

T = TypeVar("T")


def run_atomically(fn: Callable[[], T], locks: Sequence[str] = ()) -> T:
    """Commits the workflow calls and the ORM writes that ``fn`` makes in one transaction.

    ``fn`` is called again if the transaction has to be retried, as after a deadlock. Calls that
    have a name in ``locks`` in common run one after the other.
    """

    def work(db: Database) -> T:
        for name in locks:
            lock_name(db, LockSpace.ADMIN_FORM, name)
        return fn()

    return Transaction(work).commit()
