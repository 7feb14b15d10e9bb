"""Explains in a sentence or two what a workflow is doing, for ``Handle.why()``."""

from typing import TYPE_CHECKING, Any

from .. import causes, errors
from ..db import clock
from ..db.statements import Database
from ..formatting import local_time, stamp
from ..status import Reason, Status
from . import queue_limits, rows, workers
from .workers import Requirements, Unmet

if TYPE_CHECKING:
    from ..models import WorkflowStatus


def why(db: Database, id: str) -> str:
    row = rows.all_workflows().filter(pk=id).first()
    if row is None:
        raise errors.not_found(id)
    if row.status == Status.ENQUEUED:
        # A blocked workflow that is queued for new code to try stays blocked until that succeeds.
        if row.reason == Reason.BLOCKED:
            return f"{_why_blocked(row)} {_why_queued(db, row)}"
        return _why_queued(db, row)
    if row.status == Status.PENDING:
        if row.executor_id in [worker.id for worker in workers.live_workers(clock.now(db))]:
            return f"Running on the worker {row.executor_id}."
        return f"Its worker {row.executor_id} has gone silent, and another will take over."
    if row.status == Status.DELAYED:
        if row.reason == Reason.AWAITING_STEP:
            return "Waiting for the cancelled workflow's running step to return, to undo it then."
        word = "Debounced" if row.is_debounced else "Delayed"
        return f"{word} until {_format_time(row.delay_until_epoch_ms)}."
    if row.status == Status.SUSPENDED:
        return why_suspended(row)
    return _why_ended(row)


def _format_time(epoch_ms: int | None) -> str:
    return stamp(local_time(epoch_ms or 0))


def _why_blocked(row: "WorkflowStatus") -> str:
    cause = str(row.current_cause or "cannot continue with this code").rstrip(".")
    if row.status == Status.ENQUEUED:
        advice = "It has been queued again, for a worker with different code to try."
    elif row.error_type:  # A bug blocked it. Otherwise the code does not fit its history.
        advice = (
            "Deploy a fix and it continues by itself. If the cause was not in the code, fix that "
            "and retry it. To give up and compensate, cancel it."
        )
    else:
        advice = (
            "Deploy code that fits its history and it continues by itself, or fork it from a step "
            "before the change."
        )
    return f"Blocked: it {cause}. {advice}"


def why_suspended(row: "WorkflowStatus") -> str:
    """Says why a suspended or blocked workflow is not running, and what to do about it."""
    if row.reason == Reason.BLOCKED:
        return _why_blocked(row)
    cause, wake_time = (
        str(row.current_cause or "").rstrip("."),
        _format_time(row.delay_until_epoch_ms),
    )
    if row.reason == Reason.RELEASED and row.outages:
        times = f" {row.outages:,} times in a row" if row.outages > 1 else ""
        return (
            f"Interrupted{times}: it {cause}. It is tried again at {wake_time}, and continues by "
            "itself once the database recovers."
        )
    if row.reason == Reason.RELEASED:
        return f"Released by its worker, to be tried again shortly: it {cause}."
    if row.delay_until_epoch_ms is None:
        return f"Waiting for {cause}."
    if row.current_cause == causes.Timer():
        return f"Asleep until {wake_time}."
    return f"Waiting for {cause}, until {wake_time} at the latest."


def _why_ended(row: "WorkflowStatus") -> str:
    undo = f" Its compensations run as {row.undo_id!r}." if row.undo_id else ""
    if row.status == Status.SUCCESS:
        return f"Succeeded at {_format_time(row.completed_at)}."
    if row.status == Status.ERROR:
        place = f" in the step {row.failed_step}" if row.failed_step else ""
        return f"Failed with {row.error_type or 'an error'}{place}.{undo}"
    if row.status == Status.CANCELLED:
        cause = " because its timeout passed" if row.reason == Reason.DEADLINE else ""
        return f"Cancelled{cause} at {_format_time(row.completed_at or row.updated_at)}.{undo}"
    # The only status left is MAX_RECOVERY_ATTEMPTS_EXCEEDED.
    return f"Stopped after {row.recovery_attempts} crashes of its workers. Retry it after a fix."


def _why_queued(db: Database, row: "WorkflowStatus") -> str:
    name, now = row.queue_name or "", clock.now(db)
    queue = next(iter(queue_limits.known_queues(db, name)), None)
    if queue is not None and queue.paused:
        return f"Queued on {name!r}, which is paused."
    needs = Requirements(row.name, name, row.application_name, row.application_version)
    if unmet := workers.first_unmet(needs, workers.claiming_workers(now)):
        return f"Queued on {name!r}, but {why_unclaimable(needs, unmet)}."
    limit = _at_limit(row, queue.limits if queue else {}, now)
    return f"Queued on {name!r}, {limit or 'and waiting for its turn'}."


def why_unclaimable(needs: Requirements, unmet: Unmet) -> str:
    """Returns a clause that says what the workers of a queue lack."""
    return {
        Unmet.ANY_WORKER: "no worker is running: start one with `manage.py runworkflows`",
        Unmet.QUEUE: "no worker serves this queue",
        Unmet.NAME: f"no worker on it knows the name {needs.name!r}",
        Unmet.APPLICATION: f"no worker on it has the application name {needs.application_name!r}",
        Unmet.VERSION: f"no worker on it has the application version {needs.application_version!r}",
    }[unmet]


def _at_limit(row: "WorkflowStatus", limits: dict[str, Any], now: int) -> str | None:
    """Returns a clause that names the queue's limit which holds the workflow back, if any does."""
    key = row.queue_partition_key
    # A workflow that has begun already has its place in its partition, and has used the rate limit.
    if row.started_at_epoch_ms is None:
        if key and (limit := limits.get("partition_concurrency")):
            holders = rows.partition_holders(row, limit)
            if len(holders) >= limit:
                others = f" and {limit - 1:,} more" * (limit > 1)
                return f"where {holders[0]!r}{others} must first leave the partition {key!r}"
        if key is not None and (rate := _reached_rate(row, limits, key, now)):
            return f"whose partition {key!r} is at its rate limit of {rate}"
        if rate := _reached_rate(row, limits, None, now):
            return f"which is at its rate limit of {rate}"
    if (limit := limits.get("concurrency")) and rows.running_count(row.queue_name) >= limit:
        return f"which is at its concurrency limit of {limit:,}"
    return None


def _reached_rate(
    row: "WorkflowStatus", limits: dict[str, Any], partition: str | None, now: int
) -> str | None:
    """Describes a partition's rate limit, or with None the whole queue's, if it is used up."""
    if not (rate := limits.get("rate_limit" if partition is None else "partition_rate_limit")):
        return None
    starts, period_ms = rate
    # The starts of the whole queue are recorded under the empty partition key.
    if rows.recent_starts(row.queue_name, partition or "", now) < starts:
        return None
    return f"{starts:,} starts in {period_ms / 1000:g} s"
