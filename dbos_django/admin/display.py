"""Formats statuses, times and counts for the admin's pages."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from django.utils.formats import number_format
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..formatting import MINUTE, SECOND, duration, local_time, stamp
from ..inspection import labels, queue_stats
from ..inspection.queue_stats import QueueStats
from ..inspection.stuck import is_blocked
from ..inspection.why import Explainer, HeldBy
from ..models import WorkflowStatus
from ..status import BUILT_IN, LIVE, Reason, Status, StepName
from ..wording import translated

EMPTY = "\N{EN DASH}"
_HOLDS_SHOWN = 5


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
    return Badge(_(labels.label(row.status, row.reason)), tone, row.status or "")


def undo_badge(undo: WorkflowStatus | None) -> Badge:
    """Says how far an undo workflow has got. One that is gone was pruned, and so had ended."""
    if undo is None or undo.status == Status.SUCCESS:
        return Badge(_("Undone"), "quiet")
    if undo.status in LIVE and not is_blocked(undo):
        return Badge(_("Undoing"), "busy")
    return Badge(_("Undo failed"), "bad")


def queue_badge(queue: QueueStats) -> Badge:
    held_by = {hold.by for hold in queue.holds}
    if queue.paused:
        return Badge(_("Paused"), "warn")
    if not queue.workers:
        return Badge(_("No worker"), "bad" if queue.depth else "quiet")
    if HeldBy.LACK_OF_WORKERS in held_by:
        return Badge(_("Partly stuck") if queue.running else _("Stuck"), "bad")
    if HeldBy.LIMIT in held_by:
        return Badge(_("At its limit"), "wait")
    return Badge(_("Busy"), "busy") if queue.running or queue.depth else Badge(_("Idle"), "good")


def queue_problem(queue: QueueStats) -> str:
    """Says what holds a queue's workflows back. It is empty if nothing does."""
    sentences = [hold.sentence for hold in queue.holds[:_HOLDS_SHOWN]]
    if (more := len(queue.holds) - _HOLDS_SHOWN) > 0:
        words = ngettext("There is %(count)s more cause.", "There are %(count)s more causes.", more)
        sentences.append(with_count(words, more))
    return " ".join(sentences)


def queue_depth(queue: QueueStats) -> str:
    return capped(queue.depth, queue_stats.DEPTH_CAP)


def why(row: WorkflowStatus, explainer: Explainer | None = None) -> str:
    """Returns the answer of ``Handle.why()`` in the user's language."""
    with translated():
        return (explainer or Explainer()).explain(row)


def explained(rows: Iterable[Any]) -> list[Any]:
    """Sets ``why`` on the live workflows of a list, with one set of queries for them all."""
    rows, explainer = list(rows), Explainer()
    for row in rows:
        if row.status in LIVE:
            row.why = why(row, explainer)
    return rows


def hint(row: WorkflowStatus) -> str:
    """Returns the note to show beside a workflow's status. It reveals no payload.

    For a list, call ``explained`` first, which saves queries.
    """
    if row.status in LIVE:
        return getattr(row, "why", "") or why(row)
    if row.status == Status.ERROR:
        error = row.error_type or _("An error")
        if row.failed_step == StepName.RESULT:
            return _("%(error)s in a workflow that it waited for") % {"error": error}
        if row.failed_step and not row.failed_step.startswith(BUILT_IN):
            return _("%(error)s in %(step)s") % {"error": error, "step": row.failed_step}
        return error
    if row.reason == Reason.DEADLINE:
        return _("Its timeout passed")
    return why(row) if row.status == Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED else ""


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
    words = _("%(duration)s ago") if epoch_ms < now else _("in %(duration)s")
    text = _("now") if distance < SECOND else words % {"duration": rough}
    exact = stamp(local_time(epoch_ms))
    return format_html('<span class="dbos-time" title="{}">{}</span>', exact, text)


def number(count: int) -> str:
    """Formats a count with the thousands separator of the user's language."""
    return number_format(count, force_grouping=True)


def share(part: int, whole: int) -> str:
    """Formats a percentage, which is 0 or 100 only if that is exact."""
    if not whole:
        return EMPTY
    percent = min(max(round(part * 100 / whole, 1), 0.1 * (part > 0)), 100 - 0.1 * (part < whole))
    text = number_format(percent, decimal_pos=int(percent % 1 > 0))
    return _("%(percent)s%%") % {"percent": text}


def with_count(message: str, count: int, **values: object) -> str:
    """Fills in a translated message that has the placeholder ``%(count)s``."""
    return message % {"count": number(count), **values}


def capped(count: int, cap: int) -> str:
    """Formats a count that stopped at ``cap``, as in "10,000+"."""
    return f"{number(cap)}+" if count > cap else number(count)
