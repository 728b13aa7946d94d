"""A cost has everything that the provider bills, or says that it hasn't."""

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from agentdock_contracts import Usage
from agentdock_models import AgentDockModel, ScriptedModel
from support.provider import END, Call, Raw, Reply
from support.provider.asking import ask

NOTHING = {"input_tokens": 0, "output_tokens": 0}
HOUR_LONG = {
    "cache_creation_input_tokens": 100_000,
    "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 100_000},
}


@pytest.fixture(params=["streamed", "callbacks", "whole"])
def claude(request, provider):
    """claude-sonnet-4-6 costs $3 for a million tokens in, $6 if cached for an hour, and $15 out."""
    settings = {"callbacks": {"callbacks": [BaseCallbackHandler()]}, "whole": {"disable_streaming": True}}
    chat = provider.chat_model(
        "claude-sonnet-4-6", wire="langchain-anthropic", **settings.get(request.param, {})
    )
    return AgentDockModel.from_langchain(chat)


@pytest.mark.parametrize(
    ("reported", "cost", "unpriced"),
    [
        (HOUR_LONG, 0.60, 0),
        ({"cache_creation_input_tokens": 100_000}, 0.375, 0),
        ({"server_tool_use": {"web_search_requests": 10, "web_fetch_requests": 3}}, 0.10, 0),
        ({"server_tool_use": {"web_search_requests": 1, "brand_new_requests": 1}}, 0.01, 1),
        ({"input_tokens": 100_000, "service_tier": "standard", "inference_geo": "global"}, 0.30, 0),
        ({"input_tokens": 100_000, "inference_geo": "us"}, 0.30, 1),
    ],
)
async def test_anthropics_usage_is_priced_or_marked(provider, claude, reported, cost, unpriced):
    provider.queue(Reply("Hi", usage=NOTHING | reported))
    usage = (await ask(claude)).usage
    assert (usage.cost, usage.unpriced_requests) == (pytest.approx(cost), unpriced)


async def test_the_lifetime_of_a_cache_write_is_read_from_the_start_of_the_stream(provider):
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude", "content": []}
    start = Raw({"type": "message_start", "message": {**head, "usage": NOTHING | HOUR_LONG}})
    provider.queue(Reply(start, "Hi", usage=NOTHING | {"cache_creation_input_tokens": 100_000}))
    usage = (await ask(provider.model("claude-sonnet-4-6", wire="langchain-anthropic"))).usage
    assert usage.cost == pytest.approx(0.60)


@pytest.mark.parametrize(
    ("extra", "cost", "unpriced"),
    [
        ({"type": "compaction"}, 55_196 * 3 + 100 * 15, 0),
        ({"type": "advisor_message", "model": "claude-opus-4-6"}, 55_196 * 5 + 100 * 25, 0),
        ({"type": "advisor_message", "model": "unheard-of"}, 0, 1),
    ],
)
async def test_each_iteration_counts_at_its_own_models_price(provider, claude, extra, cost, unpriced):
    answer = {"input_tokens": 220, "output_tokens": 10}
    iterations = [{**extra, "input_tokens": 55_196, "output_tokens": 100}, {"type": "message", **answer}]
    provider.queue(Reply("Hi", usage={**answer, "iterations": iterations}))
    usage = (await ask(claude)).usage
    assert (usage.requests, usage.input_tokens, usage.output_tokens) == (1, 55_416, 110)
    assert usage.cost == pytest.approx((cost + 220 * 3 + 10 * 15) / 1e6)
    assert usage.unpriced_requests == unpriced


@pytest.mark.parametrize("wire", ["responses", "langchain-responses"])
@pytest.mark.parametrize(
    ("item", "cost", "unpriced"),
    [
        ({"type": "web_search_call", "action": {"type": "search", "query": "rain"}}, 0.02, 0),
        ({"type": "web_search_call", "action": {"type": "open_page", "url": "https://example.com"}}, 0, 0),
        ({"type": "file_search_call", "queries": ["rain"]}, 0.005, 0),
        ({"type": "code_interpreter_call", "container_id": "c1", "code": "1"}, 0, 1),
    ],
)
async def test_openais_own_tools_are_priced_or_marked(provider, wire, item, cost, unpriced):
    events = [
        {"type": f"response.output_item.{at}", "output_index": index, "item": {**item, "id": f"t{index}"}}
        for index in (8, 9)
        for at in ("added", "done")
    ]
    provider.queue(Reply(*map(Raw, events), "Hi", usage=(0, 0)))
    usage = (await ask(provider.model("gpt-5.4", wire=wire))).usage
    assert (usage.cost, usage.unpriced_requests) == (pytest.approx(cost), unpriced)


@pytest.mark.parametrize(("name", "unpriced"), [("gpt-4o", 0), ("gpt-4o-search-preview", 1), ("mine", 1)])
async def test_a_model_with_no_price_or_a_hidden_fee_is_marked(provider, name, unpriced):
    provider.queue("Hi")
    assert (await ask(provider.model(name, wire="openai"))).usage.unpriced_requests == unpriced


async def test_a_try_that_failed_half_way_is_marked(provider):
    provider.queue([Call("refund"), END], "Hi")
    spare = provider.model("gpt-4o", wire="openai")
    usage = (await ask(AgentDockModel.fallback(provider.model(max_retries=0), spare))).usage
    assert (usage.requests, usage.unreported_requests, usage.unpriced_requests) == (2, 1, 1)
    assert usage.cost > 0


async def test_a_scripted_reply_reports_its_cost():
    usage = (await ask(ScriptedModel([["Hi", Usage(cost=0.5)]]))).usage
    assert (usage.cost, usage.unpriced_requests) == (0.5, 0)


def test_a_sum_of_usage_that_was_stored_without_the_mark_has_it():
    stored = [
        '{"requests": 2, "totalTokens": 9, "cost": null}',
        '{"requests": 3, "unreportedRequests": 1, "totalTokens": 9, "cost": 0.5}',
        '{"requests": 1, "totalTokens": 9, "cost": 0.25}',
    ]
    total = sum(map(Usage.model_validate_json, stored), Usage())
    assert (total.cost, total.unpriced_requests) == (0.75, 3)


async def test_mistrals_cached_tokens_are_counted(provider):
    provider.queue(Reply("Hi", usage={"prompt_tokens": 50, "completion_tokens": 1, "num_cached_tokens": 32}))
    assert (await ask(provider.model())).usage.cached_input_tokens == 32


async def test_a_prompt_count_that_gemini_lowers_does_not_become_output():
    class Revising(GenericFakeChatModel):
        def _stream(self, *args, **settings):
            for tokens in ((100, 2, 102), (-78, 10, 0)):
                usage = dict(zip(("input_tokens", "output_tokens", "total_tokens"), tokens, strict=True))
                yield ChatGenerationChunk(message=AIMessageChunk("Hi", usage_metadata=usage))

    usage = (await ask(AgentDockModel.from_langchain(Revising(messages=iter([]))), tools=())).usage
    assert (usage.input_tokens, usage.output_tokens) == (22, 12)
