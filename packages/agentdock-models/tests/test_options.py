"""`reasoning_effort`, `tool_choice` and windows, as each provider must be told them."""

import json
from typing import get_args

import pytest
from langchain_anthropic.data._profiles import _PROFILES as CLAUDES
from langchain_openai.data._profiles import _PROFILES as GPTS

from agentdock_contracts import InvalidArgumentError
from agentdock_models import AgentDockModel, ModelOptions
from support.provider.asking import ask, failure

EFFORTS = get_args(get_args(ModelOptions.__annotations__["reasoning_effort"])[0])
ADAPTIVE = {"type": "adaptive", "display": "summarized"}


@pytest.fixture
def sent(provider):
    provider.script = lambda _: "Hi"

    async def sent(model, **request):
        await ask(model, **request)
        return provider.requests[-1]

    return sent


def holds(body, fields):
    return json.dumps(fields)[1:-1] in json.dumps(body)


@pytest.mark.parametrize(
    ("wire", "name", "effort", "fields"),
    [
        ("openai", "o3", "max", {"reasoning_effort": "high"}),
        ("azure", "gpt-5.4", "minimal", {"reasoning": {"effort": "low"}}),
        ("openrouter", "z-ai/glm-5", "none", {"reasoning": {"effort": "none"}}),
        ("compatible", "qwen3", "low", {"reasoning_effort": "low"}),
        ("ollama", "qwen3", "none", {"think": False}),
        ("ollama", "qwen3", "low", {"think": True}),
        ("ollama", "gpt-oss:20b", "max", {"think": "high"}),
        ("anthropic", "claude-haiku-4-5", "medium", {"thinking": {"type": "enabled", "budget_tokens": 8192}}),
        ("anthropic", "claude-sonnet-4-20250514", "minimal", {"budget_tokens": 1024}),
        (
            "anthropic",
            "claude-opus-4-8",
            "xhigh",
            {"thinking": ADAPTIVE, "output_config": {"effort": "xhigh"}},
        ),
        ("anthropic", "claude-opus-4-8", "none", {"thinking": {"type": "disabled"}}),
        ("anthropic", "claude-fable-5", "none", {"output_config": {"effort": "low"}}),
        ("bedrock", "us.anthropic.claude-sonnet-4-6", "low", {"thinking": ADAPTIVE}),
        ("bedrock", "us.anthropic.claude-haiku-4-5-20251001-v1:0", "low", {"budget_tokens": 2048}),
        ("bedrock", "openai.gpt-oss-120b-1:0", "max", {"reasoning_effort": "high"}),
        ("gemini", "gemini-3.5-flash", "max", {"thinking_level": "HIGH"}),
        ("gemini", "gemini-2.5-pro", "none", {"thinking_budget": 128}),
    ],
)
async def test_an_effort_is_sent_in_the_providers_terms(provider, sent, wire, name, effort, fields):
    assert holds(await sent(provider.model(name, wire=wire, reasoning_effort=effort)), fields)


@pytest.mark.parametrize(
    ("options", "reasoning"),
    [
        ({"reasoning_effort": "high"}, {"effort": "high"}),
        ({"params": {"reasoning_effort": "high"}}, {"effort": "high"}),
        (
            {"reasoning_effort": "low", "params": {"reasoning": {"summary": "auto"}}},
            {"effort": "low", "summary": "auto"},
        ),
    ],
)
async def test_an_effort_takes_openai_to_the_api_that_allows_it_beside_tools(
    provider, sent, options, reasoning
):
    body = await sent(AgentDockModel.openai("gpt-5.4", api_key="key", base_url=provider.base_url, **options))
    assert (provider.paths, body["reasoning"], "reasoning_effort" in body) == (
        ["/v1/responses"],
        reasoning,
        False,
    )


@pytest.mark.parametrize(
    ("wire", "profiles"), [("responses", GPTS), ("anthropic", CLAUDES)], ids=["openai", "claude"]
)
async def test_no_model_is_sent_a_level_that_it_lacks(provider, sent, wire, profiles):
    pytest.importorskip("langchain_openai", minversion="1.8.11", reason="Older ones list wrong levels.")
    for name, levels in [(name, each.get("reasoning_effort_levels")) for name, each in profiles.items()]:
        for effort in EFFORTS if levels else ():
            body = await sent(provider.model(name, wire=wire, reasoning_effort=effort))
            level = body.get("reasoning", body.get("output_config", {})).get("effort")
            assert level in levels if level else body["thinking"]["type"] != "adaptive", (name, effort)


async def test_a_budget_for_thinking_leaves_room_for_the_answer(provider, sent):
    options = {"name": "claude-haiku-4-5", "wire": "anthropic", "reasoning_effort": "high"}
    assert (await sent(provider.model(**options, max_tokens=4000)))["thinking"]["budget_tokens"] == 3000
    with pytest.raises(InvalidArgumentError, match="max_tokens above 1,024"):
        provider.model(**options, max_tokens=1000)
    with pytest.raises(InvalidArgumentError, match="can't both reason and be made to call"):
        provider.model(**options, tool_choice="required")


@pytest.mark.parametrize(
    ("wire", "required", "named"),
    [
        *[
            (
                wire,
                {"tool_choice": "required"},
                {"tool_choice": {"type": "function", "function": {"name": "refund"}}},
            )
            for wire in ("compatible", "openai", "openrouter", "azure", "langchain-chat")
        ],
        ("responses", {"tool_choice": "required"}, {"tool_choice": {"type": "function", "name": "refund"}}),
        ("anthropic", {"tool_choice": {"type": "any"}}, {"tool_choice": {"type": "tool", "name": "refund"}}),
        ("bedrock", {"toolChoice": {"any": {}}}, {"toolChoice": {"tool": {"name": "refund"}}}),
        ("gemini", {"mode": "ANY"}, {"allowedFunctionNames": ["refund"]}),
    ],
)
async def test_a_call_is_forced_only_in_a_first_step_that_has_tools(provider, sent, wire, required, named):
    model = provider.model(wire=wire, tool_choice="required")
    assert holds(await sent(model), required)
    assert not holds(await sent(model, first_step=False), required)
    assert not holds(await sent(model, tools=()), required)
    assert holds(await sent(provider.model(wire=wire, tool_choice={"name": "refund"})), named)


@pytest.mark.parametrize("wire", ["compatible", "responses", "anthropic", "ollama", "gemini"])
async def test_none_forbids_calls_in_every_step(provider, sent, wire):
    body = await sent(provider.model(wire=wire, tool_choice="none"), first_step=False)
    assert body.get("tool_choice") in ("none", {"type": "none"}) or "refund" not in json.dumps(body)


async def test_a_misspelt_tool_fails_before_any_request(provider):
    error = await failure(provider.model(tool_choice={"name": "refnud"}))
    assert ("'refnud'" in str(error), error.refused, provider.requests) == (True, False, [])


@pytest.mark.parametrize(
    ("wire", "name", "limit"),
    [
        ("openai", "gpt-5.4-mini", 272_000),
        ("openai", "gpt-5.4", 922_000),
        ("openai", "gpt-4.1", 1_000_000),
        ("openrouter", "openai/gpt-5.4-mini", 272_000),
        ("langchain-chat", "gpt-5.4-mini", 272_000),
        ("langchain-chat", "gpt-5.2", 272_000),
        ("azure", "gpt-5.4-mini", 272_000),
        ("anthropic", "claude-haiku-4-5", 200_000),
    ],
)
def test_the_window_is_what_a_request_may_hold(provider, wire, name, limit):
    assert provider.model(name, wire=wire).context_window == limit


def test_one_setting_names_a_provider_and_a_model_whose_name_has_colons():
    model = AgentDockModel.create("Ollama:qwen3:4b")
    assert (model.provider, model.name) == ("ollama", "qwen3:4b")
