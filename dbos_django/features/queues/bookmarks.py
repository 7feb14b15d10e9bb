"""Lets claims skip the index entries of workflows that have left the front of a queue.

Postgres cannot remove such entries while an older snapshot is open, as it is during ``pg_dump`` or
a long report. Each claim would then read past every workflow that has been claimed since. So a
worker with a backlog times the search for the queue's first fresh workflow now and then. If that
is slow, it keeps the place as a *bookmark*, and claims from there until the next search.

Workflows that resume, or have a better priority, are still claimed first. A workflow that enters
the skipped stretch, because its delay ends or its start commits late, waits for the next search.
"""

import time
from typing import NamedTuple

from ...db.statements import Database, Statement
from .waiting_work import FRESH, PARTITION, front_of

#: A search that takes less than this is not worth avoiding.
_SLOW_SECONDS = 0.002
_MIN_SECONDS, _MAX_SECONDS = 0.25, 5
#: Within those bounds, the time between searches is this many times what one takes.
_SPACING = 80
#: Between searches, the bookmark is moved this often past what has been claimed.
_ADVANCE_SECONDS = 0.1

_FROM_BOOKMARK = f"""
    {PARTITION} = '' AND {FRESH} = (SELECT true)
    AND (priority, position) >= ((%(priority)s)::int, %(position)s::bigint)
"""
_FIND_FIRST = Statement(
    "find_first_fresh",
    f"""
    SELECT *, extract(epoch FROM clock_timestamp() - statement_timestamp())::float8
    FROM ({front_of(False, "priority, position", _FROM_BOOKMARK, "priority, position", "1")}) front
    """,
)


class Bookmark(NamedTuple):
    """This is the place in line of a queue's first fresh workflow."""

    priority: int
    position: int


_FRONT = Bookmark(-(2**31), -(2**62))


class BookmarkKeeper:
    """Keeps one worker's bookmark for one queue, for as long as claims fill their room."""

    def __init__(self) -> None:
        #: The claimer sets this when a claim fills its room. Each search clears it.
        self.has_backlog = False
        self._bookmark: Bookmark | None = None
        self._search_at = time.monotonic() + _MIN_SECONDS
        self._advance_at = 0.0

    def get(self, db: Database, queue: str) -> Bookmark | None:
        """Returns where a claim may begin, or None if it should begin at the very front."""
        now = time.monotonic()
        if now >= self._search_at and not self.has_backlog:
            self._bookmark = None
        elif now >= self._search_at:
            self.has_backlog = False
            first, seconds = _find_first(db, queue, _FRONT)
            if seconds > _SLOW_SECONDS and self._bookmark is None:
                # That search may have marked the entries as dead, or the server may have stalled.
                first, seconds = _find_first(db, queue, _FRONT)
            self._bookmark = first if seconds > _SLOW_SECONDS else None
            self._search_at = now + min(max(seconds * _SPACING, _MIN_SECONDS), _MAX_SECONDS)
        elif self._bookmark is not None and now >= self._advance_at:
            self._bookmark, _ = _find_first(db, queue, self._bookmark)
            self._advance_at = now + _ADVANCE_SECONDS
        return self._bookmark


def _find_first(db: Database, queue: str, start: Bookmark) -> tuple[Bookmark | None, float]:
    """Also returns the time that the server took, which is free of waits for the GIL."""
    for priority, position, seconds in db.run(_FIND_FIRST, queue=queue, **start._asdict()):
        return Bookmark(priority, position), seconds
    return None, 0
