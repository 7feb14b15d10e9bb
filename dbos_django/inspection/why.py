"""Explains in a sentence or two what a workflow is doing.

``Handle.why()``, the commands and every page of the admin give this one answer.
"""

from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import causes, errors
from ..db import clock
from ..db.django_connection import DjangoConnection
from ..db.statements import Database
from ..formatting import SECOND, local_time, stamp
from ..status import BUILT_IN, UNLOCK_WORKFLOW, Reason, Status, StepName
from ..wording import gettext as _
from ..wording import ngettext
from . import queue_limits, rows, stuck, workers
from .workers import Requirements, Unmet

if TYPE_CHECKING:
    from ..models import Worker, WorkflowStatus

#: A running worker fires a timer well within this time.
_OVERDUE_MS = 5 * SECOND


def why(db: Database, id: str) -> str:
    row = rows.all_workflows().filter(pk=id).first()
    if row is None:
        raise errors.not_found(id)
    return Explainer(db).explain(row)


class HeldBy(Enum):
    """The kinds of thing that can keep a queued workflow from being claimed."""

    PAUSE = auto()
    LACK_OF_WORKERS = auto()
    LIMIT = auto()


class Hold(NamedTuple):
    """A hold is what keeps a queued workflow from being claimed, with the sentence about it."""

    by: HeldBy
    sentence: str


class Explainer:
    """An explainer answers for many workflows, and reads the workers and each queue only once."""

    def __init__(self, db: Database | None = None) -> None:
        self._db = db or DjangoConnection()
        self._queues: dict[str, queue_limits.StoredQueue | None] = {}
        self._counts: dict[tuple[str, str | None], int] = {}

    @cached_property
    def _now(self) -> int:
        return clock.now(self._db)

    @cached_property
    def _workers(self) -> list["Worker"]:
        return workers.live_workers(self._now)

    def explain(self, row: "WorkflowStatus") -> str:
        if row.status == Status.ENQUEUED:
            # A blocked workflow that is queued for new code to try stays blocked until it succeeds.
            blocked = _why_blocked(row) if row.reason == Reason.BLOCKED else ""
            return _sentences(blocked, self._why_queued(row), _crashes(row))
        if row.status == Status.PENDING:
            return _sentences(self._why_running(row), _crashes(row))
        if row.status == Status.DELAYED:
            return _sentences(_why_delayed(row), self._overdue(row))
        if row.status == Status.SUSPENDED:
            return _sentences(why_suspended(row), self._overdue(row))
        return _sentences(_why_ended(row), _compensations(row))

    def _why_running(self, row: "WorkflowStatus") -> str:
        if row.executor_id in [worker.id for worker in self._workers]:
            return _("Running on the worker {id}.").format(id=row.executor_id)
        sentence = _("Its worker {id} has gone silent, and another will take over.")
        return sentence.format(id=row.executor_id)

    def _overdue(self, row: "WorkflowStatus") -> str:
        due = row.delay_until_epoch_ms
        if due is not None and due < self._now - _OVERDUE_MS and not self._workers:
            return _("That time has passed, but no worker is running.")
        return ""

    def _why_queued(self, row: "WorkflowStatus") -> str:
        if hold := self.hold(row):
            return hold.sentence
        return _("Queued on {queue!r}, and waiting for its turn.").format(
            queue=row.queue_name or ""
        )

    def hold(self, row: "WorkflowStatus") -> Hold | None:
        """Returns what holds a queued workflow back, or None if it only has to wait its turn."""
        name = row.queue_name or ""
        if name not in self._queues:
            self._queues[name] = next(iter(queue_limits.known_queues(self._db, name)), None)
        queue = self._queues[name]
        if queue is not None and queue.paused:
            return Hold(HeldBy.PAUSE, _("Queued on {queue!r}, which is paused.").format(queue=name))
        needs = Requirements(row.name, name, row.application_name, row.application_version)
        if unmet := workers.first_unmet(needs, [w for w in self._workers if not w.stopping]):
            return Hold(HeldBy.LACK_OF_WORKERS, _why_unclaimable(needs, unmet))
        limit = self._at_limit(row, name, queue.limits if queue else {})
        return Hold(HeldBy.LIMIT, limit) if limit else None

    def _at_limit(self, row: "WorkflowStatus", queue: str, limits: dict[str, Any]) -> str | None:
        """Names the queue's limit which holds the workflow back, if any does."""
        key = row.queue_partition_key
        # A workflow that has begun has its place in its partition, and has used the rate limit.
        if row.started_at_epoch_ms is None:
            if key and (limit := limits.get("partition_concurrency")):
                holders = rows.partition_holders(row, limit)
                if len(holders) >= limit:
                    return _partition_is_full(queue, key, holders)
            # The starts of the whole queue are recorded under the empty partition key.
            for partition, name in [(key, "partition_rate_limit"), ("", "rate_limit")]:
                rate = limits.get(name)
                if rate and partition is not None and self._count(queue, partition) >= rate[0]:
                    return _rate_is_reached(queue, partition, *rate)
        if (limit := limits.get("concurrency")) and self._count(queue, None) >= limit:
            sentence = _("Queued on {queue!r}, which is at its concurrency limit of {limit:,}.")
            return sentence.format(queue=queue, limit=limit)
        return None

    def _count(self, queue: str, partition: str | None) -> int:
        """Counts a partition's recent starts or, with None, the queue's running workflows."""
        if (queue, partition) not in self._counts:
            self._counts[queue, partition] = (
                rows.running_count(queue)
                if partition is None
                else rows.recent_starts(queue, partition, self._now)
            )
        return self._counts[queue, partition]


def _sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _format_time(epoch_ms: int | None) -> str:
    return stamp(local_time(epoch_ms or 0))


def _crashes(row: "WorkflowStatus") -> str:
    if not (count := row.recovery_attempts):
        return ""
    sentence = ngettext(
        "Its worker has died {count} time.", "Its worker has died {count} times.", count
    )
    return sentence.format(count=count)


def _why_delayed(row: "WorkflowStatus") -> str:
    if row.name == UNLOCK_WORKFLOW:
        return _("Holding a stopped workflow's lock until its running step has returned.")
    if row.reason == Reason.AWAITING_STEP:
        return _("Waiting for the cancelled workflow's running step to return, to undo it then.")
    if row.reason == Reason.AWAITING_TURN:
        sentence = _("Waiting for its turn among the items of {parent!r}.")
        return sentence.format(parent=row.parent_workflow_id)
    sentence = _("Debounced until {time}.") if row.is_debounced else _("Delayed until {time}.")
    return sentence.format(time=_format_time(row.delay_until_epoch_ms))


def _why_blocked(row: "WorkflowStatus") -> str:
    if row.status == Status.ENQUEUED:
        advice = _("It has been queued again, for a worker with different code to try.")
    elif row.error_type:  # A bug blocked it. Otherwise the code does not fit its history.
        advice = _(
            "Deploy a fix and it continues by itself. If the cause was not in the code, fix that "
            "and retry it. To give up and compensate, cancel it."
        )
    else:
        advice = _(
            "Deploy code that fits its history and it continues by itself, or fork it from a step "
            "before the change."
        )
    if (cause := row.current_cause) is None:
        return _sentences(_("Blocked: it cannot continue with this code."), advice)
    # Translators: The cause is a clause, such as "raised KeyError in its body".
    return _sentences(_("Blocked: it {cause}.").format(cause=str(cause).rstrip(".")), advice)


def why_suspended(row: "WorkflowStatus") -> str:
    """Says why a suspended or blocked workflow is not running, and what to do about it."""
    if row.reason == Reason.BLOCKED:
        return _why_blocked(row)
    if row.reason == Reason.RELEASED and row.outages == 1:
        sentence = _(
            "Interrupted: it {cause}. It is tried again at {time}, and continues by itself once "
            "the database recovers."
        )
    elif row.reason == Reason.RELEASED and row.outages:
        sentence = ngettext(
            "Interrupted {count:,} time in a row: it {cause}. It is tried again at {time}, and "
            "continues by itself once the database recovers.",
            "Interrupted {count:,} times in a row: it {cause}. It is tried again at {time}, and "
            "continues by itself once the database recovers.",
            row.outages,
        )
    elif row.reason == Reason.RELEASED:
        sentence = _("Released by its worker, to be tried again shortly: it {cause}.")
    elif row.current_cause == causes.Person(reminds=True):
        sentence = _("Waiting for {cause}. The next reminder is at {time}.")
    elif isinstance(row.current_cause, causes.RemoteDatabase):
        sentence = _("Waiting for {cause}. The next try is at {time}.")
    elif row.delay_until_epoch_ms is None or _includes_reminder(row.current_cause):
        # Translators: The cause is a thing, such as "a message" or "the result of 'order-7'".
        sentence = _("Waiting for {cause}.")
    elif row.current_cause == causes.Timer():
        sentence = _("Asleep until {time}.")
    else:
        sentence = _("Waiting for {cause}, until {time} at the latest.")
    cause, time = str(row.current_cause or "").rstrip("."), _format_time(row.delay_until_epoch_ms)
    return sentence.format(cause=cause, time=time, count=row.outages)


def _includes_reminder(cause: causes.Cause | None) -> bool:
    return isinstance(cause, causes.Several) and causes.Person(reminds=True) in cause.parts


def _why_ended(row: "WorkflowStatus") -> str:
    if row.status == Status.SUCCESS:
        sentence = _("Succeeded at {time}.")
    elif row.status == Status.ERROR and row.failed_step == StepName.RESULT:
        sentence = _("Failed with {error}, from a workflow that it waited for.")
    elif row.status == Status.ERROR and not (row.failed_step or BUILT_IN).startswith(BUILT_IN):
        sentence = _("Failed with {error} in the step {step}.")
    elif row.status == Status.ERROR:
        sentence = _("Failed with {error}.")
    elif row.status == Status.CANCELLED and row.reason == Reason.DEADLINE:
        sentence = _("Cancelled because its timeout passed at {time}.")
    elif row.status == Status.CANCELLED and row.reason == Reason.WITHDRAWN:
        sentence = _("Cancelled at {time}, because its parent no longer needed it.")
    elif row.status == Status.CANCELLED:
        sentence = _("Cancelled at {time}.")
    else:  # The only status left is MAX_RECOVERY_ATTEMPTS_EXCEEDED.
        sentence = ngettext(
            "Stopped after {count} crash of its worker. Retry it after a fix.",
            "Stopped after {count} crashes of its workers. Retry it after a fix.",
            row.recovery_attempts or 0,
        )
    return sentence.format(
        time=_format_time(row.completed_at or row.updated_at),
        error=row.error_type or _("an error"),
        step=row.failed_step,
        count=row.recovery_attempts,
    )


def _compensations(row: "WorkflowStatus") -> str:
    if row.undo_id is None:
        return ""
    if rows.all_workflows().filter(stuck.UNDO_FAILED, pk=row.undo_id).exists():
        sentence = _("Undo failed: its compensations, in {id!r}, have not all succeeded.")
    else:
        sentence = _("Its compensations run as {id!r}.")
    return sentence.format(id=row.undo_id)


def _why_unclaimable(needs: Requirements, unmet: Unmet) -> str:
    """Says what the workers of a queue lack."""
    sentences = {
        Unmet.ANY_WORKER: _(
            "Queued on {queue_name!r}, but no worker is running: start one with "
            "`manage.py runworkflows`."
        ),
        Unmet.QUEUE: _("Queued on {queue_name!r}, but no worker serves this queue."),
        Unmet.NAME: _("Queued on {queue_name!r}, but no worker on it knows the name {name!r}."),
        Unmet.APPLICATION: _(
            "Queued on {queue_name!r}, but no worker on it has the application name "
            "{application_name!r}."
        ),
        Unmet.VERSION: _(
            "Queued on {queue_name!r}, but no worker on it has the application version "
            "{application_version!r}."
        ),
    }
    return sentences[unmet].format_map(needs._asdict())


def _partition_is_full(queue: str, key: str, holders: list[str]) -> str:
    if more := len(holders) - 1:
        sentence = _(
            "Queued on {queue!r}, where {id!r} and {more:,} more must first leave the partition "
            "{key!r}."
        )
    else:
        sentence = _("Queued on {queue!r}, where {id!r} must first leave the partition {key!r}.")
    return sentence.format(queue=queue, id=holders[0], more=more, key=key)


def _rate_is_reached(queue: str, key: str, starts: int, period_ms: int) -> str:
    if key:
        sentence = ngettext(
            "Queued on {queue!r}, whose partition {key!r} is at its rate limit of {starts:,} "
            "start in {seconds:g} s.",
            "Queued on {queue!r}, whose partition {key!r} is at its rate limit of {starts:,} "
            "starts in {seconds:g} s.",
            starts,
        )
    else:
        sentence = ngettext(
            "Queued on {queue!r}, which is at its rate limit of {starts:,} start in {seconds:g} s.",
            "Queued on {queue!r}, which is at its rate limit of {starts:,} starts in "
            "{seconds:g} s.",
            starts,
        )
    return sentence.format(queue=queue, key=key, starts=starts, seconds=period_ms / 1000)
