"""Decides what happens to a workflow whose process has died under it."""

from ..engine.run import WorkflowRun
from ..engine.run_results import Released, RunResult, Stopped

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
