"""Decides how many workflows a worker claims from a queue, and from which partitions.

Partitions take turns in key order, so that a long one cannot hold up the others. A worker reads
them a page at a time, and remembers where it stopped.

Rate limits and partition limits apply only to starts, which are workflows' first claims. A workflow
that resumes after a wait is already counted in its partition, and has been counted in the rate.
The SQL is in ``claims.py`` and ``usage.py``.
"""

from collections import Counter, deque
from typing import Any, NamedTuple

from ...db.statements import Database
from ...engine.claim import Claim, Claimant
from . import claims, queue_rows
from .bookmarks import Bookmark, BookmarkKeeper
from .claims import Partition, Quota
from .usage import Usage, lock_and_count, record_rate_uses
from .waiting_work import Backlog, Search

#: The most partitions that one page grows to.
_MAX_PAGE_SIZE = 1000


class ClaimResult(NamedTuple):
    """A claim result holds the workflows that were claimed, and says when to try again."""

    claims: list[Claim]
    #: Trying again at once may find more.
    more: bool = False
    #: When a rate limit next allows a start.
    retry_at: int | None = None
    #: A concurrency limit is reached, so nothing can be claimed until a run ends.
    at_limit: bool = False


class Claimer:
    """A claimer takes work from one queue for one worker, and tracks whose turn is next."""

    def __init__(self, worker: Claimant, bookmarks: BookmarkKeeper | None = None) -> None:
        self.worker = worker
        #: The test helpers have none, so that their order never depends on timing.
        self._bookmarks = bookmarks
        #: The key at which the next page begins. There is one for when the rate limit allows starts
        #: and one for when it does not, so that a search for resuming workflows alone does not cost
        #: the partitions that it passes their turn to start one.
        self._cursors = {True: "", False: ""}
        self._page_size = 0
        #: How often the search has reached the last partition since it last found work.
        self._idle_rounds = 0
        #: The earliest start that a partition's rate limit allows, on the pages of that search.
        self._retry_at: int | None = None
        #: The periods of the queue's and the partitions' rate limits at the last claim.
        self._periods: list[int | None] = [None, None]

    def claim(
        self, db: Database, backlog: Backlog, names: list[str], room: int, running_here: int
    ) -> ClaimResult:
        """Claims up to ``room`` workflows that have one of the ``names``, within the limits.

        ``running_here`` is how many of the queue's workflows this process is already running.
        """
        limits, search = backlog.limits, Search(self.worker, backlog, names)
        if worker_concurrency := limits.get("worker_concurrency"):
            room = min(room, worker_concurrency - running_here)
            if room <= 0:
                return ClaimResult([], at_limit=True)
        if not any(limits.values()):
            return self._take(db, search, room, room)

        # Other processes claim under the same limits, so they are checked under the queue's lock.
        with db.transaction():
            usage = self._lock_and_count(db, backlog)
            if concurrency := limits.get("concurrency"):
                room = min(room, concurrency - usage.running)
            if worker_concurrency:
                room = min(room, worker_concurrency - usage.running_here)
            if room <= 0:
                return ClaimResult([], at_limit=True)
            rate = _rate(limits, "rate_limit")
            starts = min(room, max(rate.starts - usage.starts, 0)) if rate else room
            result = self._take(db, search, room, starts)
            _record_starts(db, backlog, result.claims)
        if rate and sum(claim.fresh for claim in result.claims) + usage.starts >= rate.starts:
            retry_at = usage.next_start or result.claims[0].now + rate.period_ms
            return result._replace(retry_at=min(retry_at, result.retry_at or retry_at))
        return result

    def _lock_and_count(self, db: Database, backlog: Backlog) -> Usage:
        usage = lock_and_count(db, backlog.queue, self.worker.id)
        rates = [_rate(backlog.limits, name) for name in ("rate_limit", "partition_rate_limit")]
        if (periods := [rate.period_ms if rate else None for rate in rates]) != self._periods:
            # Otherwise a change from one a day to one a second would take a day to have effect.
            queue_rows.shorten_rate_uses(db, backlog.queue, *periods)
            usage, self._periods = lock_and_count(db, backlog.queue, self.worker.id), periods
        return usage

    def _take(self, db: Database, search: Search, room: int, starts: int) -> ClaimResult:
        """Claims up to ``room`` workflows, of which at most ``starts`` are fresh."""
        if not search.backlog.has_partitions and starts == room:
            taken = self._take_from_front(db, search, room)
            return ClaimResult(taken, more=len(taken) == room)

        limits, page_size = search.backlog.limits, max(self._page_size, 2 * room)
        page = self._read_page(db, search, self._cursors[starts > 0], page_size, room)
        quotas, last_served = _share_out(page, room, starts, limits)
        taken = claims.claim(db, search, quotas) if quotas else []

        filled = len(taken) == room or (0 < starts <= sum(claim.fresh for claim in taken))
        if page:
            # A key cannot contain NUL, so adding \x01 gives the very next possible key.
            self._cursors[starts > 0] = (last_served if filled else page[-1].key) + "\x01"
        # Pages double in size, to get quickly past many partitions that can start nothing.
        self._page_size = 0 if filled else min(2 * page_size, _MAX_PAGE_SIZE)
        if taken:
            self._idle_rounds = 0
        # The search may have begun halfway, so it has seen every partition only in a second round.
        more = len(taken) == room or (len(page) == page_size and self._idle_rounds < 2)
        times = _next_partition_start(page, taken, limits), self._retry_at
        retry_at = min((time for time in times if time is not None), default=None)
        self._retry_at = retry_at if more and not taken else None
        if not more:
            self._idle_rounds = 0
        return ClaimResult(taken, more, retry_at)

    def _take_from_front(self, db: Database, search: Search, room: int) -> list[Claim]:
        """Claims from the bookmark, if there is one, and from the very front if that is too few."""

        def take(count: int, bookmark: Bookmark | None = None) -> list[Claim]:
            return claims.claim(db, search, [{"key": "", "take": count, "starts": count}], bookmark)

        if (keeper := self._bookmarks) is None:
            return take(room)
        bookmark = keeper.get(db, search.backlog.queue)
        taken = take(room, bookmark)
        if bookmark is not None and len(taken) < room:
            taken += take(room - len(taken))
        keeper.has_backlog |= len(taken) == room
        return taken

    def _read_page(
        self, db: Database, search: Search, cursor: str, size: int, room: int
    ) -> list[Partition]:
        """Reads partitions from the cursor on, and wraps around to the first if they run out."""
        page = claims.partitions(db, search, cursor, size, room)
        if len(page) < size:
            self._idle_rounds += 1
            if cursor:
                wrapped = claims.partitions(db, search, "", size - len(page), room)
                page += [partition for partition in wrapped if partition.key < cursor]
        return page


class _Rate(NamedTuple):
    """A rate limit allows this many starts in any period of this length."""

    starts: int
    period_ms: int


def _rate(limits: dict[str, Any], name: str) -> _Rate | None:
    return _Rate(*stored) if (stored := limits.get(name)) else None


def _share_out(
    page: list[Partition], room: int, starts: int, limits: dict[str, Any]
) -> tuple[list[Quota], str]:
    """Gives the partitions one workflow each, round after round, until the room is used up.

    Returns their quotas, and the key of the partition that had the last turn.
    """
    quotas: dict[str, Quota] = {}
    turns = deque((partition, _allowed_starts(partition, limits)) for partition in page)
    last_served = ""
    while turns and room:
        partition, allowed_starts = turn = turns.popleft()
        quota = quotas.get(partition.key) or {"key": partition.key, "take": 0, "starts": 0}
        if quota["take"] >= partition.resuming:
            if not starts or quota["starts"] >= allowed_starts:
                continue
            quota["starts"] += 1
            starts -= 1
        quota["take"] += 1
        quotas[partition.key], last_served = quota, partition.key
        room -= 1
        turns.append(turn)
    return list(quotas.values()), last_served


def _allowed_starts(partition: Partition, limits: dict[str, Any]) -> int:
    """Returns how many fresh workflows the partition's own limits let it start now."""
    allowed = partition.fresh
    if partition.key and (concurrency := limits.get("partition_concurrency")):
        allowed = min(allowed, concurrency - partition.in_progress)
    if partition.key and (rate := _rate(limits, "partition_rate_limit")):
        allowed = min(allowed, rate.starts - partition.starts)
    return allowed


def _next_partition_start(
    page: list[Partition], taken: list[Claim], limits: dict[str, Any]
) -> int | None:
    """Returns the earliest time at which a partition that is at its rate limit can start again."""
    if not (rate := _rate(limits, "partition_rate_limit")):
        return None
    started = Counter(claim.partition for claim in taken if claim.fresh)
    return min(
        (
            each.next_start or taken[0].now + rate.period_ms
            for each in page
            if each.key and each.fresh and each.starts + started[each.key] >= rate.starts
        ),
        default=None,
    )


def _record_starts(db: Database, backlog: Backlog, taken: list[Claim]) -> None:
    """Counts the fresh workflows against the queue's and the partitions' rate limits."""
    started = Counter(claim.partition for claim in taken if claim.fresh)
    uses: list[dict[str, object]] = []
    if started and (rate := _rate(backlog.limits, "rate_limit")):
        uses.append({"key": "", "starts": started.total(), "period": rate.period_ms})
    if rate := _rate(backlog.limits, "partition_rate_limit"):
        uses += [
            {"key": key, "starts": n, "period": rate.period_ms} for key, n in started.items() if key
        ]
    if uses:
        record_rate_uses(db, backlog.queue, uses)
