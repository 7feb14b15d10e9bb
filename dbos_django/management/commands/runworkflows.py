import argparse
import logging
import os
import signal
import sys
import threading
import time
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error as DatabaseError
from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from ...db.django_connection import engine_connection, migrate_command
from ...errors import WorkflowError
from ...features.queues import run_time
from ...observability import logs
from ...worker.worker import Worker, WorkerOptions
from .. import reloading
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


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, or a host:port")
    return host.strip("[]") or "127.0.0.1", int(port)


def _unusable(error: Exception) -> CommandError:
    return CommandError(f"The database cannot be used: {error}")


class Command(BaseCommand):
    help = "Runs workflows. Any number of these can run, on any number of hosts."

    def add_arguments(self, parser: CommandParser) -> None:
        defaults = WorkerOptions()
        parser.add_argument("--queues", help="The queues to serve, as a,b. Default: all.")
        parser.add_argument(
            "--concurrency",
            type=_positive,
            help=f"How many sync workflows run at once. Default: {defaults.concurrency}.",
        )
        parser.add_argument(
            "--async-concurrency",
            type=_positive,
            help="How many async workflows run at once. Default: --concurrency if that is given, "
            f"else {defaults.async_concurrency}.",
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

    def handle(self, *args: Any, **options: Any) -> None:
        logs.set_up_worker(options["verbosity"])
        if options["reload"] and options["burst"]:
            raise CommandError("--reload runs until it is stopped, so it cannot go with --burst.")
        worker = self._worker(options)
        if options["reload"] and not reloading.is_supervised():
            connections.close_all()
            sys.exit(reloading.Supervisor().run())
        changed = reloading.on_change(worker.stop) if options["reload"] else threading.Event()
        if options["metrics"]:
            self._serve_metrics(*options["metrics"])
        first_signal: list[float] = []

        def on_signal(number: int, frame: object) -> None:
            # A supervisor may pass on a signal that the terminal has just sent as well.
            first_signal.append(time.monotonic())
            worker.stop(0 if first_signal[-1] > first_signal[0] + 0.5 else None)

        before = {
            number: signal.signal(number, on_signal) for number in (signal.SIGTERM, signal.SIGINT)
        }
        try:
            healthy = worker.run()
        except DatabaseError as error:  # Only as it starts. Later its loops ride out outages.
            raise _unusable(error) from error
        for number, handler in before.items():
            signal.signal(number, handler)
        if not healthy or worker.executor.runs or changed.is_set():
            # Steps that still run belong to others now, and the threads that they started would
            # keep an ordinary exit waiting.
            logging.shutdown()
            sys.stdout.flush()
            os._exit(reloading.RESTART if changed.is_set() else int(not healthy))

    def _worker(self, options: dict[str, Any]) -> Worker:
        given = options["queues"] or []
        served = [
            n.strip() for n in (given.split(",") if isinstance(given, str) else given) if n.strip()
        ]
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
        defaults, concurrency = WorkerOptions(), options["concurrency"]
        return Worker(
            WorkerOptions(
                queues=served or None,
                concurrency=concurrency or defaults.concurrency,
                async_concurrency=options["async_concurrency"]
                or concurrency
                or defaults.async_concurrency,
                grace=options["grace"],
                burst=options["burst"],
            )
        )

    def _check_migrated(self) -> None:
        executor = MigrationExecutor(engine_connection())
        if executor.migration_plan(executor.loader.graph.leaf_nodes("dbos_django")):
            raise CommandError(
                f"The workflow tables are missing or out of date. Run `{migrate_command()}`."
            )

    def _serve_metrics(self, host: str, port: int) -> None:
        try:
            from ...observability import prometheus
        except ImportError as error:
            raise CommandError("--metrics needs `pip install dbos-django[prometheus]`.") from error
        try:
            prometheus.serve(host, port)
        except OSError as error:
            raise CommandError(f"Metrics cannot be served on {host}:{port}: {error}") from error
