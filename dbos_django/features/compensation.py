"""Compensations: steps that undo a workflow's earlier steps if it fails or is cancelled.

``compensate()`` only records a checkpoint that names a step and its arguments. The transaction
that fails or cancels the workflow then starts a second workflow, the *undo workflow*, which runs
the recorded steps in reverse order.
"""

from typing import Any, ParamSpec

from asgiref.sync import markcoroutinefunction

from .. import causes
from ..db.ownership import NotWritten, Write
from ..db.statements import STATUS_NO_INDEX, Database, Statement, among
from ..engine import abandoned, definitions
from ..engine.durable_call import DurableCall, Work, drive
from ..engine.endings import write_endings
from ..engine.fingerprints import fingerprint
from ..engine.operations import remember, write
from ..engine.outcomes import Outcome
from ..engine.run import WorkflowRun
from ..engine.run_results import Released
from ..engine.run_transactions import look_up
from ..engine.scope import current
from ..errors import InvalidArgument
from ..failures import is_code_error
from ..status import EXCLUSIVE_QUEUE, UNDO_WORKFLOW, UNLOCK_WORKFLOW, Reason, StepName
from . import exclusive, queued_steps
from .lifecycle.undoing import ENQUEUE_UNDO
from .queues.limits import check_destination
from .start.starter import Options
from .steps import Step
from .workflows import workflow

P = ParamSpec("P")


async def _compensate(
    call: DurableCall, step: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    run = call.body
    definition, options = None, Options()
    if isinstance(step, Step):
        options = step.options
        step, bound = step.unbound()
        definition, args = step.definition, bound + args
    if (
        not definition
        or definitions.find_step(definition.name, definition.origin) is not definition
    ):
        raise InvalidArgument(
            f"compensate() needs a @step or @transaction function that is defined at the top of a "
            f"module or in a model, where another process can find it, not {step!r}."
        )
    definition.check_arguments(args, kwargs)
    entry = {
        "step": definition.name,
        "origin": definition.origin,
        "args": list(args),
        "kwargs": kwargs,
    }
    call.fingerprints = [fingerprint(definition.name, args, kwargs)]
    queued_steps.check_options(definition.name, options)
    if queue := options.queue or definition.queue:
        # A missing queue or partition would otherwise show only when there is something to undo.
        def with_place(db: Database) -> dict[str, Any]:
            partition = check_destination(db, queue, options.partition, run.claim)
            using = {"queue": options.queue, "partition": partition, "priority": options.priority}
            return entry | {"using": using}

        await write(call, StepName.COMPENSATE, with_place)
    else:
        await remember(call, StepName.COMPENSATE, lambda: entry)
    run.compensates = True


def compensate(step: Step[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Registers a step to run if the workflow fails or is cancelled. The latest runs first.

    Call it before the step that it undoes, or a cancel between the two would leave that step in
    effect. The compensation must therefore cope with that step never having run.
    """
    drive(_compensate(DurableCall("compensate", is_async=False), step, args, kwargs))


@markcoroutinefunction
def acompensate(step: Step[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Work[None]:
    call = DurableCall("acompensate", is_async=True)
    return call.result(_compensate(call, step, args, kwargs))


@workflow(name=UNDO_WORKFLOW)
def undo(compensations: list[tuple[str, str]]) -> None:
    """The body of an undo workflow. If one compensation fails, the others still run."""
    run: Any = current.get()
    # With this set, a bug in a compensation blocks the undo workflow until the code is fixed.
    run.compensates = True
    _wait_for_attempts(run)
    errors = []
    for text, format in reversed(compensations):
        call = DurableCall("undo", is_async=False)
        call.reserve_ids(0)  # This call only decodes, so it uses no position in the history.
        entry = call.decode(Outcome(text, None, format))
        definition = definitions.find_step(entry["step"], entry["origin"])
        if definition is None:
            raise run.halt(Released(causes.MissingStep(entry["step"]), seconds=10))
        try:
            step: Step[..., Any] = Step(definition)
            step = step.using(**entry["using"]) if "using" in entry else step
            step(*entry["args"], **entry["kwargs"])
        except Exception as error:
            errors.append(error)
    if errors:
        run.failures.group(errors)
        bugs = [error for error in errors if is_code_error(error, run.definition.pause_on)]
        raise (bugs or errors)[0]


@workflow(name=UNLOCK_WORKFLOW)
def unlock() -> None:
    """The body of an unlock workflow, which only holds a lock. See ``exclusive``."""
    run: Any = current.get()
    _wait_for_attempts(run)


def _wait_for_attempts(run: WorkflowRun) -> None:
    """Ends this run if a step of the parent may still act. The answer is not checkpointed."""

    def must_wait(db: Database) -> bool:
        return abandoned.holds_back(db, run.id) or _has_lent_lock(db, run)

    call = DurableCall("undo", is_async=False)
    call.reserve_ids(0)
    if not run.host.dry and drive(look_up(call, must_wait)):
        raise run.halt(Released(causes.AttemptStillRunning(), seconds=1))


_PARENT = Statement(
    "parent_of",
    "SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text",
)


def _has_lent_lock(db: Database, run: WorkflowRun) -> bool:
    """Returns whether an undo workflow shares its lock with a child of the undone workflow."""
    if (run.claim.queue, run.claim.name) != (EXCLUSIVE_QUEUE, UNDO_WORKFLOW):
        return False
    parents = [parent for (parent,) in db.run(_PARENT, id=run.id) if parent]
    return any(
        holder != run.id
        for parent in parents
        for holder in exclusive.borrowers(db, parent, run.claim.partition)
    )


def write_failures(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Saves the failures of workflows that have compensations, and starts their undo workflows."""
    with db.transaction():
        missed = write_endings(db, rows)
        if ids := [row["id"] for index, row in enumerate(rows) if index not in missed]:
            db.run_deferred(ENQUEUE_UNDO, ids=ids, running=[], lease=0)
            db.effects.new_work = True
    return missed


def write_exclusive_endings(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Ends exclusive workflows, and passes on the locks that must not be freed yet."""
    with db.transaction():
        missed = write_endings(db, rows)
        ended = [row for index, row in enumerate(rows) if index not in missed]
        if ids := [row["id"] for row in ended if row["undoes"]]:
            db.run_deferred(ENQUEUE_UNDO, ids=ids, running=[], lease=0)
        if ids := [row["id"] for row in ended if row["is_unlock"]]:
            db.run_deferred(exclusive.FORGET_DELETED, ids=ids)
        ids = [row["id"] for row in ended]
        db.run_deferred(exclusive.ENQUEUE_UNLOCK, ids=ids, running=[], lease=0)
        db.effects.new_work = True
    return missed


_DELAY_UNDO = Statement(
    "delay_undo",
    f"""
    UPDATE dbos_workflow_status SET delay_until_epoch_ms = dbos_now() + %(hold)s::bigint
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status
        WHERE parent_workflow_id = {among("ids")} AND reason = '{Reason.AWAITING_STEP}'
            AND executor_id = %(worker)s::text
        FOR NO KEY UPDATE SKIP LOCKED
    ) || ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status w
        WHERE workflow_uuid = {among("ids")} AND {STATUS_NO_INDEX} = 'CANCELLED'
            AND delay_until_epoch_ms IS NOT NULL AND executor_id = %(worker)s::text
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    """,
)


def delay_undo(db: Database, worker: str, ids: list[str], hold_ms: int) -> None:
    """Sets how much longer the undo workflows of these cancelled workflows must wait.

    A worker extends the delay while a cancelled step still runs, and sets it to zero afterwards.
    A queued step or an item of a map has the delay on its own row, for its parent's undo workflow.
    """
    db.run(_DELAY_UNDO, worker=worker, ids=ids, hold=hold_ms)


_DELAY_EVERY_UNDO = Statement(
    "delay_every_undo",
    f"""
    UPDATE dbos_workflow_status SET delay_until_epoch_ms = dbos_now() + %(hold)s::bigint
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status
        WHERE (
                status = 'DELAYED' AND reason = '{Reason.AWAITING_STEP}'
                OR status = 'CANCELLED' AND completed_at > dbos_now() - 86400000
            )
            AND executor_id = %(worker)s::text
            AND delay_until_epoch_ms BETWEEN dbos_now() AND dbos_now() + %(hold)s::bigint
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    """,
)


def delay_every_undo(db: Database, worker: str, hold_ms: int) -> None:
    """Extends the delay of every undo workflow that is waiting for one of the worker's steps."""
    db.run(_DELAY_EVERY_UNDO, worker=worker, hold=hold_ms)
