"""Prometheus metrics: what this process has done, and what the database holds."""

import logging
from collections import Counter as Tally
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from django.db import Error as DatabaseError
from django.db import connections
from django.db.models import Count, Min
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, start_http_server
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .. import signals
from ..db import clock
from ..db.django_connection import DjangoConnection
from ..engine import definitions
from ..inspection import queue_limits, rows
from ..status import DEFAULT_QUEUE, Reason, Status

logger = logging.getLogger("dbos_django")

_EVENTS = {
    "started": signals.workflow_started,
    "recovered": signals.workflow_recovered,
    "succeeded": signals.workflow_succeeded,
    "failed": signals.workflow_failed,
    "cancelled": signals.workflow_cancelled,
    "blocked": signals.workflow_blocked,
}
_STATES = {
    Status.ENQUEUED: "enqueued",
    Status.DELAYED: "delayed",
    Status.PENDING: "running",
    Status.SUSPENDED: "waiting",
}
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)


def serve(host: str, port: int) -> int:
    """What ``runworkflows --metrics`` does. Returns the port, which the system chooses for 0."""
    count_events()
    REGISTRY.register(QueueCollector())
    server, _ = start_http_server(port, host)
    logger.info("Metrics are on %s, port %d", host, server.server_port)
    return server.server_port


def count_events(registry: CollectorRegistry = REGISTRY) -> None:
    """From now on, counts this process's workflow events and times its steps."""
    events = Counter(
        "dbos_workflow_events",
        "What has happened to workflows in this process.",
        ["workflow", "event"],
        registry=registry,
    )
    steps = Histogram(
        "dbos_step_duration_seconds",
        "How long attempts of steps took in this process.",
        ["step", "outcome"],
        buckets=_BUCKETS,
        registry=registry,
    )

    def on_event(event: str, name: str, **kwargs: Any) -> None:
        events.labels(name, event).inc()

    def on_attempt(step: str, seconds: float, exception: object, **kwargs: Any) -> None:
        steps.labels(step, "returned" if exception is None else "raised").observe(seconds)

    signals.step_attempted.connect(on_attempt, weak=False)
    for event, signal in _EVENTS.items():
        signal.connect(partial(on_event, event), weak=False)
        # rate() misses the first failure of a series that did not exist before it.
        for definition in definitions.workflows.values():
            events.labels(definition.name, event)


class QueueCollector(Collector):
    """Reads the live workflows at each scrape. Every process reports the same numbers."""

    def describe(self) -> list[Metric]:
        """Without this, registering would query the database."""
        return []

    def collect(self) -> list[Metric]:
        # A thread of its own has a connection of its own, which it can close whoever scrapes.
        with ThreadPoolExecutor(1, "dbos-metrics") as thread:
            return thread.submit(self._collect).result()

    def _collect(self) -> list[Metric]:
        try:
            gauges = list(_gauges())
        except DatabaseError as error:
            logger.warning("The queues' metrics cannot be read: %s", error)
            gauges = []
        finally:
            connections.close_all()
        up = GaugeMetricFamily("dbos_database_up", "Whether this scrape could read the queues.")
        up.add_metric([], bool(gauges))
        return [up, *gauges]


def _gauges() -> Iterator[Metric]:
    db = DjangoConnection()
    names = {
        DEFAULT_QUEUE,
        *definitions.queues,
        *(queue.name for queue in queue_limits.stored_queues(db)),
    }
    counts: Tally[tuple[str, str]] = Tally()
    ready_since: dict[str, int] = {}
    live = rows.all_workflows().of_this_app().live()
    groups = live.values_list("queue_name", "status", "reason").annotate(
        n=Count("*"), since=Min("updated_at")
    )
    for queue, status, reason, count, since in groups:
        names.add(queue)
        blocked = reason == Reason.BLOCKED and status != Status.PENDING
        counts[queue, "blocked" if blocked else _STATES[status]] += count
        if status == Status.ENQUEUED:
            ready_since[queue] = min(since, ready_since.get(queue, since))
    now = clock.now(db)

    depth = GaugeMetricFamily(
        "dbos_queue_workflows", "Workflows that have not ended.", labels=["queue", "state"]
    )
    oldest = GaugeMetricFamily(
        "dbos_queue_oldest_wait_seconds",
        "How long the oldest enqueued workflow has been ready to run.",
        labels=["queue"],
    )
    for name in sorted(names):
        oldest.add_metric([name], (now - ready_since.get(name, now)) / 1000)
        for state in (*_STATES.values(), "blocked"):
            depth.add_metric([name, state], counts[name, state])
    yield depth
    yield oldest
    yield GaugeMetricFamily("dbos_workers", "Workers that are alive.", len(rows.live_workers(now)))
