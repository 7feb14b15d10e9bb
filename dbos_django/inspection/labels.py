"""Defines the names that people see for workflows' statuses, and the filters they stand for."""

from django.db.models import Q

from ..status import ENDED, LIVE, Status
from . import stuck

LABELS: dict[str | None, str] = {
    Status.ENQUEUED: "Queued",
    Status.DELAYED: "Delayed",
    Status.PENDING: "Running",
    Status.SUSPENDED: "Waiting",
    Status.SUCCESS: "Succeeded",
    Status.ERROR: "Failed",
    Status.CANCELLED: "Cancelled",
    Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED: "Crashed",
}
#: Being blocked is not a stored status, but it is shown in place of one.
BLOCKED = "Blocked"

#: The condition for each word that selects workflows by status: a stored status, its label, or
#: the name of a group. All are in lower case.
FILTERS: dict[str, Q] = {
    **{status.lower(): Q(status=status) for status in Status},
    **{label.lower(): Q(status=status) for status, label in LABELS.items()},
    "canceled": Q(status=Status.CANCELLED),
    "blocked": stuck.BLOCKED,
    # OR, unlike IN, lets Postgres use each status's partial index.
    "live": Q(*(Q(status=status) for status in LIVE), _connector=Q.OR),
    "ended": Q(status__in=ENDED),
}


def label(status: str | None, reason: str | None) -> str:
    """Returns the label for a workflow with these two columns."""
    if stuck.means_blocked(status, reason):
        return BLOCKED
    return LABELS.get(status, status or "Unknown")
