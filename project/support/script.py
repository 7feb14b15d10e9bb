"""A scripted stand-in for a language model, so that the shop needs no network and no key."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Any, cast

from pydantic_ai.messages import ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

SECONDS_A_WORD = 0.03


async def respond(
    messages: list[ModelMessage], info: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    reply = next_reply(messages)
    if isinstance(reply, DeltaToolCall):
        yield {0: reply}
        return
    for word in re.findall(r"\S+\s*", reply):
        await asyncio.sleep(SECONDS_A_WORD)
        yield word


def next_reply(messages: list[ModelMessage]) -> str | DeltaToolCall:
    parts = [part for message in messages for part in message.parts]
    prompt = [part for part in parts if isinstance(part, UserPromptPart)][-1]
    if not isinstance(returned := parts[-1], ToolReturnPart):
        return DeltaToolCall("look_up_order", "{}")
    if returned.tool_name == "refund_order":
        is_denied = returned.outcome == "denied"
        return "I am sorry, the refund was not approved." if is_denied else str(returned.content)
    order = cast(dict[str, Any], returned.content)
    if order["is_refunded"]:
        return f"Your order of {order['goods']} has been refunded."
    if not re.search(r"refund|money", str(prompt.content), re.IGNORECASE):
        tracking = f" Its tracking code is {order['tracking_code']}." * bool(order["tracking_code"])
        return f"Your order of {order['goods']} is {order['status']}.{tracking}"
    if order["status"] != "shipped":
        return f"Your order is {order['status']}, and I can refund only one that has been shipped."
    return DeltaToolCall("refund_order", "{}")


model = FunctionModel(stream_function=respond, model_name="script")
