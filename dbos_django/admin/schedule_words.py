"""Puts a schedule's timing and its runs into words."""

from collections.abc import Iterable

from django.utils import dateformat, translation
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..cron import Timing
from . import display


def moment(timing: Timing, at: int) -> str:
    """Returns a time as the clocks of the schedule's zone show it."""
    local = timing.local(at)
    assert local is not None
    # Django's own "T" gives no zone in the hour that is repeated, which is when it matters.
    return f"{dateformat.format(local, 'D Y-m-d H:i:s')} {local.tzname()}"


def runs(timing: Timing, ticks: Iterable[int], now: int) -> list[str]:
    return [format_html("{}, {}", moment(timing, t), display.relative_time(t, now)) for t in ticks]


def rule(timing: Timing) -> str:
    """Returns the cron expression, or words for the interval or the single time."""
    if timing.at is not None:
        return _("Once, on %(time)s") % {"time": moment(timing, timing.at)}
    if timing.every is None:
        return timing.rule
    n = int(timing.every.total_seconds())
    if n % 86400 == 0:
        words = ngettext("Every %(count)s day", "Every %(count)s days", n := n // 86400)
    elif n % 3600 == 0:
        words = ngettext("Every %(count)s hour", "Every %(count)s hours", n := n // 3600)
    elif n % 60 == 0:
        words = ngettext("Every %(count)s minute", "Every %(count)s minutes", n := n // 60)
    else:
        words = ngettext("Every %(count)s second", "Every %(count)s seconds", n)
    return display.with_count(words, n)


def period(timing: Timing) -> list[str]:
    bounds = [(_("from %(time)s"), timing.start), (_("until %(time)s"), timing.end)]
    return [words % {"time": moment(timing, at)} for words, at in bounds if at is not None]


def in_full(timing: Timing) -> str:
    return ", ".join([rule(timing), timing.timezone, *period(timing)])


def for_log(timing: Timing) -> str:
    """The admin's log is stored, so it is not translated."""
    with translation.override(None):
        return f"“{in_full(timing)}”"
