"""The ``runworkflows`` command, which checks its options and runs a worker."""

import argparse
import logging
import os
import re
import signal
import sys
import time
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error as DatabaseError
from django.db import connections
from django.db.migrations.executor import MigrationExecutor
from django.utils import autoreload

from ... import forks, processes
from ...db.django_connection import engine_connection, migrate_command
from ...engine.host import ErrorTracker
from ...errors import WorkflowError
from ...features.queues import run_time
from ...observability import logs
from ...worker.capacity import DEFAULT_ASYNC_RUNS
from ...worker.options import WorkerOptions
from ...worker.supervisor import Supervisor
from .. import reloading, runserver
from ..workflows import parse_time


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _seconds(text: str) -> float:
    try:
        return parse_time.duration(text, "the grace").total_seconds()
    except WorkflowError as error:
        raise argparse.ArgumentTypeError(error) from error


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(?:i?b|i)?", text.strip().lower())
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 512M or 2G")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2]))


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, or a host:port")
    return host.strip("[]") or "127.0.0.1", int(port)


def _unusable(error: Exception) -> CommandError:
    return CommandError(f"The database cannot be used: {error}")


def _flush_spans() -> None:
    if "opentelemetry.trace" in sys.modules:
        from ...observability import otel

        otel.flush()


def _error_tracker() -> ErrorTracker | None:
    """Returns Sentry's, if the project has set up an SDK that has the scopes of version 2."""
    sdk: Any = sys.modules.get("sentry_sdk")
    if not (hasattr(sdk, "get_global_scope") and sdk.is_initialized()):
        return None
    from ...observability import sentry

    return sentry.install()


class Command(BaseCommand):
    """The ``runworkflows`` command."""

    help = "Runs workflows. Any number of these can run, on any number of hosts."
    _owns_process = False

    def add_arguments(self, parser: CommandParser) -> None:
        defaults = WorkerOptions()
        parser.add_argument("--queues", help="The queues to serve, as a,b. Default: all.")
        parser.add_argument(
            "--concurrency",
            type=_positive,
            help="The most sync workflows to run at once, in all processes together. Default: as "
            "many as the work and the machine allow.",
        )
        parser.add_argument(
            "--async-concurrency",
            type=_positive,
            help="The most async workflows to run at once. Default: --concurrency if that is "
            f"given, else {DEFAULT_ASYNC_RUNS} in each process.",
        )
        parser.add_argument(
            "--processes",
            type=_positive,
            default=defaults.processes,
            help="The most processes to run workflows in. Default: the cores that it may use.",
        )
        parser.add_argument(
            "--max-memory",
            type=_size,
            metavar="SIZE",
            help="Replace a process that grows past this size, such as 512M or 2G.",
        )
        parser.add_argument(
            "--grace",
            type=_seconds,
            default=defaults.grace,
            metavar="DURATION",
            help="How long running steps may take to finish at a stop. Default: %(default)gs.",
        )
        parser.add_argument(
            "--burst", action="store_true", help="Exit once nothing is running or due."
        )
        parser.add_argument(
            "--reload", action="store_true", help="Restart when the code changes. For development."
        )
        parser.add_argument(
            "--metrics",
            type=_address,
            metavar="[HOST:]PORT",
            help="Serve Prometheus metrics there. The host defaults to 127.0.0.1.",
        )

    def run_from_argv(self, argv: list[str]) -> None:
        self._owns_process = True
        super().run_from_argv(argv)

    def handle(self, *args: Any, **options: Any) -> None:
        if not forks.CAN_FORK:
            raise CommandError(
                "A worker forks its processes, which this system cannot do. On Windows, run it in "
                "WSL or in a Linux container, against the same database. Tests need no worker: "
                "call dbos_django.testing.drain() in them."
            )
        logs.set_up_worker(options["verbosity"])
        if options["reload"] and options["burst"]:
            raise CommandError("--reload runs until it is stopped, so it cannot go with --burst.")
        runserver.wait_for_database(self._check_migrated)
        worker = Supervisor(self._worker_options(options))
        if reloading.is_launched():
            reloading.stop_when_orphaned(worker.stop)
        elif options["reload"]:
            connections.close_all()
            launcher = reloading.Launcher(autoreload.get_child_arguments())
            launcher.pass_on_signals()
            sys.exit(launcher.run())
        watcher = reloading.Watcher(worker.stop)
        if options["reload"]:
            worker.options.on_executor_start.append(watcher.start)
        if options["metrics"]:
            self._serve_metrics(worker.options, *options["metrics"])
        worker.options.on_executor_exit.append(_flush_spans)
        if (tracker := worker.options.tracker) is not None:
            worker.options.on_executor_exit.append(tracker.flush)
        signals: list[float] = []

        def on_signal(number: int, frame: object) -> None:
            # A second signal stops at once. But a launcher may pass on one that the terminal has
            # just sent as well.
            signals.append(time.monotonic())
            worker.stop(0 if signals[-1] > signals[0] + 0.5 else None)

        before = {number: signal.signal(number, on_signal) for number in forks.STOP_SIGNALS}
        try:
            healthy = worker.run()
        except DatabaseError as error:  # Only as it starts. Later its loops ride out outages.
            raise _unusable(error) from error
        forks.handles_signals = False
        for number, handler in before.items():
            signal.signal(number, handler)
        if tracker is not None:
            tracker.flush()
        if not healthy or watcher.has_seen_change:
            logging.shutdown()
            forks.exit_now(reloading.RESTART if healthy else 1)

    def _worker_options(self, options: dict[str, Any]) -> WorkerOptions:
        given = options["queues"] or []
        names = given.split(",") if isinstance(given, str) else given
        served = [name.strip() for name in names if name.strip()]
        try:
            if engine_connection().in_atomic_block:
                raise CommandError(
                    "A worker cannot see what an open transaction has written. In a TestCase, "
                    "call dbos_django.testing.drain() instead."
                )
            self._check_migrated()
            for name in served:
                run_time.get(name)
        except WorkflowError as error:
            raise CommandError(error) from error
        except DatabaseError as error:
            raise _unusable(error) from error
        max_memory, idle = options["max_memory"], processes.memory_of(os.getpid())
        if max_memory is not None and max_memory <= idle:
            raise CommandError(
                f"--max-memory must be more than the {idle // 2**20} MB that a process of this "
                "project uses before it has run anything."
            )
        return WorkerOptions(
            queues=served or None,
            concurrency=options["concurrency"],
            async_concurrency=options["async_concurrency"] or options["concurrency"],
            processes=options["processes"],
            max_memory=max_memory,
            grace=options["grace"],
            burst=options["burst"],
            tracker=_error_tracker(),
            owns_process=self._owns_process,
        )

    def _check_migrated(self) -> None:
        try:
            executor = MigrationExecutor(engine_connection())
        except DatabaseError as error:
            raise _unusable(error) from error
        if executor.migration_plan(executor.loader.graph.leaf_nodes("dbos_django")):
            raise CommandError(
                f"The workflow tables are missing or out of date. Run `{migrate_command()}`."
            )

    def _serve_metrics(self, options: WorkerOptions, host: str, port: int) -> None:
        try:
            from ...observability.endpoint import Endpoint
        except ImportError as error:
            raise CommandError("--metrics needs `pip install dbos-django[prometheus]`.") from error
        try:
            endpoint = Endpoint(host, port, options.no_fork)
        except OSError as error:
            raise CommandError(f"Metrics cannot be served on {host}:{port}: {error}") from error
        options.on_executor_start.append(endpoint.start_reporting)
        options.on_executor_exit.append(endpoint.report)
