"""Statuses, times and counts as the pages say them."""

from typing import NamedTuple

from django.utils.html import format_html
from django.utils.safestring import SafeString

from ..causes import Timer
from ..db import clock
from ..db.django_connection import DjangoConnection
from ..formatting import MINUTE, SECOND, counted, duration, local_time, stamp
from ..inspection.stuck import is_blocked
from ..models import WorkflowStatus
from ..status import Reason, Status

NOTHING = "\N{EN DASH}"


class Badge(NamedTuple):
    label: str
    #: The style sheet has a colour for good, bad, warn, busy, wait and quiet.
    tone: str
    title: str = ""

    def html(self) -> SafeString:
        markup = '<span class="dbos-badge dbos-{}" title="{}">{}</span>'
        return format_html(markup, self.tone, self.title, self.label)


BADGES: dict[str | None, Badge] = {
    status: Badge(label, tone, status)
    for status, label, tone in [
        (Status.ENQUEUED, "Queued", "quiet"),
        (Status.DELAYED, "Delayed", "wait"),
        (Status.PENDING, "Running", "busy"),
        (Status.SUSPENDED, "Waiting", "wait"),
        (Status.SUCCESS, "Succeeded", "good"),
        (Status.ERROR, "Failed", "bad"),
        (Status.CANCELLED, "Cancelled", "quiet"),
        (Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED, "Crashed", "bad"),
    ]
}


def badge(row: WorkflowStatus) -> Badge:
    if is_blocked(row):
        return Badge("Blocked", "warn", row.status or "")
    return BADGES.get(row.status) or Badge(row.status or "Unknown", "quiet")


def hint(row: WorkflowStatus) -> str:
    """What the row alone can add to its status. It costs no query and holds no payload."""
    if row.status == Status.ERROR:
        place = f" in {row.failed_step}" if row.failed_step else ""
        return f"{row.error_type or 'An error'}{place}"
    if row.reason == Reason.DEADLINE:
        return "Its timeout passed"
    if row.status == Status.DELAYED or row.current_cause == Timer():
        return f"Until {moment(row.delay_until_epoch_ms)}"
    if row.detail:
        return f"{'For' if row.reason == Reason.WAITING else 'It'} {row.detail}"
    if row.recovery_attempts:
        return f"Its worker died {counted(row.recovery_attempts, 'time')}"
    return ""


def now() -> int:
    return clock.now(DjangoConnection())


def moment(epoch_ms: int | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    if epoch_ms is None:
        return NOTHING
    return local_time(epoch_ms).strftime(pattern)


def span(ms: int | None) -> str:
    return NOTHING if ms is None else duration(ms)


def relative(epoch_ms: int | None, now: int) -> str:
    """How long ago, or how soon, with the exact time on hover."""
    if epoch_ms is None:
        return NOTHING
    distance = abs(now - epoch_ms)
    rough = span(distance - distance % (MINUTE if distance >= MINUTE else SECOND))
    text = "now" if distance < SECOND else f"{rough} ago" if epoch_ms < now else f"in {rough}"
    exact = stamp(local_time(epoch_ms))
    return format_html('<span class="dbos-time" title="{}">{}</span>', exact, text)


def capped(count: int, cap: int) -> str:
    return f"{cap:,}+" if count > cap else f"{count:,}"
