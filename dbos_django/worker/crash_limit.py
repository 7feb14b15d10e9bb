"""Deciding about a workflow whose workers have died under it."""

from collections.abc import Iterable

from .. import causes
from ..engine.run import WorkflowRun
from ..engine.run_results import Released, RunResult, Stopped


def check_recovery_limit(run: WorkflowRun, others: Iterable[WorkflowRun]) -> RunResult | None:
    """The write to make instead of running it, if any.

    A crash counts against every workflow in the process, whichever one caused it. So none is
    stopped on its count alone. Its last allowed recovery is a trial, which it runs apart from all
    other workflows that have crashed, and only a crash on trial stops it.
    """
    claim, allowed = run.claim, run.definition.max_recoveries
    if claim.on_trial or allowed == 0:
        return Stopped("crashes")
    # A trial lasts until its last write has committed, since a crash before that would stop it.
    suspects = [
        other
        for other in others
        if other.on_trial or (other.claim.crashes and not other.is_saving_result)
    ]
    needs_trial = claim.crashes >= allowed
    if any(other.on_trial for other in suspects) or (needs_trial and suspects):
        return Released(causes.NeedsIsolation(), seconds=0.3)
    run.on_trial = needs_trial
    return None
