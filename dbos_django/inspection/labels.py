"""Defines the names that people see for workflows' statuses, and the filters they stand for."""

from django.db.models import Q

from ..status import ENDED, LIVE, Status
from ..wording import gettext_noop
from . import stuck

LABELS: dict[str | None, str] = {
    Status.ENQUEUED: gettext_noop("Queued"),
    Status.DELAYED: gettext_noop("Delayed"),
    Status.PENDING: gettext_noop("Running"),
    Status.SUSPENDED: gettext_noop("Waiting"),
    Status.SUCCESS: gettext_noop("Succeeded"),
    Status.ERROR: gettext_noop("Failed"),
    Status.CANCELLED: gettext_noop("Cancelled"),
    Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED: gettext_noop("Crashed"),
}
#: Being blocked is not a stored status, but it is shown in place of one.
BLOCKED = gettext_noop("Blocked")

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
    return LABELS.get(status, status or gettext_noop("Unknown"))
