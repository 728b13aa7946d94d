"""The example's desk against a real model in a real Ollama. `make test-live` provides both."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentdock import AgentDock
from agentdock_models import AgentDockModel
from support.agents import approve, collect

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_desk.py"


@pytest.fixture
def name():
    return os.environ.get("OLLAMA_MODEL") or pytest.fail("OLLAMA_MODEL is not set. Run `make test-live`.")


@pytest.fixture(params=["ollama", "openai_compatible"])
def model(request, name):
    if request.param == "ollama":
        return AgentDockModel.ollama(name, temperature=0)
    host = os.environ.get("OLLAMA_HOST") or "127.0.0.1:11434"
    base_url = f"{'' if '://' in host else 'http://'}{host.rstrip('/')}/v1"
    return AgentDockModel.openai_compatible(name, base_url=base_url, temperature=0)


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


async def test_a_tool_is_called_and_the_answer_is_streamed(example, model):
    async with example.open_desk(model) as agent:
        handle = await agent.stream(example.LOOK_UP, example.CONTEXT, session_id="s")
        events, result = await collect(handle), await handle.result()

    assert result.status == "completed", result.error
    assert [each.output for each in result.tool_results] == [
        {"order_id": "A17", "item": "desk lamp", "paid": 40}
    ]
    assert "lamp" in result.text.lower()
    assert sum(event.type == "message.part.delta" for event in events) > 1
    assert result.usage.input_tokens > result.usage.output_tokens > 0


async def test_a_refund_waits_and_a_new_agent_resumes_it(example, model):
    async with example.open_desk(model) as agent:
        waiting = await agent.run(example.REFUND, example.CONTEXT, session_id="s")

    assert waiting.status == "waiting_for_approval", waiting.error or waiting.text
    assert [each.tool_call.input for each in waiting.approval_requests] == [{"order_id": "A17", "amount": 25}]
    assert "refund" not in [each.name for each in waiting.tool_results]

    async with example.open_desk(model) as agent:
        result = await agent.resume(waiting.run_id, approve(waiting), example.CONTEXT, session_id="s")

    assert result.status == "completed", result.error
    refunds = [each.output for each in result.tool_results if each.name == "refund"]
    assert refunds == [{"order_id": "A17", "refunded": 25}]
    assert "25" in result.text


@pytest.mark.parametrize("sizes", [[2000], [150, 150, 150, 150]], ids=["one long prompt", "a long session"])
async def test_a_prompt_beyond_the_served_window_is_never_cut(name, sizes):
    async with AgentDock(AgentDockModel.ollama(name, context_window=512, max_tokens=4)) as agent:
        results = [await agent.run("Say hi." + " lamp" * size, session_id="s") for size in sizes]

    assert (results[-1].status, results[-1].error_code) == ("failed", "agent_context_capacity")
    assert len(sizes) == 1 or results[0].status == "completed"
