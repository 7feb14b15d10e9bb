"""``DjangoDurability``, the capability that makes a Pydantic AI agent durable."""

import asyncio
import itertools
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from pydantic_ai import Agent, AgentRunResult, RunContext
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import (
    DurabilityEngineSpec,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.messages import (
    AgentStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

from ... import arguments
from ...engine.run import WorkflowRun
from ...engine.scope import RunningStep, current
from ...errors import SerializationError, UsageError
from ...features.streams.writing import awrite_stream
from ...features.timers import asleep
from . import steps
from .external_events import MessageWaiter
from .private_parts import SealedDurability
from .steps import StepBackend, StepOptions
from .threads import sync_functions

#: For each run of a workflow, the numbers of the agent runs that it begins.
_run_numbers: WeakKeyDictionary[WorkflowRun, Iterator[int]] = WeakKeyDictionary()


class DjangoDurability(SealedDurability[AgentDepsT]):
    """In an async workflow's body, it makes each model request and each tool call a step.

    Anywhere else, the agent runs as it would without this capability.

    ``stream`` is the key of a stream that gets the model's text as it arrives. With ``root``, that
    is the stream of the workflow's furthest ancestor. ``model_options`` and ``tool_options`` set
    the steps' retries and timeouts. ``name``, ``models`` and ``event_stream_handler`` mean what
    they do for Pydantic AI's own engines.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="dbos_django",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=steps.Codec(),
        serialization_failure=lambda error: SerializationError(str(error)),
        # Each step connects to an MCP server for itself, since a body cannot hold a connection.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=steps.TOOL_OPTIONS_KEY,
        # A suspension is not listed as control flow. The replay restores every task, so to the
        # agent the run has only waited.
        thread_wakeable_loop=False,
    )

    def __init__(
        self,
        *,
        stream: str | None = None,
        root: bool = False,
        model_options: StepOptions | None = None,
        tool_options: StepOptions | None = None,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
    ) -> None:
        self._stream = arguments.optional_name(stream, "stream key")
        self._root, self._handler = arguments.flag(root, "root"), event_stream_handler
        self._options = steps.Options(model_options or {}, tool_options or {})
        super().__init__(
            name=name,
            models=models,
            event_stream_handler=event_stream_handler if stream is None else self._handle_events,
        )

    @property
    def in_durable_context(self) -> bool:
        return isinstance(current.get(), WorkflowRun)

    @property
    def in_durable_unit(self) -> bool:
        return isinstance(current.get(), RunningStep) or super().in_durable_unit

    def get_durable_operation_backend(self) -> StepBackend:
        return StepBackend(
            self.name, self.default_model_id, self._options, has_handler=self._handler is not None
        )

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not isinstance(run := current.get(), WorkflowRun):
            return await handler()
        if not run.definition.is_async:
            raise UsageError(
                f"The agent {self.name} runs in {run.claim.name}, which is sync. Make that an "
                "`async def` workflow, and write `await agent.run(...)`."
            )
        with replay_scope(), Agent.using_thread_executor(sync_functions):
            return await super().wrap_run(ctx, handler=handler)

    async def durable_sleep(self, seconds: float) -> None:
        await asleep(seconds)

    def external_event_waiter(self) -> MessageWaiter:
        return MessageWaiter(self.name, self._options.tool)

    def get_default_run_id(self) -> str | None:
        if not isinstance(run := current.get(), WorkflowRun):
            return None
        # The run key is the same for every replay, and changes with continue_as_new.
        number = next(_run_numbers.setdefault(run, itertools.count()))
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{run.claim.run_key}:{number}"))

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        if not isinstance(run := current.get(), WorkflowRun) or not run.definition.is_async:
            return None
        return _now

    async def _handle_events(
        self, ctx: RunContext[AgentDepsT], events: AsyncIterable[AgentStreamEvent]
    ) -> None:
        events = self._writing_text(events)
        if self._handler is not None:
            await self._handler(ctx, events)
        async for _ in events:
            pass

    async def _writing_text(
        self, events: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterator[AgentStreamEvent]:
        assert self._stream is not None
        async for event in events:
            if (text := _text_of(event)) and isinstance(current.get(), RunningStep):
                await awrite_stream(self._stream, text, root=self._root)
            yield event


def _text_of(event: AgentStreamEvent) -> str:
    match event:
        case PartStartEvent(part=TextPart(content=text)):
            return text
        case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return ""


def _now() -> datetime:
    """In a body, the event loop's clock is the database's, and a replay reads the same times."""
    if isinstance(scope := current.get(), RunningStep):
        return arguments.from_epoch_ms(scope.run.now())
    if scope is None:
        return datetime.now(UTC)
    return datetime.fromtimestamp(asyncio.get_running_loop().time(), UTC)
