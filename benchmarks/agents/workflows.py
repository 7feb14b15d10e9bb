"""The workflows that are measured."""

import asyncio
import time

from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import dbos_django as dbos
from dbos_django.contrib.pydantic_ai import DjangoDurability, History


@dbos.step
async def write_tokens(count: int, per_second: int) -> None:
    """Each token is the time at which it was written."""
    began = time.monotonic()
    for number in range(count):
        await asyncio.sleep(began + number / per_second - time.monotonic())
        await dbos.awrite_stream("tokens", time.time())


@dbos.workflow
async def speak(count: int, per_second: int) -> None:
    await dbos.arecv()
    await write_tokens(count, per_second)


async def _reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    return ModelResponse([TextPart("An answer. " * 70)])


agent = Agent(FunctionModel(_reply), name="agent", capabilities=[DjangoDurability()])


@dbos.workflow
async def turn(history: History, text: str) -> str:
    result = await agent.run(text, message_history=await history.aread())
    return result.new_messages_json().decode()


@dbos.workflow
async def chat() -> None:
    history = History()
    while text := await dbos.arecv():
        history = await history.aadd(await turn(history, text))


@dbos.workflow
async def chat_in_one_body() -> None:
    """The simple way, for comparison."""
    messages: list[ModelMessage] = []
    while text := await dbos.arecv():
        messages = (await agent.run(text, message_history=messages)).all_messages()
