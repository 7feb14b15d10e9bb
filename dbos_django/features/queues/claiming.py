"""Taking work from one queue, within its limits and fairly among its partitions."""

from collections import Counter, deque
from typing import Any, NamedTuple

from ...db.statements import Database
from ...engine.claim import Claim, Claimant
from . import claims, queue_rows
from .claims import Backlog, Lane, Quota, Usage

_MAX_PAGE = 1000


class ClaimResult(NamedTuple):
    claims: list[Claim]
    #: Asking again at once may bring more.
    more: bool = False
    #: When a rate limit next allows a start.
    retry_at: int | None = None
    #: It is waiting for running workflows to end.
    at_limit: bool = False


class Claimer:
    """One worker's place in one queue's round of partitions."""

    def __init__(self, worker: Claimant) -> None:
        self._worker = worker
        #: By whether the rate allows starts. A search for begun work alone must not cost the
        #: partitions that it passes their turns.
        self._cursors = {True: "", False: ""}
        self._page = 0
        #: How often the round has come back to the first partition since it last found work.
        self._idle_rounds = 0
        #: The soonest start that a partition's rate allows, on the pages of that search.
        self._retry_at: int | None = None
        self._periods: list[int | None] = [None, None]

    def claim(
        self, db: Database, backlog: Backlog, names: list[str], room: int, running_here: int
    ) -> ClaimResult:
        limits = backlog.limits
        if (most := limits.get("worker_concurrency")) and (
            room := min(room, most - running_here)
        ) <= 0:
            return ClaimResult([], at_limit=True)
        if not any(value for key, value in limits.items() if key != "worker_concurrency"):
            return self._take(db, backlog, names, room, room)
        with db.transaction():
            usage = self._lock_and_count(db, backlog)
            if (most := limits.get("concurrency")) and (
                room := min(room, most - usage.running)
            ) <= 0:
                return ClaimResult([], at_limit=True)
            rate = limits.get("rate_limit")
            starts = min(room, max(rate[0] - usage.starts, 0)) if rate else room
            haul = self._take(db, backlog, names, room, starts)
            _spend_rates(db, backlog, haul.claims)
        if rate and sum(claim.fresh for claim in haul.claims) + usage.starts >= rate[0]:
            retry_at = usage.next_start or haul.claims[0].now + rate[1]
            return haul._replace(retry_at=min(retry_at, haul.retry_at or retry_at))
        return haul

    def _lock_and_count(self, db: Database, backlog: Backlog) -> Usage:
        usage = claims.lock_and_count(db, backlog.queue)
        rates = map(backlog.limits.get, ("rate_limit", "partition_rate_limit"))
        if (periods := [rate[1] if rate else None for rate in rates]) != self._periods:
            # Else a change from one a day to one a second would take a day to show.
            queue_rows.shorten_rate_uses(db, backlog.queue, *periods)
            usage, self._periods = claims.lock_and_count(db, backlog.queue), periods
        return usage

    def _take(
        self, db: Database, backlog: Backlog, names: list[str], room: int, starts: int
    ) -> ClaimResult:
        queue = backlog.queue
        if not backlog.has_partitions and starts == room:
            quota: Quota = {"key": "", "take": room, "starts": room}
            taken = claims.claim(db, self._worker, queue, names, [quota])
            return ClaimResult(taken, more=len(taken) == room)

        page, cursor = max(self._page, 2 * room), self._cursors[starts > 0]
        lanes = claims.lanes(db, self._worker, queue, names, cursor, page, room)
        if len(lanes) < page:
            self._idle_rounds += 1
            if cursor:
                start = claims.lanes(db, self._worker, queue, names, "", page - len(lanes), room)
                lanes += [lane for lane in start if lane.key < cursor]
        quotas, last = share(lanes, room, starts, backlog.limits)
        taken = claims.claim(db, self._worker, queue, names, quotas) if quotas else []

        filled = len(taken) == room or (0 < starts <= sum(claim.fresh for claim in taken))
        if lanes:
            # Keys hold no NUL, so this is the first key there can be after that one.
            self._cursors[starts > 0] = (last if filled else lanes[-1].key) + "\x01"
        # Through a long stretch of partitions that can start nothing, the strides lengthen.
        self._page = 0 if filled else min(2 * page, _MAX_PAGE)
        if taken:
            self._idle_rounds = 0
        more = len(taken) == room or (len(lanes) == page and self._idle_rounds < 2)
        times = _next_partition_start(lanes, taken, backlog.limits), self._retry_at
        retry_at = min((time for time in times if time is not None), default=None)
        self._retry_at = retry_at if more and not taken else None
        if not more:
            self._idle_rounds = 0
        return ClaimResult(taken, more, retry_at)


def share(
    lanes: list[Lane], room: int, starts: int, limits: dict[str, Any]
) -> tuple[list[Quota], str]:
    """Deals out the room one place at a time. Returns the quotas and the last lane dealt to."""
    quotas: dict[str, Quota] = {}
    turns = deque((lane, _may_start(lane, limits)) for lane in lanes)
    last = ""
    while turns and room:
        lane, fresh = turn = turns.popleft()
        quota = quotas.get(lane.key) or {"key": lane.key, "take": 0, "starts": 0}
        if quota["take"] >= lane.begun:
            if not starts or quota["starts"] >= fresh:
                continue
            quota["starts"] += 1
            starts -= 1
        quota["take"] += 1
        quotas[lane.key], last = quota, lane.key
        room -= 1
        turns.append(turn)
    return list(quotas.values()), last


def _may_start(lane: Lane, limits: dict[str, Any]) -> int:
    """Work that has begun already holds its place and has paid its rate, so only starts count."""
    allowed = lane.fresh
    if lane.key and (most := limits.get("partition_concurrency")):
        allowed = min(allowed, most - lane.holders)
    if lane.key and (rate := limits.get("partition_rate_limit")):
        allowed = min(allowed, rate[0] - lane.starts)
    return allowed


def _next_partition_start(
    lanes: list[Lane], taken: list[Claim], limits: dict[str, Any]
) -> int | None:
    if not (rate := limits.get("partition_rate_limit")):
        return None
    started = Counter(claim.partition for claim in taken if claim.fresh)
    return min(
        (
            lane.next_start or taken[0].now + rate[1]
            for lane in lanes
            if lane.key and lane.fresh and lane.starts + started[lane.key] >= rate[0]
        ),
        default=None,
    )


def _spend_rates(db: Database, backlog: Backlog, taken: list[Claim]) -> None:
    started = Counter(claim.partition for claim in taken if claim.fresh)
    uses: list[dict[str, object]] = []
    if started and (rate := backlog.limits.get("rate_limit")):
        uses.append({"key": "", "starts": started.total(), "period": rate[1]})
    if rate := backlog.limits.get("partition_rate_limit"):
        uses += [{"key": key, "starts": n, "period": rate[1]} for key, n in started.items() if key]
    if uses:
        claims.spend_rate(db, backlog.queue, uses)
