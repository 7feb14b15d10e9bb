"""Defines the ``health`` subcommand, a probe for containers and monitors."""

import socket
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from ...conf import config
from ...formatting import counted, duration, megabytes
from ...inspection import health, stuck
from ...inspection.why import why_suspended
from ...models import Worker
from . import parse_time
from .base import Output, Progress, Subcommand
from .terminal import table

#: Unless the user sets a limit, these only give warnings: restarting a worker fixes neither.
_LONG_WAIT_MS = 5 * 60_000
_OLD_TRANSACTION_MS = 10 * 60_000
#: An idle worker's loops rest for up to a second, which is no stall.
_STALL_MS = 2000


class Health(Subcommand):
    """Exits with 1 unless a worker is alive and every worker can make progress."""

    name = "health"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--local", action="store_true", help="Count only this host's workers.")
        add(
            "--max-stall",
            metavar="DURATION",
            help="Fail if a worker cannot make progress for longer. Default: the lease.",
        )
        add("--max-wait", metavar="DURATION", help="Fail if a due workflow has waited longer.")
        add("--max-transaction", metavar="DURATION", help="Fail if a transaction is older.")
        add(
            "--max-blocked",
            metavar="DURATION",
            help="Fail if a workflow has been blocked, or held up by database trouble, for longer.",
        )

    def run(self, options: Namespace, progress: Progress) -> Output:
        max_stall = _limit_ms(options.max_stall, "--max-stall")
        max_wait = _limit_ms(options.max_wait, "--max-wait")
        max_transaction = _limit_ms(options.max_transaction, "--max-transaction")
        max_blocked = _limit_ms(options.max_blocked, "--max-blocked")
        seen = health.read_snapshot()
        workers = [w for w in seen.workers if not options.local or w.host == socket.gethostname()]

        report = _Report([f"{counted(len(workers), 'worker')} alive"])
        report.lines += _worker_table(workers, seen.now)
        if not workers:
            report.problems.append(f"No worker is alive{' on this host' * options.local}.")
        for worker in workers:
            if worker.stalled_ms > (config().lease_ms if max_stall is None else max_stall):
                report.problems.append(
                    f"The worker {worker.id} has been unable to make progress for "
                    f"{duration(worker.stalled_ms)}."
                )

        if wait := seen.longest_wait:
            text = f"{wait.id!r} has waited {duration(wait.age_ms)} on the queue {wait.queue!r}."
            report.add(text, wait.age_ms, max_wait, _LONG_WAIT_MS)
        else:
            report.lines.append("No workflow is waiting for a worker.")

        if oldest := seen.oldest_transaction:
            who = ", ".join(map(str, filter(None, [oldest.pid, oldest.application, oldest.state])))
            text = f"A transaction ({who}) has held back vacuum for {duration(oldest.age_ms)}."
            report.add(text, oldest.age_ms, max_transaction, _OLD_TRANSACTION_MS)
        elif not seen.hidden_transactions:
            report.lines.append("No transaction is open.")
        if hidden := seen.hidden_transactions:
            text = (
                f"Postgres hides the age of {counted(len(hidden), 'open transaction')}. To check "
                "those of other roles, grant pg_read_all_stats to this one, and keep "
                "track_activities on."
            )
            # It may have begun a moment ago, so it fails no probe. But a limit cannot be applied.
            if max_transaction is None:
                report.lines.append(text)
            else:
                report.warn(text)

        blocked = _stuck_json(seen.blocked, "blocked")
        in_outage = _stuck_json(seen.in_outage, "held up by database trouble")
        if not blocked:
            report.lines.append("No workflow is blocked.")
        for found in filter(None, [blocked, in_outage]):
            report.add(found["summary"], found["age_ms"], max_blocked)

        data = {
            "ok": not report.problems,
            "problems": report.problems,
            "warnings": report.warnings,
            "workers": [_worker_json(worker, seen.now) for worker in workers],
            "waiting": wait and wait._asdict(),
            "transaction": oldest and oldest._asdict(),
            "hidden_transactions": hidden,
            "blocked": blocked,
            "handed_back": in_outage,
        }
        return Output(data, report.lines, " ".join(report.problems) or None)


@dataclass
class _Report:
    """A report collects the lines to print, and the problems and warnings among them."""

    lines: list[str]
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, text: str, age_ms: int, limit_ms: int | None, warn_from_ms: int = 0) -> None:
        """A delay is a problem above the user's limit. With no limit, it is at most a warning."""
        if limit_ms is not None and age_ms > limit_ms:
            self.problems.append(text)
        if limit_ms is None and age_ms >= warn_from_ms:
            self.warn(text)
        else:
            self.lines.append(text)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        self.lines.append(f"Warning: {text}")


def _limit_ms(text: str | None, flag: str) -> int | None:
    return None if text is None else parse_time.duration(text, flag) // timedelta(milliseconds=1)


def _stuck_json(found: stuck.StuckWorkflows | None, how: str) -> dict[str, Any] | None:
    if found is None:
        return None
    id, age, why = found.row.pk, max(found.age_ms, 0), why_suspended(found.row)
    summary = f"{found.how_many} {how}, {id!r} for {duration(age)}. {why}"
    return {"count": found.total, "id": id, "age_ms": age, "why": why, "summary": summary}


def _worker_json(worker: Worker, now: int) -> dict[str, Any]:
    columns = ("id", "host", "pid", "queues", "running", "concurrency", "stopping", "stalled_ms")
    usage = ("processes", "threads", "memory", "connections")
    return {column: getattr(worker, column) for column in (*columns, *usage)} | {
        "version": worker.application_version,
        "heartbeat_age_ms": now - worker.heartbeat_at,
    }


def _usage_cells(worker: Worker) -> tuple[object, ...]:
    if worker.memory is None:  # A worker of an earlier release does not say what it uses.
        return ("-",) * 4
    return worker.processes, worker.threads, megabytes(worker.memory), worker.connections


def _worker_table(workers: list[Worker], now: int) -> list[str]:
    rows = [
        (
            worker.id + " (stopping)" * worker.stopping,
            ",".join(worker.queues or ["all"]),
            worker.running,
            *_usage_cells(worker),
            f"{duration(now - worker.heartbeat_at)} ago",
            "normal"
            if worker.stalled_ms < _STALL_MS
            else f"none for {duration(worker.stalled_ms)}",
        )
        for worker in workers
    ]
    usage = ("PROCESSES", "THREADS", "MEMORY", "CONNECTIONS")
    heading = ("WORKER", "QUEUES", "RUNNING", *usage, "HEARTBEAT", "PROGRESS")
    return table([heading, *rows], "  ") if rows else []
