"""Agents with ``DjangoDurability``. Every model here is scripted."""

import asyncio
import threading
from datetime import timedelta

import pytest
from django.db.models import Sum
from django.db.models.functions import Length
from django.utils import translation
from pydantic_ai import Agent, DeferredToolResults, RunContext, Tool
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.exceptions import ModelHTTPError, ModelRateLimitError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import dbos_django as dbos
from dbos_django import testing
from dbos_django.contrib.pydantic_ai import DjangoDurability, History, fail, resolve
from dbos_django.models import OperationOutput, StreamValue, WorkflowInput, WorkflowOutput
from tests.app.models import Effect
from tests.support.common import (
    book,
    gate,
    mark,
    marks,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_until,
)

DAY = 86400


def calling(*tools):
    """A model that calls these tools at once, and then answers with what they have returned."""

    def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(name, {}, tool_call_id=name) for name in tools])
        returned = [part for part in messages[-1].parts if isinstance(part, ToolReturnPart)]
        return ModelResponse([TextPart(" ".join(str(part.content) for part in returned))])

    return FunctionModel(respond)


def workflow_of(agent):
    async def body():
        return (await agent.run("Go.")).output

    return dbos.workflow(body, name=f"run {agent.name}")


def agent_of(name, model, *capabilities, tools=(), **options):
    durability = DjangoDurability(**options)
    return Agent(model, name=name, tools=tools, capabilities=[*capabilities, durability])


def test_requests_and_tools_are_steps_that_use_the_orm_and_survive_any_crash(db):
    def plain():
        return f"{Effect.objects.filter(key='seen').count()} {translation.get_language()}"

    async def asynchronous():
        return await Effect.objects.filter(key="seen").acount()

    async def exactly_once():
        return await book("paid", "paid")

    tools = [plain, asynchronous, Tool(exactly_once, durable=False)]
    agent = agent_of("orm", calling("plain", "asynchronous", "exactly_once"), tools=tools)
    agent.instructions(lambda: "A sync function, which the body calls.")
    mark("seen")

    @dbos.workflow
    async def in_german():
        with translation.override("de"):
            return (await agent.run("Go.")).output

    handle = in_german.start()
    testing.drain()
    assert handle.result() == "1 de 1 paid"
    assert sorted(step.function_name for step in handle.steps()) == [
        "book",
        "orm__function_toolset__<agent>.call_tool:asynchronous",
        "orm__function_toolset__<agent>.call_tool:plain",
        "orm__model.request",
        "orm__model.request",
    ]
    testing.assert_crash_safe(in_german)


def test_outside_a_body_it_is_an_ordinary_agent(db):
    async def tool():
        return "fine"

    agent = agent_of("ordinary", calling("tool"), tools=[tool])
    assert asyncio.run(agent.run("Go.")).output == "fine"

    @dbos.step
    async def whole():
        return (await agent.run("Go.")).output

    assert testing.run(dbos.workflow(lambda: whole(), name="one step")) == "fine"  # noqa: PLW0108
    with pytest.raises(dbos.UsageError, match="async def"):
        testing.run(dbos.workflow(lambda: agent.run_sync("Go."), name="sync body"))
    with pytest.raises(dbos.BadSignature, match="retries"):
        DjangoDurability(tool_options={"retrys": 1})


def test_tools_run_in_parallel_and_a_killed_worker_repeats_only_the_unfinished_one(start_worker):
    both = threading.Barrier(2)

    def quick():
        mark("quick")
        both.wait(30)
        return "quick"

    def slow():
        if not marks("reached slow"):
            both.wait(30)
        gate("slow")
        return "slow"

    workflow = workflow_of(agent_of("parallel", calling("slow", "quick"), tools=[quick, slow]))
    worker, handle = start_worker("--processes", "1"), workflow.start()
    wait_at_gate("slow")
    wait_until(lambda: len(handle.steps()) == 2)
    worker.executors[0].kill()
    wait_at_gate("slow", times=2)
    open_gate("slow")
    assert (result(handle), len(marks("quick"))) == ("slow quick", 1)


@pytest.fixture
def waiting(db, request):
    def refund():
        mark("refunded")
        return "refunded"

    def ask(ctx: RunContext, requests, token):
        mark("token", token)

    approvals = HandleDeferredToolCalls(ask, timeout=timedelta(days=7))
    tools = [Tool(refund, requires_approval=True)]
    handle = workflow_of(
        agent_of(request.node.name, calling("refund"), approvals, tools=tools)
    ).start()
    testing.advance(5 * DAY)
    assert (handle.status(), marks("refunded")) == ("SUSPENDED", [])
    [token] = marks("token")
    return handle, token


def test_a_tool_waits_days_for_its_approval(waiting):
    handle, token = waiting
    for mistake in (
        True,
        {"approvals": {"refund": "maybe"}},
        {"aprovals": {"refund": True}},
        {"approvals": {"refund": True, "unknown": True}},
        {"calls": {"refund": "It needs an approval, not a result."}},
        {"approvals": {"refund": True}, "metadata": {"unknown": {}}},
    ):
        with pytest.raises(dbos.InvalidArgument, match="decision"):
            resolve(token, mistake)
    resolve(token, DeferredToolResults(approvals={"refund": True}))
    fail(token, "Too late.")
    testing.drain()
    assert (handle.result(), len(marks("refunded")), marks("token")) == ("refunded", 1, [token])
    with pytest.raises(dbos.InvalidArgument, match="token"):
        resolve("nonsense", True)


@pytest.mark.parametrize("reason", ["Nobody is in.", None])
def test_a_tool_with_no_answer_is_denied(waiting, reason):
    handle, token = waiting
    if reason:
        fail(token, reason)
    testing.advance(3 * DAY)
    assert (reason or "No answer came within 7 days") in handle.result()
    assert marks("refunded") == []


def failing(*errors):
    """A model that streams half an answer and fails, once for each error."""

    async def stream(messages, info):
        yield "Hel"
        if (attempt := dbos.current().attempt) <= len(errors):
            raise errors[attempt - 1]
        yield "lo"

    return FunctionModel(stream_function=stream)


def rate_limit(seconds):
    return ModelHTTPError.for_category(
        ModelRateLimitError, status_code=429, model_name="m", headers={"retry-after": str(seconds)}
    )


def test_retry_after_is_honoured_and_only_the_last_attempts_tokens_remain(db):
    model = failing(rate_limit(7200), ModelHTTPError(503, "m"))
    handle = workflow_of(agent_of("limited", model, stream="answer")).start()
    testing.advance(7190)
    assert (row(handle).status, handle.progress("answer").values) == ("SUSPENDED", [])
    testing.advance(20)
    assert (handle.result(), list(dbos.read_stream(handle.id, "answer"))) == (
        "Hello",
        ["Hel", "lo"],
    )
    assert len(handle.steps()) == 1


def test_the_last_error_is_the_models_own_and_a_refusal_is_not_retried(db):
    model = failing(rate_limit(1), rate_limit(2))
    workflow = workflow_of(agent_of("spent", model, stream="answer", model_options={"retries": 1}))
    agent = agent_of("caught", model, stream="answer", model_options={"retries": 1})

    @dbos.workflow
    async def catching():
        try:
            await agent.run("Go.")
        except ModelHTTPError as error:
            return error.status_code, error.retry_after, isinstance(error, ModelRateLimitError)

    assert testing.run(catching) == (429, 2, True)
    with pytest.raises(ModelRateLimitError):
        testing.run(workflow)
    refused = agent_of("refused", failing(ModelHTTPError(400, "m")), stream="answer")
    handle = workflow_of(refused).start()
    testing.drain()
    assert (handle.status(), handle.progress("answer").values) == ("ERROR", [])


def test_a_run_that_times_out_takes_its_text_back(db):
    async def endless(messages, info):
        yield "Hel"
        await asyncio.Event().wait()

    agent = agent_of("endless", FunctionModel(stream_function=endless), stream="answer")

    @dbos.workflow
    async def impatient():
        with pytest.raises(TimeoutError):
            await agent.run("Go.", timeout=0.3)
        await dbos.asleep(1)

    handle = impatient.start()
    testing.advance(10)
    assert (handle.status(), handle.progress("answer").values) == ("SUCCESS", [])


def test_a_tool_is_retried_only_if_it_asks(db):
    def flaky():
        if dbos.current().attempt == 1:
            raise ConnectionError
        return "second"

    patient = Tool(flaky, metadata={"django": {"retries": 1}})
    assert testing.run(workflow_of(agent_of("yes", calling("flaky"), tools=[patient]))) == "second"
    with pytest.raises(ConnectionError):
        testing.run(workflow_of(agent_of("no", calling("flaky"), tools=[flaky])))


def test_a_handler_gets_the_events_beside_the_stream(db):
    seen = []

    async def handler(ctx, events):
        seen.extend([event.event_kind async for event in events])

    agent = agent_of("handled", failing(), stream="answer", event_stream_handler=handler)
    handle = workflow_of(agent).start()
    testing.drain()
    assert (handle.progress("answer").values, "part_delta" in seen) == (["Hel", "lo"], True)


# Long conversations


async def recount(messages, info):
    yield f"{len(messages):04} messages, from "
    yield messages[0].parts[0].content


chatter = agent_of("chatter", FunctionModel(stream_function=recount), stream="answer", root=True)


@dbos.workflow
async def turn(history, text):
    result = await chatter.run(text, message_history=await history.aread())
    await dbos.asleep(1)  # So that the turn is replayed too.
    return result.new_messages_json().decode()


@dbos.workflow
async def chat():
    history = History()
    while text := await dbos.arecv():
        history = await history.aadd(await turn(history, text))
    return history


def talk(*texts):
    handle = chat.start()
    dbos.send_many([(handle.id, text) for text in (*texts, None)])
    testing.advance(600)
    return handle


def prompts(handle):
    return [message.parts[0].content for message in handle.result().read()[::2]]


def test_a_conversation_stores_each_turn_a_fixed_number_of_times(db):
    def stored():
        columns = {OperationOutput: "output", StreamValue: "value", WorkflowInput: "inputs"}
        return sum(
            model.objects.aggregate(size=Sum(Length(column)))["size"]
            for model, column in (columns | {WorkflowOutput: "output"}).items()
        )

    talk(*["hello"] * 3)
    short = stored()
    handle = talk(*["hello"] * 9)
    assert stored() - short < 3.1 * short
    assert list(dbos.read_stream(handle.id, "answer"))[-2:] == ["0017 messages, from ", "hello"]


def test_a_history_survives_a_fork_and_a_rewind(db):
    handle = talk("a", "b")
    second_recv = [s.function_id for s in handle.steps() if s.function_name == "DBOS.recv"][1]
    fork, history = dbos.fork(handle.id, second_recv), handle.result()
    dbos.rewind(handle.id, second_recv)
    testing.advance(600)
    assert prompts(handle) == ["a", "b"]
    dbos.delete(handle.id)
    assert prompts(fork) == ["a", "b"]
    with pytest.raises(dbos.WorkflowNotFound, match="deleted"):
        history.read()
