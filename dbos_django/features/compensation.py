"""The separate workflow that runs another's compensations."""

from typing import Any, ParamSpec

from asgiref.sync import markcoroutinefunction

from .. import causes
from ..conf import config
from ..db.ownership import NotWritten, Write
from ..db.statements import Database, Statement, among, each, keyed
from ..engine import definitions
from ..engine.durable_call import DurableCall, Work, drive
from ..engine.endings import write_endings
from ..engine.fingerprints import fingerprint
from ..engine.operations import remember
from ..engine.outcomes import Outcome
from ..engine.run_results import Released
from ..engine.scope import current
from ..errors import InvalidArgument
from ..failures import is_code_error
from ..status import UNDO_WORKFLOW, Reason, StepName
from .steps import Step
from .workflows import workflow


def write_failures(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Endings that set off compensations."""
    with db.transaction():
        missed = write_endings(db, rows)
        enqueue_undo(db, [row["id"] for index, row in enumerate(rows) if index not in missed])
    return missed


#: ``interop`` builds an SQL function from this, as it does from ``lifecycle``'s public statements.
ENQUEUE_UNDO = Statement(
    "enqueue_undo",
    f"""
    WITH source AS MATERIALIZED (
        SELECT w.*, plan.compensations,
            w.workflow_uuid = {among("unsettled")} AS unsettled,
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
        -- It takes over the source's start time, and with it the source's hold on its partition.
        INSERT INTO dbos_workflow_status (
            workflow_uuid, name, serialization, parent_workflow_id, queue_name,
            queue_partition_key, priority, started_at_epoch_ms, application_name,
            application_version, attributes, subjects, context, executor_id,
            status, reason, delay_until_epoch_ms
        )
        SELECT new_id, '{UNDO_WORKFLOW}', 'portable_json', workflow_uuid, queue_name,
            queue_partition_key, priority, started_at_epoch_ms, application_name,
            application_version, attributes, subjects, context, executor_id,
            CASE WHEN unsettled THEN 'DELAYED' ELSE 'ENQUEUED' END,
            CASE WHEN unsettled THEN '{Reason.SETTLING}' END,
            CASE WHEN unsettled THEN dbos_now() + %(lease)s::bigint END
        FROM source
    ),
    -- It carries its own copy of the compensations, so that deleting the source loses none.
    inputs AS (
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
        SELECT new_id, json_build_object('positionalArgs', json_build_array(compensations))
        FROM source
    )
    UPDATE dbos_workflow_status w SET undo_id = source.new_id
    FROM source WHERE w.workflow_uuid = {keyed("source.workflow_uuid")}
    RETURNING w.undo_id
    """,
)


def enqueue_undo(db: Database, ids: list[str], unsettled: list[str] | None = None) -> None:
    """For workflows that this transaction has just ended, and whose rows it holds.

    A step of the ``unsettled`` ones may still be running. A refund that overtook its charge would
    undo nothing, so their undo is held back until ``settle`` releases it or a lease has passed.
    """
    if ids:
        db.run_deferred(ENQUEUE_UNDO, ids=ids, unsettled=unsettled or [], lease=config().lease_ms)
        db.effects.work = True


_DELAY_UNDO = Statement(
    "settle",
    f"""
    UPDATE dbos_workflow_status SET delay_until_epoch_ms = dbos_now() + %(hold)s::bigint
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status
        WHERE parent_workflow_id = {among("ids")} AND reason = '{Reason.SETTLING}'
            AND executor_id = %(worker)s::text
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    """,
)


def delay_undo(db: Database, worker: str, ids: list[str], hold_ms: int) -> None:
    """Says how much longer the undo workflows of a worker's aborted runs must wait."""
    db.run(_DELAY_UNDO, worker=worker, ids=ids, hold=hold_ms)


P = ParamSpec("P")


async def _compensate(
    call: DurableCall, step: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    run = call.body
    definition = step.definition if isinstance(step, Step) else None
    if (
        not definition
        or definitions.find_step(definition.name, definition.origin) is not definition
    ):
        raise InvalidArgument(
            f"compensate() needs a @step or @transaction function that is defined at the top of a "
            f"module, where another process can find it, not {step!r}."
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
    """Has a step run if the workflow fails or is cancelled. The last one registered runs first.

    Call it before the step that it undoes, so that no cancel can fall between the two. The undo
    must therefore cope with that step never having run.
    """
    drive(_compensate(DurableCall("compensate", is_async=False), step, args, kwargs))


@markcoroutinefunction
def acompensate(step: Step[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Work[None]:
    call = DurableCall("acompensate", is_async=True)
    return call.result(_compensate(call, step, args, kwargs))


@workflow(name=UNDO_WORKFLOW)
def undo(compensations: list[tuple[str, str]]) -> None:
    """Runs the compensations. One that fails does not keep the others from running."""
    run: Any = current.get()
    run.compensates = True  # So a bug in a compensation blocks the undo until it is mended.
    errors = []
    for text, format in reversed(compensations):
        call = DurableCall("undo", is_async=False)
        call.reserve_ids(0)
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
