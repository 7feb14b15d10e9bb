"""Lets the admin commit a change to workflows together with its own log entries."""

from collections.abc import Callable
from typing import TypeVar

from ..db.transactions import Transaction

T = TypeVar("T")


def run_atomically(fn: Callable[[], T]) -> T:
    """Commits the workflow calls and the ORM writes that ``fn`` makes in one transaction.

    ``fn`` is called again if the transaction has to be retried, as after a deadlock.
    """
    return Transaction(lambda db: fn()).commit()
