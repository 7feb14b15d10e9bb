"""Lets an agent's run wait for an answer from outside, such as the approval of a tool call.

Pydantic AI hands a *token* to the code that asks. The token names the workflow and a topic, and the
answer is a message on that topic.
"""

import dataclasses
import re
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError
from pydantic_ai import DeferredToolResults
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_core import to_jsonable_python

from ... import arguments
from ...errors import InvalidArgument
from ...features.current import current
from ...features.messages import arecv, asend, send
from ...features.timers import auuid
from .steps import StepOptions, run_as_step

_TOKEN = re.compile(r"(.+):([0-9a-f]{32})(:calls)?", re.DOTALL)
_DECISION = TypeAdapter(DeferredToolResults)


class MessageWaiter(ExternalEventWaiter):
    """It asks in a step, and then waits for a message, so the workflow is suspended meanwhile."""

    def __init__(self, agent_name: str, options: StepOptions) -> None:
        self._agent_name, self._options = agent_name, options

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        key = (await auuid()).hex
        token = f"{current().workflow_id}:{key}"
        if name == HandleDeferredToolCalls.name:
            token += ":calls"  # The answer must be a decision on tool calls.
        step_name = f"{self._agent_name}__external_event.{name}.ask"
        answer: JsonValue = await run_as_step(step_name, lambda: ask(token), self._options)
        if answer is not None:
            return answer
        match await arecv(_topic(key), timeout=timeout, default=None):
            case {"payload": payload}:
                return payload  # type: ignore[no-any-return]
            case {"error": reason}:
                raise ExternalEventError(reason)
        raise ExternalEventError(f"No answer came within {timeout}.")


def resolve(token: str, payload: object) -> None:
    """Ends a run's wait with an answer, such as ``DeferredToolResults``. Only the first counts.

    Like ``send``, it is part of the caller's transaction.
    """
    send(**_message(token, {"payload": to_jsonable_python(payload)}))


async def aresolve(token: str, payload: object) -> None:
    await asend(**_message(token, {"payload": to_jsonable_python(payload)}))


def fail(token: str, reason: str) -> None:
    """Ends a run's wait without an answer. Its tool calls are denied, and the model is told why."""
    send(**_message(token, {"error": str(reason)}))


async def afail(token: str, reason: str) -> None:
    await asend(**_message(token, {"error": str(reason)}))


def _topic(key: str) -> str:
    return f"agent:{key}"


def _message(token: str, content: dict[str, Any]) -> dict[str, Any]:
    if not (isinstance(token, str) and (parts := _TOKEN.fullmatch(token))):
        raise InvalidArgument(f"{arguments.shown(token)} is not the token of an agent's wait.")
    id, key, wants_decision = parts.groups()
    if wants_decision and "payload" in content:
        _check_decision(content["payload"])
    return {"id": id, "message": content, "topic": _topic(key), "idempotency_key": key}


def _check_decision(payload: Any) -> None:
    """Only the first answer counts, so a malformed one would fail the workflow for good."""
    try:
        _DECISION.validate_python(payload)
    except ValidationError as error:
        raise InvalidArgument(f"The answer is not a decision on tool calls: {error}") from error
    known = [field.name for field in dataclasses.fields(DeferredToolResults)]
    if unknown := sorted(payload.keys() - known):
        raise InvalidArgument(f"A decision has no field {unknown[0]!r}, only {', '.join(known)}.")
