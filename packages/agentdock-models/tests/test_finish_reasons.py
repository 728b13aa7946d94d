"""A reply's calls survive only a finish reason that allows them."""

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from agentdock_contracts import ToolCall, Usage, text_of
from agentdock_models import AgentDockModel, ModelReply
from support.provider import END, WIRES, Call, Fault, Raw, Reply, delta
from support.provider.asking import after, ask, calls, failure

every_wire = pytest.mark.parametrize("wire", WIRES)
PAY = Call("refund", {"amount": 5})


def ending_with(metadata):
    """A chat model that asks for a refund, and ends as its integration reports it."""

    class Whole(GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            return self

    call = {"id": "1", "name": "refund", "args": {}}
    said = AIMessage("Paying", tool_calls=[call], response_metadata=metadata)
    return AgentDockModel.from_langchain(Whole(messages=iter([said]), disable_streaming=True), max_retries=0)


@every_wire
async def test_a_blocked_reply_says_so_and_has_no_calls(provider, wire):
    model = provider.model(wire=wire)
    for reason in ("refusal", "PROHIBITED_CONTENT", "guardrail_intervened", "content_filter: SPII"):
        provider.queue(Reply("Paying", PAY, finish=reason), "Hi")
        reply = await ask(model)
        assert (reply.finish_reason, text_of(reply.content), calls(reply)) == ("content_filter", "Paying", [])
        await ask(model, *after(reply))


@every_wire
async def test_calls_before_a_fault_or_an_unknown_reason_fail_the_reply(provider, wire):
    model = provider.model(wire=wire, max_retries=0)
    for reason in ("schema_enforcement_failed", "server_timeout", "UNEXPECTED_TOOL_CALL", "brand_new"):
        provider.queue(Reply("Paying", PAY, finish=reason))
        error = await failure(model)
        assert (error.code, reason in str(error)) == ("model_stream_cut", True)


@every_wire
async def test_a_whole_call_in_a_reply_that_was_cut_off_is_dropped(provider, wire):
    provider.queue(Reply(PAY, "And then", finish="length"))
    reply = await ask(provider.model(wire=wire))
    assert (reply.finish_reason, calls(reply)) == ("length", [])


async def test_text_before_an_unknown_reason_is_kept(provider):
    provider.queue(Reply("Hello", finish="brand_new"))
    assert (await ask(provider.model())).finish_reason == "other"


async def test_a_later_stop_does_not_allow_calls(provider):
    provider.queue(Reply(PAY, delta("brand_new"), finish="stop"))
    assert (await failure(provider.model(max_retries=0))).code == "model_stream_cut"


async def test_openrouter_does_not_hide_the_providers_own_reason(provider):
    choice = {"delta": {}, "finish_reason": "tool_calls", "native_finish_reason": "refusal"}
    provider.queue([PAY, Raw({"choices": [choice]}), END])
    reply = await ask(provider.model(wire="openrouter"))
    assert (reply.finish_reason, calls(reply)) == ("content_filter", [])


@pytest.mark.parametrize("wire", ["openai", "langchain-chat"])
async def test_a_refusal_beside_a_call_blocks_it(provider, wire):
    provider.queue([delta(refusal="I can't."), PAY])
    reply = await ask(provider.model(wire=wire))
    assert (reply.finish_reason, text_of(reply.content), calls(reply)) == ("content_filter", "I can't.", [])


@every_wire
async def test_a_filter_that_interrupts_the_output_blocks_the_reply_and_not_the_prompt(provider, wire):
    provider.queue(["Paying", PAY, Fault("Output blocked by content filtering policy")])
    reply = await ask(provider.model(wire=wire))
    assert (reply.finish_reason, calls(reply)) == ("content_filter", [])


@pytest.mark.parametrize(
    "metadata",
    [
        {"finish_reason": "PROHIBITED_CONTENT"},
        {"finish_reason": "stop", "normalized_finish_reason": "refusal"},
        {"finish_reason": "brand_new", "normalized_finish_reason": "content_filter"},
        {"stopReason": "guardrail_intervened"},
    ],
)
async def test_other_integrations_report_a_blocked_reply(metadata):
    reply = await ask(ending_with(metadata))
    assert (reply.finish_reason, calls(reply)) == ("content_filter", [])


async def test_a_prompt_that_gemini_blocks_is_refused():
    assert (await failure(ending_with({"prompt_feedback": {"block_reason": "SAFETY"}}))).refused


@pytest.mark.parametrize("reason", ["length", "content_filter", "other"])
def test_the_rule_holds_for_a_users_own_reply(reason):
    call = ToolCall(tool_call_id="c1", name="refund", input={})
    assert ModelReply(content=[call], finish_reason=reason, usage=Usage(), model="mine").content == []
