"""Formats statuses, times and counts for the admin's pages."""

from typing import NamedTuple

from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import capfirst

from ..causes import Timer
from ..formatting import MINUTE, SECOND, counted, duration, local_time, stamp
from ..inspection import labels, queue_stats
from ..inspection.queue_stats import QueueStats
from ..inspection.stuck import is_blocked
from ..inspection.why import why_unclaimable
from ..models import WorkflowStatus
from ..status import Reason, Status

EMPTY = "\N{EN DASH}"


class Badge(NamedTuple):
    """A badge is a coloured status label, with a tooltip."""

    label: str
    #: The colour, as the style sheet names it: good, bad, warn, busy, wait or quiet.
    tone: str
    title: str = ""

    def html(self) -> SafeString:
        markup = '<span class="dbos-badge dbos-{}" title="{}">{}</span>'
        return format_html(markup, self.tone, self.title, self.label)


_TONES: dict[str | None, str] = {
    Status.DELAYED: "wait",
    Status.PENDING: "busy",
    Status.SUSPENDED: "wait",
    Status.SUCCESS: "good",
    Status.ERROR: "bad",
    Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED: "bad",
}


def badge(row: WorkflowStatus) -> Badge:
    tone = "warn" if is_blocked(row) else _TONES.get(row.status, "quiet")
    return Badge(labels.label(row.status, row.reason), tone, row.status or "")


def queue_badge(queue: QueueStats) -> Badge:
    if queue.paused:
        return Badge("Paused", "warn")
    if not queue.workers:
        return Badge("No worker", "bad" if queue.depth else "quiet")
    if queue.unclaimable and not queue.running:
        return Badge("Stuck", "bad")
    if queue.depth and queue.concurrency and queue.running >= queue.concurrency:
        return Badge("At its limit", "wait")
    return Badge("Busy", "busy") if queue.running or queue.depth else Badge("Idle", "good")


def queue_problem(queue: QueueStats) -> str:
    """Says why a queue's workflows will not start without help. It is empty if they will."""
    if not queue.depth:
        return ""
    if queue.paused:
        return "It is paused."
    if not queue.workers:
        return "No worker serves it."
    reasons = sorted({why_unclaimable(needs, unmet) for needs, unmet in queue.unclaimable.items()})
    return " ".join(f"{capfirst(reason)}." for reason in reasons[:5])


def queue_depth(queue: QueueStats) -> str:
    return capped(queue.depth, queue_stats.DEPTH_CAP)


def hint(row: WorkflowStatus) -> str:
    """Returns a short note to show beside a workflow's status.

    It makes no query and reveals no payload.
    """
    if row.status == Status.ERROR:
        place = f" in {row.failed_step}" if row.failed_step else ""
        return f"{row.error_type or 'An error'}{place}"
    if row.reason == Reason.DEADLINE:
        return "Its timeout passed"
    if row.status == Status.DELAYED or row.current_cause == Timer():
        return f"Until {format_time(row.delay_until_epoch_ms)}"
    if row.detail:
        return f"{'For' if row.reason == Reason.WAITING else 'It'} {row.detail}"
    if row.recovery_attempts:
        return f"Its worker died {counted(row.recovery_attempts, 'time')}"
    return ""


def format_time(epoch_ms: int | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    if epoch_ms is None:
        return EMPTY
    return local_time(epoch_ms).strftime(pattern)


def format_duration(ms: int | None) -> str:
    return EMPTY if ms is None else duration(ms)


def relative_time(epoch_ms: int | None, now: int) -> str:
    """Returns text such as "5 min ago" or "in 2 h", with the exact time as a tooltip."""
    if epoch_ms is None:
        return EMPTY
    distance = abs(now - epoch_ms)
    rough = format_duration(distance - distance % (MINUTE if distance >= MINUTE else SECOND))
    text = "now" if distance < SECOND else f"{rough} ago" if epoch_ms < now else f"in {rough}"
    exact = stamp(local_time(epoch_ms))
    return format_html('<span class="dbos-time" title="{}">{}</span>', exact, text)


def capped(count: int, cap: int) -> str:
    """Formats a count that stopped at ``cap``, as in "10,000+"."""
    return f"{cap:,}+" if count > cap else f"{count:,}"
