"""Finds each failed workflow's *trace*: the checkpoints that its failure came from.

A worker normally saves the trace along with the failure. Workers of the first release do not, so
for their workflows it is inferred from the history. Where the history is ambiguous, the trace names
fewer checkpoints. The retry may then fail or block once more, but it repeats no successful step.
"""

from ...db.statements import Database
from ...engine import definitions
from ...engine.failure_log import FailureTrace
from ...serialization import describe_error
from ...status import UNDO_WORKFLOW, Status, StepName
from .. import results
from ..results import WorkflowResult
from . import tree_queries
from .tree_queries import Checkpoint, Member

#: Calls that began within this time of each other are assumed to be from one ``asyncio.gather``.
_TOGETHER_MS = 50


def _trace(steps: list[int] | None = None) -> FailureTrace:
    return {"steps": steps or [], "reactions": [], "awaited": []}


def traces(db: Database, members: list[Member]) -> dict[str, FailureTrace]:
    """Returns each workflow's trace, which is empty if there is nothing to remove."""
    failed = tree_queries.failed_positions(
        db, [m.id for m in members if m.status == Status.ERROR or m.name == UNDO_WORKFLOW]
    )
    found, untraced = {}, []
    for member in members:
        id, stored = member.id, member.trace
        if member.name == UNDO_WORKFLOW:
            # An undo workflow continues after a compensation fails, so every failure is retried.
            found[id] = _trace(sorted(failed[id]))
        elif member.status != Status.ERROR:
            found[id] = stored if stored and member.blocked else _trace()
        elif stored and _is_current(stored, member, failed[id]):
            found[id] = stored
        elif failed[id]:
            untraced.append(member)
        else:
            found[id] = _trace()
    if ids := [member.id for member in untraced]:
        histories = tree_queries.checkpoints(db, ids)
        for member, result in zip(untraced, results.read_results(db, ids), strict=True):
            found[member.id] = _infer(member, result, histories[member.id])
    return found


def _is_current(trace: FailureTrace, member: Member, failed: set[int]) -> bool:
    """Whether the saved trace describes the latest failure.

    An older worker may have run the workflow again and left the previous trace in place.
    """
    return failed.issuperset(trace["steps"]) if trace["steps"] else member.failed_step is None


def _infer(member: Member, result: WorkflowResult, history: list[Checkpoint]) -> FailureTrace:
    """Infers a trace: the failure that ended the workflow, and any that ran concurrently."""
    failures = [step for step in history if step.error is not None]
    if (cause := _cause(member, result, failures)) is None:
        return _trace()
    definition = definitions.workflows.get(member.name)
    concurrent = definition is None or definition.is_async

    def ran_concurrently(step: Checkpoint) -> bool:
        if step.position <= cause.position:
            return step is cause or (concurrent and step.completed > cause.started)
        return concurrent and step.started <= max(cause.completed, cause.started + _TOGETHER_MS)

    together = [step for step in history if ran_concurrently(step)]
    failed = [step for step in together if step.error is not None]
    last = together[-1].position
    return {
        "steps": [step.position for step in failed],
        "reactions": [step.position for step in history if step.position > last],
        "awaited": _awaited(failed, [step for step in history if step.position <= last]),
    }


def _cause(member: Member, result: WorkflowResult, failures: list[Checkpoint]) -> Checkpoint | None:
    """Returns the checkpoint whose exception ended the workflow, directly or through another."""
    if member.failed_step is not None:
        return next((step for step in reversed(failures) if step.name == member.failed_step), None)
    final = describe_error(result.error, result.format)
    # A typo in an `except` block is no reason to repeat the step whose error it was handling.
    definition = definitions.workflows.get(member.name)
    if definition and final.name.rpartition(".")[2] in {k.__name__ for k in definition.pause_on}:
        return None
    for step in reversed(failures):
        error = describe_error(step.error, step.format)
        line = error.name + (f": {error.message}" if error.message else "")
        if f"{line}\n" in final.traceback:
            return step
    return None


def _awaited(failed: list[Checkpoint], history: list[Checkpoint]) -> list[str]:
    """Returns the children that the workflow was waiting for when it failed.

    ``gather`` records only its first failure, so its other children are looked for among those
    whose results were never read. A gap in the positions shows that there was a ``gather``.
    Without a gap, only children with the failed child's name count, because the workflow might
    never have waited for the others.
    """
    waits = (StepName.RESULT, StepName.SELECT)
    raised = [step.child for step in failed if step.child and step.name in waits]
    if not any(step.name == StepName.RESULT for step in failed):
        return raised
    started = {s.child: s.name for s in history if s.child and not s.name.startswith("DBOS.")}
    read = {step.child for step in history if step.name in waits}
    names = {started.get(id) for id in raised}
    gathered = failed[0].position - 1 not in {0, *(step.position for step in history)}
    unread = [id for id, name in started.items() if id not in read and (gathered or name in names)]
    return raised + unread
