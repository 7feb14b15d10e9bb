"""The loop that finds work, claims it, and checks that the executor still owns what it runs.

It *looks* at the queues with one query, when it is *nudged* by a notification or a commit of its
own process, and about once a second anyway. Then it claims from each queue that has work, in turn.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ..conf import config
from ..db import notifications
from ..db.notifications import notifier
from ..db.worker_connection import WorkerConnection
from ..engine import definitions, histories
from ..features import compensation, deadlocks
from ..features.blocking import requeue_blocked
from ..features.maps import pacing
from ..features.queues import usage
from ..features.queues.bookmarks import BookmarkKeeper
from ..features.queues.claiming import Claimer
from ..features.queues.waiting_work import Backlog
from ..inspection.workers import serves_queue
from ..status import EXCLUSIVE_QUEUE, UNDO_WORKFLOW
from . import leases
from .due_work import move_due_work
from .run_pool import RunPool
from .service import Service, Throttle, logger

_POLL_SECONDS = 0.9
_POLL_SECONDS_UNNOTIFIED = 0.2
#: With no room for more work there is no hurry, and under load notifications never stop.
_BUSY_LOOK_SECONDS = 0.02
_AUDIT_SECONDS = 0.9
_UNBLOCK_SECONDS = 1.8
_IDLE_MAPS_SECONDS = 10
_DEADLOCK_SECONDS = 0.8


@dataclass
class _Queue:
    """This is what the poller remembers about a queue that has work waiting."""

    backlog: Backlog
    claimer: Claimer
    #: A claim that found nothing is not repeated so often that it would load the database.
    cold_until: dict[object, float] = field(default_factory=dict)
    #: A limit holds back work that is due.
    held_back: bool = False
    #: How many async workflows have been claimed from it since the last sync one.
    async_streak: int = 0


class QueuePoller(Service):
    """The only thread of an executor that claims from the queues."""

    def __init__(
        self, pool: RunPool, served: list[str] | None, on_backlog: Callable[[], None]
    ) -> None:
        super().__init__("queue poller")
        self._pool, self._served, self._on_backlog = pool, served, on_backlog
        self._db = WorkerConnection("queue poller")
        self._queues: dict[str, _Queue] = {}
        #: The queues that may have something to claim, in the order of their turns.
        self._hot: deque[str] = deque()
        self._nudges = self._nudges_seen = 0
        self._looked_at = self._look_at = self._follow_up_at = 0.0
        self._audit_at = self._tidied_at = self._unblock_at = self._idle_maps_at = 0.0
        self._skew = self._deadlocks_at = self._orphans_at = 0.0
        self._throttle = Throttle()
        self._more_is_due = True
        self._is_idle = False
        #: It is sleeping only until its throttle allows the next look, so it needs no waking.
        self._look_is_planned = False
        pool.on_room, pool.on_change = self._room_made, self.nudge

    def nudge(self, urgent: bool = False, *, audit: bool = False, follow_up: bool = False) -> None:
        """Something may have become claimable or, with ``audit``, may have been taken away."""
        self._nudges += 1
        if urgent:
            self._look_at = 0
        if audit:
            self._audit_at = 0
        if follow_up:
            self._follow_up_at = time.monotonic() + notifications.QUIET_SECONDS * 1.5
        # Waking a thread for each of a body's starts would cost that body the GIL each time.
        if urgent or audit or not self._look_is_planned:
            self.wake()

    @property
    def idle_at(self) -> float | None:
        """When the last look at the queues began, if nothing has been found or heard of since."""
        return self._looked_at if self._nudges == self._nudges_seen and self._is_idle else None

    @property
    def has_backlog(self) -> bool:
        """Whether there may be work that it has had no room to claim."""
        return bool(self._hot)

    def _room_made(self) -> None:
        if self._hot or (self._nudges != self._nudges_seen and not self._pool.is_busy):
            self.wake()

    def turn(self) -> float:
        pool, now = self._pool, time.monotonic()
        self._is_idle = self._look_is_planned = False
        try:
            if now >= self._audit_at:
                self._audit_at = now + _AUDIT_SECONDS
                self._audit()
            if stopped := pool.take_stopped():
                compensation.delay_undo(self._db, pool.id, stopped, 0)
                self._db.effects.new_work = True
            pool.release_unstarted()
            pool.children.save_overdue()
            pool.start_large()
            pool.share_async_cap()
            if pool.stopping or now >= pool.lease_until:
                return 0.05
            if now >= self._unblock_at:
                self._unblock(now)
            if now >= self._idle_maps_at:
                self._idle_maps_at = now + _IDLE_MAPS_SECONDS
                pacing.nudge_idle(self._db)
            if now >= self._next_look():
                self._look(now)
            if now >= self._deadlocks_at and EXCLUSIVE_QUEUE in self._queues:
                self._break_deadlocks()
            self._prevent_starvation()
            again = self._claim_round()
        finally:
            if self._db.effects:
                notifier.publish(self._db.take_effects())
        held_back = any(queue.held_back for queue in self._queues.values())
        self._is_idle = not (self._hot or self._more_is_due or held_back)
        if again:
            return 0
        if self._hot:
            self._on_backlog()
        self._look_is_planned = self._nudges != self._nudges_seen
        wait = min(self._next_look(), self._audit_at) - time.monotonic()
        return min(wait, 0.05) if self._hot or pool.has_unstarted else wait

    def close(self) -> None:
        self._db.close()

    def _next_look(self) -> float:
        due = min(self._look_at, self._follow_up_at or math.inf)
        if self._nudges != self._nudges_seen:
            # While its own workflows run, they cause most nudges and are not waiting on the answer.
            due = min(due, self._throttle.next_at if self._pool.is_busy else 0)
        return max(due, self._looked_at + _BUSY_LOOK_SECONDS) if self._hot else due

    def _look(self, now: float) -> None:
        nudges = self._nudges
        self._throttle.spend()
        if now >= self._follow_up_at:
            self._follow_up_at = 0
        self._look_at = 0  # If this fails, the next turn tries again.
        snapshot, moved = move_due_work(self._db)
        self._nudges_seen, self._looked_at = nudges, now
        self._skew = time.monotonic() - snapshot.now / 1000
        self._look_at = now + (_POLL_SECONDS if notifier.listening else _POLL_SECONDS_UNNOTIFIED)
        dues = [due for due in (snapshot.next_timer, snapshot.next_deadline) if due is not None]
        self._more_is_due = any(due <= snapshot.now for due in dues) or snapshot.wakeups
        if self._more_is_due:
            # What did not move is held by somebody's transaction, or was wanted by nobody.
            self._look_at = now + (0 if moved else 0.02)
        for due in dues:
            if due > snapshot.now:
                self._look_by(due)

        backlogs = [b for b in snapshot.backlogs if serves_queue(self._served, b.queue)]
        known, self._queues = self._queues, {}
        for backlog in backlogs:
            if (queue := known.get(backlog.queue)) is None:
                queue = _Queue(backlog, Claimer(self._pool.claimant, BookmarkKeeper()))
            queue.backlog = backlog
            self._queues[backlog.queue] = queue
        # A queue that has just got work goes before those that have been having turns.
        waiting = [name for name in self._hot if name in self._queues]
        self._hot = deque([*sorted(self._queues.keys() - set(waiting)), *waiting])
        if now >= self._tidied_at + (5 if any(b.limits for b in backlogs) else 60):
            self._tidied_at = now
            usage.delete_expired_rate_uses(self._db)

    def _unblock(self, now: float) -> None:
        if offered := requeue_blocked(self._db, self._pool.code, self._served):
            logger.info("Blocked workflows to be tried against this code: %d", offered)
            self.nudge(urgent=True)
        else:
            self._unblock_at = now + _UNBLOCK_SECONDS

    def _break_deadlocks(self) -> None:
        """The search grows with the number of wanted locks, so a slow one is made less often."""
        began = time.monotonic()
        self._deadlocks_at = began + _DEADLOCK_SECONDS  # In case it fails.
        if deadlocks.break_circles(self._db):
            self.nudge(urgent=True)
        else:
            # The time includes any stall of the machine, which must not put the next search off.
            self._deadlocks_at += min((time.monotonic() - began) * 50, 4)

    def _look_by(self, moment: int) -> None:
        self._look_at = min(self._look_at, moment / 1000 + self._skew)

    def _prevent_starvation(self) -> None:
        """If other queues' steps hold every thread, gives one to a queue that has none."""
        pool = self._pool
        if self._hot and pool.governor.is_at_standstill:
            busy = {run.claim.queue for run in pool.runs.copy().values()}
            starved = next((name for name in self._hot if name not in busy), None)
            if starved is not None and pool.governor.admit_one():
                self._hot.remove(starved)
                self._hot.appendleft(starved)

    def _claim_round(self) -> bool:
        """Gives each hot queue one turn, at an equal share of the room. True to go round again."""
        pool, again = self._pool, False
        for left in range(len(self._hot), 0, -1):
            name = self._hot[0]
            queue, began = self._queues[name], time.monotonic()
            if (capacity := pool.capacity(queue.async_streak)) is None:
                return False
            self._hot.rotate(-1)
            if began < queue.cold_until.get(capacity.kinds, 0) or pool.budget.is_crowded_by(name):
                continue
            limits = queue.backlog.limits
            here = pool.running_on(name) if limits.get("worker_concurrency") else 0
            room, queue.claimer.worker = math.ceil(capacity.room / left), pool.claimant
            try:
                result = queue.claimer.claim(self._db, queue.backlog, capacity.names, room, here)
                replayed = [claim.id for claim in result.claims if claim.has_history]
                small = histories.read_small(self._db, replayed) if replayed else {}
            except BaseException:
                self._audit_at = self._orphans_at = 0  # The claim may have committed.
                raise
            pool.accept(result.claims, small, limited=any(limits.values()))
            are_async = all(definitions.workflows[claim.name].is_async for claim in result.claims)
            queue.async_streak = queue.async_streak + len(result.claims) if are_async else 0
            queue.held_back = result.at_limit or result.retry_at is not None
            if result.retry_at is not None:
                self._look_by(result.retry_at)
            if not result.claims and (spent := time.monotonic() - began) > 0.01:
                queue.cold_until[capacity.kinds] = time.monotonic() + min(spent * 4, 0.5)
            if result.more:
                again = True
            elif capacity.is_whole:
                self._hot.pop()
            elif not result.claims:
                queue.cold_until[capacity.kinds] = time.monotonic() + 0.25
        return again

    def _owned(self, runs: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        """Returns what this executor owns, or after a slow search, only which of its runs it owns.

        While an old snapshot is open, that search reads every claim that has been made since.
        """
        if (began := time.monotonic()) < self._orphans_at:
            return leases.running_among(self._db, [id for id, _ in runs]).intersection(runs)
        owned = leases.owned(self._db, self._pool.id, self._pool.process)
        self._orphans_at = began + min((time.monotonic() - began) * 100, 5)
        return owned

    def _audit(self) -> None:
        """Compares what the database says that this executor owns with what it is running.

        Apart from local children, only this thread claims, and a run is forgotten only after its
        last write. So a row that was unknown before the query is an orphan, left by a claim whose
        answer was lost.
        """
        pool = self._pool
        runs = pool.runs.copy()
        owned = self._owned(runs)
        for id, owner in owned - runs.keys():
            # A local child leaves ``claiming`` only after it has entered ``runs``.
            if owner not in pool.children.claiming and (id, owner) not in pool.runs:
                pool.release_orphan(id, owner)
        lost = [run for key, run in runs.items() if key not in owned and not run.is_saving_result]
        for run in lost:
            run.lose()
        if busy := [run.id for run in lost if run.attempts and run.claim.name != UNDO_WORKFLOW]:
            compensation.delay_undo(self._db, pool.id, busy, config().lease_ms)
