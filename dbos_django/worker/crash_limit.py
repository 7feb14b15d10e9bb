"""Decides what happens to a workflow whose process has died under it."""

from collections.abc import Sequence

from .. import causes
from ..engine.run import WorkflowRun
from ..engine.run_results import Released, RunResult, Stopped
from .board import ExecutorState

#: After this many crashes, a workflow runs in a process by itself.
_SOLO_AFTER = 2


def check_recovery_limit(run: WorkflowRun, *, is_alone: bool) -> RunResult | None:
    """Returns the result to save instead of running it, if any.

    A crash counts against every workflow in the process, whichever one caused it. So none is
    stopped on its count alone. Its last allowed recovery is a trial, in a process by itself, and
    only a crash on trial stops it.
    """
    claim, allowed = run.claim, run.definition.max_recoveries
    if claim.on_trial or allowed == 0:
        return Stopped("crashes")
    if claim.crashes >= min(_SOLO_AFTER, allowed) and not is_alone:
        return Released()
    run.on_trial = claim.crashes >= allowed
    return None


def check_other_solos(
    run: WorkflowRun, mine: ExecutorState, slots: Sequence[ExecutorState]
) -> RunResult | None:
    """Keeps a trial apart from the worker's other solo executors too.

    A container that runs out of memory is killed whole, so one of those could still be the cause.
    Each says what it runs before it looks at the others, so two cannot miss each other.
    """
    mine.is_on_trial = run.on_trial
    others = [other for other in slots if other is not mine and other.is_solo and other.running]
    if not any(run.on_trial or other.is_on_trial for other in others):
        return None
    mine.is_on_trial = run.on_trial = False
    return Released(causes.NeedsIsolation(), seconds=0.3)
