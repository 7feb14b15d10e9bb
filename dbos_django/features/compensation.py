"""Compensations: steps that undo a workflow's earlier steps if it fails or is cancelled.

``compensate()`` only records a checkpoint that names a step and its arguments. The transaction
that fails or cancels the workflow then starts a second workflow, the *undo workflow*, which runs
the recorded steps in reverse order.
"""

from functools import partial
from typing import Any, ParamSpec

from asgiref.sync import markcoroutinefunction

from .. import causes
from ..db.ownership import NotWritten, Write
from ..db.statements import Database, Statement, among, each, keyed
from ..engine import abandoned, definitions
from ..engine.durable_call import DurableCall, Work, drive
from ..engine.endings import write_endings
from ..engine.fingerprints import fingerprint
from ..engine.operations import remember
from ..engine.outcomes import Outcome
from ..engine.run import WorkflowRun
from ..engine.run_results import Released
from ..engine.run_transactions import BodyTransaction, outside_body
from ..engine.scope import current
from ..errors import InvalidArgument
from ..failures import is_code_error
from ..status import UNDO_WORKFLOW, Reason, StepName
from .steps import Step
from .workflows import workflow

P = ParamSpec("P")


async def _compensate(
    call: DurableCall, step: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    run = call.body
    definition = None
    if isinstance(step, Step):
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
    if not run.host.dry and _attempt_still_runs(run):
        raise run.halt(Released(causes.AttemptStillRunning(), seconds=1))
    errors = []
    for text, format in reversed(compensations):
        call = DurableCall("undo", is_async=False)
        call.reserve_ids(0)  # This call only decodes, so it uses no position in the history.
        entry = call.decode(Outcome(text, None, format))
        definition = definitions.find_step(entry["step"], entry["origin"])
        if definition is None:
            raise run.halt(Released(causes.MissingStep(entry["step"]), seconds=10))
        try:
            Step(definition)(*entry["args"], **entry["kwargs"])
        except Exception as error:
            errors.append(error)
    if errors:
        run.failures.group(errors)
        bugs = [error for error in errors if is_code_error(error, run.definition.pause_on)]
        raise (bugs or errors)[0]


def _attempt_still_runs(run: WorkflowRun) -> bool:
    """The answer is not checkpointed. It only decides whether this run goes on now or later."""
    lookup = BodyTransaction(
        run, partial(abandoned.holds_back, undo_id=run.id), single=True, repeatable=True
    )
    call = DurableCall("undo", is_async=False)
    call.reserve_ids(0)
    return drive(outside_body(call, lookup.commit))


def write_failures(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Saves the failures of workflows that have compensations, and starts their undo workflows."""
    with db.transaction():
        missed = write_endings(db, rows)
        if ids := [row["id"] for index, row in enumerate(rows) if index not in missed]:
            db.run_deferred(ENQUEUE_UNDO, ids=ids, running=[], lease=0)
            db.effects.new_work = True
    return missed


#: Starts an undo workflow for each of ``ids`` that has compensations. The transaction must have
#: just ended those workflows, and so hold their locks.
#:
#: Those in ``running`` were cancelled while a step may have been in progress. A refund that ran
#: before its charge would undo nothing, so their undo workflows are delayed until the worker calls
#: ``delay_undo`` or, if it has died, until a lease has passed.
ENQUEUE_UNDO = Statement(
    "enqueue_undo",
    f"""
    WITH source AS MATERIALIZED (
        SELECT w.*, plan.compensations,
            w.workflow_uuid = {among("running")} AS running,
            CASE WHEN length(w.workflow_uuid) > 250 OR EXISTS (
                SELECT FROM dbos_workflow_status WHERE workflow_uuid = w.workflow_uuid || '-undo'
            ) THEN left(w.workflow_uuid, 200) || '-undo-' || gen_random_uuid()
            ELSE w.workflow_uuid || '-undo' END AS new_id
        FROM {each("ids")} id,
        LATERAL (
            SELECT json_agg(json_build_array(output, serialization) ORDER BY function_id)
                AS compensations
            FROM dbos_operation_outputs
            WHERE workflow_uuid = id AND function_name = '{StepName.COMPENSATE}'
        ) plan,
        LATERAL (SELECT * FROM dbos_workflow_status WHERE workflow_uuid = id LIMIT 1) w
        WHERE plan.compensations IS NOT NULL AND w.undo_id IS NULL
    ),
    created AS (
        -- Copying the start time hands the source's place in its partition to the undo workflow.
        INSERT INTO dbos_workflow_status (
            workflow_uuid, name, serialization, parent_workflow_id, queue_name,
            queue_partition_key, priority, started_at_epoch_ms, application_name,
            application_version, attributes, subjects, context, executor_id,
            status, reason, delay_until_epoch_ms
        )
        SELECT new_id, '{UNDO_WORKFLOW}', 'portable_json', workflow_uuid, queue_name,
            queue_partition_key, priority, started_at_epoch_ms, application_name,
            application_version, attributes, subjects, context, executor_id,
            CASE WHEN running THEN 'DELAYED' ELSE 'ENQUEUED' END,
            CASE WHEN running THEN '{Reason.AWAITING_STEP}' END,
            CASE WHEN running THEN dbos_now() + %(lease)s::bigint END
        FROM source
    ),
    -- The compensations are copied into its arguments, so deleting the source loses none.
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
        SELECT new_id, json_build_object('positionalArgs', json_build_array(compensations))
        FROM source
    )
    UPDATE dbos_workflow_status w SET undo_id = source.new_id
    FROM source WHERE w.workflow_uuid = {keyed("source.workflow_uuid")}
    """,
)


_DELAY_UNDO = Statement(
    "delay_undo",
    f"""
    UPDATE dbos_workflow_status SET delay_until_epoch_ms = dbos_now() + %(hold)s::bigint
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status
        WHERE parent_workflow_id = {among("ids")} AND reason = '{Reason.AWAITING_STEP}'
            AND executor_id = %(worker)s::text
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    """,
)


def delay_undo(db: Database, worker: str, ids: list[str], hold_ms: int) -> None:
    """Sets how much longer the undo workflows of these cancelled workflows must wait.

    A worker extends the delay while a cancelled step still runs, and sets it to zero afterwards.
    """
    db.run(_DELAY_UNDO, worker=worker, ids=ids, hold=hold_ms)


_DELAY_EVERY_UNDO = Statement(
    "delay_every_undo",
    f"""
    UPDATE dbos_workflow_status SET delay_until_epoch_ms = dbos_now() + %(hold)s::bigint
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status
        WHERE status = 'DELAYED' AND reason = '{Reason.AWAITING_STEP}'
            AND executor_id = %(worker)s::text
            AND delay_until_epoch_ms BETWEEN dbos_now() AND dbos_now() + %(hold)s::bigint
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    """,
)


def delay_every_undo(db: Database, worker: str, hold_ms: int) -> None:
    """Extends the delay of every undo workflow that is waiting for one of the worker's steps."""
    db.run(_DELAY_EVERY_UNDO, worker=worker, hold=hold_ms)
