"""Acts on whatever has come due: deadlines, timers and wake-ups."""

from functools import partial

from ..db.statements import Database
from ..engine import reporting, wakeups
from ..features.lifecycle import cancelling
from ..features.maps import pacing
from ..features.queues import snapshots
from ..features.queues.snapshots import QueueSnapshot


def move_due_work(db: Database) -> tuple[QueueSnapshot, bool]:
    """Returns a snapshot from afterwards, and whether anything moved. Idle, it is one query."""
    snapshot = snapshots.snapshot(db)
    moved = 0
    # Deadlines come first, so that an overdue workflow is not woken only to be cancelled.
    if snapshot.next_deadline is not None and snapshot.next_deadline <= snapshot.now:
        overdue = cancelling.expire(db)
        db.effects.reports += [partial(reporting.cancelled, row.id, row.name) for row in overdue]
        moved += len(overdue)
    if snapshot.next_timer is not None and snapshot.next_timer <= snapshot.now:
        moved += wakeups.fire_timers(db)
    if snapshot.wakeups:
        moved += wakeups.deliver(db, pacing.advance_all)
    return (snapshots.snapshot(db) if moved else snapshot), moved > 0
