"""Pydantic AI's own suite for durable engines, with the cases that its harness package adds."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, transaction
from pydantic_ai import Agent, DeferredToolResults, Tool
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.durable_exec.conformance import EngineRun, Support
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai_harness.background_tools import BackgroundTools
from pydantic_ai_harness.conformance import HarnessDurableEngineSuite

import dbos_django as dbos
from dbos_django import testing
from dbos_django.contrib.pydantic_ai import DjangoDurability, resolve
from tests.support.common import mark, marks
from tests.support.manual import ROOT

agents = {}


@dbos.workflow
async def run_agent(name, prompt):
    return (await agents[name].run(prompt)).output


class Engine:
    """It recovers a run by forking it, which replays the checkpoints that the fork keeps."""

    name = "dbos_django"

    def __init__(self, thread):
        self.on_thread = partial(sync_to_async, thread_sensitive=False, executor=thread)

    def durability(self):
        return DjangoDurability()

    async def run(self, agent, prompt):
        agents[agent.name], self.prefix = agent, f"{agent.name}__"
        return await self.on_thread(lambda: self.finish(run_agent.start(agent.name, prompt)))()

    async def recover(self, run, *, after=None):
        return await self.on_thread(lambda: self.finish(self.fork(run.id, after)))()

    def fork(self, id, after):
        steps = dbos.handle(id).steps()
        kept = steps if after is None else [step for step in steps if not step.error][:after]
        return dbos.fork(id, kept[-1].function_id + 1 if kept else 1)

    def finish(self, handle):
        testing.advance(3600)
        try:
            output = handle.result(timeout=0)
        except Exception as error:
            output = error
        steps = [(s.function_name.removeprefix(self.prefix), s.error) for s in handle.steps()]
        return EngineRun(
            handle.id,
            output,
            units=[name for name, error in steps if error is None],
            failed=[name for name, error in steps if error is not None],
        )


class TestConformance(HarnessDurableEngineSuite):
    support = {
        "IPythonCodeMode": Support(
            "refused", "A kernel cannot be replayed.", match="does not support durable execution"
        ),
        "Timers": Support(
            "refused", "Its timers live in one process.", match="does not support durable execution"
        ),
    }

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, db):
        """The suite's tests are async, so the engine's queries run on a thread of their own."""
        with ThreadPoolExecutor(1) as thread:
            block = transaction.atomic()
            thread.submit(block.__enter__).result()
            yield Engine(thread)
            thread.submit(lambda: connection.close()).result()  # noqa: PLW0108  It rolls back.

    def expected_requests(self, name):
        # It looks for messages before each model request and at the end, with any engine or none.
        return {"peers.take": 4, "peers.send": 1} if name == "Peers" else None


#: Pydantic AI declares these cells for its engines, but its suite has no test for them.
BACKGROUND = [
    f"BackgroundTools.{name}"
    for name in ("runs_in_background", "survives_approval_wait", "reports_in_call_order")
]


def test_background_tools_outlive_an_approval_and_report_in_call_order(db):
    async def job(name: str, hours: int):
        if dbos.current().attempt == 1:
            raise dbos.Retry(after=hours * 3600)
        await mark_finished(name)
        return f"{name} finished"

    def respond(messages, info):
        if len(messages) == 1:
            calls = [("job", {"name": "slow", "hours": 2}), ("job", {"name": "quick", "hours": 1})]
            return ModelResponse([ToolCallPart(*call) for call in calls])
        if len(messages) == 3:
            return ModelResponse([ToolCallPart("pay", {}, tool_call_id="pay")])
        return ModelResponse([TextPart(" ".join(re.findall(r"(\w+) finished", repr(messages))))])

    mark_finished = sync_to_async(partial(mark, "finished"))
    agents["background"] = Agent(
        FunctionModel(respond),
        name="background",
        tools=[
            Tool(job, metadata={"background": True, "django": {"retries": 1}}),
            Tool(lambda: "paid", name="pay", requires_approval=True),
        ],
        capabilities=[
            BackgroundTools(),
            HandleDeferredToolCalls(lambda ctx, requests, token: mark("token", token)),
            DjangoDurability(),
        ],
    )
    handle = run_agent.start("background", "Go.")
    testing.drain()
    [token] = marks("token")  # The run has gone on without the jobs.
    assert (handle.status(), marks("finished")) == ("SUSPENDED", [])
    testing.advance(3 * 3600)
    resolve(token, DeferredToolResults(approvals={"pay": True}))
    testing.drain()
    assert (handle.result(), marks("finished")) == ("slow quick", ["quick", "slow"])


def test_the_manual_gives_every_cells_level_and_ours_is_nowhere_lower():
    from pydantic_ai.durable_exec.dbos._conformance import SUPPORT as DBOS_SUPPORT

    levels = ["untested", "broken", "refused", "limited", "supported"]
    suite, published = TestConformance, {}
    text = (ROOT / "docs/agents.md").read_text().partition("## Conformance")[2]
    for names, ours, theirs in re.findall(r"^\| (`.*) \| (\w+) \| (\w+) \|$", text, re.MULTILINE):
        published |= dict.fromkeys(re.findall(r"`(.+?)`", names), (ours, theirs))
    expected = {
        name: tuple(
            table[name].level if name in table else "supported"
            for table in (suite.support, DBOS_SUPPORT)
        )
        for name in [*suite.cases, *suite.scenarios, *BACKGROUND]
    }
    assert published == expected
    assert all(levels.index(ours) >= levels.index(theirs) for ours, theirs in expected.values())
    # It drives a real browser, and the suite has no case for it.
    assert DBOS_SUPPORT.keys() - expected.keys() == {"BrowserUse"}
