"""Starts the workflows of schedules. Every worker tries, and a lock on the row picks one."""

import time
from functools import partial
from typing import TYPE_CHECKING

from .. import failures
from ..conf import config
from ..db import thread_connections
from ..db.borrowing import this_thread
from ..db.statements import Database
from ..db.transactions import Transaction
from ..engine import definitions
from ..engine.host import RunHost
from ..errors import WorkflowExists
from ..features.schedules import declaring, schedule_rows, ticks
from ..features.schedules.schedule_rows import Code
from .service import Service, logger

if TYPE_CHECKING:
    from ..models import Schedule

# Each takes a savepoint, and past 64 in one transaction they slow every session of the server.
_BATCH = 50
_RETRY_MS = 10_000


class Ticker:
    """Does the work on schedules, for the ``Scheduler`` service and for the test helpers."""

    def __init__(self, host: RunHost) -> None:
        self._host = host
        self._declarations = {name: declaring.declaration(name) for name in declaring.declared}
        digests = {name: plan["declaration"] for name, plan in self._declarations.items()}
        self.code = Code(digests, list(definitions.workflows))

    def snapshot(self, db: Database) -> schedule_rows.ScheduleSnapshot:
        return schedule_rows.snapshot(db, self._host.id, self.code)

    def update_declared(self, db: Database, names: list[str], now: int) -> None:
        """Replaces stored declarations with this code's, once no live worker has the old ones.

        So in a rolling deploy a schedule changes, or goes, once: with the last old worker.
        """
        self._bound(db)
        mine, rows = self._declarations, schedule_rows.model().objects
        missing = (mine.keys() & names) - set(
            rows.filter(pk__in=names).values_list("pk", flat=True)
        )
        for name in sorted(missing):
            declaring.insert_if_missing(declaring.new_row(name, mine[name], now))
        for row in rows.select_for_update(skip_locked=True).filter(pk__in=names):
            plan, holders = mine.get(row.name), schedule_rows.live_workers(db, row.declared_by)
            if plan and (plan["declaration"] == row.declaration or not holders):
                declaring.apply_plan(row, plan, now)
                row.declared_by = sorted({*holders, self._host.id})
            elif not holders and row.declared and row.removed_at is None:
                row.removed_at = now
                text = "The schedule %r is no longer in the code, and has stopped"
                db.effects.reports.append(partial(logger.info, text, row.name))
            else:
                continue
            row.save(using=config().database)

    def fire(self, db: Database, now: int) -> bool:
        """Starts what is due. False if others have locked all of that."""
        self._bound(db)
        due = schedule_rows.lock_due(db, self.code, now, _BATCH)
        rows = schedule_rows.model().objects.in_bulk(due)
        for name, watched_since in due.items():
            row = rows[name]
            # A tick that is late only because the workers are busy has not been missed.
            missed_before = max(watched_since or 0, now - config().lease_ms)
            try:
                with db.transaction():
                    _fire(row, now, missed_before)
                row.problem = row.retry_at = None
            except Exception as error:
                if failures.is_outage(error, engine_sql=True):
                    raise
                # The tick stays owed, and the other schedules go on.
                if (problem := f"{type(error).__name__}: {error}") != row.problem:
                    text = "The schedule %r cannot start its workflow, and keeps trying. %s"
                    db.effects.reports.append(partial(logger.error, text, name, problem))
                row.problem, row.retry_at = problem, now + _RETRY_MS
            progress = ["next_tick_at", "last_tick_at", "problem", "retry_at"]
            row.save(using=config().database, update_fields=progress)
        return bool(due)

    def _bound(self, db: Database) -> None:
        """A worker that freezes here must not keep the others from the rows that it has locked."""
        if settings := self._host.transaction_settings(in_step=False):
            db.set_local(settings)


def _fire(row: "Schedule", now: int, missed_before: int) -> None:
    due, following = ticks.due_ticks(row, now, missed_before)
    alone = row.overlap == "skip"
    try:
        handles = ticks.start(row, [(ticks.tick_id(row.name, t), t) for t in due], alone=alone)
    except WorkflowExists:
        # The schedule's former workflow has the tick's id, or is the live run to be skipped for.
        following = row.ticks.next(due[0])
    else:
        fired = [tick for tick, handle in zip(due, handles, strict=True) if handle.created]
        row.last_tick_at = max(fired, default=row.last_tick_at)
    row.next_tick_at = following


class Scheduler(Service):
    """A service that fires the ticks that are due, and sleeps until the next."""

    def __init__(self, host: RunHost) -> None:
        super().__init__("scheduler")
        self._host = host
        self._ticker = Ticker(host)
        self._has_looked = False
        #: When its last look began, if it found nothing to do.
        self.idle_at: float | None = None
        #: When it last did something that may have made work.
        self.busy_at = 0.0

    def turn(self) -> float:
        began, ticker = time.monotonic(), self._ticker
        # Until the heartbeat has a row for this worker, its declarations would count for nothing.
        if self._host.stopping or began >= self._host.lease_until:
            return 0.02
        this_thread.is_managed = True
        try:
            snapshot = Transaction(ticker.snapshot, single=True, repeatable=True).commit()
            if not self._has_looked:
                self._warn_of_clashes()
            wait = 1.0 if snapshot.next_due is None else (snapshot.next_due - snapshot.now) / 1000
            if wait > 0 and not snapshot.outdated:
                self.idle_at = began
                return wait
            self.idle_at, fired = None, False
            if snapshot.outdated:
                update = partial(ticker.update_declared, names=snapshot.outdated, now=snapshot.now)
                Transaction(update, repeatable=True).commit()
            if wait <= 0:
                fire = partial(ticker.fire, now=snapshot.now)
                fired = Transaction(fire, repeatable=True).commit()
            self.busy_at = time.monotonic()
            return 0 if fired else 0.05
        finally:
            thread_connections.end_job()

    def _warn_of_clashes(self) -> None:
        named = schedule_rows.model().objects.filter(pk__in=self._ticker.code.declared)
        for row in named.filter(application_name__isnull=False, removed_at=None):
            if row.application_name != config().app_name:
                logger.warning(
                    "The app %r has a schedule named %r too, and only one of the two can run. "
                    "Give this one another name=.",
                    row.application_name,
                    row.name,
                )
        self._has_looked = True
