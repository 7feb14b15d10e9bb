"""Running a step: replay, attempts, retries and the checkpoint."""

from datetime import datetime
from functools import partial
from typing import Any

from .. import causes, failures
from ..errors import SerializationError, StepTimeout, TransactionConflict, UsageError
from . import checkpoints, error_results, reporting, suspending
from .attempts import Attempt
from .definitions import StepDefinition
from .durable_call import DurableCall
from .outcomes import Outcome
from .run_results import Interrupt


async def run_step(
    call: DurableCall, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    run, name = call.body, step.name
    number, due = 1, None
    if run.furthest_recorded:
        if (recorded := call.replay(name).get(0)) is not None:
            return call.deliver(name, recorded)
        earlier = run.history.unfinished.get(call.id)
        if earlier is not None and earlier.name == name:
            number, due = earlier.number + 1, earlier.due
    while True:
        if due is not None:
            await suspending.until(call, due, causes.NextAttempt(name, number))
        if not run.may_work():
            await suspending.until_allowed(call)
        attempt = Attempt(call, step, args, kwargs, number)
        await (attempt.make() if step.is_async == call.is_async else attempt.make_elsewhere())
        if not attempt.over:
            continue
        error = attempt.error
        if error is None:
            if step.isolation is None:
                await call.checkpoint(name, attempt.outcome, attempt.started)
            return attempt.value
        if run.lost or isinstance(error, Interrupt):
            raise run.lose() if run.result is None else Interrupt
        if failures.is_outage(error):
            raise run.halt(error_results.for_outage(run, error))
        if attempt.timed_out:
            error = _timeout(step, error)
        error, delay = _next_delay(step, number, error)
        # Under a custom serializer too, the engine's own errors keep their types.
        outcome = Outcome.raising(error, builtin=isinstance(error, TransactionConflict))
        if delay is None:
            await call.checkpoint(name, outcome, attempt.started)
            return call.deliver(name, outcome)
        now = run.now()
        due = now + round(delay * 1000)
        row = checkpoints.checkpoint(call.id, name, outcome, attempt.started, now, None)
        await call.save(checkpoints.write_attempts, row | {"attempt": number, "due": due})
        run.host.report(partial(reporting.retrying, run.claim, name, number, error, delay))
        number += 1


def _timeout(step: StepDefinition, cause: BaseException) -> StepTimeout:
    limit = step.timeout if isinstance(step.timeout, datetime) else f"{step.timeout:g} s"
    error = StepTimeout(f"The step {step.name} ran past its timeout of {limit}.")
    error.__cause__ = cause
    return error


def _next_delay(
    step: StepDefinition, attempt: int, error: BaseException
) -> tuple[BaseException, float | None]:
    """The error to record, and how long until the next attempt, if there is to be one."""
    # Another attempt would repeat the step's effects only to be refused in the same way.
    hopeless = not isinstance(error, Exception) or isinstance(
        error, SerializationError | UsageError
    )
    if hopeless or attempt > step.retries:
        return error, None
    assert isinstance(error, Exception)
    rule = step.retry_on
    try:
        if not (isinstance(error, rule) if isinstance(rule, type | tuple) else rule(error)):
            return error, None
    except Exception as broken_rule:
        return broken_rule, None
    try:
        return error, min(
            step.retry_delay * float(step.backoff) ** (attempt - 1), step.max_retry_delay
        )
    except OverflowError:
        return error, step.max_retry_delay if step.retry_delay else 0
