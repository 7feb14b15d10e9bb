"""A support conversation: one workflow for the chat, and a child for each answer.

Pydantic AI takes about a second to import, so the shop imports it only once somebody chats.
"""

from datetime import timedelta
from typing import TYPE_CHECKING

import dbos_django as dbos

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
    from project.support.agent import agent

    result = await agent.run(text, deps=order_id, message_history=await history.aread())
    return result.new_messages_json().decode()
