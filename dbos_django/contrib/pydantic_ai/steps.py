"""Runs each of an agent's operations, such as a model request or a tool call, as a step."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypedDict, cast

from pydantic import ValidationError
from pydantic_ai import ToolsetTool, exceptions
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    DurableOperationId,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    ModelRequestId,
    OperationConfigRole,
    is_non_retryable,
    model_error_retry_after,
    record_durable_unit,
)

from ... import arguments
from ...arguments import Duration
from ...engine import error_results
from ...engine.backoff import RetryOn, RetryPolicy, retry_policy
from ...engine.run import WorkflowRun
from ...engine.scope import RunningStep, current
from ...errors import Retry, SerializationError, StepTimeout
from ...features.steps import step
from .private_parts import keep_events_for_the_result

#: A tool sets its own ``StepOptions`` under this key of its ``metadata``.
TOOL_OPTIONS_KEY = "django"
_LONGEST_RETRY_AFTER = 7 * 24 * 3600


class StepOptions(TypedDict, total=False):
    """The options of ``@dbos.step`` that an agent's steps accept."""

    retries: int
    retry_delay: Duration
    backoff: float
    max_retry_delay: Duration
    jitter: bool
    retry_on: RetryOn
    timeout: Duration | None


def is_transient(error: BaseException) -> bool:
    """Whether a model request that has failed may well succeed later."""
    if isinstance(error, exceptions.FallbackExceptionGroup):
        return any(map(is_transient, error.exceptions))
    if isinstance(error, exceptions.ModelRequestRejectedError | exceptions.ModelQuotaExceededError):
        return False
    if isinstance(error, exceptions.ModelHTTPError):
        return error.status_code in (408, 409, 429) or error.status_code >= 500
    return isinstance(error, exceptions.ModelAPIError | StepTimeout | ConnectionError)


class Options:
    """The options of an agent's steps. Pydantic AI asks it for those of each operation."""

    def __init__(self, model: StepOptions, tool: StepOptions) -> None:
        # A request has no effect but its cost, so unlike a tool call it is retried by default.
        self.model = _checked({"retries": 5, "retry_on": is_transient, **model})
        self.tool = _checked(tool)

    def base(self, role: OperationConfigRole, *, operation_id: DurableOperationId) -> StepOptions:
        return self.model if role == "model" else self.tool

    def for_tool(
        self,
        role: OperationConfigRole,
        *,
        operation_id: DurableOperationId,
        tool: object | None,
        tool_name: str,
    ) -> StepOptions | Literal[False]:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        own = (metadata or {}).get(TOOL_OPTIONS_KEY, {})
        return False if own is False else _checked(self.tool | own)


def _retry_policy(options: StepOptions) -> RetryPolicy:
    return retry_policy(**{name: value for name, value in options.items() if name != "timeout"})


def _checked(options: StepOptions) -> StepOptions:
    _retry_policy(options)
    if (timeout := options.get("timeout")) is not None:
        arguments.seconds(timeout, "timeout")
    return options


class Codec:
    """Converts results to and from Pydantic AI's own JSON, which its later versions can read."""

    def dump(self, tp: Any, value: Any) -> Any:
        return JSON_CODEC.dump(tp, value)

    def load(self, tp: Any, payload: Any) -> Any:
        try:
            return JSON_CODEC.load(tp, payload)
        except ValidationError as error:
            # The agent would take this for a tool's bad arguments, and have the tool called again.
            problem = SerializationError(str(error))
            if isinstance(run := current.get(), WorkflowRun):
                what = "the result of an agent's step"
                raise run.halt(error_results.for_unreadable(run, what, problem)) from error
            raise problem from error


class StepBackend(JournalCallableOperationBackend[StepOptions]):
    """The part of the capability that Pydantic AI hands each operation to."""

    def __init__(
        self, agent_name: str, model_id: str | None, options: Options, *, has_handler: bool
    ) -> None:
        super().__init__(agent_name=agent_name, default_model_id=model_id, config=options)
        self._has_handler = has_handler

    def execution_attempt(self) -> int:
        return scope.attempt if isinstance(scope := current.get(), RunningStep) else 1

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: StepOptions,
    ) -> object:
        if isinstance(operation_id, EventStreamHandlerId) and not self._has_handler:
            return None  # Only the text is wanted, and that comes during a model request.
        if not isinstance(current.get(), WorkflowRun):
            return await body()
        return await run_as_step(
            name, body, config, is_request=isinstance(operation_id, ModelRequestId)
        )


async def run_as_step(
    name: str, body: Callable[[], Awaitable[Any]], options: StepOptions, *, is_request: bool = False
) -> Any:
    policy = _retry_policy(options)
    has_run = False

    def is_retried(error: Exception) -> bool:
        return policy.applies_to(error) and not is_non_retryable(error)

    async def attempt() -> Any:
        nonlocal has_run
        has_run, running = True, cast(RunningStep, current.get())
        keep_events_for_the_result()
        try:
            return await body()
        except BaseException as error:
            if is_request and running.drafts is not None:
                # Even if no attempt follows, this text is not the answer. A fallback's may be.
                running.drafts.is_withdrawn = True
            # After the last attempt, the agent must get the model's own error.
            if isinstance(error, Exception) and running.attempt <= policy.retries:
                seconds = model_error_retry_after(error, maximum=_LONGEST_RETRY_AFTER)
                if seconds is not None and is_retried(error):
                    raise Retry(after=seconds) from error
            raise

    try:
        return await step(attempt, name=name, **options | {"retry_on": is_retried})()
    except exceptions.ModelAPIError as error:
        _restore_http_class(error)
        raise
    finally:
        record_durable_unit(executed=has_run)


def _restore_http_class(error: exceptions.ModelAPIError) -> None:
    """An HTTP error with a category has the category's name, so it is stored as that class."""
    status = getattr(error, "status_code", None)
    if isinstance(status, int) and not isinstance(error, exceptions.ModelHTTPError):
        category = next(cls for cls in type(error).__mro__ if cls.__module__ == exceptions.__name__)
        error.__class__ = type(
            exceptions.ModelHTTPError.for_category(category, status_code=status, model_name="")
        )
