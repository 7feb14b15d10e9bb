"""Moving whatever has come due back onto the queues."""

from functools import partial

from ..execution import report
from ..store import claims, lifecycle, waking
from ..store.claims import Survey
from ..store.db import Db


def sweep(db: Db) -> tuple[Survey, bool]:
    """Returns how things stand afterwards, and whether anything moved. Idle, it is one query."""
    survey = claims.survey(db)
    moved = 0
    # Deadlines come first, so that an overdue workflow is not woken only to be cancelled.
    if survey.next_deadline is not None and survey.next_deadline <= survey.now:
        overdue = lifecycle.expire(db)
        db.news.reports += [partial(report.cancelled, row.id, row.name) for row in overdue]
        moved += len(overdue)
    if survey.next_timer is not None and survey.next_timer <= survey.now:
        moved += waking.fire_timers(db)
    if survey.wakeups:
        moved += waking.deliver(db)
    return (claims.survey(db) if moved else survey), moved > 0
