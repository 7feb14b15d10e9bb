"""Sums up how the workflows of one function have ended: how many, how fast, and where they failed.

No index leads with a workflow's name, because it would slow down every start and every ending. So
these queries read the workflows that ended in a period, whatever their names, and a ``Window``
limits how many those are.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from typing import Any, NamedTuple
from uuid import UUID

from django.contrib.postgres.fields import ArrayField
from django.db.models import (
    BigIntegerField,
    Count,
    F,
    Func,
    IntegerField,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    Value,
)

from ..models import OperationOutput, StepAttempt, WorkflowStatus
from ..status import BUILT_IN, Status

#: A window holds at most this many ended workflows, of all functions together.
WINDOW_SIZE = 150_000
#: Durations come from about this many of the function's workflows.
DURATION_SAMPLE = 5000
#: The figures for steps come from at most this many workflows, with this many checkpoints in all.
STEP_SAMPLE, CHECKPOINT_BUDGET = 500, 10_000


class Window(NamedTuple):
    """A window is the part of a period that is read. It lasts until now."""

    since: int
    is_whole_period: bool


def window(since: int) -> Window:
    ended = WorkflowStatus.objects.filter(completed_at__gte=since).order_by("-completed_at")
    beyond = ended.values_list("completed_at", flat=True)[WINDOW_SIZE : WINDOW_SIZE + 1].first()
    return Window(since, True) if beyond is None else Window(beyond + 1, False)


def sample(rows: QuerySet[Any], total: int, size: int) -> QuerySet[Any]:
    """Picks about ``size`` of ``total`` workflows by their random ``run_key``."""
    return rows if total <= size else rows.filter(run_key__lt=UUID(int=2**128 * size // total))


def bar_number(edges: list[int]) -> Func:
    """Returns an expression for the bar in which a workflow ended. The first bar is number 1."""
    bounds = Value(edges, ArrayField(BigIntegerField()))
    return Func("completed_at", bounds, function="width_bucket", output_field=IntegerField())


class Percentiles(NamedTuple):
    """The median and the 95th percentile of some durations, in milliseconds."""

    median: int
    p95: int


def percentiles(durations: list[int]) -> Percentiles | None:
    """Returns the shortest durations that at least 50% and 95% of the given ones do not exceed."""
    if not (ordered := sorted(durations)):
        return None
    return Percentiles(*(ordered[-(-len(ordered) * rank // 100) - 1] for rank in (50, 95)))


class Failure(NamedTuple):
    """A failure is a kind of ending: an exception type, and the step that raised it, if one did."""

    step: str | None
    error_type: str | None


class StepStats(NamedTuple):
    """This sums up the calls of one step."""

    name: str
    #: Each try counts, so a call that succeeded at its third attempt adds three, and two failures.
    attempts: int
    failures: int
    #: How long each call's last attempt took. It is None if no call has got that far.
    took: Percentiles | None


class FunctionStats:
    """This reads the figures of one function. ``edges`` are the times at which bars begin."""

    def __init__(self, rows: QuerySet[Any], since: int, edges: list[int]) -> None:
        ended = rows.filter(completed_at__gte=since).order_by()
        #: How many workflows have ended, by the index of the bar and by status.
        self.counts: Counter[tuple[int, str]] = Counter()
        self.failures: Counter[Failure] = Counter()
        groups = ended.values_list(bar_number(edges), "status", "failed_step", "error_type")
        for bar, status, step, error_type, count in groups.annotate(n=Count("*")):
            self.counts[bar - 1, status] += count
            if status == Status.ERROR:
                self.failures[Failure(step, error_type)] += count
        self.total = self.counts.total()
        #: True if the durations come from only some of the workflows.
        self.is_sampled = self.total > DURATION_SAMPLE
        # In the order of run_key, any first few are a random sample too.
        chosen = sample(ended, self.total, DURATION_SAMPLE).order_by("run_key")
        columns = ("pk", "status", "created_at", "completed_at")
        found = list(chosen.values_list(*columns)) if self.total else []
        by_bar = defaultdict(list)
        for _id, status, created, completed in found:
            if status == Status.SUCCESS:
                by_bar[bisect_right(edges, completed) - 1].append(max(completed - created, 0))
        self.took_by_bar = {bar: percentiles(durations) for bar, durations in by_bar.items()}
        self.took = percentiles([ms for durations in by_bar.values() for ms in durations])
        ids = _within_budget([id for id, *_ in found[:STEP_SAMPLE]])
        #: How many workflows the figures for steps come from.
        self.step_sample = len(ids)
        self.steps = _steps(ids)


def _within_budget(ids: list[str]) -> list[str]:
    """Returns the first of these workflows whose histories fit the budget, and at least one."""
    last = OperationOutput.objects.filter(workflow_uuid=OuterRef("pk")).order_by("-function_id")
    rows = WorkflowStatus.objects.filter(pk__in=ids)
    lengths = dict(rows.values_list("pk", Subquery(last.values("function_id")[:1])))
    left = CHECKPOINT_BUDGET
    for index, id in enumerate(ids):
        left -= lengths.get(id) or 0
        if left < 0:
            return ids[: max(index, 1)]
    return ids


def _steps(ids: list[str]) -> list[StepStats]:
    """Sums up the project's own steps in these workflows, without waits and children."""
    wanted = Q(workflow_uuid__in=ids, function_id__lte=CHECKPOINT_BUDGET)
    wanted &= ~Q(function_name__startswith=BUILT_IN)
    checkpoints = OperationOutput.objects.filter(wanted, child_workflow_id=None).order_by()
    retried = StepAttempt.objects.filter(wanted, attempt__gt=0).order_by()
    failures = Counter(dict(retried.values_list("function_name").annotate(n=Count("*"))))
    attempts, durations = failures.copy(), defaultdict(list)
    took = F("completed_at_epoch_ms") - F("started_at_epoch_ms")
    found = checkpoints.annotate(failed=Q(error__isnull=False))
    for name, ms, failed in found.values_list("function_name", took, "failed"):
        attempts[name] += 1
        failures[name] += failed
        if ms is not None:
            durations[name].append(ms)
    return [
        StepStats(name, count, failures[name], percentiles(durations[name]))
        for name, count in attempts.items()
    ]


def counts_by_name(rows: QuerySet[Any]) -> defaultdict[str, Counter[str]]:
    """Counts workflows by name and then by status."""
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    groups = rows.exclude(name=None).order_by().values_list("name", "status")
    for name, status, count in groups.annotate(n=Count("*")):
        found[name][status] = count
    return found
