from datetime import date
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from agentdock import ToolCall, Usage, UsageLimits
from agentdock_models import Model, ModelReply, ScriptedModel
from support.agents import approve, call, collect
from support.provider import Reply

REFUND = call("refund", {"order_id": "A17", "amount": 25})
LOOKUP = call("lookup", {"order_id": "A17"})


class Verdict(BaseModel):
    refunded: float
    due: date


ANSWER = '{"refunded": 25, "due": "2030-01-02"}'
VERDICT = Verdict(refunded=25, due=date(2030, 1, 2))


async def test_output_is_typed_beside_tools_approvals_and_streaming(dock, desk):
    model = ScriptedModel([LOOKUP, REFUND, ANSWER])
    agent = dock(model, *desk.tools, defaults={"system_prompt": "Be brief."})
    waiting = await agent.run("Refund.", session_id="s", run_id="r", output_type=Verdict)
    assert waiting.output is None

    handle = await agent.resume_stream("r", approve(waiting), session_id="s")
    events = await collect(handle)

    assert (await handle.result()).output == VERDICT
    assert "".join(event.part.text for event in events if event.type == "message.part.delta") == ANSWER
    assert all('"due"' in each.system_prompt and "Be brief." in each.system_prompt for each in model.requests)
    assert (await agent.run("Refund.", session_id="s", run_id="r", output_type=Verdict)).output == VERDICT


@pytest.mark.parametrize(
    ("options", "output"), [({}, {"refunded": 25, "due": "2030-01-02"}), ({"output_type": Verdict}, VERDICT)]
)
async def test_the_stored_schema_applies_after_a_restart(dock, desk, sqlite, options, output):
    first = dock([REFUND], *desk.tools, checkpoint=sqlite.open())
    waiting = await first.run("Refund.", session_id="s", output_type=Verdict)

    restarted = dock(['{"refunded": 25}', ANSWER], *desk.tools, checkpoint=sqlite.open())
    result = await restarted.resume(waiting.run_id, approve(waiting), session_id="s", **options)
    assert (result.output, result.steps_completed) == (output, 3)


@pytest.mark.parametrize(
    ("kind", "answer", "output"),
    [
        (Verdict, f"```json\n{ANSWER}\n```\n", VERDICT),
        (list[int], "[1, 2]", [1, 2]),
        (bool, "false", False),
        ({"type": "array", "items": {"type": "string"}}, '["a"]', ["a"]),
    ],
)
async def test_any_type_or_schema_can_be_asked_for(dock, kind, answer, output):
    assert (await dock([answer]).run("Go.", session_id="s", output_type=kind)).output == output


async def test_an_invalid_answer_is_asked_for_again_and_then_fails(dock, provider):
    provider.queue(
        "It is 25.", '{"refunded": "much", "due": "2030-01-02"}', ANSWER, "No.", "No.", "No.", "Hello."
    )
    agent = dock(provider.model())

    result = await agent.run("Go.", session_id="s", output_type=Verdict)
    assert result.output == VERDICT
    assert "refunded" in provider.requests[2]["messages"][-1]["content"]
    assert [message.role for message in result.messages] == [
        "user",
        *["assistant", "system"] * 2,
        "assistant",
    ]

    result = await agent.run("Go.", session_id="s", output_type=Verdict)
    assert (result.status, result.error_code, result.output) == ("failed", "agent_output_invalid", None)
    assert (await agent.run("Hi.", session_id="s")).text == "Hello."


@pytest.mark.parametrize(
    ("limits", "calls"),
    [
        ({"max_requests": 0}, 0),
        ({"max_requests": 3}, 3),
        ({"max_input_tokens": 200}, 2),
        ({"max_output_tokens": 35}, 4),
        ({"max_total_tokens": 111}, 2),
        (UsageLimits(max_cost=1.2), 5),
    ],
)
async def test_limits_are_checked_before_a_call_is_made(dock, desk, limits, calls):
    model = ScriptedModel(lambda request: [LOOKUP, Usage(input_tokens=100, output_tokens=10, cost=0.25)])

    result = await dock(model, *desk.tools).run("Go.", session_id="s", usage_limits=limits)

    assert (result.status, result.error_code) == ("failed", "agent_usage_limit")
    assert len(model.requests) == result.usage.requests == calls


async def test_limits_hold_across_a_resume(dock, desk, sqlite):
    first = dock([REFUND], *desk.tools, checkpoint=sqlite.open())
    waiting = await first.run("Go.", session_id="s", usage_limits={"max_requests": 1})
    restarted = dock([], *desk.tools, checkpoint=sqlite.open())
    assert (
        await restarted.resume(waiting.run_id, approve(waiting), session_id="s")
    ).error_code == "agent_usage_limit"


@pytest.mark.parametrize("limit", ["max_cost", "max_total_tokens"])
async def test_a_limit_that_cant_be_measured_is_not_ignored(dock, desk, limit):
    result = await dock(lambda request: LOOKUP, *desk.tools).run(
        "Go.", session_id="s", usage_limits={limit: 1000}
    )
    assert (result.error_code, result.steps_completed) == ("agent_usage_limit", 1)
    assert "unknown" in result.error


async def test_usage_has_cached_and_reasoning_tokens_and_a_cost(dock, provider):
    usage = {
        "prompt_tokens": 1000,
        "completion_tokens": 100,
        "prompt_tokens_details": {"cached_tokens": 600},
        "completion_tokens_details": {"reasoning_tokens": 40},
    }
    provider.queue(Reply("Hello.", usage=usage))

    usage = (await dock(provider.model("gpt-4o-mini", wire="openai")).run("Hi.", session_id="s")).usage

    assert (usage.total_tokens, usage.cached_input_tokens, usage.reasoning_tokens) == (1100, 600, 40)
    assert usage.cost == pytest.approx((400 * 0.15 + 600 * 0.075 + 100 * 0.6) / 1e6)


async def test_a_validator_runs_once_for_each_answer_and_its_faults_are_invalid_answers(dock):
    stock = {"b": 1}
    reserved = Annotated[str, AfterValidator(stock.pop)]
    result = await dock(['"a"', '"b"']).run("Go.", session_id="s", output_type=reserved)
    assert (result.status, result.output, result.steps_completed) == ("completed", 1, 2)


async def test_a_schema_that_is_changed_between_runs_applies_as_it_now_is(dock):
    agent, schema = dock(['"a"', '"a"', '"b"']), {"enum": ["a"]}
    await agent.run("Go.", session_id="s", output_type=schema)
    schema["enum"] = ["b"]
    assert (await agent.run("Go.", session_id="s", output_type=schema)).output == "b"


@pytest.mark.parametrize(
    ("limits", "requests"), [({"max_requests": 2}, 2), ({"max_total_tokens": 250}, 3), ({"max_cost": 1}, 1)]
)
async def test_limits_hold_for_a_model_that_reports_only_its_tokens(dock, limits, requests):
    class Own(Model):
        async def generate(self, request, on_delta):
            search = ToolCall(tool_call_id="c", name="search", input={})
            return ModelReply(content=[search], usage=Usage(input_tokens=90, output_tokens=10))

    result = await dock(Own()).run("Go.", session_id="s", usage_limits=limits)

    assert (result.error_code, result.usage.requests) == ("agent_usage_limit", requests)
