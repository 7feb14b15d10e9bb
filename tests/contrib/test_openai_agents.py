"""A run of the OpenAI Agents SDK, on a scripted model and with steps as its tools."""

import pytest
from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool, set_trace_processors
from agents.testing import assistant_message, function_call

import dbos_django as dbos
from dbos_django import testing
from dbos_django.contrib.openai_agents import StepModel
from tests.support.common import (
    book,
    gate,
    marks,
    note,
    open_gate,
    result,
    step_names,
    wait_at_gate,
    wait_until,
)

set_trace_processors([])  # The SDK's own would send traces to OpenAI.


class Scripted(Model):
    """It calls both tools at once, and then answers with what they have returned."""

    async def get_response(self, system_instructions, input, *args, **kwargs):
        await note.acall("request")
        if returned := [item["output"] for item in input if "output" in item]:
            output = [assistant_message(" and ".join(returned))]
        else:
            output = [function_call(name, {}, call_id=name) for name in ("ship", "charge")]
        return ModelResponse(output=output, usage=Usage(requests=1), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


@function_tool
async def charge() -> str:
    return await book("charged", "charged")


@function_tool
async def ship() -> str:
    await gate("shipping")
    return "shipped"


agent = Agent(name="clerk", model=StepModel(Scripted()), tools=[charge, ship])


@dbos.workflow
async def fulfil():
    return (await Runner.run(agent, "Fulfil the order.")).final_output


def test_a_run_survives_the_death_of_its_process(start_worker):
    worker, handle = start_worker("--processes", "1"), fulfil.start()
    wait_at_gate("shipping")
    wait_until(lambda: "book" in step_names(handle))
    worker.executors[0].kill()
    wait_at_gate("shipping", times=2)
    open_gate("shipping")
    assert result(handle) == "shipped and charged"
    assert (len(marks("charged")), len(marks("request"))) == (1, 2)


@pytest.mark.django_db
def test_a_run_survives_a_crash_at_any_point():
    open_gate("shipping")
    testing.assert_crash_safe(fulfil)
    assert testing.run(fulfil) == "shipped and charged"
