"""The ``@schedule`` decorator, and the checks that every schedule passes before it is stored.

A checked definition is called a *plan*. ``@schedule`` keeps its plans in memory, and a worker
stores them when it starts. ``dbos.schedules`` stores its plans at once.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack

import orjson
from django.db.models import Model

from ... import arguments
from ...arguments import Duration
from ...conf import config
from ...cron import Timing
from ...engine import definitions
from ...errors import BadSignature, InvalidArgument
from ...serialization import references
from ..jobs import Startable, as_workflow
from ..queues.limits import Queue
from ..start.starter import Options
from ..workflows import Workflow, named
from . import schedule_rows, timings

if TYPE_CHECKING:
    from ...models import Schedule

W = TypeVar("W", bound=Workflow[..., Any] | Startable[..., Any])
#: What a schedule can start: a workflow, a step, or the name of either.
Scheduled: TypeAlias = Workflow[..., Any] | Startable[..., Any] | str
#: A plan is a schedule's checked definition, as values for fields of the ``Schedule`` model.
Plan: TypeAlias = dict[str, Any]

# A tick's workflow id contains the name, so the name must leave room for the rest.
_MAX_NAME_LENGTH = 200
_MAX_DEPLOY_GAP_MS = 10 * 60 * 1000


class Policies(TypedDict, total=False):
    """The options that ``@schedule`` and the calls in ``dbos.schedules`` share."""

    #: A fixed interval between ticks, in place of a cron expression.
    every: Duration
    #: A single time, in place of a cron expression.
    at: datetime
    #: No tick is before ``start``, and none is at or after ``end``.
    start: datetime | None
    end: datetime | None
    #: Defaults to ``settings.TIME_ZONE``.
    timezone: str | tzinfo | None
    #: Which of the ticks that were missed while no worker was running still fire.
    catch_up: Literal["latest", "all", "none"]
    #: Whether a tick fires while the workflow of an earlier one is live.
    overlap: Literal["allow", "skip"]
    queue: Queue | str | None


#: The schedules that this process's code declares, by name.
declared: dict[str, Plan] = {}


def schedule(
    cron: str | None = None, *, name: str | None = None, **policies: Unpack[Policies]
) -> Callable[[W], W]:
    """Declares a schedule for a workflow or a step. Put it above ``@workflow`` or ``@step``.

    At each tick, the workflow is started with the tick's time as an aware datetime.
    """
    if callable(cron):
        raise InvalidArgument('@dbos.schedule needs a cron expression: @dbos.schedule("@daily").')

    def declare(decorated: W) -> W:
        if (workflow := as_workflow(decorated)) is None or workflow.definition is None:
            what = getattr(decorated, "__qualname__", decorated)
            raise InvalidArgument(
                f"Put @dbos.schedule above @dbos.workflow or @dbos.step on {what}."
            )
        key = schedule_name(workflow.name if name is None else name)
        plan = make_plan(key, workflow, cron, policies)
        check_signature(key, plan, (), {})
        if declared.setdefault(key, plan) != plan:
            raise InvalidArgument(
                f"The schedule {key!r} is declared twice. Give each @dbos.schedule its own name=."
            )
        return decorated

    return declare


def schedule_name(value: object) -> str:
    name = arguments.name(value, "schedule name")
    if len(name) > _MAX_NAME_LENGTH:
        raise InvalidArgument(
            f"The schedule name has {len(name)} characters and the limit is {_MAX_NAME_LENGTH}. "
            "Use a shorter one."
        )
    return name


def make_plan(
    name: str,
    workflow: Scheduled,
    cron: str | None,
    policies: Mapping[str, Any],
    base: Timing | None = None,
) -> Plan:
    """Checks a schedule's workflow, cron expression and options, and returns its plan.

    The parts of the timing that are not given come from ``base``.
    """
    try:
        if unknown := policies.keys() - Policies.__annotations__.keys():
            known = ", ".join(Policies.__annotations__)
            raise InvalidArgument(f"There is no option {min(unknown)!r}. There are {known}.")
        timing = timings.combine(timings.parts_of(cron, policies), base)
        catch_up, overlap = policies.get("catch_up", "latest"), policies.get("overlap", "allow")
        target = _target(workflow)
        if "queue" in policies:
            target = target.using(queue=policies["queue"])
        return {
            "workflow_name": target.name,
            "options": _stored_options(target.options),
            **timing.columns,
            "catch_up": arguments.choice(catch_up, "catch_up", "latest", "all", "none"),
            "overlap": arguments.choice(overlap, "overlap", "allow", "skip"),
        }
    except InvalidArgument as error:
        raise InvalidArgument(f"The schedule {name!r} is refused. {error}") from None


def _target(workflow: object) -> Workflow[..., Any]:
    if (found := as_workflow(workflow)) is not None:
        return found
    if isinstance(workflow, str):
        return named(workflow)
    raise InvalidArgument(f"{workflow!r} is not a workflow or a step. Decorate it as one.")


def _stored_options(options: Options) -> dict[str, Any]:
    """Returns the start options that differ from the defaults, if every tick can use them."""
    moments = options.delay[1], options.timeout and options.timeout[1]
    if options.id or options.dedup_key or options.debounce or any(moments):
        raise InvalidArgument(
            "Its ticks cannot share one id, dedup_key, debounce key or datetime, so leave that "
            "out of using(). For one run at a time, pass overlap='skip'."
        )
    defaults = asdict(Options())
    if not all(isinstance(v, Model) and references.is_saved(v) for v in options.bound):
        raise InvalidArgument("A method can be scheduled only on a saved model instance.")
    options = replace(options, bound=tuple(map(references.write, options.bound)))
    return {key: value for key, value in asdict(options).items() if value != defaults[key]}


def workflow_of(row: "Schedule") -> Workflow[..., Any]:
    """Returns a schedule's workflow, with the start options that the schedule stores."""
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in row.options.items()}
    options.pop("argument_subjects", None)
    options["bound"] = tuple(references.read(*stored) for stored in options.get("bound", ()))
    return named(row.workflow_name).with_options(**options)


def check_signature(name: str, plan: Plan, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raises ``BadSignature`` if the workflow cannot take a tick and these arguments."""
    if definition := definitions.workflows.get(plan["workflow_name"]):
        try:
            definition.check_arguments((*plan["options"].get("bound", ()), None, *args), kwargs)
        except BadSignature as error:
            raise BadSignature(
                f"The schedule {name!r} passes the tick as the first argument. {error}"
            ) from None


def declaration(name: str) -> Plan:
    """Returns the complete plan of a declared schedule.

    Its ``declaration`` field is a digest, by which a worker tells whether the row matches its code.
    """
    plan = declared[name] | {"application_name": config().app_name}
    digest = hashlib.sha256(orjson.dumps(plan, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]
    return plan | {"declaration": digest, "inputs": None, "serialization": None, "context": None}


def new_row(name: str, plan: Plan, now: int) -> "Schedule":
    """Builds an unsaved row for a plan, with its first tick after ``now``."""
    row = schedule_rows.model()(name=name, created_at=now, **plan)
    row.next_tick_at = row.ticks.next(now)
    return row


def insert_if_missing(row: "Schedule") -> None:
    schedule_rows.model().objects.bulk_create([row], ignore_conflicts=True)


def timing_of(plan: Plan) -> Timing:
    return Timing.from_columns(plan["cron"], plan["timezone"])


def apply_plan(row: "Schedule", plan: Plan, now: int) -> None:
    """Copies a plan onto a schedule's row, without saving it.

    If the timing has changed, ticks start again from now. After any other change, ticks that were
    due still fire. An override lasts for as long as the schedule is a declared one.
    """
    timing = timing_of(plan)
    overridden = timings.overridden_parts(row) if plan["declaration"] else {}
    for field in plan.keys() - timing.columns.keys():
        setattr(row, field, plan[field])
    timings.set_declared(row, timing, overridden, now)
    # A schedule that was missing from the code only briefly, as during a deploy, catches up on its
    # ticks. One that was missing for longer starts again from now.
    if row.removed_at is not None and row.removed_at < now - _MAX_DEPLOY_GAP_MS:
        row.next_tick_at = row.ticks.next(now)
    row.problem = row.retry_at = row.removed_at = None
