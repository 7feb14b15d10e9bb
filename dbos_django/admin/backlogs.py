"""How each queue stands: what waits, what runs, and whether any worker will take it."""

from dataclasses import dataclass
from typing import Any

from django.contrib.postgres.aggregates import ArrayAgg
from django.db.models import Count, Min, QuerySet, TextField, Value
from django.db.models.functions import Coalesce

from ..features.queues import run_time
from ..features.queues.run_time import QueueInfo
from ..inspection.rows import claiming_workers, serves_queue
from ..models import Worker, WorkflowStatus
from ..status import Status
from . import words
from .words import Badge

#: Only this many at the head of a queue are looked at.
DEPTH_CAP = 10_000


@dataclass(kw_only=True)
class Backlog:
    queue: QueueInfo
    workers: list[Worker]
    running: int = 0
    depth: int = 0
    oldest_wait: int | None = None
    #: Names that wait here, and that no worker on this queue has.
    unknown_names: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.queue.name

    @property
    def depth_label(self) -> str:
        return words.capped(self.depth, DEPTH_CAP)

    @property
    def badge(self) -> Badge:
        if self.queue.paused:
            return Badge("Paused", "warn")
        if not self.workers:
            return Badge("No worker", "bad" if self.depth else "quiet")
        if self.unknown_names and not self.running:
            return Badge("Stuck", "bad")
        if self.depth and self.running >= (self.queue.concurrency or float("inf")):
            return Badge("At its limit", "wait")
        return Badge("Busy", "busy") if self.running or self.depth else Badge("Idle", "good")

    @property
    def problem(self) -> str | None:
        """Why what waits here will not move by itself."""
        if not self.depth:
            return None
        if self.queue.paused:
            return "It is paused."
        if not self.workers:
            return "No worker serves it."
        if self.unknown_names:
            return f"No worker on it knows {', '.join(self.unknown_names[:5])}."
        return None


def survey(now: int, only: list[str] | None = None) -> dict[str, Backlog]:
    """Every queue that is declared, is stored or has work waiting, by name."""
    rows = WorkflowStatus.objects.of_this_app()
    busy = busy_queues()
    infos = {name: _undeclared(name) for name in busy} | {q.name: q for q in run_time.list()}
    workers = claiming_workers(now)
    running = dict(
        rows.filter(status=Status.PENDING).values_list("queue_name").annotate(n=Count("*"))
    )
    found = {
        name: Backlog(
            queue=infos.get(name) or _undeclared(name),
            workers=[w for w in workers if serves_queue(w.queues, name)],
            running=running.get(name, 0),
        )
        for name in (sorted(infos) if only is None else only)
    }
    for backlog in (found[name] for name in busy if name in found):
        waiting = in_line(rows, backlog.name)
        head = waiting.values("updated_at", "name")[: DEPTH_CAP + 1].aggregate(
            depth=Count("updated_at"),
            since=Min("updated_at"),
            names=ArrayAgg("name", distinct=True),
        )
        known = {name for worker in backlog.workers for name in worker.workflow_names}
        backlog.depth, backlog.oldest_wait = head["depth"], head["since"] and now - head["since"]
        backlog.unknown_names = tuple(str(n) for n in head["names"] or () if n not in known)
    return found


def in_line(rows: QuerySet[Any], queue: str) -> QuerySet[Any]:
    """In the order of the claim index, which so is the plan whatever the statistics say."""
    lane = Coalesce("queue_partition_key", Value(""), output_field=TextField())
    return rows.filter(status=Status.ENQUEUED, queue_name=queue).order_by(lane)


def _undeclared(name: str) -> QueueInfo:
    return QueueInfo(name=name, paused=False, declared=False, overridden=())


def busy_queues() -> list[str]:
    """Hops from name to name in the claim index, so that a deep queue costs no more."""
    waiting = WorkflowStatus.objects.filter(status=Status.ENQUEUED).order_by("queue_name")
    names, busy = waiting.values_list("queue_name", flat=True), [""]
    while name := names.filter(queue_name__gt=busy[-1]).first():
        busy.append(name)
    return busy[1:]
