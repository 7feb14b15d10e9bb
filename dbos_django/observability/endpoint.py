"""Implements ``runworkflows --metrics``: one Prometheus endpoint for all of a worker's processes.

The supervisor serves it. Each executor reports its default registry about once a second and as it
exits, over a socket of its own, so one that is killed loses at most its last second of counts.
"""

import logging
import os
import pickle
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from weakref import WeakSet

from django.db import connections
from prometheus_client import REGISTRY, CollectorRegistry, start_http_server
from prometheus_client.core import Metric

from .. import forks
from ..background import start_thread
from ..conf import config
from .merging import Differ, Report, Totals
from .prometheus import QueueCollector, count_events

logger = logging.getLogger("dbos_django")

_REPORT_SECONDS = 1
#: A registry that is slow to read is reported less often, to keep to this share of the time.
_MAX_SHARE = 0.05
_SCRAPE_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 5, "tcp_user_timeout": 10_000}

#: The sockets that no child may keep. It would hold the port, or hide the end of an executor.
_private_sockets: WeakSet[socket.socket] = WeakSet()


def _close_private_sockets() -> None:
    for inherited in list(_private_sockets):
        if (descriptor := inherited.detach()) >= 0:
            os.close(descriptor)


forks.on_fork(_close_private_sockets)


class Endpoint:
    """A worker's metrics endpoint. The supervisor makes it, and its executors inherit it."""

    def __init__(self, host: str, port: int, no_fork: AbstractContextManager[object]) -> None:
        count_events()
        self._differ, self._totals = Differ(), Totals()
        self._has_complained = False
        self._sending = threading.Lock()
        # What the project has counted while it loaded is counted here, and not by each executor.
        self._totals.add(self._read())
        queues = _SupervisorsQueueCollector(no_fork)
        server, _ = start_http_server(port, host, _WorkerRegistry(self._totals, queues))
        # Each executor passes one end of its own socket through this pair.
        self._arrivals, self._door = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        _private_sockets.update([server.socket, self._arrivals])
        start_thread("metrics", self._admit_executors)
        logger.info("Metrics are on %s, port %d", host, server.server_port)

    def _read(self) -> Report:
        try:
            return self._differ.report(REGISTRY.collect())
        except Exception:
            if not self._has_complained:
                self._has_complained = True
                logger.exception("A collector in Prometheus's default registry failed")
            return Report([], [])

    # In the supervisor

    def _admit_executors(self) -> None:
        while True:
            for descriptor in socket.recv_fds(self._arrivals, 1, 1)[1]:
                _private_sockets.add(channel := socket.socket(fileno=descriptor))
                start_thread("metrics", partial(self._receive, channel, self._totals.join()))

    def _receive(self, channel: socket.socket, process: int) -> None:
        # An executor that is killed may leave half a report.
        ended = suppress(EOFError, OSError, pickle.UnpicklingError)
        with ended, channel, channel.makefile("rb") as reports:
            while True:
                report = pickle.load(reports)  # noqa: S301 (only our own executor can write here)
                self._totals.add(report, process)
        self._totals.leave(process)

    # In an executor

    def start_reporting(self) -> None:
        self._channel, theirs = socket.socketpair()
        _private_sockets.add(self._channel)
        with self._door, theirs:
            socket.send_fds(self._door, [b"."], [theirs.fileno()])
        self._read()  # The counts that it has inherited are in the totals already.
        start_thread("metrics", self._keep_reporting)

    def report(self) -> None:
        with self._sending, suppress(OSError):  # The supervisor is gone, and this process follows.
            self._channel.sendall(pickle.dumps(self._read()))

    def _keep_reporting(self) -> None:
        while True:
            began = time.monotonic()
            self.report()
            connections.close_all()  # A project's collector may use the ORM.
            time.sleep(min(max((time.monotonic() - began) / _MAX_SHARE, _REPORT_SECONDS), 10))


class _SupervisorsQueueCollector(QueueCollector):
    """A collector that holds off the supervisor's forks while it is inside libpq and its locks."""

    def __init__(self, no_fork: AbstractContextManager[object]) -> None:
        self._no_fork = no_fork

    def read(self) -> list[Metric]:
        # The connection belongs to this thread alone. It must not hang, since no executor can start
        # meanwhile, and must not open Django's pool, whose threads and connections would stay.
        connection = connections[config().database]
        options = {**_SCRAPE_TIMEOUTS, **connection.settings_dict["OPTIONS"], "pool": False}
        connection.settings_dict = connection.settings_dict | {"OPTIONS": options}
        with self._no_fork:
            return super().read()


class _WorkerRegistry(CollectorRegistry):
    """The registry that the server reads at each scrape."""

    def __init__(
        self, totals: Totals, queues: QueueCollector, names: set[str] | None = None
    ) -> None:
        super().__init__()
        self._totals, self._queues, self._names = totals, queues, names

    def collect(self) -> Iterator[Metric]:
        for metric in [*self._totals.collect(), *self._queues.collect()]:
            if self._names is not None:
                metric.samples = [each for each in metric.samples if each.name in self._names]
            if metric.samples or self._names is None:
                yield metric

    def restricted_registry(self, names: Iterable[str]) -> "_WorkerRegistry":  # type: ignore[override]
        """Serves a scrape that asks for some series only, with ``?name[]=``."""
        return _WorkerRegistry(self._totals, self._queues, set(names))
