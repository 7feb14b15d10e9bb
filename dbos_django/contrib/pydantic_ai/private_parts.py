"""Does the two things that need private parts of Pydantic AI.

One is to find the tool calls that a wait is about. The other is to keep a step's events from
reaching the body early.

When a tool runs in the agent's own process, Pydantic AI hands the events that it emits to the run
at once. The body would then act at a moment that no replay can repeat. There is no public way to
turn that off. If a later version renames these parts, the engine refuses such an early wake-up.
"""

import inspect
from contextvars import copy_context
from dataclasses import replace

from pydantic_ai import DeferredToolRequests, RunContext
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.tools import AgentDepsT


def pending_calls(ask: object) -> DeferredToolRequests | None:
    """Returns the tool calls that a waiter's ``ask`` function asks about, if it is about any.

    ``HandleDeferredToolCalls`` binds them to its handler, and tells the waiter nothing of them.
    """
    inline = getattr(ask, "inline", ask)
    wrapped = inspect.getclosurevars(inline).nonlocals if inspect.isfunction(inline) else {}
    bound = getattr(wrapped.get("ask"), "args", ())
    return next((value for value in bound if isinstance(value, DeferredToolRequests)), None)


def keep_events_for_the_result() -> None:
    """In a step: has its events delivered with its result, as they are in a replay."""
    for variable in copy_context():
        if variable.name == "pydantic_ai.unit_bodies_run_here":
            variable.set(None)


class SealedDurability(BaseDurabilityCapability[AgentDepsT]):
    """A capability whose steps cannot write to the run's own buffer of events.

    That matters for the events that are not recorded, because their listeners are called at once,
    inside the step.
    """

    # A stored exception keeps its attributes, and so what the step emitted before it failed.
    _delivers_failed_unit_side_effects = True

    def _durable_run_context(self, ctx: RunContext[AgentDepsT]) -> RunContext[AgentDepsT]:
        ctx = _with_own_buffer(ctx)
        if (manager := ctx.tool_manager) is not None and manager.ctx is not None:
            ctx.tool_manager = replace(manager, ctx=_with_own_buffer(manager.ctx))
        return super()._durable_run_context(ctx)


def _with_own_buffer(ctx: RunContext[AgentDepsT]) -> RunContext[AgentDepsT]:
    return replace(ctx, _event_stream_buffer=[], _pending_immediate_dispatches={})
