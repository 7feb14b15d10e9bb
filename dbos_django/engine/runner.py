"""Runs a workflow's body, and decides how the run has ended."""

import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import causes, context, failures, forks, serialization
from ..errors import InvalidArgument, SerializationError, UsageError
from ..serialization import instances
from ..serialization.references import ModelReference
from ..status import EXCLUSIVE_QUEUE
from . import (
    error_results,
    forced_unwind,
    frames,
    histories,
    large_reads,
    references,
    releases,
    reporting,
)
from .body_scheduler import BodyScheduler
from .definitions import WorkflowDefinition
from .durable_call import DurableCall
from .lock_keys import lock_key
from .pending_calls import AsyncBody, current_body
from .run import WorkflowRun
from .run_results import (
    Blocked,
    Failed,
    Interrupt,
    Released,
    RunResult,
    Stopped,
    Succeeded,
    failure_of,
)
from .run_transactions import look_up
from .scope import current


@dataclass(kw_only=True, eq=False)
class BodilessDefinition(WorkflowDefinition):
    """A workflow whose function is not replayed and has no checkpoints, such as a Django task."""

    async def execute(self, run: WorkflowRun, args: Any, kwargs: dict[str, Any]) -> RunResult:
        raise NotImplementedError


async def execute(run: WorkflowRun) -> RunResult:
    """Runs a claimed workflow until it ends or has to stop, and returns the result.

    This coroutine yields to an event loop only if the workflow is async.
    """
    result = await _execute(run)
    run.forget_failures()
    run.fill_outcomes = run.concurrent = None
    if isinstance(result, Failed) and result.is_bug:
        return await _block_or_fail(run, result)
    return result


async def _execute(run: WorkflowRun) -> RunResult:
    """Loads the workflow's arguments and context, reports its start, and runs it."""
    claim, host = run.claim, run.host
    # Save the mark before any of the workflow's code runs, so that it survives a crash.
    if run.on_trial:
        row = run.with_owner({"trial": True})
        if not (
            await host.asave(releases.write_trials, row)
            if run.definition.is_async
            else host.save(releases.write_trials, row)
        ):
            run.lose()
    if run.result is None and (claim.left_out_bytes or run.history.left_out_bytes):
        with suppress(Interrupt):
            await large_reads.read_left_out(run)
    if run.result is not None:
        return run.result
    before = references.latest_read
    try:
        args, kwargs = serialization.load_arguments(claim.inputs, claim.format)
    except SerializationError as error:
        return error_results.for_unreadable(run, "its arguments", error)
    claim.inputs = None
    if references.latest_read is not before and instances.rows_in((args, kwargs)):
        run.has_references = True
        first = run.definition.first_argument(args, kwargs)
        run.instance = first if type(first) is ModelReference else None
    if run.definition.exclusive and not host.dry:
        try:
            lock = lock_key(run.definition, args, kwargs)
        except InvalidArgument as error:
            return ending(run, None, error)
        if (claim.queue, claim.partition) != (EXCLUSIVE_QUEUE, lock):
            return Released(unclaim=True, lock=lock)
    try:
        if claim.context:
            context.decode(claim.context)
    except SerializationError as error:
        return error_results.for_unreadable(run, "its context", error)
    if claim.crashes:
        host.report(partial(reporting.recovered, claim))
    elif claim.number == 1:
        host.report(partial(reporting.started, claim))
    if isinstance(run.definition, BodilessDefinition):
        return await run.definition.execute(run, args, kwargs)
    return await _run_body(run, args, kwargs)


async def _run_body(run: WorkflowRun, args: Any, kwargs: dict[str, Any]) -> RunResult:
    """Calls the workflow's function, and turns whatever it does into a result."""
    claim, is_async = run.claim, run.definition.is_async
    run.thread = threading.get_ident()
    concurrent = run.concurrent = AsyncBody(run, BodyScheduler) if is_async else None
    value = error = None
    token = current.set(run)
    try:
        with context.restored(claim.context) if claim.context else nullcontext():
            run.in_body = True
            outside = current_body.set(concurrent) if is_async else None
            try:
                value = run.definition.fn(*args, **kwargs)
                if is_async:
                    value = await value
            finally:
                run.in_body = False
                if outside is not None:
                    current_body.reset(outside)
    except BaseException as raised:
        error = raised
    if forks.is_child_of_executor:
        forks.exit_child(error)
    current.reset(token)
    if run.calls_after_end:
        forced_unwind.stop()
    scheduler = concurrent.scheduled() if concurrent and concurrent.generators else run.scheduler
    if scheduler is not None:
        run.in_body = True  # The tasks that it has left are still part of the body.
        await scheduler.finish(has_raised=error is not None)
        run.in_body = False
    if concurrent and concurrent.unawaited and (forgotten := concurrent.drop_unawaited()):
        run.deferred_error = UsageError(
            f"{claim.name} called {forgotten.what} as step {forgotten.id} and never awaited it. "
            "In an async workflow every durable call needs an await, sync steps too."
        )
    result = run.result or ending(run, value, run.deferred_error if error is None else error)
    if scheduler is not None:
        await scheduler.save_journal(result)
        result = Released() if run.lost else result
    let_go_of(run, error, result)
    return result


def let_go_of(run: WorkflowRun, error: BaseException | None, result: RunResult) -> None:
    """Frees the frames of the exception that ended a run, unless it is yet to be logged.

    A run that is suspended ends with an exception too.
    """
    if error is not None and not ((failed := failure_of(result)) and failed.error is error):
        # An earlier report about this run may still need them.
        run.host.report(partial(frames.let_go, error))


def ending(run: WorkflowRun, value: Any, error: BaseException | None) -> RunResult:
    """Returns the result of a run whose function has returned ``value`` or raised ``error``."""
    if error is not None and failures.is_outage(error):
        return error_results.for_outage(run, error)
    if unread := run.check_unread_history(raised=error):
        return unread
    if (deadline := run.claim.deadline) is not None and run.now() >= deadline:
        return Stopped("deadline")
    if error is None:
        try:
            return Succeeded(serialization.round_trip(value)[0])
        except SerializationError as refusal:
            error = refusal
    return error_results.for_exception(run, error)


async def _block_or_fail(run: WorkflowRun, bug: Failed) -> RunResult:
    """Decides whether a bug blocks the workflow or fails it.

    It blocks if failing could trigger a compensation, in this workflow or in an ancestor.
    """
    compensates = run.has_compensations
    # The error of a queued step or an item goes to the call, whose workflow then decides.
    if not compensates and run.claim.has_parent and run.claim.call_id is None:
        query = partial(histories.ancestor_compensates, id=run.id)
        try:
            compensates = await look_up(DurableCall.for_engine(run), query)
        # An outage has interrupted the lookup. The next run will hit the bug again.
        except Interrupt:
            return run.result if isinstance(run.result, Released) else Released()
    return Blocked(causes.Bug(bug.error_type, bug.step), bug) if compensates else bug
