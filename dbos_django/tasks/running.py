"""Runs a Django task in a worker.

A task is a workflow with no body and no checkpoints. Its function is called like one attempt of a
step, and only the workflow's outcome is saved. Each retry is a new run.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from asgiref.sync import iscoroutinefunction

from .. import arguments, causes
from ..engine import checkpoints, definitions, error_results, runner, step_runner, suspending
from ..engine.attempts import Attempt
from ..engine.backoff import RetryPolicy
from ..engine.definitions import StepDefinition
from ..engine.durable_call import DurableCall
from ..engine.outcomes import Outcome
from ..engine.run import WorkflowRun
from ..engine.run_results import Failed, Interrupt, RunResult, Succeeded, Suspended
from ..errors import InvalidArgument
from . import results
from .framework import (
    Task,
    TaskContext,
    TaskResult,
    TaskResultStatus,
    normalize_json,
    signals,
    task_backends,
)


@dataclass(kw_only=True, eq=False)
class TaskDefinition(runner.BodilessDefinition):
    """A task definition is the workflow definition that stands for one Django task."""

    task: Task[..., Any]
    #: The backend's class, which sends the signals.
    sender: type

    def __post_init__(self) -> None:
        # What a task enqueues is not its child. Otherwise a task that enqueues its successor would
        # grow one endless tree, which retention could never delete.
        self.has_children = False
        call = self._acall if self.is_async else self._call
        self._step = StepDefinition(fn=call, name=self.name, is_async=self.is_async)

    @property
    def supplied_parameters(self) -> int:
        return int(self.task.takes_context)

    def check_arguments(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> None:
        super().check_arguments((None, *args) if self.task.takes_context else args, kwargs)

    async def execute(self, run: WorkflowRun, args: Any, kwargs: dict[str, Any]) -> RunResult:
        call = DurableCall.for_engine(run)
        run.next_id = call.id + 1  # Its failed attempts are saved as those of the first step.
        try:
            if not run.may_work():
                await suspending.until_allowed(call)
            result = self._running(run, args, kwargs)
        except Interrupt:
            assert run.result is not None
            return run.result
        except (TypeError, ValueError) as not_json:  # A start by name passed non-JSON values.
            return runner.ending(run, None, not_json)
        attempt = Attempt(call, self._step, (result,), {}, run.claim.number)
        await attempt.make()
        ending = run.result or runner.ending(run, attempt.value, attempt.error)
        if isinstance(ending, Failed) and attempt.error is not None:
            ending = await self._retry_or_fail(call, attempt, ending, result.backend)
        runner.let_go_of(run, attempt.error, ending)
        attempt.error = None
        if run.result is not None:
            return run.result
        if isinstance(ending, Succeeded | Failed):
            run.after_saving = partial(self._finished, result, ending, run.now())
        return ending

    async def _retry_or_fail(
        self, call: DurableCall, attempt: Attempt, failed: Failed, backend: str
    ) -> RunResult:
        """Saves the failed attempt and suspends the task, if its backend allows a retry."""
        run, policy = attempt.run, _retry_policy(backend)
        if policy is None or attempt.error is None:
            return failed
        earlier = run.history.unfinished.get(call.id)
        number = earlier.number + 1 if earlier else 1
        error, delay = policy.next_delay(number, attempt.error, run.now())
        if delay is None:
            if error is not attempt.error:
                failed = error_results.for_exception(run, error)
            # This makes dbos.retry() delete the attempts, so that the task gets them all again.
            failed.trace["reactions"] = [call.id]
            return failed
        row = step_runner.retry_row(attempt, number, error, failed.stored, delay)
        try:
            await call.save(checkpoints.write_attempts, row)
        except Interrupt:
            assert run.result is not None
            return run.result
        return Suspended.outside_queue(causes.NextAttempt(self.name, number + 1), row["due"])

    def _running(self, run: WorkflowRun, args: Any, kwargs: dict[str, Any]) -> TaskResult[..., Any]:
        """Builds the ``TaskResult`` that signals and the task's context see while it runs."""
        claim = run.claim
        task = results.as_enqueued(self.task, claim.queue, claim.priority, claim.attributes)
        result = results.new_result(task, run.id, args, kwargs, results.moment(claim.created_at))
        now = results.moment(claim.now)
        results.change(
            result,
            status=TaskResultStatus.RUNNING,
            started_at=now,
            last_attempted_at=now,
            worker_ids=results.worker_ids(claim.number, run.host.id),
        )
        return result

    def _call(self, result: TaskResult[..., Any]) -> Any:
        signals.task_started.send_robust(self.sender, task_result=result)
        return normalize_json(self._invoke(result))

    async def _acall(self, result: TaskResult[..., Any]) -> Any:
        started = signals.task_started
        # An async send runs sync receivers on another thread. Avoid that cost when the only
        # receiver is Django's own, which just logs.
        if any(key[0] != id(signals.log_task_started) for key, *_ in started.receivers):
            await started.asend_robust(self.sender, task_result=result)
        else:
            started.send_robust(self.sender, task_result=result)
        return normalize_json(await self._invoke(result))

    def _invoke(self, result: TaskResult[..., Any]) -> Any:
        context = (TaskContext(task_result=result),) if self.task.takes_context else ()
        return self.fn(*context, *result.args, **result.kwargs)

    def _finished(
        self, result: TaskResult[..., Any], ending: Succeeded | Failed, ended_at: int
    ) -> None:
        """Sends ``task_finished``.

        This is called after the outcome has committed, so a receiver that looks the task up sees it
        finished.
        """
        if isinstance(ending, Failed):
            results.finish(result, ending.stored, ended_at)
        else:
            results.finish(
                result, Outcome(ending.output.text, None, ending.output.format), ended_at
            )
        try:
            if isinstance(ending, Failed):
                raise ending.error
        except BaseException:
            # Django's receiver and error trackers read sys.exc_info(), so send from this block.
            signals.task_finished.send_robust(self.sender, task_result=result)
        else:
            signals.task_finished.send_robust(self.sender, task_result=result)


def _retry_policy(backend: str) -> RetryPolicy | None:
    """A task that is started by name may belong to a backend of another class, which has none."""
    policy: RetryPolicy | None = getattr(task_backends[backend], "retry_policy", None)
    return policy


def register(task: Task[..., Any], sender: type) -> TaskDefinition:
    """Registers a task as a workflow. Workers run only tasks that have been registered."""
    known = definitions.workflows.get(name := task.module_path)
    if isinstance(known, TaskDefinition):
        if known.fn is task.func:
            return known
    elif known is not None and known.step is None:
        raise InvalidArgument(
            f"The task {name} has the name of a workflow. Give the workflow another name=."
        )
    definition = TaskDefinition(
        fn=task.func,
        name=arguments.name(name, "task's module path"),
        is_async=iscoroutinefunction(task.func),
        queue=task.queue_name,
        task=task,
        sender=sender,
    )
    definitions.add_workflow(definition)
    return definition
