"""Measures queues for the admin, the metrics and the ``health`` command.

Only this application's workflows are counted.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.contrib.postgres.aggregates import ArrayAgg
from django.db.models import (
    BooleanField,
    Count,
    ExpressionWrapper,
    Min,
    Q,
    QuerySet,
    TextField,
    Value,
)
from django.db.models.functions import Coalesce, JSONObject

from ..db.django_connection import DjangoConnection
from ..status import Status
from . import labels, queue_limits, rows, workers
from .why import Explainer, Hold
from .workers import Requirements

#: ``read`` examines only this many workflows of each queue, so that a page stays quick.
DEPTH_CAP = 10_000
# This column says since when an enqueued workflow has been ready to run.
_READY_SINCE = "updated_at"


@dataclass(kw_only=True)
class QueueStats:
    """This describes the load on one queue, and whether its workers can run what is enqueued."""

    name: str
    paused: bool
    #: The ids of the workers that claim from it.
    workers: list[str]
    running: int
    #: How many workflows are enqueued. A value above ``DEPTH_CAP`` may be too low.
    depth: int = 0
    oldest_wait_ms: int | None = None
    #: What holds its enqueued workflows back, as ``why()`` says it.
    holds: list[Hold] = field(default_factory=list)


def read(now: int, names: list[str] | None = None) -> dict[str, QueueStats]:
    """Measures the named queues, or every one that is declared, is stored or has work enqueued."""
    known = {queue.name: queue for queue in queue_limits.known_queues(DjangoConnection())}
    nonempty = nonempty_queues()
    # Another application's workers count too, since they can claim workflows that name none.
    claiming = workers.claiming_workers(now)
    pending = _workflows().filter(status=Status.PENDING)
    running = dict(pending.values_list("queue_name").annotate(n=Count("*")))
    explainer, found = Explainer(), {}
    for name in sorted({*known, *nonempty}) if names is None else names:
        queue = known.get(name)
        stats = found[name] = QueueStats(
            name=name,
            paused=queue is not None and queue.paused,
            workers=[w.id for w in claiming if workers.serves_queue(w.queues, name)],
            running=running.get(name, 0),
        )
        if name in nonempty:
            summary = _summarize_enqueued(name)
            stats.depth = summary["depth"]
            stats.oldest_wait_ms = None if summary["since"] is None else now - summary["since"]
            stats.holds = _holds(explainer, stats, summary["kinds"] or [])
    return found


def _holds(explainer: Explainer, queue: QueueStats, kinds: list[dict[str, Any]]) -> list[Hold]:
    """Asks about an example of each kind of enqueued workflow, one that has no partition."""
    holds = [explainer.hold(_workflows().model(**kind)) for kind in kinds]
    if not any(holds) and not queue.running:
        # A partition's limit is news only if the whole queue stands still.
        holds = [explainer.hold(row) for row in enqueued(_workflows(), queue.name)[:1]]
    return sorted(set(filter(None, holds)), key=lambda hold: (hold.by.value, hold.sentence))


def _workflows() -> QuerySet[Any]:
    return rows.all_workflows().of_this_app()


def _summarize_enqueued(queue: str) -> dict[str, Any]:
    columns = Requirements._fields
    head = _by_partition(_workflows(), queue).values(_READY_SINCE, *columns)[: DEPTH_CAP + 1]
    return head.aggregate(
        depth=Count(_READY_SINCE),
        since=Min(_READY_SINCE),
        kinds=ArrayAgg(JSONObject(**{column: column for column in columns}), distinct=True),
    )


def _by_partition(workflows: QuerySet[Any], queue: str, *then: Any) -> QuerySet[Any]:
    """Selects a queue's enqueued workflows.

    They are ordered like the ``dbos_ready`` index, so that Postgres uses that index even when its
    statistics are out of date.
    """
    partition = Coalesce("queue_partition_key", Value(""), output_field=TextField())
    return workflows.filter(status=Status.ENQUEUED, queue_name=queue).order_by(partition, *then)


def enqueued(workflows: QuerySet[Any], queue: str) -> QuerySet[Any]:
    """Selects a queue's enqueued workflows: by partition, and within each as workers claim them."""
    fresh = ExpressionWrapper(Q(started_at_epoch_ms__isnull=True), output_field=BooleanField())
    return _by_partition(workflows, queue, fresh, "priority", "position")


def nonempty_queues() -> list[str]:
    """Returns the queues that have work enqueued, with one index lookup for each queue."""
    waiting = rows.all_workflows().filter(status=Status.ENQUEUED).order_by("queue_name")
    names, found = waiting.values_list("queue_name", flat=True), [""]
    while name := names.filter(queue_name__gt=found[-1]).first():
        found.append(name)
    return found[1:]


def oldest_waits_ms(now: int) -> dict[str, int]:
    """Returns how long each queue's oldest enqueued workflow has been ready, or 0 if it has none.

    Unlike ``read``, it examines every enqueued workflow.
    """
    ready = _workflows().filter(status=Status.ENQUEUED).values_list("queue_name")
    waits = {queue.name: 0 for queue in queue_limits.known_queues(DjangoConnection())}
    return waits | {name: now - since for name, since in ready.annotate(Min(_READY_SINCE))}


def count_live_by_label() -> Counter[tuple[str, str]]:
    """Counts the workflows that have not ended, by queue and status label."""
    groups = _workflows().filter(labels.FILTERS["live"])
    counts: Counter[tuple[str, str]] = Counter()
    for queue, status, reason, count in groups.values_list(
        "queue_name", "status", "reason"
    ).annotate(n=Count("*")):
        counts[queue, labels.label(status, reason)] += count
    return counts


class LongestWait(NamedTuple):
    """This is the workflow that has been due to run for the longest time."""

    age_ms: int
    id: str
    queue: str


def longest_wait(now: int) -> LongestWait | None:
    """Looks at enqueued workflows and at overdue timers, on the queues that are not paused."""
    paused = [q.name for q in queue_limits.stored_queues(DjangoConnection()) if q.paused]
    workflows = _workflows().exclude(queue_name__in=paused)
    overdue = workflows.filter(
        status__in=[Status.DELAYED, Status.SUSPENDED], delay_until_epoch_ms__lt=now
    )
    candidates = [
        LongestWait(now - since, id, queue)
        for due, column in (
            (workflows.filter(status=Status.ENQUEUED), _READY_SINCE),
            (overdue, "delay_until_epoch_ms"),
        )
        for since, id, queue in due.order_by(column).values_list(column, "pk", "queue_name")[:1]
    ]
    return max(candidates, default=None)
