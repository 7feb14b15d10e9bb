"""Defines ``ScheduleInfo``, which the calls in ``dbos.schedules`` return."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from ...cron import Timing
from ...serialization.classes import stored_in
from . import ticks

if TYPE_CHECKING:
    from ...models import Schedule


@stored_in("dbos_django.calls.schedules")
@dataclass(frozen=True, kw_only=True)
class ScheduleInfo:
    """A schedule info describes one schedule, as it was when the call was made."""

    name: str
    workflow: str
    cron: str
    timezone: str
    catch_up: str
    overlap: str
    #: None means the workflow's own queue.
    queue: str | None
    paused: bool
    #: Whether it comes from ``@schedule``.
    declared: bool
    #: Whether it was declared once, but no running worker's code declares it any more.
    removed: bool
    #: The error, if the workflow of a due tick cannot be started.
    problem: str | None
    last_run: datetime | None
    #: The next five ticks. This is empty while the schedule is paused or removed.
    next_runs: tuple[datetime, ...]
    #: The arguments are decoded on demand, so that listing works without their classes.
    stored_arguments: tuple[str | None, str | None] = field(repr=False, compare=False)
    start: datetime | None = None
    end: datetime | None = None
    #: Whether it is declared, and its timing has been changed at run time.
    overridden: bool = False

    @property
    def every(self) -> timedelta | None:
        return Timing(self.cron, self.timezone).every

    @property
    def at(self) -> datetime | None:
        timing = Timing(self.cron, self.timezone)
        return timing.local(timing.at)

    @property
    def next_run(self) -> datetime | None:
        return next(iter(self.next_runs), None)

    @property
    def args(self) -> tuple[Any, ...]:
        return ticks.arguments_of(*self.stored_arguments)[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return ticks.arguments_of(*self.stored_arguments)[1]


def describe(row: "Schedule") -> ScheduleInfo:
    timing = row.timing
    return ScheduleInfo(
        name=row.name,
        workflow=row.workflow_name,
        cron=timing.rule,
        timezone=row.timezone,
        catch_up=row.catch_up,
        overlap=row.overlap,
        queue=row.options.get("queue"),
        paused=row.paused,
        declared=row.declared,
        removed=row.removed_at is not None,
        problem=row.problem,
        last_run=timing.local(row.last_tick_at),
        next_runs=tuple(row.next_runs()),
        stored_arguments=(row.inputs, row.serialization),
        start=timing.local(timing.start),
        end=timing.local(timing.end),
        overridden=row.override is not None,
    )
