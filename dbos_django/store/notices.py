"""News between processes, by NOTIFY. It only shortens waits: every listener also polls."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from .db import Db, Statement

CHANNEL = "dbos"
#: For this long after it has announced work, a process outside the workers announces no more.
#: A worker that hears of work looks again a little later than that.
QUIET_SECONDS = 0.005

_KEYS_PER_NOTICE = 850  # A payload is under 8,000 bytes.
_MAX_KEYS = 10 * _KEYS_PER_NOTICE


def key_of(workflow_id: str) -> str:
    """Short, and no user's data. A collision costs one needless look."""
    return f"{zlib.crc32(workflow_id.encode()):x}"


class Notice(NamedTuple):
    sender: str
    work: bool
    aborted: bool
    #: None if so much has changed that everybody should look.
    keys: list[str] | None

    @classmethod
    def parse(cls, payload: str) -> "Notice":
        head, _, keys = payload.partition(" ")
        sender, _, flags = head.partition(":")
        return cls(sender, "w" in flags, "a" in flags, None if "*" in flags else keys.split())


_NOTIFY = Statement("notify", f"SELECT pg_notify('{CHANNEL}', %(payload)s::text)")


def send(db: Db, sender: str, *, work: bool, aborted: bool, changed: Iterable[str]) -> None:
    """Call it after the commit: a transaction that notifies takes a server-wide lock to commit."""
    keys = [key_of(id) for id in changed]
    flags = "w" * work + "a" * aborted
    if len(keys) > _MAX_KEYS:
        keys, flags = [], flags + "*"
    for start in range(0, len(keys) or 1, _KEYS_PER_NOTICE):
        some = " ".join(keys[start : start + _KEYS_PER_NOTICE])
        db.run(_NOTIFY, payload=f"{sender}:{flags} {some}")
