"""A reply that fails half way: what the caller sees, what is stored, and what is counted."""

import pytest

from agentdock import AgentDock, Middleware, tool
from agentdock_contracts import reduce_agent_events
from agentdock_models import AgentDockModel, ModelError
from support.provider import CLOUDS, CUT, HANG, WIRES, Call, Fault, HttpError, Raw, Reply

OVERLOADED = Fault("Overloaded")


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("agentdock_models.driver._backoff", lambda _: 0)


def claude(provider, **options):
    return provider.model("claude-haiku-4-5", wire="anthropic", **options)


def spent(tokens):
    """Anthropic's count of the tokens so far."""
    return Raw({"type": "message_delta", "delta": {}, "usage": {"input_tokens": tokens}})


async def streamed(agent):
    """The result, and each message's end. A replay must tell the same."""
    handle = await agent.stream("Hello", session_id="s")
    events = [event async for event in handle]
    assert [event async for event in agent.events(handle.run_id, session_id="s")] == events
    result = await handle.result()
    assert reduce_agent_events(events).usage == result.usage
    return result, [event.status for event in events if event.type == "message.completed"]


@pytest.mark.parametrize("wire", [*WIRES, *CLOUDS])
async def test_a_reply_that_is_cut_is_discarded_and_asked_for_again(provider, wire):
    provider.queue(["Half an", Call("refund"), CUT], "A whole answer")
    async with AgentDock(provider.model(wire=wire)) as agent:
        result, ends = await streamed(agent)
    assert ([message.text for message in result.messages], ends) == (
        ["Hello", "A whole answer"],
        ["discarded", "complete"],
    )
    assert (result.usage.requests, result.steps_completed, result.tool_calls) == (2, 1, [])
    assert provider.requests[0] == provider.requests[1]


async def test_a_chat_model_whose_sdk_retries_is_still_retried_after_its_first_token(provider):
    provider.queue(["Half an", OVERLOADED], "Whole")
    chat = provider.chat_model(wire="langchain-anthropic", max_retries=2)
    async with AgentDock(AgentDockModel.from_langchain(chat)) as agent:
        assert (await agent.run("Hello", session_id="s")).text == "Whole"


async def test_each_try_of_each_model_counts_once(provider):
    provider.queue([spent(100), "One", OVERLOADED], [spent(200), OVERLOADED], [spent(400), "Three", CUT])
    provider.queue(Reply("Four", usage=(800, 1)))
    async with AgentDock(AgentDockModel.fallback(claude(provider), claude(provider))) as agent:
        result, ends = await streamed(agent)
    assert (result.text, ends) == ("Four", ["discarded", "discarded", "complete"])
    assert (result.usage.requests, result.usage.input_tokens, result.usage.unpriced_requests) == (4, 1500, 0)


@pytest.mark.parametrize("last", [["Two"], []], ids=["text", "silent"])
async def test_a_call_that_fails_for_good_is_counted_once(provider, last):
    provider.queue([spent(100), "One", OVERLOADED], [spent(200), *last, OVERLOADED])
    async with AgentDock(claude(provider, max_retries=1)) as agent:
        result, ends = await streamed(agent)
    assert (result.error_code, ends) == ("model_unavailable", ["discarded", *["incomplete"] * len(last)])
    assert (result.usage.requests, result.usage.input_tokens, result.usage.unreported_requests) == (2, 300, 0)


class Insist(Middleware):
    def __init__(self, stream):
        self.stream = stream

    async def wrap_model(self, request, run, call_next):
        try:
            return await call_next(request, stream=self.stream)
        except ModelError:
            return await call_next(request, stream=self.stream)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_failure_that_a_middleware_catches_is_counted_once(provider, stream):
    provider.queue([spent(100), "One", CUT], [spent(200), "Two", CUT], Reply("Three", usage=(400, 1)))
    async with AgentDock(claude(provider, max_retries=1), middleware=[Insist(stream)]) as agent:
        result, _ = await streamed(agent)
    assert (result.text, result.usage.requests, result.usage.input_tokens) == ("Three", 3, 700)


async def test_a_stop_during_the_second_try_loses_no_usage(provider):
    provider.queue([spent(100), "One", OVERLOADED], ["Two", HANG])
    async with AgentDock(claude(provider)) as agent:
        handle = await agent.stream("Hello", session_id="s")
        async for event in handle:
            if event.type == "message.part.delta" and event.part.text == "Two":
                await agent.stop(handle.run_id)
        result = await handle.result()
    assert (result.status, result.text, result.usage.requests, result.usage.input_tokens) == (
        "cancelled",
        "Two",
        2,
        100,
    )


@tool
async def look() -> str:
    """Look."""
    return "Seen"


async def test_a_cut_try_does_not_make_a_cost_limit_unenforceable(provider):
    provider.queue(["Half", CUT], Call("look"), "Done")
    async with AgentDock(provider.model("gpt-5.4-mini", wire="openai"), tools=[look]) as agent:
        result = await agent.run("Hello", session_id="s", usage_limits={"max_cost": 1})
    assert (result.text, result.usage.unpriced_requests) == ("Done", 1)


class Sizes(Middleware):
    def __init__(self):
        self.seen = []

    async def wrap_model(self, request, run, call_next):
        self.seen.append(request.count_tokens())
        return await call_next(request)


def passes(*inputs):
    kinds = ["message", "advisor_message", "message"]
    iterations = [
        {"type": kind, "input_tokens": n, "output_tokens": 1} for kind, n in zip(kinds, inputs, strict=True)
    ]
    return {"input_tokens": inputs[0] + inputs[2], "output_tokens": 2, "iterations": iterations}


@pytest.mark.parametrize(
    "first",
    [
        [Reply(Call("look"), usage=passes(4000, 9000, 5000))],
        [[spent(5000), OVERLOADED], Reply(Call("look"), usage=(5000, 1))],
    ],
    ids=["passes", "tries"],
)
async def test_a_conversations_size_is_that_of_one_request(provider, first):
    provider.queue(*first, "Done")
    sizes = Sizes()
    async with AgentDock(claude(provider), tools=[look], middleware=[sizes]) as agent:
        result = await agent.run("Hello", session_id="s")
    assert result.usage.input_tokens > 10_000
    assert 5000 < sizes.seen[1] < 5100


@pytest.mark.parametrize(
    ("wire", "refusal"),
    [
        ("anthropic", HttpError(400, "Your credit balance is too low to access the Anthropic API.")),
        ("openrouter", HttpError(403, "Key limit exceeded (total limit).")),
    ],
)
async def test_an_account_with_no_credit_falls_back_at_once(provider, wire, refusal):
    provider.queue(refusal, "Here")
    async with AgentDock(
        AgentDockModel.fallback(provider.model(wire=wire), provider.model("other"))
    ) as agent:
        assert (await agent.run("Hello", session_id="s")).text == "Here"
    assert provider.requests[1]["model"] == "other"
