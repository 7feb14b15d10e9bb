"""Locks names, such as a queue's, with Postgres's advisory locks."""

from enum import IntEnum

from .statements import Database, Statement


class LockSpace(IntEnum):
    """A kind of name that is locked. Its number is the first half of each lock's key.

    The numbers must never change, because two releases lock the same names in a rolling deploy.
    """

    QUEUE = 1684172659
    FORK_CALL = 1684172660
    ADMIN_FORM = 1684172661
    INBOX_FOLDER = 1684172671


_LOCK = {
    space: Statement(
        f"lock_{space.name.lower()}",
        f"SELECT pg_advisory_xact_lock({space}, hashtext(%(name)s::text))",
    )
    for space in LockSpace
}


def lock_name(db: Database, space: LockSpace, name: str) -> None:
    """Waits for the lock on a name, and holds it until the transaction ends."""
    db.run(_LOCK[space], name=name)
