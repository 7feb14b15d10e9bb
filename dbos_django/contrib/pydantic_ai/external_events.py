"""Lets an agent's run wait for an answer from outside, such as the approval of a tool call.

Pydantic AI hands a *token* to the code that asks. The token names the workflow and a topic, and the
answer is a message on that topic. If the wait is for a decision on tool calls, the token also has a
short digest of each call's id, so that a wrong id is refused before the message is sent.
"""

import dataclasses
import re
from collections.abc import Awaitable, Callable
from datetime import timedelta
from hashlib import sha256
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError
from pydantic_ai import DeferredToolResults
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_core import to_jsonable_python

from ... import arguments
from ...errors import InvalidArgument
from ...features.current import current
from ...features.messages.receiving import arecv
from ...features.messages.sending import asend, send
from ...features.timers import auuid
from .private_parts import pending_calls
from .steps import StepOptions, run_as_step

_TOKEN = re.compile(r"(.+):([0-9a-f]{32})(?::a([0-9a-f]*)-c([0-9a-f]*))?", re.DOTALL)
_DIGEST_LENGTH = 6
_DECISION = TypeAdapter(DeferredToolResults)


class MessageWaiter(ExternalEventWaiter):
    """A waiter that asks in a step, and then suspends the workflow until a message arrives."""

    def __init__(self, agent_name: str, options: StepOptions) -> None:
        self._agent_name, self._options = agent_name, options

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        key = (await auuid()).hex
        token = f"{current().workflow_id}:{key}"
        if (pending := pending_calls(ask)) is not None:
            approvals, calls = (
                "".join(_digest(call.tool_call_id) for call in kind)
                for kind in (pending.approvals, pending.calls)
            )
            token += f":a{approvals}-c{calls}"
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
    id, key, approvals, calls = parts.groups()
    if approvals is not None and "payload" in content:
        _check_decision(content["payload"])
        _check_ids(content["payload"], approvals, calls)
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


def _check_ids(decision: dict[str, Any], approvals: str, calls: str) -> None:
    """Refuses a decision on a call that the agent is not waiting for, or not in that way."""
    both = approvals + calls
    allowed = {"approvals": approvals, "calls": calls, "metadata": both, "answered_by": both}
    for field, digests in allowed.items():
        known = set(re.findall("." * _DIGEST_LENGTH, digests))
        for id in decision.get(field, ()):
            if _digest(id) not in known:
                raise InvalidArgument(
                    f"The decision has {arguments.shown(id)} in its {field}, which is not the id "
                    "of a tool call that is waiting for that."
                )


def _digest(call_id: str) -> str:
    return sha256(call_id.encode(errors="replace")).hexdigest()[:_DIGEST_LENGTH]
