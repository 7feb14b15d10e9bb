"""``dbos.schedules``: the calls that list, create, change and trigger schedules at run time.

A schedule that ``@schedule`` declares can be paused, triggered and backfilled here, and its
timing can be overridden. The rest of its definition can be changed only in the code.
"""

import builtins
import os
from collections.abc import Callable, Mapping, Sequence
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
from ...status import DEFAULT_QUEUE, StepName
from ..handles import Handle
from ..queues.limits import check_destination
from ..start.starter import subjects_among
from . import backfill_ticks, declaring, schedule_rows, ticks, timings
from .declaring import Plan, Policies, schedule_name
from .info import ScheduleInfo as ScheduleInfo
from .info import describe

if TYPE_CHECKING:
    from ...models import Schedule


# The public calls


async def _get(call: DurableCall, name: str) -> ScheduleInfo:
    """Returns one schedule, or raises ``UnknownSchedule``."""
    name = schedule_name(name)
    return await operations.read(call, StepName.SCHEDULES, lambda db: describe(_find(db, name)))


async def _list(call: DurableCall) -> builtins.list[ScheduleInfo]:
    """Returns every schedule, sorted by name."""

    def work(db: Database) -> builtins.list[ScheduleInfo]:
        found = {row.name: row for row in schedule_rows.rows()}
        found |= {name: _unstored(db, name) for name in declaring.declared.keys() - found.keys()}
        return [describe(found[name]) for name in sorted(found)]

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
    """Changes the parts of a schedule that are given, and keeps the rest.

    Of a declared schedule only the timing can be changed. That overrides the code until ``reset``.
    """
    keeps_call = workflow is None and args is None and kwargs is None
    is_timing = keeps_call and policies.keys() <= timings.OPTIONS

    def change(db: Database, row: "Schedule") -> None:
        declared, now = is_declared(row.name, row), clock.now(db)
        # A schedule that was removed from the code gets a whole new definition, as a run-time one.
        if is_timing and (declared or not row.declared):
            parts = timings.parts_of(cron, policies)
            timings.change(row, parts, now, as_override=row.declared)
            return
        _refuse_declared(row.name, row)
        options = {"catch_up": row.catch_up, "overlap": row.overlap, **policies}
        target = declaring.workflow_of(row) if workflow is None else workflow
        plan = declaring.make_plan(row.name, target, cron, options, row.timing)
        timings.check_not_past(row.name, declaring.timing_of(plan), row.timing, now)
        old = describe(row)
        given = old.args if args is None else args, old.kwargs if kwargs is None else kwargs
        declaring.apply_plan(row, _with_arguments(db, row.name, plan, *given), now)

    return await _change(call, name, change)


async def _reset(call: DurableCall, name: str) -> ScheduleInfo:
    """Drops the override of a declared schedule. The code's timing applies again, from now on."""

    def change(db: Database, row: "Schedule") -> None:
        if not row.declared:
            raise InvalidArgument(
                f"The schedule {row.name!r} is not declared in the code, so it has no timing to "
                "go back to. Change it with dbos.schedules.update()."
            )
        timings.set_declared(row, timings.declared_timing(row), {}, clock.now(db))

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
    id = ticks.id_prefix(name, triggered=True) + os.urandom(8).hex()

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
        row = _lock_if_stored(name)
        _refuse_declared(name, row)
        return row is not None and schedule_rows.rows().filter(pk=name).delete()[0] > 0

    return await operations.write(call, StepName.SCHEDULES, work)


# What they share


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


def _lock_if_stored(name: str) -> "Schedule | None":
    return schedule_rows.rows().select_for_update().filter(pk=name).first()


def _lock(name: str) -> "Schedule":
    if (row := _lock_if_stored(name)) is None:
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
        if (row := _lock_if_stored(name)) is None:
            declaring.insert_if_missing(_unstored(db, name))
            row = _lock(name)
        change(db, row)
        row.save(using=config().database)
        return describe(row)

    return await operations.write(call, StepName.SCHEDULES, work, repeatable=True)


def is_declared(name: str, row: "Schedule | None" = None) -> bool:
    """Returns whether this process's code, or a running worker's, declares the schedule."""
    return name in declaring.declared or bool(row and row.declared and row.removed_at is None)


def _refuse_declared(name: str, row: "Schedule | None" = None) -> None:
    if is_declared(name, row):
        raise InvalidArgument(
            f"The schedule {name!r} is declared in the code, so change or remove it there. "
            "Meanwhile, dbos.schedules.pause() stops it, and update() can override its timing."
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
        timings.check_not_past(name, declaring.timing_of(plan), row.timing, now)
        declaring.apply_plan(row, full, now)
        # ``apply`` may be in a script that goes on running after the schedule has ended.
        if row.next_tick_at is None and not replace:
            raise InvalidArgument(f"The schedule {name!r} has no tick between now and its end.")
        row.save(using=config().database)
        return describe(row)

    return await operations.write(call, StepName.SCHEDULES, work, repeatable=replace)


create, acreate = sync_form(_create), async_form(_create)
apply, aapply = sync_form(_apply), async_form(_apply)
update, aupdate = sync_form(_update), async_form(_update)
reset, areset = sync_form(_reset), async_form(_reset)
get, aget = sync_form(_get), async_form(_get)
list, alist = sync_form(_list), async_form(_list)
pause, apause = sync_form(_pause), async_form(_pause)
resume, aresume = sync_form(_resume), async_form(_resume)
trigger, atrigger = sync_form(_trigger), async_form(_trigger)
backfill, abackfill = sync_form(_backfill), async_form(_backfill)
delete, adelete = sync_form(_delete), async_form(_delete)
