"""Reads everything that the ``health`` command judges, in one transaction."""

from dataclasses import dataclass
from typing import NamedTuple

from ..db import clock
from ..db.statements import Database, Statement
from ..db.transactions import Transaction
from ..models import Worker, WorkflowStatus
from . import queue_stats, stuck, workers

# VACUUM must keep the rows that an open transaction might read. A transaction that has written
# holds it back in every database, and one that has only read holds it back in its own.
# Of another role's session, an ordinary role sees the transaction ids but not the type, the state
# or the times. Postgres's own processes, such as autovacuum, have no user.
_OPEN_TRANSACTIONS = Statement(
    "open_transactions",
    """
    SELECT (extract(epoch FROM clock_timestamp() - began) * 1000)::bigint, pid, application, state
    FROM (
        SELECT xact_start, pid, application_name, state FROM pg_stat_activity
        WHERE coalesce(backend_type = 'client backend', usesysid IS NOT NULL)
            AND pid <> pg_backend_pid()
            AND (
                backend_xid IS NOT NULL
                OR (backend_xmin IS NOT NULL AND datname = current_database())
            )
        UNION ALL
        SELECT prepared, NULL, gid, 'prepared' FROM pg_prepared_xacts
    ) AS open(began, pid, application, state)
    WHERE began IS NOT NULL OR coalesce(state, 'disabled') = 'disabled' ORDER BY began
    """,
)


class OpenTransaction(NamedTuple):
    """This is a transaction that keeps VACUUM from removing dead rows."""

    age_ms: int
    #: None for a prepared transaction.
    pid: int | None
    application: str | None
    state: str | None


@dataclass(frozen=True, kw_only=True)
class HealthSnapshot:
    """This holds the application's live workers, and the worst case of each kind of delay."""

    now: int
    workers: list[Worker]
    longest_wait: queue_stats.LongestWait | None
    oldest_transaction: OpenTransaction | None
    #: The process ids of the open transactions whose age Postgres does not show to this role.
    hidden_transactions: list[int]
    blocked: stuck.StuckWorkflows | None
    in_outage: stuck.StuckWorkflows | None


def read_snapshot() -> HealthSnapshot:
    """Each query gets ten seconds, so that a probe fails rather than hangs."""

    def read(db: Database) -> HealthSnapshot:
        db.set_local({"statement_timeout": "10s"})
        now, workflows = clock.now(db), WorkflowStatus.objects.of_this_app()
        rows = db.run(_OPEN_TRANSACTIONS)
        transactions = (OpenTransaction(*row) for row in rows if row[0] is not None)
        return HealthSnapshot(
            now=now,
            workers=workers.of_this_app(workers.live_workers(now)),
            longest_wait=queue_stats.longest_wait(now),
            oldest_transaction=next(transactions, None),
            hidden_transactions=[pid for age, pid, *_ in rows if age is None],
            blocked=stuck.blocked(workflows, now),
            in_outage=stuck.in_outage(workflows, now),
        )

    return Transaction(read).commit()
