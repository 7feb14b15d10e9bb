"""Says what state a schedule is in, for its own pages and for the overview."""

from django.db.models import Q
from django.utils.translation import gettext as _

from ..formatting import MINUTE
from ..models import Schedule
from .display import Badge

#: A tick is overdue if no worker has fired it within this time.
_OVERDUE_MS = MINUTE


def troubled(now: int) -> Q:
    """Returns the condition for the schedules that ``badge`` calls failing or overdue."""
    overdue = Q(next_tick_at__lt=now - _OVERDUE_MS)
    return Q(paused=False, removed_at=None) & (Q(problem__gt="") | overdue)


def badge(row: Schedule, now: int) -> Badge:
    """Returns a schedule's badge, whose title is a sentence that explains it."""
    if row.removed_at is not None:
        return Badge(_("Removed"), "quiet", _("No running worker's code declares it any more."))
    if row.paused:
        return Badge(_("Paused"), "warn", _("It starts nothing until it is resumed."))
    if row.problem:
        return Badge(_("Failing"), "bad", row.problem)
    if row.next_tick_at is None:
        return Badge(_("Finished"), "quiet", _("It has no more ticks."))
    if row.next_tick_at < now - _OVERDUE_MS:
        return Badge(_("Overdue"), "bad", _("Its tick is due, and no worker has fired it."))
    return Badge(_("Active"), "good")
