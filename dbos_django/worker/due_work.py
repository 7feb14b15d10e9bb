"""Moving whatever has come due back onto the queues."""

from functools import partial

from ..db.statements import Database
from ..engine import reporting, wakeups
from ..features.lifecycle import cancelling
from ..features.queues import claims
from ..features.queues.claims import QueueSnapshot


def sweep(db: Database) -> tuple[QueueSnapshot, bool]:
    """Returns how things stand afterwards, and whether anything moved. Idle, it is one query."""
    survey = claims.snapshot(db)
    moved = 0
    # Deadlines come first, so that an overdue workflow is not woken only to be cancelled.
    if survey.next_deadline is not None and survey.next_deadline <= survey.now:
        overdue = cancelling.expire(db)
        db.effects.reports += [partial(reporting.cancelled, row.id, row.name) for row in overdue]
        moved += len(overdue)
    if survey.next_timer is not None and survey.next_timer <= survey.now:
        moved += wakeups.fire_timers(db)
    if survey.wakeups:
        moved += wakeups.deliver(db)
    return (claims.snapshot(db) if moved else survey), moved > 0
