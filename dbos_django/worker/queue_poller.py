"""The loop that finds work, claims it, and checks that the worker still owns what it runs."""

import math
import time
from collections import deque
from dataclasses import dataclass, field

from ..conf import config
from ..db import notifications
from ..db.notifications import notifier
from ..db.worker_connection import WorkerConnection
from ..engine import checkpoints
from ..features import compensation
from ..features.blocking import requeue_blocked
from ..features.queues import claims
from ..features.queues.claiming import Claimer
from ..features.queues.claims import Backlog
from ..inspection.workers import serves_queue
from ..status import UNDO_WORKFLOW
from . import leases
from .due_work import sweep
from .run_pool import RunPool
from .service import Service, Throttle, logger

_POLL_SECONDS = 0.9
_POLL_SECONDS_UNAIDED = 0.2
#: With no room for more work there is no hurry, and under load notifications never stop.
_BUSY_SURVEY_SECONDS = 0.02
_AUDIT_SECONDS = 0.9
_HEAL_SECONDS = 1.8


@dataclass
class _Queue:
    backlog: Backlog
    claimer: Claimer
    #: A claim that found nothing is not repeated so often that it would load the database.
    cold_until: dict[object, float] = field(default_factory=dict)
    #: A limit holds back work that is due.
    held_back: bool = False


class QueuePoller(Service):
    def __init__(self, executor: RunPool, served: list[str] | None) -> None:
        super().__init__("dispatcher")
        self._executor, self._served = executor, served
        self._link = WorkerConnection("dispatcher")
        self._queues: dict[str, _Queue] = {}
        #: The queues that may have something to claim, in the order of their turns.
        self._hot: deque[str] = deque()
        self._nudges = self._nudges_seen = 0
        self._surveyed_at = self._survey_at = self._follow_up_at = 0.0
        self._audit_at = self._tidied_at = self._heal_at = 0.0
        self._skew = 0.0
        self._pace = Throttle()
        self._more_is_due = True
        self._is_idle = False
        #: It sleeps with nudges unanswered, and so no longer than its pace demands.
        self._survey_is_planned = False
        executor.on_room, executor.on_change = self._room_made, self.nudge

    def nudge(self, urgent: bool = False, *, audit: bool = False, follow_up: bool = False) -> None:
        """Something may have become claimable or, with ``audit``, may have been taken away."""
        self._nudges += 1
        if urgent:
            self._survey_at = 0
        if audit:
            self._audit_at = 0
        if follow_up:
            self._follow_up_at = time.monotonic() + notifications.QUIET_SECONDS * 1.5
        # Waking a thread for each of a body's starts would cost that body the GIL each time.
        if urgent or audit or not self._survey_is_planned:
            self.wake()

    @property
    def idle_at(self) -> float | None:
        """When the last survey began, if nothing has been found or heard of since."""
        return self._surveyed_at if self._nudges == self._nudges_seen and self._is_idle else None

    def _room_made(self) -> None:
        if self._hot or (self._nudges != self._nudges_seen and not self._executor.is_busy):
            self.wake()

    def turn(self) -> float:
        executor, now = self._executor, time.monotonic()
        self._is_idle = self._survey_is_planned = False
        try:
            if now >= self._audit_at:
                self._audit_at = now + _AUDIT_SECONDS
                self._audit()
            if stopped := executor.take_stopped():
                compensation.delay_undo(self._link, executor.id, stopped, 0)
                self._link.effects.work = True
            executor.hand_back_unstarted()
            if executor.stopping or now >= executor.lease_until:
                return 0.05
            if now >= self._heal_at:
                self._heal(now)
            if now >= self._next_survey():
                self._survey(now)
            again = self._claim_round()
        finally:
            if self._link.effects:
                notifier.publish(self._link.take_effects())
        held_back = any(queue.held_back for queue in self._queues.values())
        self._is_idle = not (self._hot or self._more_is_due or held_back)
        if again:
            return 0
        self._survey_is_planned = self._nudges != self._nudges_seen
        wait = min(self._next_survey(), self._audit_at) - time.monotonic()
        return min(wait, 0.02) if self._hot or executor.has_unstarted else wait

    def close(self) -> None:
        self._link.close()

    def _next_survey(self) -> float:
        due = min(self._survey_at, self._follow_up_at or math.inf)
        if self._nudges != self._nudges_seen:
            # While its own workflows run, they cause most nudges and are not waiting on the answer.
            due = min(due, self._pace.next_at if self._executor.is_busy else 0)
        return max(due, self._surveyed_at + _BUSY_SURVEY_SECONDS) if self._hot else due

    def _survey(self, now: float) -> None:
        nudges = self._nudges
        self._pace.spend()
        if now >= self._follow_up_at:
            self._follow_up_at = 0
        self._survey_at = 0  # If this fails, the next turn tries again.
        survey, moved = sweep(self._link)
        self._nudges_seen, self._surveyed_at = nudges, now
        self._skew = time.monotonic() - survey.now / 1000
        self._survey_at = now + (_POLL_SECONDS if notifier.listening else _POLL_SECONDS_UNAIDED)
        dues = [due for due in (survey.next_timer, survey.next_deadline) if due is not None]
        self._more_is_due = any(due <= survey.now for due in dues) or survey.wakeups
        if self._more_is_due:
            # What did not move is held by somebody's transaction, or was wanted by nobody.
            self._survey_at = now + (0 if moved else 0.02)
        for due in dues:
            if due > survey.now:
                self._survey_by(due)

        backlogs = [b for b in survey.backlogs if serves_queue(self._served, b.queue)]
        known, self._queues = self._queues, {}
        for backlog in backlogs:
            queue = known.get(backlog.queue) or _Queue(backlog, Claimer(self._executor.claimant))
            queue.backlog = backlog
            self._queues[backlog.queue] = queue
        # A queue that has just got work goes before those that have been having turns.
        waiting = [name for name in self._hot if name in self._queues]
        self._hot = deque([*sorted(self._queues.keys() - set(waiting)), *waiting])
        if now >= self._tidied_at + (5 if any(b.limits for b in backlogs) else 60):
            self._tidied_at = now
            claims.delete_expired_rate_uses(self._link)

    def _heal(self, now: float) -> None:
        if offered := requeue_blocked(self._link, self._executor.code, self._served):
            logger.info("Blocked workflows to be tried against this code: %d", offered)
            self.nudge(urgent=True)
        else:
            self._heal_at = now + _HEAL_SECONDS

    def _survey_by(self, moment: int) -> None:
        self._survey_at = min(self._survey_at, moment / 1000 + self._skew)

    def _claim_round(self) -> bool:
        """Gives each hot queue one turn, at an equal share of the room. True to go round again."""
        executor, again = self._executor, False
        for left in range(len(self._hot), 0, -1):
            offer = executor.offer()
            if offer is None:
                return False
            name = self._hot[0]
            self._hot.rotate(-1)
            queue, began = self._queues[name], time.monotonic()
            if began < queue.cold_until.get(offer.kinds, 0):
                continue
            limits = queue.backlog.limits
            here = executor.running_on(name) if limits.get("worker_concurrency") else 0
            room = math.ceil(offer.room / left)
            try:
                haul = queue.claimer.claim(self._link, queue.backlog, offer.names, room, here)
                replayed = [claim.id for claim in haul.claims if claim.has_history]
                histories = checkpoints.read(self._link, replayed) if replayed else {}
            except BaseException:
                self._audit_at = 0  # The claim may have committed.
                raise
            executor.accept(haul.claims, histories, limited=any(limits.values()))
            queue.held_back = haul.at_limit or haul.retry_at is not None
            if haul.retry_at is not None:
                self._survey_by(haul.retry_at)
            if not haul.claims and (spent := time.monotonic() - began) > 0.01:
                queue.cold_until[offer.kinds] = time.monotonic() + min(spent * 4, 0.5)
            if haul.more:
                again = True
            elif offer.is_whole:
                self._hot.pop()
            elif not haul.claims:
                queue.cold_until[offer.kinds] = time.monotonic() + 0.25
        return again

    def _audit(self) -> None:
        """Compares what the database says that this worker owns with what it is running.

        Only this thread claims, and a run is forgotten only after its last write. So a row that
        was unknown before the query is an orphan, left by a claim whose answer was lost.
        """
        executor = self._executor
        runs = executor.runs.copy()
        owned = leases.owned(self._link, executor.id)
        for id, owner in owned - runs.keys():
            executor.release_orphan(id, owner)
        lost = [run for key, run in runs.items() if key not in owned and not run.is_saving_result]
        for run in lost:
            run.lose()
        if busy := [run.id for run in lost if run.attempts and run.claim.name != UNDO_WORKFLOW]:
            compensation.delay_undo(self._link, executor.id, busy, config().lease_ms)
