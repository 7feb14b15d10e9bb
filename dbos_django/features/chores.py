"""Chores: the tidying up that optional apps ask workers to do in the background.

No guarantee may depend on a chore, since it runs late, and on several workers at once. The test
helpers and ``manage.py workflows prune`` do the chores too.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..db.statements import Database


class Chore(NamedTuple):
    """A chore is a function that workers call every so many seconds."""

    #: It does a batch of work, and returns whether there may be more.
    work: Callable[[Database], bool]
    seconds: float


#: An app adds its chores to this list when it is ready.
chores: list[Chore] = []


def do_all(db: Database) -> None:
    for chore in chores:
        while chore.work(db):
            pass
