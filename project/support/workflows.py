"""A support conversation: one workflow for the chat, and a child for each answer.

Pydantic AI takes about a second to import, so the shop imports it only once somebody chats.
"""

from datetime import timedelta
from typing import TYPE_CHECKING

import dbos_django as dbos
from dbos_django import inbox
from project.apps import MANAGERS
from project.forms import DecisionForm

if TYPE_CHECKING:
    from dbos_django.contrib.pydantic_ai import History

#: The stream that the page shows. A string is a piece of an answer, and a dict is anything else.
CHAT = "chat"
MESSAGE = dbos.Topic[str]("message")


def chat_id(order_id: int) -> str:
    return f"support-{order_id}"


@dbos.workflow(name="shop.support")
async def chat(order_id: int) -> None:
    """Answers the customer's messages, until there has been none for a month."""
    from dbos_django.contrib.pydantic_ai import History

    history = History()
    while text := await dbos.arecv(MESSAGE, timeout=timedelta(days=30), default=None):
        await dbos.awrite_stream(CHAT, {"customer": text})
        history = await history.aadd(await answer(order_id, history, text))


@dbos.workflow(name="shop.support.answer")
async def answer(order_id: int, history: "History", text: str) -> str:
    from pydantic_ai import DeferredToolResults, ModelMessagesTypeAdapter

    from project.support.agent import agent

    result = await agent.run(text, deps=order_id, message_history=await history.aread())
    new_messages = result.new_messages()
    while not isinstance(result.output, str):
        calls = [call.tool_call_id for call in result.output.approvals]
        decided = DeferredToolResults(
            approvals=dict.fromkeys(calls, await may_refund(order_id, text))
        )
        result = await agent.run(
            deps=order_id, message_history=result.all_messages(), deferred_tool_results=decided
        )
        new_messages += result.new_messages()
    return ModelMessagesTypeAdapter.dump_json(new_messages).decode()


async def may_refund(order_id: int, text: str) -> bool:
    """Asks the managers, in their inbox. Three days of silence are a no."""
    await dbos.awrite_stream(
        CHAT, {"waiting": "I have asked a manager to approve that."}, root=True
    )
    decision = await inbox.aassign(
        DecisionForm,
        to=MANAGERS,
        title=f"Refund order {order_id}",
        description=f"The customer writes: {text}",
        timeout=timedelta(days=3),
        default=None,
    )
    return decision is not None and decision.data["approved"]
