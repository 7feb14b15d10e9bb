"""``health``: a probe for containers and monitors."""

import socket
from argparse import ArgumentParser, Namespace
from datetime import timedelta
from typing import Any

from ...conf import config
from ...db import clock
from ...db.django_connection import DjangoConnection
from ...db.statements import Statement
from ...db.transactions import in_one_transaction
from ...formatting import counted, duration
from ...inspection import stuck
from ...inspection.rows import live_workers
from ...inspection.why import why_parked
from ...models import QueueState, Worker, WorkflowStatus
from ...status import Status
from . import times
from .base import Answer, Progress, Subcommand
from .display import table

#: Without a limit these are only warnings, since restarting a worker cures neither.
_LONG_WAIT_MS = 5 * 60_000
_OLD_TRANSACTION_MS = 10 * 60_000

_BE_QUICK = Statement("health_timeout", "SELECT set_config('statement_timeout', '10s', true)")

# A writer in any database holds back every snapshot's horizon. A reader holds back only its own's.
_OLDEST_TRANSACTION = Statement(
    "oldest_transaction",
    """
    SELECT (extract(epoch FROM clock_timestamp() - began) * 1000)::bigint, pid, application, state
    FROM (
        SELECT xact_start, pid, application_name, state FROM pg_stat_activity
        WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND (
            backend_xid IS NOT NULL OR (backend_xmin IS NOT NULL AND datname = current_database())
        )
        UNION ALL
        SELECT prepared, NULL, gid, 'prepared' FROM pg_prepared_xacts
    ) AS open(began, pid, application, state)
    WHERE began IS NOT NULL ORDER BY began LIMIT 1
    """,
)


class Health(Subcommand):
    """Exits with 1 unless a worker is alive and no worker's loops have stalled."""

    name = "health"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--local", action="store_true", help="Count only this host's workers.")
        add("--max-stall", metavar="DURATION", help="For a worker's loops. Default: the lease.")
        add("--max-wait", metavar="DURATION", help="Fail if a due workflow has waited longer.")
        add("--max-transaction", metavar="DURATION", help="Fail if a transaction is older.")
        add(
            "--max-blocked",
            metavar="DURATION",
            help="Fail if a workflow has been blocked, or held up by database trouble, for longer.",
        )

    def run(self, options: Namespace, progress: Progress) -> Answer:
        max_stall, max_wait, max_transaction, max_blocked = (
            None if text is None else times.duration(text, flag) // timedelta(milliseconds=1)
            for flag, text in {
                "--max-stall": options.max_stall,
                "--max-wait": options.max_wait,
                "--max-transaction": options.max_transaction,
                "--max-blocked": options.max_blocked,
            }.items()
        )
        data = in_one_transaction(lambda: _observe(local=options.local))
        workers, waiting, transaction = data["workers"], data["waiting"], data["transaction"]
        problems, warnings = [], []
        if not workers:
            problems.append(f"No worker is alive{' on this host' * options.local}.")
        problems += [
            f"A loop of the worker {worker['id']} has stalled for {duration(worker['stalled_ms'])}."
            for worker in workers
            if worker["stalled_ms"] > (config().lease_ms if max_stall is None else max_stall)
        ]
        lines = [f"{counted(len(workers), 'worker')} alive", *_worker_table(workers)]
        for found, limit, usual, describe, otherwise in (
            (waiting, max_wait, _LONG_WAIT_MS, _wait, "No workflow is waiting for a worker."),
            (transaction, max_transaction, _OLD_TRANSACTION_MS, _open, "No transaction is open."),
            (data["blocked"], max_blocked, -1, _summary, "No workflow is blocked."),
            (data["handed_back"], max_blocked, -1, _summary, ""),
        ):
            text = describe(found) if found else otherwise
            if found and limit is not None and found["age_ms"] > limit:
                problems.append(text)
            elif found and limit is None and found["age_ms"] > usual:
                warnings.append(text)
                text = f"Warning: {text}"
            lines += [text] * bool(text)
        data = {"ok": not problems, "problems": problems, "warnings": warnings} | data
        return Answer(data, lines, " ".join(problems) or None)


def _observe(*, local: bool) -> dict[str, Any]:
    db = DjangoConnection()
    db.run(_BE_QUICK)
    now, app = clock.now(db), config().app_name
    workers = [
        _worker(worker, now)
        for worker in sorted(live_workers(now), key=lambda worker: worker.id)
        if (app is None or worker.application_name in (None, app))
        and (not local or worker.host == socket.gethostname())
    ]
    fields = ("age_ms", "pid", "application", "state")
    open_ones = [dict(zip(fields, row, strict=True)) for row in db.run(_OLDEST_TRANSACTION)]
    rows = WorkflowStatus.objects.of_this_app()
    return {
        "workers": workers,
        "waiting": _oldest_waiting(now),
        "transaction": open_ones[0] if open_ones else None,
        "blocked": _stuck(stuck.blocked(rows, now), "blocked"),
        "handed_back": _stuck(stuck.handed_back(rows, now), "held up by database trouble"),
    }


def _stuck(found: stuck.Stuck | None, how: str) -> dict[str, Any] | None:
    if found is None:
        return None
    id, age, why = found.row.pk, max(found.age_ms, 0), why_parked(found.row)
    summary = f"{found.how_many} {how}, {id!r} for {duration(age)}. {why}"
    return {"count": found.total, "id": id, "age_ms": age, "why": why, "summary": summary}


def _summary(found: dict[str, Any]) -> str:
    return str(found["summary"])


def _worker(worker: Worker, now: int) -> dict[str, Any]:
    fields = ("id", "host", "pid", "queues", "running", "concurrency", "stopping", "stalled_ms")
    return {field: getattr(worker, field) for field in fields} | {
        "version": worker.application_version,
        "heartbeat_age_ms": now - worker.heartbeat_at,
    }


def _oldest_waiting(now: int) -> dict[str, Any] | None:
    """Queued, or with a timer that should have fired. A paused queue waits on purpose."""
    paused = QueueState.objects.filter(paused=True).values("name")
    rows = WorkflowStatus.objects.of_this_app().exclude(queue_name__in=paused)
    timed = rows.filter(status__in=[Status.DELAYED, Status.SUSPENDED], delay_until_epoch_ms__lt=now)
    oldest = [
        {"age_ms": now - since, "id": id, "queue": queue}
        for some, column in (
            (rows.filter(status=Status.ENQUEUED), "updated_at"),
            (timed, "delay_until_epoch_ms"),
        )
        for since, id, queue in some.order_by(column).values_list(column, "pk", "queue_name")[:1]
    ]
    return max(oldest, key=lambda found: found["age_ms"], default=None)


def _worker_table(workers: list[dict[str, Any]]) -> list[str]:
    rows = [
        (
            worker["id"] + " (stopping)" * worker["stopping"],
            ",".join(worker["queues"] or ["all"]),
            worker["running"],
            f"{duration(worker['heartbeat_age_ms'])} ago",
            duration(worker["stalled_ms"]),
        )
        for worker in workers
    ]
    heading = ("WORKER", "QUEUES", "RUNNING", "HEARTBEAT", "SLOWEST LOOP")
    return table([heading, *rows], "  ") if rows else []


def _wait(found: dict[str, Any]) -> str:
    return (
        f"{found['id']!r} has waited {duration(found['age_ms'])} on the queue {found['queue']!r}."
    )


def _open(found: dict[str, Any]) -> str:
    who = ", ".join(str(found[key]) for key in ("pid", "application", "state") if found[key])
    return f"A transaction ({who}) has held back vacuum for {duration(found['age_ms'])}."
