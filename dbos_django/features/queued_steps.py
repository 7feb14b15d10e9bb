"""Runs a body's call of a step on a queue, under that queue's limits.

The call starts the step's job as a child (see ``call_children``), waits for it, and saves its
outcome as the step's own checkpoint. The history is then the same as if the step had run in the
body's worker, so a deploy can add or remove ``queue=`` at any time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .. import causes
from ..db.statements import LIVE, STATUS_NO_INDEX, Database, Statement
from ..engine import operations
from ..engine.definitions import StepDefinition
from ..engine.durable_call import DurableCall
from ..engine.outcomes import Outcome, Outcomes
from ..engine.run import Caller
from ..engine.run_results import Stopped, WaitCondition
from ..engine.run_transactions import look_up
from ..engine.step_runner import run_step
from ..engine.waiting import Wait
from ..errors import InvalidArgument
from ..status import Reason, Status
from . import call_children, results
from .lifecycle import resuming, targets
from .start.starter import Options, Starter
from .workflows import Workflow

# The caller's side


async def call_on_queue(
    call: DurableCall,
    step: StepDefinition,
    job: Callable[[], Workflow[..., Any]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Replays the call, or waits for its job, which it starts unless an earlier run has."""
    name, earlier = step.name, call_children.begun(call, step.name)
    job_id = earlier.call_id if earlier else None
    outcomes = await call.replay(name)
    if not outcomes and job_id is None:
        job_id = call_children.new_call_id(call)
        create = partial(_create_job, call, name, job, job_id, (args, kwargs))
        outcomes = await call_children.begin(call, name, job_id, create)
    if not outcomes:
        assert job_id is not None
        with call_children.withdrawn_if_cancelled(call, job_id, _NOT_RUNNING):
            outcomes = await operations.wait(call, _JobWait(call, name, job_id), None)
    # If the error fails the workflow, a retry must retry the job too. A fork has no job.
    return call.deliver(name, outcomes[0], [job_id] if job_id else None)


_NOT_RUNNING = call_children.children_where(
    "idle_job", f"{STATUS_NO_INDEX} IN {LIVE} AND {STATUS_NO_INDEX} <> 'PENDING'"
)


def check_options(name: str, options: Options) -> None:
    """Refuses the options of ``using()`` that only a start can honour."""
    unfit = call_children.options_for_one_start(options) + ["timeout"] * bool(options.timeout)
    if unfit:
        raise InvalidArgument(
            f"The step {name} is called with the option {unfit[0]}, which is only for start(). A "
            "call can have queue, partition, priority, attributes and subject. A time limit for "
            "each attempt goes in @step(timeout=...)."
        )


# The job gets its caller's run_key, so that the step keeps its idempotency key. If the step has
# failed before it had a queue, those attempts still count, and claims = 1 has the job read them.
_TAKE_OVER = Statement(
    "take_over_call",
    """
    WITH copied AS (
        INSERT INTO dbos_step_attempts (
            workflow_uuid, function_id, attempt, function_name, error, serialization,
            started_at_epoch_ms, completed_at_epoch_ms, due_at_epoch_ms
        )
        SELECT %(job)s::text, 1, attempt, function_name, error, serialization,
            started_at_epoch_ms, completed_at_epoch_ms, due_at_epoch_ms
        FROM dbos_step_attempts
        WHERE workflow_uuid = %(id)s::text AND function_id = %(step)s::int AND attempt > 0
            AND function_name = %(name)s::text
        RETURNING true
    )
    UPDATE dbos_workflow_status
    SET run_key = %(run_key)s::uuid, claims = (SELECT least(count(*), 1) FROM copied)
    WHERE workflow_uuid = %(job)s::text
    """,
)


def _create_job(
    call: DurableCall,
    name: str,
    job: Callable[[], Workflow[..., Any]],
    job_id: str,
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    db: Database,
) -> None:
    run, workflow = call.body, job()
    check_options(name, workflow.options)
    starter = Starter(call, workflow.name, workflow.definition, workflow.options)
    if starter.create_for_call(db, job_id, [(job_id, *arguments)]):
        place = {"id": run.id, "step": call.id, "name": name}
        db.run_deferred(_TAKE_OVER, **place, job=job_id, run_key=run.claim.run_key)


_FORGET_JOB = Statement(
    "forget_job",
    """
    DELETE FROM dbos_step_attempts
    WHERE workflow_uuid = %(id)s::text AND function_id = %(step)s::int
    """,
)


class _JobWait(Wait):
    """This is the wait for a queued step. Its checkpoint has the step's name."""

    def __init__(self, call: DurableCall, name: str, job_id: str) -> None:
        self.name, self.ids, self._call = name, [job_id], call

    def probe(self, db: Database) -> Outcomes:
        (job,) = results.read_results(db, self.ids)
        if job.live:
            results.check_awaitable(db, self._call, [job])
            return {}
        # The job has no timeout but its caller's, which must have been resumed since.
        if job.status == Status.CANCELLED and job.reason in (Reason.WITHDRAWN, Reason.DEADLINE):
            locked = targets.lock(db, self.ids)
            resuming.requeue(db, [t for t in locked if t.status == Status.CANCELLED], None, None)
            return {}
        if job.status is None:  # It has been deleted, so a retry must start another.
            db.run(_FORGET_JOB, id=self._call.body.id, step=self._call.id)
        return {0: Outcome(*job.outcome()[:3])}

    def condition(self) -> WaitCondition:
        (id,) = self.ids
        return WaitCondition(
            cause=causes.QueuedStep(self.name, id),
            waits=[{"kind": "result", "target": id, "batch": self._call.id, "fail_fast": True}],
        )


# The job's side


_CALLER = Statement(
    "caller_of_job",
    f"""
    SELECT w.workflow_uuid, w.name, a.function_id
    FROM dbos_workflow_status w, LATERAL (
        SELECT function_id FROM dbos_step_attempts
        WHERE call_id = %(job)s::text AND workflow_uuid || '' = w.workflow_uuid LIMIT 1
    ) a
    WHERE w.workflow_uuid = (
            SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = %(job)s::text
        )
        AND {STATUS_NO_INDEX} IN {LIVE} AND NOT EXISTS (
            SELECT FROM dbos_operation_outputs
            WHERE workflow_uuid = w.workflow_uuid AND function_id = a.function_id OFFSET 0
        )
    """,
)


async def run_for_caller(
    call: DurableCall, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Makes the job's next attempt, if its caller still waits for it.

    A cancel withdraws the job at once, but its caller can also fail, be rewound or start over.
    """
    run = call.body
    if not run.host.dry:
        if not (rows := await look_up(call, lambda db: db.run(_CALLER, job=run.id))):
            raise run.halt(Stopped("caller"))
        run.acts_for = Caller(*rows[0])
    return await run_step(call, step, args, kwargs)
