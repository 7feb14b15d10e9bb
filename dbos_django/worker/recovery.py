"""Deciding about a workflow whose workers have died under it."""

from collections.abc import Iterable

from ..execution import stops
from ..execution.run import Run
from ..execution.stops import Stop


def judge(run: Run, others: Iterable[Run]) -> Stop | None:
    """The write to make instead of running it, if any.

    A crash counts against every workflow in the process, whichever one caused it. So none is
    stopped on its count alone. Its last allowed recovery is a trial, which it runs apart from all
    other workflows that have crashed, and only a crash on trial stops it.
    """
    claim, allowed = run.claim, run.definition.max_recoveries
    if claim.on_trial or allowed == 0:
        return stops.crashed_too_often()
    # A trial lasts until its last write has committed, since a crash before that would stop it.
    suspects = [
        other
        for other in others
        if other.on_trial or (other.claim.crashes and not other.concluding)
    ]
    needs_trial = claim.crashes >= allowed
    if any(other.on_trial for other in suspects) or (needs_trial and suspects):
        return stops.passed_on(
            "has crashed, and must run apart from others that have", run.now(), 0.3
        )
    run.on_trial = needs_trial
    return None
