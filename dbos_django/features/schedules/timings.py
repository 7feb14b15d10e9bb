"""Checks the options that say when a schedule fires, and applies them to its row.

An operator can *override* parts of a declared schedule's timing. The row's ``cron`` and
``timezone`` always hold the timing that is in force, and its ``override`` has these keys:

- ``parts``: the fields of ``Timing`` that are overridden. The others still follow the code.
- ``declared``: the columns as the code declares them.
- ``in_force``: the columns that result. With these, the trigger ``dbos_keep_override`` undoes the
  write of a 0.1.0 worker that starts up and stores its declaration again.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from django.conf import settings
from django.utils import timezone

from ... import arguments
from ...cron import (
    Cron,
    Timing,
    interval_expression,
    single_time_expression,
    whole_second,
    zone_name,
)
from ...cron_syntax import check_steps
from ...errors import InvalidArgument

if TYPE_CHECKING:
    from ...models import Schedule

#: The options that, with the cron expression, make up a timing.
OPTIONS = frozenset({"every", "at", "timezone", "start", "end"})
#: Values for some of the fields of ``Timing``.
Parts: TypeAlias = dict[str, Any]

_ONE_RULE = "Give it either a cron expression or every= or at=."


def parts_of(cron: str | None, options: Mapping[str, Any]) -> Parts:
    """Checks the timing options that a call has, and returns them as parts of a timing."""
    rules = [] if cron is None else [_checked_expression(cron)]
    if options.get("every") is not None:
        rules.append(interval_expression(options["every"]))
    if options.get("at") is not None:
        rules.append(single_time_expression(options["at"]))
    if len(rules) > 1:
        raise InvalidArgument(_ONE_RULE)
    parts: Parts = {"rule": rules[0]} if rules else {}
    if "timezone" in options:
        zone = options["timezone"]
        parts["timezone"] = zone_name(settings.TIME_ZONE if zone is None else zone)
    for bound in options.keys() & {"start", "end"}:
        parts[bound] = None if options[bound] is None else whole_second(options[bound], bound)
    return parts


def _checked_expression(cron: str) -> str:
    ticks, now = Cron(cron, "UTC"), arguments.epoch_ms(timezone.now(), "now")
    if Timing(cron, "UTC").at is None and ticks.next(now) is None:
        raise InvalidArgument(f"The cron expression {cron!r} names no day that exists.")
    check_steps(cron)
    return cron


def combine(parts: Parts, base: Timing | None = None) -> Timing:
    """Returns a checked timing, with what is not among ``parts`` from ``base`` or the defaults."""
    if base is None and "rule" not in parts:
        raise InvalidArgument(_ONE_RULE)
    timing = replace(base or Timing("", zone_name(settings.TIME_ZONE)), **parts)
    start, end = timing.local(timing.start), timing.local(timing.end)
    if timing.end is not None and timing.end <= (timing.start or 0):
        raise InvalidArgument(f"Its end, {end}, must be after its start, {start}.")
    if timing.at is not None and timing.ticks.next(-1) is None:
        raise InvalidArgument(f"Its time, {timing.local(timing.at)}, is outside its start and end.")
    return timing


def check_not_past(name: str, timing: Timing, before: Timing | None, now: int) -> None:
    """Refuses a single time that has passed, unless the schedule has had it all along."""
    if timing.at is not None and timing.at <= now and not (before and before.at == timing.at):
        raise InvalidArgument(
            f"The schedule {name!r} would never fire, because {timing.local(timing.at)} has "
            "passed. Choose a later time, or start the workflow now."
        )


def set_timing(row: "Schedule", timing: Timing, now: int) -> None:
    """Puts a timing in force, without saving the row. If it is a new one, it counts from now."""
    if timing.columns != {"cron": row.cron, "timezone": row.timezone}:
        row.cron, row.timezone = timing.columns["cron"], timing.timezone
        row.next_tick_at = timing.ticks.next(max(now, row.last_tick_at or 0))
        row.problem = row.retry_at = None


def declared_timing(row: "Schedule") -> Timing:
    """Returns the timing that a declared schedule has without its override."""
    return Timing.from_columns(**row.override["declared"]) if row.override else row.timing


def overridden_parts(row: "Schedule") -> Parts:
    return dict(row.override["parts"]) if row.override else {}


def set_declared(row: "Schedule", declared: Timing, parts: Parts, now: int) -> None:
    """Puts a declared timing in force with ``parts`` overridden, without saving the row."""
    timing = replace(declared, **parts)
    override = {"parts": parts, "declared": declared.columns, "in_force": timing.columns}
    row.override = override if parts else None
    set_timing(row, timing, now)


def change(row: "Schedule", parts: Parts, now: int, *, as_override: bool) -> None:
    """Changes some parts of a schedule's timing, without saving the row."""
    timing = combine(parts, row.timing)
    check_not_past(row.name, timing, row.timing, now)
    if not as_override:
        set_timing(row, timing, now)
        return
    # A part that is set to what the code says follows the code again.
    declared, wanted = declared_timing(row), overridden_parts(row) | parts
    differing = {part: value for part, value in wanted.items() if value != asdict(declared)[part]}
    set_declared(row, declared, differing, now)
