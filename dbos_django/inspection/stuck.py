"""Finds the live workflows that need attention: blocked, crashing or held up by an outage."""

from typing import TYPE_CHECKING, Any, NamedTuple

from django.db.models import Max, Q, QuerySet

from ..formatting import HOUR
from ..status import FAILED, UNDO_WORKFLOW, Reason, Status

if TYPE_CHECKING:
    from ..models import WorkflowStatus

# A blocked workflow stays blocked while it is enqueued for newly deployed code to try.
_BLOCKED_STATUSES = (Status.SUSPENDED, Status.ENQUEUED)
BLOCKED = Q(status__in=_BLOCKED_STATUSES, reason=Reason.BLOCKED)

#: Workflows that are still live, and whose worker has died more than once.
CRASH_LOOPING = Q(status__in=[Status.ENQUEUED, Status.PENDING], recovery_attempts__gte=2)

ENDED_BADLY = (*FAILED, Status.CANCELLED)
#: Undo workflows that will not finish without help, so that something has not been undone.
UNDO_FAILED = Q(name=UNDO_WORKFLOW) & (Q(status__in=ENDED_BADLY) | BLOCKED)

#: Counting stops here, so that a health probe stays quick however many are stuck.
CAP = 10_000


def means_blocked(status: str | None, reason: str | None) -> bool:
    """Applies the condition ``BLOCKED`` to the two columns of a workflow."""
    return reason == Reason.BLOCKED and status in _BLOCKED_STATUSES


def is_blocked(row: "WorkflowStatus") -> bool:
    return means_blocked(row.status, row.reason)


def has_failed(row: "WorkflowStatus") -> bool:
    """Being blocked counts as a failure here."""
    return row.status in FAILED or is_blocked(row)


def is_retryable(row: "WorkflowStatus") -> bool:
    """Judges by the workflow's own row.

    A retry can still be refused if a relative was compensated.
    """
    return has_failed(row) and row.undo_id is None and row.redacted_at is None


class StuckWorkflows(NamedTuple):
    """This says how many workflows are stuck in one way, and which is the worst case."""

    total: int
    row: "WorkflowStatus"
    age_ms: int

    @property
    def how_many(self) -> str:
        if self.total > CAP:
            return f"Over {CAP:,} workflows are"
        return "1 workflow is" if self.total == 1 else f"{self.total:,} workflows are"


def capped_count(rows: QuerySet[Any]) -> int:
    """Counts rows, but stops at one more than ``CAP``."""
    return rows.values("pk")[: CAP + 1].count()


def blocked(rows: QuerySet[Any], now: int) -> StuckWorkflows | None:
    """Finds blocked workflows. The worst case is the one that was last tried longest ago."""
    found = rows.filter(BLOCKED)
    if (oldest := found.order_by("updated_at").first()) is None:
        return None
    return StuckWorkflows(capped_count(found), oldest, now - oldest.updated_at)


def in_outage(rows: QuerySet[Any], now: int) -> StuckWorkflows | None:
    """Finds workflows that outages keep interrupting. The worst case has had the most in a row."""
    # The time limit lets the ``dbos_timers`` index skip the workflows in long sleeps.
    found = rows.filter(
        status=Status.SUSPENDED,
        delay_until_epoch_ms__lte=now + HOUR,
        reason=Reason.RELEASED,
        outages__gte=2,
    )
    if (worst := found.order_by("-outages", "created_at").first()) is None:
        return None
    progress = worst.steps.aggregate(at=Max("completed_at_epoch_ms"))["at"]
    since = max(progress or 0, worst.started_at_epoch_ms or worst.created_at)
    return StuckWorkflows(capped_count(found), worst, now - since)
