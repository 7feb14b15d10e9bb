"""``dbos.schedules``: the calls that list, create, change and trigger schedules at run time.

A schedule that ``@schedule`` declares can be paused, triggered and backfilled here, but its
definition can be changed only in the code.
"""

import builtins
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Unpack

from ... import context, serialization
from ...conf import config
from ...db import clock
from ...db.statements import Database
from ...engine import definitions, operations
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...errors import InvalidArgument, UnknownSchedule
from ...formatting import did_you_mean
from ...serialization import references
from ...serialization.classes import stored_in
from ...status import DEFAULT_QUEUE, StepName
from ..handles import Handle
from ..queues.limits import check_destination
from ..start.starter import subjects_among
from . import backfill_ticks, declaring, schedule_rows, ticks
from .declaring import Plan, Policies, schedule_name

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

    @property
    def next_run(self) -> datetime | None:
        return next(iter(self.next_runs), None)

    @property
    def args(self) -> tuple[Any, ...]:
        return ticks.arguments_of(*self.stored_arguments)[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return ticks.arguments_of(*self.stored_arguments)[1]


# The public calls


async def _get(call: DurableCall, name: str) -> ScheduleInfo:
    """Returns one schedule, or raises ``UnknownSchedule``."""
    name = schedule_name(name)
    return await operations.read(call, StepName.SCHEDULES, lambda db: _info(_find(db, name)))


async def _list(call: DurableCall) -> builtins.list[ScheduleInfo]:
    """Returns every schedule, sorted by name."""

    def work(db: Database) -> builtins.list[ScheduleInfo]:
        found = {row.name: row for row in schedule_rows.rows()}
        found |= {name: _unstored(db, name) for name in declaring.declared.keys() - found.keys()}
        return [_info(found[name]) for name in sorted(found)]

    return await operations.read(call, StepName.SCHEDULES, work)


async def _create(
    call: DurableCall,
    name: str,
    workflow: declaring.Scheduled,
    cron: str | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **policies: Unpack[Policies],
) -> ScheduleInfo:
    """Creates a schedule that starts ``workflow(tick, *args, **kwargs)`` at each tick."""
    name = schedule_name(name)
    plan = declaring.make_plan(name, workflow, cron, policies)
    return await _put(call, name, plan, args, kwargs, replace=False)


async def _apply(
    call: DurableCall,
    name: str,
    workflow: declaring.Scheduled,
    cron: str | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **policies: Unpack[Policies],
) -> ScheduleInfo:
    """Creates a schedule, or replaces its whole definition. A paused schedule stays paused."""
    name = schedule_name(name)
    plan = declaring.make_plan(name, workflow, cron, policies)
    return await _put(call, name, plan, args, kwargs, replace=True)


async def _update(
    call: DurableCall,
    name: str,
    *,
    workflow: declaring.Scheduled | None = None,
    cron: str | None = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **policies: Unpack[Policies],
) -> ScheduleInfo:
    """Changes the parts of a schedule that are given, and keeps the rest."""

    def change(db: Database, row: "Schedule") -> None:
        _refuse_declared(row.name, row)
        kept = {"timezone": row.timezone, "catch_up": row.catch_up, "overlap": row.overlap}
        target = declaring.workflow_of(row) if workflow is None else workflow
        plan = declaring.make_plan(
            row.name,
            target,
            row.cron if cron is None and "every" not in policies else cron,
            kept | {**policies},
        )
        old = _info(row)
        given = old.args if args is None else args, old.kwargs if kwargs is None else kwargs
        declaring.apply_plan(row, _with_arguments(db, row.name, plan, *given), clock.now(db))

    return await _change(call, name, change)


async def _pause(call: DurableCall, name: str) -> ScheduleInfo:
    """Stops a schedule from firing until ``resume``, even across restarts and deploys."""

    def change(db: Database, row: "Schedule") -> None:
        row.paused = True

    return await _change(call, name, change)


async def _resume(call: DurableCall, name: str) -> ScheduleInfo:
    """Lets a paused schedule fire again from now on. Use ``backfill`` for the missed ticks."""

    def change(db: Database, row: "Schedule") -> None:
        if row.paused:
            row.paused, row.next_tick_at = False, row.ticks.next(clock.now(db))
            row.problem = row.retry_at = None

    return await _change(call, name, change)


async def _trigger(call: DurableCall, name: str) -> Handle[Any]:
    """Starts the schedule's workflow now, even if the schedule is paused.

    With ``overlap="skip"``, if one of its workflows is still live, that one is returned instead.
    """
    name = schedule_name(name)
    id = f"sched-{name}-trigger-{os.urandom(8).hex()}"

    def work(db: Database) -> tuple[str, bool]:
        row = _find(db, name)
        (handle,) = ticks.start(row, [(id, clock.now(db))], alone=row.overlap == "skip")
        return handle.id, handle.id == id

    return Handle(*await operations.write(call, StepName.SCHEDULES, work, repeatable=True))


async def _backfill(
    call: DurableCall, name: str, start: datetime, end: datetime
) -> builtins.list[Handle[Any]]:
    """Fires every tick from ``start`` up to, but not including, ``end``.

    A tick that has already fired is not repeated.
    """
    name = schedule_name(name)
    backfill_ticks.check_period(start, end)

    def work(db: Database) -> builtins.list[tuple[str, bool]]:
        row = _find(db, name)
        past = backfill_ticks.in_period(row, start, end, clock.now(db))
        due = [(ticks.tick_id(name, tick), tick) for tick in past]
        return [(handle.id, handle.created) for handle in ticks.start(row, due, alone=False)]

    started = await operations.write(call, StepName.SCHEDULES, work, repeatable=True)
    return [Handle(*each) for each in started]


async def _delete(call: DurableCall, name: str) -> bool:
    """Deletes a schedule, but not its workflows. Returns False if it did not exist."""
    name = schedule_name(name)

    def work(db: Database) -> bool:
        row = schedule_rows.rows().select_for_update().filter(pk=name).first()
        _refuse_declared(name, row)
        return row is not None and schedule_rows.rows().filter(pk=name).delete()[0] > 0

    return await operations.write(call, StepName.SCHEDULES, work)


# What they share


def _info(row: "Schedule") -> ScheduleInfo:
    return ScheduleInfo(
        name=row.name,
        workflow=row.workflow_name,
        cron=row.cron,
        timezone=row.timezone,
        catch_up=row.catch_up,
        overlap=row.overlap,
        queue=row.options.get("queue"),
        paused=row.paused,
        declared=row.declared,
        removed=row.removed_at is not None,
        problem=row.problem,
        last_run=None if row.last_tick_at is None else row.ticks.local(row.last_tick_at),
        next_runs=tuple(row.next_runs()),
        stored_arguments=(row.inputs, row.serialization),
    )


def _find(db: Database, name: str) -> "Schedule":
    return schedule_rows.rows().filter(pk=name).first() or _unstored(db, name)


def _unstored(db: Database, name: str) -> "Schedule":
    """Builds the row of a declared schedule that is not stored yet, or raises ``UnknownSchedule``.

    A declared schedule is stored only when a worker starts, or when somebody changes it.
    """
    if name in declaring.declared:
        return declaring.new_row(name, declaring.declaration(name), clock.now(db))
    names = [*declaring.declared, *schedule_rows.rows().values_list("name", flat=True)[:1000]]
    advice = did_you_mean(name, names, "dbos.schedules.list() shows them all.")
    raise UnknownSchedule(f"There is no schedule {name!r}. {advice}")


def _lock(name: str) -> "Schedule":
    if (row := schedule_rows.rows().select_for_update().filter(pk=name).first()) is None:
        raise InvalidArgument(
            f"The schedule {name!r} belongs to another DBOS['APP_NAME']. Choose another name."
        )
    return row


async def _change(
    call: DurableCall, name: str, change: "Callable[[Database, Schedule], None]"
) -> ScheduleInfo:
    """Locks a schedule's row, inserting it if necessary, then applies a change and saves it."""
    name = schedule_name(name)

    def work(db: Database) -> ScheduleInfo:
        if (row := schedule_rows.rows().select_for_update().filter(pk=name).first()) is None:
            declaring.insert_if_missing(_unstored(db, name))
            row = _lock(name)
        change(db, row)
        row.save(using=config().database)
        return _info(row)

    return await operations.write(call, StepName.SCHEDULES, work, repeatable=True)


def is_declared(name: str, row: "Schedule | None" = None) -> bool:
    """Returns whether this process's code, or a running worker's, declares the schedule."""
    return name in declaring.declared or bool(row and row.declared and row.removed_at is None)


def _refuse_declared(name: str, row: "Schedule | None" = None) -> None:
    if is_declared(name, row):
        raise InvalidArgument(
            f"The schedule {name!r} is declared in the code, so change or remove it there. "
            "dbos.schedules.pause() stops it meanwhile."
        )


def _with_arguments(db: Database, name: str, plan: Plan, args: object, kwargs: object) -> Plan:
    """Adds the workflow's arguments to a plan, and checks that its ticks could start."""
    if not isinstance(args, tuple | builtins.list) or not isinstance(kwargs, Mapping):
        raise InvalidArgument("args must be a tuple, as in args=(1,), and kwargs a dict.")
    declaring.check_signature(name, plan, args, dict(kwargs))
    definition, options = definitions.workflows.get(plan["workflow_name"]), plan["options"]
    queue = options.get("queue") or (definition and definition.queue) or DEFAULT_QUEUE
    check_destination(db, queue, options.get("partition"))
    instances: builtins.list[Any] = [references.read(*bound) for bound in options.get("bound", ())]
    given = (*instances, *args)
    inputs, format = serialization.dump_arguments(tuple(args), dict(kwargs), instances)
    # These are kept apart from ``subject``, which an update of the arguments does not change.
    if instances and "subject" not in options:
        options = options | {"argument_subjects": sorted(subjects_among(instances, given, kwargs))}
    return plan | {
        "options": options,
        "inputs": inputs,
        "serialization": format,
        # If this project lacks the workflow's code, let any project that has it fire the schedule.
        "application_name": config().app_name if definition else None,
        "declaration": None,
        "declared_by": [],
    }


async def _put(
    call: DurableCall, name: str, plan: Plan, args: object, kwargs: object, *, replace: bool
) -> ScheduleInfo:
    """Stores a new schedule or, with ``replace``, overwrites an existing one."""

    def work(db: Database) -> ScheduleInfo:
        _refuse_declared(name)
        full, now = _with_arguments(db, name, plan, args, kwargs or {}), clock.now(db)
        full["context"] = context.capture()
        # Insert with an empty cron expression, which no real schedule has. Once the row is locked,
        # that shows whether this call created it.
        declaring.insert_if_missing(schedule_rows.model()(name=name, **full | {"cron": ""}))
        row = _lock(name)
        if row.cron and not replace:
            raise InvalidArgument(
                f"The schedule {name!r} exists. Change it with dbos.schedules.update(), or use "
                "apply(), which creates or replaces."
            )
        _refuse_declared(name, row)
        declaring.apply_plan(row, full, now)
        row.save(using=config().database)
        return _info(row)

    return await operations.write(call, StepName.SCHEDULES, work, repeatable=replace)


create, acreate = sync_form(_create), async_form(_create)
apply, aapply = sync_form(_apply), async_form(_apply)
update, aupdate = sync_form(_update), async_form(_update)
get, aget = sync_form(_get), async_form(_get)
list, alist = sync_form(_list), async_form(_list)
pause, apause = sync_form(_pause), async_form(_pause)
resume, aresume = sync_form(_resume), async_form(_resume)
trigger, atrigger = sync_form(_trigger), async_form(_trigger)
backfill, abackfill = sync_form(_backfill), async_form(_backfill)
delete, adelete = sync_form(_delete), async_form(_delete)
