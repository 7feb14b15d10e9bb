"""Exposes Prometheus metrics: this process's events, and the queues' state in the database."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from django.db import Error as DatabaseError
from django.db import connections, transaction
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .. import signals
from ..conf import config
from ..engine import definitions
from ..errors import SetupError
from ..inspection import clock, labels, queue_stats, workers
from ..status import Status

logger = logging.getLogger("dbos_django")

_EVENTS = {
    "started": signals.workflow_started,
    "recovered": signals.workflow_recovered,
    "succeeded": signals.workflow_succeeded,
    "failed": signals.workflow_failed,
    "cancelled": signals.workflow_cancelled,
    "blocked": signals.workflow_blocked,
}
# The value of the metric's ``state`` label, for each status label.
_STATES = {
    labels.LABELS[Status.ENQUEUED]: "enqueued",
    labels.LABELS[Status.DELAYED]: "delayed",
    labels.LABELS[Status.PENDING]: "running",
    labels.LABELS[Status.SUSPENDED]: "waiting",
    labels.BLOCKED: "blocked",
}
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)


def count_events(registry: CollectorRegistry = REGISTRY) -> None:
    """From now on, counts this process's workflow events and times its steps."""
    events = Counter(
        "dbos_workflow_events",
        "What has happened to workflows.",
        ["workflow", "event"],
        registry=registry,
    )
    steps = Histogram(
        "dbos_step_duration_seconds",
        "How long attempts of steps took.",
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
        # Create each series at zero, because rate() misses the first event of a new series.
        for definition in definitions.workflows.values():
            if definition.step is None:  # Most steps are never started by themselves.
                events.labels(definition.name, event)


class QueueCollector(Collector):
    """This collector reads the live workflows at each scrape, so every process reports the same."""

    def describe(self) -> list[Metric]:
        """Without this, registering would query the database."""
        return []

    def collect(self) -> list[Metric]:
        # Use a new thread, so that closing its connection cannot affect the caller's connection.
        with ThreadPoolExecutor(1, "dbos-metrics") as thread:
            return thread.submit(self.read).result()

    def read(self) -> list[Metric]:
        """Queries the database on this thread's connection, and closes it."""
        alias = config().database
        try:
            with transaction.atomic(alias), connections[alias].cursor() as cursor:
                cursor.execute("SET LOCAL statement_timeout = '5s'")
                gauges = list(_gauges())
        except (DatabaseError, SetupError) as error:
            logger.warning("The queues' metrics cannot be read: %s", error)
            gauges = []
        finally:
            connections.close_all()
        up = GaugeMetricFamily("dbos_database_up", "Whether this scrape could read the queues.")
        up.add_metric([], bool(gauges))
        return [up, *gauges]


def _gauges() -> Iterator[Metric]:
    now = clock.now()
    waits_ms, counts = queue_stats.oldest_waits_ms(now), queue_stats.count_live_by_label()

    depth = GaugeMetricFamily(
        "dbos_queue_workflows", "Workflows that have not ended.", labels=["queue", "state"]
    )
    oldest = GaugeMetricFamily(
        "dbos_queue_oldest_wait_seconds",
        "How long the oldest enqueued workflow has been ready to run.",
        labels=["queue"],
    )
    for name in sorted({*waits_ms, *(queue for queue, _ in counts)}):
        oldest.add_metric([name], waits_ms.get(name, 0) / 1000)
        for label, state in _STATES.items():
            depth.add_metric([name, state], counts[name, label])
    yield depth
    yield oldest
    alive = workers.of_this_app(workers.live_workers(now))
    yield GaugeMetricFamily("dbos_workers", "Workers that are alive.", len(alive))
